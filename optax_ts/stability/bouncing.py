"""A link that watches each leaf's gradient for bouncing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ts import _leaves, _reflection, _scalars


class ReflectionState(NamedTuple):
    """State of `track_reflection`.

    Attributes:
        reflection: For each leaf, the running estimate of `cos(g[k], g[k-1])`.
        pairs: For each leaf, the number of pairs of gradients that it has compared.
        last: The last gradient, with each leaf scaled to a mean square of 1.
    """

    reflection: Any
    pairs: Any
    last: optax.Updates


def track_reflection() -> optax.GradientTransformationExtraArgs:
    """A link for `optax.chain` that keeps each leaf's reflection coefficient, and changes nothing.

    The coefficient is the cosine between successive gradients, over about the last 30 steps. It is
    near 0 where noise rules, near 1 on a steady slope, and near -1 in a layer that bounces between
    the walls of a valley. Put the link first, where it sees the gradients. It keeps one buffer,
    and passes over a leaf's gradient if that is 0 or not finite.

    Returns:
        A gradient transformation whose state has the field `reflection`.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> optimizer = optax.chain(track_reflection(), optax.sgd(0.2))
        >>> params, curvature = {"flat": 1.0, "sharp": 1.0}, {"flat": 1.0, "sharp": 10.0}
        >>> state = optimizer.init(params)
        >>> for _ in range(3):
        ...     updates, state = optimizer.update(optax.tree.mul(curvature, params), state)
        ...     params = optax.apply_updates(params, updates)
        >>> {name: round(float(x), 2) for name, x in state[0].reflection.items()}
        {'flat': 1.0, 'sharp': -1.0}
    """

    def init(params: optax.Params) -> ReflectionState:
        last = _leaves.zeros(params)
        reflection, pairs = (jax.tree.map(lambda _: _scalars.as_float(0), last) for _ in range(2))
        return ReflectionState(reflection, pairs, last)

    def update(
        updates: optax.Updates, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[optax.Updates, ReflectionState]:
        del params, extra_args
        return updates, ReflectionState(*_leaves.map_leaves(_one_leaf, 3, updates, *state))

    return optax.GradientTransformationExtraArgs(init, update)


def _one_leaf(grad: Any, reflection: Any, pairs: Any, last: Any) -> tuple:
    if last is None or not _leaves.is_trained(grad):
        return reflection, pairs, last
    return _compare(grad, reflection, pairs, last)


@jax.jit
def _compare(grad: jax.Array, reflection: jax.Array, pairs: jax.Array, last: jax.Array) -> tuple:
    def power(x: jax.Array) -> jax.Array:
        return _leaves.shared_like(_scalars.as_float(jnp.mean((x * x.conj()).real)), reflection)

    dtype = _leaves.working_dtype(last.dtype)
    grad, before = jax.lax.stop_gradient(grad).astype(dtype), last.astype(dtype)
    grad /= jnp.abs(grad).max().astype(dtype)  # The squares themselves may overflow.
    grad /= jnp.sqrt(size := power(grad)).astype(dtype)
    # The sum of two gradients has `(1 + r) / (1 - r)` times the power of their difference.
    reading = _reflection.readings(power(grad + before), power(grad - before) + 1e-6)
    seen = size > 0  # NaN too is passed over.
    compared = seen & (power(before) > 0)
    return (
        jnp.where(compared, _reflection.update(reflection, reading, pairs + 1), reflection),
        jnp.where(compared, pairs + 1, pairs),
        jnp.where(seen, grad.astype(last.dtype), last),
    )
