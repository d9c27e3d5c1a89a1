"""The files that a training run leaves, and the way back from them to a model."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from optax_ts import _leaves
from optax_ts.training import catalogue, checkpoints, data, diagnosing, folder, frameworks, models
from optax_ts.training.checks import check
from optax_ts.training.errors import UserError
from optax_ts.training.learner import State

Metrics = dict[str, Any]

_PREDICTED_AT_ONCE = 256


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
    if figure := diagnosing.picture(history):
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


def finished_settings(run: Path) -> dict[str, Any]:
    """Returns the settings of a finished training run, with the places of its data."""
    stored = folder.read_config(run)
    if stored is None or not (run / "weights.safetensors").is_file():
        raise UserError(f"{run} holds no finished run. Give the `out` folder of a training run.")
    return {name: stored.get(name) for name in ("data", "data_dir")} | stored["settings"]


def read_weights(run: Path) -> dict[str, np.ndarray]:
    """Returns a finished run's weights and other arrays, by their paths in the model."""
    finished_settings(run)
    path = run / "weights.safetensors"
    with (
        contextlib.suppress(safetensors.SafetensorError),
        safetensors.safe_open(path, "np") as file,
    ):
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        # Format 1 has no checksum.
        if (file.metadata() or {}).get("checksum") in (None, checkpoints.checksum(weights)):
            return weights
    raise checkpoints.Damaged(
        f"{path} is damaged. Delete it, and resume the run to write it again from its checkpoint."
    )


def variables_from(weights: dict[str, np.ndarray], like: tuple[Any, Any]) -> tuple[Any, Any]:
    """Returns what `read_weights` gave, as the two parts of a model."""
    trained = _leaves.named(like[0])
    named = {f"{int(name not in trained)}.{name}".rstrip("."): x for name, x in weights.items()}
    return checkpoints.from_arrays(named, like)


def load_model(run: Path | str, like: Any = None) -> Any:
    """Returns the model that a finished run trained, ready to evaluate.

    One of our networks takes images as they are stored, in integers, and prepares them as the run
    did. It takes floats to be prepared already.

    Args:
        run: The run's folder.
        like: For a run on a `Task` of your own, any model from its `make_model`.
    """
    run = check("run", run)
    settings = finished_settings(run)
    if like is None:
        if not settings.get("model"):
            raise UserError(f"{run} trained a model of your own. Pass one like it as `like`.")
        facts = _image_facts(run)
        like = models.build(
            settings["model"],
            tuple(facts["image_shape"]),
            width=settings["width"],
            dtype=settings["precision"],
            num_classes=len(facts["classes"]),
        )
        like.pixels = _pixels(settings, facts)
    form = frameworks.form_of(like)
    return form.merge(*variables_from(read_weights(run), form.split(like)), training=False)


def _image_facts(run: Path) -> dict[str, Any]:
    """Returns the classes and the shape of a run's images, and in format 2 their preparation."""
    path, dataset = run / "summary.json", finished_settings(run)["dataset"]
    if path.exists() and "classes" in (summary := folder.read_json(path)):
        return summary
    if dataset not in data.CLASSES:
        raise UserError(f"{path} is missing. Resume the run to write it again.")
    return {
        "classes": data.CLASSES[dataset],
        "image_shape": catalogue.DATASETS[dataset].image_shape,
    }


def _pixels(settings: dict[str, Any], facts: dict[str, Any]) -> Callable[[], tuple[Any, Any]]:
    @functools.cache
    def pixels() -> tuple[Any, Any]:
        if "pixel_mean" in facts:
            mean = np.array(facts["pixel_mean"], np.float32).reshape(1, 1, 1, -1)
            return np.float32(facts["pixel_scale"]), mean
        # Format 1 did not store the mean, so it is taken from the data again when first needed.
        return data.load(settings["dataset"], settings["data_dir"], settings["train_size"])[0][2:]

    return pixels


def predict(run: Path | str, paths: Sequence[Path | str]) -> Iterator[tuple[str, float]]:
    """Yields the most likely class of each image file, with its probability."""
    from optax_ts.training import images

    model, facts = load_model(run), _image_facts(check("run", run))
    files, scale = [check("data", path) for path in paths], model.pixels()[0]
    chances_of = jax.jit(lambda model, pixels: jax.nn.softmax(model(pixels)))
    for start in range(0, len(files), _PREDICTED_AT_ONCE):
        pixels = images.read(files[start : start + _PREDICTED_AT_ONCE], tuple(facts["image_shape"]))
        # White is 255 in a file, and 16 in the digits.
        stored = np.round(pixels / (255 * scale)).astype(np.uint8)
        for chances in np.asarray(chances_of(model, stored)):
            yield facts["classes"][chances.argmax()], float(chances.max())
