"""Times the networks against PyTorch and, on a CPU, VGG16 against stock Flax layers.

    python benchmarks/networks.py --out DIR

Each side runs in a fresh process, in turn, on the device that JAX chooses. A training step is the
forward and backward passes and SGD with momentum, on one batch that is already on the device.
"""

import argparse
import importlib
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timing import elapsed, steps_for

NETWORKS = ("fast-cnn", "alexnet", "vgg16", "efficientnetv2")
BATCH_SIZE = 128
# Each PyTorch side, with its mode of `torch.compile`. "pytorch" is eager on a CPU.
TORCH_SIDES = {"pytorch": None, "torch.compile": "default", "cuda-graphs": "reduce-overhead"}
# The time between waits. On a CPU it is that of `optax-ts train`.
ROUND_SECONDS = {"cpu": 3.0, "gpu": 0.25}
MIN_SAMPLES = 3


def throughput(
    action: Callable[[int], object], batch_size: int, seconds: float, round_seconds: float
) -> dict[str, float]:
    """Times a first call, which compiles, and then the median of many."""
    first = elapsed(action, 1)
    steps = steps_for(action, round_seconds) if round_seconds else 1
    samples: list[float] = []
    while len(samples) < MIN_SAMPLES or sum(samples) < seconds:
        samples.append(elapsed(action, steps))
    return {
        "first_call_seconds": round(first, 2),
        "images_per_second": round(batch_size * steps / statistics.median(samples), 1),
    }


def measure(
    side: str,
    network: str,
    precision: str,
    device: str,
    seconds: float,
    *,
    batch_size: int = BATCH_SIZE,
    round_seconds: float | None = None,
    evaluate: bool = True,
) -> dict[str, Any]:
    """Measures one side in this process, which must not have imported it yet."""
    start = time.perf_counter()
    module = importlib.import_module("torch_networks" if side in TORCH_SIDES else "flax_networks")
    imported = time.perf_counter()
    if side in TORCH_SIDES:
        mode = TORCH_SIDES[side] or ("default" if device == "gpu" else None)
        work = module.Workload(network, precision, batch_size, device=device, mode=mode)
    else:
        name = f"stock-{network}" if side == "stock-flax" else network
        work = module.Workload(name, precision, batch_size, plain_conv=side == "plain-conv")
    result = {
        **work.facts,
        "import_seconds": round(imported - start, 2),
        "build_seconds": round(time.perf_counter() - imported, 2),
    }
    if round_seconds is None:
        round_seconds = ROUND_SECONDS[work.facts["device"]]
    result["train"] = throughput(work.train, batch_size, seconds, round_seconds)
    # On a GPU, a second torch.compile would take minutes.
    if evaluate and work.facts["device"] == "cpu":
        result["evaluate"] = throughput(work.evaluate, batch_size, seconds / 2, round_seconds)
    return result


def run(side: str, network: str, device: str, args: argparse.Namespace) -> dict[str, Any]:
    """Measures one side in a fresh process."""
    python = args.torch_python if side == "pytorch" else sys.executable
    job = json.dumps([side, network, args.precision, device, args.seconds])
    row: dict[str, Any] = {"network": network, "side": side}
    try:
        output = subprocess.check_output([python, __file__, "--job", job], timeout=args.timeout)
    except subprocess.TimeoutExpired:
        return row | {"error": f"not finished after {args.timeout:g} s"}
    except subprocess.CalledProcessError as error:
        return row | {"error": f"exit status {error.returncode}"}
    return row | json.loads(output.splitlines()[-1])


def describe(row: dict[str, Any]) -> str:
    label = f"{row['network']:15} {row['side']:11}"
    if "error" in row:
        return f"{label} {row['error']}"
    rates = "".join(
        f" {phase} {row[phase]['images_per_second']:8.1f} images/s"
        f" (first call {row[phase]['first_call_seconds']:5.1f} s),"
        for phase in ("train", "evaluate")
        if phase in row
    )
    return f"{label}{rates} import {row['import_seconds']} s, build {row['build_seconds']} s"


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--name", default="networks", help="the results go to OUT/NAME.json")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--no-stock", action="store_true", help="leave out stock Flax layers")
    parser.add_argument("--seconds", type=float, default=4, help="to time each side's training")
    parser.add_argument("--timeout", type=float, default=240, help="seconds allowed to each side")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        print(json.dumps(measure(*args.job)))
        return

    rows = []
    for network in args.networks:
        ours = run("optax_ts", network, "", args)
        if "error" in ours:
            sys.exit(describe(ours))
        print(describe(ours), flush=True)
        rows.append(ours)
        stock = network == "vgg16" and ours["device"] == "cpu" and not args.no_stock
        for side in ("pytorch", "stock-flax") if stock else ("pytorch",):
            rows.append(run(side, network, ours["device"], args))
            print(describe(rows[-1]), flush=True)

    report = {
        "processor": processor(),
        "cores": os.cpu_count(),
        "allocator": os.environ.get("GLIBC_TUNABLES", "default"),
        "precision": args.precision,
        "batch_size": BATCH_SIZE,
        "rows": rows,
    }
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{args.name}.json").write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
