"""Which weights of a model are matrices, and along which axes, for the rivals that must be told."""

from typing import Any, NamedTuple

import jax

_VECTORS = {"b", "bias", "scale", "offset", "gamma", "beta"}


class Matrix(NamedTuple):
    """The axes of a layer's inputs and outputs. Any before them count layers that are stacked."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def stacked(self) -> bool:
        return min(*self.inputs, *self.outputs) > 0


def each(function: Any, params: Any) -> Any:
    """Maps a function over the `Matrix` of each leaf, which is None for vectors and embeddings."""
    shapes = {_names(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(params)}
    return jax.tree.map_with_path(lambda path, _: function(_matrix(_names(path), shapes)), params)


def _names(path: Any) -> tuple[str, ...]:
    return "", "", *(jax.tree_util.keystr((key,), simple=True) for key in path)


def _matrix(
    names: tuple[str, ...], shapes: dict[tuple[str, ...], tuple[int, ...]]
) -> Matrix | None:
    *_, layer, name = names
    shape, axes = shapes[names], tuple(range(len(shapes[names])))
    bias = shapes.get((*names[:-1], "bias"), shapes.get((*names[:-1], "b")))
    if len(shape) < 2 or name in _VECTORS or "embed" in name or ("embed" in layer and not bias):
        return None
    if bias == shape:  # The gain of a norm.
        return None
    if name == "weight":  # Equinox puts outputs first, and pads a convolution's bias with ones.
        stack = int(bias is not None and len(shape) > 2 and bias == shape[:2])
        return Matrix(axes[stack + 1 :], (stack,))
    # Flax and Haiku put outputs last, and a bias has the axes of the stack and of the outputs.
    for stack in range(len(bias or ())):
        first = len(shape) - (len(bias or ()) - stack)
        if stack < first and bias == shape[:stack] + shape[first:]:
            return Matrix(axes[stack:first], axes[first:])
    first = 1 if layer in ("query", "key", "value") and len(shape) == 3 else len(shape) - 1
    return Matrix(axes[:first], axes[first:])
