"""AlexNet (Krizhevsky, Sutskever and Hinton, 2012) for 32 x 32 images."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from optax_ts.training.models import layers

_POOLED = (True, True, False, False, True)


class AlexNet(layers.ImageClassifier):
    """Five 3 x 3 convolutions, the first at stride 2, then three dense layers with dropout.

    Args:
        num_classes: The number of logits.
        width: Multiplies the number of features in every hidden layer.
        dtype: The type to compute in. Weights and logits are float32.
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
        features = [3, *(layers.scaled(n, width) for n in (64, 192, 384, 256, 256))]
        hidden = layers.scaled(4096, width)
        self.convs = nnx.List(
            layers.conv(m, n, 3, stride=2 if i == 0 else 1, use_bias=True, dtype=dtype, rngs=rngs)
            for i, (m, n) in enumerate(itertools.pairwise(features))
        )
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.hidden = nnx.List(
            layers.dense(n, hidden, dtype=dtype, rngs=rngs) for n in (2 * 2 * features[-1], hidden)
        )
        self.head = layers.classifier(hidden, num_classes, rngs=rngs)

    def logits(self, images: jax.Array) -> jax.Array:
        x = images
        for conv, pooled in zip(self.convs, _POOLED, strict=True):
            x = conv(x)
            x = nnx.relu(layers.max_pool(x) if pooled else x)
        x = x.reshape(len(x), -1)
        for dense in self.hidden:
            x = nnx.relu(dense(self.dropout(x)))
        return self.head(x)
