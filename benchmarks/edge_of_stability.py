"""Checks `stability.diagnose` against the edge of stability that Cohen et al. (2021, 2022) found.

    OPTAX_TS_DATA=DIR python benchmarks/edge_of_stability.py --out benchmarks/results \
        --picture docs/images/edge-of-stability.png

Full-batch training sharpens a network until it reaches the optimizer's limit, and then stays there.
The network and the loss are of their kind: two hidden tanh layers, and squared error.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

from optax_ts import stability
from optax_ts.training import data, folder

IMAGES, WIDTH, STEPS, POINTS = 1000, 64, 2000, 25
OPTIMIZERS = {
    "descent": optax.sgd(0.0125),
    "momentum": optax.sgd(0.01, momentum=0.9),
    "Nesterov": optax.sgd(0.005, momentum=0.9, nesterov=True),
    "Adam": optax.adam(2e-4),
}


def loss(layers: Any, x: jax.Array, targets: jax.Array) -> jax.Array:
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
    return jnp.sum((x @ layers[-1]["kernel"] + layers[-1]["bias"] - targets) ** 2) / (2 * len(x))


def run(optimizer: optax.GradientTransformation, batch: tuple, seed: int) -> dict[str, Any]:
    """Returns the loss and the ratio over one run, and the ratio's median in its second half."""
    random = np.random.default_rng(seed)
    layers = [
        {
            "kernel": random.uniform(-1, 1, (m, n)).astype("f") / m**0.5,
            "bias": np.zeros(n, "f"),
        }
        for m, n in itertools.pairwise([batch[0].shape[1], WIDTH, WIDTH, 10])
    ]

    @jax.jit
    def advance(carry: Any, batch: tuple) -> Any:
        def step(_: Any, carry: Any) -> Any:
            updates, state = optimizer.update(jax.grad(loss)(carry[0], *batch), carry[1])
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, STEPS // POINTS, step, carry)

    state, losses, ratios = optimizer.init(layers), [], []
    for _ in range(POINTS):
        layers, state = advance((layers, state), batch)
        losses.append(round(float(loss(layers, *batch)), 4))
        ratios.append(round(stability.diagnose(loss, layers, optimizer, state, *batch).ratio, 3))
    return {"settled": float(np.median(ratios[POINTS // 2 :])), "ratio": ratios, "loss": losses}


def picture(results: dict[str, list[dict[str, Any]]]) -> Figure:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    columns = figure.subplots(2, len(results), sharex=True, sharey="row").T
    steps = np.arange(1, POINTS + 1) * (STEPS // POINTS)
    for (top, bottom), (name, runs) in zip(columns, results.items(), strict=True):
        top.axhline(1, color="black", linewidth=1)
        for found in runs:
            top.plot(steps, found["ratio"], ".-", markersize=3, linewidth=1)
            bottom.plot(steps, found["loss"], linewidth=1)
        top.set(title=name, ylim=(0, 1.5))
        bottom.set(xlabel="step")
    columns[0, 0].set_ylabel("ratio; 1 is the edge")
    columns[0, 1].set_ylabel("training loss")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="folder for the results")
    parser.add_argument("--picture", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    images, labels = data.load("cifar10", train_size=IMAGES)[0].batch(slice(None))
    batch = (images / images.std((0, 1, 2))).reshape(IMAGES, -1), jax.nn.one_hot(labels, 10)
    results = {}
    for name, optimizer in OPTIMIZERS.items():
        results[name] = [run(optimizer, batch, seed) for seed in args.seeds]
        print(name, [found["settled"] for found in results[name]], flush=True)
    folder.write_json(args.out / "edge-of-stability.json", {"seeds": args.seeds} | results)
    if args.picture:
        folder.write_figure(args.picture, picture(results))


if __name__ == "__main__":
    main()
