"""Find and read a copy of CIFAR-10 that is already on disk."""

import gzip
import os
import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from optax_ts.training.cifar10 import batch
from optax_ts.training.cifar10.batch import BadDataError
from optax_ts.training.cifar10.split import Split
from optax_ts.training.errors import UserError

_PYTHON = (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch")
_BINARY = tuple(f"{name}.bin" for name in _PYTHON)
_BATCHES = _PYTHON + _BINARY
_MAX_UNPACKED_BYTES = 7 * batch.MAX_BYTES

# Only these names are searched, so a large or unrelated directory costs one listing.
# Keras keeps its data in `datasets`, and saves the archive as `cifar-10-batches-py*`.
_FOLDER = re.compile(r"datasets|cifar.?10(?!0).*", re.IGNORECASE)
_ARCHIVE = re.compile(
    r"cifar.?10(?!0).*(\.tar|\.tar\.gz|\.tgz|_archive|-py|-target)", re.IGNORECASE
)
_DEPTH = 3

_REMEDY = (
    "point `data_dir` at a complete cifar-10-batches-bin or cifar-10-batches-py folder or its "
    "archive, or drop `data_dir` and OPTAX_TS_DATA to download CIFAR-10"
)


def load(path: Path) -> tuple[Split, Split]:
    """Return (train, test) from the first sound copy at or under `path`, folders first."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown ~user)
    failures = []
    for source in sorted(_sources(path, _DEPTH), key=os.path.isfile):
        try:
            return _join(_read_folder(source) if source.is_dir() else _read_archive(source))
        except BadDataError as error:
            failures.append(f"{str(source)!r}: {error}; {_REMEDY}")
        except OSError as error:
            remedy = "check its permissions, or " if isinstance(error, PermissionError) else ""
            name = str(error.filename or source)
            failures.append(f"{name!r}: {error.strerror or error}; {remedy}{_REMEDY}")
    if failures:
        raise UserError(f"Cannot read CIFAR-10 from {failures[0]}.")
    names = [path.name, *(child.name for child in path.iterdir())]
    raise UserError(f"{str(path)!r} holds {_instead(names)}; {_REMEDY}.")


def _sources(path: Path, depth: int) -> Iterator[Path]:
    """Yield the folders with a batch in them and the archives."""
    try:
        children = sorted(path.iterdir())
    except OSError:  # A file, or a path whose fault shows when it is read.
        yield path
        return
    if any(child.name in _BATCHES for child in children):
        yield path
    for child in children if depth else ():
        if (_FOLDER if os.path.isdir(child) else _ARCHIVE).fullmatch(child.name):  # noqa: PTH112
            yield from _sources(child, depth - 1)


def _read_folder(folder: Path) -> dict[str, Split]:
    batches = {}
    for name in _complete_set([child.name for child in folder.iterdir() if child.is_file()]):
        with (folder / name).open("rb") as file:
            batches[name] = batch.read(name, file)
    return batches


def _read_archive(path: Path) -> dict[str, Split]:
    """Decode the batches in one pass, without writing anything to disk."""
    if path.exists() and not path.is_file():
        raise BadDataError("it is neither a file nor a folder")
    if path.is_file() and path.name in _BATCHES:
        raise BadDataError("it is a single batch")
    with path.open("rb") as file:
        if batch.is_web_page(file.read(64)):
            raise BadDataError("it is a web page, saved by a failed download")
    batches = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if member.offset_data + member.size > _MAX_UNPACKED_BYTES:
                    raise BadDataError("the archive is too large to be CIFAR-10")
                name = PurePosixPath(member.name).name
                if "cifar-100" in member.name:
                    raise BadDataError(f"it holds {_instead([member.name])}")
                is_batch = name in _BATCHES and member.isfile()
                if is_batch and (content := archive.extractfile(member)):
                    batches[name] = batch.read(name, content)
            # gzip checks its CRC only at the end of the stream, after tar's padding.
            archive.fileobj.read(batch.MAX_BYTES)
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadDataError("it is truncated, damaged or not a tar archive") from error
    return {name: batches[name] for name in _complete_set(list(batches))}


def _complete_set(present: list[str]) -> tuple[str, ...]:
    """Return the six batch names, in order, of the format that `present` holds."""
    names = max(_BINARY, _PYTHON, key=lambda names: len(set(names) & set(present)))
    missing = [name for name in names if name not in present]
    if len(missing) == len(names):
        raise BadDataError("it holds no CIFAR-10 batches")
    if missing:
        raise BadDataError(f"missing {', '.join(missing)}")
    return names


def _instead(names: list[str]) -> str:
    if any(re.search(r"cifar.?100", name, re.IGNORECASE) for name in names):
        return "CIFAR-100, not CIFAR-10"
    return "no CIFAR-10 batches or archive"


def _join(batches: dict[str, Split]) -> tuple[Split, Split]:
    *train, test = batches.values()
    return Split(*map(np.concatenate, zip(*train, strict=True))), test
