"""Decode the Hugging Face copy of CIFAR-10, and keep the arrays for the next run."""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from huggingface_hub import constants
from huggingface_hub.utils import tqdm
from PIL import Image

from optax_ts.training.cifar10.download import fetch
from optax_ts.training.cifar10.split import Split

SHA256 = {
    "train": "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
    "test": "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
}


def load() -> tuple[Split, Split]:
    """Return (train, test)."""
    return _load("train"), _load("test")


def _load(name: str) -> Split:
    # The arrays only save time: if they are absent or fail their CRC, they are made again.
    with contextlib.suppress(Exception), _arrays_path(name).open("rb") as file:
        return Split(**np.load(file))
    split = _decode(fetch(f"plain_text/{name}-00000-of-00001.parquet", SHA256[name]))
    with contextlib.suppress(OSError):
        _save(split, _arrays_path(name))
    return split


def _arrays_path(name: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "optax-ts", "cifar10", f"{SHA256[name]}.npz")


def _decode(path: Path) -> Split:
    with pq.ParquetFile(path) as file:
        table = file.read().flatten()
    images = np.empty((len(table), 32, 32, 3), np.uint8)
    encoded = table["img.bytes"].to_pylist()
    for i, png in enumerate(tqdm(encoded, desc="Decoding CIFAR-10", leave=False, disable=None)):
        images[i] = np.asarray(Image.open(io.BytesIO(png)))
    return Split(images, np.array(table["label"].to_pylist(), np.int32))


def _save(split: Split, path: Path) -> None:
    """Write atomically, since several runs may start at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        np.savez(draft, images=split.images, labels=split.labels)
        draft.replace(path)
