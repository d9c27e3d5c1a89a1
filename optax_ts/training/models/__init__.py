"""The networks that `optax-ts train` offers, in Flax NNX."""

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from optax_ts.training.catalogue import MODELS
from optax_ts.training.checks import choose
from optax_ts.training.errors import UserError
from optax_ts.training.models.alexnet import AlexNet
from optax_ts.training.models.efficientnet import EfficientNetV2
from optax_ts.training.models.fast import FastCNN
from optax_ts.training.models.layers import ImageClassifier
from optax_ts.training.models.small import MLP, SmallCNN
from optax_ts.training.models.vgg import VGG16

__all__ = [
    "MLP",
    "VGG16",
    "AlexNet",
    "EfficientNetV2",
    "FastCNN",
    "ImageClassifier",
    "SmallCNN",
    "build",
]


def build(
    name: str,
    image_shape: tuple[int, ...],
    *,
    width: float = 1.0,
    dtype: DTypeLike = jnp.float32,
    pretrained: bool = False,
    seed: int = 0,
    num_classes: int = 10,
) -> ImageClassifier:
    """Returns the network that the option `model` calls `name`."""
    facts = MODELS[choose("model", name, MODELS)]
    if facts.image_shape not in (None, tuple(image_shape)):
        raise UserError(f"`model={name}` needs 32 x 32 colour images, and these are {image_shape}.")
    shape = {} if facts.image_shape else {"image_shape": image_shape}
    model = globals()[facts.class_name](
        num_classes, width=width, dtype=dtype, rngs=nnx.Rngs(seed), **shape
    )
    if pretrained and isinstance(model, EfficientNetV2):
        from optax_ts.training.models.pretrained import load_efficientnetv2

        load_efficientnetv2(model)
    return model
