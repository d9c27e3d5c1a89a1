"""The paper's optimizer in a Flax NNX training loop, on CIFAR-10.

    python examples/cifar10_nnx.py [--data-dir DIR]

It needs the [train] extra. docs/results/cifar10.md has its accuracy.
"""

import jax
import optax
import tyro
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


def main(data_dir: str | None = None, epochs: int = 4, size: int | None = None) -> float:
    """Trains a small CNN. `size` keeps only that many training and test images."""
    train, test = data.load("cifar10", data_dir, size, size)
    model = models.SmallCNN(10, rngs=nnx.Rngs(0))
    # The paper halves the rate every 20 epochs of 150. This run keeps that proportion.
    method = optax_ts.stochastic_two_step(
        0.3, steps_per_epoch=train.size // BATCH_SIZE, decay_epochs=epochs / 7.5
    )
    optimizer = nnx.Optimizer(model, method, wrt=nnx.Param)

    for epoch in range(1, epochs + 1):
        model.train()
        for batch in train.batches(BATCH_SIZE, seed=epoch):
            loss = train_step(model, optimizer, *batch)
        model.eval()
        accuracy = sum(int(count_right(model, *batch)) for batch in test.batches(200)) / test.size
        print(f"epoch {epoch}: loss {loss:.3f}, test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    tyro.cli(main)
