"""The schedules of the paper's Algorithm 2, as Optax schedules. Every length is in steps.

Unlike `optax.linear_schedule` and `optax.exponential_decay`, they accept traced lengths.
"""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ts import _scalars
from optax_ts.presets import Weights

__all__ = ["halving_rate", "hold_stable", "rho0_ramp", "sigma0_ramp"]

# The share of the way from its starting value to the stability boundary that a ramp may go.
_REACH = 0.9


def _ramp(
    init_value: optax.ScalarOrSchedule, end_value: optax.ScalarOrSchedule, steps: ArrayLike
) -> optax.Schedule:
    _scalars.check_positive(transition_steps=steps)

    def schedule(count: ArrayLike) -> jax.Array:
        start, end = (_scalars.as_float(_scalars.at(v, count)) for v in (init_value, end_value))
        done = _scalars.as_float(count) / _scalars.as_float(steps)
        return jnp.where(done < 1, start + (end - start) * done, end)

    return schedule


def rho0_ramp(
    init_value: optax.ScalarOrSchedule = 1.9,
    end_value: optax.ScalarOrSchedule = 1.95,
    transition_steps: ArrayLike = 195_000,
) -> optax.Schedule:
    """Raises `rho0` along a straight line, then holds it.

    The paper prints `rho0_ramp(1.9, 2.0, 1000)` without saying what the 1,000 counts. In steps,
    the momentum soon reaches 1 and training falls apart. The defaults are that line in epochs of
    CIFAR-10 at batch size 128, stopped halfway, at a momentum of 0.95.

    Args:
        init_value: The value at step 0.
        end_value: The value from `transition_steps` on.
        transition_steps: The length of the ramp.

    Returns:
        A function of the step.

    Examples:
        >>> print(rho0_ramp(1.5, 2.0, 1000)(500))
        1.75
    """
    _scalars.check_rho(init_value, name="init_value")
    _scalars.check_rho(end_value, name="end_value")
    start, end = (
        _scalars.derive(lambda v: 1 + _scalars.momentum(v), x) for x in (init_value, end_value)
    )
    return _ramp(start, end, transition_steps)


def sigma0_ramp(
    init_value: optax.ScalarOrSchedule = 1.0,
    end_value: optax.ScalarOrSchedule = 1.5,
    transition_steps: ArrayLike = 10_000,
) -> optax.Schedule:
    """Raises `sigma0` along a straight line, then holds it. The defaults are the paper's.

    Args:
        init_value: The value at step 0.
        end_value: The value from `transition_steps` on.
        transition_steps: The length of the ramp.

    Returns:
        A function of the step.

    Examples:
        >>> print(sigma0_ramp()(5000))
        1.25
    """
    _scalars.check_finite(init_value=init_value, end_value=end_value)
    return _ramp(init_value, end_value, transition_steps)


def halving_rate(
    init_value: optax.ScalarOrSchedule, transition_steps: ArrayLike, decay_rate: ArrayLike = 0.5
) -> optax.Schedule:
    """Returns `init_value * decay_rate ** floor(step / transition_steps)`.

    This is line 2 of Algorithm 2. The formula in the paper's Section IV-A is garbled.

    Args:
        init_value: The starting rate, or a schedule, such as a warm-up, to multiply.
        transition_steps: The steps between two cuts; 20 epochs in the paper. It need not be whole.
        decay_rate: The factor of each cut.

    Returns:
        A function of the step.

    Examples:
        >>> [float(halving_rate(1.0, 100)(step)) for step in (99, 100, 250)]
        [1.0, 0.5, 0.25]
    """
    _scalars.check_finite(init_value=init_value)
    _scalars.check_positive(transition_steps=transition_steps, decay_rate=decay_rate)

    def schedule(count: ArrayLike) -> jax.Array:
        cuts = _scalars.as_float(count) // _scalars.as_float(transition_steps)
        rate = _scalars.as_float(_scalars.at(init_value, count))
        return rate * _scalars.as_float(decay_rate) ** cuts

    return schedule


def hold_stable(
    learning_rate: optax.ScalarOrSchedule,
    curvature: optax.ScalarOrSchedule,
    *,
    rho0: optax.ScalarOrSchedule = 1.9,
    sigma0: optax.ScalarOrSchedule = 1.0,
    sigma1: optax.ScalarOrSchedule | None = None,
) -> Weights:
    """Holds rising `rho0` and `sigma0` inside the stability region (line 3 of Algorithm 2).

    With h = learning_rate * curvature and m = rho0 - 1, the region is `h sigma1 < 1 - m` and
    `h (sigma0 - sigma1) < 2 (1 + m)`, with m below 1. At each step, each of the two weights goes
    at most 90% of the way from its value at step 0 to that boundary. The boundary recedes as the
    rate falls, and the weights then go on rising. Neither is pushed below its start, so a rate that
    is too high for the starting weights stays so; `stability.check_schedule` finds that.

    Args:
        learning_rate: The rate that the weights will be used with.
        curvature: The largest Hessian eigenvalue to be stable for.
        rho0: The schedule to hold.
        sigma0: The schedule to hold.
        sigma1: Passed on unchanged; by default minus half of the first `sigma0`.

    Returns:
        Weights to unpack into an optimizer.

    Examples:
        >>> held = hold_stable(0.1, 5.0, rho0=rho0_ramp(1.9, 2.0, 1000), sigma1=0.1)
        >>> print(f"{held['rho0'](1000):.3f}")
        1.945
    """
    sigma1 = _scalars.default_sigma1(_scalars.at(sigma0, 0), sigma1)
    _scalars.check_finite(learning_rate=learning_rate, sigma0=sigma0, sigma1=sigma1)
    _scalars.check_rho(rho0)
    _scalars.check_positive(curvature=curvature)

    def read(value: optax.ScalarOrSchedule, count: ArrayLike) -> jax.Array:
        return _scalars.as_float(_scalars.at(value, count))

    def h(count: ArrayLike) -> jax.Array:
        return read(learning_rate, count) * read(curvature, count)

    def hold(weight: optax.ScalarOrSchedule, boundary: jax.Array, count: ArrayLike) -> jax.Array:
        start = read(weight, jnp.zeros_like(count))
        return jnp.minimum(read(weight, count), start + _REACH * jnp.maximum(boundary - start, 0))

    def held_rho0(count: ArrayLike) -> jax.Array:
        return hold(rho0, 2 - jnp.maximum(h(count) * read(sigma1, count), 0), count)

    def held_sigma0(count: ArrayLike) -> jax.Array:
        # At a rate of 0 there is no boundary, and a large finite one stands in for it.
        width = 2 * held_rho0(count) / jnp.maximum(h(count), 1e-12)
        return hold(sigma0, read(sigma1, count) + width, count)

    return Weights(rho0=held_rho0, sigma0=held_sigma0, sigma1=sigma1)
