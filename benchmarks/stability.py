"""Times `optax_ts.stability`, and draws the picture in its manual.

    python benchmarks/stability.py --out benchmarks/results
    python benchmarks/stability.py --picture docs/images/stability.png

Calls are eager and include the checks on their input. Each time but those named `first` is the
median of five calls after one to warm up.
"""

import argparse
import functools
import json
import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_ts import presets, schedules, stability

PRINTED_RAMPS: dict[str, Any] = {
    "rho0": schedules.rho0_ramp(1.9, 2.0, 1000),
    "sigma0": schedules.sigma0_ramp(1.0, 1.5, 10_000),
    "sigma1": 0.1,
}
HALVING = schedules.halving_rate(0.01, 7800)


def once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return 1e3 * (time.perf_counter() - start)


def warm(call: Callable[[], Any]) -> float:
    once(call)
    return statistics.median(once(call) for _ in range(5))


def check_ramps(total_steps: int) -> stability.ScheduleReport:
    return stability.check_schedule(HALVING, 10.5, total_steps=total_steps, **PRINTED_RAMPS)


def schedule_times() -> dict[str, float]:
    """Run this first, so that its first call also pays for starting JAX's backend."""

    def plain_python() -> stability.ScheduleReport:
        return stability.check_schedule(lambda k: 0.1 if k < 9 else 0.01, 10, total_steps=60_000)

    return {
        "first_ms": once(lambda: check_ramps(60_000)),
        "later_ms": warm(lambda: check_ramps(60_000)),
        "plain_python_first_ms": once(plain_python),
    }


def map_times() -> dict[str, float]:
    """Compare a 1000 x 1000 map with `numpy.roots` on 5,000 of its points."""
    h, rho0 = np.linspace(0.001, 4, 1000), np.linspace(0.5, 1.999, 1000)
    rows, columns = np.random.default_rng(0).integers(1000, size=(2, 5000))

    def verdicts() -> jax.Array:
        return stability.is_stable(h[:, None], 1.0, rho0=rho0, sigma1=0.1)

    def roots() -> np.ndarray:
        points = zip(h[rows], rho0[columns], strict=True)
        return np.array([abs(np.roots([1, x - r, x / 10 + r - 1])).max() < 1 for x, r in points])

    first, later, loop = once(verdicts), warm(verdicts), warm(roots) * 1e6 / len(rows)
    return {
        "first_ms": first,
        "later_ms": later,
        "numpy_roots_scaled_ms": loop,
        "first_speedup": loop / first,
        "later_speedup": loop / later,
        "disagreements": int((np.asarray(verdicts())[rows, columns] != roots()).sum()),
    }


def quadratic(x: jax.Array, eigenvalues: jax.Array) -> jax.Array:
    return jnp.sum(eigenvalues * x**2) / 2


def call_times(size: int) -> dict[str, float]:
    """Time each numerical function on `size` points, steps or weights."""
    x = np.linspace(0.1, 0.9, size, dtype=np.float32)
    triples = np.stack([np.ones_like(x), x, x], axis=-1)
    spectrum = 1 / jnp.arange(1, size + 1)
    calls: dict[str, tuple[Any, ...]] = {
        "is_stable": (x, 10.0),
        "convergence_rate": (x, 10.0),
        "max_learning_rate": (x,),
        "min_learning_rate": (x,),
        "check_conditions": (x, 10.0),
        "fastest_setting": (x, 10.0),
        "stable_setting": (triples, 10.0),
        "step_down": (triples,),
        "step_up": (triples,),
        "sharpness": (quadratic, spectrum, spectrum),
    }
    times = {
        name: warm(functools.partial(getattr(stability, name), *calls[name])) for name in calls
    }
    return {**times, "check_schedule": warm(lambda: check_ramps(size))}


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 8), layout="constrained")
    triangle, region, rate, response = figure.subplots(2, 2).flat
    stability.plot_triangle(check_ramps(60_000), ax=triangle)
    stability.plot_region(sigma1=0.1, ax=region)
    methods: dict[str, Any] = {
        "gradient descent": presets.heavy_ball(0.0),
        "heavy ball": presets.heavy_ball(0.9),
        "Nesterov": presets.nesterov(0.9),
        "sigma1 = 0.5": {"sigma1": 0.5},
    }
    curvatures = np.logspace(-3, 2, 2000)
    for label, weights in methods.items():
        stability.plot_convergence_rate(0.1, curvatures, **weights, label=label, ax=rate)
        stability.plot_frequency_response(**weights, label=label, ax=response)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="the folder for stability.json")
    parser.add_argument("--picture", type=Path, help="draw to this file instead of timing")
    options = parser.parse_args()
    if options.picture:
        draw(options.picture)
        return
    times = {
        "schedule_of_60000_steps": schedule_times(),
        "map_of_1000_by_1000": map_times(),
        "size_1_ms": call_times(1),
        "size_1000000_ms": call_times(1_000_000),
    }
    setup = {
        "machine": f"{platform.machine()}, {os.cpu_count()} cores, {jax.default_backend()}",
        "python": platform.python_version(),
        "jax": jax.__version__,
        "numpy": np.__version__,
    }
    text = json.dumps(setup | jax.tree.map(lambda t: float(f"{t:.3g}"), times), indent=2)
    print(text)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "stability.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
