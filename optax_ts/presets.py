"""Classical methods as coefficients, to unpack into an optimizer or a stability function.

Each argument is a number or a schedule. Every method starts from rest, with `g[-1] = 0`.

Examples:
    >>> import optax_ts
    >>> optimizer = optax_ts.two_step(0.1, **optax_ts.presets.nesterov(0.9))
"""

from collections.abc import Callable
from typing import Any, TypedDict

import optax

from optax_ts import _scalars

__all__ = [
    "Weights",
    "adams_bashforth2",
    "heavy_ball",
    "nesterov",
    "optimistic_gradient",
    "qhm",
    "triple_momentum",
]


class Weights(TypedDict):
    """The coefficients of a two-step method whose `rho1` is `1 - rho0`."""

    rho0: optax.ScalarOrSchedule
    sigma0: optax.ScalarOrSchedule
    sigma1: optax.ScalarOrSchedule


def _coefficients(formula: Callable[..., tuple], **arguments: optax.ScalarOrSchedule) -> Weights:
    """Builds the keywords from a formula for (rho0, sigma0, sigma1)."""
    _scalars.check_finite(**arguments)

    def pick(index: int) -> optax.ScalarOrSchedule:
        return _scalars.derive(lambda *values: formula(*values)[index], *arguments.values())

    return Weights(rho0=pick(0), sigma0=pick(1), sigma1=pick(2))


def heavy_ball(momentum: optax.ScalarOrSchedule = 0.9) -> Weights:
    """Polyak's heavy ball: `optax.sgd(learning_rate, momentum)` at a constant rate.

    Examples:
        >>> heavy_ball(0.5)
        {'rho0': 1.5, 'sigma0': 1.0, 'sigma1': 0.0}
    """
    return _coefficients(lambda m: (1 + m, 1.0, 0.0), momentum=momentum)


def nesterov(momentum: optax.ScalarOrSchedule = 0.9) -> Weights:
    """Nesterov's method: `optax.sgd(learning_rate, momentum, nesterov=True)` at a constant rate.

    Examples:
        >>> nesterov(0.5)
        {'rho0': 1.5, 'sigma0': 1.5, 'sigma1': -0.5}
    """
    # The table in the paper's Fig. 2 prints 1 - m for sigma0. Its caption has it right.
    return _coefficients(lambda m: (1 + m, 1 + m, -m), momentum=momentum)


def qhm(momentum: optax.ScalarOrSchedule = 0.999, nu: optax.ScalarOrSchedule = 0.7) -> Weights:
    """Quasi-hyperbolic momentum (Ma and Yarats, 2019).

    A share `nu` of the step is the moving average of the gradient, and the rest is the gradient.

    Examples:
        >>> qhm(0.5, 0.75)
        {'rho0': 1.5, 'sigma0': 0.625, 'sigma1': -0.125}
    """
    return _coefficients(lambda m, nu: (1 + m, 1 - nu * m, -m * (1 - nu)), momentum=momentum, nu=nu)


def optimistic_gradient(
    alpha: optax.ScalarOrSchedule = 1.0, beta: optax.ScalarOrSchedule = 1.0
) -> Weights:
    """Optimistic gradient descent, whose step is `alpha g[k] + beta (g[k] - g[k-1])`.

    `optax.optimistic_gradient_descent` differs in its first step alone: it takes `g[-1] = g[0]`.

    Examples:
        >>> optimistic_gradient()
        {'rho0': 1.0, 'sigma0': 2.0, 'sigma1': -1.0}
    """
    return _coefficients(lambda a, b: (1.0, a + b, -b), alpha=alpha, beta=beta)


def adams_bashforth2() -> Weights:
    """The second-order Adams-Bashforth integrator of the gradient flow.

    Examples:
        >>> adams_bashforth2()
        {'rho0': 1.0, 'sigma0': 1.5, 'sigma1': -0.5}
    """
    return optimistic_gradient(1.0, 0.5)


def triple_momentum(condition_number: optax.ScalarOrSchedule) -> Weights:
    """The triple momentum method (Van Scoy, Freeman and Lynch, 2018).

    Use it with a learning rate of 1 / L, where L is the largest curvature and `condition_number`
    is L over the smallest. The weights follow the points at which the method takes its gradients.

    Examples:
        >>> {name: round(value, 3) for name, value in triple_momentum(4.0).items()}
        {'rho0': 1.167, 'sigma0': 1.667, 'sigma1': -0.167}
    """
    _scalars.check_finite(condition_number=condition_number)
    if (number := _scalars.known(condition_number)) is not None and number < 1:
        raise ValueError(
            f"condition_number={number:g} is below 1. Pass the largest curvature over the smallest."
        )

    def formula(kappa: Any) -> tuple:
        rate = 1 - kappa**-0.5
        momentum = rate**2 / (2 - rate)
        return 1 + momentum, 1 + rate + momentum, -momentum

    return _coefficients(formula, condition_number=condition_number)
