"""The two networks that train in seconds on a laptop."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from optax_ts.training.errors import UserError
from optax_ts.training.models import layers


class MLP(layers.ImageClassifier):
    """Two hidden layers of 128 units."""

    def __init__(
        self,
        num_classes: int,
        *,
        image_shape: tuple[int, ...] = (8, 8, 1),
        width: float = 1.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        units = layers.scaled(128, width)
        self.first = layers.dense(math.prod(image_shape), units, dtype=dtype, rngs=rngs)
        self.second = layers.dense(units, units, dtype=dtype, rngs=rngs)
        self.head = layers.classifier(units, num_classes, rngs=rngs)

    def logits(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.first(jax.lax.collapse(images, 1)))
        return self.head(nnx.relu(self.second(x)))


class SmallCNN(layers.ImageClassifier):
    """Four convolutions with batch norm, then a linear classifier."""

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
        a, b, c = (layers.scaled(features, width) for features in (48, 96, 128))
        # On a CPU the large maps cost the most and add the least, so the first layer strides.
        stride = 2 if rows >= 32 else 1
        self.convs = nnx.List(
            [
                layers.conv(channels, a, 2 + stride, stride=stride, dtype=dtype, rngs=rngs),
                layers.conv(a, b, 3, dtype=dtype, rngs=rngs),
                layers.conv(b, c, 3, dtype=dtype, rngs=rngs),
                layers.conv(c, c, 3, dtype=dtype, rngs=rngs),
            ]
        )
        self.norms = nnx.List(layers.batch_norm(n, rngs=rngs) for n in (a, b, c, c))
        cells = math.prod(math.ceil(side / stride) // 8 for side in (rows, columns))
        if not cells:
            raise UserError(f"small-cnn needs images of 8 x 8 or more, not {rows} x {columns}.")
        self.head = layers.classifier(cells * c, num_classes, rngs=rngs)

    def logits(self, images: jax.Array) -> jax.Array:
        x = images
        for conv, norm, pool in zip(self.convs, self.norms, (True, True, False, True), strict=True):
            # Pooling first leaves batch norm a quarter of the work.
            x = nnx.relu(norm(layers.max_pool(conv(x)) if pool else conv(x)))
        # Unscaled, the classifier is so sharp that it caps the rate far below the others' best.
        return self.head(jax.lax.collapse(x, 1)) / 4
