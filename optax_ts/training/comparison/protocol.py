"""The comparison from end to end, after DeepOBS and AlgoPerf."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from optax_ts.training import catalogue, data, folder
from optax_ts.training import optimizers as makers
from optax_ts.training.checks import check, real
from optax_ts.training.comparison import figures, measures, tables, tuning
from optax_ts.training.comparison.trials import Runner, Trial
from optax_ts.training.engine import Engine
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner
from optax_ts.training.memory import nbytes, within_memory
from optax_ts.training.task import Task

_MOST_LANES = 5
_SHORTER = (2, 4)  # What the length is divided by, for a ratio of steps.


@within_memory()
def compare(
    make_model: Callable[[int], Any],
    train: Any,
    test: Any,
    optimizers: Mapping[str, Any] | Sequence[str],
    *,
    loss: Callable[..., Any] | None = None,
    metric: Callable[..., Any] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    trials: int | None = None,
    spacing: float = math.sqrt(10),
    seeds: int = 5,
    rates: catalogue.Rates = catalogue.Rates(),  # noqa: B008, as it is a tuple.
    schedule: str | None = None,
    validation_size: float | None = None,
    target: float | None = None,
    step_ratio: bool = False,
    augment: bool | Literal["alternating"] = False,
    label_smoothing: float = 0.0,
    seed: int = 0,
    out: Path | str | None = None,
    minutes: float | None = None,
    task: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Tunes optimizers equally on validation data, then tests the winners on fresh seeds.

    Args:
        make_model: Builds the model from a seed. `Task` has the kinds of model, data and loss.
        train: The training data. The validation examples are cut from it at random.
        test: The test data. Only the final runs see it.
        optimizers: A list of names, or a dictionary from a label to one of these: a name; a built
            optimizer, which is not tuned; a function of the learning rate or of `total_steps`; or
            a `Contender`. The others are compared with the first.
        loss: `loss(model, batch, key)`, a scalar. Without it the model is a classifier, which is
            judged by its accuracy.
        metric: `metric(model, batch)`, a scalar to report beside the loss.
        epochs: The length of every run, in passes over the data.
        steps: The length in steps, in place of `epochs`.
        batch_size: Examples in one step; by default 32.
        trials: Tuning runs of each optimizer; by default 10, or 5 if only rates are tuned.
        spacing: The ratio of neighbouring rates in the starting grid.
        seeds: Final runs of each optimizer.
        rates: The centres of the grids of heavy ball and Adam, which those of other names follow.
        schedule: For optimizers without their own: "linear", a warm-up and a linear fall, which is
            the default; or "halving", the paper's, under which only rates are tuned.
        validation_size: A number or a share of `train`; by default a fifth, up to 5,000.
        target: The validation accuracy, or with `loss` the loss, to time. By default it is within
            2% of the best optimizer's last.
        step_ratio: Whether to run the winners at a half and a quarter of the length too, and
            report each one's steps over those of the first, to reach the same loss.
        augment: Whether to flip and crop training images, as in `Task`.
        label_smoothing: As in `Task`.
        seed: The seed of tuning. The final runs take those that follow it.
        out: A folder for the results. If it holds this comparison, that one goes on.
        minutes: Raise `OutOfTime` at the first score after this long. Needs `out`.
        task: JSON values that describe the task. `out` must have the same to go on.
        quiet: Whether to leave out the progress and the table.

    Returns:
        The contents of summary.json.
    """
    epochs, steps, batch_size, trials, spacing, seeds, seed, target, out = (
        check(name, value)
        for name, value in {
            "epochs": epochs,
            "steps": steps,
            "batch_size": batch_size,
            "trials": trials,
            "spacing": spacing,
            "seeds": seeds,
            "seed": seed,
            "target": target,
            "out": out,
        }.items()
    )
    deadline = deadline_after(minutes, out)
    schedule = check("schedule", schedule) or folder.stored_setting(out, "schedule") or "linear"
    whole = Task(make_model, train, test, loss, metric, augment, label_smoothing).checked()
    train, validation = data.hold_out(whole.train, check("validation_size", validation_size))
    learner = Learner(
        whole._replace(train=train), seed, batch_size=batch_size, epochs=epochs, steps=steps
    )
    chance = None if loss else 1 / learner.classes(seed)
    if chance and target is not None:
        real("target", target, 0, 1)
    total, optimizers = learner.length.total_steps, labelled(optimizers)
    contenders = {
        label: makers.contender(label, given, rates, learner.length, schedule)
        for label, given in optimizers.items()
    }
    # The grid of a named optimizer stays where the folder has it, even if its default has moved.
    for label, centre in (folder.stored_setting(out, "optimizers") or {}).items():
        if isinstance(optimizers.get(label), str):
            contenders[label] = contenders[label]._replace(learning_rate=centre)
    choices = {label: dict(c.choices) for label, c in contenders.items() if c.choices}
    trials = trials or (10 if choices else 5)
    points = max(3, trials // 2) if choices else trials
    lanes = min(trials, _MOST_LANES) if _gains_from_vmap(learner, seed) else 1
    runner = Runner(engine := Engine(learner, lanes), contenders, validation, deadline)

    settings = {
        **jax.tree.map(lambda x: x.item() if isinstance(x, np.generic) else x, dict(task or {})),
        "optimizers": {label: entry.learning_rate for label, entry in contenders.items()},
        "choices": choices or None,
        "schedule": schedule,
        "parameters": learner.weight_count,
        "epochs": epochs,
        "steps": steps,
        "batch_size": learner.batch_size if learner.size else None,
        "trials": trials,
        "spacing": spacing,
        "seeds": seeds,
        "train_size": learner.size or None,
        "validation_size": data.size(validation) or None,
        "test_size": data.size(whole.test) or None,
        "augment": whole.augment,
        "label_smoothing": whole.label_smoothing or None,
        "seed": seed,
        "data_checksum": data.fingerprint(whole.train, whole.test),
    }
    # Tracing them all finds a fault in the last before the first has been tuned.
    blanks = {label: runner.program(runner.first(label, seed)).blank for label in contenders}
    on_device = engine.place(whole.test)
    with running(runner, settings, seed, out, on_device, quiet=quiet) as run:
        tuned = tuning.tune(
            run, contenders, seed=seed, trials=trials, points=points, spacing=spacing, at_once=lanes
        )
        fresh = range(seed + 1, seed + 1 + seeds)
        finals = {label: run(reruns(label, tuned[label], fresh), on_device) for label in contenders}
        summary: dict[str, Any] = {"format_version": folder.FORMAT_VERSION, "settings": settings}
        summary |= measures.summarize(
            tuned,
            finals,
            round_steps=learner.round_steps,
            total_steps=total,
            figures=whole.figures,
            chance=chance,
            target=target,
        )
        for label, row in summary["optimizers"].items():
            row["state_bytes"] = nbytes(blanks[label].optimizer) // lanes
        if step_ratio:
            losses = {
                label: measures.by_length(runs + run(shortened(runs, total)), total)
                for label, runs in finals.items()
            }
            reference, *others = losses
            for label in others:
                ratio = measures.step_ratio(losses[reference], losses[label])
                summary["optimizers"][label]["step_ratio"] = ratio
        if out is not None:
            unit = "epoch" if epochs else f"round of {learner.round_steps} steps"
            deciding = summary["measure"].replace("test", "validation")
            folder.write(out / "summary.csv", tables.spreadsheet(summary))
            folder.write_figure(out / "curves.png", figures.curves(finals, whole.figures, unit))
            folder.write_figure(out / "rates.png", figures.rates(tuned, deciding))
            folder.write_json(out / "summary.json", summary)
    tables.console(quiet=quiet).print(tables.terminal(summary))
    return summary


def deadline_after(minutes: float | None, out: Any) -> float:
    """Returns the time of `time.monotonic` at which to pause."""
    if minutes is not None and out is None:
        raise UserError("`minutes` needs a folder to go on from. Add `out`.")
    return time.monotonic() + 60 * (math.inf if minutes is None else check("minutes", minutes))


def labelled(optimizers: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    """Returns the optimizers by their labels. A name is its own label."""
    if isinstance(optimizers, str):
        optimizers = [optimizers]
    if not optimizers or not all(isinstance(label, str) for label in optimizers):
        raise UserError(
            "`optimizers` must be a list of names, or a dictionary by label, not empty."
        )
    return dict(optimizers) if isinstance(optimizers, Mapping) else {x: x for x in optimizers}


@contextlib.contextmanager
def running(
    runner: Runner,
    settings: dict[str, Any],
    seed: int,
    out: Path | None,
    test: Any = None,
    *,
    quiet: bool,
) -> Iterator[Callable[..., list[Trial]]]:
    """Claims `out`, if there is one, and gives a function that runs trials and reports each."""
    console = tables.console(quiet=quiet)

    def run(trials: list[Trial], test: Any = None) -> list[Trial]:
        done = []
        for trial in runner.run(trials, test):
            console.print(tables.line(trial), soft_wrap=True)
            done.append(trial)
        return done

    with contextlib.ExitStack() as held:
        if out is not None:
            hashes = runner.fingerprints(seed, test)
            claim = folder.claim(out, "compare", settings, resume=True, fingerprints=hashes)
            if replay := not held.enter_context(claim):
                console.print(f"Other libraries wrote {out}. Checking a trial of each optimizer.")
            runner.keep_in(out, replay=replay)
        yield run


def reruns(label: str, tuned: list[Trial], seeds: Sequence[int]) -> list[Trial]:
    """Returns the winner of tuning, or the untuned optimizer, on each of these seeds."""
    winner = tuning.best(tuned) if tuned else Trial(label, None, 0)
    return [Trial(label, winner.rate, seed, numbers=winner.numbers) for seed in seeds]


def shortened(trials: list[Trial], total: int) -> list[Trial]:
    """Returns the same runs at each shorter length."""
    lengths = sorted({max(total // divisor, 1) for divisor in _SHORTER} - {total}, reverse=True)
    return [t.afresh(steps) for steps in lengths for t in trials]


def _gains_from_vmap(learner: Learner, seed: int) -> bool:
    """Says whether a step is mostly overhead. A convolution is slower under vmap, if anything."""
    flat = all(leaf.ndim <= 2 for leaf in jax.tree.leaves(learner.variables(seed)[0]))
    return flat and bool(learner.size) and learner.batch_size * learner.weight_count < 3e6
