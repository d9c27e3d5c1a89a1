"""Times `compare` against the same trials in a plain loop that builds and jits each one.

    OPTAX_TS_DATA=DIR python benchmarks/compare.py --out benchmarks/results

Both start from empty compilation caches, and score the validation set after every epoch.
"""

import argparse
import contextlib
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from optax_ts.training import catalogue, data, optimizers, workload
from optax_ts.training.comparison import RunLength, compare
from optax_ts.training.config import CompareConfig

TASKS = {
    "digits": CompareConfig(),
    "small-cnn": CompareConfig(
        dataset="cifar10", optimizers=("adam",), epochs=2, train_size=4000, test_size=1000
    ),
}


def plain_trial(work: workload.Workload, trial: dict, train: tuple, *held_out: tuple) -> None:
    """One trial as a careful user would write it: pure JAX functions, jitted and donated."""
    batch_size = work.options.batch_size
    steps = len(train[1]) // batch_size
    length = RunLength(work.options.epochs, steps)
    build = optimizers.named(trial["optimizer"], work.rates, length, "linear").build
    optimizer = build(trial["rate"], length, **trial.get("numbers", {}))
    model = work.task.make_model(trial["seed"])
    training, params, others = nnx.split(model, nnx.Param, ...)
    model.eval()
    evaluating = nnx.graphdef(model)
    params, others = nnx.to_pure_dict(params), nnx.to_pure_dict(others)

    def loss(params: Any, others: Any, x: jax.Array, y: jax.Array) -> tuple:
        model = nnx.merge(training, params, others)
        value = optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()
        return value, nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.Param)))

    @partial(jax.jit, donate_argnums=0)
    def step(carry: tuple, x: jax.Array, y: jax.Array) -> tuple:
        params, others, state = carry
        grads, others = jax.grad(loss, has_aux=True)(params, others, x, y)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), others, state

    @jax.jit
    def accuracy(params: Any, others: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        return (nnx.merge(evaluating, params, others)(x).argmax(-1) == y).mean()

    carry, rng = (params, others, optimizer.init(params)), np.random.default_rng(trial["seed"])
    for _ in trial["seconds"]:
        for rows in rng.permutation(len(train[1]))[: steps * batch_size].reshape(steps, -1):
            carry = step(carry, train[0][rows], train[1][rows])
        float(accuracy(*carry[:2], *held_out[0]))
    if trial["test_accuracy"] is not None:
        float(accuracy(*carry[:2], *held_out[1]))


def measure(config: CompareConfig) -> dict[str, float]:
    """Returns the seconds that each way takes."""
    work = workload.load(config)
    make_model, whole, test, *_ = work.task
    sizes = {"epochs": work.options.epochs, "batch_size": work.options.batch_size}
    with tempfile.TemporaryDirectory() as out:
        jax.clear_caches()
        start = time.perf_counter()
        names = config.optimizers or catalogue.COMPARED
        compare(make_model, whole, test, names, rates=work.rates, out=out, quiet=True, **sizes)
        ours = time.perf_counter() - start
        trials = list(map(json.loads, Path(out, "trials.jsonl").read_text().splitlines()))

    arrays = [jax.device_get(part.batch(slice(None))) for part in (*data.hold_out(whole), test)]
    jax.clear_caches()
    start = time.perf_counter()
    for trial in trials:
        # The recipe refuses the top of its grid as a plain number, which saves this side a trial.
        with contextlib.suppress(ValueError):
            plain_trial(work, trial, *arrays)
    plain = time.perf_counter() - start
    return {"trials": len(trials), "compare_s": ours, "plain_s": plain, "ratio": plain / ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="folder for the results")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    for name in args.tasks:
        result = {key: round(value, 2) for key, value in measure(TASKS[name]).items()}
        print(name, result)
        if args.out:
            text = json.dumps({"jax": jax.__version__} | result)
            (args.out / f"compare-{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
