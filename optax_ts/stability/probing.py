"""What an optimizer does to small gradients, found by calling its own `update`.

Behind a preconditioner, a two-step method moves each weight u by

    d[k] = m d[k-1] - a g[k] - b g[k-1] - c u[k] - e u[k-1],

where c and e are its weight decay. An impulse in g, and then in u, gives all five numbers. The
impulse is a derivative taken at g = u = 0, where a mean square has no slope, so the preconditioner
stands still. The state's counters are set back at each call, so that schedules stand still too.
The real update is then checked against the result.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ts import _leaves
from optax_ts.stability import programs
from optax_ts.stability.objective import Loss, Objective
from optax_ts.stability.polynomial import Polynomial

# It stands for 0, at which a square root has no derivative. Its square still fits in float32.
_TINY = 1e-15
# The share of a leaf's update that the linear theory may leave unexplained.
_SLACK = 0.02
# A step that is this much shorter than the theory's is normalised, and not merely clipped.
_LEAST_CLIP = 1e-4

_NOT_LINEAR = "its steps are normalised, orthogonalised or otherwise not in proportion to gradients"
_LONG_MEMORY = "it filters gradients with a longer memory than two steps"
_IDLE = (
    "this update or the next does not depend on the gradient, as at a rate of 0, under a sign, or "
    "while gradients accumulate (for optax.MultiSteps, diagnose the inner optimizer)"
)


class Response(NamedTuple):
    """What probing found.

    Attributes:
        step: The next update.
        polynomial: Each weight's polynomial at a curvature of 1, if the optimizer has one.
        momentum: Each weight's m.
        obstacle: If it has none, why not, as a clause.
        clipping: The present gradient's effect over what the polynomial gives it, up to 1.
        adaptive: Whether the preconditioner depends on the gradients.
        named_rate: The next update's rate, if `optax.inject_hyperparams` names one.
    """

    step: np.ndarray
    polynomial: Any = None
    momentum: Any = None
    obstacle: str = ""
    clipping: float = 1.0
    adaptive: bool = False
    named_rate: float | None = None


class _Result(NamedTuple):
    """One update, then the derivatives of its step and state. Each is as large as the weights."""

    step: Any
    floats: Any
    counters: Any
    d_step: Any
    d_floats: Any


def probe(
    objective: Objective, optimizer: Any, seen: Any, state: Any, value: float, grad: np.ndarray
) -> Response:
    """Finds the polynomial of the next update. `seen` is the weights as the optimizer has them."""
    update = _Update(objective, optimizer, seen, state, value)
    weights = programs.ravel(objective.weights, grad.dtype, np)
    grad = np.where(grad == 0, 1e3 * _TINY, grad)  # Or at a minimum there is nothing to check.
    step, floats, counters = update(update.floats, grad, weights)[:3]
    impulse = 1 + np.random.default_rng(0).random(grad.size, grad.dtype)  # Rounding averages out.
    first = update(floats, grad_impulse=impulse)
    live = first.d_step != 0
    if not (live.any() and update(floats, grad_impulse=impulse, counters=counters).d_step.any()):
        return Response(step, obstacle=_IDLE)
    counts = objective.by_leaf(live)

    def mean(x: np.ndarray) -> np.ndarray:
        return objective.by_leaf(np.where(live, x, 0)) / np.maximum(counts, 1)

    a, steady = _gain(update, first, impulse)
    c, echo = _decay(update, floats, first.floats, impulse)
    steps = step, update(update.floats, -grad, -weights).step
    clipping = _clipping(objective, steps, a * grad, c * np.where(np.isinf(weights), 0, weights))
    if not (
        clipping > _LEAST_CLIP
        and (mean(~steady) < _SLACK).all()
        and np.isin(mean(a > 0), (0, 1)).all()
        and not objective.by_leaf(step != 0)[counts == 0].any()
    ):
        return Response(step, obstacle=_NOT_LINEAR)

    response, memory, lags = first.d_step, first.d_floats, []
    del first, steps
    for _ in range(3):
        later, memory = update(floats, d_floats=memory)[3:]
        lags.append(mean(later / response))
    pole = np.where(abs(lags[0]) > 1e-4, lags[1] / lags[0], 0)
    if not (abs(lags[2] - pole * lags[1]) <= update.noise * (abs(lags[1]) + 1e-3)).all():
        return Response(step, obstacle=_LONG_MEMORY)
    shaken = update(floats, 1 + 1e3 * abs(grad), weights).floats
    adaptive = not np.allclose(update(shaken, grad_impulse=impulse).d_step, response, 1e-6, 0)
    m, b = (np.repeat(x.astype(a.dtype), objective.sizes) for x in (pole, lags[0] - pole))
    fields: Any = 1, 1, 1 + m - c, c + echo - m * c, a, a * b
    return Response(step, Polynomial(*fields), m, "", clipping, adaptive, update.rate(floats))


def _gain(update: "_Update", first: _Result, impulse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a, and where it is steady enough to be a preconditioner's.

    An idle call lets the preconditioner fade once. A second shows by how much, to undo that. Its
    impulse lies along the step, in which direction a normalised step cannot grow.
    """
    along, gain = np.where(first.step < 0, -impulse, impulse), first.d_step / impulse
    fading = update(first.floats, grad_impulse=along).d_step / along / gain
    return np.where(gain != 0, -gain / fading, 0), abs(np.log2(fading)) < 1


def _decay(update: "_Update", floats: Any, faded: Any, impulse: np.ndarray) -> tuple[Any, Any]:
    """Returns c, and the effect of the same weight one step later. `faded` is as in `_gain`."""
    now, memory = update(floats, weight_impulse=impulse)[3:]
    weaker = update(faded, weight_impulse=impulse).d_step
    undo = -np.where(weaker != 0, now / weaker, 1) / impulse
    return now * undo, update(floats, d_floats=memory).d_step * undo


def _clipping(
    objective: Objective, steps: tuple[np.ndarray, np.ndarray], pull: np.ndarray, decay: np.ndarray
) -> float:
    """Returns the share of the expected pull that the real update has, or 0 if it is unlike it.

    `steps` are the updates for the real gradient and weights, and for their negatives. Those have
    the same mean square and the same momentum, which cancel from the difference.
    """

    def norm(x: np.ndarray) -> np.ndarray:
        return np.sqrt(objective.by_leaf(np.square(x, dtype=np.float64)))

    found = (steps[1] - steps[0]) / 2 - decay
    rounding = 1e-5 * (norm(steps[0]) + norm(steps[1]))
    allowed = _SLACK * (norm(pull) + norm(decay)) + rounding
    if (norm(found - pull) <= allowed).all() and np.isfinite(allowed).all():
        return 1.0
    # Clipping leaves each entry between 0 and what was expected.
    excess = found - np.clip(found, np.minimum(pull, 0), np.maximum(pull, 0))
    share = float(np.linalg.norm(norm(found)) / np.linalg.norm(norm(pull)))
    return min(share, 1.0) if (norm(excess) <= allowed).all() else 0.0


class _Update:
    """An optimizer's update and its derivative, on flat vectors.

    Attributes:
        floats: The floating-point part of the state.
        noise: The relative error that the state's type may cause.
    """

    def __init__(
        self, objective: Objective, optimizer: Any, seen: Any, state: Any, value: float
    ) -> None:
        narrow = {x.dtype for x in jax.tree.leaves(objective.weights) if x.dtype.itemsize < 4}

        def widened(tree: Any) -> Any:
            return jax.tree.map(
                lambda x: x.update(dtype=np.float32) if x.dtype in narrow else x,
                programs.shapes(tree),
            )

        like, held = (widened(seen), programs.shapes(objective.weights)), widened(state)
        floats = [(path, x) for path, x in _leaves.with_paths(state) if _is_float(x)]
        flat = programs.ravel([x for _, x in floats], programs.flat_type(held), np)
        self.floats = jax.device_put(flat)
        ends = np.cumsum(programs.sizes(programs.shapes([x for _, x in floats])))
        self._rates = [
            end - 1
            for end, (path, x) in zip(ends, floats, strict=True)
            if _leaves.name(path).endswith("hyperparams.learning_rate") and not np.ndim(x)
        ]
        self._counters = [x for x in jax.tree.leaves(state) if not _is_float(x)]
        epsilons = [float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(held) if _is_float(x)]
        self.noise = max(1e-3, 4 * max(epsilons, default=0))
        # Made once, as fresh memory costs more than the arithmetic on it.
        zeros = np.zeros(objective.size, objective.dtype)
        self._idle = (jax.device_put(zeros + _TINY),) * 2
        self._still = jax.device_put(np.zeros_like(flat)), *(jax.device_put(zeros),) * 2
        self._call = programs.bind((_update,), optimizer, objective.loss, value, *like, held)

    def rate(self, floats: jax.Array) -> float | None:
        """Returns the rate that a state names, if it names just one."""
        return float(floats[self._rates[0]]) if len(self._rates) == 1 else None

    def __call__(
        self,
        floats: jax.Array,
        *point: np.ndarray,
        grad_impulse: np.ndarray | None = None,
        weight_impulse: np.ndarray | None = None,
        d_floats: jax.Array | None = None,
        counters: list[Any] | None = None,
    ) -> _Result:
        """`point` is the gradient and the weights, which are 0 if it is left out."""
        impulses = zip(self._still, (d_floats, grad_impulse, weight_impulse), strict=True)
        tangents = tuple(zeros if impulse is None else impulse for zeros, impulse in impulses)
        result = self._call(counters or self._counters, (floats, *(point or self._idle)), tangents)
        return result._replace(step=np.asarray(result.step), d_step=np.asarray(result.d_step))


def _is_float(leaf: Any) -> bool:
    return not _leaves.is_key(leaf) and _leaves.is_inexact(leaf)


def _update(
    optimizer: Any,
    loss: Loss,
    value: Any,
    like: Any,
    whole: Any,
    held: Any,
    counters: list[Any],
    primals: tuple,
    tangents: tuple,
) -> _Result:
    structure, slots = _structure(optimizer, like, held), jax.tree.leaves(held)

    def value_fn(params: Any) -> jax.Array:
        return loss.at(jax.tree.unflatten(jax.tree.structure(whole), jax.tree.leaves(params)))

    def update(floats: jax.Array, grad: jax.Array, weights: jax.Array) -> tuple:
        parts = iter(counters), iter(programs.unravel(floats, list(filter(_is_float, slots))))
        state = structure.unflatten(next(parts[_is_float(slot)]) for slot in slots)
        grads, params = programs.unravel(grad, like), programs.unravel(weights, like)
        steps, state = optax.with_extra_args_support(optimizer).update(
            grads, state, params, value=jnp.asarray(value), grad=grads, value_fn=value_fn
        )
        pairs = list(zip(jax.tree.leaves(state), map(_is_float, slots), strict=True))
        floats = programs.ravel([x for x, is_float in pairs if is_float], floats.dtype)
        return (programs.ravel(steps, grad.dtype), floats), [x for x, f in pairs if not f]

    outputs, derivatives, later = jax.jvp(update, primals, tangents, has_aux=True)
    return _Result(outputs[0], outputs[1], later, *derivatives)


def _structure(optimizer: Any, like: Any, held: Any) -> Any:
    """Returns the structure of the state for these weights. A framework may have wrapped it."""
    fresh = jax.eval_shape(optimizer.init, like)
    found, wanted = ([x.shape for x in jax.tree.leaves(tree)] for tree in (held, fresh))
    if found != wanted:
        raise ValueError(
            f"state has {len(found)} arrays, and they are not the {len(wanted)} that "
            "optimizer.init makes for the trained weights of params. Pass as params just what the "
            "optimizer updates, and give the loss the rest of the model in *args."
        )
    return jax.tree.structure(fresh)
