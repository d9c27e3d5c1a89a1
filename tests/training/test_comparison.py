"""`optax-ts compare` and the function under it."""

import csv
import functools
import json
import math
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from flax import nnx

import optax_ts
from optax_ts.training import catalogue, checkpoints, cli, data
from optax_ts.training.comparison import (
    Contender,
    OutOfTime,
    claims,
    compare,
    measures,
    protocol,
    studies,
    tuning,
)
from optax_ts.training.comparison.trials import Runner, Trial
from optax_ts.training.errors import UserError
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


def finished(trials, accuracy):
    return [t._replace(validation_accuracy=[accuracy(t)], validation_loss=[1.0]) for t in trials]


@pytest.mark.long
def test_the_command_compares_its_optimizers_on_digits(tmp_path, capsys):
    assert cli.main(["compare", "--epochs", "10", "--out", str(tmp_path)]) == 0
    rows = json.loads((tmp_path / "summary.json").read_text())["optimizers"]
    assert tuple(rows) == catalogue.COMPARED
    assert {"adamw", "muon", "preconditioned-two-step"} < set(rows)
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
    assert [t[:8] for t in right] == [t[:8] for t in wrong]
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

    assert builds(trials=3, seeds=2) == builds(trials=4, seeds=9) == 2  # The start and the step.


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

    def dies_once(self, trials, program, test):
        if test is not None and "died" not in ran:
            ran.append("died")
            raise KeyboardInterrupt
        ran.extend(trial[:3] for trial in trials)
        return real(self, trials, program, test)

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
    def run(trials):
        peaks = {"far": peak, "near": 0.01}
        return finished(trials, lambda t: -abs(math.log(t.rate / peaks[t.optimizer])))

    both = {"far": Contender(None, 0.01), "near": Contender(None, 0.01)}
    grids = tuning.tune(run, both, seed=0, trials=3, points=3, spacing=10**0.5)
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
    lengths = {"round_steps": 10, "total_steps": 30}
    summary = measures.summarize(
        {"x": runs}, {"x": runs}, **lengths, figures=["accuracy"], chance=0.1, target=0.8
    )
    row = summary["optimizers"]["x"]
    assert (row["seeds_at_target"], row["steps_to_target"], row["seconds_to_target"]) == (2, 25, 5)


@pytest.mark.parametrize(
    ("momentum", "adam", "bends", "expected"),
    [
        (
            -0.02,
            0.005,
            0.1,
            ["2.0 ± 0.2 points ahead of mom.*holds", "behind.*holds", "is smoother"],
        ),
        (
            0.02,
            0.03,
            -0.1,
            ["behind momentum.*fails", "3.0 ± 0.2 points behind.*fails", "is rougher"],
        ),
        (0.0, -0.03, 0.0, ["level with momentum.*not shown", "ahead of.*better than", "neither"]),
        (-0.02, 0.01, 0.0, ["ahead of Nesterov", "leaves open", "neither"]),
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
    for pattern, sentence in zip(expected, verdicts.values(), strict=True):
        assert re.search(pattern, sentence), sentence


def test_no_verdict_is_given_without_runs_to_compare():
    assert "Too few runs" in claims.smoothness(None)
    assert "cannot be compared" in claims.against_adam(None)


def test_a_study_that_has_begun_keeps_its_optimizers_and_their_grids():
    assert list(studies.entrants("paper", "vgg16", None))[3:] == ["adam 1e-3 halving", "recipe"]
    begun = {"algorithm 2": 0.02, "adam 1e-8 tenth": 0.003}
    kept = studies.entrants("paper", "vgg16", begun)
    assert {name: entry.learning_rate for name, entry in kept.items()} == begun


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
        ({"test": (TEST[0][1:], TEST[1])}, "`test` has 359 inputs"),
        ({"test": (TEST[0] * np.nan, TEST[1])}, "hold NaN"),
        ({"seeds": 1}, "`seeds=1` is impossible"),
        ({"trials": 2}, "`trials=2` is impossible"),
        ({"target": 95}, "from 0 to 1"),
        ({"validation_size": 1437}, "cannot be cut"),
        ({"augment": True}, "`augment` needs images"),
        ({"minutes": 5}, "Add `out`"),
        ({"optimizers": {"filter": optax_ts.scale_by_two_step}}, "filter is not an optimizer"),
        ({"optimizers": ["moun"]}, "Did you mean muon"),
        ({"optimizers": [optax.adam(0.1)]}, "a list of names, or a dictionary"),
        ({"optimizers": {"slow": optax.lookahead(optax.sgd(0.1), 5, 0.5)}}, "two sets of weights"),
        ({"epochs": 2.5}, "not a whole number"),
        ({"steps": 10}, "one length"),
        ({"out": "runs\\a"}, "has a backslash"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(UserError, match=message):
        small(**({"optimizers": {"sgd": optax.sgd}} | change))


@pytest.mark.long
def test_a_schedule_that_branches_on_its_rate_gives_the_same_trials(tmp_path):
    def branching(rate, run):
        return optax.adam(optax.warmup_cosine_decay_schedule(0.0, rate, 2, run.total_steps))

    def traced(rate, run):
        shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, 2, run.total_steps)
        return optax.adam(lambda count: rate * shape(count))

    both = {build.__name__: Contender(build, 0.03) for build in (branching, traced)}
    small(both, out=tmp_path, epochs=1, seeds=2)
    left, right = (
        [t.validation_loss[0] for t in stored(tmp_path) if t.optimizer == x] for x in both
    )
    assert left == pytest.approx(right, rel=1e-3)
    assert len(set(left)) == len(left) >= 5


@pytest.mark.parametrize("at_once", [1, 5])
@pytest.mark.parametrize(
    "peak",
    [
        {"rate": 0.025, "momentum": 0.99, "decay": 0.0},
        {"rate": 0.004, "momentum": 0.6, "decay": 1.0},
        {"rate": 0.0625, "momentum": 0.9, "decay": 0.3},
    ],
)
def test_the_search_finds_the_rate_the_momentum_and_the_decay_on_one_budget(peak, at_once):
    def accuracy(trial):
        momentum, decay = (trial.numbers.get(name, peak[name]) for name in ("momentum", "decay"))
        ratios = trial.rate / peak["rate"], (1 - momentum) / (1 - peak["momentum"])
        return -sum(math.log(x) ** 2 for x in ratios) - abs(decay - peak["decay"])

    entries = {
        "several": Contender(None, 0.01, catalogue.OPTIMIZERS["muon"].choices),
        "rate only": Contender(None, 0.01),
        "built": Contender(None, None),
    }
    budget = 16 if at_once == 1 else 33
    options = {"seed": 0, "trials": budget, "points": 3, "spacing": 2.5, "at_once": at_once}
    done = tuning.tune(lambda trials: finished(trials, accuracy), entries, **options)
    assert [len({t.key for t in trials}) for trials in done.values()] == [budget, budget, 0]
    winner = tuning.best(done["several"])
    assert {"rate": winner.rate, **winner.numbers} == pytest.approx(peak, rel=0.01)


@pytest.mark.long
def test_optimizers_come_by_name_as_factories_or_built(capsys):
    plateau = optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau(patience=5))
    given = {
        "name": "adamw",
        "recipe": optax_ts.preconditioned_two_step,
        "algorithm 2": optax_ts.stochastic_two_step,
        "sized": lambda total_steps: optax.adam(optax.linear_schedule(0.1, 0, total_steps)),
        "plateau": plateau,
        "useless": optax.sgd(0.0),
    }
    summary = small(given, trials=5, validation_size=0.2, seeds=np.int64(2))
    rows, printed = summary["optimizers"], capsys.readouterr().out
    assert summary["settings"]["validation_size"] == 287
    assert [row["tuning_trials"] > 0 for row in rows.values()] == [True] * 3 + [False] * 3
    assert len({row["tuning_trials"] for row in rows.values()} - {0}) == 1
    assert rows["name"]["tuning_seconds"] > rows["plateau"]["tuning_seconds"] == 0
    assert set(rows["name"]["numbers"]) == {"momentum", "decay", "b2"}

    accuracies = [rows[name]["test_accuracy"]["mean"] for name in summary["ranking"]]
    assert accuracies == sorted(accuracies, reverse=True)
    assert accuracies[-2] > 0.8 > 0.3 > accuracies[-1]
    assert summary["conclusion"].startswith(f"{summary['ranking'][0]} wins with a test accuracy")
    table = printed[printed.index("test %") :]
    assert sorted(rows, key=lambda name: table.index(f"\n  {name} ")) == summary["ranking"]
    assert summary["conclusion"][:40] in table


@pytest.mark.parametrize("factor", [1, 1.5, 3, 8])
def test_the_ratio_of_steps_recovers_a_known_speed_up(factor):
    def runs(speed):
        return {steps: [(speed * steps) ** -0.5] * 3 for steps in (400, 200, 100)}

    ahead, behind = (
        measures.step_ratio(runs(factor), runs(1)),
        measures.step_ratio(runs(1), runs(factor)),
    )
    assert ahead["ratio"] == pytest.approx(min(factor, 4)) == 1 / behind["ratio"]
    assert ahead["bound"] == behind["bound"] == (factor > 4)


@pytest.mark.long
@pytest.mark.parametrize("length", [{"epochs": 4}, {"epochs": None, "steps": 44}])
def test_a_ratio_of_steps_comes_from_finished_runs_of_three_lengths(length, tmp_path):
    def descent(rate):
        return lambda total_steps: optax.sgd(optax.linear_schedule(rate, 0, total_steps))

    both = {"fast": descent(0.4), "slow": descent(0.2)}
    rows = small(both, **length, step_ratio=True, out=tmp_path)["optimizers"]
    assert {trial.steps for trial in stored(tmp_path)} == {None, 22, 11}
    assert rows["slow"]["step_ratio"]["ratio"] == pytest.approx(2, rel=0.1)


def other_model(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(64, 10, rngs=rngs))


def squared_error(model, batch, key, factor=1):
    return factor * jnp.mean((model(batch[0]) - jnp.eye(10)[batch[1]]) ** 2)


@pytest.mark.parametrize("other_libraries", [False, True])
def test_a_changed_model_loss_or_optimizer_is_noticed(other_libraries, tmp_path):
    def go(make_model=linear, optimizer=optax.sgd(0.1), loss=squared_error):  # noqa: B008
        options = {"loss": loss, "steps": 50, "seeds": 2, "out": tmp_path}
        return compare(make_model, TRAIN, TEST, {"sgd": optimizer}, **options)

    first = go()
    if other_libraries:
        config = json.loads((tmp_path / "config.json").read_text())
        config |= {"versions": {}, "fingerprints": {"sgd": "other"}}
        (tmp_path / "config.json").write_text(json.dumps(config))
    changes = [
        {"optimizer": optax.chain(optax.sgd(0.1), optax.scale(-1))},
        {"optimizer": optax.sgd(lambda step: jnp.where(step < 10, 0.1, -0.1))},
        {"make_model": other_model},
        {"make_model": lambda seed: linear(seed + 10)},
        {"loss": functools.partial(squared_error, factor=2)},
    ]
    for change in changes:
        with pytest.raises(UserError, match=r"holds a different run.* has changed"):
            go(**change)
    assert go() == first


def test_half_a_checkpoint_costs_only_its_own_trials(unbroken, tmp_path):
    adam = {"adam": Contender(lambda rate, _: optax.adam(rate), 0.1)}
    with pytest.raises(OutOfTime):
        small(adam, out=tmp_path, minutes=0)
    shutil.rmtree(next(tmp_path.glob("checkpoints/*/state")))
    with pytest.raises(checkpoints.Damaged):
        checkpoints.restore(tmp_path)
    small(adam, out=tmp_path)
    assert stored(tmp_path) == unbroken


def test_a_broken_line_is_named_and_the_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    small({"adam": optax.adam}, out="~/x")
    assert not (tmp_path / "~").exists()
    lines = (path := tmp_path / "x" / "trials.jsonl").read_text().splitlines()
    path.write_text("\n".join([*lines[:3], lines[3][:40], *lines[4:]]))
    with pytest.raises(UserError, match="Line 4 of"):
        small({"adam": optax.adam}, out="~/x")


def test_a_change_to_a_large_array_that_the_loss_closes_over_is_noticed(tmp_path):
    def go(targets):
        def loss(model, batch, key):
            return jnp.mean((model(batch[0]) - jax.jit(lambda rows: targets[rows])(batch[1])) ** 2)

        options = {"loss": loss, "steps": 2, "seeds": 2, "out": tmp_path}
        return compare(linear, TRAIN, TEST, {"sgd": optax.sgd(0.1)}, **options)

    assert go(jnp.ones((500, 10))) == go(jnp.ones((500, 10)))
    with pytest.raises(UserError, match="has changed"):
        go(jnp.ones((500, 10)).at[3].set(0))


def test_a_classifier_keeps_its_accuracy_beside_a_metric_and_any_words_describe_it(tmp_path):
    def confident(model, batch, least=0.5):
        return (nnx.softmax(model(batch[0])).max(-1) > least).mean()

    accumulated = {"sgd": optax.MultiSteps(optax.sgd(1.0), 2)}
    words = {"dataset": "mine", "model": "My Net", "hidden": np.int64(3)}
    first, again = (
        small(accumulated, metric=confident, task=words, out=tmp_path) for _ in range(2)
    )
    row = first["optimizers"]["sgd"]
    assert (first["measure"], first) == ("test_accuracy", again)
    assert row["test_accuracy"]["mean"] > 0.8 > row["test_metric"]["mean"] > 0
