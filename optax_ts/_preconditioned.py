"""The recipe: the two-step filter, then orthogonal steps sized by the weights that they move."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ts import _gradient_size, _leaves, _scalars
from optax_ts._compact import scale_by_two_step

# The last four of the five Newton-Schulz steps of Dion (Ahn et al., 2025), as Optax lists them.
# Optax's "aol" rescaling stands in for the first.
_NEWTON_SCHULZ = (
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
# A leaf whose gradient is below this share of the usual size fades out, and is not normalised.
_FAINT = 1e-9
# A leaf takes a shorter step once its filtered gradient is this many times its current one.
_STALE = 10.0
# The most that one entry may move, in typical steps. It matters where few entries have a gradient.
_LARGEST_ENTRY = 4.0
# A matrix counts as at least this share of LeCun's starting size, so that one of zeros can move.
_LEAST_SIZE = 0.3
# Vectors move by this share of the rate. More suits batch norm, and kills ReLUs that have none.
_VECTOR_SHARE = 0.2
# The limit on rate / (1 - momentum). It admits 0.1 and 0.95, even when rounded to bfloat16.
_MOST_REACH = 2.2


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

    Gradients are divided by their usual size, with spikes cut to three times that, and pass through
    `scale_by_two_step`. Each leaf with two or more axes is folded into the squarest matrix that
    keeps its axes in order, and orthogonalised as in Muon. Its columns are brought to one root mean
    square (rms), which is 1 at full rank. With that direction d,

        r = learning_rate (1 - k / total_steps)
        u[k+1] = u[k] - f r (rms(u[k]) d + shrinkage r u[k])

    f is the size of the whole gradient over its usual size, and at most 1. Without it, the weights
    would go on growing once the training data is fitted. No entry of d exceeds 4. Vectors and
    scalars are only normalised, take 0.2 max(1, rms(u[k])) for their size, and do not shrink.

    A weight whose gradient is 0 neither moves nor shrinks, and does not count in rms(u[k]). A leaf
    slows to a stop as its gradient falls below a tenth of its filtered gradient. `update` needs
    `params`.

    Args:
        total_steps: The number of updates in the run. The rate falls to 0 there, and stays at 0.
        learning_rate: The share of its own size by which a matrix moves in the first update; by
            default `1 / sqrt(total_steps)`, up to 0.1. A schedule multiplies the fall to 0.
        rho0: 1 + momentum.
        sigma0: Coefficient of the current gradient.
        sigma1: Coefficient of the previous gradient; by default `-0.65 sigma0`.
        shrinkage: Weight decay, in units of the squared rate. Steps make a matrix grow by that
            square, so this offsets the growth alike at every rate.

    Returns:
        A gradient transformation whose state holds one buffer for each leaf.

    Raises:
        ValueError: A concrete argument cannot work, or `learning_rate / (1 - momentum)` is above
            2.2, where the weights run away.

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
    with jax.ensure_compile_time_eval():  # So that it is checked under `jit` too.
        first_rate = default_rate(total_steps) if learning_rate is None else learning_rate
    _scalars.check_nonnegative(learning_rate=first_rate, shrinkage=shrinkage)
    sigma1 = _scalars.default_sigma1(sigma0, sigma1, share=0.65)
    two_step_filter = scale_by_two_step(rho0=rho0, sigma0=sigma0, sigma1=sigma1)
    _check_reach(_scalars.known(first_rate), _scalars.known(rho0))

    def init(params: optax.Params) -> tuple:
        return two_step_filter.init(params), _gradient_size.init()

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, tuple]:
        del extra_args
        if params is None:
            raise ValueError(
                "preconditioned_two_step needs the weights. Call update(grads, state, params)."
            )
        filter_state, size_state = state
        count = filter_state.count
        left = jnp.maximum(1 - _scalars.as_float(count) / length, 0)
        rate = _scalars.float_at(first_rate, count) * left
        # A scheduled rate is not checked, and however high it goes must not shrink past 0.
        decay = jnp.minimum(rate * _scalars.float_at(shrinkage, count), 1 / jnp.maximum(rate, 1e-9))
        divisor, share, size_state = _gradient_size.update(updates, size_state)

        def rescale(grad: Any) -> Any:
            if not _leaves.is_trained(grad):
                return grad
            dtype = _leaves.working_dtype(jnp.result_type(grad))
            return jnp.asarray(grad, dtype) / divisor.astype(dtype)

        def leaf(grad: Any, rescaled: Any, filtered: Any, param: Any) -> tuple:
            if not _leaves.is_trained(filtered):
                return (filtered,)
            step: Any = _step
            sharding = jax.typeof(filtered).sharding
            # Explicit axes would ask how to shard each product, which the compiler can decide.
            if axes := sharding.mesh.explicit_axes:
                step = jax.sharding.auto_axes(_step, axes=axes, out_sharding=sharding)
            update = step(rescaled, filtered, param, rate * share, decay)
            return (update.astype(jnp.result_type(grad)),)

        rescaled = jax.tree.map(rescale, updates)
        filtered, filter_state = two_step_filter.update(rescaled, filter_state)
        (updates,) = _leaves.map_leaves(leaf, 1, updates, rescaled, filtered, params)
        return updates, (filter_state, size_state)

    return optax.GradientTransformationExtraArgs(init, update)


def default_rate(total_steps: ArrayLike) -> jax.Array:
    """Returns the recipe's first rate for a run of this length."""
    return jnp.maximum(_scalars.as_float(total_steps), 100) ** -0.5


def _check_reach(rate: float | None, rho0: float | None) -> None:
    """Refuses a rate at which one direction, repeated by the momentum, outgrows the weights."""
    if rate is not None and rho0 is not None and rate > _MOST_REACH * (2 - rho0):
        raise ValueError(
            f"learning_rate={rate:.3g} with rho0={rho0:g} would make the weights run away: the "
            "recipe's rate is the share of its own size by which a matrix moves in each step. "
            "Leave both at their defaults, or keep learning_rate below 2 - rho0."
        )


@jax.jit
@jax.numpy_dtype_promotion("standard")  # Optax's Muon mixes integers, reals and complex numbers.
def _step(
    grad: jax.Array, filtered: jax.Array, param: jax.Array, stride: jax.Array, decay: jax.Array
) -> jax.Array:
    """Returns one leaf's update."""
    live = grad != 0
    param = jnp.where(live, param.astype(filtered.dtype), 0)
    power = _mean_square(param) / jnp.maximum(live.mean(dtype=param.real.dtype), 1 / param.size)
    inverse = jax.lax.rsqrt(_mean_square(filtered) + _FAINT**2)
    direction = filtered * inverse
    # Haiku and Equinox give some gains and biases axes of length 1, to broadcast over images.
    if param.ndim < 2 or (param.ndim > 2 and max(param.shape) == param.size):
        step = _VECTOR_SHARE * jnp.sqrt(jnp.maximum(power, 1)) * _clipped(direction)
    else:
        matrix = _orthogonalized(direction.reshape(_squarest(direction.shape)))
        columns = _mean_square(matrix, axis=0)[None]
        # Even out the columns. A gradient of low rank, as in a wide layer, keeps its shorter step.
        rank_share = columns.mean() * max(matrix.shape)
        matrix *= jnp.sqrt(rank_share + _FAINT**2) * jax.lax.rsqrt(columns + 1e-12)
        size = jnp.sqrt(jnp.maximum(power, _LEAST_SIZE**2 / len(matrix)))
        step = size * _clipped(matrix).reshape(param.shape) + decay * param
    freshness = jnp.minimum(_mean_square(grad * (_STALE * inverse)), 1)
    return jnp.where(live, -stride * freshness * step, 0)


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


def _mean_square(x: jax.Array, axis: int | None = None) -> jax.Array:
    return jnp.mean((x * x.conj()).real, axis)


def _clipped(x: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(x):
        return jax.lax.complex(_clipped(x.real), _clipped(x.imag))
    return jnp.clip(x, -_LARGEST_ENTRY, _LARGEST_ENTRY)
