"""Times one jitted, donated `update` + `apply_updates`, as a ratio to `optax.adam`.

    python benchmarks/optimizers.py --out benchmarks/results

The optimizers take turns in one process, and each ratio is the median over the rounds. PyTorch's
fused Adam joins them if PyTorch is installed. `dispatch_ms` is the host's time to launch a step:
where it comes near `ms` on a GPU, the figure is that of the host and not of the update.
"""

import argparse
import dataclasses
import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from timing import elapsed, steps_for

import optax_ts

BALL = optax_ts.presets.heavy_ball(0.9)
OPTIMIZERS = {
    "optax.adam": optax.adam(1e-3),
    "optax.sgd, momentum": optax.sgd(1e-3, momentum=0.9),
    "compact_two_step": optax_ts.compact_two_step(1e-3),
    "compact_two_step, bfloat16": optax_ts.compact_two_step(1e-3, accumulator_dtype=jnp.bfloat16),
    "compact_two_step, heavy ball": optax_ts.compact_two_step(1e-3, **BALL),
    "compact_two_step, heavy ball, bfloat16": optax_ts.compact_two_step(
        1e-3, **BALL, accumulator_dtype=jnp.bfloat16
    ),
    "compact_two_step, rho0 ramp": optax_ts.compact_two_step(
        1e-3, rho0=optax_ts.schedules.rho0_ramp()
    ),
    "two_step": optax_ts.two_step(1e-3),
    "two_step, heavy ball": optax_ts.two_step(1e-3, **BALL),
    "stochastic_two_step": optax_ts.stochastic_two_step(1e-3, steps_per_epoch=390),
    "preconditioned_two_step": optax_ts.preconditioned_two_step(total_steps=100_000),
    "whitened_two_step": optax_ts.whitened_two_step(total_steps=100_000),
    "optax.contrib.muon": optax.contrib.muon(1e-3),
}
# The last three multiply matrices, which at these sizes takes a CPU too long to be a default.
ELEMENTWISE = list(OPTIMIZERS)[:-3]
TREES = {
    "40M in 1 leaf": [(8000, 5000)],
    "40M in 40 leaves": [(1000, 1000)] * 40,
    "200 small leaves": [(8 + i, 16) for i in range(200)],
    "160M in 16 leaves": [(4000, 2500)] * 16,
    "320M in 8 leaves": [(8000, 5000)] * 8,
    "60 small matrices": [(64, 64), (64, 128), (128, 64)] * 20,
    "2,000 small matrices": [(16, 16), (16, 32), (32, 16), (32, 32)] * 500,
    "4 large matrices": [(1024, 1024), (512, 2048)] * 2,
    "2 tiny leaves": [(32, 16)] * 2,
}


@dataclasses.dataclass(frozen=True)
class Runner:
    """`launch` asks a device for some steps, and `wait` returns when they are done."""

    launch: Callable[[int], None]
    wait: Callable[[], object]

    def __call__(self, steps: int) -> None:
        self.launch(steps)
        self.wait()


def jax_runner(
    optimizer: optax.GradientTransformation, grads: list[jax.Array]
) -> tuple[Runner, dict[str, float]]:
    """Returns the runner of an optimizer, and facts of its compilation."""

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = [jnp.ones_like(grad) for grad in grads]
    live = params, optimizer.init(params)
    jax.clear_caches()
    start = time.perf_counter()
    compiled: Any = jax.jit(step, donate_argnums=(0, 1)).lower(*live, grads).compile()
    facts = {
        "compile_s": time.perf_counter() - start,
        "temporary_mb": compiled.memory_analysis().temp_size_in_bytes / 1e6,
        "state_mb": sum(leaf.nbytes for leaf in jax.tree.leaves(live[1])) / 1e6,
    }

    def launch(steps: int) -> None:
        nonlocal live
        for _ in range(steps):
            live = compiled(*live, grads)

    return Runner(launch, lambda: jax.block_until_ready(live)), facts


def torch_runner(shapes: list[tuple[int, int]]) -> Runner:
    """Returns the runner of PyTorch's fused Adam, on the device that JAX uses."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    params = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = torch.optim.Adam(params, lr=1e-3, fused=True)

    def launch(steps: int) -> None:
        for _ in range(steps):
            optimizer.step()

    return Runner(launch, torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize)


def measure(
    tree: str, names: list[str], *, rounds: int, round_seconds: float, torch: bool
) -> dict[str, dict[str, float]]:
    """Returns, for each optimizer, its milliseconds a step and its speed relative to Adam."""
    shapes = TREES[tree]
    noise = jax.random.normal(jax.random.key(0), (max(a * b for a, b in shapes),))
    grads = [noise[: a * b].reshape(a, b) for a, b in shapes]
    runners, rows = {}, {}
    for name in dict.fromkeys(["optax.adam", *names]):
        runners[name], rows[name] = jax_runner(OPTIMIZERS[name], grads)
    if torch:
        runners["torch fused Adam"], rows["torch fused Adam"] = torch_runner(shapes), {}

    seconds: dict[str, list[float]] = {name: [] for name in runners}
    dispatch: dict[str, list[float]] = {name: [] for name in runners}
    steps = {name: steps_for(run, round_seconds) for name, run in runners.items()}
    for _ in range(rounds):
        for name, run in runners.items():
            # One step on an idle device: behind a full queue, a launch would wait for the device.
            dispatch[name].append(elapsed(run.launch, 1))
            run.wait()
            seconds[name].append(elapsed(run, steps[name]) / steps[name])
    for name, row in rows.items():
        ratios = [a / b for a, b in zip(seconds["optax.adam"], seconds[name], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        row.update(ms=1e3 * statistics.median(seconds[name]), ratio=middle, q1=low, q3=high)
        row.update(dispatch_ms=1e3 * statistics.median(dispatch[name]), steps=steps[name])
    return {name: {k: round(v, 3) for k, v in row.items()} for name, row in rows.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="folder for the results")
    parser.add_argument("--trees", nargs="+", choices=TREES, default=list(TREES)[:3])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=ELEMENTWISE)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--round-seconds", type=float, default=0.1, help="for each optimizer")
    args = parser.parse_args()

    torch = importlib.util.find_spec("torch") is not None
    results: dict[str, Any] = {"jax": jax.__version__, "device": jax.devices()[0].device_kind}
    for tree in args.trees:
        results[tree] = measure(
            tree, args.optimizers, rounds=args.rounds, round_seconds=args.round_seconds, torch=torch
        )
        print(tree)
        for name, row in results[tree].items():
            print(f"  {name:30}", *(f"{key}={value:<9g}" for key, value in row.items()))
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        path = args.out / f"optimizers-{jax.default_backend()}-jax-{jax.__version__}.json"
        path.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
