"""A learning rate for minibatch training, from the curvature."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ts.stability.inputs import as_floats, checked_coefficients
from optax_ts.stability.limits import max_learning_rate


def suggest_learning_rate(
    curvature: ArrayLike,
    *,
    rho0: ArrayLike = 1.9,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
) -> jax.Array:
    """Suggest a starting rate for training on small batches under a falling rate.

    Under noisy gradients the method acts like plain descent with its long-run step,
    `rate (sigma0 + sigma1) / (1 - momentum)`, whose limit is `2 / curvature`. The suggestion is the
    rate at that limit, or half of `max_learning_rate` if that is lower.

    Args:
        curvature: The `sharpness` of the loss on one batch, at the starting weights.
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.

    Returns:
        The rates, in the broadcast shape of the arguments; 0 where there is no damping.

    Examples:
        >>> print(f"{suggest_learning_rate(4.0):.3f}")
        0.100
    """
    rho0, _, sigma0, sigma1 = checked_coefficients(rho0, None, sigma0, sigma1)
    stable = max_learning_rate(curvature, rho0=rho0, sigma0=sigma0, sigma1=sigma1)
    curvature, rho0, sigma0, sigma1, stable = as_floats(curvature, rho0, sigma0, sigma1, stable)
    noisy = 2 * (2 - rho0) / ((sigma0 + sigma1) * curvature)
    return jnp.where(stable > 0, jnp.clip(noisy, 0, stable / 2), 0)
