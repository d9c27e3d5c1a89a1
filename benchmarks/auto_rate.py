"""Sets `--learning-rate auto` against a grid of seven rates, on validation accuracy.

    OPTAX_TS_DATA=DIR python benchmarks/auto_rate.py --out benchmarks/results/auto-rate

Finished trials are kept in `--out`, so the command can be stopped and repeated.
"""

import argparse
import functools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optax_ts.training import auto_rate, data, folder, optimizers, plan, workload
from optax_ts.training.comparison.trials import Runner, Trial
from optax_ts.training.config import TaskConfig, TrainConfig
from optax_ts.training.engine import Engine
from optax_ts.training.learner import Learner

GRIDS = {
    "stochastic-two-step": [0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64],
    "adam": [0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032],
}
CIFAR = functools.partial(TaskConfig, dataset="cifar10")
# Name: (task, seeds)
TASKS = {
    "digits-mlp": (TaskConfig(), 5),
    "digits-small-cnn": (TaskConfig(model="small-cnn", epochs=20), 3),
    "cifar10-mlp": (CIFAR(model="mlp", epochs=4), 3),
    "cifar10-small-cnn": (CIFAR(epochs=4, width=0.5), 1),
    "cifar10-alexnet": (CIFAR(model="alexnet", epochs=8, width=0.25, train_size=15_000), 3),
    "cifar10-small-cnn-augmented": (
        CIFAR(epochs=4, width=0.25, batch_size=64, augment=True, train_size=25_000),
        2,
    ),
    "cifar10-vgg16": (CIFAR(model="vgg16", epochs=3, width=0.125, train_size=15_000), 3),
    "digits-mlp-batch-2": (TaskConfig(epochs=10, batch_size=2), 5),
    # These two had no part in making the rule.
    "cifar10-mlp-batch-4": (CIFAR(model="mlp", epochs=2, batch_size=4, train_size=15_000), 2),
    "cifar10-alexnet-batch-32": (
        CIFAR(model="alexnet", epochs=4, width=0.125, batch_size=32, train_size=15_000),
        2,
    ),
}


def measure(config: TaskConfig, seeds: int, out: Path) -> dict:
    """Returns the validation accuracy of each seed, at each rate of the grid and at its own."""
    work = workload.load(config.checked())
    train, validation = data.hold_out(work.task.train)
    task = work.task._replace(train=train)
    sizes: Any = {"batch_size": work.options.batch_size, "epochs": work.options.epochs}
    learner = Learner(task, **sizes)
    contenders = {
        name: optimizers.named(name, work.rates, learner.length, "linear")._replace(choices={})
        for name in GRIDS
    }
    runner = Runner(Engine(learner), contenders, validation)
    out.mkdir(parents=True, exist_ok=True)
    runner.keep_in(out, replay=False)

    def accuracies(name: str, rates: list[float]) -> list[float]:
        trials = runner.run([Trial(name, rate, seed) for seed, rate in enumerate(rates)])
        return [max(trial.merit[0], 0) for trial in trials]

    def chosen(name: str) -> Iterator[float]:
        options = TrainConfig(optimizer=name, learning_rate="auto", devices=1, **sizes)
        program, usual = plan.make(options, task, None).program, contenders[name].learning_rate
        for seed in range(seeds):
            yield auto_rate.choose(program, lambda x, s=seed: program.start([x], [s]), usual)

    results = {}
    for name, grid in GRIDS.items():
        rates = list(chosen(name))
        results[name] = {
            "grid": {rate: accuracies(name, [rate] * seeds) for rate in grid},
            "auto_rates": rates,
            "auto": accuracies(name, rates),
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    for task in args.tasks:
        results = measure(*TASKS[task], args.out / task)
        folder.write_json(args.out / f"{task}.json", results)
        for name, found in results.items():
            best, rate = max((statistics.fmean(row), rate) for rate, row in found["grid"].items())
            auto = f"{statistics.fmean(found['auto']):.1%} at {found['auto_rates']}"
            print(f"{task}, {name}: the grid has {best:.1%} at {rate}, and auto {auto}", flush=True)


if __name__ == "__main__":
    main()
