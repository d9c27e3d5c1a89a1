"""Running a user's functions on flat real vectors, compiled once where JAX can compile them."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def shapes(tree: Any) -> Any:
    """Returns the shapes and types of a tree's arrays."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), tree)


def sizes(like: Any) -> list[int]:
    """Returns the number of real entries in each leaf. A complex entry counts twice."""
    return [math.prod(x.shape) * (1 + (x.dtype.kind == "c")) for x in jax.tree.leaves(like)]


def flat_type(like: Any) -> np.dtype:
    """Returns the real type that holds every leaf."""
    double = any(x.dtype in (np.float64, np.complex128) for x in jax.tree.leaves(like))
    return np.dtype(np.float64 if double else np.float32)


def ravel(tree: Any, dtype: np.dtype, xp: Any = jnp) -> Any:
    """Joins the leaves in one real vector, of JAX's or of NumPy's."""
    arrays = map(xp.asarray, jax.tree.leaves(tree))
    parts = [y for x in arrays for y in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    return xp.concatenate([xp.zeros(0, dtype), *(x.astype(dtype).ravel() for x in parts)])


def unravel(vector: jax.Array, like: Any) -> Any:
    """Undoes `ravel`, given the `shapes`."""

    def leaf(part: jax.Array, shape: Any) -> jax.Array:
        part = jax.lax.complex(*jnp.split(part, 2)) if shape.dtype.kind == "c" else part
        return part.reshape(shape.shape).astype(shape.dtype)

    parts = jnp.split(vector, list(itertools.accumulate(sizes(like)))[:-1])
    return jax.tree.unflatten(jax.tree.structure(like), map(leaf, parts, jax.tree.leaves(like)))


def bind(ways: tuple[Callable[..., Any], ...], *given: Any) -> Callable[..., Any]:
    """Returns `lambda *arrays: way(*given, *arrays)`, for the first of the ways that works.

    `given` may hold anything. Its arrays and floats are traced, and the program is used again
    while the rest stays the same. If no way can be compiled, as when a loss branches on a value in
    Python, they are tried as they are.
    """
    leaves, structure = jax.tree.flatten(given)
    traced = [jnp.asarray(leaf) if _is_traceable(leaf) else None for leaf in leaves]
    static = tuple(leaf if x is None else None for leaf, x in zip(leaves, traced, strict=True))
    try:
        candidates = _candidates(ways, structure, static)
    except TypeError:  # Something cannot be hashed, so the program cannot be kept.
        candidates = _candidates.__wrapped__(ways, structure, static)

    def call(*arrays: Any) -> Any:
        errors = []
        for place, (function, compiled) in enumerate(candidates):
            try:
                result = function(traced if compiled else leaves, *arrays)
            except Exception as error:  # JAX refuses a transformation with many types.
                errors.append(error)
            else:
                candidates.insert(0, candidates.pop(place))
                return result
        # The last way asks the least of the user's code, so its complaint is the real one.
        raise errors[-1]

    return call


def _is_traceable(leaf: Any) -> bool:
    numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMm"
    return numeric or isinstance(leaf, jax.Array | float | complex)


@functools.lru_cache(maxsize=8)
def _candidates(ways: tuple, structure: Any, static: tuple) -> list[tuple[Any, bool]]:
    def run(way: Callable[..., Any], leaves: list[Any], *arrays: Any) -> Any:
        merged = (fixed if x is None else x for fixed, x in zip(static, leaves, strict=True))
        return way(*structure.unflatten(merged), *arrays)

    plain = [functools.partial(run, way) for way in ways]
    return [(jax.jit(way), True) for way in plain] + [(way, False) for way in plain]
