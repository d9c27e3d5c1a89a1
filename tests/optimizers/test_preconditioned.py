"""What `preconditioned_two_step` promises beyond the contract of all the optimizers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from optax_ts import preconditioned_two_step, presets


def path(optimizer, params, gradient, steps):
    """Returns the weights after each step. `gradient` takes the weights and the step."""

    def step(carry, k):
        params, state = carry
        updates, state = optimizer.update(gradient(params, k), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    return jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(steps))[1]


def first_update(grads, params, **options):
    optimizer = preconditioned_two_step(total_steps=100, **options)
    return jax.jit(optimizer.update)(grads, optimizer.init(params), params)[0]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def rms(x):
    return np.sqrt(np.mean(np.abs(x) ** 2))


def test_a_vector_follows_the_documented_rule():
    grads = normal(400, 6) * np.geomspace(1, 0.01, 400, dtype=np.float32)[:, None]
    u, filtered, previous, sizes, expected = 3 * np.float64(normal(6, seed=1)), 0, 0, [], []
    optimizer = preconditioned_two_step(total_steps=400, rho0=1.8, sigma1=-0.3)
    got = path(optimizer, jnp.float32(u), lambda _, k: jnp.asarray(grads)[k], 400)
    for k, grad in enumerate(np.float64(grads)):
        sizes.append(rms(grad))
        median = sizes[-1] if k < 2 else np.median(sizes[-3:])
        if k < 10:
            usual = median
        else:
            usual += (min(median, 3 * usual) - usual) / min(k - 8, 300)
        rescaled = grad / max(usual, rms(grad) / 3)
        filtered, previous = 0.8 * filtered + rescaled - 0.3 * previous, rescaled
        rate = (1 - k / 400) / 20
        u = u - min(rms(grad) / usual, 1) * rate * 0.2 * max(rms(u), 1) * filtered / rms(filtered)
        expected.append(u)
    assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "matrix"),
    [
        ((64, 16), (64, 16)),
        ((3, 3, 8, 16), (72, 16)),  # A convolution.
        ((48, 4, 4), (48, 16)),  # Attention's queries,
        ((4, 12, 16), (48, 16)),  # and its output.
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_matrix_moves_along_the_polar_factor_by_a_share_of_its_size(shape, matrix, dtype):
    grad = normal(*matrix) + (1j * normal(*matrix, seed=2) if dtype is np.complex64 else 0)
    left, _, right = np.linalg.svd(grad, full_matrices=False)
    grad, params = (left * np.geomspace(1, 0.1, 16)) @ right, 5 * normal(*shape, seed=1)
    update = first_update(dtype(grad.reshape(shape)), dtype(params), shrinkage=0.0)
    assert update.dtype == dtype
    update = np.asarray(update).reshape(matrix)
    assert rms(update) == pytest.approx(0.1 * rms(params), rel=0.1)
    assert rms(update / rms(update) + left @ right / rms(left @ right)) < 0.2


def test_a_gradient_of_low_rank_takes_a_shorter_step():
    params = normal(64, 64)
    update = first_update(normal(64, 4, seed=1) @ normal(4, 64, seed=2), params, shrinkage=0.0)
    assert rms(np.asarray(update)) == pytest.approx(0.1 * rms(params) / 4, rel=0.15)


def test_shrinkage_is_in_units_of_the_squared_rate_and_spares_vectors():
    params = {"w": normal(4, 3), "b": normal(3)}
    with_it, without = (first_update(params, params, shrinkage=s) for s in (2.0, 0.0))
    assert_allclose(with_it["w"] - without["w"], -2 * 0.1**2 * params["w"], atol=1e-6)
    assert_array_equal(with_it["b"], without["b"])


@pytest.mark.parametrize("factor", [1e-30, 1e-7, 1e9, 1e30])
def test_the_scale_of_the_loss_does_not_matter(factor):
    params, grad = normal(8, 5), normal(8, 5, seed=1)
    assert_allclose(first_update(factor * grad, params), first_update(grad, params), atol=1e-4)


def test_leaves_of_every_shape_reach_their_target_from_zero():
    shapes = [(), (1,), (7,), (0, 3), (5, 1), (1, 1, 6), (6, 9), (3, 3, 1, 4), (2, 3, 2, 2, 3)]
    target = [jnp.asarray(normal(*shape, seed=3)) for shape in shapes]
    optimizer, start = preconditioned_two_step(total_steps=2000), optax.tree.zeros_like(target)
    steps = path(optimizer, start, lambda u, _: optax.tree.sub(u, target), 2000)
    for leaf, goal in zip(steps, target, strict=True):
        assert_allclose(leaf[-1], goal, atol=0.01)


def test_the_few_rows_of_a_large_embedding_that_have_a_gradient_are_not_thrown_far():
    params, grad = normal(20_000, 8), np.zeros((20_000, 8), np.float32)
    grad[:3] = normal(3, 8)
    update = np.asarray(first_update(grad, params, shrinkage=0.0))
    assert np.abs(update).max() == pytest.approx(4 * 0.1 * rms(params[:3]), rel=0.01)
    assert not update[3:].any()


def test_a_leaf_without_gradients_stays_while_the_others_move():
    params = {"live": normal(4, 4), "frozen": normal(4, 4)}
    updates = first_update({"live": normal(4, 4), "frozen": np.zeros((4, 4), "f")}, params)
    assert np.all(updates["live"])
    assert not np.any(updates["frozen"])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_weights_stop_dead_after_the_gradients_do(dtype):
    params, kick = jnp.asarray(normal(6, 4), dtype), jnp.asarray(normal(6, 4, seed=1), dtype)
    optimizer = preconditioned_two_step(total_steps=10_000)
    steps = np.float64(path(optimizer, params, lambda _, k: kick * (k == 0).astype(dtype), 1000))
    assert rms(steps[0] - np.float64(params)) == pytest.approx(0.01 * rms(steps[0]), rel=0.1)
    assert_array_equal(steps[0], steps[-1])


def test_one_huge_gradient_does_not_stall_the_run():
    grads = jnp.asarray(normal(700, 6)).at[400].multiply(1e5)
    optimizer = preconditioned_two_step(total_steps=10_000)
    moves = np.diff(path(optimizer, jnp.zeros(6), lambda _, k: grads[k], 700), axis=0)
    assert rms(moves[600:]) > 0.3 * rms(moves[:400])


def test_a_vector_with_axes_of_length_one_is_still_a_vector():
    grad = normal(8)
    padded = first_update(grad.reshape(1, 1, 8), np.ones((1, 1, 8), "f"))
    assert_allclose(padded[0, 0], first_update(grad, np.ones(8, "f")), rtol=1e-6)


def test_nothing_moves_after_the_last_step():
    steps = path(preconditioned_two_step(total_steps=5), jnp.ones((2, 2)), lambda u, _: u, 9)
    assert np.all(steps[4] != steps[3])
    assert_array_equal(steps[4], steps[-1])


def test_weights_do_not_run_away_once_the_data_is_fitted():
    x = jnp.asarray(normal(64, 8))
    labels, start = x[:, :3].argmax(-1), [normal(8, 16) / 3, normal(16, 3) / 4]

    def loss(u):
        logits = jax.nn.relu(x @ u[0]) @ u[1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    optimizer = preconditioned_two_step(total_steps=2000)
    end = [leaf[-1] for leaf in path(optimizer, start, lambda u, _: jax.grad(loss)(u), 2000)]
    assert loss(end) < 1e-3
    assert optax.tree.norm(end) < 4 * optax.tree.norm(start)


@pytest.mark.parametrize("params", [[jnp.ones((9, 9))] * 20, [jnp.ones((9, 9)), jnp.ones(9)]])
def test_the_state_is_no_larger_than_muons(params):
    ours, muon = (
        sum(leaf.nbytes for leaf in jax.tree.leaves(optimizer.init(params)))
        for optimizer in (preconditioned_two_step(total_steps=9), optax.contrib.muon(0.1))
    )
    assert ours <= muon


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"total_steps": 0}, "total_steps=0 is not positive"),
        ({"total_steps": None}, "total_steps=None is not a real scalar"),
        ({"total_steps": 9, "learning_rate": float("nan")}, "learning_rate=nan is not finite"),
        ({"total_steps": 9, "shrinkage": float("inf")}, "shrinkage=inf is not finite"),
        ({"total_steps": 9, "shrinkage": -1}, "shrinkage=-1 is negative"),
        ({"total_steps": 2000, "learning_rate": 0.7}, "run away.*below 2 - rho0"),
        ({"total_steps": 2000, **presets.qhm()}, "rho0=1.999 would make the weights run away"),
    ],
)
def test_arguments_that_cannot_work_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        preconditioned_two_step(**arguments)
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: preconditioned_two_step(**arguments).init(0.0))()


def test_a_scheduled_rate_that_is_far_too_high_does_not_shrink_the_weights_past_zero():
    optimizer = preconditioned_two_step(total_steps=10**6, learning_rate=lambda k: 0.7)
    steps = path(optimizer, normal(6, 4), lambda _, k: jnp.asarray(normal(500, 6, 4))[k], 500)
    assert np.abs(steps).max() < 5


def test_a_gradient_that_is_not_finite_shows_in_the_update():
    for wild in np.nan, np.inf:
        assert not np.isfinite(first_update(np.float32([1, wild]), np.ones(2, "f"))).all()
