"""The networks that `optax-ts train` offers, in Flax NNX."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from optax_ts.training.models.alexnet import AlexNet
from optax_ts.training.models.efficientnet import EfficientNetV2
from optax_ts.training.models.small import MLP, SmallCNN
from optax_ts.training.models.vgg import VGG16

__all__ = ["MLP", "VGG16", "AlexNet", "EfficientNetV2", "SmallCNN", "build"]

_FOR_ANY_IMAGE = {"mlp": MLP, "small-cnn": SmallCNN}
_FOR_32_BY_32 = {"alexnet": AlexNet, "vgg16": VGG16, "efficientnetv2": EfficientNetV2}


def build(
    name: str,
    image_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    dtype: DTypeLike = jnp.float32,
    pretrained: bool = False,
    seed: int = 0,
) -> nnx.Module:
    """Returns the ten-class network that `--model` calls `name`."""
    rngs = nnx.Rngs(seed)
    if name in _FOR_ANY_IMAGE:
        return _FOR_ANY_IMAGE[name](
            10, image_shape=image_shape, width=width, dtype=dtype, rngs=rngs
        )
    model = _FOR_32_BY_32[name](10, width=width, dtype=dtype, rngs=rngs)
    if pretrained and isinstance(model, EfficientNetV2):
        from optax_ts.training.models.pretrained import load_efficientnetv2

        load_efficientnetv2(model)
    return model
