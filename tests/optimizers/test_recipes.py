"""What the two recipes promise beyond the contract of all the optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from optax_ts import _reflection, preconditioned_two_step, presets, stability, whitened_two_step


@pytest.fixture(
    params=[preconditioned_two_step, pytest.param(whitened_two_step, marks=pytest.mark.long)]
)
def recipe(request):
    return request.param


def run(optimizer, params, gradient, steps, state=None):
    """Returns each step's weights, and the last state. `gradient` takes the weights and step."""

    def step(carry, k):
        params, state = carry
        updates, state = optimizer.update(gradient(params, k), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    start = params, optimizer.init(params) if state is None else state
    (_, state), weights = jax.lax.scan(step, start, jnp.arange(steps))
    return weights, state


def path(*arguments):
    return run(*arguments)[0]


def first_update(recipe, grads, params, **options):
    optimizer = recipe(**{"total_steps": None, "learning_rate": 0.1} | options)
    return jax.jit(optimizer.update)(grads, optimizer.init(params), params)[0]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def rms(x):
    return np.sqrt(np.mean(np.abs(x) ** 2))


def cosine(left, right):
    return np.vdot(left, right) / np.linalg.norm(left) / np.linalg.norm(right)


def noise(*shape, seed=0):
    grads = jnp.asarray(normal(*shape, seed=seed))
    return lambda _, k: grads[k]


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("shape", [(64, 16), (16, 64)])
def test_a_matrix_moves_along_the_polar_factor_by_a_share_of_its_size(shape):
    left, _, right = np.linalg.svd(normal(*shape), full_matrices=False)
    grad = np.float32((left * np.geomspace(1, 0.1, 16)) @ right)
    params = normal(*shape, seed=1) / shape[0] ** 0.5
    update = np.asarray(first_update(preconditioned_two_step, grad, params, shrinkage=0.0))
    turn = update - params * np.vdot(update, params) / np.vdot(params, params)
    assert rms(turn) == pytest.approx(0.1 * 0.75**0.6 * rms(params), rel=0.1)  # It is oblong.
    assert cosine(turn, -left @ right) > 0.97


def test_a_gradient_of_low_rank_takes_a_shorter_step():
    params, low = normal(64, 64) / 8, normal(64, 4, seed=1) @ normal(4, 64, seed=2)
    update = np.asarray(first_update(preconditioned_two_step, low, params, shrinkage=0.0))
    turn = update - params * np.vdot(update, params) / np.vdot(params, params)
    assert rms(turn) == pytest.approx(0.1 * rms(params) / 2, rel=0.15)


@pytest.mark.parametrize("max_axis", [None, 12])
def test_the_factors_come_to_whiten_correlated_gradients(max_axis):
    def spread(grads):
        """The condition number of the covariance of the rows, and then of the columns."""
        return np.array([np.linalg.cond((g @ g.mT).mean(0)) for g in (grads, grads.mT)])

    def mixing(size, rotated):
        rotation = np.linalg.qr(normal(size, size))[0] if rotated else np.eye(size)
        return rotation * np.geomspace(1, 0.05, size)

    grads = np.float32(mixing(16, max_axis is None) @ normal(600, 16, 12) @ mixing(12, True).T)
    optimizer = whitened_two_step(total_steps=None, max_axis=max_axis)
    _, state = run(optimizer, normal(16, 12), lambda _, k: jnp.asarray(grads)[k], 600)
    p, q = (np.asarray(state.leaves[0][side][0]) for side in ("inputs", "outputs"))
    left = p.T @ p if max_axis is None else np.diag(p[:, 0] ** 2)
    assert (spread(grads) > 300).all()
    assert (spread(left @ grads @ q.T @ q) < 30).all()


def test_a_model_takes_the_same_steps_however_it_is_stored(recipe):
    def stacked(w):
        return {
            "blocks": {
                "query": {"kernel": w[0], "bias": w[1]},
                "norm": {"scale": w[2]},
            },
            "conv": {"kernel": w[3]},
        }

    def apart(w):
        layers = [
            {
                "query": {"weight": w[0][i].reshape(6, 8).T, "bias": w[1][i].ravel()},
                "norm": {"scale": w[2][i]},
            }
            for i in range(3)
        ]
        return {"blocks": layers, "conv": {"kernel": w[3]}}

    shapes = (3, 6, 2, 4), (3, 2, 4), (3, 6), (7, 7, 3, 4)
    start, grads = (
        [normal(*s) for s in shapes],
        [jnp.asarray(normal(9, *s, seed=1)) for s in shapes],
    )
    first, second = (
        jax.tree.map(
            lambda x: x[-1],
            path(
                recipe(total_steps=20),
                form(start),
                lambda _, k, f=form: f([g[k] for g in grads]),
                9,
            ),
        )
        for form in (stacked, apart)
    )
    query, norm = first["blocks"]["query"], first["blocks"]["norm"]
    expected = apart([query["kernel"], query["bias"], norm["scale"], first["conv"]["kernel"]])
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), second, expected)
    assert rms(query["kernel"] - start[0]) > 0.05


def test_a_correction_to_the_layout_changes_the_step(recipe):
    grads, params = {"w": normal(4, 3)}, {"w": np.ones((4, 3), "f")}
    update = first_update(recipe, grads, params, layout={"w": "vector"})["w"]
    assert_allclose(update, update[0, 0] * np.sign(grads["w"] * grads["w"][0, 0]), rtol=1e-5)


@pytest.mark.parametrize("correlation", [0.5, 0.0, -0.5, -0.9])
def test_the_coefficients_follow_the_reflection_coefficient(recipe, correlation):
    grads = normal(300, 24, 24)
    for k in range(1, 300):
        grads[k] = correlation * grads[k - 1] + (1 - correlation**2) ** 0.5 * grads[k]
    _, state = run(recipe(total_steps=None), grads[0], lambda _, k: jnp.asarray(grads)[k], 300)
    assert state.reflection == pytest.approx(correlation, abs=0.08)
    assert state.coefficients[0] == pytest.approx(
        {-0.5: 1.92, -0.9: 1.97}.get(correlation, 1.9), abs=0.015
    )


@pytest.mark.parametrize("reflection", [-2.0, -1.0, -0.8, -0.4, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("haste", [1.0, 9.0])
def test_the_chosen_coefficients_are_always_stable(reflection, haste):
    calm = _reflection.calm(jnp.float32(reflection))
    rho0, sigma0, sigma1 = map(float, _reflection.coefficients(calm, haste))
    assert stability.max_learning_rate(1.0, rho0=rho0, sigma0=sigma0, sigma1=sigma1) > 1


def test_passing_one_coefficient_fixes_them_all(recipe):
    _, state = run(recipe(total_steps=None, sigma0=2.0), normal(4, 4), lambda u, k: u, 3)
    assert_allclose(state.coefficients, (1.9, 2.0, -1.3))


def test_shrinkage_is_in_units_of_the_squared_rate_and_spares_vectors(recipe):
    params, other = {"w": normal(16, 16), "b": normal(16)}, normal(16, 16, seed=1)
    w = params["w"]
    level = other - w * (other * w).sum(0) / (w * w).sum(0)
    # It is trebled if the loss rises as the matrix grows, and reversed if that falls.
    for grad, factor in (level, 1), (w, 3), (-w, -1):
        grads = params | {"w": grad}
        with_it, without = (first_update(recipe, grads, params, shrinkage=s) for s in (2.0, 0.0))
        decay = np.log(rms(w + without["w"]) / rms(w + with_it["w"]))
        assert decay == pytest.approx(factor * 2 * 0.1**2, rel=0.08)
        assert_array_equal(with_it["b"], without["b"])


@pytest.mark.parametrize("factor", [1e-30, 1e-7, 1e9, 1e30])
def test_the_scale_of_the_loss_does_not_matter(recipe, factor):
    params, grad = normal(8, 5), normal(8, 5, seed=1)
    scaled, plain = (first_update(recipe, g, params) for g in (factor * grad, grad))
    assert_allclose(scaled, plain, atol=1e-4)


def test_leaves_of_every_shape_and_type_reach_their_target_from_zero(recipe):
    shapes = [(), (1,), (7,), (0, 3), (5, 1), (1, 1, 6), (6, 9), (3, 3, 1, 4), (2, 3, 2, 2, 3)]
    target = [jnp.asarray(normal(*shape, seed=3)) for shape in shapes]
    target += [jnp.complex64(normal(*shape) + 1j * normal(*shape, seed=1)) for shape in shapes[5:7]]
    start = optax.tree.zeros_like(target)
    steps = path(recipe(total_steps=2000), start, lambda u, _: optax.tree.sub(u, target), 2000)
    for leaf, goal in zip(steps, target, strict=True):
        assert_allclose(leaf[-1], goal, atol=0.01)


def test_a_bias_reaches_a_target_that_is_far_from_zero(recipe):
    target = {"w": normal(3, 2), "b": np.float32([30, -5])}
    start = {"w": normal(3, 2, seed=1), "b": np.zeros(2, "f")}
    steps = path(recipe(total_steps=2000), start, lambda u, _: optax.tree.sub(u, target), 2000)
    assert_allclose(steps["b"][-1], target["b"], rtol=0.01)


@pytest.mark.parametrize(
    ("start", "target"), [(5e-4, 1e-3), (5e-4, 2e-4), ([500, 0.4], [1000, 0.5])]
)
def test_physical_constants_keep_their_sign_and_reach_their_values(recipe, start, target):
    start, target = jnp.array(start, "f"), jnp.array(target, "f")
    steps = path(recipe(total_steps=1000), start, lambda u, _: (u - target) / target**2, 1000)
    assert (steps > 0).all()
    assert_allclose(steps[-1], target, rtol=1e-3)


def test_a_small_first_guess_does_not_hold_a_constant_back(recipe):
    steps = path(recipe(total_steps=1000), jnp.array([1e-4, -0.01]), lambda u, _: u - 3, 1000)
    assert_allclose(steps[-1], 3, rtol=1e-3)


def test_a_bare_vector_does_not_run_away_on_separable_data(recipe):
    x = jnp.asarray(normal(64, 4))
    margins = x * jnp.sign(x[:, :1])
    slope = jax.grad(lambda u: jax.nn.softplus(-8 * margins @ u).mean())
    steps = path(recipe(total_steps=2000), jnp.zeros(4), lambda u, _: slope(u), 2000)
    assert (margins @ steps[-1] > 0).all()
    assert rms(steps[-1]) < 50  # Full steps would multiply it by e**13.


def test_a_bfloat16_gain_moves_as_it_does_in_float32(recipe):
    def end(dtype):
        grads = jnp.asarray(normal(2000, 256) - 0.05, dtype)
        start = {"norm": {"scale": jnp.ones(256, dtype)}}
        steps = path(
            recipe(total_steps=2000), start, lambda _, k: {"norm": {"scale": grads[k]}}, 2000
        )
        return np.float32(steps["norm"]["scale"][-1]).mean()

    assert end(jnp.float32) > 1.3
    assert end(jnp.bfloat16) == pytest.approx(end(jnp.float32), abs=0.03)


def test_trained_matrices_take_a_small_share_of_the_default_rate(recipe):
    def moved(params, **options):
        optimizer = recipe(total_steps=1000, shrinkage=0.0, **options)
        grads = jax.tree.map(lambda x: jnp.asarray(normal(*x.shape, seed=5)), params)
        end = path(optimizer, params, lambda *_: grads, 20)
        return {name: rms(end[name][-1] - params[name]) for name in params}

    fresh = {"body": normal(64, 64) / 8, "head": normal(64, 10) / 8}
    uneven = {k: w * np.linspace(0.4, 1.4, 64, dtype="f")[:, None] for k, w in fresh.items()}
    usual, tuned = moved(fresh), moved(fresh | {"body": uneven["body"]})
    assert tuned["body"] == pytest.approx(0.18 * usual["body"], rel=0.2)
    assert tuned["head"] == pytest.approx(usual["head"], rel=0.01)
    # One odd matrix does not make a model a trained one, and a user's own rate is left alone.
    assert moved(fresh | {"head": uneven["head"]})["head"] > 0.8 * usual["head"]
    assert moved({"body": 0 * fresh["body"]})["body"] > 0.2 * usual["body"]
    assert moved(uneven, learning_rate=0.033)["body"] > 0.8 * usual["body"]


@pytest.mark.parametrize(("total_steps", "momentum"), [(50, 0.1), (300, 0.7), (5000, 0.9)])
def test_a_short_run_from_trained_weights_has_less_momentum(total_steps, momentum):
    optimizer = preconditioned_two_step(total_steps=total_steps)
    fresh = normal(64, 64) / 8
    trained = fresh * np.linspace(0.4, 1.4, 64, dtype="f")[:, None]
    steps = jax.jit(lambda start: run(optimizer, start, noise(5, 64, 64, seed=1), 5)[1])
    for start, expected in (fresh, 0.9), (trained, momentum):
        state = steps(start)
        assert state.pretrained == (start is trained)
        assert state.coefficients[0] == pytest.approx(1 + expected, abs=0.01)


def test_one_trained_matrix_speaks_for_all_of_its_shape():
    def uneven(*shape):
        return normal(*shape) * np.linspace(0.4, 1.4, 32, dtype="f")[:, None]

    params = [
        uneven(32, 256),
        uneven(32, 32),
        normal(32, 32),
        normal(32, 32, seed=1),
        normal(32, 9),
    ]
    _, state = run(preconditioned_two_step(total_steps=2000), params, lambda u, _: u, 2)
    assert [leaf["trained"] for leaf in state.leaves] == [True, True, True, True, False]


def test_a_layer_whose_gradient_is_lost_in_rounding_does_not_decay(recipe):
    start, grads = normal(16, 16) / 4, jnp.asarray(normal(200, 16, 16, seed=1))
    steps = path(
        recipe(total_steps=200),
        [start] * 3,
        lambda _, k: [grads[k] * s for s in (1, 1e-6, 1e-9)],
        200,
    )
    assert_allclose(steps[1][-1], steps[0][-1], atol=0.02)
    assert_array_equal(steps[2][-1], start)


def test_the_few_rows_of_a_large_embedding_that_have_a_gradient_are_not_thrown_far(recipe):
    params, grad = normal(20_000, 8), np.zeros((20_000, 8), np.float32)
    grad[:3] = normal(3, 8)
    update = np.asarray(
        first_update(recipe, {"embedding": grad}, {"embedding": params})["embedding"]
    )
    assert 0.1 < np.abs(update).max() < 0.6
    assert not update[3:].any()


def test_the_unused_rows_of_a_large_embedding_never_overflow():
    target = jnp.asarray(normal(2048, 8, seed=1))
    rows = jnp.asarray(np.random.default_rng(0).integers(100, size=(1000, 256)))

    def gradient(params, k):
        return jax.grad(lambda p: jnp.mean((p["embedding"] - target)[rows[k]] ** 2))(params)

    steps = path(
        whitened_two_step(total_steps=1000), {"embedding": normal(2048, 8)}, gradient, 1000
    )
    assert rms(np.asarray(steps["embedding"][-1] - target)[:100]) < 0.05


def test_a_leaf_without_gradients_stays_while_the_others_move(recipe):
    params = {"live": normal(4, 4), "frozen": normal(4, 4)}
    updates = first_update(recipe, {"live": normal(4, 4), "frozen": np.zeros((4, 4), "f")}, params)
    assert np.all(updates["live"])
    assert not np.any(updates["frozen"])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_weights_stop_dead_after_the_gradients_do(recipe, dtype):
    params, kick = jnp.asarray(normal(6, 4), dtype), jnp.asarray(normal(6, 4, seed=1), dtype)
    optimizer = recipe(total_steps=None, learning_rate=0.05)
    steps = np.float64(path(optimizer, params, lambda _, k: kick * (k == 0).astype(dtype), 1000))
    assert rms(steps[0] - np.float64(params)) > 0.02
    assert_array_equal(steps[0], steps[-1])


@pytest.mark.parametrize("shape", [(6,), (6, 4)])
def test_one_huge_gradient_does_not_stall_the_run(recipe, shape):
    grads = jnp.asarray(normal(700, *shape)).at[400].multiply(1e5)
    optimizer = recipe(total_steps=None, learning_rate=0.01)
    moves = np.diff(path(optimizer, jnp.zeros(shape), lambda _, k: grads[k], 700), axis=0)
    assert rms(moves[500:]) > 0.5 * rms(moves[:400])


@pytest.mark.parametrize("total_steps", [None, 200])
def test_a_run_that_outlasts_its_plan_follows_a_drifting_target(recipe, total_steps):
    first, second = normal(2, 8, 8) / 3

    def target(k):
        return jnp.cos(k / np.float32(400)) * first + jnp.sin(k / np.float32(400)) * second

    steps = path(
        recipe(total_steps=total_steps), first, lambda u, k: u - target(jnp.float32(k)), 2000
    )
    assert rms(steps[-1] - target(1999)) < 0.1 * rms(first)


def test_a_few_steps_too_many_do_not_spoil_a_finished_run(recipe):
    steps = path(recipe(total_steps=500), normal(6, 4), noise(505, 6, 4), 505)
    assert rms(steps[-1] - steps[499]) < 0.1 * rms(steps[250] - steps[249])


def test_an_open_run_cools_down_from_where_it_is(recipe):
    before, state = run(recipe(total_steps=None), normal(16, 16) / 4, noise(300, 16, 16), 300)
    after, _ = run(recipe(total_steps=400), before[-1], noise(100, 16, 16, seed=1), 100, state)
    lengths = [rms(move) for move in np.diff(np.concatenate([before[-11:], after]), axis=0)]
    shares = np.reshape(lengths, (11, 10)).mean(1) / np.mean(lengths[:10])
    assert_allclose(shares[1:], np.linspace(0.95, 0.05, 10), atol=0.12)


def test_weights_do_not_run_away_once_the_data_is_fitted(recipe):
    x = jnp.asarray(normal(64, 8))
    labels, start = x[:, :3].argmax(-1), [normal(8, 16) / 3, normal(16, 3) / 4]

    def loss(u):
        logits = jax.nn.relu(x @ u[0]) @ u[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    steps = path(recipe(total_steps=2000), start, lambda u, _: jax.grad(loss)(u), 2000)
    end = [leaf[-1] for leaf in steps]
    assert loss(end) < 1e-3
    assert optax.tree.norm(end) < 1.5 * optax.tree.norm([leaf[400] for leaf in steps])
    assert optax.tree.norm(end) < 4.5 * optax.tree.norm(start)


@pytest.mark.parametrize("recipe", [preconditioned_two_step, whitened_two_step])
def test_a_recipe_beats_adam_at_each_of_four_rates(recipe):
    x = jnp.asarray(normal(400, 64, 16) * np.geomspace(2, 0.2, 16, dtype="f"))
    teacher, start = ([normal(16, 32, seed=s) / 4, normal(32, 8, seed=s) / 6] for s in (1, 2))

    def loss(u, inputs):
        ours, theirs = (jnp.tanh(inputs @ w[0]) @ w[1] for w in (u, teacher))
        return jnp.mean((ours - theirs) ** 2)

    def final(optimizer):
        steps = path(optimizer, start, lambda u, k: jax.grad(loss)(u, x[k]), 400)
        return loss(
            [leaf[-1] for leaf in steps],
            normal(1000, 16, seed=3) * np.geomspace(2, 0.2, 16, dtype="f"),
        )

    def adam(rate):
        return final(optax.adam(lambda k: rate * (1 - jnp.float32(k) / 400)))

    with jax.numpy_dtype_promotion("standard"):
        rivals = jax.vmap(adam)(jnp.array([0.003, 0.01, 0.03, 0.1]))
    assert final(recipe(total_steps=400)) < rivals.min()


def test_the_size_of_the_state():
    def state_bytes(optimizer, params):
        return nbytes(jax.eval_shape(optimizer.init, params))

    def layer(inputs, outputs):
        return {"kernel": np.ones((7, inputs, outputs), "f"), "bias": np.ones((7, outputs), "f")}

    block = [*[layer(256, 256)] * 4, layer(256, 1024), layer(1024, 256)]
    with_muon = state_bytes(optax.contrib.muon(0.1), np.ones((256, 256), "f"))
    one_buffer, whitened = (f(total_steps=9) for f in (preconditioned_two_step, whitened_two_step))
    assert state_bytes(one_buffer, np.ones((256, 256), "f")) < with_muon + 64
    assert state_bytes(one_buffer, block) < 1.01 * nbytes(block)
    assert state_bytes(whitened, block) < 3 * state_bytes(optax.adam(0.1), block)


def test_an_update_has_no_loop_or_branch_for_a_gpu_to_wait_on(recipe):
    optimizer, params = recipe(total_steps=9), {"w": normal(6, 4), "b": normal(4), "free": 1.0}
    text = jax.jit(optimizer.update).lower(params, optimizer.init(params), params).as_text()
    assert "stablehlo.dot_general" in text
    assert not any(f"stablehlo.{name}" in text for name in ("while", "case", "if", "custom_call"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"total_steps": 0}, "total_steps=0 is not positive"),
        ({"total_steps": "9"}, "total_steps='9' is not a real scalar"),
        ({"total_steps": 9, "learning_rate": float("nan")}, "learning_rate=nan is not finite"),
        ({"total_steps": 9, "shrinkage": float("inf")}, "shrinkage=inf is not finite"),
        ({"total_steps": 9, "shrinkage": -1}, "shrinkage=-1 is negative"),
        ({"total_steps": 2000, "learning_rate": 0.7}, "run away.*below 2 - rho0"),
        ({"total_steps": 2000, **presets.qhm()}, "rho0=1.999 would make the weights run away"),
        ({"total_steps": 9, "layout": {"kernel": "matrix"}}, "'kernel' matches no leaf"),
    ],
)
def test_arguments_that_cannot_work_are_refused(recipe, arguments, message):
    with pytest.raises(ValueError, match=message):
        recipe(**arguments).init(0.0)
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: recipe(**arguments).init(0.0))()


def test_a_limit_on_the_axes_must_be_a_positive_integer():
    with pytest.raises(ValueError, match="max_axis=0 is not a positive integer"):
        whitened_two_step(total_steps=9, max_axis=0)


def test_a_scheduled_rate_that_is_far_too_high_does_not_shrink_the_weights_past_zero(recipe):
    optimizer = recipe(total_steps=None, learning_rate=lambda k: 0.7)
    assert np.abs(path(optimizer, normal(6, 4), noise(500, 6, 4), 500)).max() < 5


@pytest.mark.parametrize("wild", [np.nan, np.inf])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_a_gradient_that_is_not_finite_shows_in_the_update(recipe, wild, shape):
    grad = np.float32([1, wild, 2, 3]).reshape(shape)
    assert not np.isfinite(first_update(recipe, grad, np.ones(shape, "f"))).all()
