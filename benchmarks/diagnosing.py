"""Times what `--diagnose` and `--learning-rate auto` add to a whole `optax-ts train` command.

    OPTAX_TS_DATA=DIR python benchmarks/diagnosing.py --out benchmarks/results

Each command runs first with no compiled programs, and then again with those that it left. The
commands take turns, and each time is the median over the rounds.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from optax_ts.training import folder

RUNS = {"digits": "", "cifar10": "--dataset cifar10 --epochs 4"}
OPTIONS = {"plain": "", "diagnose": "--diagnose", "auto": "--learning-rate auto"}


def twice(options: str) -> list[float]:
    """Returns the seconds of a first and a second run."""
    seconds = []
    with tempfile.TemporaryDirectory() as work:
        for out in "first", "second":
            command = [sys.executable, "-m", "optax_ts", "train", "--out", f"{work}/{out}"]
            environment, start = os.environ | {"XDG_CACHE_HOME": work}, time.perf_counter()
            subprocess.run(
                command + options.split(), env=environment, check=True, stdout=subprocess.DEVNULL
            )
            seconds.append(time.perf_counter() - start)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="folder for the results")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    results: dict[str, dict] = {}
    for run, base in RUNS.items():
        rounds = [{k: twice(f"{base} {x}") for k, x in OPTIONS.items()} for _ in range(args.rounds)]
        results[run] = {
            name: {
                key: round(statistics.median(row[name][i] for row in rounds), 2)
                for i, key in enumerate(("first_s", "second_s"))
            }
            for name in OPTIONS
        }
        print(run, results[run], flush=True)
    if args.out:
        folder.write_json(args.out / "diagnosing.json", results)


if __name__ == "__main__":
    main()
