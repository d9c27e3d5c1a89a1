"""Finds the images in a folder of class folders, or in `train` and `test` folders of those."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from optax_ts.training.errors import UserError

PARTS = {
    **dict.fromkeys(["training", "train"], "train"),
    **dict.fromkeys(["testing", "test"], "test"),
    **dict.fromkeys(["validation", "valid", "val"], "val"),
}
# This includes formats that Pillow cannot read, so that they are reported and not skipped.
_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|gif|bmp|tiff?|webp|p[bgpn]m|tga|pcx|qoi|jp2|j2k|psd|avif"
    r"|hei[cf]|hif|jxl|svg|exr|dcm|dng|cr[23]|nef|arw|orf|raf|rw2)",
    re.IGNORECASE,
)
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_CLUTTER = (".", "__MACOSX", "@eaDir")


def tested_part(parts: Collection[str]) -> str:
    """Names the part to test on. A validation part beside a test part joins the training images."""
    return "test" if "test" in parts else "val"


def find(root: Path) -> tuple[list[Path], np.ndarray, np.ndarray]:
    """Returns the image files in a fixed order, the class of each, and which are test images."""
    # File systems differ in the order of a listing and in how they spell accents.
    found = sorted(
        ([unicodedata.normalize("NFC", name) for name in file.parts[len(root.parts) :]], file)
        for file in _walk(root, ())
    )
    if not found:
        raise UserError(f"{root} holds no images. Give a folder of class folders as `data`.")
    parts = [PARTS.get(names[0].lower(), "") for names, _ in found]
    depths = {len(names) for (names, _), part in zip(found, parts, strict=True) if part == "train"}
    # Beside `car` and `plane`, a `train` that holds images is a class.
    divided = bool(depths) and (min(depths) > 2 or bool({"test", "val"} & set(parts)))
    for (names, file), part in zip(found, parts, strict=True):
        if len(names) < (3 if divided else 2):
            raise UserError(f"{file} is in no class folder. Move it into one, or out of {root}.")
        if divided and not part:
            raise UserError(
                f"{root / names[0]} is neither a training nor a test folder. Move it out of "
                f"{root}, or rename the train folder if that is a class."
            )
    classes = np.array([names[1 if divided else 0] for names, _ in found])
    if not divided:
        _refuse_parts_as_classes(root, sorted(set(classes.tolist())))
    return [file for _, file in found], classes, divided & (np.array(parts) == tested_part(parts))


def _refuse_parts_as_classes(root: Path, classes: list[str]) -> None:
    """Keeps `seg_train` and `seg_test`, which differ only by a part's name, from being classes."""
    seen: dict[str, str] = {}
    for name in classes:
        rest, count = re.subn("|".join(PARTS), "/", name.lower())
        if count and (other := seen.setdefault(rest, name)) != name:
            raise UserError(
                f"{other!r} and {name!r} in {root} look like parts of the data, not classes. "
                "Rename them to train and test."
            )


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Yields the images under a folder, following links unless they lead back up."""
    if (real := folder.resolve()) in above:
        return
    for path in folder.iterdir():
        if path.name.startswith(_CLUTTER):
            continue
        if path.is_dir():
            yield from _walk(path, (*above, real))
        elif _SUFFIX.fullmatch(path.suffix) or _is_image(path):
            yield path


def _is_image(path: Path) -> bool:
    """Recognises a download that lost its extension. A broken link raises an `OSError`."""
    if not path.stat().st_size:
        return False
    with path.open("rb") as file:
        return bool(_SIGNATURE.match(file.read(12)))
