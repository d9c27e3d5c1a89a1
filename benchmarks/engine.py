"""Times the engine against a hand-written `lax.scan`, and a command with and without its cache.

    OPTAX_TS_DATA=DIR python benchmarks/engine.py --out benchmarks/results

The first part is a small regression. Both sides shuffle every epoch, take turns, and are timed
without compilation. The second is the time from starting `optax-ts train` to its first step.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ts.training.engine import Engine, Loop, Program
from optax_ts.training.learner import Learner
from optax_ts.training.task import Task

SIZE, BATCH_SIZE, EPOCHS, WIDTH = 4096, 64, 160, 64
STEPS = EPOCHS * SIZE // BATCH_SIZE
OPTIMIZER = optax.adam(1e-3)


def make_model(seed: int) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    shapes = (8, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)
    return [random.normal(size=shape).astype(np.float32) / shape[0] ** 0.5 for shape in shapes]


def loss(layers: Any, batch: Any, key: Any = None) -> jax.Array:
    x, y = batch
    return jnp.mean((jnp.tanh(jnp.tanh(x @ layers[0]) @ layers[1]) @ layers[2] - y) ** 2)


def by_hand(examples: Any) -> Callable[[], object]:
    @jax.jit
    def fit(layers: Any, examples: Any) -> Any:
        def step(carry: Any, rows: jax.Array) -> Any:
            value, grads = jax.value_and_grad(loss)(carry[0], [part[rows] for part in examples])
            updates, state = OPTIMIZER.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), value

        def epoch(carry: Any, key: jax.Array) -> Any:
            order = jax.random.permutation(key, SIZE).reshape(-1, BATCH_SIZE)
            return jax.lax.scan(step, carry, order)

        keys = jax.random.split(jax.random.key(0), EPOCHS)
        (layers, _), losses = jax.lax.scan(epoch, (layers, OPTIMIZER.init(layers)), keys)
        return losses, loss(layers, examples)

    placed = jax.device_put(examples)
    return lambda: jax.block_until_ready(fit(make_model(0), placed))


def by_engine(examples: Any) -> Callable[[], object]:
    task = Task(make_model, examples, [part[:512] for part in examples], loss).checked()
    engine = Engine(Learner(task, batch_size=BATCH_SIZE, steps=STEPS))
    program, test = Program(engine, lambda _: OPTIMIZER, {}, 0), engine.place(task.test)

    def fit() -> None:
        loop = Loop(program, program.start([{}], [0]), STEPS)
        while not loop.finished:
            list(loop.steps([{}]))
            loop.end_round(test)

    return fit


def against_scan(rounds: int = 15) -> dict[str, float]:
    x = np.random.default_rng(0).normal(size=(SIZE, 8)).astype(np.float32)
    examples = x, np.sin(x[:, :1] * x[:, 1:2])
    sides = {"scan_s": by_hand(examples), "engine_s": by_engine(examples)}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, fit in sides.items():
            start = time.perf_counter()
            fit()
            seconds[name].append(time.perf_counter() - start)
    ratios = [a / b for a, b in zip(seconds["engine_s"], seconds["scan_s"], strict=True)]
    medians = {name: statistics.median(row[1:]) for name, row in seconds.items()}
    return medians | {"ratio": statistics.median(ratios[1:])}


def first_step(cache: str) -> float:
    options = "--dataset cifar10 --model efficientnetv2 --epochs 1 --out".split()  # noqa: SIM905
    environment = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as out:
        command, start = (
            [sys.executable, "-m", "optax_ts", "train", *options, out],
            time.perf_counter(),
        )
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, text=True
        ) as process:
            # The command names its rate just before the first step.
            next(line for line in process.stdout or () if "at a rate of" in line)
            seconds = time.perf_counter() - start
            process.kill()
    return seconds


def with_cache() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        first, second = first_step(cache), first_step(cache)
    return {"first_s": first, "second_s": second, "ratio": first / second}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="folder for the results")
    args = parser.parse_args()
    results: dict[str, Any] = {"jax": jax.__version__}
    for part in against_scan, with_cache:
        results[part.__name__] = {name: round(value, 3) for name, value in part().items()}
        print(part.__name__, results[part.__name__])
    if args.out:
        (args.out / "engine.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
