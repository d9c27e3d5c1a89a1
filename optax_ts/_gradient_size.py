"""The usual size of the gradient, which no zero, spike or wild start can throw off."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ts import _leaves, _scalars
from optax_ts._stacks import mean

# The number of gradients that the usual size is averaged over.
_MEMORY = 300
# A gradient counts as at most this many times the usual size.
_SPIKE = 3.0
# The mean starts at this gradient, as a network's first few are often far too large or too small.
_START = 10
# The weight of one gradient in the recent size, and the least share of that size that it counts as.
_NEWEST, _LULL = 0.08, 0.01


class SizeState(NamedTuple):
    """What is known of the root mean square of the whole gradient. Zero gradients are left out.

    Attributes:
        count: The number of gradients seen.
        usual: Their usual size; 0 before the first.
        last: The size of the last one.
        second_last: The size of the one before it.
        recent: The mean size of the last few.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    usual: jax.Array
    last: jax.Array
    second_last: jax.Array
    recent: jax.Array


class Scales(NamedTuple):
    """What one gradient's size means for the update.

    Attributes:
        divisor: What to divide the gradient by, so that its size is 1 as a rule.
        weight: Its size after that, between `_LULL` and `_SPIKE`.
        share: Its size over the usual one.
        powers: For each stack, the mean square of each of its matrices after that.
    """

    divisor: jax.Array
    weight: jax.Array
    share: jax.Array
    powers: list[jax.Array]


def init() -> SizeState:
    """Returns the state before any gradient."""
    return SizeState(jnp.zeros([], jnp.int32), *(_scalars.as_float(0) for _ in range(4)))


def update(stacks: list[jax.Array], state: SizeState) -> tuple[Scales, SizeState]:
    """Takes in one gradient."""
    size, unit, powers = _measured(stacks)
    size = _leaves.shared_like(size, state.usual)
    seen = size != 0
    size = jnp.where(seen, size, 1)

    count = optax.safe_increment(state.count)
    low = jnp.minimum(state.last, state.second_last)
    high = jnp.maximum(state.last, state.second_last)
    median = jnp.where(count < 3, size, jnp.clip(size, low, high))
    window = _scalars.as_float(jnp.clip(count - _START + 1, 1, _MEMORY))
    average = state.usual + (jnp.minimum(median, _SPIKE * state.usual) - state.usual) / window
    usual = jnp.where(count <= _START, median, average)

    divisor = jnp.where(state.count > 0, jnp.clip(state.recent, size / _SPIKE, size / _LULL), size)
    recent = divisor + _NEWEST * (size - divisor)
    state = optax.tree.where(seen, SizeState(count, usual, size, state.last, recent), state)
    powers = [power * (unit / divisor) ** 2 for power in powers]
    return Scales(divisor, size / divisor, size / usual, powers), state


def _measured(stacks: list[jax.Array]) -> tuple[jax.Array, jax.Array, list[jax.Array]]:
    """Returns the whole root mean square, a unit, and each matrix's mean square in that unit.

    The unit is the largest entry, because the squares themselves may overflow.
    """
    stacks = list(map(_scalars.as_float, stacks))
    largest = total = _scalars.as_float(0)
    for stack in stacks:
        largest = jnp.maximum(largest, jnp.abs(jax.lax.stop_gradient(stack)).max())
    unit = jnp.where(largest == 0, 1, largest)
    powers, entries = [mean((stack / unit) ** 2) for stack in stacks], sum(x.size for x in stacks)
    for stack, power in zip(stacks, powers, strict=True):
        total += power.mean() * (stack.size / entries)
    return largest * jnp.sqrt(jnp.where(largest == 0, 1, total)), unit, powers
