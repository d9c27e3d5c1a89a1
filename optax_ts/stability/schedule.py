"""The paper's conditions at every step of a run."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_ts import _scalars
from optax_ts.stability.conditions import LEGEND, Report, build_report
from optax_ts.stability.inputs import checked_coefficients, checked_curvature, checked_rate

ValueOrSchedule = ArrayLike | Callable[[Any], ArrayLike]

# An unstable step breaks one of these. The last decides only at a double root with no curvature.
_CAUSES = ("gamma2", "gamma1", "zero_stable")


class ScheduleReport(NamedTuple):
    """The outcome of `check_schedule`. It is a pytree, and prints as a table.

    Attributes:
        stable: Whether every step is stable.
        first_step: The first unstable step, counted from 0, or -1 if there is none.
        steps: The `Report` on every step, with the step as its last axis.
    """

    stable: jax.Array
    first_step: jax.Array
    steps: Report

    @property
    def condition(self) -> str | None:
        """The condition that fails at `first_step` of a single run, such as `"(10a)"`, if any."""
        if self.stable.ndim:
            raise ValueError(
                f"This report holds runs of shape {self.stable.shape}. "
                "Pick one with jax.tree.map(lambda x: x[i], report)."
            )
        if self.stable:
            return None
        step = int(self.first_step)
        holds = [np.asarray(getattr(self.steps, field).holds)[step] for field in _CAUSES]
        return LEGEND[_CAUSES[np.argmin(holds)]][0]

    def __bool__(self) -> bool:
        return bool(self.stable)

    def __str__(self) -> str:
        if isinstance(self.stable, jax.core.Tracer):
            return repr(self)
        if self.stable.ndim:
            return f"first unstable step of each run (-1 for none):\n{self.first_step}"
        lines = [
            f"stable at all {self.steps.stable.size} steps"
            if self.stable
            else f"unstable at step {self.first_step}, where {self.condition} fails"
        ]
        for field, (number, quantity, demand) in LEGEND.items():
            holds, value = map(np.asarray, getattr(self.steps, field))
            if not holds[step := holds.argmin()]:
                found = f"{quantity} is {value[step]:.6g}; wanted {demand}"
                lines.append(f"{number:<6}first fails at step {step}: {found}")
        return "\n".join(lines)


def check_schedule(
    learning_rate: ValueOrSchedule,
    curvature: ValueOrSchedule,
    *,
    total_steps: int,
    rho0: ValueOrSchedule = 1.9,
    rho1: ValueOrSchedule | None = None,
    sigma0: ValueOrSchedule = 1.0,
    sigma1: ValueOrSchedule | None = None,
) -> ScheduleReport:
    """Check every step of a run as if its values were frozen, and find the first that is unstable.

    Each argument but `total_steps` is a number, an array of them (one per run), or a function of
    the step. A function that JAX cannot trace is called with each step as a Python `int`.

    Args:
        learning_rate: The learning rate, 0 or more.
        curvature: An eigenvalue of the Hessian, 0 or more; usually the largest.
        total_steps: The length of the run. Steps 0 to `total_steps - 1` are checked.
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        rho1: The coefficient of `u[k-1]`; by default `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.

    Returns:
        A `ScheduleReport`.

    Examples:
        >>> import optax
        >>> ramp = optax.linear_schedule(1.9, 2.0, 1000)
        >>> report = check_schedule(0.01, 1.05, total_steps=5000, rho0=ramp, sigma1=0.1)
        >>> int(report.first_step), report.condition
        (990, '(10a)')
    """
    if not isinstance(total_steps, int | np.integer) or total_steps < 1:
        raise ValueError(f"total_steps is {total_steps!r}. Pass a Python integer of 1 or more.")
    if callable(sigma0):
        sigma1 = _scalars.default_sigma1(sigma0, sigma1)
    given = (learning_rate, curvature, rho0, rho1, sigma0, sigma1)
    with jax.numpy_dtype_promotion("standard"):
        tables = iter(_tabulate([x for x in given if callable(x)], total_steps))
    rate, top, *coefficients = (next(tables) if callable(x) else x for x in given)
    values = (checked_rate(rate), checked_curvature(top), *checked_coefficients(*coefficients))
    return _check(values, tuple(map(callable, given)), int(total_steps))


def _tabulate(schedules: list[Callable[[Any], ArrayLike]], total_steps: int) -> list[Any]:
    """Return the values of each schedule, with the step as the first axis."""
    if not schedules:
        return []
    # Compiling is most of the cost, so they share one program. It is not kept: a schedule may read
    # a variable that has changed by the next call.
    together = jax.jit(jax.vmap(lambda step: [schedule(step) for schedule in schedules]))
    # Plain Python fails on a tracer in many ways. A real fault is raised again below.
    with contextlib.suppress(Exception):
        return together(np.arange(total_steps, dtype=np.int32))
    if len(schedules) > 1:
        return [_tabulate([schedule], total_steps)[0] for schedule in schedules]
    return [[schedules[0](step) for step in range(total_steps)]]


@partial(jax.jit, static_argnums=(1, 2))
def _check(
    values: tuple[Any, ...], scheduled: tuple[bool, ...], total_steps: int
) -> ScheduleReport:
    def step_last(value: Any, has_steps: bool) -> Any:
        if value is None:
            return None
        if has_steps:
            return jnp.moveaxis(value, 0, -1)
        return jnp.broadcast_to(jnp.expand_dims(value, -1), (*jnp.shape(value), total_steps))

    rate, curvature, rho0, rho1, sigma0, sigma1 = map(step_last, values, scheduled)
    previous = jnp.concatenate([sigma0[..., :1], sigma0[..., :-1]], axis=-1)
    steps = build_report(previous, rate, curvature, rho0, rho1, sigma0, sigma1)
    stable = steps.stable.all(axis=-1)
    return ScheduleReport(stable, jnp.where(stable, -1, steps.stable.argmin(axis=-1)), steps)
