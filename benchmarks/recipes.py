"""Sets the recipes against tuned Muon and AdamW on full-size VGG16 and all of CIFAR-10.

    OPTAX_TS_DATA=DIR python benchmarks/recipes.py --out DIR

It needs a GPU. The recipes run with their defaults, and the command can be stopped and repeated.
"""

import argparse
from pathlib import Path

import optax_ts
from optax_ts.training import catalogue, workload
from optax_ts.training.comparison import compare
from optax_ts.training.config import CompareConfig

UNTUNED = {
    "preconditioned-two-step": lambda total_steps: optax_ts.preconditioned_two_step(
        total_steps=total_steps
    ),
    "whitened-two-step": lambda total_steps: optax_ts.whitened_two_step(total_steps=total_steps),
}
OPTIMIZERS = UNTUNED | {"muon": "muon", "adamw": "adamw"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS)
    parser.add_argument("--width", type=float, default=1.0)
    parser.add_argument("--steps", type=int, default=348, help="4 epochs by default")
    args = parser.parse_args()
    work = workload.load(CompareConfig(dataset="cifar10", model="vgg16", width=args.width))
    for name in args.optimizers:  # Each has its own folder, so that several commands can share.
        compare(
            *work.task[:3],
            {name: OPTIMIZERS[name]},
            steps=args.steps,
            batch_size=512,
            augment=True,
            trials=6,
            spacing=2.5,
            seeds=3,
            rates=catalogue.MODELS["vgg16"].rates,
            out=args.out / name,
            task={"model": "vgg16", "width": args.width, "precision": work.precision},
        )


if __name__ == "__main__":
    main()
