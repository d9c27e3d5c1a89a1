"""Refusing a run that will not fit in memory."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax

from optax_ts.training.errors import UserError

_SMALLER = "Take a smaller model, a lower `width` or a smaller `batch_size`."


def nbytes(tree: Any) -> int:
    """Returns the size of the arrays, or of the arrays that shapes stand for."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def check_memory(needed: int) -> None:
    """Refuses in time. Linux would grant the memory, and then kill the process for using it."""
    if jax.default_backend() == "cpu" and hasattr(os, "sysconf"):
        there = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > there:
            raise UserError(
                f"Training needs {needed / 1e9:,.0f} GB of memory or more, and this machine has "
                f"{there / 1e9:,.0f} GB. {_SMALLER}"
            )


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """Turns a failure to allocate, on the host or on a device, into a `UserError`."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        text = str(error)
        if (
            isinstance(error, MemoryError)
            or "RESOURCE_EXHAUSTED" in text
            or "Out of memory" in text
        ):
            raise UserError(f"Memory ran out. {_SMALLER}") from error
        raise
