"""Where any optimizer stands against its limit of stability, at one point of a run."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ts import _leaves, _scalars, _trained
from optax_ts.stability import curvature, probing, programs
from optax_ts.stability.findings import Diagnosis
from optax_ts.stability.objective import NotFinite, Objective

# Probed coefficients are known to about this.
_ROUNDING = 2e-5
# The named leaves are the fewest that hold this share of the sharp direction, up to three.
_HELD = 0.8


def diagnose(
    loss: Callable[..., Any],
    params: Any,
    optimizer: Any,
    state: Any,
    *args: Any,
    learning_rate: float | None = None,
    max_products: int = 30,
    previous: Diagnosis | None = None,
) -> Diagnosis:
    """Tell how near the next update is to the edge of stability, and in which layers.

    The optimizer's coefficients and preconditioner are found by probing its `update`, so chains,
    schedules, weight decay and partitions are covered. Nothing is changed. Call it outside
    `jax.jit`; it compiles once for all calls with the same `loss`, `optimizer` and shapes.

    Args:
        loss: `loss(params, *args)`, a real scalar, as for `sharpness`.
        params: The weights, or a whole model of NNX, Linen or Equinox.
        optimizer: Any Optax gradient transformation, or an `nnx.Optimizer`.
        state: Its state before the update in question, which for the latter is its `opt_state`.
            None stands for a fresh one.
        *args: Further arguments of `loss`, such as a batch.
        learning_rate: The present rate, in whose units to give `edge_rate`. It is not needed for
            the relatives of momentum, or under `optax.inject_hyperparams`.
        max_products: The budget of Hessian-vector products, at least 6. With fewer than the
            default, `ratio` may come out too low.
        previous: An earlier report on this run. The search starts from its sharp direction, and so
            needs fewer products.

    Returns:
        A report that prints as a few sentences.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> params, optimizer = {"w": jnp.ones(3)}, optax.sgd(0.5, momentum=0.9)
        >>> def loss(params):
        ...     return 5 * jnp.sum(params["w"] ** 2)
        >>> report = diagnose(loss, params, optimizer, optimizer.init(params))
        >>> print(f"{report.ratio:.3f} {report.edge_rate:.2f} {report.stable}")
        1.316 0.38 False
    """
    if not max_products >= 6:
        raise ValueError(f"max_products is {max_products}. Allow at least 6.")
    wrt = None
    if _trained.is_a(optimizer, "flax.nnx", "Optimizer"):
        optimizer, wrt = optimizer.tx, optimizer.wrt
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer is {optimizer!r}. Pass a built one, such as optax.adam(1e-3).")
    if learning_rate is not None:
        _scalars.check_nonnegative(learning_rate=learning_rate)
    objective = Objective(loss, params, args, wrt)
    seen = _trained.as_optimized(params, objective.weights, state)
    state = optimizer.init(seen) if state is None else state
    value, grad = objective.value_and_grad()
    if broken := _first_fault(objective, state, value, grad):
        return broken
    with np.errstate(all="ignore"):  # A probe's 0 / 0 is masked, or counts against the theory.
        response = probing.probe(objective, optimizer, seen, state, value, grad)
        if not np.isfinite(response.step).all():
            return _fault(objective, "the next update", ~np.isfinite(response.step))
        start = None if previous is None else previous.direction
        if start is not None and start.size != objective.size:
            raise ValueError("previous is a report on another model. Leave it out.")
        try:
            if response.polynomial is None:
                return _without_theory(objective, response, grad, max_products - 2, start)
            if hopeless := _hopeless(objective, response):
                return hopeless
            rate = _rate(response) if learning_rate is None else float(learning_rate)
            limits = _limits(response)
            del response, grad  # The eigensolver needs their memory.
            return _by_theory(objective, limits, rate, max_products - 1, start)
        except NotFinite as error:
            return _fault(objective, "the curvature", ~np.isfinite(error.product))


def _first_fault(objective: Objective, state: Any, value: float, grad: np.ndarray) -> Any:
    """Reports the earliest place that holds NaN. An infinity may be a mask or a starting value."""
    weights = programs.ravel(objective.weights, grad.dtype, np)
    finite = math.isfinite(value) and np.isfinite(grad).all()
    if (bad := np.isnan(weights) if finite else ~np.isfinite(weights)).any():
        return _fault(objective, "the weights", bad)
    names = [
        _leaves.name(path)
        for path, x in _float_arrays(state)
        if np.isnan(x).any() or (x.ndim and np.isinf(x).all())
    ]
    if names:
        return Diagnosis(not_finite=("the optimizer's state", tuple(names)))
    data = () if finite else _float_arrays(objective.loss.args)
    if any((np.isnan(x) | (x == np.inf)).any() for _, x in data):
        return Diagnosis(not_finite=("the data", ()))
    if not np.isfinite(grad).all():
        return _fault(objective, "the gradient", ~np.isfinite(grad))
    return None if finite else Diagnosis(not_finite=("the loss", ()))


def _float_arrays(tree: Any) -> Iterator[tuple[Any, np.ndarray]]:
    for path, leaf in _leaves.with_paths(tree):
        if isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact):
            yield path, np.asarray(leaf)


def _fault(objective: Objective, place: str, bad: np.ndarray) -> Diagnosis:
    counts = objective.by_leaf(bad)
    names = (name for name, count in zip(objective.names, counts, strict=True) if count)
    return Diagnosis(not_finite=(place, tuple(names)))


def _hopeless(objective: Objective, response: probing.Response) -> Diagnosis | None:
    """Reports an optimizer that is unstable at every rate."""
    settling, _, damping = response.polynomial.margins()
    gain = response.polynomial.sigma0
    undamped = (damping.offset < _ROUNDING) & (damping.slope < _ROUNDING * abs(gain))
    for condition, broken in (
        ("uphill", (settling.slope <= _ROUNDING * abs(gain)) | (gain < 0)),
        ("(7c)", undamped | (damping.offset < -_ROUNDING) | (settling.offset < -1e-6)),
        ("(7c)", response.momentum <= -1),
    ):
        if (live := broken & (gain != 0)).any():
            return Diagnosis(math.inf, condition=condition, layers=_layers(objective, live))
    return None


class _Limits(NamedTuple):
    """For each weight: the edge is where `root H root + decay` has an eigenvalue of 1."""

    root: np.ndarray
    decay: np.ndarray
    swings: np.ndarray  # Whether (10a) sets its limit, and not (10b).
    clipping: float
    adaptive: bool


def _limits(response: probing.Response) -> _Limits:
    _, flipping, damping = response.polynomial.margins()
    lagging = damping.slope < -_ROUNDING * abs(response.polynomial.sigma0)
    # Weight decay uses up a part of the limit for flipping, whatever the curvature.
    limit = 2 * (1 + response.momentum)
    flip, decay = -flipping.slope / limit, np.maximum(1 - flipping.offset / limit, 0)
    swing = np.where(lagging, -damping.slope / damping.offset, 0)
    swings = swing * (1 - decay) > np.maximum(flip, 0)
    root, decay = np.sqrt(np.where(swings, swing, flip)), np.where(swings, 0, decay)
    return _Limits(root, decay, swings, response.clipping, response.adaptive)


def _by_theory(
    objective: Objective, limits: _Limits, rate: float | None, budget: int, start: Any
) -> Diagnosis:
    root, decay, swings, clipping, adaptive = limits
    unclipped, direction = curvature.top_eigenpair(
        lambda v: root * objective.product(root * v) + decay * v, objective, budget, start=start
    )
    # An adaptive optimizer undoes steady clipping, so its limit is that of the clipped gradient.
    ratio = unclipped * clipping if adaptive else unclipped
    return Diagnosis(
        ratio,
        edge_rate=rate / ratio if rate and ratio > 0 else None,
        condition="(10a)" if (direction**2)[swings].sum() > 0.5 else "(10b)",
        layers=_layers(objective, direction**2),
        clipping=clipping,
        unclipped_ratio=unclipped,
        direction=direction,
    )


def _without_theory(
    objective: Objective, response: probing.Response, grad: np.ndarray, budget: int, start: Any
) -> Diagnosis:
    sharpness, direction = curvature.top_eigenpair(
        objective.product, objective, budget, start=start
    )
    step, overshoot = response.step.astype(np.float64), None
    if (descent := -step @ grad) > 0:
        overshoot = float(step @ objective.product(step) / (2 * descent))
    return Diagnosis(
        layers=_layers(objective, direction**2),
        obstacle=response.obstacle,
        sharpness=sharpness,
        overshoot=overshoot,
        direction=direction,
    )


def _rate(response: probing.Response) -> float | None:
    """Returns the rate that the state names, or the one that all weights share, if there is one."""
    if response.named_rate is not None:
        return response.named_rate
    live = response.polynomial.sigma0 != 0
    first, second, m = (x[live] for x in (*response.polynomial[4:], response.momentum))
    if response.adaptive or not np.allclose(first, first[0], rtol=1e-4, atol=0):
        return None
    # Nesterov's rate is by convention the sum of the two terms, and any other's is the first.
    nesterov = np.allclose(-second / first, m / (1 + m), atol=1e-3)
    return float(first[0] + nesterov * second[0])


def _layers(objective: Objective, mass: np.ndarray) -> dict[str, float]:
    shares = objective.by_leaf(mass)
    shares, found = shares / shares.sum(), {}
    for place in np.argsort(-shares, kind="stable")[:3]:
        found[objective.names[place]] = float(shares[place])
        if sum(found.values()) >= _HELD:
            break
    return found
