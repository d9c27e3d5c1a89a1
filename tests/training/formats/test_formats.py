"""What each release stored still opens. The releases made the archives, through write.py."""

import json
import runpy
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import nnx, serialization
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose, assert_array_equal

import optax_ts
from optax_ts.training import cli, data
from optax_ts.training.config import TrainConfig
from optax_ts.training.results import load_model
from optax_ts.training.run import train

HERE = Path(__file__).parent
WRITER = runpy.run_path(str(HERE / "write.py"))
STATES, descend, flat = (WRITER[name] for name in ("STATES", "descend", "flat"))


@pytest.fixture(scope="module", params=sorted(HERE.glob("*.zip")), ids=lambda path: path.stem)
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(request.param, folder)
    return folder


def read(path):
    return json.loads(path.read_bytes())


def from_flax(folder, name):
    return serialization.msgpack_restore((folder / f"{name}.msgpack").read_bytes())


def from_orbax(folder, name):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "orbax")[name]


@pytest.mark.parametrize("restore", [from_flax, from_orbax])
@pytest.mark.parametrize("name", STATES)
def test_a_saved_state_goes_on_as_it_would_have(stored, name, restore):
    optimizer, start = STATES[name]
    saved, like = restore(stored, name), {"params": start, "opt_state": optimizer.init(start)}
    new = optax_ts.migrate_state(saved, like, saved["params"])
    assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, like)
    end = flat(descend(optimizer, new["params"], new["opt_state"])[0])
    expected = np.load(stored / "expected.npz")[name]
    if name == "recipe":  # Its steps have changed, and go the same way.
        begun = flat(new["params"])
        assert optax.cosine_similarity(end - begun, expected - begun) > 0.6
        return
    # A 16-bit buffer rounds differently now.
    tolerance = {"bfloat16": 0.01, "compact": 0.005}.get(name, 1e-5)
    assert_allclose(end, expected, atol=tolerance)
    afresh = flat(descend(optimizer, new["params"], like["opt_state"])[0])
    assert np.abs(afresh - expected).max() > 10 * tolerance


def test_the_recipe_keeps_its_step_and_the_direction_in_its_buffer(stored):
    optimizer, start = STATES["recipe"]
    saved = from_flax(stored, "recipe")
    new = optax_ts.migrate_state(saved["opt_state"], optimizer.init(start), saved["params"])
    assert new.count == WRITER["STEPS"]
    for now, before in zip(
        *map(jax.tree.leaves, (new.carry, saved["opt_state"]["0"]["carry"])), strict=True
    ):
        assert optax.cosine_similarity(now.ravel(), before.ravel()) > 0.9999
    assert 0.1 < np.sqrt(np.mean(flat(new.carry) ** 2)) < 1
    fresh = optimizer.init(start)
    jax.tree.map(assert_array_equal, new[2:], fresh[2:])


def test_an_injected_recipe_converts_and_another_recipe_is_refused(stored):
    saved = from_flax(stored, "recipe")
    numbers = {"total_steps": 1000, "rho0": 1.9, "sigma0": 1.0, "shrinkage": 4.5}
    injected = {"count": 5, "hyperparams": numbers, "inner_state": saved["opt_state"]}
    like = optax.inject_hyperparams(optax_ts.preconditioned_two_step)(total_steps=1000)
    new = optax_ts.migrate_state(injected, like.init(WRITER["weights"]()), saved["params"])
    assert new.inner_state.count == WRITER["STEPS"]
    other = optax_ts.whitened_two_step(total_steps=1000).init(WRITER["weights"]())
    with pytest.raises(ValueError, match="like has the leaf"):
        optax_ts.migrate_state(saved["opt_state"], other, saved["params"])


def test_a_stopped_recipe_resumes_from_python_at_its_own_rate(stored, tmp_path):
    name = "preconditioned-two-step"
    out = shutil.copytree(stored / "stopped" / name, tmp_path / "run")
    config = TrainConfig(width=0.06, epochs=12, devices=1, optimizer=name, out=out, resume=True)
    finished = read(stored / "finished" / name / "summary.json")
    assert train(config)["test_accuracy"] == pytest.approx(finished["test_accuracy"], abs=0.015)


@pytest.mark.parametrize("name", WRITER["TRAINED"])
def test_a_stopped_run_resumes_by_itself(stored, name):
    stopped, finished = stored / "stopped" / name, stored / "finished" / name
    before = (stopped / "metrics.jsonl").read_bytes()
    assert cli.main(["train", "--resume", "--out", str(stopped)]) == 0
    assert (stopped / "metrics.jsonl").read_bytes().startswith(before)
    ours, theirs = (read(run / "summary.json") for run in (stopped, finished))
    if name == "preconditioned-two-step":
        assert ours["test_accuracy"] == pytest.approx(theirs["test_accuracy"], abs=0.015)
        return
    ours, theirs = (
        safetensors.numpy.load_file(run / "weights.safetensors") for run in (stopped, finished)
    )
    assert_allclose(flat(ours), flat(theirs), atol=1e-4)


@pytest.mark.parametrize("name", WRITER["TRAINED"])
def test_a_finished_run_loads_and_keeps_its_weights(stored, name, tmp_path):
    run = shutil.copytree(stored / "finished" / name, tmp_path / "run")
    weights, summary = (run / "weights.safetensors").read_bytes(), read(run / "summary.json")
    images, labels = data.load("digits")[1].batch(slice(None))
    hits = np.asarray(load_model(run)(images).argmax(-1) == labels)
    assert hits.mean() == summary["test_accuracy"]
    assert cli.main(["train", "--resume", "--out", str(run)]) == 0
    assert (run / "weights.safetensors").read_bytes() == weights


def test_a_paused_comparison_goes_on(stored):
    runs = [stored / stage / "compare" for stage in ("stopped", "finished")]
    paused = read(next(runs[0].glob("checkpoints/*/progress/metadata")))["trials"]
    assert cli.main([*WRITER["COMPARE"].split(), "--out", str(runs[0])]) == 0
    ours, theirs = (
        [json.loads(line) for line in (run / "trials.jsonl").read_text().splitlines()]
        for run in runs
    )
    for new, old in zip(ours, paused, strict=False):
        assert new["seconds"][0] == old["seconds"][0]  # So the first epoch was not run again.
    for new, old in zip(ours, theirs, strict=True):
        assert new["validation_loss"] == pytest.approx(old["validation_loss"], rel=1e-3)


@pytest.mark.parametrize("name", STATES)
def test_a_state_of_this_release_passes_unchanged(name):
    optimizer, start = STATES[name]
    params, state = descend(optimizer, start, optimizer.init(start))
    saved = serialization.msgpack_restore(serialization.to_bytes(state))
    new = optax_ts.migrate_state(saved, jax.eval_shape(optimizer.init, start), params)
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), new, state)


def test_a_train_state_and_an_nnx_optimizer_convert_whole(stored):
    optimizer, start = STATES["two_step"]
    saved = from_flax(stored, "two_step")
    step = flat(saved["params"]) - flat(saved["opt_state"]["prev_params"])
    assert step.all()

    like = TrainState.create(apply_fn=None, params=start, tx=optimizer)
    new = optax_ts.migrate_state(saved | {"step": 5}, like, saved["params"])
    assert new.step == 5
    assert_array_equal(flat(new.opt_state.prev_step), step)

    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.List([nnx.Linear(2, 3, use_bias=False, rngs=nnx.Rngs(0))])
            self.bias = nnx.Param(jnp.zeros(3))

    like = nnx.to_pure_dict(nnx.state(nnx.Optimizer(Model(), optimizer, wrt=nnx.Param)))
    new = optax_ts.migrate_state(
        {"opt_state": saved["opt_state"], "step": 5}, like, saved["params"]
    )
    assert_array_equal(flat(new["opt_state"]["prev_step"]), step)


def test_a_state_that_had_taken_no_step_starts_from_rest():
    params = jnp.ones(3)
    saved = {"count": np.int32(0), "prev_params": np.zeros(3, "f"), "prev_grads": np.zeros(3, "f")}
    new = optax_ts.migrate_state(saved, optax_ts.two_step(0.1).init(params), params)
    assert not new.prev_step.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"like": optax.adam(0.1).init(WRITER["weights"]())}, "like has the leaf '0.count'"),
        ({"params": {"bias": np.zeros(3)}}, "params has no leaf 'layers.0.kernel'"),
        (
            {"like": STATES["two_step"][0].init(WRITER["weights"]() | {"bias": jnp.zeros(4)})},
            r"shape \(3,\) in stored and \(4,\) in like",
        ),
    ],
)
def test_a_state_that_does_not_fit_is_named(stored, change, message):
    optimizer, start = STATES["two_step"]
    saved = from_flax(stored, "two_step")
    fitting = {
        "stored": saved["opt_state"],
        "like": optimizer.init(start),
        "params": saved["params"],
    }
    with pytest.raises(ValueError, match=message):
        optax_ts.migrate_state(**fitting | change)
