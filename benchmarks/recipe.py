"""Finds how many steps `preconditioned_two_step`, untuned, needs to match tuned rivals.

    export OPTAX_TS_DATA=DIR
    python benchmarks/recipe.py train --out benchmarks/results/recipe
    python benchmarks/recipe.py time --out benchmarks/results/recipe
    python benchmarks/recipe.py report --out benchmarks/results/recipe

Finished runs are kept in `--out`, so `train` can be stopped and repeated; delete them after
changing an optimizer. `time` needs an idle machine.
"""

import argparse
import functools
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import recipe_report
from recipe_tasks import TASKS, Task

import optax_ts
from optax_ts.training.comparison import tuning
from optax_ts.training.learner import Learner, State, variables

SEEDS = range(1, 6)  # Tuning has seed 0.
FEWER_STEPS = (4, 2, 1.2, 1)


def warm_and_fall(rate: Any, steps: Any) -> optax.Schedule:
    return lambda k: rate * jnp.minimum((k + 1) / (0.05 * steps), (steps - k) / (0.95 * steps))


def muon(
    rate: Any, steps: Any, to_adam: tuple = (), **options: Any
) -> optax.GradientTransformation:
    def axes(path: Any, leaf: jax.Array) -> Any:
        if leaf.ndim < 2 or path[0].key in to_adam:
            return None
        # Left alone, Muon would hand convolution kernels to Adam.
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), -1)

    return optax.contrib.muon(
        warm_and_fall(rate, steps),
        weight_decay=0.1,
        muon_weight_dimension_numbers=functools.partial(jax.tree.map_with_path, axes),
        **options,
    )


def schedule_free(rate: Any, steps: Any) -> optax.GradientTransformation:
    warm = lambda k: rate * jnp.minimum((k + 1) / (0.05 * steps), 1)  # noqa: E731
    return optax.contrib.schedule_free_adamw(warm, weight_decay=0.1)


def ademamix(rate: Any, steps: Any) -> optax.GradientTransformation:
    # Its default of b1 = 0.99 remembers too much of a run this short.
    return optax.contrib.simplified_ademamix(
        warm_and_fall(rate, steps), b1=0.95, alpha=3.0, weight_decay=2.0
    )


def ours(rate: Any, steps: Any, **weights: Any) -> optax.GradientTransformation:
    return optax_ts.preconditioned_two_step(total_steps=steps, **weights)


# Name: (rate and steps to optimizer, centre of the grid). A family shares its first word.
RIVALS: dict[str, tuple[Callable, float]] = {
    "adam": (lambda r, n: optax.adam(warm_and_fall(r, n)), 0.006),
    "adam w": (lambda r, n: optax.adamw(warm_and_fall(r, n), weight_decay=0.1), 0.006),
    "muon": (muon, 0.03),
    "muon rms": (functools.partial(muon, consistent_rms=0.2), 0.012),
    "muon hidden": (
        functools.partial(muon, consistent_rms=0.2, to_adam=("embed", "places", "head")),
        0.012,
    ),
    "ademamix": (ademamix, 0.0003),
    "schedule-free": (schedule_free, 0.012),
}
BUILDS = {name: build for name, (build, _) in RIVALS.items()} | {
    "ours": ours,
    "ours nesterov": functools.partial(ours, **optax_ts.presets.nesterov(0.9)),
}


class Run(NamedTuple):
    """A finished run, with its validation figures. The loss is None if it diverged."""

    optimizer: str
    rate: float | None
    steps: int
    seed: int
    loss: float | None
    accuracy: float

    @property
    def merit(self) -> float:
        return -math.inf if self.loss is None else -self.loss


class Bench:
    """Runs one task, with one compilation for each optimizer, whatever the rate and the length."""

    def __init__(self, task: Task, log: Path) -> None:
        self.task, self.log = task, log
        self.train, self.validation = jax.device_put(task.load())
        self.learner = Learner(task.make_model(0), self.train.size, task.batch_size)
        self.variables = functools.cache(lambda seed: variables(task.make_model(seed)))
        self.fit = jax.jit(self._fit, static_argnums=0)
        self.score = jax.jit(self.learner.score)
        self.loss = jax.jit(self.learner.loss)
        lines = log.read_text().splitlines() if log.exists() else []
        self.done = {run[:4]: run for run in (Run(**json.loads(line)) for line in lines)}

    def _fit(self, name: str, rate: Any, steps: Any, start: Any, seed: Any, train: Any) -> State:
        learner, optimizer = self.learner, BUILDS[name](rate, steps)

        def epoch(state: State) -> State:
            order = learner.shuffle(state.key, state.step)
            count = jnp.minimum(learner.steps_per_epoch, steps - state.step)
            step = functools.partial(learner.step, optimizer, train=train, order=order)
            return jax.lax.fori_loop(0, count, lambda _, state: step(state), state)

        state = learner.start(optimizer, *start, seed)
        return jax.lax.while_loop(lambda state: state.step < steps, epoch, state)

    def finish(self, name: str, rate: float | None, steps: int, seed: int) -> State:
        return self.fit(name, rate or 0.0, steps, self.variables(seed), seed, self.train)

    def run(self, *job: Any) -> Run:
        """Takes the first four fields of a `Run`."""
        if job not in self.done:
            state = self.finish(*job)
            params, others = state.params, state.others
            if job[0] == "schedule-free":
                # It is judged at an average of its weights, with batch statistics to match.
                params = optax.contrib.schedule_free_eval_params(state.optimizer, params)
                for rows in self.learner.shuffle(state.key, state.step)[:50]:
                    others = self.loss(params, others, *self.train.batch(rows))[1][1]
            loss, hits = map(float, self.score(params, others, self.validation))
            figures = round(loss, 4), round(hits / self.validation.labels.size, 4)
            self.done[job] = Run(*job, *(figures if math.isfinite(loss) else (None, 0.0)))
            with self.log.open("a") as file:
                print(json.dumps(self.done[job]._asdict()), file=file)
            print(self.log.stem, *self.done[job], flush=True)
        return self.done[job]


def train(bench: Bench) -> None:
    """Tunes the rivals equally, then runs each family's winner and ours on fresh seeds."""
    steps = bench.task.steps
    names = list(RIVALS)[: None if bench.task.all_rivals else 5]
    grids = tuning.tune(
        lambda name, rates: [bench.run(name, rate, steps, 0) for rate in rates],
        {name: RIVALS[name][1] for name in names},
        points=3,
        spacing=2.5,
    )
    ranked = sorted(map(tuning.best, grids.values()), key=lambda run: run.merit)
    winners = {run.optimizer.split()[0]: run for run in ranked}
    jobs = [run[:3] for run in winners.values()]
    jobs += [("ours", None, round(steps / factor)) for factor in FEWER_STEPS]
    jobs += [("ours nesterov", None, steps // 2)]
    for job in jobs:
        for seed in SEEDS:
            bench.run(*job, seed)


def step_costs(bench: Bench, rounds: int = 7) -> dict[str, Any]:
    """Times whole training steps, the optimizers in turn, and weighs their states."""
    names, steps = ("adam w", "muon", "ours"), max(bench.task.steps // 20, 10)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    sizes = {}
    for _ in range(1 + rounds):
        for name in names:
            # The difference leaves out the start and the shuffle.
            ticks = [time.perf_counter()]
            for count in 1, 1 + steps:
                state = jax.block_until_ready(bench.finish(name, 1e-3, count, 0))
                ticks.append(time.perf_counter())
            seconds[name].append((ticks[2] - 2 * ticks[1] + ticks[0]) / steps)
            sizes[name] = sum(leaf.nbytes for leaf in jax.tree.leaves(state.optimizer))
    return {
        name.split()[0]: {
            "ms": round(1e3 * statistics.median(row[1:]), 3),
            "state_bytes": sizes[name],
        }
        for name, row in seconds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["train", "time", "report"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.job == "report":
        recipe_report.report(args.out, args.tasks)
        return
    for name in args.tasks:
        bench = Bench(TASKS[name], args.out / f"{name}.jsonl")
        if args.job == "train":
            train(bench)
        else:
            (args.out / f"{name}-costs.json").write_text(json.dumps(step_costs(bench)) + "\n")


if __name__ == "__main__":
    main()
