"""The two-step method in one buffer.

With m = rho0 - 1, the step is d[k] = m[k] d[k-1] + a[k] g[k] + b[k] g[k-1]. The buffer carries the
part of the next step that is already known, c[k+1] = m[k+1] d[k] + b[k+1] g[k], so that
d[k] = c[k] + a[k] g[k].
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ts import _in_place, _leaves, _scalars


class ScaleByTwoStepState(NamedTuple):
    """State of `scale_by_two_step` and `compact_two_step`.

    Attributes:
        count: The number of updates made so far.
        carry: The next update, less the term in the next gradient.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    carry: optax.Updates


class Terms(NamedTuple):
    """a[k], m[k+1] and b[k+1]. None leaves the last one out."""

    grad: jax.Array
    next_momentum: jax.Array
    next_prev_grad: jax.Array | None


def scale_by_two_step(
    *,
    rho0: optax.ScalarOrSchedule = 1.9,
    sigma0: optax.ScalarOrSchedule = 1.0,
    sigma1: optax.ScalarOrSchedule | None = None,
    accumulator_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Passes gradients through the two-step filter, which has one pole and one zero.

        d[k] = (rho0 - 1) d[k-1] + sigma0 g[k] + sigma1 g[k-1]

    It keeps one buffer, needs no `params` and goes anywhere in a chain. Followed by
    `optax.scale_by_learning_rate`, it treats a changing rate as `optax.sgd` and PyTorch do.

    Schedules of `rho0` and `sigma1` are read one update ahead. A value that
    `optax.inject_hyperparams` supplies is not known that early, so a change to either of those
    two takes effect one update late.

    Args:
        rho0: 1 + momentum.
        sigma0: Coefficient of the current gradient.
        sigma1: Coefficient of the previous gradient; by default `-sigma0 / 2`.
        accumulator_dtype: Floating-point type of the buffer; by default that of the weights.
            Complex leaves keep their own type.

    Returns:
        A gradient transformation whose state is a `ScaleByTwoStepState`.

    Raises:
        ValueError: A concrete argument is not finite, or `rho0` lies outside [0, 2].

    Examples:
        >>> import jax.numpy as jnp, optax_ts
        >>> transform = optax_ts.scale_by_two_step(rho0=1.5, sigma1=0.25)
        >>> state = transform.init(jnp.array(0.0))
        >>> for grad in (1.0, 0.0, 0.0):
        ...     update, state = transform.update(jnp.array(grad), state)
        ...     print(update)
        1.0
        0.75
        0.375
    """
    return _filter(None, rho0, sigma0, sigma1, accumulator_dtype)


def compact_two_step(
    learning_rate: optax.ScalarOrSchedule,
    *,
    rho0: optax.ScalarOrSchedule = 1.9,
    sigma0: optax.ScalarOrSchedule = 1.0,
    sigma1: optax.ScalarOrSchedule | None = None,
    accumulator_dtype: jax.typing.DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The iterates of `two_step`, schedules included, in one buffer: half of Adam's state.

        u[k+1] - u[k] = (rho0 - 1) (u[k] - u[k-1]) - learning_rate (sigma0 g[k] + sigma1 g[k-1])

    It needs no `params`, though on a CPU it can be faster with them.

    Under `optax.inject_hyperparams`, a change to `rho0` or to `learning_rate * sigma1` takes effect
    one update late. Schedules passed directly have no such lag.

    Args:
        learning_rate: The paper's alpha.
        rho0: 1 + momentum.
        sigma0: Coefficient of the current gradient.
        sigma1: Coefficient of the previous gradient; by default `-sigma0 / 2`.
        accumulator_dtype: Floating-point type of the buffer; by default that of the weights.
            `jnp.bfloat16` makes the state a quarter of Adam's. Complex leaves keep their own type.

    Returns:
        A gradient transformation whose state is a `ScaleByTwoStepState`.

    Raises:
        ValueError: A concrete argument is not finite, the rate is negative, or `rho0` lies outside
            [0, 2].

    Examples:
        >>> import jax.numpy as jnp, optax_ts
        >>> optimizer = optax_ts.compact_two_step(0.1, accumulator_dtype=jnp.bfloat16)
        >>> optimizer.init(jnp.zeros(1000)).carry.nbytes
        2000
    """
    _scalars.check_nonnegative(learning_rate=learning_rate)
    return _filter(learning_rate, rho0, sigma0, sigma1, accumulator_dtype)


def _filter(
    learning_rate: optax.ScalarOrSchedule | None,
    rho0: optax.ScalarOrSchedule,
    sigma0: optax.ScalarOrSchedule,
    sigma1: optax.ScalarOrSchedule | None,
    accumulator_dtype: jax.typing.DTypeLike | None,
) -> optax.GradientTransformationExtraArgs:
    """Builds the filter, with `-learning_rate` folded into the sigmas if there is one."""
    sigma1 = _scalars.default_sigma1(sigma0, sigma1)
    _scalars.check_finite(sigma0=sigma0, sigma1=sigma1)
    _scalars.check_rho(rho0)
    if accumulator_dtype is not None:
        # `inject_hyperparams` takes jnp.bfloat16 for a schedule, and passes an array of that type.
        accumulator_dtype = jnp.result_type(accumulator_dtype)
        if not jnp.issubdtype(accumulator_dtype, jnp.floating):
            raise ValueError(
                f"accumulator_dtype={accumulator_dtype} is not a floating-point type. "
                "Pass jnp.float32 or jnp.bfloat16, or leave it out."
            )
    # Recovering the step from the new buffer divides by the momentum. From 0.5 up, that at most
    # doubles the buffer's rounding error; near 0 it would lose the step altogether.
    fixed_rho0 = _scalars.known(rho0)
    recoverable = fixed_rho0 is not None and abs(fixed_rho0 - 1) >= 0.5

    def scaled(sigma: optax.ScalarOrSchedule, count: jax.Array) -> jax.Array:
        value = _scalars.float_at(sigma, count)
        return value if learning_rate is None else -_scalars.float_at(learning_rate, count) * value

    def init(params: optax.Params) -> ScaleByTwoStepState:
        carry = _leaves.zeros(
            params, lambda own: own if accumulator_dtype is None else accumulator_dtype
        )
        return ScaleByTwoStepState(jnp.zeros([], jnp.int32), carry)

    def update(
        updates: optax.Updates,
        state: ScaleByTwoStepState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, ScaleByTwoStepState]:
        del extra_args
        next_count = optax.safe_increment(state.count)
        terms = Terms(
            grad=scaled(sigma0, state.count),
            next_momentum=_scalars.momentum(_scalars.at(rho0, next_count)),
            next_prev_grad=None if _scalars.known(sigma1) == 0 else scaled(sigma1, next_count),
        )

        def leaf(grad: Any, carry: Any, param: Any = None) -> tuple:
            if grad is None or carry is None:
                return None, carry
            if not _leaves.is_inexact(carry):
                return jnp.zeros_like(carry), carry
            # A 16-bit buffer is too coarse to recover a step from, even in its sign.
            recover = recoverable and carry.dtype.itemsize >= 4
            return step(terms, state.count, grad, carry, param, recover=recover)

        # With a rate, the updates are usually added to `params` as they are.
        hints = () if params is None or learning_rate is None else (params,)
        updates, carry = _leaves.map_leaves(leaf, 2, updates, state.carry, *hints)
        return updates, ScaleByTwoStepState(next_count, carry)

    return optax.GradientTransformationExtraArgs(init, update)


@partial(jax.jit, static_argnames="recover")
def step(
    terms: Terms,
    count: jax.Array,
    grad: jax.Array,
    carry: jax.Array,
    param: jax.Array | None,
    *,
    recover: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns one leaf's update and its next buffer."""
    dtype = max(map(_leaves.working_dtype, (carry.dtype, grad.dtype)), key=lambda d: d.itemsize)
    g, c = grad.astype(dtype), carry.astype(dtype)
    a, m = terms.grad.astype(dtype), terms.next_momentum.astype(dtype)
    b = None if terms.next_prev_grad is None else terms.next_prev_grad.astype(dtype)
    # Multiplied out, because JAX 0.10 sees through `stored` when the last operation is a scaling.
    carry = dithered(m * c + (m * a if b is None else m * a + b) * g, carry.dtype, count)
    if recover:
        # Nothing else then reads the old buffer, so it is overwritten in place.
        carry = _in_place.stored(carry)
        update = (carry.astype(dtype) if b is None else carry.astype(dtype) - b * g) * (1 / m)
        return update.astype(grad.dtype), carry
    update = (c + a * g).astype(grad.dtype)
    if param is not None and param.dtype == update.dtype:
        carry = _in_place.after(param + update, carry, count)
    return update, carry


def dithered(value: jax.Array, dtype: jnp.dtype, count: jax.Array) -> jax.Array:
    """Casts to `dtype`, without bias over the steps if that type is narrower than 32 bits.

    In bfloat16, 0.999 x rounds to the nearest value x, so the buffer would never decay. Adding up
    to half an ulp first, spread evenly by the golden ratio, makes it decay at the right mean rate.
    """
    if dtype.itemsize >= 4:
        return value.astype(dtype)
    value, info = value.astype(jnp.float32), jnp.finfo(dtype)
    golden = (count.astype(jnp.uint32) * jnp.uint32(0x9E3779B9)).astype(jnp.int32)
    dither = golden.astype(jnp.float32) * (float(info.eps) / 2**32)
    binade = (value.view(jnp.int32) & 0x7F800000).view(jnp.float32)
    moved = value + dither * jnp.maximum(binade, float(info.smallest_normal))
    # Just below a power of 2 the values lie twice as close, so crossing it would bias the result.
    crossed = (jnp.abs(moved) < binade) & (binade > float(info.smallest_normal))
    return jnp.where(crossed, value, moved).astype(dtype)
