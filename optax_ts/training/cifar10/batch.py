"""Decode and check one official batch file, binary or pickled."""

import io
import pickle
from typing import IO, Any

import numpy as np

from optax_ts.training.cifar10.split import Split

RECORDS = 10_000
PIXELS = 3 * 32 * 32
MAX_BYTES = 64_000_000  # An official batch takes 31 MB, and up to twice that once pickled again.

_NUMPY_NAMES = {
    "numpy.ndarray",
    "numpy.dtype",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "numpy.core.numeric._frombuffer",
    "numpy._core.numeric._frombuffer",
}


class BadDataError(Exception):
    """The cause of a failure, as a sentence that starts with the name of a batch."""


def read(name: str, file: IO[bytes]) -> Split:
    """Read the batch called `name`, whose suffix gives the format."""
    raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise BadDataError(f"{name} is too large for a batch (over {MAX_BYTES:,} bytes)")
    if is_web_page(raw):
        raise BadDataError(f"{name} is a web page, saved by a failed download")
    pixels, labels = (_from_binary if name.endswith(".bin") else _from_pickle)(name, raw)
    if (pixels.shape, pixels.dtype, labels.shape) != ((RECORDS, PIXELS), np.uint8, (RECORDS,)):
        raise BadDataError(
            f"{name} holds {pixels.dtype} data of shape {pixels.shape} and {labels.size} labels, "
            f"not {RECORDS} records of {PIXELS} bytes"
        )
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() > 9:
        raise BadDataError(f"{name} has labels other than the integers 0 to 9")
    images = np.stack(list(pixels.reshape(-1, 3, 32, 32).swapaxes(0, 1)), axis=-1)
    return Split(np.ascontiguousarray(images), labels.astype(np.int32))


def is_web_page(raw: bytes) -> bool:
    return raw[:64].lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml"))


def _from_binary(name: str, raw: bytes) -> tuple[np.ndarray, np.ndarray]:
    size = RECORDS * (1 + PIXELS)
    if len(raw) != size:
        problem = "truncated" if len(raw) < size else "too large"
        raise BadDataError(f"{name} is {problem} ({len(raw):,} bytes instead of {size:,})")
    records = np.frombuffer(raw, np.uint8).reshape(RECORDS, -1)
    return records[:, 1:], records[:, 0]


def _from_pickle(name: str, raw: bytes) -> tuple[np.ndarray, np.ndarray]:
    try:
        fields = _Unpickler(io.BytesIO(raw), encoding="bytes").load()
        fields = {k.decode() if isinstance(k, bytes) else k: v for k, v in fields.items()}
        if "fine_labels" in fields:
            raise BadDataError("belongs to CIFAR-100")
        return _array(fields["data"]), _array(fields["labels"])
    except BadDataError as error:
        raise BadDataError(f"{name} {error}") from None
    except Exception as error:  # A damaged pickle can raise any exception.
        raise BadDataError(f"{name} is truncated or is not a pickled batch") from error


class _Call:
    """Records the arguments and state that a pickle means to pass to NumPy."""

    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    """Imports nothing. Even NumPy is stood in for, since its `__setstate__` trusts its input."""

    def find_class(self, module: str, name: str) -> Any:
        target = f"{module}.{name}"
        if target in _NUMPY_NAMES:
            return _Call
        if target == "_codecs.encode":  # How Python 3 writes bytes in protocols 0 to 2.
            return lambda text, _: text.encode("latin1")
        raise BadDataError(f"is a pickle that asks to run {target[:80]!r}, which is refused")


def _array(value: Any) -> np.ndarray:
    """Build the array that an unpickled list or `_Call` describes."""
    if not isinstance(value, _Call):
        return np.array([x if isinstance(x, int) else np.nan for x in value])
    if value.state is None:
        buffer, dtype, shape, order = value.args
    else:
        _, shape, dtype, fortran, buffer = value.state
        order = "F" if fortran else "C"
    return np.frombuffer(buffer, dtype.args[0]).reshape(shape, order=order)
