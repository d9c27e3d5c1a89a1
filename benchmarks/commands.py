"""Runs the commands and examples whose results the manual quotes, and keeps their last lines.

    OPTAX_TS_DATA=DIR python benchmarks/commands.py --out benchmarks/results

Each runs once, with seed 0.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from optax_ts.training import folder

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
SMALL_CNN = "train --dataset cifar10 --epochs 4"
COMMANDS = [
    "train",
    SMALL_CNN,
    f"{SMALL_CNN} --optimizer preconditioned-two-step",
    "cifar10_nnx.py",
    "cifar10_linen.py",
    "finetune.py",
]


def last_line(command: str) -> str:
    first, *options = command.split()
    program = [str(EXAMPLES / first)] if first.endswith(".py") else ["-m", "optax_ts", first]
    with tempfile.TemporaryDirectory() as work:
        printed = subprocess.check_output([sys.executable, *program, *options], cwd=work, text=True)
    return printed.splitlines()[-1].partition("%")[0] + "%"  # Its speed may follow.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for the results")
    args = parser.parse_args()
    folder.write_json(args.out / "commands.json", {line: last_line(line) for line in COMMANDS})


if __name__ == "__main__":
    main()
