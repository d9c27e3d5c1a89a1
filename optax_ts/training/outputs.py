"""The metrics, weights and pictures that a training run writes."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from optax_ts.training import checkpoints, folder
from optax_ts.training.learner import State

Metrics = dict[str, Any]

_PLOTTED_LEAVES = 5


def _line(metrics: Metrics) -> bytes:
    return json.dumps(metrics, allow_nan=False).encode() + b"\n"


def restart_metrics(run: Path, history: list[Metrics]) -> None:
    """Makes metrics.jsonl hold just the epochs that the checkpoint has seen."""
    folder.write(run / "metrics.jsonl", b"".join(map(_line, history)))


def append_metrics(run: Path, metrics: Metrics) -> None:
    """Adds one epoch to metrics.jsonl."""
    with folder.writing(path := run / "metrics.jsonl"), path.open("ab") as file:
        file.write(_line(metrics))


@contextlib.contextmanager
def tensorboard(run: Path, history: list[Metrics]) -> Iterator[Callable[[Metrics], None]]:
    """Logs anew the epochs that the checkpoint has seen, and gives a function to log another."""
    from tensorboardX import SummaryWriter

    def log(metrics: Metrics) -> None:
        for name, value in metrics.items():
            if name not in ("epoch", "step") and value is not None:
                writer.add_scalar(name.replace("_", "/", 1), value, metrics["step"])
        writer.flush()

    with folder.writing(logs := run / "tensorboard"):
        for stale in logs.glob("events.out.tfevents.*"):
            stale.unlink()
        writer = SummaryWriter(str(logs.resolve()))
    with writer:
        for metrics in history:
            log(metrics)
        yield log


def write_final(run: Path, state: State, history: list[Metrics], summary: Metrics) -> None:
    """Writes the weights, the curves and, last of all, summary.json."""
    weights = checkpoints.to_arrays(state.params) | checkpoints.to_arrays(state.others)
    content = safetensors.numpy.save(weights, {"checksum": checkpoints.checksum(weights)})
    folder.write(run / "weights.safetensors", content)
    task = f"{summary['model']} on {summary['dataset']}, " if summary["model"] else ""
    folder.write_figure(run / "curves.png", _curves(history, task + (summary["optimizer"] or "")))
    write_diagnosis(run, history)
    folder.write_json(run / "summary.json", summary)


def write_diagnosis(run: Path, history: list[Metrics]) -> None:
    """Plots what `diagnose` has added to the metrics, if anything."""
    if figure := _diagnosis(history):
        folder.write_figure(run / "diagnosis.png", figure)


def _curves(history: list[Metrics], title: str) -> Any:
    from matplotlib.figure import Figure  # Slow to import, and the first step need not wait.

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title)
    measures = [name.removeprefix("test_") for name in history[0] if name.startswith("test_")]
    for axes, measure in zip(
        figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True
    ):
        for name in filter(history[0].__contains__, (f"train_{measure}", f"test_{measure}")):
            points = np.array([(row["step"], row[name]) for row in history], float)
            axes.plot(*points.T, ".-", label=name.partition("_")[0])
        axes.set(xlabel="step", ylabel=measure)
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def _diagnosis(history: list[Metrics]) -> Any:
    """Returns a figure of what `Examiner.figures` has added to the metrics, if anything."""
    series: dict[str, list[tuple[int, float]]] = {}
    for row in history:
        for name, value in row.items():
            if name.startswith(("stability_", "reflection_")) and value is not None:
                series.setdefault(name, []).append((row["step"], value))
    if not series:
        return None
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    labels = {
        "stability_ratio": "the sharpest step over its limit",
        "stability_overshoot": "the step over the longest that lowers the loss",
    }
    left.axhline(1, color="black", linewidth=1, label="the edge")
    for name, label in labels.items():
        if points := series.pop(name, None):
            left.plot(*zip(*points, strict=True), ".-", label=label)
    by_bounce = sorted(series, key=lambda name: min(value for _, value in series[name]))
    for place, name in enumerate(by_bounce):
        # A dollar sign would start a formula, and a leading underscore would hide the label.
        label = " " + name.removeprefix("reflection_").replace("$", r"\$")
        style = {"label": label} if place < _PLOTTED_LEAVES else {"color": "0.8", "zorder": 1}
        right.plot(*zip(*series[name], strict=True), ".-", **style)
    left.set(xlabel="step", ylabel="ratio", ylim=(0, None))
    right.set(xlabel="step", ylabel="reflection coefficient; -1 is bouncing", ylim=(-1.05, 1.05))
    for axes in left, right:
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    return figure
