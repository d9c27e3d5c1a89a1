"""The way back from the files of a finished run to its model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors

from optax_ts import _leaves
from optax_ts.training import catalogue, checkpoints, data, folder, frameworks, models
from optax_ts.training.checks import check
from optax_ts.training.errors import UserError

_PREDICTED_AT_ONCE = 256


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
        facts = _image_facts(run, settings["dataset"])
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


def _image_facts(run: Path, dataset: str) -> dict[str, Any]:
    """Returns the classes and the shape of a run's images, and in format 2 their preparation."""
    path = run / "summary.json"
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

    run = check("run", run)
    model, facts = load_model(run), _image_facts(Path(run), finished_settings(Path(run))["dataset"])
    files, scale = [check("data", path) for path in paths], model.pixels()[0]
    chances_of = jax.jit(lambda model, pixels: jax.nn.softmax(model(pixels)))
    for start in range(0, len(files), _PREDICTED_AT_ONCE):
        pixels = images.read(files[start : start + _PREDICTED_AT_ONCE], tuple(facts["image_shape"]))
        # White is 255 in a file, and 16 in the digits.
        stored = np.round(pixels / (255 * scale)).astype(np.uint8)
        for chances in np.asarray(chances_of(model, stored)):
            yield facts["classes"][chances.argmax()], float(chances.max())
