"""Telling trained matrices from fresh ones by their values, and how to go on training them.

An initialiser draws every entry alike, so the sizes of rows and columns differ only by chance.
Training makes some much larger than others. One such matrix speaks for all of its shape, because
a trained one is harmed by the full rate, and a fresh one is only slowed by a lower one.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_ts._layout import Leaf
from optax_ts._stacks import inverse_root, mean

# How far the spread must be above that of chance, in standard deviations.
_SURE = 5.0
# The share of the default rate that a trained matrix takes, under the usual momentum.
_SHARE = 0.18
# What a convolution takes of that. A fresh one has a higher rate than other matrices.
_CONVOLUTIONS = 0.17
# A run that starts from trained weights has less momentum if it is shorter than this.
_SHORT_RUN = 900
_MOST_HASTE = 9.0


def judge(stacks: Sequence[tuple[Leaf, jax.Array]]) -> list[jax.Array]:
    """Says of each stack whether it is trained. None is, unless most of the weights are."""
    uneven = [_is_uneven(stack) for _, stack in stacks]
    total = sum(stack.size for _, stack in stacks)
    votes: Any = 0.0
    by_shape: dict[tuple[int, ...], jax.Array] = {}
    for (leaf, stack), x in zip(stacks, uneven, strict=True):
        votes += x.mean(dtype=jnp.float32) * (stack.size / total)
        by_shape[leaf.folded[1:]] = x.any() | by_shape.get(leaf.folded[1:], False)
    return [(votes > 0.5) & by_shape[leaf.folded[1:]] for leaf, _ in stacks]


def haste(pretrained: ArrayLike, length: jax.Array) -> jax.Array:
    """Returns the factor by which a run of this length shortens the filter's memory."""
    return jnp.where(pretrained, jnp.clip(_SHORT_RUN / length, 1, _MOST_HASTE), 1)


def rate_share(leaf: Leaf, trained: jax.Array, haste: jax.Array) -> jax.Array:
    """Returns a matrix's share of the default rate. With less momentum, its steps cancel more."""
    share = _SHARE * (_CONVOLUTIONS if leaf.is_convolution or leaf.kind == "depthwise" else 1)
    return jnp.where(trained, share * jnp.sqrt(haste), 1)


def _is_uneven(stack: jax.Array) -> jax.Array:
    """Sets the variance of the rows' and columns' mean squares against that of the entries."""
    rows, columns = stack.shape[1:]
    squares = jnp.where(jnp.isfinite(stack), stack, 0) ** 2
    by_column = mean(squares, 1)
    scale = inverse_root(mean(by_column)) ** 2
    between = sum(mean((x * scale - 1) ** 2) for x in (by_column, mean(squares, 2)))
    within = mean((squares * scale - 1) ** 2)
    ratio = between / (within + 1e-3) * (rows * columns / (rows + columns))
    return (scale > 0) & (ratio > 1 + _SURE * (2 / (rows + columns)) ** 0.5)
