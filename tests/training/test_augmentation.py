"""Augmentation, label smoothing and averaging, and the defaults that fast-cnn brings."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from optax_ts.training import augmentation, cli, data
from optax_ts.training.config import TrainConfig
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner
from optax_ts.training.results import load_model
from optax_ts.training.task import Task


def linear(seed):
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), nnx.Linear(64, 8, rngs=nnx.Rngs(seed)))


PAIR = np.tile(np.arange(8.0, dtype="f")[:, None], (8, 8, 1, 1)), np.arange(8)


def test_two_epochs_show_every_image_both_ways_round():
    task = Task(linear, PAIR, PAIR, augment="alternating").checked()
    learner = Learner(task, batch_size=4, epochs=2)
    state, seen = learner.start(optax.sgd(0.1), learner.variables(0), 0), set()
    for step in range(4):
        state = state._replace(step=jnp.int32(step))
        (images, labels), _ = learner.draw(state, task.train, learner.shuffle(state.key, step))
        seen |= set(zip(labels.tolist(), images[:, 0, 0, 0].tolist(), strict=True))
    assert seen == {(label, corner) for label in range(8) for corner in (0, 7)}


def test_small_shifts_reach_two_pixels_of_32_and_reflect_at_the_edge():
    ramp = jnp.broadcast_to(jnp.arange(32.0)[:, None], (200, 32, 32, 1))
    shifted = augmentation.flip_in_turn(jax.random.key(0), ramp, jnp.zeros(200, int))
    assert set(shifted[:, 9, 9, 0].tolist()) == {7, 8, 9, 10, 11}
    assert set(shifted[:, 0, -1, 0].tolist()) == {29, 30, 31}


def test_the_views_are_three_shifts_along_the_diagonal_and_their_mirrors():
    image = jnp.arange(25.0).reshape(1, 5, 5, 1)
    assert augmentation.views(image)[:, 0, 2, 1, 0].tolist() == [11, 5, 17, 13, 7, 19]


def test_a_runs_options_override_those_of_a_task_only_where_they_are_given():
    task = Task(linear, PAIR, PAIR, augment="alternating", label_smoothing=0.2)
    assert task.under(None, None)[-2:] == task.under(True, None)[-2:] == ("alternating", 0.2)
    assert task.under(False, 0)[-2:] == (False, 0)


def test_smoothing_is_that_of_optax_and_leaves_the_test_loss_alone():
    learner = Learner(Task(linear, PAIR, PAIR, label_smoothing=0.3).checked(), epochs=1)
    variables, logits, labels = learner.variables(0), linear(0)(PAIR[0]), jnp.eye(8)
    smooth = optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, 0.3)).mean()
    assert learner.mere_loss(*variables, PAIR, jax.random.key(0)) == pytest.approx(
        float(smooth), rel=1e-5
    )
    scored = learner.score(*variables, jax.device_put(learner.task.test))["loss"]
    plain = optax.softmax_cross_entropy(logits, labels).sum()
    assert scored == pytest.approx(float(plain), rel=1e-5)
    with pytest.raises(UserError, match="does not apply"):
        Task(linear, PAIR, PAIR, loss=sum, label_smoothing=0.3).checked()


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (True, 0.2)),
        ({"augment": False, "label_smoothing": 0}, (False, 0)),
        ({"dataset": "digits"}, (False, 0.2)),
        ({"model": "vgg16"}, (False, None)),
    ],
)
def test_fast_cnn_brings_defaults_that_give_way_to_options(given, expected):
    config = TrainConfig(**{"dataset": "cifar10", "model": "fast-cnn"} | given)
    assert config.checked().resolved()[-2:] == expected


@pytest.mark.long
def test_a_run_reports_the_average_over_views_and_keeps_its_whitening(tmp_path):
    options = "train --model fast-cnn --width 0.1 --epochs 2 --devices 1 --augment --out"
    assert cli.main([*options.split(), str(tmp_path)]) == 0
    summary, model = json.loads((tmp_path / "summary.json").read_text()), load_model(tmp_path)
    images, labels = data.load("digits")[1].batch(slice(None))
    logits = np.stack([model(view) for view in augmentation.views(images)])
    assert summary["test_accuracy"] == pytest.approx(np.mean(logits[0].argmax(-1) == labels))
    averaged = np.mean(logits.mean(0).argmax(-1) == labels)
    assert summary["averaged_test_accuracy"] == pytest.approx(averaged)
    assert cli.main(["train", "--resume", "--out", str(tmp_path)]) == 0
    assert cli.main(["train", "--resume", "--no-augment", "--out", str(tmp_path)]) == 1


@pytest.mark.long
def test_a_further_run_keeps_the_flips_off(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
    np.savez(tmp_path / "own.npz", images=images, labels=np.arange(40) % 2)
    first, second = (["--epochs", "1", "--devices", "1", "--out", tmp_path / x] for x in "ab")
    first += ["--data", tmp_path / "own.npz", "--model", "fast-cnn", "--width", "0.1"]
    for options in [*first, "--no-augment"], [*second, "--start-from", tmp_path / "a"]:
        assert cli.main(["train", *map(str, options)]) == 0
    assert json.loads((tmp_path / "b/config.json").read_text())["settings"]["augment"] is False
