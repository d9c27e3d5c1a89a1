"""Stores runs and states with the installed release, for test_formats.py to open with later ones.

    python tests/training/formats/write.py tests/training/formats/1.zip

1.zip was written by commit df145ca, in which `outputs` was named `results`. Each state is saved
after STEPS steps, and `expected.npz` holds the weights that the same release reached after as many
more.
"""

import contextlib
import functools
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_ts

STEPS = 5
TRAIN = "train --width 0.06 --epochs 12 --devices 1 --checkpoint-seconds 1000"
TRAINED = ["stochastic-two-step", "compact-two-step", "preconditioned-two-step"]
COMPARE = "compare --width 0.06 --epochs 3 --trials 3 --seeds 2 --optimizers two-step"


def weights(dtype=jnp.float32):
    kernel = jnp.array([[1.0, -2.0, 0.5], [0.25, 3.0, -1.5]], dtype)
    return {"layers": [{"kernel": kernel}], "bias": jnp.array([0.5, -1.0, 2.0], dtype)}


def pipeline():
    groups = {"ours": optax_ts.two_step(0.05), "theirs": optax.adam(0.1)}
    split = optax.partition(groups, {"layers": "ours", "bias": "theirs"})
    return optax.MultiSteps(optax.chain(optax.clip(10.0), split), 2)


# Name: (optimizer, starting weights)
STATES = {
    "two_step": (optax_ts.two_step(0.05), weights()),
    "leaky": (optax_ts.two_step(0.05, rho0=1.8, rho1=-0.85), weights()),
    "bfloat16": (optax_ts.two_step(0.05), weights(jnp.bfloat16)),
    "stochastic": (optax_ts.stochastic_two_step(0.05, steps_per_epoch=2), weights()),
    "injected": (optax.inject_hyperparams(optax_ts.two_step)(0.05), weights()),
    "pipeline": (pipeline(), weights()),
    "compact": (optax_ts.compact_two_step(0.05, accumulator_dtype=jnp.bfloat16), weights()),
    "recipe": (optax_ts.preconditioned_two_step(total_steps=1000), weights()),
}


def descend(optimizer, params, state):
    """Takes STEPS steps down the sum of squares."""

    def step(_, carry):
        updates, state = optimizer.update(carry[0], carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, STEPS, step, (params, state))


def flat(params):
    return np.concatenate([np.ravel(leaf).astype(np.float32) for leaf in jax.tree.leaves(params)])


def write_states():
    import orbax.checkpoint as ocp
    from flax import serialization

    expected, saved = {}, {}
    for name, (optimizer, start) in STATES.items():
        params, state = descend(optimizer, start, optimizer.init(start))
        saved[name] = {"params": params, "opt_state": state}
        Path(f"{name}.msgpack").write_bytes(serialization.to_bytes(saved[name]))
        expected[name] = flat(descend(optimizer, params, state)[0])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path("orbax").absolute(), saved)
    np.savez("expected.npz", **expected)


def write_runs():
    """Each run is stored twice: stopped halfway by Ctrl-C, and finished."""
    from optax_ts.training import cli, outputs

    def stop_halfway(append, run, metrics):
        append(run, metrics)
        if metrics["epoch"] == 6 and run.parent.name == "stopped":
            signal.raise_signal(signal.SIGINT)

    outputs.append_metrics = functools.partial(stop_halfway, outputs.append_metrics)
    for stage in "stopped", "finished":
        for name in TRAINED:
            cli.main(f"{TRAIN} --optimizer {name} --out {stage}/{name}".split())
        pause = "--minutes 0" if stage == "stopped" else ""
        cli.main(f"{COMPARE} {pause} --out {stage}/compare".split())


if __name__ == "__main__":
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_states()
        write_runs()
        for picture in Path().rglob("*.png"):  # Nothing reads them back.
            picture.unlink()
        for marker in Path().rglob("commit_success.txt"):  # Each names this temporary folder.
            marker.write_bytes(b"")
        shutil.make_archive(str(archive.with_suffix("")), "zip")
