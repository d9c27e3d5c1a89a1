"""Orbax checkpoints. The leader alone reads and writes them, so machines need share no disk."""

import logging
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from optax_ts._migration import migrate_state, named
from optax_ts.training import cluster, folder
from optax_ts.training.errors import UserError

T = TypeVar("T")

# Orbax warns at every save that it has no OCDBT files to merge, although it was told to write none.
logging.getLogger("absl").addFilter(lambda record: "merge of OCDBT" not in record.getMessage())


class Checkpoint(NamedTuple):
    """A state as named arrays, and the run's progress as JSON."""

    arrays: dict[str, np.ndarray]
    progress: dict[str, Any]


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Copies a tree to the host, naming each leaf by its path. A key becomes its raw words."""
    return {
        name: np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf, order="C")
        for name, leaf in named(cluster.local(tree)).items()
    }


def from_arrays(arrays: dict[str, np.ndarray], like: T) -> T:
    """Undoes the `to_arrays` of any release. Arrays named `params.*` are the weights."""
    weights = {k.removeprefix("params."): v for k, v in arrays.items() if k.startswith("params.")}
    return migrate_state(arrays, like, weights)


def _manager(run: Path) -> ocp.CheckpointManager:
    directory = (run / "checkpoints").resolve()
    directory.mkdir(exist_ok=True)
    options = ocp.CheckpointManagerOptions(
        # Orbax writes under a temporary name, renames, and only then deletes the older one.
        max_to_keep=1,
        cleanup_tmp_directories=True,
        create=False,
        enable_async_checkpointing=False,
        multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
    )
    # Orbax finds the pieces of its OCDBT format by a glob, and loses them if a path has brackets.
    handlers = {
        "state": ocp.PyTreeCheckpointHandler(use_ocdbt=False),
        "progress": ocp.JsonCheckpointHandler(),
    }
    return ocp.CheckpointManager(directory, options=options, item_handlers=handlers)


def save(run: Path, step: int, checkpoint: Checkpoint) -> None:
    """Makes this the run's checkpoint."""
    items = ocp.args.Composite(
        state=ocp.args.PyTreeSave(checkpoint.arrays),
        progress=ocp.args.JsonSave({"format_version": folder.FORMAT_VERSION} | checkpoint.progress),
    )
    with _manager(run) as manager:
        manager.save(step, args=items)


def restore(run: Path) -> Checkpoint | None:
    """Returns the run's latest whole checkpoint, or None if it has none."""
    items = ocp.args.Composite(state=ocp.args.PyTreeRestore(), progress=ocp.args.JsonRestore())
    try:
        with _manager(run) as manager:
            if manager.latest_step() is None:
                return None
            stored = manager.restore(manager.latest_step(), args=items)
    except (
        Exception
    ) as error:  # Orbax and TensorStore raise many types, plain Exception among them.
        raise UserError(
            f"The checkpoint in {run} cannot be read ({type(error).__name__}). Copy it again, "
            f"or delete {run / 'checkpoints'} to start that run afresh."
        ) from error
    progress = dict(stored["progress"])
    folder.check_version(run / "checkpoints", progress.pop("format_version", None))
    return Checkpoint(stored["state"], progress)
