"""The blocks that the networks share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from optax_ts.training.conv import conv_general_dilated
from optax_ts.training.errors import UserError


class ImageClassifier(nnx.Module):
    """Maps a batch of images to logits. Floats are taken to be scaled and centred already.

    Attributes:
        pixels: Returns the scale and the mean that integer images are prepared with. `load_model`
            sets it to those of the run.
    """

    pixels: Callable[[], tuple[Any, Any]] | None = None

    def __call__(self, images: Any) -> jax.Array:
        if not jnp.issubdtype(images.dtype, jnp.floating):
            if self.pixels is None:
                raise UserError(
                    f"The images are {images.dtype}, and only a network from load_model knows how "
                    "to prepare those. Scale them to [0, 1] and subtract the training set's mean."
                )
            scale, mean = self.pixels()
            images = jnp.asarray(images, jnp.float32) * scale - mean
        return self.logits(images)

    def logits(self, images: jax.Array) -> jax.Array:
        """Returns the logits of prepared images."""
        raise NotImplementedError


def scaled(features: int, width: float) -> int:
    """`features * width`, rounded to a multiple of 8 and at least 8."""
    return max(8, 8 * round(features * width / 8))


def _uniform(gain: float) -> nnx.Initializer:
    """Uniform weights of variance `gain / fan_in`.

    NumPy draws them, from the JAX key: `jax.random` would compile a program for every shape.
    """

    def init(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
        bound = math.sqrt(3 * gain / math.prod(shape[:-1]))

        def draw(seed: jax.Array) -> np.ndarray:
            weights = np.random.default_rng(np.asarray(seed)).random(shape, np.float32)
            weights -= 0.5
            weights *= 2 * bound
            return weights.astype(dtype, copy=False)

        seed = jax.random.key_data(key)
        if isinstance(seed, jax.core.Tracer):
            result = jax.ShapeDtypeStruct(shape, dtype)
            return jax.pure_callback(draw, result, seed, vmap_method="sequential")
        return jax.device_put(draw(seed))

    return init


# One object each, so that two models built alike have equal graph definitions.
_BEFORE_RELU = _uniform(gain=2.0)
_BEFORE_SOFTMAX = _uniform(gain=1 / 3)


def passing(key: jax.Array, shape: Sequence[int], dtype: Any = jnp.float32) -> jax.Array:
    """A kernel whose first filters each copy one input feature. Any others are random."""
    rows, columns, inputs, outputs = shape
    copies = np.zeros(shape, dtype)
    copies[rows // 2, columns // 2] = np.eye(inputs, outputs)
    if outputs <= inputs:
        return jax.device_put(copies)
    return jnp.where(np.arange(outputs) < inputs, copies, _uniform(gain=1.0)(key, shape, dtype))


def conv(
    in_features: int,
    out_features: int,
    kernel_size: int,
    *,
    stride: int = 1,
    groups: int = 1,
    use_bias: bool = False,
    init: nnx.Initializer = _BEFORE_RELU,
    dtype: DTypeLike,
    rngs: nnx.Rngs,
) -> nnx.Conv:
    """A square convolution with SAME padding, on the fast path. `init` is He's by default."""
    return nnx.Conv(
        in_features,
        out_features,
        (kernel_size, kernel_size),
        stride,
        feature_group_count=groups,
        use_bias=use_bias,
        dtype=dtype,
        kernel_init=init,
        conv_general_dilated=conv_general_dilated,
        rngs=rngs,
    )


def dense(in_features: int, out_features: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Linear:
    """A hidden layer with He's initialisation."""
    return nnx.Linear(in_features, out_features, dtype=dtype, kernel_init=_BEFORE_RELU, rngs=rngs)


def classifier(in_features: int, num_classes: int, *, rngs: nnx.Rngs) -> nnx.Linear:
    """The last layer. It starts small, and gives float32 logits from 16-bit features too."""
    return nnx.Linear(in_features, num_classes, kernel_init=_BEFORE_SOFTMAX, rngs=rngs)


class _BatchNorm(nnx.BatchNorm):
    """Keeps its input's type. Given a 16-bit `dtype`, Flax's would round the statistics to it."""

    def __call__(self, x: jax.Array, *args: Any, **options: Any) -> jax.Array:
        return super().__call__(x, *args, **options).astype(x.dtype)


def batch_norm(features: int, *, rngs: nnx.Rngs, **options: Any) -> nnx.BatchNorm:
    """Batch norm with momentum 0.9 and float32 statistics. `options` are Flax's."""
    return _BatchNorm(features, momentum=0.9, rngs=rngs, **options)


def max_pool(x: jax.Array) -> jax.Array:
    """The maximum over 2 x 2 windows at stride 2, in NHWC. An odd last row or column is dropped.

    Unlike that of `nnx.max_pool`, its gradient needs no scatter, which is slow on a CPU.
    """
    batch, height, width, features = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return x.reshape(batch, height // 2, 2, width // 2, 2, features).max(axis=(2, 4))
