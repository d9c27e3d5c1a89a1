"""Claiming a training run's folder, and finding what the run starts from. Only the leader does."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from optax_ts.training import checkpoints, folder, results
from optax_ts.training.errors import UserError
from optax_ts.training.plan import Plan


class Found(NamedTuple):
    """A claimed folder, with at most one thing to go on from. It can be sent between processes.

    Attributes:
        out: The folder.
        summary: That of the run, if it is finished.
        arrays: The state in its checkpoint.
        progress: The rest of that checkpoint.
        weights: Those of the run in `start_from`.
    """

    out: str
    summary: dict[str, Any] | None = None
    arrays: dict[str, Any] | None = None
    progress: dict[str, Any] | None = None
    weights: dict[str, Any] | None = None


def open_folder(plan: Plan, held: contextlib.ExitStack) -> Found:
    """Holds the run's folder until `held` closes."""
    config, settings = plan.config, plan.settings
    name = f"{settings['dataset']}-{settings['model']}" if settings["model"] else "task"
    out = config.out or folder.new_folder(name)
    # Before the folder is claimed, so that a fault in the earlier run leaves no new one.
    weights = None
    if config.start_from and not (config.resume and any(out.glob("checkpoints/*[0-9]"))):
        weights = results.read_weights(config.start_from)
        results.variables_from(weights, plan.program.engine.learner.variables(config.seed))

    places = {"data": config.data, "data_dir": config.data_dir}
    extra = {name: place and str(place.absolute()) for name, place in places.items()}
    kept = "devices", "checkpoint_seconds", "tensorboard", "diagnose"
    extra |= {name: getattr(config, name) for name in kept}
    hashes, resume = plan.fingerprints(), config.resume
    claim = folder.claim(out, "train", settings, resume=resume, fingerprints=hashes, extra=extra)
    if not held.enter_context(claim):
        print(f"Other libraries wrote {out}, so a change to the task would go unnoticed.")
    if saved := checkpoints.restore(out) if resume else None:
        _check_unedited(out, settings, saved.progress)
    if resume and (out / "summary.json").exists() and (out / "weights.safetensors").exists():
        results.read_weights(out)  # Nothing is written again, but damage must not go unreported.
        return Found(str(out), summary=folder.read_json(out / "summary.json"))
    return Found(str(out), None, *saved) if saved else Found(str(out), weights=weights)


def _check_unedited(out: Path, settings: dict[str, Any], progress: dict[str, Any]) -> None:
    """Refuses settings that match config.json and not the checkpoint."""
    # A checkpoint of format 1 records only the rate.
    rate = (
        {} if settings["learning_rate"] == "auto" else {"learning_rate": progress["learning_rate"]}
    )
    if changes := folder.differences(progress.get("settings", settings | rate), settings):
        raise UserError(
            f"{out / 'config.json'} has been edited since the checkpoint: {changes}. "
            "Undo that. For other options, finish the run and give it as `start_from`."
        )
