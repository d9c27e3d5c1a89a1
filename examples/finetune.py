"""Fine-tuning ImageNet's EfficientNetV2-B0 on CIFAR-10, with its first four stages frozen.

    python examples/finetune.py [--data-dir DIR]

It needs the [train] extra, and downloads 29 MB of weights.
docs/results/cifar10.md has its accuracy.
"""

import jax
import optax
import tyro
from flax import nnx

import optax_ts
from optax_ts.training import data, models

BATCH_SIZE = 128


def unfrozen(path: tuple, _: object) -> bool:
    return path[0] in ("top", "head") or (path[0] == "stages" and path[1] >= 4)


# Frozen weights get no gradient and no optimizer state. Batch statistics adapt in every layer.
TRAINED = nnx.All(nnx.Param, unfrozen)


@nnx.jit
def train_step(
    model: nnx.Module, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array
) -> None:
    def loss_of(model: nnx.Module) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()

    optimizer.update(model, nnx.grad(loss_of, argnums=nnx.DiffState(0, TRAINED))(model))


@nnx.jit
def count_right(model: nnx.Module, images: jax.Array, labels: jax.Array) -> jax.Array:
    return (model(images).argmax(-1) == labels).sum()


def main(
    data_dir: str | None = None, epochs: int = 1, size: int | None = None, pretrained: bool = True
) -> nnx.Module:
    """Fine-tunes the last layers. `size` keeps only that many training and test images."""
    train, test = data.load("cifar10", data_dir, size, size)
    model = models.build("efficientnetv2", (32, 32, 3), pretrained=pretrained)
    # The recipe sees that the weights are trained already, and moves them less than the new head.
    recipe = optax_ts.preconditioned_two_step(total_steps=epochs * (train.size // BATCH_SIZE))
    optimizer = nnx.Optimizer(model, recipe, wrt=TRAINED)

    for epoch in range(1, epochs + 1):
        model.train()
        for batch in train.batches(BATCH_SIZE, seed=epoch):
            train_step(model, optimizer, *batch)
        model.eval()
        accuracy = sum(int(count_right(model, *batch)) for batch in test.batches(200)) / test.size
        print(f"epoch {epoch}: test accuracy {accuracy:.1%}")
    return model


if __name__ == "__main__":
    tyro.cli(main)
