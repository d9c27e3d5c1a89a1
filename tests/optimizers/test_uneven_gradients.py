"""A recipe trains two heads on one trunk, on digits, under absent, rare and wild gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_ts

pytestmark = pytest.mark.long

STEPS = np.arange(2000)
TRAIN_SIZE = 1437


@pytest.fixture(
    scope="module", params=[optax_ts.preconditioned_two_step, optax_ts.whitened_two_step]
)
def train(request):
    """Returns a function of each step's factors on the second head's loss and on the gradient."""
    images, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    images, labels = jnp.float32(images[order] / 16), jnp.asarray(labels[order])
    optimizer, random = request.param(total_steps=len(STEPS)), np.random.default_rng(1)
    batches = random.integers(TRAIN_SIZE, size=(len(STEPS), 32))
    start = {
        name: (jnp.float32(random.normal(size=(m, n)) / m**0.5), jnp.zeros(n))
        for name, (m, n) in {"trunk": (64, 32), "first": (32, 10), "second": (32, 10)}.items()
    }

    def judge(params, head, rows):
        (w, b), (v, c) = params["trunk"], params[head]
        logits = jax.nn.relu(images[rows] @ w + b[None]) @ v + c[None]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows])
        return losses.mean(), (logits.argmax(-1) == labels[rows]).mean()

    def step(carry, inputs):
        (params, state), (rows, share, factor) = carry, inputs
        grads = jax.grad(
            lambda p: judge(p, "first", rows)[0] + share * judge(p, "second", rows)[0]
        )(params)
        updates, state = optimizer.update(optax.tree.scale(factor, grads), state, params)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    def run(*factors):
        (end, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), (batches, *factors))
        held_out = functools.partial(judge, end, rows=slice(TRAIN_SIZE, None))
        growth = jnp.linalg.norm(end["second"][0]) / jnp.linalg.norm(start["second"][0])
        return {"loss": held_out("first")[0], "accuracy": held_out("second")[1], "growth": growth}

    return lambda share=1, factor=1: run(*(np.float32(x + 0 * STEPS) for x in (share, factor)))


@pytest.mark.parametrize("afterwards", [0, 1e-20])
def test_a_head_whose_gradient_stops_keeps_what_it_learned(train, afterwards):
    assert train(share=np.where(STEPS < 300, 1, afterwards))["accuracy"] > 0.95


def test_a_head_with_one_batch_in_200_stays_near_its_size(train):
    assert 0.8 < train(share=STEPS % 200 == 0)["growth"] < 1.25


@pytest.mark.parametrize(
    ("steps", "factor"),
    [
        ([0], 1e6),
        ([0], 1e22),
        ([0], 1e-22),
        ([0], 0),
        ([0, 1, 2, 3, 4], 1e6),
        ([9], 1e22),
        ([9], 1e-22),
        ([500], 1e22),
        ([500, 501, 502], 1e22),
        (range(100), 0),
    ],
)
def test_wild_and_zero_gradients_leave_no_trace(train, steps, factor):
    disturbed, plain = train(factor=np.where(np.isin(STEPS, steps), factor, 1)), train()
    assert disturbed["accuracy"] > 0.97
    assert disturbed["loss"] < plain["loss"] + 0.02
    assert disturbed["growth"] == pytest.approx(float(plain["growth"]), rel=0.1)
