"""The optimizers that the command offers, with their schedules and default rates."""

from collections.abc import Callable
from typing import NamedTuple, cast

import optax
from jax.typing import ArrayLike

import optax_ts
from optax_ts import _preconditioned, presets
from optax_ts.training.config import TaskConfig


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
    """How to build an optimizer from a rate, and its starting weights if it is Eq. 4."""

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


def preconditioned(rate: ArrayLike, run: RunLength) -> optax.GradientTransformation:
    """`preconditioned_two_step` for the length of the run."""
    return optax_ts.preconditioned_two_step(total_steps=run.total_steps, learning_rate=rate)


_DEFAULTS = presets.Weights(rho0=1.9, sigma0=1.0, sigma1=-0.5)
OPTIMIZERS = {
    "stochastic-two-step": Optimizer(algorithm2, _DEFAULTS),
    "preconditioned-two-step": Optimizer(preconditioned, None),
    "two-step": Optimizer(halving(optax_ts.two_step), _DEFAULTS),
    "compact-two-step": Optimizer(halving(optax_ts.compact_two_step), _DEFAULTS),
    "momentum": Optimizer(halving(lambda rate: optax.sgd(rate, 0.9)), presets.heavy_ball()),
    "nesterov": Optimizer(
        halving(lambda rate: optax.sgd(rate, 0.9, nesterov=True)), presets.nesterov()
    ),
    "adam": Optimizer(halving(optax.adam), None),
}


class Rates(NamedTuple):
    """A model's default learning rates, for heavy ball and for Adam."""

    plain: float
    adaptive: float


RATES = {
    "mlp": Rates(0.05, 3e-3),
    "small-cnn": Rates(0.15, 1e-2),
    "alexnet": Rates(0.015, 1e-3),
    "vgg16": Rates(0.01, 1e-3),
    "efficientnetv2": Rates(0.015, 1e-3),
}


def default_rate(config: TaskConfig, optimizer: str, train_size: int) -> float:
    """Returns the rate that an optimizer starts from, on a resolved task, unless told otherwise."""
    assert config.model
    assert config.epochs
    assert config.batch_size
    build, weights = OPTIMIZERS[optimizer]
    if build is preconditioned:
        return float(
            _preconditioned.default_rate(config.epochs * (train_size // config.batch_size))
        )
    rates = RATES[config.model]
    if weights is None:
        return rates.adaptive
    return round(rates.plain / (cast(float, weights["sigma0"]) + cast(float, weights["sigma1"])), 6)
