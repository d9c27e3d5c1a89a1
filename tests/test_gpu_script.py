"""The scheduling and the report of benchmarks/gpu.sh. `.ci/run` rehearses the real parts."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "benchmarks")
    import gpu_plan
    import timing
    from gpu_report import report
    from resumable import Ledger, Part, work_through

DONE = """echo '{"status": "done"}' > "$0" """


def shell(name, script, estimate=20):
    return Part(name, ["sh", "-c", script], estimate)


@pytest.fixture
def call(tmp_path):
    """Makes one call. It returns the names that it ran, and the status of every part."""

    def call(*parts, seconds=600):
        path, deadline = tmp_path / "ledger", time.monotonic() + seconds
        ran = [p.name for p in work_through(parts, Ledger(path), tmp_path / "log", deadline, {})]
        return ran, [Ledger(path).standing(part.name)["status"] for part in parts]

    return call


def test_a_second_call_repeats_only_what_was_skipped(call):
    parts = shell("a", "exit 1"), shell("b", DONE), shell("c", DONE.replace("done", "skipped"))
    assert call(*parts) == (["a", "b", "c"], ["failed", "done", "skipped"])
    assert call(*parts) == (["c"], ["failed", "done", "skipped"])


def test_a_part_that_does_not_fit_gives_way_to_a_shorter_one(call):
    parts = shell("long", DONE, estimate=500), shell("short", DONE)
    assert call(*parts, seconds=100) == (["short"], ["left", "done"])
    assert call(*parts) == (["long"], ["done", "done"])


def test_a_part_that_hangs_fails_and_the_next_one_runs(call):
    parts = shell("hangs", "sleep 600", estimate=0.05), shell("next", DONE)
    assert call(*parts) == (["hangs", "next"], ["failed", "done"])


def test_a_part_cut_short_by_the_deadline_gets_one_more_try(call):
    slow = shell("slow", "sleep 600", estimate=0.4)
    assert call(slow, seconds=1) == (["slow"], ["left"])
    assert call(slow, seconds=1) == (["slow"], ["failed"])
    assert call(slow, seconds=1) == ([], ["failed"])


def test_no_process_outlives_its_part(call, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    assert call(shell("a", f"exec 3> {pipe}; sleep 20 && echo alive >&3 & {DONE}"))[1] == ["done"]
    os.set_blocking(reader, True)
    with os.fdopen(reader) as file:
        assert file.read() == ""


def test_a_ledger_survives_a_kill_and_can_forget(call, tmp_path):
    (tmp_path / "ledger").write_text('{"part": "a", "status": "started"}\n{"part": "a", "sta')
    assert call(shell("a", "exit 1")) == (["a"], ["failed"])
    Ledger(tmp_path / "ledger").forget("a")
    assert call(shell("a", DONE)) == (["a"], ["done"])


def test_steps_are_calibrated_after_warming_up(monkeypatch):
    clock, costs = [0.0], [5.0]

    def action(steps):
        clock[0] += steps / 1024 + (costs.pop() if costs else 0)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    assert timing.steps_for(action, 0.5) == 512


def trained(side, speed, device="H100"):
    train = {"images_per_second": speed, "first_call_seconds": 1}
    figures = {"network": "vgg16", "side": side, "train": train}
    return {f"training/vgg16/{side}": {"status": "done", "device": device, "figures": figures}}


def updated(adam_dispatch_ms):
    def row(ms, dispatch_ms):
        return {"ms": ms, "dispatch_ms": dispatch_ms, "ratio": 3 / ms, "q1": 1, "q3": 2}

    rows = {"optax.adam": row(3, adam_dispatch_ms), "compact_two_step": row(2, 0.1)}
    figures = {"tree": gpu_plan.MAIN_TREE, "rows": rows}
    return {"updates/main": {"status": "done", "device": "H100", "figures": figures}}


def test_the_report_judges_ratios_and_lists_what_is_left():
    standings = updated(0.1) | trained("optax_ts", 300) | trained("torch.compile", 200)
    page = report(standings | {"tests/vgg16": {"status": "left"}}, rehearsal=False)
    assert "| 1.50 (1.00 to 2.00), meets the goal of 1.4 |" in page
    assert "| 1.50, misses the goal of 2 |" in page
    assert "| tests/vgg16 | left |" in page

    page = report(standings, rehearsal=True)
    assert page.startswith("# REHEARSAL")
    assert "goal" not in page


def test_the_report_does_not_judge_the_host_or_unlike_devices():
    standings = updated(2.9) | trained("optax_ts", 300) | trained("torch.compile", 200, "H200")
    page = report(standings, rehearsal=False)
    assert "limited by the host" in page
    assert "measured on different devices" in page
    assert "goal" not in page


@pytest.mark.long
def test_the_plan_holds_every_gpu_test_and_names_none_that_is_missing():
    def collected(*arguments):
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *arguments]
        output = subprocess.check_output(command, cwd=ROOT, text=True)
        return {line for line in output.splitlines() if "::" in line}

    options = [json.loads(part.command[-1]) for part in gpu_plan.plan(rehearsal=False)]
    marked = [path for path in ROOT.glob("tests/**/*.py") if "mark.gpu" in path.read_text()]
    targets = [option["target"] for option in options if "target" in option]
    assert set() < collected("-m", "gpu", *marked) <= collected("-m", "", *targets)


@pytest.mark.parametrize(
    ("there", "options", "message"),
    [
        ("gpu.log", [], "JAX sees no GPU"),
        ("gpu.jsonl", ["--rehearse"], "separate folders"),
        ("rehearsal.jsonl", [], "separate folders"),
        ("gpu.log", ["--only", "resnet"], "No part has 'resnet'"),
    ],
)
def test_refusals_write_no_result(there, options, message, tmp_path):
    (tmp_path / there).touch()
    result = subprocess.run(
        [ROOT / "benchmarks/gpu.sh", tmp_path, *options],
        env=os.environ | {"PYTHON": sys.executable, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert result.returncode in (1, 2)
    assert message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == [there]
