"""Telling trained matrices from fresh ones by their values, and how to go on training them.

An initialiser draws every entry alike, so the sizes of rows and columns differ only by chance.
Training makes some much larger than others. Matrices of one shape are judged together.
"""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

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

# Whether the matrices of each shape began as trained ones.
Trained = dict[str, jax.Array]


def key(leaf: Leaf) -> str:
    """Returns the name under which a matrix is judged, such as "768x3072"."""
    return "{}x{}".format(*leaf.folded[1:])


def init(leaves: Iterable[Leaf]) -> Trained:
    """Returns the verdicts before the first update."""
    return {key(leaf): jnp.zeros([], bool) for leaf in leaves if leaf.inputs}


def judge(stacks: Sequence[tuple[Leaf, jax.Array]]) -> Trained:
    """Returns the verdicts on stacks of weights. None is trained, unless most weights are."""
    uneven: dict[str, list[jax.Array]] = {}
    for leaf, stack in stacks:
        uneven.setdefault(key(leaf), []).append(_is_uneven(stack).ravel())
    total = sum(stack.size for _, stack in stacks)
    sizes = {key(leaf): stack[0].size / total for leaf, stack in stacks}
    votes = {name: jnp.concatenate(x).astype(jnp.float32) for name, x in uneven.items()}
    mostly = sum(x.sum() * sizes[name] for name, x in votes.items()) > 0.5
    return {name: mostly & (x.mean() >= 0.5) for name, x in votes.items()}


def haste(trained: Trained, length: jax.Array) -> jax.Array:
    """Returns the factor by which a run of this length shortens the filter's memory."""
    tuning = jnp.any(jnp.array(list(trained.values()), bool))
    return jnp.where(tuning, jnp.clip(_SHORT_RUN / length, 1, _MOST_HASTE), 1)


def rate_share(leaf: Leaf, trained: Trained, haste: jax.Array) -> jax.Array:
    """Returns a matrix's share of the default rate. With less momentum, its steps cancel more."""
    share = _SHARE * (_CONVOLUTIONS if leaf.is_convolution or leaf.kind == "depthwise" else 1)
    return jnp.where(trained[key(leaf)], share * jnp.sqrt(haste), 1)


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
