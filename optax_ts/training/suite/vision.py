"""Image classifiers on CIFAR-10, in NNX and Linen."""

import functools
import zlib
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from optax_ts import _leaves
from optax_ts.training import data, models, optimizers
from optax_ts.training.conv import conv_general_dilated
from optax_ts.training.engine import Engine, Loop, Program
from optax_ts.training.learner import Learner
from optax_ts.training.models.layers import max_pool
from optax_ts.training.task import Task

_VALIDATION_SIZE = 2560


def cifar10(data_dir: Any, train_size: int | None = None) -> tuple[data.Examples, data.Examples]:
    """Returns training and validation images. The test images are never used."""
    examples = data.load("cifar10", data_dir)[0]
    # Sources differ in the order of their rows, and the stored results must hold for them all.
    order = np.argsort([zlib.crc32(image.tobytes()) for image in examples.inputs], kind="stable")
    train, validation = order[_VALIDATION_SIZE:][:train_size], order[:_VALIDATION_SIZE]
    return examples.part(train), examples.part(validation)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _classifier(make_model: Any, parts: Any, call: Any = lambda model, x: model(x)) -> Task:
    """With a loss of its own, a classifier is tuned on that loss and not on its accuracy."""
    return Task(
        make_model,
        train=parts[0],
        test=parts[1],
        loss=lambda model, batch, key: _cross_entropy(call(model, batch[0]), batch[1]),
        metric=lambda model, batch: (call(model, batch[0]).argmax(-1) == batch[1]).mean(),
    )


class Block(nnx.Module):
    """A pre-norm transformer block."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.first_norm, self.second_norm = (nnx.LayerNorm(width, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, keep_rngs=False, rngs=rngs)
        self.up = nnx.Linear(width, 2 * width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.first_norm(x))
        return x + self.down(nnx.gelu(self.up(self.second_norm(x))))


class VisionTransformer(nnx.Module):
    """Two blocks of width 64, over the sixteen 8 x 8 patches of an image."""

    def __init__(self, seed: int, classes: int = 10, width: int = 64) -> None:
        rngs = nnx.Rngs(seed)
        self.patches = nnx.Linear(192, width, rngs=rngs)
        self.position_embedding = nnx.Param(0.02 * rngs.normal((16, width)))
        self.blocks = nnx.Sequential(*(Block(width, rngs) for _ in range(2)))
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(-1, 4, 8, 4, 8, 3).swapaxes(2, 3).reshape(-1, 16, 192)
        x = self.blocks(self.patches(x) + self.position_embedding[None])
        return self.head(self.norm(x).mean(axis=1))


class ResidualNetwork(nn.Module):
    """Six convolutions with batch norm, four of them in two residual blocks."""

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        def unit(x: jax.Array, features: int, size: int = 3, stride: int = 1) -> jax.Array:
            x = nn.Conv(
                features,
                (size, size),
                stride,
                use_bias=False,
                conv_general_dilated=conv_general_dilated,
            )(x)
            return nn.relu(nn.BatchNorm(not train, momentum=0.9)(x))

        x = max_pool(unit(x, 24, size=4, stride=2))
        x += unit(unit(x, 24), 24)
        x = max_pool(unit(x, 48))
        x += unit(unit(x, 48), 48)
        return nn.Dense(10)(x.mean(axis=(1, 2)))


def vit(data_dir: Any) -> Task:
    """The vision transformer, from scratch."""
    return _classifier(VisionTransformer, cifar10(data_dir))


def small_cnn(data_dir: Any) -> Task:
    """`small-cnn` at a third of its width."""
    build = functools.partial(models.build, "small-cnn", (32, 32, 3), width=0.33)
    return _classifier(lambda seed: build(seed=seed), cifar10(data_dir))


def fine_tuning(data_dir: Any) -> Task:
    """All of EfficientNetV2-B0, from ImageNet's weights and a fresh head."""
    build = functools.partial(models.build, "efficientnetv2", (32, 32, 3), pretrained=True)
    return _classifier(lambda seed: build(seed=seed), cifar10(data_dir))


def long_cnn(data_dir: Any) -> Task:
    """The residual network on 10,000 augmented images, so that a run is 16 epochs."""
    network = ResidualNetwork()
    init = jax.jit(functools.partial(network.init, x=np.zeros((1, 32, 32, 3), "f"), train=False))

    def loss(variables: Any, batch: Any, key: jax.Array, train: bool) -> tuple[jax.Array, Any]:
        logits, changed = network.apply(variables, batch[0], train=train, mutable="batch_stats")
        return _cross_entropy(logits, batch[1]), changed

    call = functools.partial(network.apply, train=False)
    task = _classifier(lambda seed: init(jax.random.key(seed)), cifar10(data_dir, 10_000), call)
    return task._replace(loss=loss, augment=True)


def lora(data_dir: Any, rank: int = 16) -> Task:
    """The vision transformer, pretrained on five classes, learns the other five through LoRA."""
    parts = cifar10(data_dir)
    first = [part.part(part.labels < 5) for part in parts]
    second = [part._replace(labels=part.labels - 5).part(part.labels >= 5) for part in parts]
    learner = Learner(
        _classifier(lambda seed: VisionTransformer(seed, 5), first),
        batch_size=128,
        steps=800,
        rounds=1,
    )
    optimizer = optimizers.linear(optimizers.adamw)(0.004, learner.length)
    program = Program(Engine(learner), lambda _: optimizer, {}, 0)
    loop = Loop(program, program.start([{}], [0]), learner.length.total_steps)
    list(loop.steps([{}]))
    base, others = loop.state.params, loop.state.others
    adapted = {
        _leaves.name(path): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(base)
        if path[0].key == "blocks" and path[-1].key == "kernel"
    }

    def make_model(seed: int) -> dict[str, Any]:
        random, adapters = np.random.default_rng(seed), {}
        for name, shape in adapted.items():
            inputs = shape[0] * (shape[1] if ".out." in name else 1)
            down = random.normal(size=(inputs, rank)).astype(np.float32) / inputs**0.5
            up = np.zeros((rank, np.prod(shape) // inputs), np.float32)
            adapters[name] = {"lora_a": down, "lora_b": up}
        head = nnx.to_pure_dict(nnx.state(VisionTransformer(seed, 5).head))
        return {
            "params": {"adapters": adapters, "head": head},
            "frozen": jax.tree.map(jnp.copy, base),
        }

    def call(variables: Any, images: jax.Array) -> jax.Array:
        def adapt(path: Any, kernel: jax.Array) -> jax.Array:
            name = _leaves.name(path)
            if (pair := variables["params"]["adapters"].get(name)) is None:
                return kernel
            return kernel + (pair["lora_a"] @ pair["lora_b"]).reshape(kernel.shape)

        weights = jax.tree.map_with_path(adapt, variables["frozen"])
        weights["head"] = variables["params"]["head"]
        return learner.form.merge(weights, others, training=False)(images)

    return _classifier(make_model, second, call)
