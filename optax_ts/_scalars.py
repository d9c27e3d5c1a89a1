"""Reading and checking the scalar arguments: numbers, traced values and schedules."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax


def known(value: Any) -> float | None:
    """Returns the value as a float, or None for a schedule or a traced value."""
    if callable(value) or isinstance(value, jax.core.Tracer):
        return None
    return float(value)


def at(value: optax.ScalarOrSchedule, count: jax.typing.ArrayLike) -> Any:
    """Returns the value that a number or a schedule has at update `count`."""
    return value(count) if callable(value) else value


def as_float(value: Any) -> jax.Array:
    """Casts to the widest float that JAX has enabled, so that scalars of any types combine."""
    return jnp.asarray(value, dtype=jnp.result_type(float))


def float_at(value: optax.ScalarOrSchedule, count: jax.typing.ArrayLike) -> jax.Array:
    """Returns `at`, cast by `as_float`."""
    return as_float(at(value, count))


def derive(formula: Callable[..., Any], *values: optax.ScalarOrSchedule) -> optax.ScalarOrSchedule:
    """Applies `formula` to the values. The result is a schedule if any of them is one."""
    if any(map(callable, values)):
        return lambda count: formula(*(at(value, count) for value in values))
    return formula(*values)


def default_sigma1(sigma0: Any, sigma1: Any, share: float = 0.5) -> Any:
    """Returns `sigma1`, or for None, minus a share of `sigma0`.

    A fixed default would turn a small `sigma0` into steps uphill, as their sum would be negative.
    """
    if sigma1 is not None:
        return sigma1
    if not callable(sigma0) and np.ndim(sigma0) == 0:
        check_finite(sigma0=sigma0)
    return derive(jax.numpy_dtype_promotion("standard")(lambda value: -share * value), sigma0)


def momentum(rho0: Any) -> jax.Array:
    """Returns `rho0 - 1`, subtracting a Python number before it is rounded to float32."""
    if isinstance(rho0, int | float):
        return as_float(rho0 - 1)
    value = as_float(rho0) - 1
    if jnp.result_type(rho0) not in (jnp.bfloat16, jnp.float16):
        return value
    # `inject_hyperparams` casts to the type of the weights, and in bfloat16 1.999 is 2. Such a
    # momentum of 1 stands for one just below.
    return jnp.where(value == 1, 1 - float(jnp.finfo(rho0.dtype).eps) / 4, value)


def excess(rho0: Any, rho1: Any) -> jax.Array:
    """Returns `rho0 + rho1 - 1`, or exactly 0 if the rounding of the two can account for it.

    In bfloat16, 1.95 - 0.95 is 1.0039. Taken at its word, that grows the weights by 0.4% a step.
    """
    total = as_float(rho0) - 1 + as_float(rho1)
    rounded = jnp.abs(total) <= _rounding(rho0) + _rounding(rho1)
    return jnp.where(rounded, total - jax.lax.stop_gradient(total), total)


def _rounding(value: Any) -> jax.Array:
    """How far `value` may be from the number meant: an ulp, or half of a coarse, 16-bit one."""
    own = jnp.result_type(value)
    info = jnp.finfo(own if jnp.issubdtype(own, jnp.floating) else jnp.result_type(float))
    return float(info.eps) / (2 if info.bits < 32 else 1) * jnp.abs(as_float(value))


def check_finite(**arguments: Any) -> None:
    """Refuses any argument that is not a schedule, a traced scalar or one finite real number."""
    for name, value in arguments.items():
        if callable(value):
            continue
        is_number = isinstance(value, int | float | np.number | np.ndarray | jax.Array)
        if not is_number or np.ndim(value) or np.iscomplexobj(value):
            raise ValueError(f"{name}={value!r} is not a real scalar. Pass a number or a schedule.")
        number = known(value)
        if number is not None and not math.isfinite(number):
            raise ValueError(f"{name}={number} is not finite. Pass a finite number or a schedule.")


def check_positive(**arguments: Any) -> None:
    """Refuses any concrete argument that is not a finite number above zero."""
    check_finite(**arguments)
    for name, value in arguments.items():
        number = known(value)
        if number is not None and number <= 0:
            raise ValueError(f"{name}={number:g} is not positive. Pass a number above 0.")


def check_nonnegative(**arguments: Any) -> None:
    """Refuses any concrete argument that is not a finite number of 0 or more."""
    check_finite(**arguments)
    for name, value in arguments.items():
        number = known(value)
        if number is not None and number < 0:
            raise ValueError(
                f"{name}={number:g} is negative. Pass 0 or more: the minus sign is built in."
            )


def check_rho(rho0: Any, rho1: Any = None, *, name: str = "rho0") -> None:
    """Refuses concrete coefficients for which `z**2 - rho0 z - rho1` has a root outside |z| = 1."""
    check_finite(**{name: rho0})
    first = known(rho0)
    if rho1 is None:
        if first is not None and abs(first - 1) > 1:
            raise ValueError(
                f"{name}={first:g} puts a root of rho at {first - 1:g}, outside the unit circle, "
                f"so the weights would blow up. Use {name} = 1 + momentum, such as 1.9."
            )
        return
    check_finite(rho1=rho1)
    second = known(rho1)
    if first is None or second is None:
        return
    with jax.ensure_compile_time_eval():
        over_one = float(excess(rho0, rho1))
    # Condition (9) with its fraction cleared. A consistent pair sits on the boundary.
    if abs(second) > 1 or over_one > min(0, 2 * first):
        radius = np.abs(np.roots([1, -first, -second])).max()
        raise ValueError(
            f"rho0={first:g} and rho1={second:g} give rho a root of modulus {radius:.6g}, outside "
            "the unit circle, so the weights would blow up. Leave rho1 out, which makes it "
            "1 - rho0, and use rho0 = 1 + momentum, such as 1.9."
        )
