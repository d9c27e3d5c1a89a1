"""Times the calls that take a whole model, on one model and on another ten times as large.

    python benchmarks/calls.py --out benchmarks/results

Each call runs once in a fresh process, so its time includes compiling. Its memory is what it adds
to the peak of that process, in copies of the weights.
"""

import argparse
import json
import multiprocessing
import resource
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_ts
from optax_ts import stability

LAYERS = (6, 60)
WIDTH = 512
ADAM = optax.adam(1e-4)


def loss(params: Any, x: jax.Array) -> jax.Array:
    for layer in params:
        x = x + jnp.tanh(x @ layer["kernel"] + layer["bias"]) / len(params)
    return jnp.mean(x**2)


def first_update(optimizer: Any, params: Any) -> Any:
    return jax.jit(optimizer.update)(params, optimizer.init(params), params)


CALLS = {
    "layout": lambda params, x: optax_ts.layout(params),
    "migrate_state": lambda params, x: optax_ts.migrate_state(
        state := optax_ts.two_step(0.1).init(params), state, params
    ),
    "adam, first update": lambda params, x: first_update(ADAM, params),
    "preconditioned_two_step, first update": lambda params, x: first_update(
        optax_ts.preconditioned_two_step(total_steps=100), params
    ),
    "whitened_two_step, first update": lambda params, x: first_update(
        optax_ts.whitened_two_step(total_steps=100), params
    ),
    "track_reflection, first update": lambda params, x: first_update(
        stability.track_reflection(), params
    ),
    "sharpness": lambda params, x: stability.sharpness(loss, params, x, max_products=30),
    "diagnose": lambda params, x: stability.diagnose(loss, params, ADAM, None, x),
}


def measure(name: str, layers: int) -> dict[str, float]:
    keys = jax.random.split(jax.random.key(0), layers)
    kernels = (jax.random.normal(key, (WIDTH, WIDTH)) / WIDTH**0.5 for key in keys)
    params = [{"kernel": kernel, "bias": jnp.zeros(WIDTH)} for kernel in kernels]
    x = jax.block_until_ready(params[-1]["kernel"][:32] * WIDTH**0.5)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    jax.block_until_ready(CALLS[name](params, x))
    seconds = time.perf_counter() - start
    added = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)  # On Linux.
    weights = optax.tree.size(params)
    return {"weights": weights, "seconds": round(seconds, 2), "copies": round(added / 4 / weights)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for the results")
    args = parser.parse_args()
    results = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in CALLS:
            results[name] = [pool.apply(measure, (name, layers)) for layers in LAYERS]
            print(name, results[name], flush=True)
    (args.out / "calls.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
