"""The paper's optimizer in a Flax NNX training loop, on CIFAR-10.

    python examples/cifar10_nnx.py [DATA_DIR]

It needs the [train] extra. Four epochs reach a test accuracy of about XX%.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import optax_ts
from optax_ts.training import data, models

BATCH_SIZE = 128


@nnx.jit
def train_step(
    model: nnx.Module, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array
) -> jax.Array:
    def loss_of(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


@nnx.jit
def count_right(model: nnx.Module, images: jax.Array, labels: jax.Array) -> jax.Array:
    return (model(images).argmax(-1) == labels).sum()


def main(data_dir: str | None = None, epochs: int = 4, train_size: int = 50_000) -> float:
    train, test = data.load("cifar10", Path(data_dir) if data_dir else None, train_size)
    steps = train.size // BATCH_SIZE
    model = models.SmallCNN(10, rngs=nnx.Rngs(0))
    # The paper halves the rate every 20 epochs of 150. This run keeps that proportion.
    method = optax_ts.stochastic_two_step(0.15, steps_per_epoch=steps, decay_epochs=epochs / 7.5)
    optimizer = nnx.Optimizer(model, method, wrt=nnx.Param)

    rng = np.random.default_rng(0)
    for epoch in range(1, epochs + 1):
        model.train()
        for rows in rng.permutation(train.size)[: steps * BATCH_SIZE].reshape(steps, -1):
            loss = train_step(model, optimizer, *train.batch(rows))
        model.eval()
        batches = np.arange(test.size).reshape(-1, 200)
        accuracy = sum(int(count_right(model, *test.batch(rows))) for rows in batches) / test.size
        print(f"epoch {epoch}: loss {loss:.3f}, test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:2])
