"""The whitened direction, from one factor for each side of a matrix.

With `A = P.T @ P` for the inputs and `B = Q.T @ Q` for the outputs, the direction for a filtered
gradient D is `A @ D @ B`. Each step moves P and Q towards those for which `A @ G @ B` has
uncorrelated rows and columns, the criterion of PSGD (Li, 2018) and of KL-Shampoo (Lin et al.,
2025). That takes only products, so there is no decomposition and no step unlike the others.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_ts._layout import Leaf
from optax_ts._orthogonal import orthogonalized
from optax_ts._stacks import inverse_root, layers, mean, unit

# The weight of one gradient in what the factors remember,
_NEWEST = 0.14
# and what is added to that early in a run, over the number of steps.
_EARLY = 6.0
# The most that a factor may shrink along one direction in a step.
_MOST_SHRINK = 0.75
# The share of the target that grows with the factor itself. It whitens past the square root.
_EXCESS = 0.6
# What persists should not be damped as noise is, so this share of it is left out of the fit.
_PERSISTENT = 0.6
# The most that a direction is amplified over the usual one.
_MOST_GAIN = 100.0
# The criterion holds only for a symmetric factor, so each step rotates it this far towards one.
_ROTATION = 0.35


class Whitening(NamedTuple):
    """Whitens along each axis of up to `max_axis` entries, and scales the entries of the others."""

    max_axis: int

    def init(self, leaf: Leaf, like: jax.Array, dtype: jnp.dtype) -> dict[str, jax.Array]:
        """Returns a leaf's factors. A diagonal one is a column."""
        if leaf.is_convolution:  # Whitened, they overfit, and do worse than orthogonalised.
            return {}

        def identity(size: int) -> jax.Array:
            shape = layers(leaf, like.dtype), size, size if size <= self.max_axis else 1
            ones = jnp.eye(size, dtype=dtype)[None] if size <= self.max_axis else 1
            return jnp.zeros_like(like, dtype, shape) + ones  # It varies over devices as `like`.

        return {"inputs": identity(leaf.folded[1]), "outputs": identity(leaf.folded[2])}

    def update(
        self,
        grad: jax.Array,
        filtered: jax.Array,
        factors: dict[str, jax.Array],
        newest: jax.Array,
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Returns a stack's direction, with a root mean square of 1, and its next factors."""
        p, q = factors["inputs"], factors["outputs"]
        if (p.shape[1], q.shape[1]) != grad.shape[1:]:
            raise ValueError(
                f"The state is for a matrix of {p.shape[1]} x {q.shape[1]}, not {grad.shape[1]} x "
                f"{grad.shape[2]}. Under shard_map, call init inside it; or shard through jax.jit."
            )
        a, b = (x.mT @ x if _is_full(x) else x * x for x in (p, q))
        half = _times(a, unit(grad - _PERSISTENT * filtered))
        whole = _times(b, half.mT)
        # Only the shape of a factor matters, so each is scaled to leave the gradient's size alone.
        scale_a, scale_both = (inverse_root(mean(x * x)) for x in (half, whole))
        moving = scale_both > 0
        scale_b = jnp.where(moving, scale_both, 1) / jnp.where(moving, scale_a, 1)
        white = whole * scale_both
        factors = {
            "inputs": jnp.where(
                moving, _fit(p, a, jnp.where(moving, scale_a, 1), white.mT, newest), p
            ),
            "outputs": jnp.where(moving, _fit(q, b, scale_b, white, newest), q),
        }
        direction = _times(b, _times(a, unit(filtered)).mT).mT
        if min(grad.shape[1:]) > self.max_axis:  # Two diagonals would do less than Muon does.
            return orthogonalized(direction), factors
        return unit(direction), factors


def weight_of_newest(seen: jax.Array, calm: jax.Array) -> jax.Array:
    """Returns the weight of the `seen`th gradient in what the factors remember.

    They must first get away from the identity. While the weights bounce, one gradient shows few
    directions, and they need a longer memory.
    """
    return _NEWEST * jnp.sqrt(calm) + _EARLY / (seen + 5)


def _is_full(factor: jax.Array) -> bool:
    return factor.shape[2] > 1


def _times(factor: jax.Array, x: jax.Array) -> jax.Array:
    return factor @ x if _is_full(factor) else factor * x


def _fit(
    factor: jax.Array,
    square: jax.Array,
    scale: jax.Array,
    white: jax.Array,
    newest: jax.Array,
) -> jax.Array:
    """Moves a factor towards one that makes the rows of the whitened gradient uncorrelated."""
    factor, square = factor * jnp.sqrt(scale), square * scale
    if not _is_full(factor):
        power = mean(white * white, 2)
        change = (1 + jnp.minimum(newest, 0.5) * (power + square / _MOST_GAIN - 1)) ** -0.25
        # An idle row learns nothing, and must not grow for ever as the others are rescaled.
        return jnp.where(power > 0, factor * change, jnp.minimum(factor, _MOST_GAIN**0.5))
    identity = jnp.eye(factor.shape[1], dtype=factor.dtype)[None]
    covariance, symmetric = white @ white.mT / white.shape[2], (factor + factor.mT) / 2
    target = (1 - _EXCESS) * identity + _EXCESS * symmetric / mean(_diagonal(factor))
    widest = _largest_eigenvalue(square)
    rate = 1 / (4 / newest + (_largest_eigenvalue(covariance) + widest / _MOST_GAIN) / _MOST_SHRINK)
    rotation = (factor.mT - factor) * _ROTATION * inverse_root(widest)
    return factor + (rotation - rate * (covariance + square / _MOST_GAIN - target)) @ factor


def _diagonal(x: jax.Array) -> jax.Array:
    return jnp.diagonal(x, axis1=1, axis2=2)[:, None]


def _largest_eigenvalue(x: jax.Array) -> jax.Array:
    """Returns a lower bound for a positive semidefinite matrix, by three power iterations."""
    vector = _diagonal(x)
    for _ in range(3):
        vector = (x * unit(vector)).sum(2)[:, None]
    power = mean(vector * vector)
    return jnp.maximum(power * inverse_root(power), _diagonal(x).max(2, keepdims=True))
