"""The pure functions of training: start, shuffle, step and score. They hold no loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from optax_ts.training.data import Examples, flip_and_crop
from optax_ts.training.errors import UserError


class State(NamedTuple):
    """All that the rest of a run depends on."""

    params: Any
    others: Any  # Batch statistics and the keys of dropout.
    optimizer: optax.OptState
    key: jax.Array  # With `step`, it gives the order of the data and the augmentation.
    step: jax.Array
    losses: jax.Array  # One for each step of the current epoch,
    accuracies: jax.Array  # and likewise.


def variables(model: nnx.Module) -> tuple[Any, Any]:
    """Returns a model's trained weights and its other variables, as nested dictionaries."""
    params, others = nnx.state(model, nnx.Param, ...)
    return nnx.to_pure_dict(params), nnx.to_pure_dict(others)


class Learner:
    """Trains the variables of a classifier on batches of one size.

    Args:
        model: Maps a batch of inputs to logits. Only its structure is kept.
        train_size: The number of training examples. Those left over from the last whole batch of
            an epoch are skipped in that epoch.
        batch_size: Examples in one step, over all devices.
        augment: Whether to flip and crop training images.
        sharding: How to split a batch over several devices.
    """

    def __init__(
        self,
        model: nnx.Module,
        train_size: int,
        batch_size: int,
        *,
        augment: bool = False,
        sharding: jax.NamedSharding | None = None,
    ) -> None:
        if batch_size > train_size:
            raise UserError(
                f"--batch-size {batch_size} is larger than the {train_size} training images. "
                f"Give at most {train_size}."
            )
        self.train_size, self.batch_size = train_size, batch_size
        self.steps_per_epoch = train_size // batch_size
        self._augment, self._sharding = augment, sharding
        model = nnx.clone(model)
        model.train()
        self._training = nnx.graphdef(model)
        model.eval()
        self._evaluating = nnx.graphdef(model)

    def start(
        self, optimizer: optax.GradientTransformation, params: Any, others: Any, seed: Any
    ) -> State:
        """Returns the state before the first step."""
        # Apart from the stream of `nnx.Rngs(seed)`, which folds in small numbers.
        key = jax.random.fold_in(jax.random.key(seed), 2**31 - 1)
        losses, accuracies = (jnp.zeros(self.steps_per_epoch) for _ in range(2))
        return State(params, others, optimizer.init(params), key, jnp.int32(0), losses, accuracies)

    def shuffle(self, key: jax.Array, step: jax.Array) -> jax.Array:
        """Returns the indices of the epoch that `step` lies in, one row for each step."""
        key = jax.random.fold_in(jax.random.fold_in(key, 0), step // self.steps_per_epoch)
        order = jax.random.permutation(key, self.train_size)
        return order[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)

    def loss(
        self, params: Any, others: Any, inputs: jax.Array, labels: jax.Array
    ) -> tuple[jax.Array, tuple[jax.Array, Any]]:
        """Returns a batch's training loss, then its accuracy and the updated other variables."""
        model: Any = nnx.merge(self._training, params, others)
        losses, hits = _judge(model(inputs), labels)
        return losses.mean(), (hits.mean(), variables(model)[1])

    def step(
        self,
        optimizer: optax.GradientTransformation,
        state: State,
        train: Examples,
        order: jax.Array,
    ) -> State:
        """Takes one step, on the row of `order` that the state has reached."""
        row = state.step % self.steps_per_epoch
        inputs, labels = self._batch(train, order[row])
        if self._augment:
            key = jax.random.fold_in(jax.random.fold_in(state.key, 1), state.step)
            inputs = flip_and_crop(key, inputs)
        (loss, (accuracy, others)), grads = jax.value_and_grad(self.loss, has_aux=True)(
            state.params, state.others, inputs, labels
        )
        updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
        return state._replace(
            params=optax.apply_updates(state.params, updates),
            others=others,
            optimizer=optimizer_state,
            step=state.step + 1,
            losses=state.losses.at[row].set(loss),
            accuracies=state.accuracies.at[row].set(accuracy),
        )

    def score(self, params: Any, others: Any, examples: Examples) -> tuple[jax.Array, jax.Array]:
        """Returns the mean loss and the number of right answers, counting every example once."""

        def one_batch(_: None, indices: jax.Array) -> tuple[None, tuple[jax.Array, jax.Array]]:
            model: Any = nnx.merge(self._evaluating, params, others)
            inputs, labels = self._batch(examples, indices)
            return None, _judge(model(inputs), labels)

        # The last batch is filled up with repeats, which are then cut off.
        batches = -(-examples.size // self.batch_size)
        indices = jnp.arange(batches * self.batch_size).reshape(batches, -1) % examples.size
        _, judged = jax.lax.scan(one_batch, None, indices)
        losses, hits = (jax.lax.collapse(values, 0, 2)[: examples.size] for values in judged)
        return losses.mean(), hits.sum()

    def _batch(self, examples: Examples, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        batch = examples.batch(indices)
        if self._sharding is None:
            return batch
        return jax.lax.with_sharding_constraint(batch, self._sharding)


def _judge(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each example's cross-entropy, and whether it was classified rightly."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
    return losses, logits.argmax(-1) == labels
