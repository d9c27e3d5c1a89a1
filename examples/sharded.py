"""Training with the batch and the weights split over devices, with a checkpoint to resume from.

    JAX_NUM_CPU_DEVICES=4 python examples/sharded.py runs/sharded --stop-after 4
    JAX_NUM_CPU_DEVICES=4 python examples/sharded.py runs/sharded

It needs the [train] extra. The variable makes four devices of one CPU; leave it out on GPUs. The
second command goes on from epoch 4, and reaches a test accuracy of over 95% on digits.
"""

from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
import tyro
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optax_ts
from optax_ts.training import data

BATCH_SIZE, EPOCHS = 64, 10


def predict(params: optax.Params, images: jax.Array) -> jax.Array:
    return jax.nn.relu(images.reshape(len(images), -1) @ params["hidden"]) @ params["head"]


def loss_of(params: optax.Params, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels).mean()


def main(folder: Path, /, stop_after: int = EPOCHS) -> dict:
    """Trains up to an epoch, from the checkpoint in the folder if there is one."""
    train, test = data.load("digits")
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (AxisType.Auto,))
    split = NamedSharding(mesh, PartitionSpec("devices"))
    keys, lecun = jax.random.split(jax.random.key(0)), jax.nn.initializers.lecun_normal()
    params = {"hidden": lecun(keys[0], (64, 256)), "head": lecun(keys[1], (256, 10))}
    optimizer = optax_ts.preconditioned_two_step(total_steps=EPOCHS * (train.size // BATCH_SIZE))

    # Matrices, and their buffers, are split by rows. Every device holds the step counts.
    state = params, optimizer.init(params)
    layout = jax.tree.map(
        lambda x: split if x.ndim else NamedSharding(mesh, PartitionSpec()), state
    )
    state = jax.device_put(state, layout)

    def step(state: tuple, images: jax.Array, labels: jax.Array) -> tuple:
        params, moments = state
        updates, moments = optimizer.update(
            jax.grad(loss_of)(params, images, labels), moments, params
        )
        return optax.apply_updates(params, updates), moments

    step = jax.jit(step, out_shardings=layout, donate_argnums=0)
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(folder.absolute(), options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            state = checkpoints.restore(done, args=ocp.args.StandardRestore(state))
        for epoch in range(done + 1, stop_after + 1):
            for batch in train.batches(BATCH_SIZE, seed=epoch):
                state = jax.block_until_ready(step(state, *jax.device_put(batch, split)))
            checkpoints.save(epoch, args=ocp.args.StandardSave(state))
            images, labels = test.batch(slice(None))
            accuracy = (predict(state[0], images).argmax(-1) == labels).mean()
            print(f"epoch {epoch}: test accuracy {accuracy:.1%}")
    return state[0]


if __name__ == "__main__":
    tyro.cli(main)
