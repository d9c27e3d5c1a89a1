"""The gradients' reflection coefficient, and the two-step coefficients that it calls for.

The first reflection coefficient of a stream of gradients is `cos(g[k], g[k-1])`. It is near 0
where noise rules, and near -1 where the weights bounce between the walls of a valley.

It is read off the filter's buffer, so no copy of the last gradient is needed. Let the filter's pole
be m. If the correlation at lag j is `r**j`, the buffer's power is `(1 + m r) / (1 - m r)` times
what uncorrelated gradients would leave in it. The estimate is of `m r`, which is a little nearer 0.
"""

import jax
import jax.numpy as jnp

from optax_ts._stacks import inverse_root

# The weight of one step in the running estimate.
_NEWEST = 0.03
# Momentum itself makes noisy gradients oppose each other, and leaves this share of the power.
_USUAL = 0.7
_LEAST_CALM = 0.01
# The most that one reading may be above or below the power of uncorrelated gradients.
_WIDEST = 1e3


def readings(carry_power: jax.Array, white_power: jax.Array) -> jax.Array:
    """Returns the inverse hyperbolic tangent of each matrix's coefficient, from one step.

    Args:
        carry_power: The mean square of the buffer.
        white_power: What that would be if the gradients had been uncorrelated.
    """
    scale = inverse_root(white_power)
    ratio = jnp.where(scale > 0, carry_power * scale**2, 1)
    return jnp.log(jnp.clip(ratio, 1 / _WIDEST, _WIDEST)) / 2


def update(reflection: jax.Array, reading: jax.Array, seen: jax.Array) -> jax.Array:
    """Takes in one step's reading, the `seen`th."""
    old = jnp.arctanh(reflection)
    return jnp.tanh(old + (reading - old) * jnp.maximum(_NEWEST, 1 / jnp.maximum(seen, 1)))


def calm(reflection: jax.Array) -> jax.Array:
    """Returns 1 where noise rules, falling to nearly 0 as the gradients bounce."""
    return jnp.clip((1 + reflection) / (1 - reflection) / _USUAL, _LEAST_CALM, 1)


def coefficients(calm: jax.Array, haste: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns rho0, sigma0 and sigma1, for a filter whose memory grows as the gradients bounce.

    `haste`, from 1 to 9, shortens the memory. The pole lies between 0.1 and 0.994, and
    `-sigma0 < sigma1 < 0`. So the paper's conditions hold for every curvature up to some positive
    limit, whatever the reflection coefficient.
    """
    pole, newest = 1 - 0.1 * haste * calm**0.58, 0.14 * calm**0.8
    return 1 + pole, 1 - (1 - newest) * pole, -newest * pole
