"""The polynomial whose roots decide how the method behaves on a quadratic.

With `h = learning_rate * curvature`, the error along one eigenvector of the Hessian is a sum of
powers of the roots of

    P(z) = z**2 + (h sigma0 - rho0) z + (h sigma1 - rho1).

Both lie inside the unit circle exactly when three margins are positive: `P(1)`, `P(-1)` and
`1 - P(0)`. Each is linear in `h`. They are formed from rho and sigma, never from the terms of
`P`, in which a small `h` is lost to rounding.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ts import _scalars
from optax_ts.stability.inputs import as_floats


class Margin(NamedTuple):
    """The distance `offset + h * slope` from one edge of the stability triangle."""

    offset: jax.Array
    slope: jax.Array

    def at(self, h: jax.Array) -> jax.Array:
        return self.offset + h * self.slope

    def sign(self, h: jax.Array) -> jax.Array:
        """The sign of `at(h)`: even where the product underflows, and -1 where the terms cancel."""
        value = self.at(h) - 4 * float(jnp.finfo(h.dtype).eps) * abs(self.offset)
        return jnp.where(self.offset == 0, jnp.sign(h) * jnp.sign(self.slope), jnp.sign(value))


class Polynomial(NamedTuple):
    """`P`, as arrays of one shape and type. `leak` is `1 - rho0 - rho1`."""

    learning_rate: jax.Array
    curvature: jax.Array
    rho0: jax.Array
    leak: jax.Array
    sigma0: jax.Array
    sigma1: jax.Array

    @classmethod
    def of(
        cls,
        learning_rate: ArrayLike,
        curvature: ArrayLike,
        rho0: ArrayLike,
        rho1: ArrayLike | None,
        sigma0: ArrayLike,
        sigma1: ArrayLike,
    ) -> Self:
        """Build `P`, taking a `rho0 + rho1` that is 1 up to rounding to be exactly 1."""
        rate, curvature, r0, r1, sigma0, sigma1 = as_floats(
            learning_rate, curvature, rho0, 0.0 if rho1 is None else rho1, sigma0, sigma1
        )
        leak = jnp.zeros_like(r1)
        if rho1 is not None:
            given = (jnp.broadcast_to(value, leak.shape) for value in (rho0, rho1))
            leak -= _scalars.excess(*given).astype(leak.dtype)
        return cls(rate, curvature, r0, leak, sigma0, sigma1)

    @property
    def h(self) -> jax.Array:
        return self.learning_rate * self.curvature

    def coefficients(self) -> tuple[jax.Array, jax.Array]:
        """The coefficients of `z` and of 1."""
        return self.h * self.sigma0 - self.rho0, self.h * self.sigma1 + (self.rho0 - 1 + self.leak)

    def margins(self) -> tuple[Margin, Margin, Margin]:
        """`P(1)`, `P(-1)` and `1 - P(0)`."""
        return (
            Margin(self.leak, self.sigma0 + self.sigma1),
            Margin(2 * self.rho0 + self.leak, self.sigma1 - self.sigma0),
            Margin(2 - self.rho0 - self.leak, -self.sigma1),
        )

    def sure_margins(self) -> tuple[Margin, Margin, Margin]:
        """The margins, less what the rounding of the arguments may have added to them.

        In float32, 2 - 1.9 - 0.1 is 2e-8, although the method that was meant never settles.
        """
        eps = float(jnp.finfo(self.rho0.dtype).eps)
        rho0, sigma0, sigma1 = (eps * abs(x) for x in (self.rho0, self.sigma0, self.sigma1))
        errors = (
            (0 * rho0, sigma0 + sigma1),
            (2 * rho0, 2 * (sigma0 + sigma1)),
            (rho0 / 2, 2 * sigma1),
        )
        one, minus_one, damping = (
            # An offset of exactly 0, as at rho0 = 2, was not rounded.
            Margin(offset - jnp.where(offset == 0, 0, in_offset), slope - in_slope)
            for (offset, slope), (in_offset, in_slope) in zip(self.margins(), errors, strict=True)
        )
        return one, minus_one, damping

    def is_zero_stable(self) -> jax.Array:
        """(7c): at `h = 0` no root is outside the unit circle, and none on it is double."""
        at_one, at_minus_one, damping = (margin.offset for margin in self.margins())
        nearest = jnp.minimum(at_one, at_minus_one)
        return (nearest >= 0) & (damping >= 0) & (nearest + damping > 0)

    def is_stable(self) -> jax.Array:
        """Both roots are inside the unit circle; or `h` is 0 and (7c) holds."""
        at_one, at_minus_one, damping = (margin.sign(self.h) > 0 for margin in self.sure_margins())
        return jnp.where(self.h == 0, self.is_zero_stable(), at_one & at_minus_one & damping)

    def spectral_radius(self) -> jax.Array:
        """The larger modulus of the two roots."""
        linear, product = self.coefficients()
        centre = -linear / 2
        # Roots near 1 are found as their distances from 1, whose mean is `gap` and whose product
        # is P(1). Then nothing cancels, and a root at 1 comes out as exactly 1.
        near_one = centre > 0.5
        gap = (2 - self.rho0 + self.h * self.sigma0) / 2
        at_one = self.margins()[0].at(self.h)
        discriminant = jnp.where(near_one, gap**2 - at_one, centre**2 - product)
        spread = _sqrt(discriminant)
        below_one = near_one & (gap > 0)
        real = jnp.where(
            below_one,
            1 - at_one / jnp.where(below_one, gap + spread, 1),
            jnp.abs(centre) + spread,
        )
        return jnp.where(discriminant <= 0, _sqrt(product), real)


def _sqrt(x: jax.Array) -> jax.Array:
    """The square root, with value and gradient 0 where `x <= 0`."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))
