"""The comparison from end to end, after DeepOBS and AlgoPerf."""

import contextlib
import math
import operator
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from rich.console import Console

from optax_ts.training import data, folder
from optax_ts.training.comparison import figures, measures, tables, tuning
from optax_ts.training.comparison.trials import Runner, Trial
from optax_ts.training.config import MAX_SEED, check_range
from optax_ts.training.data import Examples
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner, variables
from optax_ts.training.optimizers import Factory, RunLength, halving

_MOST_RUNS = 100  # Of tuning trials and of seeds; studies use 3 to 20.


class Contender(NamedTuple):
    """An optimizer that brings its own schedule, or whose rate is roughly known.

    Attributes:
        build: Makes the optimizer from a rate and a `RunLength`. One that branches on the rate in
            Python is compiled for each rate, and not once for all.
        learning_rate: The centre of the grid of rates.
    """

    build: Factory
    learning_rate: float = 0.01


def compare(
    make_model: Callable[[int], nnx.Module],
    train: tuple[Any, ...],
    test: tuple[Any, ...],
    optimizers: Mapping[str, Contender | Callable[[optax.Schedule], optax.GradientTransformation]],
    *,
    epochs: int,
    batch_size: int,
    trials: int = 5,
    spacing: float = math.sqrt(10),
    seeds: int = 5,
    validation_size: int | None = None,
    target: float | None = None,
    augment: bool = False,
    seed: int = 0,
    out: Path | str | None = None,
    minutes: float | None = None,
    task: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Tunes each optimizer's rate on validation data, then tests the winners on fresh seeds.

    Args:
        make_model: Builds a classifier, which maps a batch to logits, from a seed.
        train: Inputs and integer labels. The validation examples are cut from these at random.
        test: Likewise. Only the final runs see them.
        optimizers: By name; the others are compared with the first. A function of a learning
            rate, such as `optax.adam`, is given the paper's halving schedule.
        epochs: The length of every run.
        batch_size: Examples in one step.
        trials: Rates in each starting grid.
        spacing: The ratio of neighbouring rates in it.
        seeds: Final runs of each optimizer.
        validation_size: By default a fifth of `train`, up to 5,000.
        target: The validation accuracy to time; by default 98% of the best optimizer's last.
        augment: Whether to flip and crop training images.
        seed: The seed of tuning. The final runs take those that follow it.
        out: A folder for the results. If it holds this comparison, that one goes on.
        minutes: Raise `OutOfTime` at the end of the first epoch after this long. Needs `out`.
        task: JSON values that describe the task. `out` must have the same to go on.
        quiet: Whether to leave out the progress and the table.

    Returns:
        The contents of summary.json.
    """
    deadline = time.monotonic() + 60 * (math.inf if minutes is None else minutes)
    if not optimizers:
        raise UserError("There are no optimizers to compare. Give at least one.")
    if minutes is not None and out is None:
        raise UserError("--minutes needs a folder to go on from. Add --out DIR.")
    contenders = {name: _contender(name, entry) for name, entry in optimizers.items()}
    check_range("--epochs", epochs, 1)
    check_range("--batch-size", batch_size, 1)
    check_range("--trials", trials, 3, _MOST_RUNS)
    check_range("spacing", spacing, 1.1, 100)
    check_range("--seeds", seeds, 2, _MOST_RUNS)
    check_range("--target", target, 0, 1)
    check_range("--seed", seed, 0, MAX_SEED)
    epochs, batch_size, trials, seeds, seed = map(
        operator.index, (epochs, batch_size, trials, seeds, seed)
    )
    whole, test_set = (
        Examples(*map(np.asarray, arrays)) if not isinstance(arrays, Examples) else arrays
        for arrays in (train, test)
    )
    if augment and whole.inputs.ndim != 4:
        raise UserError("augment needs images of shape (N, height, width, channels). Turn it off.")
    model = make_model(seed)
    classes = _check_fit(model, train=whole, test=test_set)
    train_set, validation = data.hold_out(whole, validation_size)
    learner = Learner(model, train_set.size, batch_size, augment=augment)
    length, params = RunLength(epochs, learner.steps_per_epoch), variables(model)[0]

    centres = {name: entry.learning_rate for name, entry in contenders.items()}
    settings = {
        **(task or {}),
        "optimizers": centres,
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(params)),
        "epochs": epochs,
        "batch_size": batch_size,
        "trials": trials,
        "spacing": spacing,
        "seeds": seeds,
        "train_size": train_set.size,
        "validation_size": validation.size,
        "test_size": test_set.size,
        "augment": augment,
        "seed": seed,
        "data_checksum": data.fingerprint(whole, test_set),
    }
    state_bytes = {name: _state_bytes(entry, length, params) for name, entry in contenders.items()}
    out = None if out is None else Path(out)
    console = Console(markup=False, emoji=False, highlight=False, force_jupyter=False, quiet=quiet)
    with folder.claim(out, "compare", settings, resume=True) if out else contextlib.nullcontext():
        lanes = trials if _gains_from_vmap(params, batch_size) else 1
        runner = Runner(
            make_model,
            learner,
            length,
            train_set,
            validation,
            lanes=lanes,
            out=out,
            deadline=deadline,
        )

        def run(
            name: str, jobs: list[tuple[float, int]], test: Examples | None = None
        ) -> list[Trial]:
            done = []
            for trial in runner.run(name, contenders[name].build, jobs, test):
                console.print(tables.line(trial), soft_wrap=True)
                done.append(trial)
            return done

        grids = tuning.tune(
            lambda name, rates: run(name, [(rate, seed) for rate in rates]),
            centres,
            trials,
            spacing,
        )
        fresh, on_device = range(seed + 1, seed + 1 + seeds), jax.device_put(test_set)
        finals = {
            name: run(name, [(tuning.best(grid).rate, s) for s in fresh], on_device)
            for name, grid in grids.items()
        }

        summary: dict[str, Any] = {"format_version": folder.FORMAT_VERSION, "settings": settings}
        summary |= measures.summarize(
            grids, finals, steps_per_epoch=length.steps_per_epoch, chance=1 / classes, target=target
        )
        for name, size in state_bytes.items():
            summary["optimizers"][name]["state_bytes"] = size
        if out is not None:
            folder.write(out / "summary.csv", tables.spreadsheet(summary))
            folder.write_figure(out / "curves.png", figures.curves(finals))
            folder.write_figure(out / "rates.png", figures.rates(grids))
            folder.write_json(out / "summary.json", summary)
    console.print(tables.terminal(summary))
    return summary


def _contender(name: str, entry: Any) -> Contender:
    if isinstance(entry, Contender):
        check_range(f"The learning rate of {name}:", entry.learning_rate, 1e-30, 1e30)
        return entry
    if not callable(entry):
        raise UserError(
            f"{name} is not a function of the learning rate, so it cannot be tuned. "
            "Pass optax.adam, for example, and not optax.adam(0.001)."
        )
    return Contender(halving(entry))


def _check_fit(model: nnx.Module, **sets: Examples) -> int:
    """Returns the number of classes, having checked that the examples suit the model."""
    if not isinstance(model, nnx.Module):
        raise UserError(f"make_model returned a {type(model).__name__}. Return an nnx.Module.")
    classes = 0
    for name, examples in sets.items():
        labels = np.asarray(examples.labels)
        if (
            labels.shape != (len(examples.inputs),)
            or labels.dtype.kind not in "iu"
            or not labels.size
        ):
            raise UserError(
                f"{name} has {len(examples.inputs)} inputs, and {labels.dtype} labels of shape "
                f"{labels.shape}. Give one integer label for each input, and at least one input."
            )
        if not np.isfinite(examples.inputs).all():
            raise UserError(f"The inputs of {name} hold NaN or infinity. Fill or drop those rows.")
        inputs, _ = examples.batch(slice(1))
        classes = nnx.eval_shape(lambda net, x: net(x), nnx.clone(model), inputs).shape[-1]
        if labels.min() < 0 or labels.max() >= classes:
            raise UserError(
                f"The labels of {name} run from {labels.min()} to {labels.max()}, and the model "
                f"has {classes} outputs. Number the classes from 0 to {classes - 1}."
            )
    return classes


def _state_bytes(contender: Contender, length: RunLength, params: Any) -> int:
    state = jax.eval_shape(contender.build(contender.learning_rate, length).init, params)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def _gains_from_vmap(params: Any, batch_size: int) -> bool:
    """Says whether a step is mostly overhead. A convolution is slower under vmap, if anything."""
    leaves = jax.tree.leaves(params)
    return all(leaf.ndim <= 2 for leaf in leaves) and batch_size * sum(x.size for x in leaves) < 3e6
