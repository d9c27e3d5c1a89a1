"""A task: a model from a seed, its data, a loss and a metric. It knows no optimizer."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from optax_ts.training import data
from optax_ts.training.checks import check
from optax_ts.training.errors import UserError


class Task(NamedTuple):
    """What is learned, and how it is judged.

    Attributes:
        make_model: Builds the model from an integer seed: a plain pytree, Linen's variables, an
            Equinox module (alone, or paired with its `State`) or an NNX module.
        train: A pytree of arrays with one row for each example, or a function that samples a batch
            from a key.
        test: Likewise.
        loss: `loss(model, batch, key)`, a scalar, where `batch` is some rows of the data. To keep
            batch statistics in Linen or Equinox, return it with the updated collections or the new
            `State`. If it has a parameter `train`, that says whether this is a training step. None
            is the cross-entropy of a classifier, whose data is `(inputs, labels)`.
        metric: `metric(model, batch)`, a scalar to report beside the loss. It may also have the
            parameters `key` and `train`.
        augment: Whether to flip and crop the training images, which come first in a batch.
            "alternating" is a milder form for short runs: each image is mirrored in every second
            epoch, and shifted half as far.
        label_smoothing: The share of a classifier's training label that is spread over all classes.
    """

    make_model: Callable[[int], Any]
    train: Any
    test: Any
    loss: Callable[..., Any] | None = None
    metric: Callable[..., Any] | None = None
    augment: bool | Literal["alternating"] = False
    label_smoothing: float = 0.0

    @property
    def figures(self) -> list[str]:
        """The names of what is reported beside the loss."""
        return ["accuracy"] * (self.loss is None) + ["metric"] * (self.metric is not None)

    def checked(self) -> "Task":
        """Returns the task with its data as arrays, or refuses data that cannot be trained on."""
        if not callable(self.make_model):
            raise UserError("`make_model` is not a function. Pass one that takes a seed.")
        task = self._replace(
            train=self._arrays("train"),
            test=self._arrays("test"),
            augment=check("augment", self.augment),
            label_smoothing=check("label_smoothing", self.label_smoothing) or 0.0,
        )
        if task.label_smoothing and task.loss is not None:
            raise UserError("`label_smoothing` does not apply to your own `loss`. Put it in there.")
        if task.augment == "alternating" and callable(task.train):
            raise UserError("`augment=alternating` needs epochs. Give True for a sampler.")
        return task

    def under(self, augment: bool | None, label_smoothing: float | None) -> "Task":
        """Applies a run's options, where they are given. True keeps the task's kind of flips."""
        return self._replace(
            augment=self.augment if augment is None else augment and (self.augment or augment),
            label_smoothing=self.label_smoothing if label_smoothing is None else label_smoothing,
        )

    def _arrays(self, name: str) -> Any:
        source = getattr(self, name)
        if callable(source):
            first, second = (data.fingerprint(source(jax.random.key(0))) for _ in range(2))
            if first != second:  # It is traced once, so training would see a single batch.
                raise UserError(
                    f"`{name}` gave two batches for one key. Draw them with jax.random from the "
                    "key, or pass the data as arrays."
                )
            return source
        rows: Any
        if isinstance(source, data.Examples):
            rows = source[:2]
        elif self.loss is None:
            if not isinstance(source, tuple | list) or len(source) != 2:
                raise UserError(f"`{name}` is not a pair of inputs and labels. Pass `loss` for it.")
            source = data.Examples(*(rows := tuple(map(np.asarray, source))))
        else:
            source = rows = jax.tree.map(np.asarray, source)
        arrays = jax.tree.leaves(rows)
        if self.loss is None:
            inputs, labels = arrays
            if labels.shape != inputs.shape[:1] or labels.dtype.kind not in "iu" or not labels.size:
                raise UserError(
                    f"`{name}` has {len(inputs)} inputs, and {labels.dtype} labels of shape "
                    f"{labels.shape}. Give one integer label for each input, or pass `loss`."
                )
            if not np.isfinite(inputs).all():
                raise UserError(f"The inputs of `{name}` hold NaN or infinity. Fill or drop them.")
        lengths = {array.shape[:1] for array in arrays}
        if len(lengths) != 1 or lengths <= {(), (0,)} or any(a.dtype.kind in "OSU" for a in arrays):
            found = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays[:6])
            raise UserError(
                f"`{name}` holds {found or 'nothing'}. Give arrays of numbers with one row for "
                "each example, or a function that samples a batch from a key."
            )
        return source
