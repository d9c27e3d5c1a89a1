"""`sharpness` and `diagnose` count only the weights that a framework trains."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_ts.stability import diagnose, sharpness

nnx = pytest.importorskip("flax.nnx")
X = np.random.default_rng(0).standard_normal((32, 3), np.float32)


def top(loss, weights):
    flat, unravel = jax.flatten_util.ravel_pytree(weights)
    return np.linalg.eigvalsh(jax.jit(jax.hessian(lambda x: loss(unravel(x))))(flat))[-1]


@pytest.mark.parametrize("training", [False, True])
def test_an_nnx_module_with_batch_norm(training):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
    (model.train if training else model.eval)()
    graph, weights, others = nnx.split(model, nnx.Param, ...)

    def loss(model):
        return jnp.mean((model(X) - 1) ** 2)

    expected = top(lambda w: loss(nnx.merge(graph, w, jax.tree.map(jnp.copy, others))), weights)
    assert sharpness(loss, model) == pytest.approx(expected, rel=1e-3)
    whole = sharpness(lambda state: loss(nnx.merge(graph, state)), nnx.state(model))
    assert whole == pytest.approx(expected, rel=1e-3)

    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    report = diagnose(loss, model, optimizer, optimizer.opt_state)
    assert report.ratio == pytest.approx(0.1 * expected / 3.8, rel=1e-3)
    assert next(iter(report.layers)).rpartition(".")[2] in ("kernel", "bias", "scale")
    biases = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.PathContains("bias"))
    assert all("bias" in name for name in diagnose(loss, model, biases, biases.opt_state).layers)
    assert not model.layers[1].mean[...].any()


def test_linens_variables():
    from flax import linen

    network = linen.Sequential([linen.Dense(2), linen.BatchNorm(use_running_average=True)])
    variables, optimizer = network.init(jax.random.key(0), X), optax.sgd(0.1, 0.9)

    def loss(variables):
        return jnp.mean((network.apply(variables, X) - 1) ** 2)

    expected = top(lambda w: loss(variables | {"params": w}), variables["params"])
    assert top(loss, variables) > 1.05 * expected
    assert sharpness(loss, variables) == pytest.approx(expected, rel=1e-3)
    report = diagnose(loss, variables, optimizer, optimizer.init(variables["params"]))
    assert report.ratio == pytest.approx(0.1 * expected / 3.8, rel=1e-3)

    labels = {"layers_0": "trained", "layers_1": "frozen"}
    parts = optax.partition({"trained": optax.sgd(0.1), "frozen": optax.set_to_zero()}, labels)
    report = diagnose(loss, variables, parts, parts.init(variables["params"]))
    assert all(name.startswith("params.layers_0") for name in report.layers)


def test_an_equinox_module_with_a_setting_and_a_state():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        weight: jax.Array
        factor: float
        index: eqx.nn.StateIndex

        def __init__(self):
            self.weight, self.factor = jnp.ones(2), 3.0
            self.index = eqx.nn.StateIndex(jnp.ones(()))

    def loss(pair):
        model, state = pair
        return jnp.sum((model.factor * state.get(model.index) * model.weight) ** 2) / 2

    pair, optimizer = eqx.nn.make_with_state(Model)(), optax.sgd(0.1, 0.9)
    assert sharpness(loss, pair) == pytest.approx(9)
    state = optimizer.init(eqx.filter(pair[0], eqx.is_array))
    assert diagnose(loss, pair, optimizer, state).ratio == pytest.approx(0.9 / 3.8)
