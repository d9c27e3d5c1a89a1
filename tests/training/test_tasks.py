"""`compare` and `train` on models, data and losses of the user's own, in each framework."""

import json

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from optax_ts.training import data, frameworks, optimizers
from optax_ts.training.comparison import compare
from optax_ts.training.config import TrainConfig
from optax_ts.training.errors import UserError
from optax_ts.training.results import load_model
from optax_ts.training.run import Task, train

# The inputs are far from centred, so a batch norm whose statistics were not kept would fail.
X = np.random.default_rng(0).normal(5, 2, (650, 3))
Y = (X - 5) @ [0.5, -0.25, 0.25]
TRAIN, TEST = {"x": X[:500], "y": Y[:500]}, {"x": X[500:], "y": Y[500:]}


def error(guess, batch):
    return jnp.mean((guess.reshape(-1) - batch["y"]) ** 2)


def plain():
    def make_model(seed):
        return {"w": np.random.default_rng(seed).normal(0, 0.1, 3), "b": 0.0, "shift": np.int32(5)}

    def predict(model, x):
        return (x - model["shift"]) @ model["w"] + model["b"]

    return make_model, lambda model, batch, key: error(predict(model, batch["x"]), batch), predict


def linen():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.Dense(64)(nn.BatchNorm(not train, momentum=0.9)(x))
            return nn.Dense(1)(nn.Dropout(0.2)(x, not train))

    def loss(variables, batch, key, train):
        guess, changed = Network().apply(
            variables, batch["x"], train, rngs={"dropout": key}, mutable=["batch_stats"]
        )
        return error(guess, batch), changed

    init = jax.jit(lambda seed: Network().init(jax.random.key(seed), X[:1], False))
    return init, loss, lambda variables, x: Network().apply(variables, x, False)


def equinox():
    def layers(seed):
        first, second = jax.random.split(jax.random.key(seed))
        norm = eqx.nn.BatchNorm(3, "batch", momentum=0.9, mode="batch")
        hidden = [eqx.nn.Linear(3, 64, key=first), eqx.nn.Lambda(lambda x: x), eqx.nn.Dropout(0.2)]
        return eqx.nn.Sequential([norm, *hidden, eqx.nn.Linear(64, 1, key=second)])

    def call(model, x, key):
        network, state = model
        each = jax.vmap(
            lambda x, key: network(x, state, key=key), out_axes=(0, None), axis_name="batch"
        )
        return each(x, jax.random.split(key, len(x)))

    def loss(model, batch, key):
        guess, state = call(model, batch["x"], key)
        return error(guess, batch), state

    def make_model(seed):
        model = layers(seed)
        return model, eqx.nn.State(model)

    return make_model, loss, lambda model, x: call(model, x, jax.random.key(1))[0]


def flax_nnx():
    def make_model(seed):
        rngs = nnx.Rngs(seed)
        norm, dropout = nnx.BatchNorm(3, momentum=0.9, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        return nnx.Sequential(
            norm, nnx.Linear(3, 64, rngs=rngs), dropout, nnx.Linear(64, 1, rngs=rngs)
        )

    return make_model, lambda model, batch, key: error(model(batch["x"]), batch), lambda m, x: m(x)


def several_nnx():
    make_model, loss, predict = flax_nnx()
    return (
        lambda seed: {"net": make_model(seed)},
        lambda model, batch, *, key: loss(model["net"], batch, key),
        lambda model, x: predict(model["net"], x),
    )


FRAMEWORKS = pytest.mark.parametrize(
    "framework",
    [plain, linen, *(pytest.param(x, marks=pytest.mark.long) for x in (equinox, several_nnx))],
)


@FRAMEWORKS
def test_compare_does_regression_with_batch_statistics_and_dropout(framework, tmp_path):
    make_model, loss, predict = framework()
    summary = compare(
        make_model,
        TRAIN,
        TEST,
        {"frozen": optax.sgd(0.0), "adam": optax.adam},
        loss=loss,
        metric=lambda model, batch: jnp.abs(predict(model, batch["x"]).ravel() - batch["y"]).mean(),
        steps=200,
        batch_size=100,
        trials=3,
        seeds=3,
        out=tmp_path,
    )
    frozen, adam = summary["optimizers"].values()
    assert adam["test_loss"].keys() == {"mean", "low", "high"}
    assert adam["test_loss"]["mean"] < 0.01 < 0.5 < frozen["test_loss"]["mean"]
    assert adam["test_metric"]["mean"] < 0.1
    assert "test_accuracy" not in adam
    assert summary["ranking"] == ["adam", "frozen"]
    assert json.loads((tmp_path / "summary.json").read_text()) == summary


@FRAMEWORKS
def test_train_calls_back_resumes_bit_for_bit_and_gives_the_model_back(framework, tmp_path):
    make_model, loss, predict = framework()
    task, seen = Task(make_model, TRAIN, TEST, loss), []

    def go(out, callback, task=task, **more):
        options = {"steps": 205, "batch_size": 100, "devices": 2, "checkpoint_seconds": 0}
        config = TrainConfig(optimizer="muon", learning_rate=0.1, out=out, **options | more)
        return train(config, task, callback=callback)

    def stop(metrics):
        if metrics["step"] > 100:
            raise KeyboardInterrupt

    summary = go(tmp_path / "whole", seen.append)
    assert [row["step"] for row in seen] == [*range(21, 205, 21), 205]
    model = load_model(tmp_path / "whole", like=make_model(7))
    found = float(error(predict(model, jnp.asarray(TEST["x"])), TEST))
    assert found == pytest.approx(summary["test_loss"], rel=1e-2, abs=1e-7)
    assert found < 0.02

    with pytest.raises(KeyboardInterrupt):
        go(tmp_path / "broken", stop)
    with pytest.raises(UserError, match="has changed"):
        go(tmp_path / "broken", None, task._replace(metric=lambda *_: 1.0), resume=True)
    go(tmp_path / "broken", None, resume=True)
    whole, broken = (
        (tmp_path / x / "weights.safetensors").read_bytes() for x in ("whole", "broken")
    )
    assert whole == broken
    assert go(tmp_path / "whole", None, resume=True, devices=1) == summary


def test_a_sampler_gives_fresh_batches_to_train_on_and_fixed_ones_to_score(tmp_path):
    def sample(key):
        return 3 + jax.random.normal(key, (4,))

    def spread(centre, batch, key):
        return jnp.mean((batch - centre) ** 2)

    optimizers = {"sgd": optax.sgd, "still": optax.sgd(0.0)}
    summary = compare(
        lambda _: 0.0, sample, sample, optimizers, loss=spread, steps=500, out=tmp_path
    )
    sgd, still = (row["by_seed"]["test_loss"] for row in summary["optimizers"].values())
    assert len(set(still)) == 1
    assert len(set(sgd)) == 5
    assert max(sgd) < 1.4 < 8 < still[0]
    with pytest.raises(UserError, match="has changed"):
        compare(
            lambda _: 0.0,
            sample,
            lambda key: 2 * sample(key),
            optimizers,
            loss=spread,
            steps=500,
            out=tmp_path,
        )


def test_a_line_search_on_a_full_batch_and_going_further_from_its_weights(tmp_path):
    make_model, loss, _ = plain()
    task, options = Task(make_model, TRAIN, TEST, loss), {"batch_size": 500, "devices": 1}
    first = train(
        TrainConfig(steps=10, out=tmp_path / "a", **options), task, optimizer=optax.lbfgs()
    )
    assert first["test_loss"] < 1e-6
    further = TrainConfig(steps=1, start_from=tmp_path / "a", out=tmp_path / "b", **options)
    assert train(further, task, optimizer=optax.sgd(0.0))["test_loss"] == first["test_loss"]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64])
def test_a_model_may_be_one_array_of_any_type(dtype, tmp_path):
    unit = 1j if dtype == jnp.complex64 else 1
    task = Task(
        lambda seed: jnp.zeros(3, dtype),
        X,
        X,
        lambda w, x, key: jnp.mean(jnp.abs(unit * x - w[None]) ** 2),
    )
    train(TrainConfig(steps=50, devices=1, out=tmp_path), task, optimizer=optax.sgd(0.3))
    found = load_model(tmp_path, like=jnp.zeros(3, dtype))
    assert found.dtype == dtype
    np.testing.assert_allclose(np.complex64(found), 5 * unit, atol=0.5)


def test_an_equinox_classifier_needs_no_loss():
    train_set, test_set = (
        (np.reshape(x, (-1, 64)), y) for x, y in (p.batch(slice(None)) for p in data.load("digits"))
    )

    def make_model(seed):
        return eqx.nn.MLP(64, 10, 16, 1, key=jax.random.key(seed))

    summary = compare(
        make_model, train_set, test_set, {"adam": optax.adam(0.02)}, epochs=5, seeds=2
    )
    assert summary["optimizers"]["adam"]["test_accuracy"]["mean"] > 0.9


def test_a_collection_that_will_not_be_trained_is_named():
    with pytest.warns(UserWarning, match=r"\['pde'\] will not be trained"):
        frameworks.form_of({"params": {"w": 1.0}, "pde": {"nu": 0.0}, "batch_stats": {}})


def test_a_run_that_diverges_counts_as_the_untrained_model():
    make_model, loss, _ = plain()
    both = {"still": optax.sgd(0.0), "wild": optax.sgd(1e3)}
    still, wild = compare(make_model, TRAIN, TEST, both, loss=loss, steps=100)[
        "optimizers"
    ].values()
    assert wild["diverged_seeds"] == 5
    assert wild["test_loss"] == still["test_loss"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": lambda model, batch, key: batch["y"] * model["b"]}, r"shape \(32,\).*a scalar"),
        ({"loss": lambda model, batch, key: (model["b"], {"extra": 1})}, "belong in `metric`"),
        ({"metric": lambda model, batch: batch["y"]}, "`metric` returned a value of shape"),
        ({"train": {"x": X, "y": Y[1:]}}, r"float64\[650, 3\], float64\[649\]"),
        ({"train": lambda key: TRAIN, "steps": None, "epochs": 3}, "Give `steps`"),
        ({"loss": None}, "not a pair of inputs and labels"),
        (
            {"loss": None, "train": (X, 0 * Y.astype(int)), "test": (X, 0 * Y.astype(int))},
            "Pass `loss`",
        ),
        ({"train": lambda key: np.random.default_rng().random(3)}, "two batches for one key"),
        ({"make_model": lambda seed: (flax_nnx()[0](seed), 1.0)}, "float beside NNX modules"),
        ({"make_model": lambda seed: nn.Dense(1)}, "Dense with no weights"),
    ],
)
def test_a_task_that_cannot_work_is_named(change, message):
    make_model, loss, _ = plain()
    fine = {"make_model": make_model, "train": TRAIN, "test": TEST, "loss": loss, "steps": 10}
    with pytest.raises(UserError, match=message):
        compare(optimizers={"sgd": optax.sgd(0.1)}, **fine | change)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"kernel": (3, 3, 8, 16), "bias": (16,)}, ((0, 1, 2), (3,))),
        ({"kernel": (64, 4, 16), "bias": (4, 16)}, ((0,), (1, 2))),
        ({"kernel": (4, 16, 64), "bias": (64,)}, ((0, 1), (2,))),
        ({"kernel": (4, 64, 4, 16), "bias": (4, 4, 16)}, ((1,), (2, 3))),
        ({"weight": (16, 8, 3, 3), "bias": (16, 1, 1)}, ((2, 3, 1), (0,))),
        ({"dw_kernel": (3, 3, 1, 16)}, ((0, 1, 2), (3,))),
        ({"weight": (5, 16, 8), "bias": (5, 16)}, ((2,), (1,))),
        ({"scale": (5, 16), "bias": (5, 16)}, None),
        ({"embedding": (100, 16)}, None),
    ],
)
def test_the_rivals_are_told_the_axes_of_each_kind_of_layer(layer, expected):
    params = {name: np.zeros(shape) for name, shape in layer.items()}
    found = optimizers._each_matrix(lambda leaf: [(leaf.inputs, leaf.outputs)], params, [None])
    assert found.pop("bias", [None]) == [None]
    assert list(found.values()) == [[expected]]
