"""Trains fast-cnn on CIFAR-10 over several seeds, or sets the recipes against tuned rivals on it.

    OPTAX_TS_DATA=DIR python benchmarks/fast_cnn.py seeds --out DIR
    OPTAX_TS_DATA=DIR python benchmarks/fast_cnn.py rivals --out DIR

The recipes run with their defaults. Either command can be stopped and repeated.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import jax
from recipes import UNTUNED

from optax_ts.training import catalogue, workload
from optax_ts.training.comparison import compare
from optax_ts.training.config import CompareConfig, TrainConfig
from optax_ts.training.run import train

NETWORK = {"dataset": "cifar10", "model": "fast-cnn"}
RIVALS = ("muon", "adamw", "nesterov", "stochastic-two-step")
KEPT = ("test_accuracy", "averaged_test_accuracy", "train_seconds", "images_per_second")


def seeds(args: argparse.Namespace) -> None:
    """Adds a line to OUT/DEVICE.jsonl for each run that it lacks."""
    path = args.out / f"{jax.default_backend()}.jsonl"
    done = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    for optimizer, epochs, seed in itertools.product(args.optimizers, args.epochs, args.seeds):
        options = {"optimizer": optimizer, "width": args.width, "epochs": epochs, "seed": seed}
        if any(options.items() <= row.items() for row in done):
            continue
        with tempfile.TemporaryDirectory() as out:
            begun = time.perf_counter()
            summary = train(TrainConfig(**NETWORK, **options, out=Path(out)))
            whole = time.perf_counter() - begun
        figures = {name: round(summary[name], 4) for name in KEPT} | {"seconds": round(whole, 1)}
        facts = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
        with path.open("a") as file:
            print(json.dumps(options | figures | facts), file=file)


def rivals(args: argparse.Namespace) -> None:
    """Compares on the small run: half the width, for 6 epochs."""
    work = workload.load(CompareConfig(**NETWORK, width=0.5))
    compare(
        *work.task[:3],
        UNTUNED | {name: name for name in RIVALS},
        epochs=6,
        batch_size=work.options.batch_size,
        augment=work.task.augment,
        label_smoothing=work.task.label_smoothing,
        trials=14,
        spacing=2.0,
        seeds=5,
        rates=work.rates,
        out=args.out / "rivals",
        task={"model": "fast-cnn", "width": 0.5, "precision": work.precision},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("seeds", "rivals"))
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--optimizers", nargs="+", default=catalogue.RECIPES)
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--epochs", nargs="+", type=int, default=[6, 8, 10])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    (seeds if args.job == "seeds" else rivals)(args)


if __name__ == "__main__":
    main()
