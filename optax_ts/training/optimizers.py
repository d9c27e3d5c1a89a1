"""The optimizers that the command offers, each under the paper's schedules."""

from collections.abc import Callable
from typing import NamedTuple

import optax
from jax.typing import ArrayLike

import optax_ts
from optax_ts import presets


class RunLength(NamedTuple):
    """How long a run is, which the schedules need to know."""

    epochs: int
    steps_per_epoch: int
    paper_epochs: int = 150  # The length of the paper's run that this one stands for.

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def shrink(self) -> float:
        """The factor that fits the paper's schedules into a run shorter than the paper's."""
        return min(self.epochs / self.paper_epochs, 1.0)

    @property
    def paper_epoch(self) -> float:
        """The number of steps that stand for one epoch of the paper's."""
        return self.steps_per_epoch * self.shrink


Factory = Callable[[ArrayLike, RunLength], optax.GradientTransformation]


class Optimizer(NamedTuple):
    """How to build an optimizer from a rate, and its starting weights if it is a two-step one."""

    build: Factory
    weights: presets.Weights | None


def halving(make: Callable[[optax.Schedule], optax.GradientTransformation]) -> Factory:
    """Puts an optimizer under the paper's rate, which halves every 20 epochs of 150."""
    return lambda rate, run: make(optax_ts.schedules.halving_rate(rate, 20 * run.paper_epoch))


def algorithm2(
    rate: ArrayLike, run: RunLength, **weights: ArrayLike
) -> optax.GradientTransformation:
    """`stochastic_two_step` with its three schedules fitted to the run."""
    lengths = {"steps_per_epoch": run.paper_epoch, "sigma0_steps": 10_000 * run.shrink}
    return optax_ts.stochastic_two_step(rate, **(lengths | weights))


OPTIMIZERS = {
    "stochastic-two-step": Optimizer(algorithm2, presets.Weights(rho0=1.9, sigma0=1.0, sigma1=0.1)),
    "two-step": Optimizer(halving(optax_ts.two_step), presets.heavy_ball()),
    "compact-two-step": Optimizer(halving(optax_ts.compact_two_step), presets.heavy_ball()),
    "momentum": Optimizer(halving(lambda rate: optax.sgd(rate, 0.9)), presets.heavy_ball()),
    "nesterov": Optimizer(
        halving(lambda rate: optax.sgd(rate, 0.9, nesterov=True)), presets.nesterov()
    ),
    "adam": Optimizer(halving(optax.adam), None),
}
