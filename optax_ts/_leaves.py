"""What every optimizer here does with the leaves of a pytree."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_inexact(leaf: Any) -> bool:
    """Says whether a leaf is real or complex, and so can be trained."""
    return jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def is_key(leaf: Any) -> bool:
    """Says whether a leaf is a typed random key, or the shape of one."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_trained(leaf: Any) -> bool:
    """Says whether a leaf of the gradient has any entries to train."""
    return leaf is not None and is_inexact(leaf) and jnp.size(leaf) > 0


def varying_axes(leaf: jax.Array) -> frozenset[Any]:
    """Returns the axes of an enclosing `shard_map` along which a leaf differs between devices."""
    kind: Any = jax.typeof(leaf)
    # Older releases of JAX have the second name alone.
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def shared_like(new: jax.Array, old: jax.Array) -> jax.Array:
    """Under `shard_map`, averages a new value over the devices that all held the same old one."""
    axes = varying_axes(new) - varying_axes(old)
    return jax.lax.pmean(new, tuple(sorted(axes))).astype(new.dtype) if axes else new


def working_dtype(dtype: jax.typing.DTypeLike) -> np.dtype:
    """Returns the type that a leaf is computed in: its own, but at least 32 bits wide."""
    return jnp.dtype(jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype)


def zeros(params: Any, float_dtype: Callable[[np.dtype], Any] = lambda dtype: dtype) -> Any:
    """Returns fresh zeros, sharded as `params` are, with None for a leaf that is not numeric."""

    def one(leaf: Any) -> jax.Array | None:
        is_array = hasattr(leaf, "dtype") and not isinstance(leaf, type)
        if not (is_array or isinstance(leaf, int | float | complex)):
            return None
        if is_key(leaf):
            return None
        dtype = jnp.result_type(leaf)
        if jnp.issubdtype(dtype, jnp.floating):
            dtype = float_dtype(dtype)
        return jnp.zeros_like(leaf, dtype=dtype)

    return jax.tree.map(one, params)


def name(path: Any) -> str:
    """Returns the names along a path, joined by dots."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def with_paths(tree: Any) -> list[tuple[Any, Any]]:
    """Returns the leaves with their paths, less the `value` in which NNX wraps each array."""
    wrappers = [jax.tree_util.GetAttrKey(name) for name in ("value", "raw_value")]
    return [
        (path[:-1] if path and path[-1] in wrappers else path, leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def named(tree: Any) -> dict[str, Any]:
    """Returns the leaves in order, each under the `name` of its path."""
    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def select(condition: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """`jnp.where` for two arrays of which only one may be sharded, as arithmetic allows."""
    return jnp.where(condition, left - jnp.zeros_like(right), right - jnp.zeros_like(left))


def map_leaves(step: Callable[..., tuple], outputs: int, grads: Any, *trees: Any) -> list[Any]:
    """Maps `step` over the leaves, None included, and returns one tree for each of its outputs."""
    structure: Any
    leaves, structure = jax.tree.flatten(grads, is_leaf=lambda leaf: leaf is None)
    columns = [structure.flatten_up_to(tree) for tree in trees]
    rows = [step(*row) for row in zip(leaves, *columns, strict=True)]
    return [structure.unflatten(row[i] for row in rows) for i in range(outputs)]
