"""The Flax side of networks.py: this package's networks, and VGG16 from stock layers."""

from functools import partial
from typing import Any

import flax
import jax
import numpy as np
import optax
from flax import nnx

from optax_ts.training.models import VGG16, AlexNet, EfficientNetV2, FastCNN


def stock_vgg16(num_classes: int, *, dtype: str, rngs: nnx.Rngs) -> nnx.Module:
    steps: list[Any] = []
    previous = 3
    for features, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            conv = nnx.Conv(previous, features, (3, 3), use_bias=False, dtype=dtype, rngs=rngs)
            steps += [conv, nnx.BatchNorm(features, momentum=0.9, dtype=dtype, rngs=rngs), nnx.relu]
            previous = features
        steps.append(partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2)))
    steps.append(lambda x: x.reshape(len(x), -1))
    for _ in range(2):
        dense = nnx.Linear(512, 512, dtype=dtype, rngs=rngs)
        steps += [dense, nnx.relu, nnx.Dropout(0.5, rngs=rngs)]
    return nnx.Sequential(*steps, nnx.Linear(512, num_classes, rngs=rngs))


NETWORKS = {
    "fast-cnn": FastCNN,
    "alexnet": AlexNet,
    "vgg16": VGG16,
    "efficientnetv2": EfficientNetV2,
    "stock-vgg16": stock_vgg16,
}


class Workload:
    """One network and one batch on JAX's default device. Each method waits for its steps.

    With `plain_conv`, the network's convolutions are those of `lax` and not this package's.
    """

    def __init__(self, network: str, precision: str, batch_size: int, *, plain_conv: bool) -> None:
        model = NETWORKS[network](10, dtype=precision, rngs=nnx.Rngs(0))
        if plain_conv:
            model.set_attributes(nnx.Conv, conv_general_dilated=jax.lax.conv_general_dilated)
        training, params, others = nnx.split(model, nnx.Param, ...)
        model.eval()
        evaluating = nnx.graphdef(model)
        params, others = nnx.to_pure_dict(params), nnx.to_pure_dict(others)
        optimizer = optax.sgd(0.01, momentum=0.9)

        def loss(params: Any, others: Any, images: jax.Array, labels: jax.Array) -> Any:
            model = nnx.merge(training, params, others)
            losses = optax.softmax_cross_entropy_with_integer_labels(model(images), labels)
            return losses.mean(), nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.Param)))

        def step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
            params, others, momentum = state
            grads, others = jax.grad(loss, has_aux=True)(params, others, images, labels)
            updates, momentum = optimizer.update(grads, momentum)
            return optax.apply_updates(params, updates), others, momentum

        def steps(state: Any, images: jax.Array, labels: jax.Array, count: int) -> Any:
            def one(i: jax.Array, state: Any) -> Any:
                # Each step has other images, or XLA would do their first layer's work only once.
                return step(state, images + 1e-6 * i, labels)

            return jax.lax.fori_loop(0, count, one, state)

        self._logits = jax.jit(lambda state, images: nnx.merge(evaluating, *state[:2])(images))
        self._state = jax.block_until_ready((params, others, jax.jit(optimizer.init)(params)))
        random = np.random.default_rng(0)
        self._images = jax.device_put(random.random((batch_size, 32, 32, 3), np.float32) - 0.5)
        self._labels = jax.device_put(random.integers(10, size=batch_size))
        self._step = jax.jit(step, donate_argnums=0)
        self._steps = jax.jit(steps, donate_argnums=0)
        self.facts = {
            "device": jax.default_backend(),
            "device_name": jax.devices()[0].device_kind,
            "versions": f"JAX {jax.__version__}, Flax {flax.__version__}",
            "weights": sum(weight.size for weight in jax.tree.leaves(params)),
        }

    def train(self, steps: int) -> None:
        """As in `optax-ts train`, a CPU takes all the steps in one call, and a GPU one in each."""
        if self.facts["device"] == "cpu":
            self._state = self._steps(self._state, self._images, self._labels, steps)
        else:
            for _ in range(steps):
                self._state = self._step(self._state, self._images, self._labels)
        jax.block_until_ready(self._state)

    def evaluate(self, steps: int) -> None:
        jax.block_until_ready([self._logits(self._state, self._images) for _ in range(steps)])
