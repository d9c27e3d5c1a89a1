"""Algorithm 2 of the paper: the two-step method under its three schedules."""

import optax
from jax.typing import ArrayLike

from optax_ts import schedules
from optax_ts._two_step import two_step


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
    """The paper's optimizer (Algorithm 2): `two_step` with rising coefficients and a falling rate.

    The paper raises `rho0` to 2 as k goes to 1,000. If k counts steps, the momentum reaches 1,
    which breaks its own condition (10a) for every `sigma1 > 0`. By default k counts epochs here,
    and the ramp stops halfway, so the method stays damped however long the run. For the printed
    reading, pass `rho0_end=2.0, rho0_steps=1000`.

    The paper gives no starting values. The defaults obey its conditions (9) and (11), but their
    `sigma1` is negative, which trained better in our studies. For its sign, pass `sigma1=0.1`.

    `schedules.algorithm2` takes the same arguments and returns the schedules that this runs.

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
        sigma1: Coefficient of the previous gradient; by default `-sigma0 / 2`, without the ramp.
        decay_epochs: Epochs between two cuts of the rate.
        decay_rate: The factor of each cut.
        curvature: If given, the ramps are held where they are stable for every Hessian eigenvalue
            up to this one. See `schedules.hold_stable`.

    Returns:
        A gradient transformation whose state is a `TwoStepState`.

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
    run = schedules.algorithm2(
        learning_rate,
        steps_per_epoch=steps_per_epoch,
        rho0=rho0,
        rho0_end=rho0_end,
        rho0_steps=rho0_steps,
        sigma0=sigma0,
        sigma0_end=sigma0_end,
        sigma0_steps=sigma0_steps,
        sigma1=sigma1,
        decay_epochs=decay_epochs,
        decay_rate=decay_rate,
        curvature=curvature,
    )
    return two_step(**run)
