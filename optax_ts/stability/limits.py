"""Whether the method converges on a quadratic, how fast, and at which learning rates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ts.stability.inputs import checked_coefficients, checked_curvature, checked_rate
from optax_ts.stability.polynomial import Polynomial


def is_stable(
    learning_rate: ArrayLike,
    curvature: ArrayLike,
    *,
    rho0: ArrayLike = 1.9,
    rho1: ArrayLike | None = None,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
) -> jax.Array:
    """Tell whether the method converges on a quadratic of this curvature.

    It does when both roots of its polynomial are inside the unit circle, by more than the rounding
    of the arguments could account for. Where `learning_rate * curvature` is 0 nothing pulls on the
    weights, and the verdict is whether they stay bounded: a simple root at 1 is stable, and a
    double one is not.

    Args:
        learning_rate: The learning rate, 0 or more.
        curvature: An eigenvalue of the Hessian, 0 or more.
        rho0: The coefficient of `u[k]`.
        rho1: The coefficient of `u[k-1]`. `None`, or a value within rounding of `1 - rho0`, means
            exactly `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`. `None` means `-sigma0 / 2`.

    Returns:
        Booleans, in the broadcast shape of the arguments.

    Examples:
        >>> is_stable([0.25, 0.26], 10.0).tolist()
        [True, False]
    """
    coefficients = checked_coefficients(rho0, rho1, sigma0, sigma1)
    return _is_stable(checked_rate(learning_rate), checked_curvature(curvature), *coefficients)


def convergence_rate(
    learning_rate: ArrayLike,
    curvature: ArrayLike,
    *,
    rho0: ArrayLike = 1.9,
    rho1: ArrayLike | None = None,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
) -> jax.Array:
    """Give the factor by which the error on a quadratic changes each step, in the long run.

    This is the spectral radius. One just under 1 can round to 1, so take verdicts from `is_stable`.
    At a double root, where the slope on one side is infinite, the gradient is that of the other.

    Args:
        learning_rate: The learning rate, 0 or more.
        curvature: An eigenvalue of the Hessian, 0 or more.
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        rho1: The coefficient of `u[k-1]`; by default `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.

    Returns:
        The factors, in the broadcast shape of the arguments. Smaller is faster.

    Examples:
        >>> print(f"{convergence_rate(0.1, 10.0, rho0=1.81, sigma1=0.0):.3f}")
        0.900
    """
    coefficients = checked_coefficients(rho0, rho1, sigma0, sigma1)
    return _convergence_rate(
        checked_rate(learning_rate), checked_curvature(curvature), *coefficients
    )


def max_learning_rate(
    curvature: ArrayLike,
    *,
    rho0: ArrayLike = 1.9,
    rho1: ArrayLike | None = None,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
) -> jax.Array:
    """Give the upper end of the open interval of stable learning rates.

    Args:
        curvature: An eigenvalue of the Hessian, 0 or more; usually the largest.
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        rho1: The coefficient of `u[k-1]`; by default `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.

    Returns:
        The limits, in the broadcast shape of the arguments: 0 where no positive rate is stable, and
        infinity where all are, as at curvature 0.

    Examples:
        >>> print(f"{max_learning_rate(10.0):.2f} {max_learning_rate(10.0, sigma1=0.5):.2f}")
        0.25 0.02
    """
    coefficients = checked_coefficients(rho0, rho1, sigma0, sigma1)
    return _stable_interval(checked_curvature(curvature), *coefficients)[1]


def min_learning_rate(
    curvature: ArrayLike,
    *,
    rho0: ArrayLike = 1.9,
    rho1: ArrayLike | None = None,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
) -> jax.Array:
    """Give the lower end of the open interval of stable learning rates.

    It is 0 unless the coefficients break (7c), as `rho0 > 2` does. Such a method grows when left
    alone, and only a large enough rate can hold it.

    Args:
        curvature: An eigenvalue of the Hessian, 0 or more; usually the smallest.
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        rho1: The coefficient of `u[k-1]`; by default `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.

    Returns:
        The limits, in the broadcast shape of the arguments. Where no positive rate is stable, both
        ends of the interval are 0.

    Examples:
        >>> print(f"{min_learning_rate(1.0, rho0=2.1, sigma0=2.0, sigma1=-1.0):.2f}")
        0.10
    """
    coefficients = checked_coefficients(rho0, rho1, sigma0, sigma1)
    return _stable_interval(checked_curvature(curvature), *coefficients)[0]


@jax.jit
def _is_stable(*arguments: Any) -> jax.Array:
    return Polynomial.of(*arguments).is_stable()


@jax.jit
def _convergence_rate(*arguments: Any) -> jax.Array:
    return Polynomial.of(*arguments).spectral_radius()


@jax.jit
def _stable_interval(curvature: ArrayLike, *coefficients: Any) -> tuple[jax.Array, jax.Array]:
    polynomial = Polynomial.of(1.0, curvature, *coefficients)
    flat = polynomial.curvature == 0
    divisor = jnp.where(flat, 1, polynomial.curvature)
    lower, upper = jnp.zeros_like(divisor), jnp.full_like(divisor, jnp.inf)
    for offset, slope in polynomial.sure_margins():
        crossing = -offset / jnp.where(slope == 0, 1, slope) / divisor
        lower = jnp.where((slope > 0) & (crossing > lower), crossing, lower)
        upper = jnp.where((slope < 0) & (crossing < upper), crossing, upper)
        upper = jnp.where((slope == 0) & (offset <= 0), 0, upper)
    lower, upper = jnp.where(flat, 0, lower), jnp.where(flat, jnp.inf, upper)
    some = jnp.where(flat, polynomial.is_zero_stable(), (lower < upper) & (divisor > 0))
    some &= ~jnp.isnan(sum(polynomial))  # A traced NaN must not read as "any rate will do".
    return jnp.where(some, lower, 0), jnp.where(some, upper, 0)
