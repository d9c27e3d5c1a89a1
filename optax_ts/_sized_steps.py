"""From a direction to a step, whose length follows the size of the weights that it moves."""

import jax
import jax.numpy as jnp

from optax_ts._layout import Leaf
from optax_ts._stacks import inverse_root, mean

# The most that one entry of a matrix may move, in typical steps.
_LARGEST_ENTRY = 4.0
# A matrix counts as at least this share of LeCun's starting size, so that one of zeros can move.
_LEAST_SIZE = 0.3
# The powers of a column's size and of the whole matrix's in the length of a step. The rest, up to
# 1, is that of LeCun's starting size.
_COLUMN, _WHOLE = 0.6, 0.15
# The power of each column's size by which a direction is divided, to even them out.
_EVEN = 0.5
# How far the slope of the loss along a matrix can change its decay. Above 1, it can reverse it.
_CAUTION = 2.0
# Decay grows no matrix by more in a step. Nor does it shrink a kernel by more, or the running
# statistics of its batch norm would fall behind.
_MOST_CHANGE = 0.05
# The share of the rate that each kind of leaf takes. A convolution takes that of "depthwise".
_SHARES = {"matrix": 1.0, "embedding": 1.0, "depthwise": 2.0, "bias": 0.054, "vector": 0.5}
# The powers of two measures of a shape in its share; see `share_of_rate`.
_OBLONG, _FEW_INPUTS = 0.6, 0.25
# The weight of one gradient in the mean square of each entry of a vector.
_NEWEST = 0.01
# What a vector's share gains when its gradient is the same at every step.
_STEADY = 0.45
# The size of a free weight that starts at 0.
_UNKNOWN_SIZE = 0.2


def share_of_rate(leaf: Leaf) -> float:
    """Returns the share of the rate that a matrix of this kind and shape takes."""
    _, inputs, outputs = leaf.folded
    # Beside its largest singular value, an oblong matrix would move further than a square one.
    oblong = (1 + (min(inputs, outputs) / max(inputs, outputs)) ** 0.5) / 2
    few_inputs = min(inputs / 16, 1)
    return (
        _SHARES["depthwise" if leaf.is_convolution else leaf.kind]
        * oblong**_OBLONG
        * few_inputs**_FEW_INPUTS
    )


def matrix_step(
    leaf: Leaf,
    stacks: tuple[jax.Array, jax.Array, jax.Array],
    grad_power: jax.Array,
    live: jax.Array,
    rate: jax.Array,
    shrinkage: jax.Array,
) -> jax.Array:
    """Returns the step from a gradient, a direction and the weights."""
    grad, direction, weights = stacks
    (inputs, outputs), rate = weights.shape[1:], rate * share_of_rate(leaf)

    squares, counted = mean(weights * weights, 1), mean(live.astype(weights.dtype), 1)
    whole, column = (
        jnp.maximum(x / jnp.maximum(share, 1 / (inputs * outputs)), _LEAST_SIZE**4 / inputs)
        for x, share in ((mean(squares), mean(counted)), (squares, counted))
    )
    usual = 1 / (outputs if leaf.kind == "embedding" else inputs)
    size = jnp.sqrt(column**_COLUMN * whole**_WHOLE * usual ** (1 - _COLUMN - _WHOLE))
    size = jnp.maximum(size, _LEAST_SIZE / inputs**0.5)

    # The slope of the loss along the matrix itself, from -1 to 1. Before a norm it is only
    # rounding, far below that of an unrelated gradient, and must count as 0.
    columns = mean(grad * weights, 1)
    slope, unrelated = mean(columns), grad_power * mean(squares) / inputs
    slope *= inverse_root(slope**2 + (mean(columns**2) + unrelated / 100) / outputs)
    decay = shrinkage * rate**2 * (1 + _CAUTION * slope)
    most = _MOST_CHANGE if leaf.is_convolution else jnp.inf
    growth = jnp.exp(-jnp.clip(decay, -_MOST_CHANGE, most))

    direction *= (mean(direction**2, 1) + 1e-3) ** (-_EVEN / 2)
    turn = rate * size * jnp.clip(direction, -_LARGEST_ENTRY, _LARGEST_ENTRY)
    return (growth - 1) * weights - growth * turn


def vector_init(leaf: Leaf, zeros: jax.Array) -> dict[str, jax.Array]:
    """Returns the state of a leaf that is not a matrix."""
    return {"square": zeros} | ({"size": jnp.copy(zeros)} if leaf.kind == "free" else {})


def vector_step(
    leaf: Leaf,
    stacks: tuple[jax.Array, jax.Array, jax.Array],
    state: dict[str, jax.Array],
    rate: jax.Array,
    seen: jax.Array,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns Adam's step, given the `seen`th gradient, the filtered gradient and the weights."""
    grad, filtered, weights = stacks
    newest = jnp.maximum(_NEWEST, 1 / jnp.maximum(seen, 1))
    square = state["square"] + newest * (grad * grad - state["square"])
    direction = jnp.clip(filtered * inverse_root(square), -1, 1)
    if leaf.kind != "free":
        share = _SHARES[leaf.kind] + _STEADY * direction**6
        return -rate * share * jnp.maximum(jnp.abs(weights), 1) * direction, {"square": square}

    # A physical constant may be 1e-4 or 1e4, so it goes by the largest size that it has had. A
    # size below 1 also grows while the gradient keeps its sign, as a small start may be a guess.
    first = jnp.where(weights == 0, _UNKNOWN_SIZE, 0).astype(weights.dtype)
    size = jnp.where(state["size"] == 0, first, state["size"])
    grown = jnp.minimum(size * (1 + 0.2 * jnp.maximum(direction**2 - 0.5, 0)), 1)
    size = jnp.maximum(jnp.maximum(size, grown), jnp.abs(weights))
    return -0.5 * rate * size * direction, {"square": square, "size": size}
