"""`--diagnose`, the advice after a divergence, and `--learning-rate auto`."""

import json
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_ts.training import cli
from optax_ts.training.config import TrainConfig
from optax_ts.training.diagnosing import Onset
from optax_ts.training.errors import UserError
from optax_ts.training.run import Diverged, train
from optax_ts.training.task import Task


def command(out, *options):
    return cli.main(["train", "--devices", "1", "--out", str(out), *map(str, options)])


def summary(run):
    return json.loads((run / "summary.json").read_text())


def bowl(sharpest):
    def loss(weights, batch):
        return batch.mean() * (weights["flat"] ** 2 / 100 + weights["sharp"] ** 2) * sharpest / 2

    rows = np.ones(4, np.float32)
    return Task(lambda _: {"flat": jnp.ones(()), "sharp": jnp.ones(())}, rows, rows, loss)


def test_diagnosing_adds_both_figures_and_changes_no_weight(tmp_path):
    for name, options in ("plain", ()), ("watched", ("--diagnose", "--tensorboard")):
        assert command(tmp_path / name, "--epochs", 8, *options) == 0
    plain, watched = ((tmp_path / x / "weights.safetensors") for x in ("plain", "watched"))
    assert plain.read_bytes() == watched.read_bytes()
    assert (tmp_path / "watched/diagnosis.png").read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "plain/diagnosis.png").exists()
    rows = list(map(json.loads, (tmp_path / "watched/metrics.jsonl").read_text().splitlines()))
    ratios = [row["stability_ratio"] for row in rows if "stability_ratio" in row]
    assert len(ratios) >= 3
    assert 0 < ratios[-1] < ratios[0] < 1
    assert all(sum(name.startswith("reflection_") for name in row) >= 4 for row in rows)


def test_a_run_can_be_resumed_with_diagnosing_turned_on(tmp_path):
    def stop(metrics):
        raise KeyboardInterrupt

    options = {"steps": 40, "devices": 1, "out": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        train(TrainConfig(**options), bowl(10), optimizer=optax.sgd(0.19), callback=stop)
    rows, again = [], TrainConfig(**options, resume=True, diagnose=True)
    train(again, bowl(10), optimizer=optax.sgd(0.19), callback=rows.append)
    assert rows[0]["step"] == 8
    assert (rows[0]["reflection_sharp"], rows[0]["reflection_flat"]) == pytest.approx((-1, 1), 0.01)
    ratios = [row["stability_ratio"] for row in rows if "stability_ratio" in row]
    assert ratios == pytest.approx([0.95] * 3, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        "--learning-rate 1e12",
        "--learning-rate 3e4 --optimizer momentum",
        pytest.param("--learning-rate 1e4 --optimizer muon", marks=pytest.mark.long),
    ],
)
def test_a_run_that_diverges_names_a_layer_and_a_rate_that_works(options, tmp_path, capsys):
    assert command(tmp_path / "first", "--epochs", 10, *options.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(r" step \d+\. At the last good step.*\.kernel", line)
    assert not (tmp_path / "first/summary.json").exists()
    advice = "--learning-rate " + re.search(r"a learning rate of (\S+)\.", line)[1]
    assert command(tmp_path / "second", "--epochs", 10, *f"{options} {advice}".split()) == 0
    assert summary(tmp_path / "second")["test_accuracy"] > 0.9


def test_the_advice_allows_for_the_warm_up(tmp_path, capsys):
    config = TrainConfig(steps=4000, learning_rate=1.0, devices=1, out=tmp_path)
    with pytest.raises(Diverged, match=r"sharp was at 2\.\d+ times its limit.*rate of 0.01"):
        train(config, bowl(10), optimizer=lambda rate: optax.sgd(rate))
    assert "The edge is at a rate of 0.2," in capsys.readouterr().out


def test_a_blow_up_that_stays_finite_is_traced_back_past_the_checkpoints(tmp_path, capsys):
    assert command(tmp_path, "--learning-rate", 5, "--epochs", 5) == 0
    printed = capsys.readouterr().out
    assert int(re.search(r"which is step (\d+)", printed)[1]) < 10
    assert re.search(r"learned nothing.*\.kernel was at.*a learning rate of 0.\d+\.", printed)


def test_noisy_losses_that_come_back_down_are_no_blow_up():
    onset, losses = Onset(), np.tile([0.01, 0.2, 0.005], 100)
    onset.see(losses, 300, [])
    assert onset.steps is None
    onset.see(np.append(losses, [0.1, 9, np.nan]), 603, [{"train_loss": 0.07}])
    assert onset.steps == (599, 600)


def test_a_built_optimizer_is_advised_by_a_factor_and_bad_data_is_blamed(tmp_path):
    with pytest.raises(Diverged, match=r"5 times its limit. Start a new run at 0.1 of the rate"):
        train(
            TrainConfig(steps=400, devices=1, out=tmp_path / "a"),
            bowl(10),
            optimizer=optax.sgd(1.0),
        )
    rows = np.ones(400, np.float32)
    rows[123] = np.nan
    config = TrainConfig(steps=400, batch_size=4, devices=1, out=tmp_path / "b")
    with pytest.raises(Diverged, match=r"NaN or infinity in the data(?!.*rate)"):
        train(config, bowl(1)._replace(train=rows))


@pytest.mark.parametrize(
    ("options", "low", "high"), [("", 0.05, 0.64), ("--optimizer adam", 0.002, 0.03)]
)
@pytest.mark.long
def test_an_automatic_rate_works_and_is_kept_on_resuming(options, low, high, tmp_path):
    assert command(tmp_path, "--learning-rate", "AUTO", "--epochs", 15, *options.split()) == 0
    before = summary(tmp_path)
    assert before["test_accuracy"] >= 0.95
    assert low < before["learning_rate"] < high
    (tmp_path / "summary.json").unlink()
    assert command(tmp_path, "--resume") == 0
    assert summary(tmp_path) == before


@pytest.mark.parametrize("sharpest", [1e-4, 1e5])
def test_an_automatic_rate_stays_below_the_limit_at_any_scale(sharpest, tmp_path):
    config = TrainConfig(steps=400, learning_rate="auto", devices=1, out=tmp_path)
    found = train(config, bowl(sharpest), optimizer=lambda rate: optax.sgd(rate))
    assert 0.5 < found["learning_rate"] * sharpest < 2


def test_an_automatic_rate_needs_an_optimizer_that_takes_a_traced_one(tmp_path):
    def plain(rate, **_):
        return optax.sgd(float(rate(0)))

    config = TrainConfig(steps=40, learning_rate="auto", devices=1, out=tmp_path)
    for optimizer, message in (optax.sgd(0.1), "does not apply"), (plain, "needs a plain number"):
        with pytest.raises(UserError, match=message):
            train(config, bowl(1), optimizer=optimizer)
