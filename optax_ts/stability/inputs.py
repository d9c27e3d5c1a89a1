"""Checks on concrete arguments, and their common type and shape."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_ts import _scalars

Vectors = ArrayLike | Sequence[Any]


def checked(name: str, value: Any) -> Any:
    """Return `value` as `jax.jit` takes it, refusing all but finite real numbers and tracers."""
    if callable(value):
        raise ValueError(
            f"{name} is a function, {value!r}. Pass its value at one step, or use check_schedule."
        )
    if isinstance(value, list | tuple):
        traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))
        value = jnp.asarray(value) if traced else np.asarray(value)
    if isinstance(value, jax.core.Tracer):
        return value
    if isinstance(value, int):
        value = float(value)
    array = np.asarray(value)
    if array.dtype.kind not in "fiub" and not jnp.issubdtype(array.dtype, jnp.floating):
        raise ValueError(f"{name} is {value!r}. Pass a real number or an array of them.")
    refuse(name, array, ~np.isfinite(array), "Pass finite numbers.")
    return value


def checked_nonnegative(name: str, value: Any, remedy: str) -> Any:
    """As `checked`, refusing negative numbers too."""
    value = checked(name, value)
    if not isinstance(value, jax.core.Tracer):
        array = np.asarray(value)
        refuse(name, array, array < 0, remedy)
    return value


def checked_curvature(value: Any, name: str = "curvature") -> Any:
    """Check an eigenvalue of a Hessian."""
    remedy = "Pass a curvature of 0 or more: a negative one has no minimum to converge to."
    return checked_nonnegative(name, value, remedy)


def checked_rate(value: Any) -> Any:
    """Check a learning rate."""
    remedy = "Pass a rate of 0 or more: the method supplies the minus sign."
    return checked_nonnegative("learning_rate", value, remedy)


def checked_coefficients(
    rho0: Any, rho1: Any, sigma0: Any, sigma1: Any
) -> tuple[Any, Any, Any, Any]:
    """Check the four coefficients, of which `rho1` and `sigma1` may be `None`."""
    sigma0 = checked("sigma0", sigma0)
    return (
        checked("rho0", rho0),
        None if rho1 is None else checked("rho1", rho1),
        sigma0,
        checked("sigma1", _scalars.default_sigma1(sigma0, sigma1)),
    )


def refuse(name: str, array: np.ndarray, bad: np.ndarray, remedy: str) -> None:
    """Raise a `ValueError` that names the first entry of `array` marked `bad`, if there is one."""
    if bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        place = str([int(i) for i in index]) if index else ""
        raise ValueError(f"{name}{place} is {array[index]!s}. {remedy}")


def as_floats(*values: ArrayLike) -> list[jax.Array]:
    """Broadcast `values` in their common floating type, which is at least float32."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(jnp.result_type(*values, float), jnp.float32)
    return list(jnp.broadcast_arrays(*(jnp.asarray(value, dtype) for value in values)))
