"""Algorithm 2 of the paper: the two-step method under its three schedules."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_ts import _scalars, schedules, stability
from optax_ts._two_step import two_step
from optax_ts.presets import Weights


def stochastic_two_step(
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
) -> optax.GradientTransformationExtraArgs:
    """The paper's optimizer (Algorithm 2): `two_step` with rising weights and a falling rate.

    The paper raises `rho0` to 2 as k goes to 1,000. If k counts steps, the momentum reaches 1,
    which breaks its own condition (10a) for every `sigma1 > 0`. By default k counts epochs here,
    and the ramp stops halfway, so the method stays damped however long the run. For the printed
    reading, pass `rho0_end=2.0, rho0_steps=1000`.

    The paper gives no starting values. The defaults obey its conditions (9) and (11), but their
    `sigma1` is negative, which did better in docs/results.md. For its sign, pass `sigma1=0.1`.

    Args:
        learning_rate: The starting rate, or a schedule for the cuts to multiply.
        steps_per_epoch: Updates in one pass over the data. It need not be whole.
        rho0: Where the `rho0` ramp starts: 1 + momentum.
        rho0_end: Where it ends; by default halfway from `rho0` to 2.
        rho0_steps: Its length; by default 500 epochs.
        sigma0: Where the `sigma0` ramp starts.
        sigma0_end: Where it ends. By default it rises by half, to the paper's 1.5 from 1, but
            by no more than `sigma0 + sigma1`, so that steps at most double.
        sigma0_steps: Its length.
        sigma1: Weight of the previous gradient; by default `-sigma0 / 2`, without the ramp.
        decay_epochs: Epochs between two cuts of the rate.
        decay_rate: The factor of each cut.
        curvature: If given, the ramps are held where they are stable for every Hessian eigenvalue
            up to this one. See `schedules.hold_stable`.

    Returns:
        A gradient transformation whose state is a `TwoStepState`. It goes last in a chain.

    Raises:
        ValueError: A concrete argument cannot work, or the start is not stable for `curvature`.

    Examples:
        >>> import jax.numpy as jnp, optax_ts
        >>> optimizer = optax_ts.stochastic_two_step(0.5, steps_per_epoch=390)
        >>> params = jnp.array(1.0)
        >>> updates, state = optimizer.update(2 * params, optimizer.init(params), params)
        >>> print(updates)
        -1.0
    """
    sigma1 = _scalars.default_sigma1(sigma0, sigma1)
    _scalars.check_finite(learning_rate=learning_rate, sigma0=sigma0, sigma1=sigma1)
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

    rate = schedules.halving_rate(
        learning_rate, _scalars.as_float(decay_epochs) * epoch, decay_rate
    )
    weights = Weights(
        rho0=schedules.rho0_ramp(rho0, rho0_end, rho0_steps),
        sigma0=schedules.sigma0_ramp(sigma0, sigma0_end, sigma0_steps),
        sigma1=sigma1,
    )
    if curvature is not None:
        weights = schedules.hold_stable(rate, curvature, **weights)
        _check_start(learning_rate, curvature, rho0, sigma0, sigma1)
    return two_step(rate, **weights)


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
        remedy = f"Use a rate below {limit:g}." if limit else "No rate is; change the weights."
        raise ValueError(
            f"learning_rate={rate:g} is not stable for curvature={curvature:g} with rho0={rho0:g}, "
            f"sigma0={sigma0:g} and sigma1={sigma1:g}. {remedy}"
        )
