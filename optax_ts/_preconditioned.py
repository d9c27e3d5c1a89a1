"""The recipe: the two-step filter, then orthogonal steps sized by the weights that they move."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ts import _leaves, _scalars
from optax_ts._compact import scale_by_two_step

# The last four of the five Newton-Schulz steps of Dion (Ahn et al., 2025), as Optax lists them.
# Optax's "aol" rescaling stands in for the first.
_NEWTON_SCHULZ = (
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# Steps are normalised, so they would never fade. They do once the filter's output is this small.
_FAINT = 1e-12
# The most that one entry may move, in typical steps. It matters where few entries have a gradient.
_LARGEST_ENTRY = 4.0
# A matrix counts as at least this share of LeCun's starting size, so that one of zeros can move.
_LEAST_SIZE = 0.3
# Vectors move by this share of the rate. More suits batch norm, and kills ReLUs that have none.
_VECTOR_SHARE = 0.2
# The number of updates that the usual size of the filter's output is averaged over.
_MEMORY = 300
# The most that one update counts for in that mean, so that a spike does not stall the run.
_SPIKE = 3.0


class PreconditionState(NamedTuple):
    """The number of updates so far, and the running mean of the filtered gradient's norm."""

    count: jax.Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    usual_norm: jax.Array


def preconditioned_two_step(
    *,
    total_steps: ArrayLike,
    learning_rate: optax.ScalarOrSchedule | None = None,
    rho0: optax.ScalarOrSchedule = 1.9,
    sigma0: optax.ScalarOrSchedule = 1.0,
    sigma1: optax.ScalarOrSchedule | None = None,
    shrinkage: optax.ScalarOrSchedule = 4.5,
) -> optax.GradientTransformationExtraArgs:
    """A recipe for training a network from scratch, with no tuning and half of Adam's state.

    Gradients pass through `scale_by_two_step`. Each leaf with two or more axes is folded into the
    squarest matrix that keeps its axes in order, and orthogonalised as in Muon. Its columns are
    brought to one root mean square (rms), which is 1 at full rank. With that direction d,

        r = learning_rate (1 - k / total_steps)
        u[k+1] = u[k] - f r (rms(u[k]) d + shrinkage r u[k])

    f is the norm of the whole filtered gradient over its recent mean, and at most 1. Without it,
    the weights would go on growing once the training data is fitted. No entry of d exceeds 4.
    Vectors and scalars are only normalised, take 0.2 max(1, rms(u[k])) for their size, and do not
    shrink. `update` needs `params`.

    Args:
        total_steps: The number of updates in the run. The rate falls to 0 there, and stays at 0.
        learning_rate: The share of its own size by which a matrix moves in the first update; by
            default `1 / sqrt(total_steps)`, up to 0.1. Fine-tuning needs less. A schedule
            multiplies the fall to 0.
        rho0: 1 + momentum.
        sigma0: Weight of the current gradient.
        sigma1: Weight of the previous gradient; by default `-0.65 sigma0`. Only the ratio matters.
        shrinkage: Weight decay, in units of the squared rate. Steps make a matrix grow by that
            square, so this offsets the growth alike at every rate.

    Returns:
        A gradient transformation whose state holds one buffer for each leaf.

    Raises:
        ValueError: A concrete argument cannot work.

    Examples:
        >>> import jax.numpy as jnp, optax_ts
        >>> optimizer = optax_ts.preconditioned_two_step(total_steps=10_000)
        >>> params = jnp.ones((2, 2))
        >>> grads = jnp.array([[100.0, 0.0], [0.0, 0.001]])
        >>> updates, state = optimizer.update(grads, optimizer.init(params), params)
        >>> print(f"{updates[0, 0]:.3f} {updates[1, 1]:.3f}")
        -0.015 -0.015
    """
    _scalars.check_positive(total_steps=total_steps)
    length = _scalars.as_float(total_steps)
    first_rate = default_rate(length) if learning_rate is None else learning_rate
    _scalars.check_finite(learning_rate=first_rate, shrinkage=shrinkage)

    sigma1 = _scalars.default_sigma1(sigma0, sigma1, share=0.65)

    def rate(count: ArrayLike) -> jax.Array:
        left = jnp.maximum(1 - _scalars.as_float(count) / length, 0)
        return _scalars.as_float(_scalars.at(first_rate, count)) * left

    return optax.chain(
        scale_by_two_step(rho0=rho0, sigma0=sigma0, sigma1=sigma1),
        _precondition(rate, shrinkage),
    )


def default_rate(total_steps: ArrayLike) -> jax.Array:
    """Returns the recipe's first rate for a run of this length."""
    return jnp.maximum(_scalars.as_float(total_steps), 100) ** -0.5


def _precondition(
    rate: optax.Schedule, shrinkage: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    """Turns filtered gradients into steps."""

    def init(params: optax.Params) -> PreconditionState:
        return PreconditionState(jnp.zeros([], jnp.int32), _scalars.as_float(0))

    def update(updates: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple:
        if params is None:
            raise ValueError(
                "preconditioned_two_step needs the weights. Call update(grads, state, params)."
            )
        count, now = optax.safe_increment(state.count), rate(state.count)
        norm = _norm([leaf for leaf in jax.tree.leaves(updates) if _is_trained(leaf)])
        window = _scalars.as_float(jnp.minimum(count, _MEMORY))
        counted = jnp.where(count > 1, jnp.minimum(norm, _SPIKE * state.usual_norm), norm)
        usual = state.usual_norm + (counted - state.usual_norm) / window
        stride = now * jnp.minimum(norm / usual, 1)
        decay = now * _scalars.as_float(_scalars.at(shrinkage, state.count))

        def one(filtered: Any, param: Any) -> tuple:
            if not _is_trained(filtered):
                return (filtered,)
            step: Any = _step
            sharding = jax.typeof(filtered).sharding
            # Explicit axes would ask how to shard each product, which the compiler can decide.
            if axes := sharding.mesh.explicit_axes:
                step = jax.sharding.auto_axes(_step, axes=axes, out_sharding=sharding)
            return (step(filtered, param, stride, decay),)

        (updates,) = _leaves.map_leaves(one, 1, updates, params)
        return updates, PreconditionState(count, usual)

    return optax.GradientTransformation(init, update)


@jax.jit
@jax.numpy_dtype_promotion("standard")  # Optax's Muon mixes integers, reals and complex numbers.
def _step(filtered: jax.Array, param: jax.Array, stride: jax.Array, decay: jax.Array) -> jax.Array:
    """Returns one leaf's update."""
    dtype = _leaves.working_dtype(filtered.dtype)
    direction, param = filtered.astype(dtype), param.astype(dtype)
    power = _mean_square(direction)
    direction *= jax.lax.rsqrt(power + _FAINT**2)
    # Haiku and Equinox give some gains and biases axes of length 1, to broadcast over images.
    if param.ndim < 2 or (param.ndim > 2 and max(param.shape) == param.size):
        step = _VECTOR_SHARE * jnp.sqrt(jnp.maximum(_mean_square(param), 1)) * _clipped(direction)
    else:
        matrix = _orthogonalized(direction.reshape(_squarest(direction.shape)))
        columns = _mean_square(matrix, axis=0)[None]
        # Even out the columns. A gradient of low rank, as in a wide layer, keeps its shorter step.
        rank_share = columns.mean() * max(matrix.shape)
        matrix *= jnp.sqrt((rank_share + _FAINT**2) / (columns + _FAINT))
        size = jnp.sqrt(jnp.maximum(_mean_square(param), _LEAST_SIZE**2 / len(matrix)))
        step = size * _clipped(matrix).reshape(param.shape) + decay * param
        step *= power / (power + _FAINT**2)
    return (-stride * step).astype(filtered.dtype)


def _orthogonalized(matrix: jax.Array) -> jax.Array:
    """Muon without its momentum, which leaves it no state to keep."""
    muon = optax.contrib.scale_by_muon(
        _NEWTON_SCHULZ, len(_NEWTON_SCHULZ), beta=0.0, nesterov=False, preconditioning="aol"
    )
    return muon.update(matrix, muon.init(matrix))[0]


def _squarest(shape: tuple[int, ...]) -> tuple[int, int]:
    """Splits the axes in two. In Flax's kernels, that nearly always parts inputs from outputs."""
    return min(
        ((math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))), key=max
    )


def _is_trained(leaf: Any) -> bool:
    return leaf is not None and _leaves.is_inexact(leaf) and leaf.size > 0


def _norm(leaves: list[jax.Array]) -> jax.Array:
    """Returns the norm of all the leaves together, which is never 0."""
    squares = (_scalars.as_float(_mean_square(leaf)) * float(leaf.size) for leaf in leaves)
    return jnp.sqrt(sum(squares, _scalars.as_float(_FAINT**2)))


def _mean_square(x: jax.Array, axis: int | None = None) -> jax.Array:
    x = x.astype(_leaves.working_dtype(x.dtype))
    return jnp.mean((x * x.conj()).real, axis)


def _clipped(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return jax.lax.complex(_clipped(x.real), _clipped(x.imag))
    return jnp.clip(x, -_LARGEST_ENTRY, _LARGEST_ENTRY)
