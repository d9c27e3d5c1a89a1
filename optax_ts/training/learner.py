"""The pure functions of training on a task: start, shuffle, step and score. They hold no loop."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ts.training import augmentation, data, frameworks
from optax_ts.training.errors import UserError
from optax_ts.training.optimizers import RunLength
from optax_ts.training.task import Task

_DEFAULT_BATCH_SIZE = 32
_SAMPLED_BATCHES = 16  # A sampler is scored on this many batches, always the same ones.
_ROUNDS = 10  # A run that is given in steps is scored this many times,
_LONGEST_ROUND = 1000  # or more often where a round would be longer than this and than an epoch.
_ORDER, _AUGMENT, _LOSS, _SAMPLE, _FLIP = range(5)  # The streams of a run's key.


class State(NamedTuple):
    """All that the rest of a run depends on."""

    params: Any
    others: Any  # Batch statistics, the keys of dropout and the like.
    optimizer: optax.OptState
    key: jax.Array  # With `step`, it gives the order of the data and all other chance.
    step: jax.Array
    losses: jax.Array  # One for each step of the current round,
    accuracies: jax.Array  # and likewise, for a classifier.
    watched: Any = None  # The watcher's state. Nothing else depends on it, and it is not saved.


class Learner:
    """Trains a task's model in rounds, after each of which it is scored.

    Args:
        task: A checked task.
        seed: That of a model to take the structure from.
        batch_size: Examples in one step, over all devices. Those left over from the last whole
            batch of an epoch are skipped in that epoch. A sampler has its own size.
        epochs: The length of the run, each of whose rounds is then an epoch.
        steps: The length of the run, in place of `epochs`.
        rounds: With `steps`, the number of rounds.

    Attributes:
        length: The length of the run.
        round_steps: The steps in a round. The last one may be shorter.
        sharding: How to split a batch over several devices, if at all. Set it before any tracing.
        watcher: Likewise, a link that is shown every gradient, if any.
    """

    def __init__(
        self,
        task: Task,
        seed: int = 0,
        *,
        batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        rounds: int | None = None,
    ) -> None:
        self.task, self.size = task, data.size(task.train)
        self.sharding: jax.NamedSharding | None = None
        self.watcher: optax.GradientTransformation | None = None
        self.batch_size = batch_size or min(_DEFAULT_BATCH_SIZE, self.size or _DEFAULT_BATCH_SIZE)
        if self.size and self.batch_size > self.size:
            raise UserError(
                f"`batch_size={batch_size}` is larger than the {self.size} training examples. "
                f"Give at most {self.size}."
            )
        self._epoch = self.size // self.batch_size
        if steps and not epochs:
            self.length = RunLength(1, steps)
            longest = steps if rounds else max(self._epoch, _LONGEST_ROUND)
            self.round_steps = min(math.ceil(steps / (rounds or _ROUNDS)), longest)
        elif epochs and self.size and not steps:
            self.length, self.round_steps = RunLength(epochs, self._epoch), self._epoch
        else:
            either = "either `epochs` or " if self.size else ""
            raise UserError(f"The run needs one length. Give {either}`steps`.")

        model = task.make_model(seed)
        self.form = frameworks.form_of(model)
        self._models = {seed: self.form.split(model)}
        self.weight_count = sum(leaf.size for leaf in jax.tree.leaves(self._models[seed][0]))
        if not self.weight_count:
            raise UserError(
                f"`make_model` returned a {type(model).__name__} with no weights. Return a pytree "
                "of arrays, such as the result of a Linen module's init, or an NNX module."
            )

    def variables(self, seed: int) -> tuple[Any, Any]:
        """Returns the starting weights and other arrays of a seed. The last are remembered."""
        if seed not in self._models:
            self._models = {seed: self.form.split(self.task.make_model(seed))}
        return self._models[seed]

    def start(self, optimizer: optax.GradientTransformation, variables: Any, seed: Any) -> State:
        """Returns the state before the first step."""
        # Apart from the stream of `nnx.Rngs(seed)`, which folds in small numbers.
        key = jax.random.fold_in(jax.random.key(seed), 2**31 - 1)
        params, others = variables
        losses, accuracies = (jnp.zeros(self.round_steps) for _ in range(2))
        state = optimizer.init(params)
        if isinstance(state, optax.LookaheadState):
            raise UserError("optax.lookahead needs two sets of weights, and training keeps one.")
        watched = self.watcher and self.watcher.init(params)
        return State(params, others, state, key, jnp.int32(0), losses, accuracies, watched)

    def shuffle(self, key: jax.Array, step: jax.Array) -> jax.Array | None:
        """Returns the examples of the round that `step` lies in, one row for each step."""
        if not self.size or (self.task.loss and self.size == self.batch_size):
            return None  # A sampler or a full batch needs no order.

        def epoch(number: jax.Array) -> jax.Array:
            order = jax.random.permutation(_stream(key, _ORDER, number), self.size)
            return order[: self._epoch * self.batch_size].reshape(-1, self.batch_size)

        first = step - step % self.round_steps
        if self.round_steps == self._epoch:
            return epoch(first // self._epoch)
        numbers = first // self._epoch + jnp.arange(math.ceil(self.round_steps / self._epoch) + 1)
        rows = jax.lax.collapse(jax.lax.map(epoch, numbers), 0, 2)
        return jax.lax.dynamic_slice_in_dim(rows, first % self._epoch, self.round_steps)

    def batch(self, source: Any, rows: Any, key: jax.Array) -> Any:
        """Returns some rows of the data, or all of them for None, or a batch from a sampler."""
        batch = source(key) if callable(source) else data.take(source, rows)
        if self.sharding is None or (rows is not None and rows.size != self.batch_size):
            return batch
        split, devices = self.sharding, self.sharding.num_devices
        return jax.tree.map(
            lambda x: (
                x
                if not jnp.ndim(x) or len(x) % devices
                else jax.lax.with_sharding_constraint(x, split)
            ),
            batch,
        )

    def loss(self, params: Any, others: Any, batch: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        """Returns a batch's training loss, then its accuracy and the updated other arrays."""
        model = self.form.merge(params, others, training=True)
        losses, hits, returned = self._judge(model, batch, key, train=True)
        return losses.mean(), (hits.mean(), self.form.others_after(model, others, returned))

    def mere_loss(self, params: Any, others: Any, batch: Any, key: jax.Array) -> jax.Array:
        """`loss`, without the rest."""
        return self.loss(params, others, batch, key)[0]

    def draw(self, state: State, source: Any, order: Any) -> tuple[Any, jax.Array]:
        """Returns the next step's batch, from its row of `order`, and the key for its loss."""
        augment, key, sample = (
            _stream(state.key, n, state.step) for n in (_AUGMENT, _LOSS, _SAMPLE)
        )
        rows = None if order is None else order[state.step % self.round_steps]
        batch = self.batch(source, rows, sample)
        if self.task.augment:
            turns = None
            if self.task.augment == "alternating":
                # By chance and not by the row's number, which may tell its label.
                first = jax.random.bernoulli(_stream(state.key, _FLIP, 0), shape=(self.size,))
                turns = data.take(first, rows).astype(int) + state.step // self._epoch
            batch = augmentation.augmented(augment, batch, turns)
        return batch, key

    def step(
        self, optimizer: optax.GradientTransformation, state: State, source: Any, order: Any
    ) -> State:
        """Takes one step."""
        row, (batch, key) = state.step % self.round_steps, self.draw(state, source, order)
        (loss, (accuracy, others)), grads = jax.value_and_grad(self.loss, has_aux=True)(
            state.params, state.others, batch, key
        )
        grads = jax.tree.map(jnp.conj, grads)  # For a complex weight, JAX gives the conjugate.
        updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
            grads,
            state.optimizer,
            state.params,
            value=loss,
            grad=grads,
            value_fn=lambda params: self.mere_loss(params, state.others, batch, key),
        )
        return state._replace(
            params=optax.apply_updates(state.params, updates),
            others=others,
            optimizer=optimizer_state,
            step=state.step + 1,
            losses=state.losses.at[row].set(loss.astype(state.losses.dtype)),
            accuracies=state.accuracies.at[row].set(accuracy),
            watched=self.watcher and self.watcher.update(grads, state.watched)[1],
        )

    def score(
        self, params: Any, others: Any, source: Any, *, averaged: bool = False
    ) -> dict[str, jax.Array]:
        """Returns the sums of the loss and of the task's `figures`, over `scored_size` examples.

        With `averaged`, a classifier's logits are the mean over several views of each image.
        """
        size, task = data.size(source), self.task

        def one(number: jax.Array, rows: jax.Array | None) -> dict[str, jax.Array]:
            key, sample = (_stream(jax.random.key(0), n, number) for n in (_LOSS, _SAMPLE))
            model = self.form.merge(params, others, training=False)
            batch = self.batch(source, rows, sample)
            losses, hits, _ = self._judge(model, batch, key, train=False, averaged=averaged)
            found = {"loss": losses} if task.loss else {"loss": losses, "accuracy": hits}
            if task.metric is not None:
                found["metric"] = _scalar("metric", _call(task.metric, model, batch, key, False))
            if rows is None:
                return jax.tree.map(jnp.mean, found)
            return jax.tree.map(lambda values: jnp.broadcast_to(values, rows.shape), found)

        def many(rows: jax.Array | None, count: int) -> dict[str, jax.Array]:
            return jax.tree.map(
                jnp.ravel, jax.lax.map(lambda x: one(*x), (jnp.arange(count), rows))
            )

        if not size:
            parts = [many(None, _SAMPLED_BATCHES)]
        elif task.loss is None and task.metric is None:
            # Each example is judged alone, so the last batch is filled up with repeats and cut.
            count = math.ceil(size / self.batch_size)
            rows = jnp.arange(count * self.batch_size).reshape(count, -1) % size
            parts = [jax.tree.map(lambda values: values[:size], many(rows, count))]
        else:
            count, rest = divmod(size, self.batch_size)
            parts = [many(jnp.arange(size - rest).reshape(count, -1), count)] if count else []
            parts += [one(jnp.int32(count), jnp.arange(size - rest, size))] if rest else []
        return jax.tree.map(lambda *values: jnp.concatenate(values).sum(), *parts)

    def _judge(
        self, model: Any, batch: Any, key: jax.Array, *, train: bool, averaged: bool = False
    ) -> tuple[Any, Any, Any]:
        """Returns the loss and, for a classifier, each example's own and whether it is right."""
        if self.task.loss is not None:
            result = _call(self.task.loss, model, batch, key, train)
            loss, returned = result if isinstance(result, tuple) else (result, None)
            return _scalar("loss", loss), jnp.zeros(()), returned
        inputs, labels = batch
        if averaged:
            views = augmentation.views(inputs)
            each = jax.lax.map(lambda view: self.form.logits(model, view, key)[0], views)
            logits, returned = each.mean(axis=0), None
        else:
            logits, returned = self.form.logits(model, inputs, key)
        logits = logits.astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        if train and (share := self.task.label_smoothing):
            losses = (1 - share) * losses - share * jax.nn.log_softmax(logits).mean(axis=-1)
        return losses, logits.argmax(-1) == labels, returned

    def classes(self, seed: int) -> int:
        """Returns the number of a classifier's outputs, having checked that the labels fit it."""

        def logits(variables: Any) -> jax.Array:
            key, model = jax.random.key(0), self.form.merge(*variables, training=False)
            source = self.task.train
            inputs, _ = source(key) if callable(source) else data.take(source, slice(2))
            return self.form.logits(model, inputs, key)[0]

        classes = jax.eval_shape(logits, self.variables(seed)).shape[-1]
        for name in "train", "test":
            if isinstance(source := getattr(self.task, name), data.Examples):
                low, high = source.labels.min(), source.labels.max()
                if low < 0 or high >= classes:
                    raise UserError(
                        f"The labels of `{name}` run from {low} to {high}, and the model has "
                        f"{classes} outputs. Number the classes from 0 to {classes - 1}."
                    )
        return classes


def scored_size(source: Any) -> int:
    """Returns the number of examples, or of a sampler's batches, that `Learner.score` judges."""
    return data.size(source) or _SAMPLED_BATCHES


def _stream(key: jax.Array, stream: int, number: jax.Array | int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, stream), number)


def _call(function: Callable[..., Any], model: Any, batch: Any, key: Any, train: bool) -> Any:
    """Calls a user's loss or metric with as much as it asks for."""
    offered = {"key": key, "train": train}
    options = {name: x for name, x in offered.items() if frameworks.accepts(function, name)}
    if "key" in options or frameworks.fits(function, model, batch, **options):
        return function(model, batch, **options)
    return function(model, batch, key, **options)  # Under another name.


def _scalar(name: str, value: Any) -> jax.Array:
    if isinstance(value, tuple | dict) or jnp.ndim(value):
        found = jax.tree.map(jnp.shape, value)
        raise UserError(f"`{name}` returned a value of shape {found}. Return a scalar, as a mean.")
    return jnp.asarray(value, jnp.promote_types(jnp.result_type(value), jnp.float32))
