"""A shallow, wide network that learns CIFAR-10 in a few epochs.

Its ideas are those of Keller Jordan's cifar10-airbench (arXiv:2404.00498).
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from optax_ts.training.conv import conv_general_dilated
from optax_ts.training.errors import UserError
from optax_ts.training.models import layers

_FEATURES = (64, 256, 256)
# The convolutions in each residual branch. The first has the largest maps, which cost the most.
_DEPTHS = (1, 2, 2)
# Added to each variance that whitening divides by, as a share of the pixels' own variance.
_LEAST_VARIANCE = 5e-4


class _Whitening(nnx.Module):
    """Fixed filters that make the pixels of each 2 x 2 patch uncorrelated, in both signs."""

    def __init__(self, channels: int, dtype: DTypeLike) -> None:
        self.dtype = dtype
        self.filters = nnx.Variable(jnp.asarray(self._signed(np.eye(4 * channels))))

    def fit(self, images: np.ndarray) -> None:
        patches = np.lib.stride_tricks.sliding_window_view(images, (2, 2), axis=(1, 2))
        rows = np.moveaxis(patches, 3, -1).reshape(-1, 4 * images.shape[3]).astype(np.float64)
        variances, directions = np.linalg.eigh(rows.T @ rows / len(rows))
        random = np.random.RandomState(0)
        # LAPACK may return either sign, and the machines of one run must agree.
        directions *= np.sign(random.randn(len(directions)) @ directions)
        usual = variances.mean() or 1
        filters = directions / np.sqrt(variances + _LEAST_VARIANCE * usual)
        # Grey images in three channels leave some filters silent, and batch norm would blow those
        # up. They become mixtures of the others.
        silent = variances < 1e-9 * usual
        live = filters[:, ~silent]
        mixtures = random.randn(live.shape[1], len(filters) - live.shape[1])
        filters[:, silent] = live @ mixtures / max(live.shape[1], 1) ** 0.5
        self.filters[...] = jnp.asarray(self._signed(filters))

    @staticmethod
    def _signed(filters: np.ndarray) -> np.ndarray:
        return np.hstack([filters, -filters]).reshape(2, 2, -1, 2 * len(filters)).astype("f")

    def __call__(self, images: jax.Array) -> jax.Array:
        # Zeros would draw an edge around the picture, which whitening would make its boldest.
        x = jnp.pad(images, ((0, 0), (0, 1), (0, 1), (0, 0)), "edge").astype(self.dtype)
        filters = self.filters[...].astype(self.dtype)
        return conv_general_dilated(
            x, filters, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )


class _Stage(nnx.Module):
    """A convolution and a max pool, then `depth` more in a residual branch."""

    def __init__(
        self, inputs: int, outputs: int, depth: int, *, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.convs = nnx.List(
            layers.conv(n, outputs, 3, init=layers.passing, dtype=dtype, rngs=rngs)
            for n in (inputs, *[outputs] * depth)
        )
        self.norms = nnx.List(
            layers.batch_norm(outputs, use_scale=False, rngs=rngs) for _ in self.convs
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = branch = nnx.gelu(self.norms[0](layers.max_pool(self.convs[0](x))))
        for i in range(1, len(self.convs)):
            branch = nnx.gelu(self.norms[i](self.convs[i](branch)))
        return x + branch


class FastCNN(layers.ImageClassifier):
    """Fixed whitening filters, three stages of convolutions, a global max pool and a classifier.

    Call `whiten` before training it.

    Args:
        num_classes: The number of logits.
        image_shape: The height, width and channels of an image.
        width: Multiplies the number of features in every trained layer.
        dtype: The type to compute in. Weights, statistics and logits are float32.
        rngs: Seeds the weights.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        image_shape: tuple[int, ...] = (32, 32, 3),
        width: float = 1.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        rows, columns, channels = image_shape
        if min(rows, columns) < 8:
            raise UserError(f"fast-cnn needs images of 8 x 8 or more, not {rows} x {columns}.")
        features = [8 * channels, *(layers.scaled(n, width) for n in _FEATURES)]
        self.whitening = _Whitening(channels, dtype)
        self.stages = nnx.List(
            _Stage(m, n, depth, dtype=dtype, rngs=rngs)
            for (m, n), depth in zip(itertools.pairwise(features), _DEPTHS, strict=True)
        )
        self.head = layers.classifier(features[-1], num_classes, rngs=rngs)

    def whiten(self, images: Any) -> None:
        """Fits the first layer to some prepared training images. A thousand are enough."""
        self.whitening.fit(np.asarray(images))

    def logits(self, images: jax.Array) -> jax.Array:
        x = nnx.gelu(self.whitening(images))
        for stage in self.stages:
            x = stage(x)
        return self.head(x.max(axis=(1, 2)))
