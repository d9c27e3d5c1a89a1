"""The one conversion from an image of any size and mode to the bytes that a network takes."""

import math
import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from optax_ts.training.errors import UserError

MAX_BYTES = 8 * 2**30
_FILES_PER_JOB = 16  # A job for each file would cost as much as decoding a small one.
_TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_limit(
    shape: Sequence[int], remedy: str = "Give a smaller `image_size`, or fewer images."
) -> None:
    """Refuses an array of bytes that is larger than `MAX_BYTES`."""
    if (needed := math.prod(map(int, shape))) > MAX_BYTES:
        raise UserError(
            f"The images would take {needed / 2**30:,.1f} GiB, "
            f"and the limit is {MAX_BYTES / 2**30:g} GiB. {remedy}"
        )


def read(paths: Sequence[Path], shape: tuple[int, int, int]) -> np.ndarray:
    """Returns the files as uint8 of shape (N, height, width, 1 or 3), converted as `load` does."""
    check_limit((len(paths), *shape), "Give fewer images at a time.")
    images = np.empty((len(paths), *shape), np.uint8)

    def fill(start: int) -> None:
        for row in range(len(paths))[start : start + _FILES_PER_JOB]:
            images[row] = _decode(Path(paths[row]).expanduser(), shape)

    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        # Pillow warns of odd metadata and of photos over 89 megapixels, and reads both well.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        list(pool.map(fill, range(0, len(paths), _FILES_PER_JOB)))
    return images


def _decode(path: Path, shape: tuple[int, int, int]) -> np.ndarray:
    try:
        with path.open("rb") as file, Image.open(file) as image:
            # A JPEG can be decoded at down to an eighth of its size. Twice the target stays sharp.
            image.draft(None, (2 * max(shape[:2]),) * 2)
            image.load()
            return fit(_upright(image), shape)
    except UnidentifiedImageError as error:
        raise UserError(
            f"{path} is damaged, or in a format that Pillow cannot read. "
            "Convert it to JPEG or PNG, or remove it."
        ) from error
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise UserError(f"Cannot read {path}: {cause(error)}. Replace or remove it.") from error


def _upright(image: Image.Image) -> Image.Image:
    """Unlike `ImageOps.exif_transpose`, this rewrites no tags, which fails on a mistyped one."""
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except SyntaxError:  # The metadata is unreadable, and the pixels are sound.
        return image
    # Pillow has already turned a TIFF while loading it.
    return image if turn is None or image.format == "TIFF" else image.transpose(turn)


def cause(error: Exception) -> str:
    """Returns a library's message as part of one line."""
    return " ".join((getattr(error, "strerror", None) or str(error)).split()).rstrip(".")


def fit(image: Image.Image, shape: tuple[int, int, int]) -> np.ndarray:
    """Crops the centre to the proportions of `shape`, lays it on white, and resizes it."""
    height, width, channels = shape
    scale = min(image.width / width, image.height / height)
    across, down = max(round(width * scale), 1), max(round(height * scale), 1)
    left, top = (image.width - across) // 2, (image.height - down) // 2
    image = image.crop((left, top, left + across, top + down))
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its pixels are not between 0 and {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    elif image.mode.endswith("A") or image.mode == "P" or "transparency" in image.info:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    image = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
    return np.asarray(image if channels == 3 else image.convert("L")).reshape(shape)
