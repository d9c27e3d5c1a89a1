"""Optax's own tests of contributed optimizers, run on ours from the installed Optax."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import pytest
from optax.contrib import _common_test as suite

import optax_ts

OPTIMIZERS = {
    "two_step": {"learning_rate": 1e-3},
    "compact_two_step": {"learning_rate": 1e-3},
    "stochastic_two_step": {"learning_rate": 1e-3, "steps_per_epoch": 1000},
    "preconditioned_two_step": {"total_steps": 30_000},
    "whitened_two_step": {"total_steps": 30_000},
    # Negative sigmas stand in for the rate that the filter does not have.
    "scale_by_two_step": {"sigma0": -1e-3, "sigma1": -1e-4},
}
TARGETS = [value for name, value in vars(suite).items() if name.startswith("_setup_")]
CHOICES = {"wrap": [False], "target": TARGETS, "dtype": ["float32", "bfloat16"]}
SPECIAL = {
    "test_optimizers": {"dtype": ["float32"]},
    "test_state_shape_dtype_shard_stability": {"dtype": [jnp.bfloat16, jnp.float32, jnp.float64]},
}


def cases():
    """Yields each general test of the suite, unwrapped, with each choice of its other arguments."""
    for name, wrapped in vars(suite.ContribTest).items():
        if not (name.startswith("test_") and name.endswith("0") and not name[-2].isdigit()):
            continue
        method = inspect.unwrap(wrapped)
        parameters = inspect.signature(method).parameters
        if "opt_kwargs" not in parameters:
            continue
        choices = {k: v for k, v in CHOICES.items() if k in parameters}
        choices |= SPECIAL.get(method.__name__, {})
        for values, optimizer in itertools.product(
            itertools.product(*choices.values()), OPTIMIZERS
        ):
            if "learning_rate" in name and "learning_rate" not in OPTIMIZERS[optimizer]:
                continue
            labels = [optimizer, method.__name__, *(getattr(v, "__name__", str(v)) for v in values)]
            yield pytest.param(
                method, optimizer, dict(zip(choices, values, strict=True)), id="-".join(labels)
            )


def test_the_suite_was_found():
    assert len({case.values[0] for case in cases()}) >= 7


@pytest.mark.parametrize(("method", "optimizer", "arguments"), list(cases()))
def test_contrib_suite(method, optimizer, arguments, monkeypatch):
    monkeypatch.setattr(suite, "_get_opt_factory", lambda name: getattr(optax_ts, name))
    case = suite.ContribTest()
    monkeypatch.setattr(case, "skipTest", pytest.fail)
    with jax.numpy_dtype_promotion("standard"):
        method(
            case,
            optimizer,
            OPTIMIZERS[optimizer],
            wrapper_name=None,
            wrapper_kwargs=None,
            **arguments,
        )
