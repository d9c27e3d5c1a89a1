"""A user's own images, from a folder of class folders or an .npz file. Nothing here imports JAX."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optax_ts.training.cifar10 import Split
from optax_ts.training.errors import UserError
from optax_ts.training.images import folders, npz
from optax_ts.training.images.pixels import check_limit, read

__all__ = ["Images", "load", "read"]


class Images(NamedTuple):
    """Shuffled examples, the name of each label, and the pixel value of full brightness."""

    train: Split
    test: Split
    classes: list[str]
    white: int


def load(path: Path, size: int | None = None) -> Images:
    """Returns the images at `path`, always in the same order.

    Args:
        path: A folder of class folders, a folder with `train` and `test` folders of those, or an
            .npz file. Without a test part, a fifth of each class is held out.
        size: The side of the square to which images are cropped and resized. By default it is 32
            for a folder, and an .npz keeps its own height and width.

    Raises:
        UserError: The data is missing, damaged, ambiguous or too large.
    """
    path = Path(path).expanduser()
    if size is not None and size < 1:
        raise UserError(f"`image_size` {size} is impossible. Give a value of at least 1.")
    try:
        if path.is_dir():
            files, names, is_test = folders.find(path)
            shape = (size or 32, size or 32, 3)
            check_limit((len(files), *shape))
            return _split(path, names, is_test, lambda rows: read([files[i] for i in rows], shape))
        images, names, is_test = npz.load(path, size)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or path}: {error.strerror}. "
            "Give a readable folder or .npz file as `data`."
        ) from error
    return _split(path, names, is_test, lambda rows: images[rows])


def _split(
    path: Path, names: np.ndarray, is_test: np.ndarray, take: Callable[[np.ndarray], np.ndarray]
) -> Images:
    """Numbers the classes and orders the rows, and only then asks `take` for the pixels."""
    classes, labels = np.unique(names, return_inverse=True)
    if missing := np.setdiff1d(names, names[~is_test]).tolist():
        raise UserError(
            f"The class {missing[0]!r} in {path} has test images and no training images. "
            "Add training images for it, or remove it."
        )
    if len(classes) < 2:
        raise UserError(
            f"{path} holds only the class {classes[0].item()!r}. "
            "Give `data` with at least two classes, as class folders or as labels."
        )
    # The stream of the legacy generator is frozen, so a split outlives NumPy's releases.
    random = np.random.RandomState(0)
    if not is_test.any():
        is_test = _fifth(labels, random)
    if not is_test.any():
        raise UserError(f"{path} has one image of each class, so none can be held out. Add more.")
    train, test = (
        Split(take(rows), labels[rows].astype(np.int32))
        for rows in (random.permutation(np.flatnonzero(part)) for part in (~is_test, is_test))
    )
    return Images(train, test, [str(name) for name in classes], 255)


def _fifth(labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Marks a fifth of each class, and at least one image unless that is the whole class."""
    marked = np.zeros(len(labels), bool)
    by_class = np.lexsort((random.permutation(len(labels)), labels))
    for rows in np.split(by_class, np.bincount(labels).cumsum()[:-1]):
        marked[rows[: max(round(len(rows) / 5), min(len(rows) - 1, 1))]] = True
    return marked
