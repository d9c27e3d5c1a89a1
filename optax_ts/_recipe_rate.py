"""The recipes' rate, over a run of known or unknown length."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ts import _scalars

# The share of a run over which the rate rises at its start.
_WARM_UP = 0.04
# The rate is lowered in proportion to a power of `calm`, once that is below this.
_BOUNCING = 0.09
# What the power of the fall gains where the weights bounce, as they then need shorter last steps.
_SETTLE = 0.4
# A run without an end takes this share of the first rate of a run that ended now.
_OPEN_SHARE = 0.3


def default_rate(total_steps: ArrayLike) -> jax.Array:
    """Returns the highest rate of a run of this length."""
    return 1.1 * (_scalars.as_float(total_steps) + 100) ** -0.5


def open_rate(step: ArrayLike) -> jax.Array:
    """Returns the default rate at this step of a run without an end."""
    return _OPEN_SHARE * default_rate(step)


def rate_at(
    count: jax.Array, open_steps: jax.Array, total_steps: Any, learning_rate: Any, calm: jax.Array
) -> jax.Array:
    """Returns the rate of update `count`, in a run whose first `open_steps` had no end in view."""
    step, start = _scalars.as_float(count), _scalars.as_float(open_steps)
    brake = jnp.minimum(calm / _BOUNCING, 1) ** 0.6

    def chosen(default: jax.Array) -> jax.Array:
        return default if learning_rate is None else _scalars.float_at(learning_rate, count)

    def endless(step: jax.Array) -> jax.Array:
        return chosen(open_rate(step))

    if total_steps is None:
        return brake * endless(step)
    end = _scalars.as_float(total_steps)
    warm = chosen(default_rate(end)) * jnp.minimum((step + 1) / (_WARM_UP * end + 1), 1)
    left = jnp.where(step < end, (end - step) / jnp.maximum(end - start, 1e-9), 1)
    falling = jnp.where(start > 0, endless(start), warm) * left ** (1 + _SETTLE * (1 - calm))
    # A few steps too many must not spoil a finished run, and a wrong guess must not freeze it.
    return brake * jnp.where(step < end, falling, endless(step) * jnp.minimum(step / end - 1, 1))
