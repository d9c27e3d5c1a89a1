"""Which arrays of a model are trained, in any framework and without importing one."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The collections that a Linen user would not expect to be trained.
UNTRAINED = {"batch_stats", "cache", "constants", "frozen", "intermediates", "losses", "state"}


def is_a(node: Any, module: str, *classes: str) -> bool:
    """`isinstance` by name. A program that has not imported a module holds none of its objects."""
    found = sys.modules.get(module)
    return found is not None and isinstance(node, tuple(getattr(found, name) for name in classes))


def is_equinox(node: Any) -> bool:
    """Says whether a node is an Equinox module."""
    return is_a(node, "equinox", "Module")


def has_equinox_state(model: Any) -> bool:
    """Says whether a model is a pair of an Equinox module and its `State`."""
    return isinstance(model, tuple) and len(model) == 2 and is_a(model[1], "equinox.nn", "State")


def is_linen(model: Any) -> bool:
    """Says whether a tree is what a Linen module's `init` returns."""
    return (
        isinstance(model, Mapping)
        and "params" in model
        and all(isinstance(collection, Mapping) for collection in model.values())
    )


def weight_types(model: Any) -> Any:
    """Returns the types of leaf that may be weights. In Equinox a Python number is a setting."""
    arrays = jax.Array | np.ndarray | np.generic
    equinox = any(map(is_equinox, jax.tree.leaves(model, is_leaf=is_equinox)))
    return arrays if equinox else arrays | float | complex


class _Module(NamedTuple):
    """An NNX module without its weights."""

    graph: Any
    others: Any


def split(model: Any, wrt: Any = None) -> tuple[Any, Any]:
    """Returns the trained weights and the rest, each with None where the other has something.

    `wrt` is the filter of an `nnx.Optimizer`.
    """
    structure: Any
    nodes, structure = jax.tree.flatten_with_path(model, is_leaf=_is_whole)
    linen, types = is_linen(model), weight_types(model)
    # A state with no `Param` at all was picked out by the user.
    variable = "Param" if any(is_a(x, "flax.nnx", "Param") for _, x in nodes) else "Variable"

    def parts(path: Any, node: Any) -> tuple[Any, Any]:
        if is_a(node, "flax.nnx", "Module"):
            nnx = sys.modules["flax.nnx"]
            graph, weights, others = nnx.split(node, nnx.Param if wrt is None else wrt, ...)
            return weights, _Module(graph, others)
        arrays = jax.tree.leaves(node) if is_a(node, "flax.nnx", variable) else [node]
        trained = not (linen and path[0].key in UNTRAINED) and all(
            isinstance(x, types) and jax.dtypes.issubdtype(jnp.result_type(x), np.inexact)
            for x in arrays
        )
        return (node, None) if trained else (None, node)

    pairs = [parts(*node) for node in nodes]
    return structure.unflatten(x for x, _ in pairs), structure.unflatten(x for _, x in pairs)


def as_optimized(model: Any, weights: Any, state: Any) -> Any:
    """Returns the part of `split`'s weights that an optimizer with this state was given."""
    if has_equinox_state(model):
        return weights[0]
    if not is_linen(model) or len(jax.tree.leaves(weights)) > len(
        jax.tree.leaves(weights["params"])
    ):
        return weights
    held = [path for path, x in jax.tree.leaves_with_path(state) if np.ndim(x)]
    whole = (
        any(jax.tree_util.DictKey("params") in path for path in held) if held else len(model) == 1
    )
    return weights if whole else weights["params"]


def merge(weights: Any, rest: Any) -> Any:
    """Undoes `split`."""

    def one(kept: Any, trained: Any) -> Any:
        if isinstance(kept, _Module):
            return sys.modules["flax.nnx"].merge(kept.graph, trained, kept.others)
        return trained if kept is None else kept

    rest = jax.tree.map(lambda x: x, rest)  # New NNX variables, which a traced call may change.
    return jax.tree.map(one, rest, weights, is_leaf=_is_whole)


def _is_whole(node: Any) -> bool:
    return (
        node is None
        or isinstance(node, _Module)
        or is_a(node, "flax.nnx", "Module", "Variable")
        or is_a(node, "equinox.nn", "State", "StateIndex")
    )
