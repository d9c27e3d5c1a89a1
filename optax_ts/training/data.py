"""The data sets, with the paper's preprocessing and optional augmentation."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ts.training import cifar10
from optax_ts.training.config import DATASETS, check_range, choose, cifar10_folder
from optax_ts.training.errors import UserError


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
        check_range("The batch size", size, 1, math.inf if seed is None else self.size)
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
    if choose("--dataset", dataset, DATASETS) == "digits":
        (train, test), white = _digits(), 16
    else:
        (train, test), white = cifar10.load(cifar10_folder(data_dir)), 255
    train, test = _first(train, train_size, "--train-size"), _first(test, test_size, "--test-size")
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
    check_range(option, size, 1)
    if size is not None and size > len(split.labels):
        raise UserError(f"{option} {size} is more than there is. Give at most {len(split.labels)}.")
    return cifar10.Split(split.images[:size], split.labels[:size])


def hold_out(examples: Examples, size: int | None = None) -> tuple[Examples, Examples]:
    """Cuts validation examples out at random: by default a fifth, up to 5,000."""
    size = min(examples.size // 5, 5000) if size is None else size
    if not 0 < size < examples.size:
        raise UserError(
            f"--validation-size {size} cannot be cut from {examples.size} training images. "
            "Give a size above 0 and below that."
        )
    validation, train = _cut(examples.size, size)
    return examples.part(train), examples.part(validation)


def _cut(total: int, size: int) -> list[np.ndarray]:
    """Returns `size` indices at random and the rest, always the same ones."""
    # The stream of the legacy generator is frozen, so a split outlives NumPy's releases.
    return np.split(np.random.RandomState(0).permutation(total), [size])


def fingerprint(*examples: Examples) -> str:
    """Returns a checksum of the examples and their order."""
    checksum = 0
    for array in jax.tree.leaves(examples):
        checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8), checksum)
    return f"{checksum:08x}"


def flip_and_crop(key: jax.Array, images: jax.Array) -> jax.Array:
    """Mirrors half of the images, and shifts each by up to an eighth of its height both ways."""
    count, height, _, _ = images.shape
    reach = height // 8
    flip_key, crop_key = jax.random.split(key)
    images = jnp.where(
        jax.random.bernoulli(flip_key, shape=(count, 1, 1, 1)), images[:, :, ::-1], images
    )
    padded = jnp.pad(images, ((0, 0), (reach, reach), (reach, reach), (0, 0)))
    corners = jax.random.randint(crop_key, (count, 2), 0, 2 * reach + 1)

    def crop(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), images.shape[1:])

    return jax.vmap(crop)(padded, corners)
