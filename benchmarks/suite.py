"""Tunes and runs the suite's rivals, and stores them in the package.

    OPTAX_TS_DATA=DIR python benchmarks/suite.py --out runs/rivals

A rival that is stored already is skipped; delete its file in optax_ts/training/suite/rivals after
changing a task. The command can be stopped and repeated, and several can run at once.
"""

import argparse
import math
from pathlib import Path

from optax_ts.training import catalogue
from optax_ts.training.comparison import trials
from optax_ts.training.suite import study

RIVALS = ["adamw", "muon", "kron"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for unfinished work")
    parser.add_argument("--tasks", nargs="+", choices=catalogue.SUITE, default=catalogue.SUITE)
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=RIVALS)
    args = parser.parse_args()
    for task in args.tasks:
        for rival in args.rivals:
            path = study.RIVALS / task / f"{rival}.jsonl"
            if path.exists() or (rival == "kron" and catalogue.SUITE[task].held_out):
                continue
            print("Task", task, flush=True)
            out = args.out / task / rival
            done = study.measure(task, {rival: rival}, None, out, math.inf, quiet=False)
            path.parent.mkdir(parents=True, exist_ok=True)
            # Seconds would say nothing of another machine.
            trials.write(path, [trial._replace(seconds=()) for trial in done[rival]])


if __name__ == "__main__":
    main()
