"""`optax-ts compare` and the function under it."""

import csv
import json
import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from flax import nnx

from optax_ts.training import cli, data, models
from optax_ts.training.comparison import (
    Contender,
    OutOfTime,
    compare,
    measures,
    protocol,
    studies,
    tuning,
)
from optax_ts.training.comparison.trials import Runner, Trial
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner
from optax_ts.training.optimizers import RunLength

TRAIN, TEST = (
    (np.asarray(x).reshape(len(x), -1), np.asarray(y))
    for x, y in (examples.batch(slice(None)) for examples in data.load("digits"))
)
HOSTILE = "=1+1 [bold]$x^$ :smile:"


def linear(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Dropout(0.05, rngs=rngs), nnx.Linear(64, 10, rngs=rngs))


def small(optimizers, train=TRAIN, test=TEST, **options):
    options = {"epochs": 3, "batch_size": 100, "trials": 3, "seeds": 3} | options
    return compare(linear, train, test, optimizers, **options)


def stored(out):
    lines = (out / "trials.jsonl").read_text().splitlines()
    return [Trial(**json.loads(line))._replace(seconds=None) for line in lines]


def trial(rate, accuracy, losses=(1.0,), **fields):
    return Trial("x", rate, 0, [], list(losses), [accuracy], [1.0], **fields)


def test_the_command_compares_four_optimizers_on_digits(tmp_path, capsys):
    assert cli.main(["compare", "--epochs", "10", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "summary.json").read_text())["optimizers"]
    assert list(rows) == ["stochastic-two-step", "momentum", "nesterov", "adam"]
    assert all(row["test_accuracy"]["mean"] > 0.95 for row in rows.values())
    assert len({row["tuning_trials"] for row in rows.values()}) == 1
    assert rows["adam"]["state_bytes"] / rows["momentum"]["state_bytes"] == pytest.approx(2, 1e-3)
    with (tmp_path / "summary.csv").open() as file:
        sheet = {row["optimizer"]: float(row["test_accuracy_mean"]) for row in csv.DictReader(file)}
    assert sheet == pytest.approx({k: row["test_accuracy"]["mean"] for k, row in rows.items()})
    assert "within noise" in capsys.readouterr().out
    for name in "curves.png", "rates.png":
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


def test_twins_get_the_same_weights_and_data_and_names_stay_text(tmp_path, capsys):
    summary = small({"sgd": optax.sgd, HOSTILE: optax.sgd}, out=tmp_path)
    gap = summary["optimizers"][HOSTILE]["minus_reference"]["test_accuracy"]
    assert gap == {"mean": 0, "low": 0, "high": 0, "verdict": "within noise"}
    finals = [t for t in stored(tmp_path) if t.test_accuracy is not None]
    assert [t.seed for t in finals] == [1, 2, 3] * 2
    assert len({tuple(t.train_loss) for t in finals}) == 3
    assert {t.seed for t in stored(tmp_path) if t not in finals} == {0}
    assert f"\n'{HOSTILE}," in (tmp_path / "summary.csv").read_text()
    assert f"{HOSTILE}, rate" in capsys.readouterr().out


def test_tuning_never_sees_the_test_set(tmp_path):
    small({"adam": optax.adam}, out=tmp_path / "right")
    small({"adam": optax.adam}, test=(TEST[0], (TEST[1] + 1) % 10), out=tmp_path / "wrong")
    right, wrong = stored(tmp_path / "right"), stored(tmp_path / "wrong")
    assert [t[:-1] for t in right] == [t[:-1] for t in wrong]
    assert wrong[-1].test_accuracy < 0.2 < 0.8 < right[-1].test_accuracy


def test_the_validation_split_shares_nothing_with_training():
    train, validation = data.hold_out(data.Examples(np.arange(100), np.arange(100)))
    assert validation.size == 20
    assert sorted([*train.inputs, *validation.inputs]) == list(range(100))


def test_each_optimizer_is_compiled_once_however_many_trials():
    def builds(**options):
        calls = []
        small({"sgd": lambda rate: calls.append(1) or optax.sgd(rate)}, **options)
        return len(calls)

    assert builds(trials=3, seeds=2) == builds(trials=4, seeds=9) == 4  # Size, probe, start, epoch.


def test_lanes_under_vmap_equal_single_trials(tmp_path, monkeypatch):
    small({"adam": optax.adam}, out=tmp_path / "vmap")
    monkeypatch.setattr(protocol, "_gains_from_vmap", lambda *_: False)
    small({"adam": optax.adam}, out=tmp_path / "single")
    for one, other in zip(stored(tmp_path / "vmap"), stored(tmp_path / "single"), strict=True):
        assert one[:3] == other[:3]
        assert one.train_loss == pytest.approx(other.train_loss, rel=1e-3)


def test_diverged_trials_are_recorded_and_the_rest_go_on(tmp_path):
    def fragile(rate, length):
        return optax.sgd(jnp.where(rate > 0.02, jnp.nan, rate))

    hopeless = Contender(lambda rate, length: optax.sgd(jnp.nan))
    rows = small({"a": Contender(fragile), "b": hopeless}, out=tmp_path)["optimizers"]
    assert rows["a"]["diverged_trials"] >= 1
    assert rows["a"]["learning_rate"] <= 0.02
    assert rows["a"]["diverged_seeds"] == 0
    assert (rows["b"]["diverged_seeds"], rows["b"]["rate_on_edge"]) == (3, True)
    assert rows["b"]["test_accuracy"]["mean"] == pytest.approx(0.1)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    small({"adam": Contender(lambda rate, _: optax.adam(rate), 0.1)}, out=out)
    return stored(out)


def test_a_stopped_study_repeats_no_trial(unbroken, tmp_path, monkeypatch):
    ran, real = [], Runner._run

    def dies_once(self, trials, build, fixed, test):
        if test is not None and "died" not in ran:
            ran.append("died")
            raise KeyboardInterrupt
        ran.extend(trial[:3] for trial in trials)
        return real(self, trials, build, fixed, test)

    monkeypatch.setattr(Runner, "_run", dies_once)
    adam = {"adam": Contender(lambda rate, _: optax.adam(rate), 0.1)}
    with pytest.raises(KeyboardInterrupt):
        small(adam, out=tmp_path)
    small(adam, out=tmp_path)
    assert len(ran) == len(set(ran)) == len(unbroken) + 1
    assert stored(tmp_path) == unbroken
    with pytest.raises(UserError, match="epochs was 3 and is now 4"):
        small(adam, out=tmp_path, epochs=4)


def test_a_time_limit_stops_inside_a_trial_and_loses_nothing(unbroken, tmp_path):
    adam = {"adam": Contender(lambda rate, _: optax.adam(rate), 0.1)}
    for steps in 11, 22:
        with pytest.raises(OutOfTime):
            small(adam, out=tmp_path, minutes=0)
        assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [str(steps)]
    small(adam, out=tmp_path)
    assert stored(tmp_path) == unbroken
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("peak", [1e-4, 0.01, 3.0])
def test_a_grid_grows_past_its_edge_and_all_get_as_many_trials(peak):
    def run(name, rates):
        best = {"far": peak, "near": 0.01}[name]
        return [trial(rate, -abs(math.log(rate / best))) for rate in rates]

    grids = tuning.tune(run, {"far": 0.01, "near": 0.01}, 3, 10**0.5)
    assert tuning.best(grids["far"]).rate == pytest.approx(peak, rel=0.1)
    assert not tuning.on_edge(grids["far"])
    assert len({t.rate for t in grids["near"]}) == len(grids["far"])
    assert (len(grids["far"]) == 3) == (peak == 0.01)


def test_paired_differences_agree_with_scipy():
    a, b = [0.71, 0.74, 0.69, 0.75], [0.70, 0.72, 0.68, 0.735]
    gap, interval = measures.difference(a, b), scipy.stats.ttest_rel(a, b).confidence_interval()
    assert (gap["low"], gap["high"]) == pytest.approx(tuple(interval))
    assert (gap["verdict"], measures.difference(b, a)["verdict"]) == ("higher", "lower")
    assert measures.difference(a, b[::-1])["verdict"] == "within noise"


def test_roughness_ignores_steady_decay_and_sees_zigzags():
    assert measures.roughness(trial(1, 1, [8, 4, 2, 1])) == pytest.approx(0, abs=1e-12)
    assert measures.roughness(trial(1, 1, [1, math.e, 1, math.e])) == pytest.approx(2)
    assert measures.roughness(trial(1, 1, [2, 1])) is None


def test_steps_and_seconds_to_the_target():
    curves = [[0.5, 0.8, 0.7], [0.5, 0.6, 0.9], [0.1, 0.1, 0.1]]
    runs = [Trial("x", 1, 0, [], [1, 1, 1], c, [1, 2, 4], False, 0.5) for c in curves]
    summary = measures.summarize(
        {"x": runs}, {"x": runs}, steps_per_epoch=10, chance=0.1, target=0.8
    )
    row = summary["optimizers"]["x"]
    assert (row["seeds_at_target"], row["steps_to_target"], row["seconds_to_target"]) == (2, 25, 5)


@pytest.mark.parametrize(
    ("momentum", "adam", "bends", "expected"),
    [
        (-0.02, 0.005, 0.1, ["holds", "holds", "holds"]),
        (0.02, 0.03, -0.1, ["fails", "fails", "fails"]),
        (0.0, -0.03, 0.0, ["within noise", "fails", "within noise"]),
        (0.0, 0.01, 0.0, ["within noise"] * 3),
    ],
)
def test_verdicts_on_the_papers_claims(momentum, adam, bends, expected):
    def row(accuracy=0.0, roughness=0.0, tuned=0.5, noise=(-1e-3, 0, 1e-3)):
        measured = {"test_accuracy": accuracy, "roughness": roughness}
        by_seed = {name: [0.5 + value + n for n in noise] for name, value in measured.items()}
        return {"by_seed": by_seed, "tuned_validation_accuracy": tuned}

    rows = {"ours": row(noise=(0, 0, 0)), "momentum": row(momentum), "nesterov": row(-0.02)}
    rows |= {"adam a": row(0.2, tuned=0.4), "adam b": row(adam, bends)}
    verdicts = studies.verdicts({"reference": "ours", "optimizers": rows})
    assert list(verdicts.values()) == ["adam b", *expected]


def test_a_study_leaves_another_summary_alone(tmp_path, capsys):
    (tmp_path / "summary.json").write_text("mine")
    assert cli.main(["compare", "--study", "causes", "--out", str(tmp_path)]) == 1
    assert "already holds other results" in capsys.readouterr().err
    assert (tmp_path / "summary.json").read_text() == "mine"


@pytest.mark.parametrize(("model", "epochs"), [("alexnet", 150), ("efficientnetv2", 50)])
def test_at_full_scale_the_rate_halves_after_20_epochs(model, epochs):
    optimizer = studies.contenders("paper", model)["algorithm 2"].build(1.0, RunLength(epochs, 1))
    states = (optimizer.init(0.0)._replace(count=jnp.int32(k)) for k in (19, 20))
    steps = [float(optimizer.update(jnp.ones(()), s, jnp.zeros(()))[0]) for s in states]
    assert steps == pytest.approx([-1, -0.5], rel=0.01)


def test_the_papers_other_rate_is_a_tenth_after_two_thirds():
    rate = studies.tenth(lambda schedule: schedule)(2.0, RunLength(15, 10))
    assert [float(rate(step)) for step in (99, 100, 149)] == pytest.approx([2, 0.2, 0.2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": (TRAIN[0], TRAIN[1] + 1)}, "run from 1 to 10, and the model has 10 outputs"),
        ({"train": (TRAIN[0], np.eye(10)[TRAIN[1]])}, "one integer label for each input"),
        ({"test": (TEST[0][1:], TEST[1])}, "test has 359 inputs"),
        ({"test": (TEST[0] * np.nan, TEST[1])}, "hold NaN"),
        ({"seeds": 1}, "--seeds 1 is impossible"),
        ({"trials": 2}, "--trials 2 is impossible"),
        ({"target": 95}, "from 0 to 1"),
        ({"validation_size": 1437}, "cannot be cut"),
        ({"augment": True}, "augment needs images"),
        ({"minutes": 5}, "Add --out"),
        ({"optimizers": {"adam": optax.adam(0.1)}}, "not a function of the learning rate"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(UserError, match=message):
        small(**({"optimizers": {"sgd": optax.sgd}} | change))


def test_a_schedule_that_branches_on_its_rate_gives_the_same_trials(tmp_path):
    def branching(rate, run):
        return optax.adam(optax.warmup_cosine_decay_schedule(0.0, rate, 2, run.total_steps))

    def traced(rate, run):
        shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, 2, run.total_steps)
        return optax.adam(lambda count: rate * shape(count))

    train, validation = data.hold_out(data.load("digits")[0])
    make_model = lambda seed: models.build("mlp", (8, 8, 1), width=0.1, seed=seed)  # noqa: E731
    learner = Learner(make_model(0), train.size, 100)
    runner = Runner(make_model, learner, RunLength(1, 11), train, validation, lanes=2)
    jobs = [(0.01, 0), (0.1, 0), (0.01, 1)]
    left, right = (
        [trial.validation_loss[0] for trial in runner.run(build.__name__, build, jobs)]
        for build in (branching, traced)
    )
    assert left == pytest.approx(right, rel=1e-3)
    assert len(set(left)) == 3
