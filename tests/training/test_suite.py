"""The suite of tasks, and the rivals that are stored for it."""

import json
import math

import optax
import pytest

from optax_ts.training import catalogue, cli
from optax_ts.training.comparison import measures, tuning
from optax_ts.training.errors import UserError
from optax_ts.training.suite import run_suite, study

STORED = [(task, rival) for task in catalogue.SUITE for rival in study.stored(task)]


@pytest.mark.parametrize(("task", "rival"), STORED)
def test_a_stored_rival_had_its_budget_and_its_winner_was_rerun(task, rival):
    facts, trials = catalogue.SUITE[task], study.stored(task)[rival]
    tuned, finals = trials[: facts.trials], trials[facts.trials :]
    assert {trial.seed for trial in tuned} == {0}
    winner = tuning.best(tuned)
    assert all((t.rate, t.numbers) == (winner.rate, winner.numbers) for t in finals)
    lengths = {
        steps: len(losses) for steps, losses in measures.by_length(finals, facts.steps).items()
    }
    assert lengths == {facts.steps // divisor: 3 for divisor in (1, 2, 4)}


def test_every_task_has_its_rivals():
    for task, facts in catalogue.SUITE.items():
        assert set(study.stored(task)) == {"adamw", "muon", *["kron"] * (not facts.held_out)}


# `language` would take minutes, and all its code is that of `characters`.
@pytest.mark.long
@pytest.mark.parametrize("task", [task for task in catalogue.SUITE if task != "language"])
def test_the_task_is_still_the_one_that_its_rivals_ran(task, request):
    facts = catalogue.SUITE[task]
    if "vision" in facts.builder or task == "denoiser":
        request.getfixturevalue("cifar10_dir")
    stored = study.stored(task)["adamw"][-3:]
    runner = study.runner_for(task, {"adamw": "adamw"}, None, math.inf)
    (again,) = runner.run([stored[0]._replace(train_loss=(), validation_loss=())])
    assert again.train_loss[0] == pytest.approx(stored[0].train_loss[0], rel=0.03)


@pytest.mark.long
def test_a_new_optimizer_costs_only_its_own_runs(tmp_path, capsys):
    winner = study.stored("pinn")["adamw"][-1]

    def twin(total_steps):
        length = study.makers.RunLength(1, total_steps)
        return study.makers.linear(study.makers.adamw)(winner.rate, length, **winner.numbers)

    summary = run_suite({"twin": twin}, tasks=["pinn"], out=tmp_path)
    assert len((tmp_path / "pinn" / "trials.jsonl").read_text().splitlines()) == 9
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    ratios = summary["tasks"]["pinn"]["optimizers"]["twin"]["step_ratios"]
    assert ratios["adamw"]["ratio"] == pytest.approx(1, abs=0.2)
    assert ratios["muon"]["ratio"] < 0.8
    assert summary["geometric_means"]["twin"]["muon"]["ratio"] == pytest.approx(
        ratios["muon"]["ratio"]
    )
    assert "times the steps of twin" in capsys.readouterr().out


def test_the_command_sets_stored_rivals_against_each_other_without_a_run(tmp_path, capsys):
    options = ["compare", "--study", "suite", "--optimizers", "muon", "--tasks", "pinn,field"]
    for _ in range(2):
        assert cli.main([*options, "--out", str(tmp_path)]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["summary.json"]
    assert "Over 2 tasks, adamw needs" in capsys.readouterr().out
    assert cli.main([*options, "--epochs", "3"]) == 1
    assert "Leave out --epochs" in capsys.readouterr().err


def test_a_rivals_name_and_another_summary_are_refused(tmp_path):
    with pytest.raises(UserError, match="muon is the name of a rival"):
        run_suite({"muon": optax.sgd}, tasks="pinn")
    (tmp_path / "summary.json").write_text("mine")
    with pytest.raises(UserError, match="already holds other results"):
        run_suite(["muon"], tasks="pinn", out=tmp_path)
