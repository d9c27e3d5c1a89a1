import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import optax_ts
from optax_ts.stability import diagnose, track_reflection

CURVATURE = {"flat": np.float32([1, 2]), "sharp": np.float32([3, 10])}
START = {"flat": np.float32([1, -2]), "sharp": np.float32([0.5, 1])}


def bowl(params, curvature=CURVATURE):
    return sum(jnp.sum(curvature[name] * params[name] ** 2) for name in params) / 2


def after(optimizer, steps, params=START, loss=bowl):
    def step(_, carry):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    start = params, optimizer.init(params)
    return jax.lax.fori_loop(0, steps, step, start) if steps else start


def report(optimizer, steps=0, params=START, loss=bowl, **options):
    params, state = after(optimizer, steps, params, loss)
    return diagnose(loss, params, optimizer, state, **options)


def with_decay(decay, optimizer):
    return optax.chain(optax.add_decayed_weights(decay), optimizer)


@pytest.mark.parametrize(
    ("optimizer", "limit", "condition"),
    [
        (optax.sgd(0.1), 2, "(10b)"),
        (optax.sgd(0.1, 0.9), 3.8, "(10b)"),
        (optax.sgd(0.1, 0.9, nesterov=True), 3.8 / 2.8, "(10b)"),
        (optax_ts.compact_two_step(0.1), 3.8 / 1.5, "(10b)"),
        (optax_ts.two_step(0.1, sigma1=0.1), 1, "(10a)"),
        (optax.chain(optax.clip_by_global_norm(100), optax.sgd(0.1)), 2, "(10b)"),
    ],
)
def test_the_relatives_of_momentum_have_their_known_limits(optimizer, limit, condition):
    found = report(optimizer)
    assert found.ratio == pytest.approx(0.1 * 10 / limit, rel=1e-4)
    assert found.edge_rate == pytest.approx(limit / 10, rel=1e-4)
    assert (found.condition, list(found.layers), found.clipping) == (condition, ["sharp"], 1)


@pytest.mark.parametrize(
    ("make", "limit", "fade"),
    [(optax.adam, 38, 0.999), (lambda rate: optax.rmsprop(rate, eps=0), 2, 0.9)],
)
def test_an_adaptive_step_is_divided_by_the_root_of_the_next_mean_square(make, limit, fade):
    optimizer, squares = make(0.01), {"flat": np.float32([1e-4, 4]), "sharp": np.float32([9, 16])}
    state = optax.tree.set(optimizer.init(START), nu=squares)
    if limit == 38:
        state = optax.tree.set(state, count=np.int32(10**6))
    params = optax.tree.scale(0.01, START)
    found = diagnose(bowl, params, optimizer, state)
    square = fade * 1e-4 + (1 - fade) * 0.01**2
    assert found.ratio == pytest.approx(0.01 * 1 / (limit * square**0.5), rel=1e-3)
    assert (list(found.layers), found.edge_rate) == (["flat"], None)
    assert f"{1 / found.ratio:.3g} times the present rate" in str(found)


def test_the_rate_is_taken_from_the_state_or_the_caller():
    named = report(optax.inject_hyperparams(optax.adam)(0.01), 5)
    given = report(optax.adam(0.01), 5, learning_rate=0.01)
    assert named.edge_rate == pytest.approx(0.01 / named.ratio)
    assert given.edge_rate == pytest.approx(named.edge_rate, rel=1e-3)


def test_a_schedule_counts_at_its_present_value():
    found = report(optax.sgd(lambda step: 0.01 * (step + 1), 0.9), 4)
    assert (found.ratio, found.edge_rate) == pytest.approx((0.05 * 10 / 3.8, 0.38), rel=1e-4)


def test_an_injected_schedule_names_the_next_rate_and_not_the_last():
    schedule = optax.piecewise_constant_schedule(0.1, {5: 0.1})
    assert report(optax.inject_hyperparams(optax.sgd)(schedule), 5).edge_rate == pytest.approx(0.2)


def test_an_exact_minimum_does_not_pass_for_linear_or_hide_a_preconditioner():
    def loss(params):
        return 5 * jnp.sum((params - 5) ** 2)

    scaled = optax.chain(optax.scale_by_param_block_rms(), optax.sgd(0.1))
    found = [report(x, params=jnp.full(2, 5.0), loss=loss) for x in (scaled, optax.adam(0.01))]
    assert [(x.stable, x.edge_rate) for x in found] == [(None, None), (False, None)]
    assert report(optax.sgd(1e6), loss=lambda u: jnp.abs(u["flat"]).sum()).stable is None


def test_steady_clipping_before_adam_leaves_its_ratio_alone():
    plain = report(optax.adam(0.03), 5)
    clipped = report(optax.chain(optax.clip_by_global_norm(0.01), optax.adam(0.03)), 5)
    assert clipped.ratio == pytest.approx(plain.ratio, rel=0.1)
    assert (plain.stable, clipped.stable) == (True, None)


def coupled(params):
    x = jnp.concatenate([params["flat"], params["sharp"]])
    return bowl(params) + jnp.sum(x) ** 2


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: with_decay(3.0, optax.sgd(rate, 0.8)),
        lambda rate: with_decay(3.0, optax_ts.two_step(rate, sigma1=0.3)),
        lambda rate: optax.chain(optax.trace(0.5), with_decay(3.0, optax.scale(-rate))),
        lambda rate: optax.partition(
            {"flat": optax.sgd(3 * rate, 0.9), "sharp": optax.sgd(rate, 0.5, nesterov=True)},
            {"flat": "flat", "sharp": "sharp"},
        ),
    ],
    ids=["decay", "decay and lag", "decoupled decay", "partition"],
)
def test_a_real_run_converges_below_a_ratio_of_1_and_diverges_above(make):
    optimizer = optax.inject_hyperparams(lambda learning_rate: make(learning_rate))(0.01)

    def at(rate):
        return optax.tree.set(optimizer.init(START), learning_rate=jnp.float32(rate))

    @jax.jit
    def distance(state):
        running = optax.GradientTransformation(lambda _: state, optimizer.update)
        return optax.tree.norm(after(running, 5000, START, coupled)[0])

    edge = 0.01
    for _ in range(4):  # With decay and lag, the ratio is not quite in proportion to the rate.
        edge = diagnose(coupled, START, optimizer, at(edge)).edge_rate
    for share, stable in (0.95, True), (1.05, False):
        assert diagnose(coupled, START, optimizer, at(share * edge)).stable is stable
        assert bool(distance(at(share * edge)) < 1e-3) is stable


def test_frozen_weights_do_not_count():
    parts = {"flat": optax.sgd(0.1), "sharp": optax.set_to_zero()}
    found = report(optax.partition(parts, {"flat": "flat", "sharp": "sharp"}))
    assert (found.ratio, list(found.layers)) == (pytest.approx(0.1), ["flat"])


def test_clipping_does_not_hide_a_rate_at_which_the_run_cannot_settle():
    found = report(optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.3)))
    assert (found.ratio, found.stable) == (pytest.approx(1.5), False)
    assert found.clipping == pytest.approx(0.1 / 119.25**0.5, rel=1e-3)
    assert "clipped" in str(found)


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        (optax.lion(1e-3), "under a sign"),
        (optax.lamb(1e-3), "normalised"),
        (optax.chain(optax.normalize_by_update_norm(), optax.sgd(1e-3)), "normalised"),
        (optax.chain(optax.sgd(1.0, 0.9), optax.normalize_by_update_norm(1e-3)), "normalised"),
        (optax.contrib.muon(1e-3), "orthogonalised"),
        (optax.chain(optax.sgd(1e-3, 0.9), optax.ema(0.5)), "longer memory"),
        (optax.MultiSteps(optax.sgd(0.3), 4), "accumulate"),
        pytest.param(
            optax_ts.preconditioned_two_step(total_steps=100), "normalised", marks=pytest.mark.long
        ),
    ],
)
def test_there_is_no_verdict_where_linear_theory_does_not_hold(optimizer, reason):
    random = np.random.default_rng(0)
    curvature = {"kernel": np.linspace(1, 10, 12, dtype="f").reshape(4, 3)}
    start = {"kernel": random.standard_normal((4, 3), np.float32)}
    found = report(optimizer, 3, start, lambda params: bowl(params, curvature))
    assert np.isnan(found.ratio)
    assert found.stable is None
    assert reason in str(found)
    assert "stable" not in str(found).lower()
    assert (found.sharpness, list(found.layers)) == (pytest.approx(10), ["kernel"])


def test_a_normalised_step_is_set_against_the_longest_that_lowers_the_loss():
    found = report(optax.sign_sgd(3.0), params={"flat": np.float32([1, -1])})
    assert found.overshoot == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("optimizer", "condition"),
    [
        (optax.scale(0.01), "uphill"),
        (optax.sgd(0.01, 1.0), "(7c)"),
        (optax.sgd(0.01, 1.05), "(7c)"),
        (with_decay(-2.0, optax.sgd(0.01)), "(7c)"),
    ],
)
def test_some_optimizers_are_stable_at_no_rate(optimizer, condition):
    found = report(optimizer)
    assert (found.ratio, found.stable, found.condition) == (np.inf, False, condition)
    assert "No rate is low enough" in str(found)


def test_the_leaves_that_are_not_finite_are_named():
    optimizer, nan = optax.adam(0.1), np.float32([1, np.nan])
    state = optimizer.init(START)

    def root(params, scale):
        return bowl(params) + scale * jnp.sum(jnp.abs(params["flat"]) ** 0.5)

    def fault(params=START, state=state, scale=1.0):
        found = diagnose(root, params, optimizer, state, np.float32([scale]).reshape(()))
        assert found.stable is False
        assert all(name in str(found) for name in found.not_finite[1])
        return found.not_finite

    assert fault(params=START | {"sharp": nan}) == ("the weights", ("sharp",))
    assert fault(params=START | {"flat": np.zeros(2, "f")}) == ("the gradient", ("flat",))
    assert fault(scale=np.nan)[0] == "the data"
    broken = optax.tree.set(state, nu=START | {"flat": nan})
    assert fault(state=broken) == ("the optimizer's state", ("0.nu.flat",))
    assert report(optax.sgd(lambda _: np.nan)).not_finite == ("the next update", ("flat", "sharp"))


def test_a_run_compiles_once_and_takes_at_most_30_products_a_call():
    traces, products, inner = [], [], optax.adam(0.01)

    def loss(params, curvature):
        traces.append("loss")
        jax.debug.callback(lambda: products.append(1))
        return jnp.sum(curvature * params**2) / 2

    def update(*arguments):
        traces.append("update")
        return inner.update(*arguments)

    optimizer = optax.GradientTransformation(inner.init, update)
    params, curvature = jnp.ones(5000), np.linspace(0, 1, 5000, dtype="f")
    state = optimizer.init(params)
    for _ in range(3):
        products.clear()
        diagnose(loss, params, optimizer, state, curvature)
        jax.effects_barrier()
        assert 20 <= len(products) <= 30
        updates, state = inner.update(curvature * params, state)
        params = optax.apply_updates(params, updates)
    assert traces == ["loss", "update"]


def test_an_earlier_report_shortens_the_search():
    curvature = {"w": np.append(np.linspace(0, 1, 9999), 1.2).astype("f")}
    optimizer, params = optax.sgd(1.0), {"w": np.ones(10_000, "f")}
    given = bowl, params, optimizer, optimizer.init(params), curvature
    full = diagnose(*given)
    assert full.ratio == pytest.approx(0.6, rel=1e-3)
    assert diagnose(*given, max_products=6).ratio < 0.55
    assert diagnose(*given, max_products=6, previous=full).ratio == pytest.approx(0.6, rel=0.01)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.complex64])
def test_weights_may_have_any_inexact_type(dtype):
    def loss(params):
        return 5 * jnp.sum(jnp.real(params * jnp.conj(params)))

    found = report(optax.sgd(0.1, 0.9), params=jnp.ones(3, dtype), loss=loss)
    assert found.ratio == pytest.approx(1 / 3.8, rel=0.01)


def test_the_report_reads_as_sentences():
    assert str(report(optax.sgd(0.5, 0.9))).splitlines() == [
        "Past the edge: the sharpest step is 1.32 times its limit.",
        "The edge is at a rate of 0.38, which is 0.76 times the present rate.",
        "Condition (10b) sets it: past it, the weights jump from side to side, further each time.",
        "The sharp direction lies in sharp (100%).",
    ]
    assert report(optax.sgd(0.199)).stable is None
    assert "nothing limits the rate" in str(report(optax.sgd(0.1), loss=lambda u: -bowl(u)))


def test_bad_arguments_are_refused():
    optimizer = optax.adam(0.1)
    with pytest.raises(ValueError, match="Pass a built one"):
        diagnose(bowl, START, optax.adam, optimizer.init(START))
    with pytest.raises(ValueError, match="state has 3 arrays"):
        diagnose(bowl, START, optimizer, optimizer.init(START["flat"]))
    with pytest.raises(ValueError, match="max_products is 3"):
        report(optimizer, max_products=3)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_the_link_keeps_each_leafs_reflection_and_changes_no_update(scale, strict):
    wanted = {"bouncing": -0.9, "noisy": 0.0, "steady": 0.7, "idle": 0.0}
    noise = np.random.default_rng(0).standard_normal((60, 500), np.float32)
    grads = {name: noise.copy() for name in wanted}
    for name, r in wanted.items():
        for k in range(1, 60):
            grads[name][k] = r * grads[name][k - 1] + (1 - r**2) ** 0.5 * noise[k]
        grads[name] *= scale * (name != "idle")
    grads["bouncing"][30, 0] = np.nan
    link = track_reflection()
    state = link.init(dict.fromkeys(wanted, noise[0]))
    state, updates = jax.lax.scan(lambda s, g: link.update(g, s)[::-1], state, grads)
    jax.tree.map(assert_array_equal, updates, grads)
    assert jax.tree.map(float, state.reflection) == pytest.approx(wanted, abs=0.04)


def test_the_link_takes_any_leaves(strict):
    params = [jnp.ones(2, jnp.bfloat16), jnp.ones(2, jnp.complex64), jnp.ones(0), jnp.arange(2)]
    link = track_reflection()
    first = state = link.init(params)
    for sign in 1, -1:
        _, state = jax.jit(link.update)([x if sign > 0 else -x for x in params], state)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, first)
    assert list(map(float, state.reflection)) == pytest.approx([-1, -1, 0, 0], abs=0.01)


def test_no_state_stands_for_a_fresh_one():
    params, optimizer = {"w": jnp.ones(3)}, optax.sgd(0.5, momentum=0.9)
    report = diagnose(lambda p: 5 * jnp.sum(p["w"] ** 2), params, optimizer, None)
    assert report.ratio == pytest.approx(0.5 * 10 / 3.8, rel=1e-3)
