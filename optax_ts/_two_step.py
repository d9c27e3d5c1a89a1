"""Eq. 4 of the paper, with the state (step, u[k-1], g[k-1])."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ts import _in_place, _leaves, _scalars


class TwoStepState(NamedTuple):
    """State of `two_step`.

    Attributes:
        count: The number of updates made so far.
        prev_params: u[k-1], to rounding; zeros before the first update. For 16-bit weights it is
            float32, and lies one unrounded step behind the weights.
        prev_grads: g[k-1].
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    prev_params: optax.Params
    prev_grads: optax.Updates


class _Terms(NamedTuple):
    """Factors of u[k] - u[k-1], u[k], g[k] and g[k-1] in the step. None leaves a term out."""

    momentum: jax.Array
    leak: jax.Array | None
    grad: jax.Array
    prev_grad: jax.Array | None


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

    with u[-1] = u[0] and g[-1] = 0. Update k, counted from 0, reads every schedule at k.

    The defaults have a momentum of 0.9 and a negative `sigma1`, which beat heavy ball in
    docs/results.md. As their sigmas add up to 1/2, take twice the rate of `optax.sgd`.

    `update` needs `params`, and this transformation goes last in a chain: whatever else moves
    the weights between two updates becomes momentum. `compact_two_step` has neither limit.

    Args:
        learning_rate: The paper's alpha.
        rho0: Weight of u[k], which is 1 + momentum.
        rho1: Weight of u[k-1]. None means exactly `1 - rho0`, and so does a value that differs
            from it only by rounding.
        sigma0: Weight of the current gradient.
        sigma1: Weight of the previous gradient; by default `-sigma0 / 2`.

    Returns:
        A gradient transformation whose state is a `TwoStepState`.

    Raises:
        ValueError: A concrete argument is not finite, or rho has a root outside the unit circle.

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
    _scalars.check_finite(learning_rate=learning_rate, sigma0=sigma0, sigma1=sigma1)
    _scalars.check_rho(rho0, rho1)

    # Recovering u[k] divides by rho0, so it needs a rho0 that is known not to be small.
    recover = rho1 is None and (_scalars.known(rho0) or 0) >= 1

    # Otherwise the buffer of g[k-1] doubles as scratch space, and must be read first to be reused.
    skip_prev_grad = recover and _scalars.known(sigma1) == 0

    def terms_at(count: jax.Array) -> _Terms:
        rate, current, previous = (
            _scalars.as_float(_scalars.at(value, count))
            for value in (learning_rate, sigma0, sigma1)
        )
        return _Terms(
            *_momentum_and_leak(_scalars.at(rho0, count), _scalars.at(rho1, count)),
            grad=-rate * current,
            prev_grad=None if skip_prev_grad else -rate * previous,
        )

    def init(params: optax.Params) -> TwoStepState:
        # Zeros, because a state that holds the caller's arrays cannot be donated with them.
        return TwoStepState(
            count=jnp.zeros([], jnp.int32),
            prev_params=_leaves.zeros(params, _leaves.working_dtype),
            prev_grads=_leaves.zeros(params),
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
        terms = terms_at(state.count)

        def step(grad: Any, param: Any, prev_param: Any, prev_grad: Any) -> tuple:
            if prev_param is None:
                return None, None, None
            if grad is None:
                # The leaf may get its first gradient later, and must then start from rest.
                return (
                    None,
                    jax.tree.map(partial(_previous, state.count), prev_param, param),
                    prev_grad,
                )
            if not _leaves.is_inexact(prev_param):
                return jnp.zeros_like(prev_param), prev_param, prev_grad
            return _step(terms, state.count, grad, param, prev_param, prev_grad, recover=recover)

        updates, prev_params, prev_grads = _leaves.map_leaves(
            step, 3, updates, params, state.prev_params, state.prev_grads
        )
        return updates, TwoStepState(optax.safe_increment(state.count), prev_params, prev_grads)

    return optax.GradientTransformationExtraArgs(init, update)


def _momentum_and_leak(rho0: Any, rho1: Any) -> tuple[jax.Array, jax.Array | None]:
    """Writes `rho0 u + rho1 u_prev` as `u + momentum (u - u_prev) + leak u`."""
    momentum = _scalars.momentum(rho0)
    if rho1 is None:
        return momentum, None
    # In bfloat16, 1.95 - 0.95 is 1.0039. Taken at its word, that grows u by 0.4% a step.
    leak = momentum + _scalars.as_float(rho1)
    leak = jnp.where(jnp.abs(leak) <= _scalars.resolution(rho0, rho1), 0, leak)
    return _scalars.keep_damped(-_scalars.as_float(rho1), rho1), leak


def _previous(count: jax.Array, prev_param: jax.Array, param: jax.Array) -> jax.Array:
    """Returns u[k-1], which at the first update is the live u[0]."""
    return jnp.where(count == 0, jnp.asarray(param, prev_param.dtype), prev_param)


@partial(jax.jit, static_argnames="recover")
def _step(
    terms: _Terms,
    count: jax.Array,
    grad: jax.Array,
    param: jax.Array,
    prev_param: jax.Array,
    prev_grad: jax.Array,
    *,
    recover: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns one leaf's update and its next u[k-1] and g[k-1]."""
    dtype = _leaves.working_dtype(param.dtype)
    u = param.astype(dtype)

    def force_of(terms: _Terms) -> jax.Array:
        force = terms.grad.astype(dtype) * grad.astype(dtype)
        if terms.prev_grad is not None:
            force += terms.prev_grad.astype(dtype) * prev_grad.astype(dtype)
        return force if terms.leak is None else force + terms.leak.astype(dtype) * u

    def step_from(u: jax.Array, force: jax.Array) -> jax.Array:
        return _coast(terms.momentum, u - _previous(count, prev_param, u), u, force) + force

    step = step_from(u, force_of(terms))
    if param.dtype != dtype:
        # Two 16-bit weights differ by the rounded step, which is far too coarse to be momentum.
        step = _in_place.stored(step)
        # XLA may skip a cast to 16 bits and back, but `last` must be what the caller will hold.
        bits = jnp.finfo(dtype).nexp, jnp.finfo(param.dtype).nmant
        update = jax.lax.reduce_precision(step, *bits).astype(param.dtype)
        last = jax.lax.reduce_precision(_in_place.stored(param + update).astype(dtype), *bits)
        kept = last - step
    elif recover and _in_place.on_cpu():
        # The weights are overwritten first, which saves one pass over memory in four. The step is
        # linear in u[k] but for rounding, so two Newton iterations get u[k] back from u[k+1].
        update = step
        moved = _in_place.stored(param + update)
        force = force_of(jax.tree.map(lambda term: _in_place.opaque(term, count), terms))
        gain = (1 / jnp.where(count == 0, 1, 1 + terms.momentum)).astype(dtype)
        kept = prev_param + gain * (moved - prev_param - force)
        last = kept = kept + gain * (moved - (kept + step_from(kept, force)))
    else:
        step = _in_place.stored(step)
        kept = _in_place.after(step, u, count)
        update = _in_place.after(kept, step, count)
        last = param + update
    kept_grad = grad.astype(prev_grad.dtype)
    if terms.prev_grad is None:
        kept_grad = _in_place.over(prev_grad, kept_grad, count)
    return update, kept, _in_place.after(last, kept_grad, count)


def _coast(momentum: jax.Array, velocity: jax.Array, u: jax.Array, force: jax.Array) -> jax.Array:
    """Returns `momentum * velocity`, made to die out despite the rounding of `u`.

    The velocity is a whole number of ulps of `u`, and 0.9 times 4 ulps rounds back to 4, for ever.
    So where no force is felt, the velocity loses at least one ulp a step. Elsewhere it is exact.
    """
    if jnp.iscomplexobj(u):
        parts = (_coast(momentum, f(velocity), f(u), f(force)) for f in (jnp.real, jnp.imag))
        return jax.lax.complex(*parts)
    ulp = 0.75 * float(jnp.finfo(u.dtype).eps) * jnp.abs(u)  # 0.75 to 1.5 true ulps
    coasting = (jnp.abs(force) < ulp / 2) & (jnp.abs(momentum) < 1)
    kept = momentum.astype(u.dtype) * velocity
    room = jnp.abs(velocity) - ulp
    excess = jnp.abs(kept) - jnp.where(room > 0, room, 0)
    excess = jnp.where(coasting & (excess > 0), jnp.copysign(excess, kept), 0)
    # Rounding has no derivative, so the correction has none.
    return kept - jax.lax.stop_gradient(excess)
