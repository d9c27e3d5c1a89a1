"""Running optimizers on the suite's tasks, and setting them against the stored rivals."""

import importlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from pathlib import Path
from typing import Any

from optax_ts.training import catalogue, folder, frameworks
from optax_ts.training import optimizers as makers
from optax_ts.training.checks import check, choose
from optax_ts.training.comparison import measures, protocol, tables, trials, tuning
from optax_ts.training.comparison.trials import Runner, Trial
from optax_ts.training.engine import Engine
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner
from optax_ts.training.memory import within_memory
from optax_ts.training.task import Task

RIVALS = Path(__file__).with_name("rivals")
SEEDS = (1, 2, 3)  # Tuning has seed 0.
_SPACING = 2.5


@within_memory()
def run_suite(
    optimizers: Mapping[str, Any] | Sequence[str] = catalogue.RECIPES,
    *,
    tasks: Sequence[str] = (),
    data_dir: Path | str | None = None,
    out: Path | str | None = None,
    minutes: float | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Runs optimizers on the suite, and gives each rival's steps over theirs to reach one loss.

    Args:
        optimizers: As for `compare`. One that has a rate to tune gets as many trials as the rivals
            had, but a recipe, which needs only `total_steps`, runs with its defaults.
        tasks: Names from `catalogue.SUITE`, or "all". By default, those not kept for testing.
        data_dir: A copy of CIFAR-10, as for `data.load`.
        out: A folder for the results. If it holds this study, that one goes on.
        minutes: Raise `OutOfTime` at the end of the first run after this long. Needs `out`.
        quiet: Whether to leave out the progress and the table.

    Returns:
        The contents of summary.json.
    """
    out, given = check("out", out), protocol.labelled(optimizers)
    deadline, console = protocol.deadline_after(minutes, out), tables.console(quiet=quiet)
    tasks = [tasks] if isinstance(tasks, str) else tasks
    names = [choose("tasks", name, [*catalogue.SUITE, "all"]) for name in tasks]
    if not names or "all" in names:
        names = [name for name, facts in catalogue.SUITE.items() if names or not facts.held_out]
    if out is not None:
        folder.check_study(out, "tasks")

    results = {}
    for name in names:
        console.print(f"Task {name}")
        rivals = stored(name)
        if taken := [label for label in given if label in rivals and given[label] != label]:
            raise UserError(f"{taken[0]} is the name of a rival. Give yours another label.")
        wanted = {k: v for k, v in given.items() if k not in rivals}
        place = out and out / name
        ran = measure(name, wanted, data_dir, place, deadline, quiet=quiet) if wanted else {}
        results[name] = _summarize(name, rivals | ran, list(given), list(rivals))
    summary = {"format_version": folder.FORMAT_VERSION, "tasks": results}
    summary["geometric_means"] = {label: _means(results, label) for label in given}
    if out is not None:
        with folder.writing(out):
            out.mkdir(parents=True, exist_ok=True)
        folder.write_json(out / "summary.json", summary)
    console.print(*_report(summary), sep="\n")
    return summary


def load(name: str, data_dir: Path | str | None = None) -> Task:
    """Returns a task of the suite. Its `test` is validation data."""
    module, function = catalogue.SUITE[name].builder.split(".")
    try:
        build = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        return (build(data_dir) if frameworks.accepts(build, "data_dir") else build()).checked()
    except ModuleNotFoundError as error:
        raise UserError(
            f"The task {name} needs {error.name}. In a clone, run pip install '.[suite]'"
        ) from error


def stored(name: str) -> dict[str, list[Trial]]:
    """Returns each stored rival's trials on a task."""
    return {path.stem: trials.read(path) for path in sorted((RIVALS / name).glob("*.jsonl"))}


def runner_for(
    name: str, optimizers: Mapping[str, Any], data_dir: Path | str | None, deadline: float
) -> Runner:
    """Returns what runs these optimizers on one task, and scores them only at the end."""
    facts, task = catalogue.SUITE[name], load(name, data_dir)
    learner = Learner(task, batch_size=facts.batch_size, steps=facts.steps, rounds=1)
    contenders = {
        label: makers.contender(label, given, facts.rates, learner.length, "linear", recipes=False)
        for label, given in optimizers.items()
    }
    return Runner(Engine(learner), contenders, task.test, deadline)


def measure(
    name: str,
    optimizers: Mapping[str, Any],
    data_dir: Path | str | None,
    out: Path | None,
    deadline: float,
    *,
    quiet: bool,
) -> dict[str, list[Trial]]:
    """Tunes optimizers on one task, then runs each winner on fresh seeds at three lengths."""
    facts, runner = catalogue.SUITE[name], runner_for(name, optimizers, data_dir, deadline)
    contenders = runner.contenders
    settings = {
        "study": "suite",
        "task": name,
        "steps": facts.steps,
        "optimizers": list(contenders),
    }
    with protocol.running(runner, settings, 0, out, quiet=quiet) as run:
        done = tuning.tune(
            run, contenders, seed=0, trials=facts.trials, points=3, spacing=_SPACING, extra_rounds=0
        )
        for label, tuned in done.items():
            finals = protocol.reruns(label, tuned, SEEDS)
            tuned += run(finals + protocol.shortened(finals, facts.steps))
    return done


def _summarize(
    name: str, runs: dict[str, list[Trial]], ours: list[str], rivals: list[str]
) -> dict[str, Any]:
    facts = catalogue.SUITE[name]
    rows: dict[str, dict[str, Any]] = {}
    finals = {label: [t for t in done if t.seed in SEEDS] for label, done in runs.items()}
    losses = {label: measures.by_length(done, facts.steps) for label, done in finals.items()}
    for label, done in finals.items():
        full = [trial for trial in done if trial.steps is None and not trial.diverged]
        rows[label] = {
            "learning_rate": done[0].rate,
            "numbers": dict(done[0].numbers),
            "tuning_trials": len(runs[label]) - len(done),
            "diverged_seeds": len(SEEDS) - len(full),
            "validation_loss": measures.estimate([trial.validation_loss[-1] for trial in full]),
            "validation_metric": measures.estimate([trial.validation_metric[-1] for trial in full]),
        }
        if label in ours:
            rows[label]["step_ratios"] = {
                rival: measures.step_ratio(losses[label], losses[rival])
                for rival in sorted(rivals)
                if rival != label
            }
    return {"steps": facts.steps, "metric": facts.metric, "optimizers": rows}


def _means(results: dict[str, Any], label: str) -> dict[str, Any]:
    """Returns the geometric mean of the ratios to each rival, over the tasks that have it."""
    ratios: dict[str, list[float]] = {}
    for task in results.values():
        for rival, found in task["optimizers"][label]["step_ratios"].items():
            ratios.setdefault(rival, []).append(found["ratio"])
    return {
        rival: {"ratio": statistics.geometric_mean(values), "tasks": len(values)}
        for rival, values in ratios.items()
    }


def _report(summary: dict[str, Any]) -> Iterator[Any]:
    """Yields a table for each task, best optimizer first, then each new one's ratios of steps."""
    for name, task in summary["tasks"].items():
        table, rows = tables.table(name, "validation loss", task["metric"]), task["optimizers"]
        for label in sorted(
            rows, key=lambda x: (rows[x]["validation_loss"] or {}).get("mean", inf)
        ):
            row, lost = rows[label], rows[label]["diverged_seeds"]
            cells = [
                tables.plus_minus(row[f"validation_{x}"], style=".3g") for x in ("loss", "metric")
            ]
            table.add_row(label + (f", {lost} diverged" if lost else ""), *cells)
        yield table
    for label, means in summary["geometric_means"].items():
        yield f"Each rival's steps over those of {label}, to one loss (and the range over seeds):"
        table = tables.table("task", *means)
        for name, task in summary["tasks"].items():
            found = task["optimizers"][label]["step_ratios"]
            table.add_row(name, *(tables.times(found[x]) if x in found else "-" for x in means))
        yield table
        for rival, mean in means.items():
            factor = f"{mean['ratio']:.2f} times the steps of {label}"
            yield f"Over {mean['tasks']} tasks, {rival} needs {factor}."
