"""Sets `--learning-rate auto` against a grid of seven rates, on validation accuracy.

    OPTAX_TS_DATA=DIR python benchmarks/auto_rate.py --out benchmarks/results/auto-rate

Finished trials are kept in `--out`, so the command can be stopped and repeated.
"""

import argparse
import functools
import json
import statistics
from pathlib import Path

from optax_ts.training import auto_rate, catalogue, data, optimizers, workload
from optax_ts.training.comparison.trials import Runner, Trial
from optax_ts.training.config import TaskConfig
from optax_ts.training.engine import Engine, Loop
from optax_ts.training.learner import Learner

NAME = "stochastic-two-step"
GRID = [0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64]
CIFAR = functools.partial(TaskConfig, dataset="cifar10")
# Name: (task, seeds)
TASKS = {
    "digits-mlp": (TaskConfig(), 5),
    "digits-small-cnn": (TaskConfig(model="small-cnn", epochs=20), 3),
    "cifar10-mlp": (CIFAR(model="mlp", epochs=4), 3),
    "cifar10-small-cnn": (CIFAR(epochs=4, width=0.5), 1),
    "cifar10-alexnet": (CIFAR(model="alexnet", epochs=8, width=0.25, train_size=15_000), 1),
    # These two had no part in calibrating the rule.
    "cifar10-small-cnn-augmented": (
        CIFAR(epochs=4, width=0.25, batch_size=64, augment=True, train_size=25_000),
        2,
    ),
    "cifar10-vgg16": (CIFAR(model="vgg16", epochs=3, width=0.125, train_size=15_000), 1),
}


def measure(config: TaskConfig, seeds: int, out: Path) -> dict:
    """Returns the validation accuracy of each seed, at each rate of the grid and at its own."""
    task, options, *_ = workload.load(config.checked())
    train, validation = data.hold_out(task.train)
    learner = Learner(
        task._replace(train=train), batch_size=options.batch_size, epochs=options.epochs
    )
    engine = Engine(learner)
    runner = Runner(engine, {NAME: optimizers.Contender(optimizers.algorithm2)}, validation)
    out.mkdir(parents=True, exist_ok=True)
    runner.keep_in(out, replay=False)

    def accuracies(rates: list[float]) -> list[float]:
        trials = runner.run([Trial(NAME, rate, seed) for seed, rate in enumerate(rates)])
        return [max(trial.merit[0], 0) for trial in trials]

    grid = {rate: accuracies([rate] * seeds) for rate in GRID}
    program, total, rates = runner.program(runner.first(NAME, 0)), learner.length.total_steps, []
    for seed in range(seeds):
        loop = Loop(program, program.start([{"learning_rate": 0}], [seed]), total)
        rates.append(auto_rate.suggest(loop, engine, catalogue.OPTIMIZERS[NAME].coefficients))
    return {"grid": grid, "auto_rates": rates, "auto": accuracies(rates)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    for name in args.tasks:
        result = measure(*TASKS[name], args.out / name)
        (args.out / f"{name}.json").write_text(json.dumps(result) + "\n")
        means = {rate: round(statistics.fmean(row), 4) for rate, row in result["grid"].items()}
        print(name, means, result["auto_rates"], f"{statistics.fmean(result['auto']):.4f}")


if __name__ == "__main__":
    main()
