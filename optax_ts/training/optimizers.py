"""From a name, a factory or a built optimizer to one form, which knows its schedule and rate."""

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

import optax_ts
from optax_ts import _layout, _recipe_rate
from optax_ts.training import catalogue, checks
from optax_ts.training.errors import UserError
from optax_ts.training.frameworks import accepts, fits

_WARM_UP = 0.05  # Of the run.


class RunLength(NamedTuple):
    """How long a run is, which the schedules need to know.

    A run that is given in steps counts as one epoch, and its number of steps may be traced.
    """

    epochs: float
    steps_per_epoch: Any
    paper_epochs: int = 150  # The length of the paper's run that this one stands for.

    @property
    def total_steps(self) -> Any:
        steps = self.epochs * self.steps_per_epoch
        return round(steps) if isinstance(steps, float) else steps

    @property
    def shrink(self) -> float:
        """The factor that fits the paper's schedules into a run shorter than the paper's."""
        return min(self.epochs / self.paper_epochs, 1.0)

    @property
    def paper_epoch(self) -> Any:
        """The number of steps that stand for one epoch of the paper's."""
        return self.steps_per_epoch * self.shrink


Factory = Callable[..., optax.GradientTransformation]


class Contender(NamedTuple):
    """An optimizer that brings its own schedule, a better guess at its rate, or more to tune.

    Attributes:
        build: Makes the optimizer from a rate, a `RunLength` and, as keywords, the numbers of
            `choices`. One that branches on those in Python is compiled for each trial.
        learning_rate: The centre of the grid of rates. None leaves the optimizer untuned.
        choices: The values to try for each other number, such as `{"b1": [0.9, 0.8, 0.95]}`.
            The search starts from the first of each.
    """

    build: Factory
    learning_rate: float | None = 0.01
    choices: Mapping[str, Sequence[float]] = types.MappingProxyType({})

    @property
    def first_numbers(self) -> dict[str, float]:
        """The value that each of the other numbers starts from."""
        return {name: values[0] for name, values in self.choices.items()}


def linear(make: Factory) -> Factory:
    """Puts an optimizer under a rate that warms up for 5% of the run, then falls to 0 in a line."""

    def build(rate: ArrayLike, run: RunLength, **numbers: ArrayLike) -> Any:
        return make(lambda k: rate * linear_share(k, run.total_steps), **numbers)

    return build


def linear_share(step: Any, total: Any) -> jax.Array:
    """Returns the share of the highest rate that `linear` gives to a step."""
    warm = _WARM_UP * total
    return jnp.clip(jnp.minimum((step + 1) / warm, (total - step) / (total - warm)), 0, 1)


def halving(make: Factory) -> Factory:
    """Puts an optimizer under the paper's rate, which halves every 20 epochs of 150."""
    return lambda rate, run, **numbers: make(
        optax_ts.schedules.halving_rate(rate, 20 * run.paper_epoch), **numbers
    )


_SCHEDULES = {"linear": linear, "halving": halving}


def _each_matrix(function: Callable[[_layout.Leaf], Any], params: Any, otherwise: Any) -> Any:
    """Maps a function over the layout of the matrices. For the rivals, depthwise kernels count."""
    found = [
        function(leaf) if leaf and leaf.kind in ("matrix", "depthwise") else otherwise
        for leaf in _layout.layout(params).leaves
    ]
    return jax.tree.unflatten(jax.tree.structure(params), found)


def _is_matrix(params: Any) -> Any:
    return _each_matrix(lambda leaf: True, params, False)


def _decayed(decay: ArrayLike | None, optimizer: Any) -> optax.GradientTransformation:
    """Adds an L2 term on the matrices, as is usual for the relatives of momentum."""
    if decay is None:
        return optimizer
    return optax.chain(optax.add_decayed_weights(decay, _is_matrix), optimizer)


# The builders that `catalogue.OPTIMIZERS` names.


def algorithm2(
    rate: Any, run: RunLength, momentum: Any = 0.9, decay: Any = None, **more: Any
) -> Any:
    """`stochastic_two_step` with its three schedules fitted to the run."""
    fitted = {"steps_per_epoch": run.paper_epoch, "sigma0_steps": 10_000 * run.shrink}
    options = fitted | {"rho0": 1 + momentum} | more
    return _decayed(decay, optax_ts.stochastic_two_step(rate, **options))


def preconditioned(rate: Any, run: RunLength) -> Any:
    """`preconditioned_two_step` for the length of the run."""
    return optax_ts.preconditioned_two_step(total_steps=run.total_steps, learning_rate=rate)


def whitened(rate: Any, run: RunLength) -> Any:
    """`whitened_two_step` for the length of the run."""
    return optax_ts.whitened_two_step(total_steps=run.total_steps, learning_rate=rate)


def two_step(rate: Any, momentum: Any = 0.9, decay: Any = None) -> Any:
    return _decayed(decay, optax_ts.two_step(rate, rho0=1 + momentum))


def compact_two_step(rate: Any, momentum: Any = 0.9, decay: Any = None) -> Any:
    return _decayed(decay, optax_ts.compact_two_step(rate, rho0=1 + momentum))


def heavy_ball(rate: Any, momentum: Any = 0.9, decay: Any = None) -> Any:
    return _decayed(decay, optax.sgd(rate, momentum))


def nesterov(rate: Any, momentum: Any = 0.9, decay: Any = None) -> Any:
    return _decayed(decay, optax.sgd(rate, momentum, nesterov=True))


def adam(rate: Any, momentum: Any = 0.9, b2: Any = 0.999) -> Any:
    return optax.adam(rate, momentum, b2)


def adamw(rate: Any, momentum: Any = 0.9, decay: Any = 0.1, b2: Any = 0.99) -> Any:
    return optax.adamw(rate, momentum, b2, weight_decay=decay, mask=_is_matrix)


def muon(rate: Any, momentum: Any = 0.9, decay: Any = 0.1) -> Any:
    """Muon on every matrix, kernels and stacked layers included, and Adam on the rest."""

    def axes(leaf: _layout.Leaf) -> Any:
        return optax.contrib.MuonDimensionNumbers(leaf.inputs, leaf.outputs)

    def for_model(params: Any) -> Any:
        found = _each_matrix(axes, params, None)
        return optax.contrib.muon(
            rate,
            beta=momentum,
            weight_decay=decay,
            consistent_rms=0.2,
            # Optax would show a function only the matrices, without the biases that explain them.
            muon_weight_dimension_numbers=lambda _: found,
        )

    return _shown_the_model(for_model)


def kron(rate: Any, momentum: Any = 0.9, decay: Any = 0.1) -> Any:
    """PSGD Kron, from the rollfast package."""
    try:
        import rollfast
    except ImportError as error:
        raise UserError("kron needs Python 3.12 or later and `pip install rollfast`.") from error

    def for_model(params: Any) -> Any:
        stacked = _each_matrix(lambda leaf: bool(leaf.stack), params, False)
        return rollfast.kron(
            rate, momentum, lambda _: decay, weight_decay_mask=_is_matrix, scanned_layers=stacked
        )

    return _shown_the_model(for_model)


def _shown_the_model(build: Callable[[Any], Any]) -> optax.GradientTransformationExtraArgs:
    """Defers building an optimizer until it sees the tree of weights."""
    return optax.GradientTransformationExtraArgs(
        lambda params: build(params).init(params),
        lambda updates, state, params=None, **_: build(updates).update(updates, state, params),
    )


def named(name: str, rates: catalogue.Rates, run: RunLength, schedule: str) -> Contender:
    """Returns an optimizer of the catalogue. Under the paper's schedule only its rate is tuned."""
    facts = catalogue.OPTIMIZERS[name]
    build = globals()[facts.builder]
    if facts.coefficients is not None:
        rate = round(rates.plain / sum(facts.coefficients[1:]), 6)
    elif facts.over_adam is not None:
        rate = rates.adaptive * facts.over_adam
    else:
        rate = float(_recipe_rate.default_rate(run.total_steps))
    build = build if facts.own_schedule else _SCHEDULES[schedule](build)
    return Contender(build, rate, facts.choices if schedule == "linear" else {})


def contender(
    label: str,
    given: Any,
    rates: catalogue.Rates,
    run: RunLength,
    schedule: str,
    *,
    recipes: bool = True,
) -> Contender:
    """Returns the one form of whatever a user may give for an optimizer.

    A recipe needs only `total_steps`. `recipes` says whether to tune its rate all the same.
    """
    if isinstance(given, str):
        entry = named(
            checks.choose("optimizers", given, catalogue.OPTIMIZERS), rates, run, schedule
        )
        return entry if recipes or given not in catalogue.RECIPES else Contender(entry.build, None)
    if isinstance(given, Contender):
        rate = given.learning_rate
        return Contender(
            given.build,
            None if rate is None else checks.real(f"{label}.learning_rate", rate, 1e-30, 1e30),
            {k: [checks.real(f"{label}.{k}", x) for x in v] for k, v in given.choices.items()},
        )
    if hasattr(given, "init") and hasattr(given, "update") and not isinstance(given, type):
        return Contender(lambda rate, run: given, None)
    fixed = given.keywords if isinstance(given, functools.partial) else {}
    if callable(given) and accepts(given, "total_steps"):
        alone = fits(given, total_steps=1)
        if (
            accepts(given, "learning_rate")
            and "learning_rate" not in fixed
            and (recipes or not alone)
        ):
            sized = Contender(lambda r, run: given(learning_rate=r, total_steps=run.total_steps))
            centre = float(_recipe_rate.default_rate(run.total_steps))
            return sized._replace(learning_rate=centre) if alone else sized
        if alone:
            return Contender(lambda rate, run: given(total_steps=run.total_steps), None)
    if getattr(given, "func", given) is optax_ts.stochastic_two_step:
        build = functools.partial(algorithm2, **fixed)
        return named("stochastic-two-step", rates, run, schedule)._replace(build=build, choices={})
    if callable(given) and fits(given, 1.0):
        return Contender(_SCHEDULES[schedule](given))
    raise UserError(
        f"{label} is not an optimizer. Give a name, a built one, a function of the learning rate "
        "or of total_steps, or a Contender."
    )
