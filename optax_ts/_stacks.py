"""Stacks of matrices, of shape (layers, inputs, outputs), in which the recipes do their work."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_ts import _in_place, _leaves
from optax_ts._layout import Leaf

# Larger leaves are worked on alone. Joining them would cost a copy and save nothing.
_MOST_JOINED = 2**17
# A matrix with a smaller root mean square counts as 0, and is not blown up to size 1.
_FAINT = 1e-9


def groups(leaves: Sequence[Leaf], *columns: Sequence[jax.Array]) -> list[list[int]]:
    """Returns the places of the leaves that can share a stack, given each one's arrays."""
    found: dict[Any, list[int]] = {}
    for place, (leaf, *arrays) in enumerate(zip(leaves, *columns, strict=True)):
        types = tuple((array.dtype, _leaves.varying_axes(array)) for array in arrays)
        alike = leaf.kind, leaf.folded[1:], leaf.is_convolution, types
        found.setdefault(alike if arrays[0].size <= _MOST_JOINED else place, []).append(place)
    return list(found.values())


def join(leaves: Sequence[Leaf], arrays: Sequence[jax.Array]) -> jax.Array:
    """Folds arrays into one real stack. A complex matrix counts as two real ones."""
    stacks = [leaf.fold(array) for leaf, array in zip(leaves, arrays, strict=True)]
    if jnp.iscomplexobj(stacks[0]):
        stacks = [part for stack in stacks for part in (stack.real, stack.imag)]
    return jnp.concatenate(stacks)


def split(leaves: Sequence[Leaf], stack: jax.Array, dtype: Any) -> list[jax.Array]:
    """Undoes `join`, for arrays of this type."""
    parts = pieces(stack, [layers(leaf, dtype) for leaf in leaves])
    if jnp.issubdtype(dtype, jnp.complexfloating):
        parts = list(itertools.starmap(jax.lax.complex, (jnp.split(part, 2) for part in parts)))
    return [leaf.unfold(part).astype(dtype) for leaf, part in zip(leaves, parts, strict=True)]


def pieces(stack: jax.Array, sizes: Sequence[int]) -> Sequence[jax.Array]:
    """`lax.split` along the layers.

    A CPU compiles a loop for each piece, and only once for loops that are alike. A fixed start
    makes each one different, so there the starts are computed as the program runs.
    """
    if not _in_place.on_cpu() or len(sizes) == 1:
        return jax.lax.split(stack, sizes)
    parts, start, stack = [], _in_place.stored(jnp.uint32(0)), _in_place.stored(stack)
    for size in sizes:
        parts.append(jax.lax.dynamic_slice_in_dim(stack, start, size))
        start = _in_place.stored(start + size)
    return parts


def layers(leaf: Leaf, dtype: Any) -> int:
    """Returns the number of real matrices in a leaf."""
    return leaf.folded[0] * (2 if jnp.issubdtype(dtype, jnp.complexfloating) else 1)


def mean(x: jax.Array, axis: int | tuple[int, int] = (1, 2)) -> jax.Array:
    """Returns the mean of each matrix, or of each of its columns or rows, ready to broadcast."""
    return x.mean(axis, keepdims=True)


def inverse_root(square: jax.Array) -> jax.Array:
    """Returns `1 / sqrt(square)`, or 0 where that is faint, with finite derivatives."""
    faint = square < _FAINT**2
    return jnp.where(faint, 0, jax.lax.rsqrt(jnp.where(faint, 1, square)))


def unit(x: jax.Array) -> jax.Array:
    """Scales each matrix to a root mean square of 1."""
    return x * inverse_root(mean(x * x))
