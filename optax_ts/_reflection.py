"""The gradients' reflection coefficient, and the two-step coefficients that it calls for.

The first reflection coefficient of a stream of gradients is `cos(g[k], g[k-1])`. It is near 0
where noise rules, and near -1 where the weights bounce between the walls of a valley.
"""

import jax
import jax.numpy as jnp

from optax_ts._stacks import inverse_root, mean

# The weight of one step in the running estimate.
_NEWEST = 0.03
# Momentum itself makes noisy gradients oppose each other by about this much.
_USUAL = 0.3
_LEAST_CALM = 0.03
# The pole at which an echo and a reflection coefficient are converted into each other.
_POLE = 0.9


def echoes(grad: jax.Array, carry: jax.Array, first: jax.Array) -> jax.Array:
    """Returns `r[1] + m r[2] + m**2 r[3] + ...` for each matrix, r being the autocorrelation.

    The filter's buffer holds the earlier gradients with weights of `first` times the powers of its
    pole m, so no copy of the last gradient is needed.
    """
    overlap = mean(grad * carry) * inverse_root(mean(grad * grad)) ** 2
    echo = overlap * first * inverse_root(first**2) ** 2
    return jnp.clip(echo, -1 / (1 - _POLE), 1 / (1 - _POLE))


def update(reflection: jax.Array, echo: jax.Array, seen: jax.Array) -> jax.Array:
    """Takes in one step's mean echo, the `seen`th. It assumes that `r[j] = r[1]**j`."""
    old = reflection / (1 - _POLE * reflection)
    new = old + (echo - old) * jnp.maximum(_NEWEST, 1 / jnp.maximum(seen, 1))
    new = jnp.maximum(new, -1 / (1 + _POLE))
    return new / (1 + _POLE * new)


def calm(reflection: jax.Array) -> jax.Array:
    """Returns 1 where noise rules, falling to nearly 0 as the gradients bounce."""
    return jnp.clip((1 + reflection) / (1 - _USUAL), _LEAST_CALM, 1)


def coefficients(reflection: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns rho0, sigma0 and sigma1, for a filter whose memory grows as the gradients bounce.

    The pole lies between 0.9 and 0.988, and `-sigma0 < sigma1 < 0`. So the paper's conditions hold
    for every curvature up to some positive limit, whatever the reflection coefficient.
    """
    pole, newest = 1 - 0.1 * calm(reflection) ** 0.6, 0.18 * calm(reflection)
    return 1 + pole, 1 - (1 - newest) * pole, -newest * pole
