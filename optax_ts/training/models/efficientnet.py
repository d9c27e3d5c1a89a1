"""EfficientNetV2-B0 (Tan and Le, 2021), laid out to take timm's ImageNet weights."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from optax_ts.training.models import layers

# The pretrained weights expect centred pixels over ImageNet's standard deviation.
_IMAGENET_STD = (0.229, 0.224, 0.225)


class _Stage(NamedTuple):
    features: int
    blocks: int
    stride: int
    expansion: int
    fused: bool


_STAGES = (
    _Stage(features=16, blocks=1, stride=1, expansion=1, fused=True),
    _Stage(features=32, blocks=2, stride=2, expansion=4, fused=True),
    _Stage(features=48, blocks=2, stride=2, expansion=4, fused=True),
    _Stage(features=96, blocks=3, stride=2, expansion=4, fused=False),
    _Stage(features=112, blocks=5, stride=1, expansion=6, fused=False),
    _Stage(features=192, blocks=8, stride=2, expansion=6, fused=False),
)


class ConvNorm(nnx.Module):
    """A convolution, batch norm and, unless `linear`, a SiLU."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        linear: bool = False,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = layers.conv(
            in_features,
            out_features,
            kernel_size,
            stride=stride,
            groups=groups,
            dtype=dtype,
            rngs=rngs,
        )
        self.norm = layers.batch_norm(out_features, epsilon=1e-3, rngs=rngs)
        self.linear = linear

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.norm(self.conv(x))
        return x if self.linear else nnx.silu(x)


class SqueezeExcite(nnx.Module):
    """Gates each feature by a function of the map's mean."""

    def __init__(self, features: int, hidden: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.reduce = layers.conv(features, hidden, 1, use_bias=True, dtype=dtype, rngs=rngs)
        self.expand = layers.conv(hidden, features, 1, use_bias=True, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        squeezed = nnx.silu(self.reduce(x.mean(axis=(1, 2), keepdims=True)))
        return x * nnx.sigmoid(self.expand(squeezed))


class _Block(nnx.Module):
    """MBConv or Fused-MBConv, with a skip connection where the shapes allow one."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        stride: int,
        stage: _Stage,
        *,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        unit = functools.partial(ConvNorm, dtype=dtype, rngs=rngs)
        wide = in_features * stage.expansion
        steps: list[ConvNorm | SqueezeExcite] = []
        if stage.expansion == 1:
            last = unit(in_features, out_features, 3, stride=stride)
        else:
            if stage.fused:
                steps.append(unit(in_features, wide, 3, stride=stride))
            else:
                steps.append(unit(in_features, wide, 1))
                steps.append(unit(wide, wide, 3, stride=stride, groups=wide))
                steps.append(SqueezeExcite(wide, in_features // 4, dtype=dtype, rngs=rngs))
            last = unit(wide, out_features, 1, linear=True)
        self.steps = nnx.List([*steps, last])
        self.skip = stride == 1 and in_features == out_features
        if self.skip:
            # Each residual block starts as the identity, or SGD makes slow progress from scratch.
            last.norm.scale = nnx.Param(jnp.zeros(out_features, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = x
        for step in self.steps:
            y = step(y)
        return x + y if self.skip else y


class EfficientNetV2(layers.ImageClassifier):
    """EfficientNetV2-B0 with dropout before the head, for images of any size.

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
        self.width = width
        features = layers.scaled(32, width)
        self.stem = ConvNorm(3, features, 3, stride=2, dtype=dtype, rngs=rngs)
        self.stages: nnx.List[nnx.List[_Block]] = nnx.List()
        for stage in _STAGES:
            blocks = []
            for stride in [stage.stride] + [1] * (stage.blocks - 1):
                in_features, features = features, layers.scaled(stage.features, width)
                blocks.append(_Block(in_features, features, stride, stage, dtype=dtype, rngs=rngs))
            self.stages.append(nnx.List(blocks))
        hidden = layers.scaled(1280, width)
        self.top = ConvNorm(features, hidden, 1, dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = layers.classifier(hidden, num_classes, rngs=rngs)

    def logits(self, images: jax.Array) -> jax.Array:
        x = self.stem(images / np.array(_IMAGENET_STD, np.float32).reshape(1, 1, 1, 3))
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return self.head(self.dropout(self.top(x).mean(axis=(1, 2))))
