"""The schedules of the paper's Algorithm 2, as Optax schedules. Every length is in steps.

Unlike `optax.linear_schedule` and `optax.exponential_decay`, they accept traced lengths.
"""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ts import _scalars, stability
from optax_ts.presets import Weights

__all__ = ["Algorithm2", "algorithm2", "halving_rate", "hold_stable", "rho0_ramp", "sigma0_ramp"]

# The share of the way from its starting value to the stability boundary that a ramp may go.
_REACH = 0.9


def _ramp(
    init_value: optax.ScalarOrSchedule, end_value: optax.ScalarOrSchedule, steps: ArrayLike
) -> optax.Schedule:
    _scalars.check_positive(transition_steps=steps)

    def schedule(count: ArrayLike) -> jax.Array:
        start, end = (_scalars.float_at(v, count) for v in (init_value, end_value))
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
    _scalars.check_nonnegative(init_value=init_value)
    _scalars.check_positive(transition_steps=transition_steps, decay_rate=decay_rate)

    def schedule(count: ArrayLike) -> jax.Array:
        cuts = _scalars.as_float(count) // _scalars.as_float(transition_steps)
        rate = _scalars.float_at(init_value, count)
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
    `h (sigma0 - sigma1) < 2 (1 + m)`, with m below 1. At each step, each of the two ramps goes
    at most 90% of the way from its value at step 0 to that boundary. The boundary recedes as the
    rate falls, and the ramps then go on rising. Neither is pushed below its start, so a rate that
    is too high at the start stays so; `stability.check_schedule` finds that.

    Args:
        learning_rate: The rate that the coefficients will be used with.
        curvature: The largest Hessian eigenvalue to be stable for.
        rho0: The schedule to hold.
        sigma0: The schedule to hold.
        sigma1: Passed on unchanged; by default minus half of the first `sigma0`.

    Returns:
        Coefficients to unpack into an optimizer.

    Examples:
        >>> held = hold_stable(0.1, 5.0, rho0=rho0_ramp(1.9, 2.0, 1000), sigma1=0.1)
        >>> print(f"{held['rho0'](1000):.3f}")
        1.945
    """
    sigma1 = _scalars.default_sigma1(_scalars.at(sigma0, 0), sigma1)
    _scalars.check_nonnegative(learning_rate=learning_rate)
    _scalars.check_finite(sigma0=sigma0, sigma1=sigma1)
    _scalars.check_rho(rho0)
    _scalars.check_positive(curvature=curvature)

    read = _scalars.float_at

    def h(count: ArrayLike) -> jax.Array:
        return read(learning_rate, count) * read(curvature, count)

    def hold(ramp: optax.ScalarOrSchedule, boundary: jax.Array, count: ArrayLike) -> jax.Array:
        start = read(ramp, jnp.zeros_like(count))
        return jnp.minimum(read(ramp, count), start + _REACH * jnp.maximum(boundary - start, 0))

    def held_rho0(count: ArrayLike) -> jax.Array:
        return hold(rho0, 2 - jnp.maximum(h(count) * read(sigma1, count), 0), count)

    def held_sigma0(count: ArrayLike) -> jax.Array:
        # At a rate of 0 there is no boundary, and a large finite one stands in for it.
        width = 2 * held_rho0(count) / jnp.maximum(h(count), 1e-12)
        return hold(sigma0, read(sigma1, count) + width, count)

    return Weights(rho0=held_rho0, sigma0=held_sigma0, sigma1=sigma1)


class Algorithm2(Weights):
    """The rate and the coefficients, as keywords of `two_step` and `stability.check_schedule`."""

    learning_rate: optax.Schedule


def algorithm2(
    learning_rate: optax.ScalarOrSchedule,
    *,
    steps_per_epoch: ArrayLike,
    rho0: optax.ScalarOrSchedule = 1.9,
    rho0_end: optax.ScalarOrSchedule | None = None,
    rho0_steps: ArrayLike | None = None,
    sigma0: optax.ScalarOrSchedule = 1.0,
    sigma0_end: optax.ScalarOrSchedule | None = None,
    sigma0_steps: ArrayLike = 10_000,
    sigma1: optax.ScalarOrSchedule | None = None,
    decay_epochs: ArrayLike = 20,
    decay_rate: ArrayLike = 0.5,
    curvature: optax.ScalarOrSchedule | None = None,
) -> Algorithm2:
    """Returns the very schedules that `stochastic_two_step` runs for the same arguments.

    Use them to check or plot a run, or to run Algorithm 2 with `compact_two_step`.

    Examples:
        >>> run = algorithm2(0.18, steps_per_epoch=1000)
        >>> print(run["sigma0"](5000), run["sigma1"])
        1.25 -0.5
        >>> bool(stability.check_schedule(curvature=10.0, total_steps=20_000, **run))
        True
    """
    sigma1 = _scalars.default_sigma1(sigma0, sigma1)
    _scalars.check_nonnegative(learning_rate=learning_rate)
    _scalars.check_finite(sigma0=sigma0, sigma1=sigma1)
    _scalars.check_positive(
        steps_per_epoch=steps_per_epoch, sigma0_steps=sigma0_steps, decay_epochs=decay_epochs
    )
    _scalars.check_rho(rho0)
    epoch = _scalars.as_float(steps_per_epoch)
    if rho0_end is None:
        rho0_end = _scalars.derive(lambda start: 1.5 + _scalars.momentum(start) / 2, rho0)
    if sigma0_end is None:
        sigma0_end = _scalars.derive(_raised_by_half, sigma0, sigma1)
    _scalars.check_finite(sigma0_end=sigma0_end)
    if rho0_steps is None:
        rho0_steps = 500 * epoch
    _scalars.check_rho(rho0_end, name="rho0_end")
    _scalars.check_positive(rho0_steps=rho0_steps)

    rate = halving_rate(learning_rate, _scalars.as_float(decay_epochs) * epoch, decay_rate)
    coefficients = Weights(
        rho0=rho0_ramp(rho0, rho0_end, rho0_steps),
        sigma0=sigma0_ramp(sigma0, sigma0_end, sigma0_steps),
        sigma1=sigma1,
    )
    if curvature is not None:
        coefficients = hold_stable(rate, curvature, **coefficients)
        _check_start(learning_rate, curvature, rho0, sigma0, sigma1)
    return Algorithm2(learning_rate=rate, **coefficients)


def _raised_by_half(sigma0: ArrayLike, sigma1: ArrayLike) -> jax.Array:
    sigma0, sigma1 = _scalars.as_float(sigma0), _scalars.as_float(sigma1)
    return sigma0 + jnp.minimum(sigma0 / 2, sigma0 + sigma1)


def _check_start(*arguments: optax.ScalarOrSchedule) -> None:
    """Refuses a concrete start that lies outside the region, as no ramp could mend that."""
    numbers = [number for number in map(_scalars.known, arguments) if number is not None]
    if len(numbers) < len(arguments):
        return
    rate, curvature, rho0, sigma0, sigma1 = numbers
    with jax.ensure_compile_time_eval():
        limit = float(
            stability.max_learning_rate(curvature, rho0=rho0, sigma0=sigma0, sigma1=sigma1)
        )
    if rate >= limit:
        remedy = f"Use a rate below {limit:g}." if limit else "No rate is; change the coefficients."
        raise ValueError(
            f"learning_rate={rate:g} is not stable for curvature={curvature:g} with rho0={rho0:g}, "
            f"sigma0={sigma0:g} and sigma1={sigma1:g}. {remedy}"
        )
