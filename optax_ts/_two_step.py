"""Eq. 4 of the paper."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ts import _in_place, _leaves, _scalars


class TwoStepState(NamedTuple):
    """State of `two_step`.

    Attributes:
        count: The number of updates made so far.
        prev_params: u[k-1], the weights that the last update was given; zeros before the first.
        prev_grads: g[k-1].
        prev_step: d[k-1], the last update, in at least 32 bits.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    prev_params: optax.Params
    prev_grads: optax.Updates
    prev_step: optax.Updates


class _Terms(NamedTuple):
    """The factors of d[k-1], u[k-1], g[k] and g[k-1] in d[k]. None leaves u[k-1] out."""

    momentum: jax.Array
    excess: jax.Array | None
    grad: jax.Array
    prev_grad: jax.Array


def two_step(
    learning_rate: optax.ScalarOrSchedule,
    *,
    rho0: optax.ScalarOrSchedule = 1.9,
    rho1: optax.ScalarOrSchedule | None = None,
    sigma0: optax.ScalarOrSchedule = 1.0,
    sigma1: optax.ScalarOrSchedule | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The linear two-step method (Rodriguez, Eq. 4).

        u[k+1] = rho0 u[k] + rho1 u[k-1] - learning_rate (sigma0 g[k] + sigma1 g[k-1])

    with u[-1] = u[0] and g[-1] = 0. Update k, counted from 0, reads every schedule at k, and is

        d[k] = (rho0 - 1) d[k-1] + (rho0 + rho1 - 1) u[k-1]
               - learning_rate (sigma0 g[k] + sigma1 g[k-1])

    which is the same equation when u[k+1] = u[k] + d[k]. As d is kept and not read off the
    weights, their rounding, a projection or a later link of the chain never becomes momentum.

    The defaults have a momentum of 0.9 and a negative `sigma1`, which beat heavy ball in
    our studies. As their sigmas add up to 1/2, take twice the rate of `optax.sgd`.

    `update` needs `params`. `compact_two_step` takes the same steps with a third of the state.

    Args:
        learning_rate: The paper's alpha.
        rho0: Coefficient of u[k], which is 1 + momentum.
        rho1: Coefficient of u[k-1]. None means exactly `1 - rho0`, and so does a value that differs
            from it only by rounding.
        sigma0: Coefficient of the current gradient.
        sigma1: Coefficient of the previous gradient; by default `-sigma0 / 2`.

    Returns:
        A gradient transformation whose state is a `TwoStepState`.

    Raises:
        ValueError: A concrete argument is not finite, the rate is negative, or rho has a root
            outside the unit circle.

    Examples:
        >>> import jax.numpy as jnp, optax, optax_ts
        >>> optimizer = optax_ts.two_step(0.25, rho0=1.5, sigma1=0.5)
        >>> params = jnp.array(1.0)
        >>> state = optimizer.init(params)
        >>> for _ in range(2):
        ...     updates, state = optimizer.update(2 * params, state, params)
        ...     params = optax.apply_updates(params, updates)
        ...     print(params)
        0.5
        -0.25
    """
    sigma1 = _scalars.default_sigma1(sigma0, sigma1)
    _scalars.check_nonnegative(learning_rate=learning_rate)
    _scalars.check_finite(sigma0=sigma0, sigma1=sigma1)
    _scalars.check_rho(rho0, rho1)

    def terms_at(count: jax.Array) -> _Terms:
        first, second = _scalars.at(rho0, count), _scalars.at(rho1, count)
        rate = _scalars.float_at(learning_rate, count)
        return _Terms(
            momentum=_scalars.momentum(first),
            excess=None if rho1 is None else _scalars.excess(first, second),
            grad=-rate * _scalars.float_at(sigma0, count),
            prev_grad=-rate * _scalars.float_at(sigma1, count),
        )

    def init(params: optax.Params) -> TwoStepState:
        # Zeros, because a state that holds the caller's arrays cannot be donated with them.
        return TwoStepState(
            count=jnp.zeros([], jnp.int32),
            prev_params=_leaves.zeros(params),
            prev_grads=_leaves.zeros(params),
            prev_step=_leaves.zeros(params, _leaves.working_dtype),
        )

    def update(
        updates: optax.Updates,
        state: TwoStepState,
        params: optax.Params | None = None,
        **extra_args: Any,
    ) -> tuple[optax.Updates, TwoStepState]:
        del extra_args
        if params is None:
            raise ValueError(
                "two_step needs the current weights: call update(grads, state, params), "
                "or use compact_two_step, which takes the same steps without them."
            )
        count, terms = state.count, terms_at(state.count)

        def leaf(grad: Any, param: Any, prev_param: Any, *others: Any) -> tuple:
            if prev_param is None:
                return None, None, *others
            if grad is None:
                kept = jax.tree.map(lambda old, u: _in_place.over(old, u, count), prev_param, param)
                return None, kept, *others
            if not _leaves.is_inexact(prev_param):
                return jnp.zeros_like(prev_param), _in_place.over(prev_param, param, count), *others
            return _advance(terms, count, grad, param, prev_param, *others)

        updates, *buffers = _leaves.map_leaves(leaf, 4, updates, params, *state[1:])
        return updates, TwoStepState(optax.safe_increment(count), *buffers)

    return optax.GradientTransformationExtraArgs(init, update)


def _eq4(
    terms: _Terms, d_prev: jax.Array, u_prev: jax.Array, g: jax.Array, g_prev: jax.Array
) -> jax.Array:
    """Returns d[k]."""
    d = terms.momentum * d_prev + terms.grad * g + terms.prev_grad * g_prev
    if terms.excess is None:
        return d
    # An infinite weight is a mask, and stays one.
    return d + terms.excess * jnp.where(jnp.isinf(u_prev), 0, u_prev)


@jax.jit
def _advance(
    terms: _Terms,
    count: jax.Array,
    grad: jax.Array,
    param: jax.Array,
    prev_param: jax.Array,
    prev_grad: jax.Array,
    prev_step: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Returns one leaf's update, and its three buffers for the next one."""
    u_prev = _leaves.select(count == 0, param.astype(prev_param.dtype), prev_param)
    step = _eq4(*optax.tree.cast((terms, prev_step, u_prev, grad, prev_grad), prev_step.dtype))

    # The rest is `return step, param, grad, step`, with each buffer written after it is read.
    step = _in_place.stored(step)
    prev_param = _in_place.after(step, _in_place.over(prev_param, param, count), count)
    prev_grad = _in_place.after(step, _in_place.over(prev_grad, grad, count), count)
    return _in_place.after(prev_param, step.astype(param.dtype), count), prev_param, prev_grad, step
