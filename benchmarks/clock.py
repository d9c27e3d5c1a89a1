"""Turns the suite's ratios of steps into ratios of seconds, by timing one training step of each.

    OPTAX_TS_DATA=DIR python benchmarks/clock.py --suite benchmarks/results/suite

The optimizers take turns in one process, and each time is the median over the rounds. Compilation
and scoring are left out. Above 1, a recipe reaches the rival's loss sooner.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import jax

from optax_ts.training import catalogue, folder
from optax_ts.training.suite import study

RIVALS = ("adamw", "muon")
ROUNDS, ROUND_SECONDS = 5, 0.3


def step_seconds(task: str) -> dict[str, float]:
    """Returns the time of one step under each optimizer."""
    names = (*RIVALS, *catalogue.RECIPES)
    runner = study.runner_for(task, dict(zip(names, names, strict=True)), None, math.inf)

    def timer(name: str) -> Callable[[], float]:
        trial = runner.first(name, 0)
        program, settings = runner.program(trial), [runner.setting(trial)]
        state, engine = program.start(settings, [0]), program.engine
        given = engine.shuffle(state.key, state.step), program.lay(settings), engine.train

        def seconds(steps: int) -> float:
            nonlocal state
            start = time.perf_counter()
            state = jax.block_until_ready(program.advance(state, *given, steps))
            return (time.perf_counter() - start) / steps

        seconds(1)
        steps = max(4, min(round(ROUND_SECONDS / seconds(2)), settings[0]["steps"] // (ROUNDS + 1)))
        return lambda: seconds(steps)

    timers = {name: timer(name) for name in names}
    rounds = [{name: seconds() for name, seconds in timers.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(row[name] for row in rounds) for name in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", type=Path, required=True, help="a finished run of the suite")
    args = parser.parse_args()
    results = {}
    for task, found in folder.read_json(args.suite / "summary.json")["tasks"].items():
        seconds = step_seconds(task)
        results[task] = {"step_ms": {name: round(1e3 * x, 3) for name, x in seconds.items()}}
        for recipe in catalogue.RECIPES:
            ratios = found["optimizers"][recipe]["step_ratios"]
            results[task][recipe] = {
                rival: round(ratios[rival]["ratio"] * seconds[rival] / seconds[recipe], 2)
                for rival in RIVALS
            }
        print(task, results[task], flush=True)
    folder.write_json(args.suite / "clock.json", results)


if __name__ == "__main__":
    main()
