"""Reads images and labels from an .npz file, under the names and in the layouts that people use."""

import math
import re
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from optax_ts.training.errors import UserError
from optax_ts.training.images.folders import PARTS, tested_part
from optax_ts.training.images.pixels import cause, check_limit, fit

_PART = "|".join(PARTS)
_KEY = re.compile(
    rf"(?P<before>{_PART})?_?"
    r"(?:(?P<images>x|images?|imgs?|data|inputs?|features|arr_0)|y|labels?|targets?|arr_1)"
    rf"_?(?P<after>{_PART})?"
)


def load(path: Path, size: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns uint8 NHWC images, the class of each, and which are test images."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                parts = _parts(archive, path, size)
        except UserError:
            raise
        except Exception as error:  # zipfile, zlib and NumPy's parser raise many kinds.
            raise UserError(
                f"Cannot read {path} as an .npz file: {cause(error)}. "
                "Give a folder of class folders, or a file saved by np.savez, as `data`."
            ) from error
    images, labels = zip(*parts.values(), strict=True)
    if len(shapes := {part.shape[1:] for part in images}) > 1:
        raise UserError(
            f"The parts of {path} have images of different shapes, {sorted(shapes)}. "
            "Save them with the same channels, and give `image_size` if their sizes differ."
        )
    is_test = np.repeat([part == tested_part(parts) for part in parts], list(map(len, labels)))
    return np.concatenate(images), np.concatenate(labels), is_test


def _parts(
    archive: zipfile.ZipFile, path: Path, size: int | None
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns the images and labels of each part, after checking the headers of them all."""
    keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not keys:
        raise UserError(f"{path} holds no arrays. If it holds image files, unzip it first.")
    headers = {key: _header(archive, key) for key in keys}
    pairs = _pair({key: shape for key, (shape, _) in headers.items()}, path)
    used = {key: headers[key] for pair in pairs.values() for key in pair}
    for key, (_, dtype) in used.items():
        if dtype.hasobject:
            raise UserError(
                f"{key!r} in {path} holds Python objects, which are unsafe to load. Save an array "
                "of numbers or strings, or use class folders for images of mixed sizes."
            )
    stored = sum(math.prod(shape) * dtype.itemsize for shape, dtype in used.values())
    check_limit([stored], "Save fewer or smaller images, as uint8.")
    shapes = [_nhwc(used[x][0], f"{x!r} in {path}") for x, _ in pairs.values()]
    if size is not None:
        check_limit((sum(count * min(depth, 3) for count, _, _, depth in shapes), size, size))

    def array(key: str) -> np.ndarray:
        with archive.open(f"{key}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    return {
        part: (
            _images(array(x), shape, size, f"{x!r} in {path}"),
            _labels(array(y), shape[0], f"{y!r} in {path}"),
        )
        for (part, (x, y)), shape in zip(pairs.items(), shapes, strict=True)
    }


def _header(archive: zipfile.ZipFile, key: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(f"{key}.npy") as member:
        if np.lib.format.read_magic(member) == (1, 0):
            return np.lib.format.read_array_header_1_0(member)[::2]
        return np.lib.format.read_array_header_2_0(member)[::2]


def _pair(shapes: dict[str, tuple[int, ...]], path: Path) -> dict[str, tuple[str, str]]:
    """Returns the keys of each part's images and labels. Other arrays must not look like images."""
    images: dict[str, str] = {}
    labels: dict[str, str] = {}
    clear = True
    for key, shape in shapes.items():
        if match := _KEY.fullmatch(key.lower()):
            part = PARTS[match["before"] or match["after"] or "train"]
            clear &= (images if match["images"] else labels).setdefault(part, key) == key
        else:
            clear &= len(shape) < 3
    if not clear or "train" not in images or images.keys() != labels.keys():
        raise UserError(
            f"Cannot tell the images and labels among the arrays {list(shapes)} in {path}. "
            "Save only x_train and y_train, with x_test and y_test if you have them."
        )
    return {part: (images[part], labels[part]) for part in sorted(images)}


def _nhwc(shape: tuple[int, ...], where: str) -> tuple[int, ...]:
    """Returns the shape with its channels last."""
    if 0 in shape:
        raise UserError(f"{where} is empty. Save images in it, or leave it out.")
    if len(shape) == 3:
        return (*shape, 1)
    if len(shape) == 4 and shape[1] in (1, 3) and shape[3] not in (1, 3):
        return (shape[0], *shape[2:], shape[1])
    if len(shape) == 4 and shape[3] in (1, 3, 4):
        return shape
    raise UserError(
        f"{where} has the shape {shape}, which does not give each image's height and width. "
        "Reshape it to (N, height, width), or (N, height, width, channels) with 1 or 3 channels."
    )


def _images(array: np.ndarray, shape: tuple[int, ...], size: int | None, where: str) -> np.ndarray:
    if array.dtype.kind not in "buif":
        raise UserError(f"{where} has the type {array.dtype}. Save the pixels as uint8.")
    low, high = float(array.min()), float(array.max())
    # Floats that peak a little above 1 are on neither scale, and as bytes they would be black.
    if not 0 <= low <= high <= 255 or (array.dtype.kind == "f" and 1.001 < high < 16):
        raise UserError(
            f"{where} has pixels from {low:g} to {high:g}, so their scale is unknown. "
            "Save them without standardising, from 0 to 255 or as floats from 0 to 1."
        )
    if array.dtype.kind == "f":
        np.rint(np.multiply(array, 255 if high < 16 else 1, out=array), out=array)
    array = array * np.uint8(255) if array.dtype == bool else array.astype(np.uint8, copy=False)
    if array.shape != shape:
        array = array[..., None] if array.ndim == 3 else np.moveaxis(array, 1, 3)
    if size is None and shape[3] != 4:
        return array
    target = (size or shape[1], size or shape[2], min(shape[3], 3))
    images = np.empty((len(array), *target), np.uint8)
    for row, image in enumerate(array[..., 0] if shape[3] == 1 else array):
        images[row] = fit(Image.fromarray(image), target)
    return images


def _labels(array: np.ndarray, count: int, where: str) -> np.ndarray:
    """Returns one integer or string for each image."""
    if array.ndim not in (1, 2) or len(array) != count:
        raise UserError(f"{where} has the shape {array.shape}. Save {count} labels, one each.")
    if array.ndim == 2 and array.shape[1] != 1:
        if not (np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all()):
            raise UserError(f"{where} has rows that are not one-hot. Save one class per image.")
        return array.argmax(axis=1)
    array = array.ravel()
    if array.dtype.kind in "SU":
        return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    if not (np.isfinite(array) & (array == np.trunc(array))).all():
        raise UserError(f"{where} has labels that are not whole numbers. Save integers or strings.")
    return array.astype(np.int64)
