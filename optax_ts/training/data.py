"""The data sets with the paper's preprocessing, and what is done with data of any kind."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ts._leaves import is_key
from optax_ts.training import cifar10
from optax_ts.training.checks import check, choose, whole
from optax_ts.training.config import cifar10_folder
from optax_ts.training.errors import UserError

CLASSES = {
    "digits": [str(digit) for digit in range(10)],
    "cifar10": "airplane automobile bird cat deer dog frog horse ship truck".split(),  # noqa: SIM905
}


class Examples(NamedTuple):
    """Stored inputs and their labels. A network sees `inputs * scale - mean`.

    Pixels stay bytes until a batch is taken, which is a quarter of the memory of float32.
    """

    inputs: Any
    labels: Any
    scale: Any = None
    mean: Any = None

    @property
    def size(self) -> int:
        return len(self.labels)

    def batch(self, indices: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the preprocessed inputs and the labels at `indices`."""
        inputs, labels = jnp.asarray(self.inputs[indices]), jnp.asarray(self.labels[indices])
        if self.scale is not None:
            inputs = inputs.astype(jnp.float32) * self.scale - self.mean
        return inputs, labels

    def batches(self, size: int, seed: int | None = None) -> Iterator[tuple[jax.Array, jax.Array]]:
        """Yields every example in order. With a seed, it shuffles and skips a short last batch."""
        size = whole("size", size, 1, math.inf if seed is None else self.size)
        rows = np.arange(self.size)
        if seed is not None:
            rows = np.random.default_rng(seed).permutation(rows)[: self.size // size * size]
        for start in range(0, len(rows), size):
            yield self.batch(rows[start : start + size])

    def part(self, rows: Any) -> "Examples":
        """Returns some of the rows, with the same preprocessing."""
        return self._replace(inputs=self.inputs[rows], labels=self.labels[rows])


def load(
    dataset: str,
    data_dir: Path | str | None = None,
    train_size: int | None = None,
    test_size: int | None = None,
) -> tuple[Examples, Examples]:
    """Returns the training and test examples of "digits" or "cifar10".

    As in the paper, pixels are scaled to [0, 1] and lose the mean of the training images. CIFAR-10
    is read from `data_dir` or `OPTAX_TS_DATA`, or else downloaded. The sizes keep the first images.
    """
    if choose("dataset", dataset, CLASSES) == "digits":
        (train, test), white = _digits(), 16
    else:
        (train, test), white = cifar10.load(cifar10_folder(data_dir)), 255
    return prepared(train, test, white, train_size, test_size)


def prepared(
    train: cifar10.Split,
    test: cifar10.Split,
    white: int,
    train_size: int | None = None,
    test_size: int | None = None,
) -> tuple[Examples, Examples]:
    """Keeps the first images of each part, and sets the scale and the mean of their pixels."""
    train, test = _first(train, train_size, "train_size"), _first(test, test_size, "test_size")
    # Summing over the images first is several times faster than over three axes at once.
    pixel_sums = train.images.sum(axis=0, dtype=np.uint32)
    mean = pixel_sums.mean(axis=(0, 1), keepdims=True)[None] / (len(train.images) * white)
    preprocessing = np.float32(1 / white), mean.astype(np.float32)
    return Examples(*train, *preprocessing), Examples(*test, *preprocessing)


def _digits() -> tuple[cifar10.Split, cifar10.Split]:
    """Returns 1,437 training and 360 test images, always the same ones."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = digits.images[..., None].astype(np.uint8), digits.target.astype(np.int32)
    train, test = _cut(len(labels), 1437)
    return cifar10.Split(images[train], labels[train]), cifar10.Split(images[test], labels[test])


def _first(split: cifar10.Split, size: int | None, option: str) -> cifar10.Split:
    size = check(option, size)
    if size is not None and size > len(split.labels):
        raise UserError(
            f"`{option}={size}` is more than there is. Give at most {len(split.labels)}."
        )
    return cifar10.Split(split.images[:size], split.labels[:size])


def size(source: Any) -> int:
    """Returns the number of examples, which is 0 for a sampler."""
    return 0 if callable(source) else len(jax.tree.leaves(source)[0])


def take(source: Any, rows: Any) -> Any:
    """Returns a batch of these rows, or of all of them for None."""
    if isinstance(source, Examples):
        return source.batch(slice(None) if rows is None else rows)
    return source if rows is None else jax.tree.map(lambda array: array[rows], source)


def hold_out(source: Any, validation_size: float | None = None) -> tuple[Any, Any]:
    """Cuts a number or a share of the examples out at random: by default a fifth, up to 5,000.

    A sampler serves as both parts, because it is scored on keys that training never uses.
    """
    if callable(source):
        return source, source
    total = size(source)
    given = min(total // 5, 5000) if validation_size is None else validation_size
    count = round(given * total) if given < 1 else int(given)
    if not 0 < count < total:
        raise UserError(
            f"`validation_size={given}` cannot be cut from {total} training examples. "
            "Give a size above 0 and below that."
        )
    validation, train = _cut(total, count)
    if isinstance(source, Examples):
        return source.part(train), source.part(validation)
    return take(source, train), take(source, validation)


def _cut(total: int, size: int) -> list[np.ndarray]:
    """Returns `size` indices at random and the rest, always the same ones."""
    # The stream of the legacy generator is frozen, so a split outlives NumPy's releases.
    return np.split(np.random.RandomState(0).permutation(total), [size])


def fingerprint(*trees: Any) -> str:
    """Returns a checksum of the arrays in the trees, in their order."""
    checksum = 0
    for leaf in jax.tree.leaves(trees):
        if not callable(leaf):
            checksum = zlib.crc32(np.ascontiguousarray(on_host(leaf)).view(np.uint8), checksum)
    return f"{checksum:08x}"


def on_host(leaf: Any) -> np.ndarray:
    """Returns a leaf as a NumPy array. A random key becomes its raw words."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
