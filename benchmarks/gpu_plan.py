"""The parts that gpu.py runs, the most valuable first.

The estimates are generous ones for an H100, and are mostly compilation.
"""

import json
import sys
from pathlib import Path
from typing import Any

from resumable import Part

# Large enough for Adam to take three milliseconds on an H100, far longer than it takes to launch.
MAIN_TREE = "320M in 8 leaves"
_MAIN = [
    "compact_two_step",
    "two_step",
    "stochastic_two_step",
    "preconditioned_two_step",
    "whitened_two_step",
    "optax.contrib.muon",
]
_VARIANTS = [
    "optax.sgd, momentum",
    "compact_two_step, bfloat16",
    "compact_two_step, heavy ball",
    "compact_two_step, heavy ball, bfloat16",
    "compact_two_step, rho0 ramp",
    "two_step, heavy ball",
]
_TRAINING_TESTS = "tests/training/test_cifar10_training.py"
_CONVOLUTIONS = (
    "tests/training/test_gpu.py::test_bfloat16_values_and_gradients_match_lax_in_float32"
)
_TRAIN_EXTRA = ["flax", "matplotlib", "orbax", "safetensors", "sklearn", "tyro"]


def part(name: str, estimate: float, job: str, **options: Any) -> Part:
    script = str(Path(__file__).with_name("gpu_jobs.py"))
    return Part(name, [sys.executable, script, job, json.dumps(options)], estimate)


def plan(*, rehearsal: bool) -> list[Part]:
    """Returns the parts for a GPU, or one of each kind at toy size for a CPU."""
    device = "cpu" if rehearsal else "gpu"
    round_seconds, rounds, batch_size = (0.01, 3, 2) if rehearsal else (0.25, 9, 128)
    common = {"device": device, "round_seconds": round_seconds}

    def updates(title: str, estimate: float, tree: str, names: list[str]) -> Part:
        options = {"tree": tree, "names": names, "rounds": rounds, "torch": names != _MAIN}
        return part(f"updates/{title}", estimate, "updates", **common, **options)

    def training(network: str, side: str, estimate: float) -> Part:
        size = {"batch_size": batch_size, "seconds": 2 * rounds * round_seconds}
        name = f"training/{network}/{side}"
        return part(name, estimate, "training", side=side, network=network, **common, **size)

    def tests(title: str, estimate: float, target: str, *needs: str) -> Part:
        options = {"target": target, "needs": needs, "cifar10": target.startswith(_TRAINING_TESTS)}
        return part(f"tests/{title}", estimate, "tests", **options)

    def learns(title: str, estimate: float, test: str = "") -> Part:
        test = test or f"test_full_size_networks_on_a_gpu[{title}]"
        return tests(title, estimate, f"{_TRAINING_TESTS}::{test}", *_TRAIN_EXTRA)

    if rehearsal:
        return [
            updates("main", 40, "2 tiny leaves", _MAIN),
            training("alexnet", "optax_ts", 40),
            training("alexnet", "torch.compile", 40),
            learns("alexnet", 40, "test_narrow_networks_learn[alexnet]"),
            tests("convolutions", 40, _CONVOLUTIONS),
            updates("variants", 40, "2 tiny leaves", _VARIANTS),
        ]
    return [
        updates("main", 70, MAIN_TREE, _MAIN),
        tests("digits", 50, "tests/training/test_gpu.py::test_digits_are_learned", *_TRAIN_EXTRA),
        learns("fast-cnn", 60, "test_fast_cnn_reaches_94_percent_on_a_gpu"),
        training("fast-cnn", "optax_ts", 35),
        training("fast-cnn", "torch.compile", 50),
        training("fast-cnn", "cuda-graphs", 45),
        training("vgg16", "optax_ts", 45),
        training("vgg16", "torch.compile", 70),
        training("alexnet", "optax_ts", 35),
        training("alexnet", "torch.compile", 50),
        tests("convolutions", 30, _CONVOLUTIONS),
        learns("small-cnn", 45, "test_small_cnn_reaches_72_percent_in_four_epochs"),
        learns("vgg16", 70),
        learns("alexnet", 55),
        training("efficientnetv2", "optax_ts", 130),
        training("efficientnetv2", "torch.compile", 170),
        learns("efficientnetv2", 150),
        updates("variants", 50, "160M in 16 leaves", _VARIANTS),
        training("vgg16", "cuda-graphs", 60),
        training("alexnet", "cuda-graphs", 45),
        training("efficientnetv2", "plain-conv", 110),
        training("vgg16", "plain-conv", 45),
        updates("40M", 45, "40M in 40 leaves", _MAIN),
        tests("recurrence", 80, "tests/optimizers/test_recurrence.py"),
        learns("pretrained", 150),
        training("efficientnetv2", "cuda-graphs", 150),
        updates("small", 90, "200 small leaves", ["compact_two_step", "two_step"]),
    ]
