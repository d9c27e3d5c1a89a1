"""A run's folder: using it, going further from it, and finding it edited, damaged or full."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from optax_ts.training import cli, data, memory, models
from optax_ts.training.config import TrainConfig
from optax_ts.training.errors import UserError
from optax_ts.training.results import load_model
from optax_ts.training.run import train

OPTIONS = {"epochs": 6, "devices": 1, "checkpoint_seconds": 0}


def command(*words):
    return cli.main(list(map(str, words)))


def summary(run):
    return json.loads((run / "summary.json").read_text())


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    def stop(metrics):
        if metrics["epoch"] == 3:
            raise KeyboardInterrupt

    folder = tmp_path_factory.mktemp("runs")
    train(TrainConfig(out=folder / "finished", **OPTIONS))
    with pytest.raises(KeyboardInterrupt):
        train(TrainConfig(out=folder / "stopped", **OPTIONS), callback=stop)
    return folder


@pytest.fixture
def finished(originals, tmp_path):
    return shutil.copytree(originals / "finished", tmp_path / "finished")


@pytest.fixture
def stopped(originals, tmp_path):
    return shutil.copytree(originals / "stopped", tmp_path / "stopped")


def refusal(capsys, *words):
    assert command(*words) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_stored_pixels_go_straight_into_a_loaded_model(finished):
    test_set, model = data.load("digits")[1], load_model(finished)
    np.testing.assert_allclose(
        model(test_set.inputs), model(test_set.batch(slice(None))[0]), atol=1e-5
    )
    with pytest.raises(UserError, match="only a network from load_model"):
        models.build("mlp", (8, 8, 1))(test_set.inputs)


def test_predict_names_the_class_of_each_file(finished, tmp_path, capsys):
    test_set, paths = data.load("digits")[1], [tmp_path / f"{i}.PNG" for i in range(20)]
    for path, image in zip(paths, test_set.inputs, strict=False):
        Image.fromarray(np.uint8(np.round(image[..., 0] / 16 * 255))).convert("RGB").save(
            path, "png"
        )
    assert command("predict", finished, *paths) == 0
    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    expected = load_model(finished)(test_set.inputs[:20]).argmax(-1)
    assert [row[:2] for row in rows] == [
        [str(p), str(x)] for p, x in zip(paths, expected, strict=True)
    ]
    assert "missing.png" in refusal(capsys, "predict", finished, tmp_path / "missing.png")


@pytest.mark.long
def test_a_folder_of_images_is_learned_predicted_and_taken_further(tmp_path, capsys):
    random, colours = np.random.default_rng(0), {"red": 0, "green": 1, "blue": 2}
    for name, channel in colours.items():
        (tmp_path / "images" / name).mkdir(parents=True)
        for i in range(15):
            pixels = random.integers(0, 150, (20 + i, 30, 3), np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(tmp_path / "images" / name / f"{i}.jpg")
    (tmp_path / "images" / ".DS_Store").touch()
    options = "--image-size", 12, "--width", 0.2, "--epochs", 10
    assert command("train", "--data", tmp_path / "images", *options, "--out", tmp_path / "a") == 0
    assert summary(tmp_path / "a")["classes"] == sorted(colours)
    assert summary(tmp_path / "a")["test_accuracy"] == 1
    capsys.readouterr()
    assert (
        command("predict", tmp_path / "a", *(tmp_path / "images" / x / "0.jpg" for x in colours))
        == 0
    )
    assert [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()] == list(colours)

    assert (
        command("train", "--start-from", tmp_path / "a", "--epochs", 1, "--out", tmp_path / "b")
        == 0
    )
    assert summary(tmp_path / "b")["train_accuracy"] > 0.9


def test_a_finished_run_goes_further_from_its_weights(finished, tmp_path, capsys):
    out, slowly = tmp_path / "further", ("--learning-rate", 1e-9, "--epochs", 1, "--devices", 1)
    assert command("train", "--start-from", finished, *slowly, "--out", out) == 0
    assert summary(out)["test_loss"] == pytest.approx(summary(finished)["test_loss"], rel=1e-4)
    wider = "--start-from", finished, "--width", 2, "--out", tmp_path / "wider"
    assert "another model" in refusal(capsys, "train", *wider)
    assert not (tmp_path / "wider").exists()

    shutil.rmtree(finished)
    (out / "summary.json").unlink()
    assert command("train", "--resume", "--out", out) == 0


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["params.second.kernel", "optimizer.prev_step.first.kernel"])
def test_a_flipped_bit_in_a_checkpoint_is_refused_and_spoils_nothing(
    finished, stopped, name, capsys
):
    weights = (finished / "weights.safetensors").read_bytes()
    for run in finished, stopped:
        flip_a_bit(next(run.glob(f"checkpoints/*/state/{name}/0.0")))
        assert "checkpoint" in refusal(capsys, "train", "--resume", "--out", run)
    assert (finished / "weights.safetensors").read_bytes() == weights
    assert not (stopped / "weights.safetensors").exists()


def test_a_flipped_bit_in_the_weights_is_refused_and_the_remedy_works(finished):
    weights = (path := finished / "weights.safetensors").read_bytes()
    flip_a_bit(path)
    with pytest.raises(UserError, match=r"is damaged\. Delete it, and resume"):
        load_model(finished)
    path.unlink()
    assert command("train", "--resume", "--out", finished) == 0
    assert path.read_bytes() == weights


def edit(run, old, new):
    text = (run / "config.json").read_text()
    assert old in text
    (run / "config.json").write_text(text.replace(old, new), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"seed": 0', '"seed": 0.0'),
        ('"epochs": 6', '"epochs": "6"'),
        ('"width": 1.0', '"width": 1'),
        ('"format_version": 2', '"format_version": "2"'),
        ('"model": "mlp"', '"model": "MLP"'),
    ],
)
def test_a_config_saved_another_way_gives_the_same_run(finished, stopped, old, new):
    edit(stopped, old, new)
    assert command("train", "--resume", "--out", stopped) == 0
    ours, theirs = ((run / "weights.safetensors").read_bytes() for run in (stopped, finished))
    assert ours == theirs


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"width": 1.0', '"width": "N/A"', "config.json: width=N/A is not a number"),
        ('"seed": 0', '"seed": 0.5', "seed=0.5 is not a whole number"),
        ('"\n }\n}', '",\n }\n}', "config.json is not JSON at line"),
        ('"learning_rate": 0.1', '"learning_rate": 0.01', "learning_rate was 0.1 and is now 0.01"),
        ('"epochs": 6', '"epochs": 60', "edited since the checkpoint: epochs was 6 and is now 60"),
    ],
)
def test_a_config_that_cannot_be_followed_is_named(stopped, old, new, message, capsys):
    edit(stopped, old, new)
    assert message in refusal(capsys, "train", "--resume", "--out", stopped)


def test_a_backslash_in_the_folder_is_refused(tmp_path, capsys):
    assert "has a backslash" in refusal(capsys, "train", "--out", tmp_path / "runs\\a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("limit", [300, 700, 20_000], ids=["at once", "metrics", "checkpoint"])
def test_a_disk_that_fills_gets_one_line_and_loses_nothing(finished, stopped, limit, capsys):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert (
        command("train", "--resume", "--out", shutil.copytree(stopped, stopped.with_name("warm")))
        == 0
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        line = refusal(capsys, "train", "--resume", "--out", stopped)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "Cannot write" in line
    assert command("train", "--resume", "--out", stopped) == 0
    ours, theirs = ((run / "weights.safetensors").read_bytes() for run in (stopped, finished))
    assert ours == theirs


def test_a_model_too_large_for_memory_gets_one_line(tmp_path, capsys, monkeypatch):
    with pytest.raises(UserError, match="Memory ran out"), memory.within_memory():
        jnp.ones((2**25, 2**25)).block_until_ready()
    monkeypatch.setattr(memory.os, "sysconf", lambda name: 512)
    assert "GB of memory or more" in refusal(capsys, "train", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
