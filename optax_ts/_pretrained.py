"""Telling trained matrices from fresh ones by their values.

An initialiser draws every entry alike, so the sizes of rows and columns differ only by chance.
Training makes some much larger than others.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optax_ts._stacks import mean, unit

# The share of the default rate that a trained matrix takes.
_SHARE = 0.1
# How far the spread must be above that of chance, in standard deviations.
_SURE = 5.0


def rate_shares(stacks: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns each matrix's share of the rate. It is 1 for all, unless most weights are trained."""
    uneven = [_is_uneven(stack) for stack in stacks]
    total = sum(stack.size for stack in stacks)
    votes = (
        x.mean(dtype=jnp.float32) * (s.size / total) for x, s in zip(uneven, stacks, strict=True)
    )
    mostly = sum(votes) > 0.5
    return [jnp.where(mostly & x, _SHARE, 1.0) for x in uneven]


def _is_uneven(stack: jax.Array) -> jax.Array:
    """Sets the variance of the rows' and columns' mean squares against that of the entries."""
    rows, columns = stack.shape[1:]
    squares = unit(jnp.where(jnp.isfinite(stack), stack, 0)) ** 2
    excess = squares - mean(squares)
    between = mean(mean(excess, 1) ** 2) + mean(mean(excess, 2) ** 2)
    ratio = between / (mean(excess**2) + 1e-3) * (rows * columns / (rows + columns))
    return ratio > 1 + _SURE * (2 / (rows + columns)) ** 0.5
