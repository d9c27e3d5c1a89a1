"""A hash of traced programs, by which a folder notices that its task or optimizer has changed."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from optax_ts.training import data


def program_hash(programs: Sequence[Any], variables: Any) -> str:
    """Hashes the programs' texts, the arrays that they close over, and a model's variables."""
    texts = [program.lower().as_text() for program in programs]
    arrays = data.fingerprint(variables, [list(_constants(x.jaxpr)) for x in programs])
    return hashlib.sha256(repr((texts, arrays)).encode()).hexdigest()[:16]


def _constants(jaxpr: Any) -> Iterator[Any]:
    """Yields the arrays that a program has closed over, of which its text holds only small ones."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (x.val for x in equation.invars if isinstance(x, Literal) and np.ndim(x.val))
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if hasattr(inner, "eqns"):
                    yield from _constants(inner)
