"""Takes each part out of the recipes in turn, and measures the steps that it had saved.

    OPTAX_TS_DATA=DIR python benchmarks/ablations.py --out benchmarks/results/ablations

Runs have half of the suite's length. A part's figure is its run's steps over those that the whole
recipe needs for the same validation loss, so above 1 it earns its place. The command can be stopped
and repeated.
"""

import argparse
import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax

import optax_ts
from optax_ts import (
    _pretrained,
    _recipe,
    _recipe_rate,
    _recipe_step,
    _reflection,
    _sized_steps,
    _whitening,
)
from optax_ts.training import catalogue, folder
from optax_ts.training.comparison import protocol
from optax_ts.training.comparison.trials import Trial
from optax_ts.training.optimizers import Contender, RunLength
from optax_ts.training.suite import study

SEEDS = (4, 5, 6)
RECIPES = {
    "preconditioned-two-step": optax_ts.preconditioned_two_step,
    "whitened-two-step": optax_ts.whitened_two_step,
}
# For each part, the values that take it out. A function is given a `calm` of 1.
SHARED: dict[str, list[tuple[Any, str, float | None]]] = {
    "chosen coefficients": [(_reflection, "coefficients", None)],
    "shorter steps while bouncing": [
        (_recipe_rate, "_BOUNCING", 1e-9),
        (_recipe_rate, "_SETTLE", 0),
    ],
    "less decay while bouncing": [(_recipe, "_FADE", 1e-9)],
    "decay by the slope": [(_sized_steps, "_CAUTION", 0)],
    "steps by the size of the weights": [(_sized_steps, "_COLUMN", 0), (_sized_steps, "_WHOLE", 0)],
    "steps by the shape": [(_sized_steps, "_OBLONG", 0), (_sized_steps, "_FEW_INPUTS", 0)],
    "even columns": [(_sized_steps, "_EVEN", 0)],
    "warm-up": [(_recipe_rate, "_WARM_UP", 0)],
}
WHITENING: dict[str, list[tuple[Any, str, float | None]]] = {
    "whitening past the square root": [(_whitening, "_EXCESS", 0)],
    "a fit to what does not persist": [(_whitening, "_PERSISTENT", 0)],
    "a fast first fit": [(_whitening, "_EARLY", 0)],
    "a slow fit while bouncing": [(_recipe_step, "weight_of_newest", None)],
}
PRETRAINED: dict[str, list[tuple[Any, str, float | None]]] = {
    "noticing trained weights": [(_pretrained, "_SURE", 1e30)],
    "less momentum in a short fine-tuning": [(_pretrained, "_SHORT_RUN", 0)],
}
PARTS = SHARED | WHITENING | PRETRAINED


def parts_for(task: str, recipe: str) -> list[str]:
    """Returns the parts to try. Two tasks are slow, and convolutions are not whitened."""
    if task == "fine-tuning":
        return list(PRETRAINED)
    if task == "language":  # The two that earn nothing on the smaller tasks.
        return ["even columns", "warm-up"] if recipe.startswith("preconditioned") else []
    return [*SHARED, *(WHITENING if recipe.startswith("whitened") and task != "small-cnn" else ())]


@contextlib.contextmanager
def without(number: Any) -> Iterator[None]:
    """Takes out the part of this number, which is traced so that one program serves them all."""

    def calmed(function: Callable[..., Any], out: Any) -> Callable[..., Any]:
        place = function.__code__.co_varnames.index("calm")
        return lambda *x: function(*x[:place], jnp.where(out, 1, x[place]), *x[place + 1 :])

    with contextlib.ExitStack() as patches:
        step = _recipe_step.step_leaves.__wrapped__  # `jit` would keep the first values.
        patches.enter_context(mock.patch.object(_recipe, "step_leaves", step))
        for i, changes in enumerate(PARTS.values(), start=1):
            for module, name, value in changes:
                old, out = getattr(module, name), number == i
                new = calmed(old, out) if value is None else jnp.where(out, value, float(old))
                patches.enter_context(mock.patch.object(module, name, new))
        yield


def contender(recipe: Callable[..., optax.GradientTransformation]) -> Contender:
    def build(_: None, run: RunLength, part: Any) -> optax.GradientTransformation:
        whole = recipe(total_steps=run.total_steps)
        return optax.GradientTransformation(whole.init, without(part)(whole.update))

    return Contender(build, None, {"part": [0]})


def measure(task: str, out: Path) -> dict[str, dict[str, Any]]:
    """Returns each part's ratio of steps on one task, and its range over the seeds."""
    runner = study.runner_for(task, {k: contender(x) for k, x in RECIPES.items()}, None, math.inf)
    full, results = catalogue.SUITE[task].steps, {}
    settings = {"task": task, "parts": list(PARTS)}
    with protocol.running(runner, settings, 0, out / task, quiet=False) as run:

        def log_losses(recipe: str, part: int, steps: int) -> np.ndarray:
            done = run([Trial(recipe, None, s, numbers={"part": part}, steps=steps) for s in SEEDS])
            return np.log([math.inf if t.diverged else t.validation_loss[-1] for t in done])

        for recipe in (name for name in RECIPES if parts_for(task, name)):
            # The logarithm of the whole recipe's loss is taken to be linear in that of the steps.
            quarter, half = (log_losses(recipe, 0, full // n) for n in (4, 2))
            slope, rows = (quarter - half).mean() / math.log(2), {}
            for part in parts_for(task, recipe):
                gaps = log_losses(recipe, list(PARTS).index(part) + 1, full // 2) - half
                ratios = np.exp(np.minimum(gaps / slope, math.log(10))).tolist()
                mean = statistics.geometric_mean(ratios)
                rows[part] = {"ratio": mean, "low": min(ratios), "high": max(ratios)}
            results[recipe] = rows
    return results


def main() -> None:
    tasks = [name for name, facts in catalogue.SUITE.items() if not facts.held_out] + ["language"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    args = parser.parse_args()
    for task in args.tasks:
        results = measure(task, args.out)
        folder.write_json(args.out / task / "summary.json", results)
        for recipe, rows in results.items():
            print(task, recipe, *(f"\n  {x['ratio']:.2f} {part}" for part, x in rows.items()))


if __name__ == "__main__":
    main()
