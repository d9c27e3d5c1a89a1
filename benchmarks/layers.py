"""Times training with each of the networks' own layers replaced by the plain one, on a CPU.

    python benchmarks/layers.py --out DIR

A figure is the speed with the part over the speed without it. The forms of a network take turns.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from flax import nnx
from flax_networks import Workload
from networks import BATCH_SIZE, NETWORKS, processor
from timing import elapsed, steps_for

from optax_ts.training import conv
from optax_ts.training.models import layers

# What each part is called in its module, and what takes its place.
PLAIN: dict[str, tuple[Any, str, Any]] = {
    "Winograd": (conv, "_WINOGRAD_MIN_FEATURES", 10**9),
    "stored tiles": (conv, "_in_memory", lambda x, batch_axis: x),
    "pooling": (layers, "max_pool", lambda x: nnx.max_pool(x, (2, 2), (2, 2))),
}


def compiled(network: str) -> Workload:
    conv._convolve.clear_cache()  # type: ignore[attr-defined]
    work = Workload(network, "float32", BATCH_SIZE, plain_conv=False)
    work.train(1)
    return work


def gains(network: str, seconds: float, rounds: int) -> dict[str, float]:
    whole, found = compiled(network), {}
    steps = steps_for(whole.train, seconds)
    for part, replacement in PLAIN.items():
        with mock.patch.object(*replacement):
            plain = compiled(network)
        ratios = [elapsed(plain.train, steps) / elapsed(whole.train, steps) for _ in range(rounds)]
        found[part] = round(statistics.median(ratios), 2)
        print(network, part, found[part], flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--seconds", type=float, default=1.5, help="the length of a turn")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    found = {name: gains(name, args.seconds, args.rounds) for name in args.networks}
    report = {"processor": processor(), "jax": jax.__version__, "gains": found}
    (args.out / "layers.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
