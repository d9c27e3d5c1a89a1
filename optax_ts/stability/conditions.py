"""A report on the paper's conditions (7), (9), (10) and (11)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_ts.stability.inputs import checked, checked_coefficients, checked_curvature, checked_rate
from optax_ts.stability.lattice import ratio
from optax_ts.stability.polynomial import Polynomial

# For each condition's field: its number in the paper, the value it tests, and what it asks of it.
LEGEND = {
    "consistent": ("(7a)", "rho0 + rho1", "= 1"),
    "normalized": ("(7b)", "sigma0 + sigma1 + rho0", "= 2"),
    "zero_stable": ("(7c)", "largest |root| of rho", "<= 1, simple if 1"),
    "rho_gamma2": ("(9a)", "Gamma2 of rho", "in [-1, 1]"),
    "rho_gamma1": ("(9b)", "Gamma1 of rho", "in [-1, 1]"),
    "gamma2": ("(10a)", "Gamma2", "in (-1, 1)"),
    "gamma1": ("(10b)", "Gamma1", "in (-1, 1)"),
    "sigma0_dominant": ("(11a)", "sigma0 - sigma1", "> 0"),
    "sigma0_nondecreasing": ("(11b)", "change in sigma0", ">= 0"),
}


class Condition(NamedTuple):
    """Whether a condition holds, and the value it tests. `holds` is the finer of the two."""

    holds: jax.Array
    value: jax.Array

    def __bool__(self) -> bool:
        return bool(self.holds)


class Report(NamedTuple):
    """The paper's conditions. It is a pytree of arrays of one shape, and prints as a table.

    Attributes:
        stable: The verdict of `is_stable`. It rests on (10) alone, or on (7c) where
            `learning_rate * curvature` is 0.
        convergence_rate: The result of `convergence_rate`.
        consistent: (7a), `rho0 + rho1 = 1`: a minimum is a fixed point.
        normalized: (7b), `sigma0 + sigma1 = 2 - rho0`. It only fixes the unit of the learning rate.
        zero_stable: (7c): no root of `rho` is outside the unit circle, and none on it is double.
        rho_gamma2: (9a), `|rho1| <= 1`.
        rho_gamma1: (9b), `|rho0 / (1 - rho1)| <= 1`. Consistent methods meet it with equality.
        gamma2: (10a), with the paper's alpha read as `learning_rate * curvature`. Equality, which
            the paper allows, passes only where that is 0: elsewhere it means no convergence.
        gamma1: (10b), read in the same way.
        sigma0_dominant: The first half of (11), `sigma0 > sigma1`.
        sigma0_nondecreasing: The second half of (11).
    """

    stable: jax.Array
    convergence_rate: jax.Array
    consistent: Condition
    normalized: Condition
    zero_stable: Condition
    rho_gamma2: Condition
    rho_gamma1: Condition
    gamma2: Condition
    gamma1: Condition
    sigma0_dominant: Condition
    sigma0_nondecreasing: Condition

    def __bool__(self) -> bool:
        return bool(self.stable)

    def __str__(self) -> str:
        if isinstance(self.stable, jax.core.Tracer):
            return repr(self)
        stable = _tally(self.stable, "stable", "unstable")
        lines = [f"{stable}, convergence rate {_span(self.convergence_rate)}"]
        for field, (number, quantity, demand) in LEGEND.items():
            holds, value = getattr(self, field)
            verdict = _tally(holds, "holds", "fails")
            lines.append(f"{number:<6}{verdict}  {quantity} is {_span(value)}; wanted {demand}")
        return "\n".join(lines)


def check_conditions(
    learning_rate: ArrayLike,
    curvature: ArrayLike,
    *,
    rho0: ArrayLike = 1.9,
    rho1: ArrayLike | None = None,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
    previous_sigma0: ArrayLike | None = None,
) -> Report:
    """Test each of the paper's conditions on the coefficients.

    Args:
        learning_rate: The learning rate, 0 or more.
        curvature: An eigenvalue of the Hessian, 0 or more.
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        rho1: The coefficient of `u[k-1]`; by default `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.
        previous_sigma0: `sigma0` one step earlier, for (11). `None` means that it is constant.

    Returns:
        A `Report` in the broadcast shape of the arguments.

    Examples:
        >>> report = check_conditions(0.1, 5.0, sigma1=0.5)
        >>> bool(report.stable), bool(report.gamma2.holds), bool(report.gamma1.holds)
        (False, False, True)
    """
    coefficients = checked_coefficients(rho0, rho1, sigma0, sigma1)
    previous = sigma0 if previous_sigma0 is None else previous_sigma0
    return build_report(
        checked("previous_sigma0", previous),
        checked_rate(learning_rate),
        checked_curvature(curvature),
        *coefficients,
    )


@jax.jit
def build_report(previous_sigma0: ArrayLike, *arguments: Any) -> Report:
    """`check_conditions` on checked input; `arguments` are those of `Polynomial.of`."""
    polynomial = Polynomial.of(*arguments)
    *fields, previous = jnp.broadcast_arrays(
        *polynomial, jnp.asarray(previous_sigma0, polynomial.sigma0.dtype)
    )
    polynomial = Polynomial(*fields)
    _, _, rho0, leak, sigma0, sigma1 = polynomial
    rho = polynomial._replace(learning_rate=jnp.zeros_like(rho0))
    total = sigma0 + sigma1 + rho0
    rounding = 2 * float(jnp.finfo(total.dtype).eps) * (abs(sigma0) + abs(sigma1) + abs(rho0))
    return Report(
        polynomial.is_stable(),
        polynomial.spectral_radius(),
        Condition(leak == 0, 1 - leak),
        Condition(abs(total - 2) <= rounding, total),
        Condition(polynomial.is_zero_stable(), rho.spectral_radius()),
        *_lattice_conditions(rho),
        *_lattice_conditions(polynomial),
        Condition(sigma0 > sigma1, sigma0 - sigma1),
        Condition(sigma0 >= previous, sigma0 - previous),
    )


def _lattice_conditions(polynomial: Polynomial) -> tuple[Condition, Condition]:
    """The bounds on `Gamma2` and `Gamma1`, taken from the margins so that rounding has no say."""
    h, margins = polynomial.h, polynomial.margins()
    at_one, at_minus_one = margins[0].at(h), margins[1].at(h)
    sign_at_one, sign_at_minus_one, damping = (
        margin.sign(h) for margin in polynomial.sure_margins()
    )
    total = at_one + at_minus_one  # 2 (1 + Gamma2)
    agree = sign_at_one * sign_at_minus_one

    def bounded(slack: jax.Array) -> jax.Array:
        return (slack > 0) | ((slack == 0) & (h == 0))

    return (
        Condition(bounded(damping) & bounded(total), polynomial.coefficients()[1]),
        Condition(bounded(agree), ratio(at_one - at_minus_one, total)),
    )


def _tally(holds: jax.Array, yes: str, no: str) -> str:
    failures = np.size(holds) - np.count_nonzero(np.asarray(holds))
    if failures in (0, np.size(holds)):
        return no if failures else yes
    return f"{no} in {failures} of {np.size(holds)}"


def _span(values: jax.Array) -> str:
    array = np.asarray(values)
    if not array.size:
        return "empty"
    low, high = f"{array.min():.6g}", f"{array.max():.6g}"
    return low if low == high else f"{low} to {high}"
