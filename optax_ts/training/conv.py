"""A convolution that trains quickly on a CPU, for `nnx.Conv(conv_general_dilated=...)`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    *args: Any,
    **kwargs: Any,
) -> jax.Array:
    """`lax.conv_general_dilated`, as patches and a matrix product on a CPU."""
    plain = rhs.shape[2] == lhs.shape[3] and tuple(window_strides) == (1, 1) and padding == "SAME"
    if jax.default_backend() != "cpu" or not plain:
        return lax.conv_general_dilated(lhs, rhs, window_strides, padding, *args, **kwargs)
    n, h, w, _ = lhs.shape
    pads = lax.padtype_to_pads((h, w), rhs.shape[:2], (1, 1), "SAME")
    x = jnp.pad(lhs, [(0, 0), *pads, (0, 0)])
    taps = [x[:, i : i + h, j : j + w] for i in range(rhs.shape[0]) for j in range(rhs.shape[1])]
    patches = jnp.concatenate(taps, axis=-1).reshape(n * h * w, -1)
    return (patches @ rhs.reshape(-1, rhs.shape[3])).reshape(n, h, w, -1)
