"""The blocks that the networks share."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from optax_ts.training.conv import conv_general_dilated


def scaled(features: int, width: float) -> int:
    """`features * width`, rounded to a multiple of 8 and at least 8."""
    return max(8, 8 * round(features * width / 8))


def conv(
    in_features: int,
    out_features: int,
    kernel_size: int,
    *,
    stride: int = 1,
    groups: int = 1,
    use_bias: bool = False,
    dtype: DTypeLike,
    rngs: nnx.Rngs,
) -> nnx.Conv:
    """A square convolution with SAME padding, on the fast path."""
    return nnx.Conv(
        in_features,
        out_features,
        (kernel_size, kernel_size),
        stride,
        feature_group_count=groups,
        use_bias=use_bias,
        dtype=dtype,
        kernel_init=nnx.initializers.he_normal(),
        conv_general_dilated=conv_general_dilated,
        rngs=rngs,
    )


def batch_norm(features: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.BatchNorm:
    """Batch norm with float32 statistics."""
    return nnx.BatchNorm(features, momentum=0.9, dtype=dtype, rngs=rngs)


def max_pool(x: jax.Array) -> jax.Array:
    """The maximum over 2 x 2 windows, at stride 2."""
    n, h, w, c = x.shape
    return jnp.max(x.reshape(n, h // 2, 2, w // 2, 2, c), axis=(2, 4))
