"""Orbax checkpoints. The leader alone reads and writes them, so machines need share no disk."""

import errno
import json
import logging
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from optax_ts._leaves import named
from optax_ts._migration import migrate_state
from optax_ts.training import cluster, data, folder
from optax_ts.training.errors import UserError

T = TypeVar("T")

_OVERHEAD = 16_384  # The bytes of the folder and the notes that go with each array.

# Orbax warns at every save that it has no OCDBT files to merge, although it was told to write none.
logging.getLogger("absl").addFilter(lambda record: "merge of OCDBT" not in record.getMessage())


class Damaged(UserError):
    """Stored arrays cannot be read, or are not those that were written."""


class Checkpoint(NamedTuple):
    """A state as named arrays, and the run's progress as JSON."""

    arrays: dict[str, np.ndarray]
    progress: dict[str, Any]


def to_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Copies a tree to the host, naming each leaf by its path. A key becomes its raw words."""
    leaves = named(cluster.local(tree)).items()
    return {name: np.array(data.on_host(leaf), order="C") for name, leaf in leaves}


def from_arrays(arrays: dict[str, np.ndarray], like: T) -> T:
    """Undoes the `to_arrays` of any release. Arrays named `params.*` are the weights."""
    weights = {k.removeprefix("params."): v for k, v in arrays.items() if k.startswith("params.")}
    # Orbax cannot store an empty array, and none is needed.
    empty = {name: np.zeros(x.shape, x.dtype) for name, x in named(like).items() if not x.size}
    try:
        return migrate_state(arrays | empty, like, weights)
    except ValueError as error:
        cause = str(error).split(". ")[0].replace("like", "this model")
        raise UserError(f"The stored arrays are of another model or optimizer: {cause}.") from error


def checksum(arrays: dict[str, np.ndarray], notes: Any = None) -> str:
    """Returns a checksum of named arrays and of JSON values."""
    text = json.dumps([{name: x.shape for name, x in arrays.items()}, notes], sort_keys=True)
    return f"{data.fingerprint(arrays)}{zlib.crc32(text.encode()):08x}"


@contextmanager
def _manager(run: Path) -> Iterator[tuple[Any, Any]]:
    import orbax.checkpoint as ocp  # Slow to import, and a comparison seldom needs it.

    directory = (run / "checkpoints").resolve()
    directory.mkdir(exist_ok=True)
    options = ocp.CheckpointManagerOptions(
        # Orbax writes under a temporary name, renames, and only then deletes the older one.
        preservation_policy=ocp.checkpoint_managers.LatestN(1),
        cleanup_tmp_directories=True,
        create=False,
        enable_async_checkpointing=False,
        multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
    )
    # Orbax finds the pieces of its OCDBT format by a glob, and loses them if a path has brackets.
    state, progress = ocp.PyTreeCheckpointHandler(use_ocdbt=False), ocp.JsonCheckpointHandler()
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for kind in ocp.args.PyTreeSave, ocp.args.PyTreeRestore:
        registry.add("state", kind, state)
    for kind in ocp.args.JsonSave, ocp.args.JsonRestore:
        registry.add("progress", kind, progress)
    with ocp.CheckpointManager(directory, options=options, handler_registry=registry) as manager:
        yield manager, ocp.args


def save(run: Path, step: int, checkpoint: Checkpoint) -> None:
    """Makes this the run's checkpoint."""
    arrays = {name: array for name, array in checkpoint.arrays.items() if array.size}
    progress = {"format_version": folder.FORMAT_VERSION} | checkpoint.progress
    progress["checksum"] = checksum(arrays, checkpoint.progress)
    with folder.writing(run / "checkpoints"):
        _check_room(run, sum(array.nbytes + _OVERHEAD for array in arrays.values()))
        with _manager(run) as (manager, args):
            items = args.Composite(state=args.PyTreeSave(arrays), progress=args.JsonSave(progress))
            try:
                manager.save(step, args=items)
            except ValueError as error:  # TensorStore's type for every failure.
                raise OSError(0, str(error).partition(" [")[0]) from error


def _check_room(run: Path, size: int) -> None:
    """Tries the disk first, because Orbax meets a full one with a traceback from every thread."""
    if hasattr(os, "posix_fallocate"):
        with tempfile.TemporaryFile(dir=run) as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise


def restore(run: Path) -> Checkpoint | None:
    """Returns the run's latest whole checkpoint, or None if it has none."""
    if not (run / "checkpoints").exists():
        return None
    remedy = f"Copy it again, or delete {run / 'checkpoints'} to start that run afresh."
    try:
        with _manager(run) as (manager, args):
            if manager.latest_step() is None:
                return None
            items = args.Composite(state=args.PyTreeRestore(), progress=args.JsonRestore())
            stored = manager.restore(manager.latest_step(), args=items)
        arrays, progress = jax.tree.map(np.asarray, stored["state"]), dict(stored["progress"])
    except Exception as error:  # Orbax and TensorStore raise many types, plain Exception too.
        cause = type(error).__name__
        raise Damaged(f"The checkpoint in {run} cannot be read ({cause}). {remedy}") from error
    version = folder.check_version(run / "checkpoints", progress.pop("format_version", None))
    if progress.pop("checksum", None) != checksum(arrays, progress) and version > 1:
        raise Damaged(f"The checkpoint in {run} is damaged: its checksum is wrong. {remedy}")
    return Checkpoint(arrays, progress)


def discard(run: Path) -> None:
    """Deletes the run's checkpoint, in such a way that a kill never leaves half of one."""
    checkpoints, discarded = run / "checkpoints", run / ".discarded"
    shutil.rmtree(discarded, ignore_errors=True)
    if checkpoints.exists():
        with folder.writing(checkpoints):
            shutil.rmtree(checkpoints.rename(discarded))
