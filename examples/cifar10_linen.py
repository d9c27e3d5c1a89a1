"""The untuned recipe with Flax Linen's TrainState, on CIFAR-10.

    python examples/cifar10_linen.py [--data-dir DIR]

It needs the [train] extra. docs/results/cifar10.md has its accuracy.
"""

from typing import Any

import flax.linen as nn
import jax
import optax
import tyro
from flax.training import train_state

import optax_ts
from optax_ts.training import data

BATCH_SIZE = 128


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, *, training: bool) -> jax.Array:
        for features in 24, 64, 128:
            x = nn.Conv(features, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class TrainState(train_state.TrainState):
    batch_stats: Any


@jax.jit
def train_step(state: TrainState, images: jax.Array, labels: jax.Array) -> TrainState:
    def loss_of(params: optax.Params) -> tuple[jax.Array, Any]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, changed = state.apply_fn(variables, images, training=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), changed

    grads, changed = jax.grad(loss_of, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **changed)


@jax.jit
def count_right(state: TrainState, images: jax.Array, labels: jax.Array) -> jax.Array:
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return (state.apply_fn(variables, images, training=False).argmax(-1) == labels).sum()


def main(data_dir: str | None = None, epochs: int = 4, size: int | None = None) -> float:
    """Trains a small CNN. `size` keeps only that many training and test images."""
    train, test = data.load("cifar10", data_dir, size, size)
    model = CNN()
    variables = model.init(jax.random.key(0), next(train.batches(1))[0], training=False)
    method = optax_ts.preconditioned_two_step(total_steps=epochs * (train.size // BATCH_SIZE))
    state = TrainState.create(apply_fn=model.apply, tx=method, **variables)

    for epoch in range(1, epochs + 1):
        for batch in train.batches(BATCH_SIZE, seed=epoch):
            state = train_step(state, *batch)
        accuracy = sum(int(count_right(state, *batch)) for batch in test.batches(200)) / test.size
        print(f"epoch {epoch}: test accuracy {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    tyro.cli(main)
