"""From a direction to a step, whose length follows the size of the weights that it moves."""

import jax
import jax.numpy as jnp

from optax_ts._layout import Leaf
from optax_ts._stacks import inverse_root, mean, unit

# The most that one entry of a matrix may move, in typical steps.
_LARGEST_ENTRY = 4.0
# A matrix counts as at least this share of LeCun's starting size, so that one of zeros can move.
_LEAST_SIZE = 0.3
# How fast a matrix grows or shrinks along its own gradient, over how fast it turns.
_RADIAL = 0.35
# If a kernel shrinks by more in a step, the running statistics of its batch norm fall behind.
_MOST_DECAY_OF_CONVOLUTIONS = 0.05
# The share of the rate that each kind of leaf takes. A convolution takes that of "depthwise".
_SHARES = {"matrix": 1.0, "embedding": 1.0, "depthwise": 1.45, "bias": 0.054, "vector": 0.36}
# The weight of one gradient in the mean square of each entry of a vector.
_NEWEST = 0.01
# What a vector's share gains when its gradient is the same at every step.
_STEADY = 0.45
# The size of a free weight that starts at 0.
_UNKNOWN_SIZE = 0.2


def matrix_step(
    leaf: Leaf,
    stacks: tuple[jax.Array, jax.Array, jax.Array, jax.Array],
    live: jax.Array,
    rate: jax.Array,
    shrinkage: jax.Array,
) -> jax.Array:
    """Returns the step from a gradient, the filtered gradient, a direction and the weights."""
    grad, filtered, direction, weights = stacks
    rate = rate * _SHARES["depthwise" if leaf.is_convolution else leaf.kind]
    inputs, outputs = weights.shape[1:]
    counted, squares = live.astype(weights.dtype), weights * weights

    def power(axis: int | tuple[int, int]) -> jax.Array:
        share = jnp.maximum(mean(counted, axis), 1 / (inputs * outputs))
        return jnp.maximum(mean(squares, axis) / share, _LEAST_SIZE**4 / inputs)

    # A geometric mean of the sizes of the matrix, of the column, and of LeCun's initialiser.
    usual = 1 / (outputs if leaf.kind == "embedding" else inputs)
    size = power((1, 2)) ** 0.175 * power(1) ** 0.2 * usual**0.125
    size = jnp.maximum(size, _LEAST_SIZE / inputs**0.5)

    # The slope of the loss along the matrix itself, over its noise. Before a norm it is 0.
    radius = unit(weights)
    columns, recent = mean(grad * radius, 1), mean(filtered * radius)
    slope = mean(columns)
    slope *= inverse_root(slope**2 + recent**2 + mean(columns**2) / outputs)
    decay = shrinkage * rate**2
    decay = jnp.minimum(decay, _MOST_DECAY_OF_CONVOLUTIONS) if leaf.is_convolution else decay
    growth = jnp.exp(-rate * _RADIAL * slope - decay)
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
