"""The files that a training run leaves, and the way back from them to a model."""

import json
from pathlib import Path
from typing import Any

import safetensors.numpy
from flax import nnx
from matplotlib.figure import Figure

from optax_ts.training import checkpoints, folder, learner, task
from optax_ts.training.config import TaskConfig
from optax_ts.training.errors import UserError

Metrics = dict[str, Any]


def _line(metrics: Metrics) -> bytes:
    return json.dumps(metrics, allow_nan=False).encode() + b"\n"


def restart_metrics(run: Path, history: list[Metrics]) -> None:
    """Makes metrics.jsonl hold just the epochs that the checkpoint has seen."""
    folder.write(run / "metrics.jsonl", b"".join(map(_line, history)))


def append_metrics(run: Path, metrics: Metrics) -> None:
    """Adds one epoch to metrics.jsonl."""
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(_line(metrics))


def write_final(run: Path, state: learner.State, history: list[Metrics], summary: Metrics) -> None:
    """Writes the weights, the curves and, last of all, summary.json."""
    weights = checkpoints.to_arrays(state.params) | checkpoints.to_arrays(state.others)
    folder.write(run / "weights.safetensors", safetensors.numpy.save(weights))
    title = f"{summary['model']} on {summary['dataset']}, {summary['optimizer']}"
    folder.write_figure(run / "curves.png", _curves(history, title))
    folder.write_json(run / "summary.json", summary)


def _curves(history: list[Metrics], title: str) -> Figure:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title)
    epochs = [row["epoch"] for row in history]
    for axes, measure in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for split in "train", "test":
            axes.plot(epochs, [row[f"{split}_{measure}"] for row in history], ".-", label=split)
        axes.set(xlabel="epoch", ylabel=measure)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def load_model(run: Path | str) -> nnx.Module:
    """Returns the network that a finished run trained, ready to evaluate."""
    path = Path(run, "weights.safetensors")
    stored = folder.read_config(Path(run))
    if stored is None or not path.is_file():
        raise UserError(f"{run} holds no finished run. Give the --out folder of `optax-ts train`.")
    shape = {name: stored["settings"][name] for name in ("dataset", "model", "width", "precision")}
    model = task.make_model(TaskConfig(**shape), seed=0)
    weights = safetensors.numpy.load_file(path)
    model.eval()
    blank = nnx.to_pure_dict(nnx.state(model))
    return nnx.merge(nnx.graphdef(model), checkpoints.from_arrays(weights, blank))
