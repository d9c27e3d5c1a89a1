"""Choosing the coefficients: the fastest ones, and ones that are stable by construction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_ts.stability.inputs import Vectors, as_floats, checked, refuse
from optax_ts.stability.limits import max_learning_rate

# `stable_setting` keeps this far from the edges, where float32 could round across them.
_CLEARANCE = 1e-4
_MAX_SIGMA1 = 1e3


class Setting(NamedTuple):
    """Arguments for `two_step(setting.learning_rate, **setting.weights)`.

    Attributes:
        learning_rate: The learning rate.
        weights: The coefficients `rho0`, `sigma0` and `sigma1`. `rho1` is left to be `1 - rho0`.
    """

    learning_rate: jax.Array
    weights: dict[str, jax.Array]


def fastest_setting(min_curvature: ArrayLike, max_curvature: ArrayLike) -> Setting:
    """Give the setting whose worst convergence rate over a range of curvatures is least.

    They are Polyak's heavy ball. With `k = sqrt(max_curvature / min_curvature)`, the convergence
    rate is `(k - 1) / (k + 1)` over the whole range. Stability ends at a curvature of
    `min_curvature + max_curvature`, so err high on the second.

    Args:
        min_curvature: The smallest eigenvalue of the Hessian, above 0.
        max_curvature: The largest.

    Returns:
        A `Setting` in the broadcast shape of the arguments.

    Examples:
        >>> rate, coefficients = fastest_setting(1.0, 9.0)
        >>> print(f"{rate:.2f} {coefficients['rho0']:.2f}")
        0.25 1.25
    """
    low = _checked_positive("min_curvature", min_curvature)
    high = _checked_positive("max_curvature", max_curvature)
    if not isinstance(low, jax.core.Tracer) and not isinstance(high, jax.core.Tracer):
        lows, highs = np.broadcast_arrays(low, high)
        refuse("min_curvature", lows, lows > highs, "It exceeds max_curvature: swap the two.")
    return _fastest_setting(low, high)


def stable_setting(raw: Vectors, curvature: ArrayLike) -> Setting:
    """Map any three real numbers smoothly to a setting that is stable up to `curvature`.

    Use it to search or learn coefficients without constraints. The three numbers set the momentum
    `rho0 - 1` in (-1, 1); `sigma1`, with `sigma0 = 1 - sigma1`; and the learning rate as a fraction
    of its limit. Up to the unit of the learning rate, that reaches every consistent method that is
    stable on the whole range, except within 1e-4 of an edge or with `|sigma1| >= 1000`.

    Args:
        raw: Real numbers with a last axis of length 3.
        curvature: The largest eigenvalue of the Hessian, above 0.

    Returns:
        A `Setting` in the broadcast shape of `raw[..., 0]` and `curvature`.

    Examples:
        >>> from optax_ts.stability import is_stable
        >>> rate, coefficients = stable_setting([1e30, -4.0, 1e30], 10.0)
        >>> bool(is_stable(rate, 10.0, **coefficients))
        True
    """
    numbers = checked("raw", raw)
    if np.shape(numbers)[-1:] != (3,):
        raise ValueError(f"raw has shape {np.shape(numbers)}. Give it a last axis of length 3.")
    return _stable_setting(numbers, _checked_positive("curvature", curvature))


def _checked_positive(name: str, value: ArrayLike) -> ArrayLike:
    value = checked(name, value)
    if not isinstance(value, jax.core.Tracer):
        refuse(name, np.asarray(value), np.asarray(value) <= 0, "Pass a curvature above 0.")
    return value


@jax.jit
def _fastest_setting(min_curvature: ArrayLike, max_curvature: ArrayLike) -> Setting:
    low, high = as_floats(min_curvature, max_curvature)
    total = jnp.sqrt(low) + jnp.sqrt(high)
    # Over a very wide range the optimum is within rounding of two edges. Stay inside both.
    inside = 1 - 16 * float(jnp.finfo(low.dtype).eps)
    rho0 = jnp.minimum(1 + ((high - low) / total / total) ** 2, 2 * inside)
    rate = jnp.minimum((2 / total) ** 2, inside * max_learning_rate(high, rho0=rho0, sigma1=0.0))
    coefficients = {"rho0": rho0, "sigma0": jnp.ones_like(rate), "sigma1": jnp.zeros_like(rate)}
    return Setting(rate, coefficients)


@jax.jit
def _stable_setting(raw: jax.Array, curvature: ArrayLike) -> Setting:
    momentum, lag, fraction, top = as_floats(raw[..., 0], raw[..., 1], raw[..., 2], curvature)
    rho0 = 1 + (1 - _CLEARANCE) * jnp.tanh(momentum)
    sigma1 = _MAX_SIGMA1 * jnp.tanh(lag / _MAX_SIGMA1)
    # The barrier stops the compiler from finding the limit of coefficients not yet rounded.
    coefficients = jax.lax.optimization_barrier(
        {"rho0": rho0, "sigma0": 1 - sigma1, "sigma1": sigma1}
    )
    fraction = _CLEARANCE + (1 - 2 * _CLEARANCE) * jax.nn.sigmoid(fraction)
    return Setting(fraction * max_learning_rate(top, **coefficients), coefficients)
