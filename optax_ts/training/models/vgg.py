"""VGG16 (Simonyan and Zisserman, 2015) with batch norm, for 32 x 32 images."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from optax_ts.training.models import layers

_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # Features and convolutions.


class _Stage(nnx.Module):
    """Convolutions, each with batch norm and a ReLU, then a max pool."""

    def __init__(self, features: list[int], *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List(
            layers.conv(m, n, 3, dtype=dtype, rngs=rngs) for m, n in itertools.pairwise(features)
        )
        self.norms = nnx.List(layers.batch_norm(n, rngs=rngs) for n in features[1:])

    def __call__(self, x: jax.Array) -> jax.Array:
        for i, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x = norm(conv(nnx.relu(x) if i else x))
        # The last ReLU commutes with the pool, and after it has a quarter of the work.
        return nnx.relu(layers.max_pool(x))


class VGG16(layers.ImageClassifier):
    """Thirteen 3 x 3 convolutions with batch norm, then three dense layers with dropout.

    The hidden dense layers have 512 features, not ImageNet's 4,096, as the last map is 1 x 1.

    Args:
        num_classes: The number of logits.
        width: Multiplies the number of features in every hidden layer.
        dtype: The type to compute in. Weights, statistics and logits are float32.
        rngs: Seeds the weights and dropout.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        width: float = 1.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.stages: nnx.List[_Stage] = nnx.List()
        features = 3
        for full_width, depth in _STAGES:
            in_features, features = features, layers.scaled(full_width, width)
            self.stages.append(_Stage([in_features, *[features] * depth], dtype=dtype, rngs=rngs))
        self.hidden = nnx.List(
            layers.dense(features, features, dtype=dtype, rngs=rngs) for _ in range(2)
        )
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = layers.classifier(features, num_classes, rngs=rngs)

    def logits(self, images: jax.Array) -> jax.Array:
        x = images
        for stage in self.stages:
            x = stage(x)
        x = x.reshape(len(x), -1)
        for dense in self.hidden:
            x = self.dropout(nnx.relu(dense(x)))
        return self.head(x)
