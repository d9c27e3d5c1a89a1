"""What every optimizer here promises. Numbers in names are threads of google-deepmind/optax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import optax_ts


def two_step(learning_rate, rho0=1.5, sigma0=1.0, sigma1=0.25):
    return optax_ts.two_step(learning_rate, rho0=rho0, sigma0=sigma0, sigma1=sigma1)


def two_step_with_rho1(learning_rate, rho0=1.5, sigma0=1.0, sigma1=0.25):
    return optax_ts.two_step(learning_rate, rho0=rho0, rho1=1 - rho0, sigma0=sigma0, sigma1=sigma1)


def stochastic(learning_rate, rho0=1.5, sigma0=1.0, sigma1=0.25):
    flat = {"rho0": rho0, "rho0_end": rho0, "sigma0": sigma0, "sigma0_end": sigma0}
    return optax_ts.stochastic_two_step(learning_rate, steps_per_epoch=1e6, sigma1=sigma1, **flat)


def compact(learning_rate, rho0=1.5, sigma0=1.0, sigma1=0.25):
    return optax_ts.compact_two_step(learning_rate, rho0=rho0, sigma0=sigma0, sigma1=sigma1)


def buffered_in(dtype):
    def make(learning_rate, rho0=1.5, sigma0=1.0, sigma1=0.25):
        return optax_ts.compact_two_step(
            learning_rate, rho0=rho0, sigma0=sigma0, sigma1=sigma1, accumulator_dtype=dtype
        )

    make.__name__ = f"{dtype}_buffer"
    return make


def chained_filter(learning_rate, rho0=1.5, sigma0=1.0, sigma1=0.25):
    return optax.chain(
        optax_ts.scale_by_two_step(rho0=rho0, sigma0=sigma0, sigma1=sigma1),
        optax.scale_by_learning_rate(learning_rate),
    )


def with_length(factory):
    def make(learning_rate, rho0=1.5, sigma0=1.0, sigma1=0.25):
        given = {"rho0": rho0, "sigma0": sigma0, "sigma1": sigma1}
        return factory(total_steps=None, learning_rate=learning_rate, **given)

    make.__name__ = factory.__name__
    return make


RECIPES = [with_length(optax_ts.preconditioned_two_step), with_length(optax_ts.whitened_two_step)]
THREE_BUFFERS = [two_step, two_step_with_rho1, stochastic]
NARROW = [buffered_in("bfloat16"), buffered_in("float16")]
ONE_BUFFER = [compact, chained_filter, *NARROW]


# Each case compiles a recipe anew.
LONG = [pytest.param(recipe, marks=pytest.mark.long) for recipe in RECIPES]


@pytest.fixture(params=[*THREE_BUFFERS, *ONE_BUFFER, *LONG], ids=lambda f: f.__name__)
def make(request):
    return request.param


# These cases work out the values of Eq. 4. test_recipes.py has their like for the recipes.
linear = pytest.mark.parametrize("make", THREE_BUFFERS + ONE_BUFFER, ids=lambda f: f.__name__)


def weights(dtype=jnp.float32):
    return {"w": jnp.array([[1.0, -2.0], [0.5, 3.0]], dtype), "b": jnp.array([0.25, -1.0], dtype)}


def bowl(params):
    return sum(jnp.sum(jnp.abs(p).astype(jnp.float32) ** 2) for p in jax.tree.leaves(params)) / 2


def stepper(optimizer, loss=bowl):
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    return step


def descend(optimizer, params, steps=3, loss=bowl, state=None):
    step = jax.jit(stepper(optimizer, loss))
    state = optimizer.init(params) if state is None else state
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def feed(optimizer, params, gradients):
    """Returns the weights after each of the stacked gradients."""

    def step(carry, grads):
        params, state = carry
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    return jax.lax.scan(step, (params, optimizer.init(params)), gradients)[1]


def same(left, right):
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), left, right)


def close(left, right):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), left, right)


def coarseness(make):
    """The relative error that a 16-bit buffer adds to a step."""
    return dict(zip(NARROW, (2**-7, 2**-10), strict=True)).get(make, 0)


def first_step(make):
    """The first update of a scalar 1 with a gradient of 1, at a rate of 0.5."""
    return pytest.approx(-0.1) if make in RECIPES else -0.5


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


@linear
def test_first_three_steps_by_hand_1082_415(make):
    # On u**2 / 2 from 1: -1/2; then -1/4 - (1/2 + 1/4)/2; then -5/16 - (-1/8 + 1/8)/2.
    path = [descend(make(0.5), jnp.array(1.0), steps)[0] for steps in (1, 2, 3)]
    assert_array_equal(path, [0.5, -0.125, -0.4375])


@pytest.mark.parametrize("eager_steps", [0, 1])
def test_weights_and_state_can_be_donated_1059(make, eager_steps):
    optimizer, params = make(0.1), weights()
    state = optimizer.init(params)
    for _ in range(eager_steps):
        # The weights double as the gradient, so a state that kept either would be caught.
        _, state = optimizer.update(params, state, params)
    expected = descend(optimizer, params, state=state)
    step = jax.jit(stepper(optimizer), donate_argnums=(0, 1))
    for _ in range(3):
        params, state = step(params, state)
    same((params, state), expected)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "dtypes",
    [["float16"], ["bfloat16"], ["float32"], ["float64"], ["float16", "bfloat16", "float64"]],
)
def test_state_keeps_its_types_in_scan_and_cond_1207_1210(make, dtypes):
    optimizer, params = make(optax.linear_schedule(0.1, 0.2, 5)), [weights(d) for d in dtypes]
    start = params, optimizer.init(params)

    def body(carry, go):
        return jax.lax.cond(go, stepper(optimizer), lambda *both: both, *carry), None

    end, _ = jax.lax.scan(body, start, jnp.array([True, False, True]))
    assert types(end) == types(start)
    assert types(optimizer.update(params, start[1], params)[0]) == types(params)
    assert bowl(end[0]) < bowl(params)


def test_second_step_is_not_traced_again_1440(make):
    traces = []
    descend(make(0.1), weights(), loss=lambda p: traces.append(1) or bowl(p))
    assert len(traces) == 1


def test_multi_steps_equals_steps_on_the_mean_gradient_1038(make):
    grads = jax.random.normal(jax.random.key(0), (12, 5))
    with jax.numpy_dtype_promotion("standard"):  # MultiSteps itself divides by an integer.
        accumulated = feed(optax.MultiSteps(make(0.1), 3), jnp.ones(5), grads)
    close(accumulated[2::3], feed(make(0.1), jnp.ones(5), grads.reshape(4, 3, 5).mean(1)))


def test_apply_if_finite_leaves_the_state_alone(make):
    optimizer = optax.apply_if_finite(make(0.1), 5)
    params, state = descend(optimizer, weights(), 2)
    skipped = descend(optimizer, params, 1, lambda p: jnp.nan * bowl(p), state)
    same((skipped[0], skipped[1].inner_state), (params, state.inner_state))
    close(descend(optimizer, skipped[0], 1, state=skipped[1])[0], descend(make(0.1), weights())[0])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_every_kind_of_rate_gives_the_same_updates_1405_46(make, dtype):
    rates = [1, 1.0, optax.constant_schedule(1.0), lambda count: 1]
    if make is not chained_filter:  # There the rate is Optax's to handle.
        rates += [np.float32(1), np.float64(1), np.int64(1), np.array(1.0), jnp.float32(1)]
    results = []
    for rate in rates:
        optimizer, params = make(rate), weights(dtype)
        _, state = optimizer.update(params, optimizer.init(params), params)
        results.append(optimizer.update(params, state, params)[0])
    assert types(results[0]) == types(params)
    for result in results[1:]:
        same(result, results[0])


def test_inject_hyperparams_under_jit_412(make):
    injected = optax.inject_hyperparams(make)(0.1)
    close(descend(injected, weights(), 5)[0], descend(make(0.1), weights(), 5)[0])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_zero_gradients_leave_weights_bit_identical_1414(make, dtype):
    params = jax.random.normal(jax.random.key(0), (8, 8), dtype)
    for optimizer in make(0.1, rho0=1.95), optax.inject_hyperparams(make)(0.1, rho0=1.95):
        same(feed(optimizer, params, jnp.zeros((200, 8, 8), dtype))[-1], params)


def test_vmap_over_the_weights_of_the_method(make):
    def run(rate, rho0, sigma1):
        return descend(make(rate, rho0=rho0, sigma1=sigma1), weights(), 4)[0]["w"]

    grid = [(0.1, 1.9, 0.0), (0.2, 1.0, -0.5), (0.05, 1.5, 0.3)]
    close(jax.vmap(run)(*jnp.array(grid).T), jnp.stack([run(*row) for row in grid]))


def test_vmap_over_the_weights_of_the_model(make):
    run = lambda params: descend(make(0.1), params)[0]  # noqa: E731
    stack = jnp.arange(6.0).reshape(3, 2)
    close(jax.vmap(run)(stack), jnp.stack([run(row) for row in stack]))


@pytest.mark.usefixtures("x64")
def test_hyperparameters_can_be_differentiated(make):
    def final(h, make=make):
        grads = jnp.array([[1.0, 0.3], [0.5, -2.0], [-1.0, 0.7], [2.0, 1.5]])
        return feed(make(h[0], *h[1:]), jnp.array([1.0, 3.0]), grads)[-1, 0]

    point = jnp.array([0.1, 1.8, 1.2, -0.3])
    slopes = [(final(point + d) - final(point - d)) / 2e-6 for d in 1e-6 * jnp.eye(4)]
    if make in NARROW:  # Rounding defeats a finite difference.
        slopes = jax.grad(lambda h: final(h, compact))(point)
    assert_allclose(jax.grad(final)(point), slopes, rtol=1e-6 + 8 * coarseness(make))


def test_none_gradients_are_passed_over_1093(make):
    optimizer = make(0.5)
    params = {"live": jnp.array(1.0), "late": jnp.array(7.0), "act": jax.nn.relu, "none": None}
    grads = {"live": jnp.array(1.0), "late": None, "act": None, "none": None}
    updates, state = optimizer.update(grads, optimizer.init(params), params)
    assert updates == {"live": first_step(make), "late": None, "act": None, "none": None}
    updates, _ = optimizer.update({**grads, "late": jnp.array(1.0)}, state, params)
    assert updates["late"] < 0 if make in RECIPES else updates["late"] == -0.5


def test_keys_and_types_among_the_weights_are_passed_over(make):
    optimizer, params = make(0.5), {"x": jnp.ones(()), "key": jax.random.key(0), "t": jnp.float32}
    grads = {"x": jnp.ones(()), "key": None, "t": None}
    assert optimizer.update(grads, optimizer.init(params), params)[0] == grads | {
        "x": first_step(make)
    }


@linear
def test_a_momentum_that_injection_rounds_to_one_stays_damped(make):
    grads = jnp.zeros(10_000, jnp.bfloat16).at[0].set(1)
    optimizer = optax.inject_hyperparams(make)(0.01, rho0=1.999, sigma1=0.0)

    def step(carry, grad):
        update, state = optimizer.update(grad, carry[1], carry[0])
        return (carry[0] + update, state), update

    _, updates = jax.lax.scan(step, (grads[0], optimizer.init(grads[0])), grads)
    assert abs(updates[-1]) < 1e-6


@linear
def test_complex_leaves_beside_real_ones_1141(make):
    grads = jax.random.normal(jax.random.key(0), (2, 6, 3))
    wide = compact if make in NARROW else make  # A complex leaf keeps its own type.
    real, imaginary = (feed(wide(0.1), jnp.ones(3), g) for g in grads)
    params = {"z": jnp.full(3, 1 + 1j, jnp.complex64), "x": jnp.ones(3)}
    path = feed(make(0.1), params, {"z": jax.lax.complex(*grads), "x": grads[0]})
    assert (path["z"].dtype, path["x"].dtype) == (jnp.complex64, jnp.float32)
    close(
        path, {"z": jax.lax.complex(real, imaginary), "x": feed(make(0.1), jnp.ones(3), grads[0])}
    )


def test_integer_leaves_get_a_zero_update_333(make):
    optimizer, params = make(0.5), {"x": jnp.array(1.0), "n": jnp.arange(3)}
    grads = jax.grad(lambda p: p["x"] ** 2 / 2, allow_int=True)(params)
    # Optax's own scale_by_learning_rate multiplies the integer zeros by a float.
    with jax.numpy_dtype_promotion("standard" if make is chained_filter else "strict"):
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        moved = optax.apply_updates(params, updates)
    same(moved["n"], jnp.arange(3))
    assert moved["x"] - 1 == first_step(make)


def test_masked_and_partition_keep_frozen_leaves_159_271(make):
    expected = {"w": descend(make(0.1), weights()["w"])[0], "b": weights()["b"]}
    groups = {"train": make(0.1), "frozen": optax.set_to_zero(), "empty": make(0.3)}
    partitioned = optax.partition(groups, {"w": "train", "b": "frozen"})
    masked = optax.chain(
        optax.masked(optax.set_to_zero(), {"w": False, "b": True}),
        optax.masked(make(0.1), {"w": True, "b": False}),
    )
    for optimizer in partitioned, masked:
        params, _ = descend(optimizer, weights())
        same(params["b"], expected["b"])
        close(params, expected)


def test_decayed_weights_first_equal_an_l2_term_364(make):
    loss = lambda p: jnp.sum(jnp.sin(p["w"])) + jnp.sum(p["b"])  # noqa: E731
    chained = optax.chain(optax.add_decayed_weights(0.3), make(0.1))
    close(
        descend(chained, weights(), 5, loss)[0],
        descend(make(0.1), weights(), 5, lambda p: loss(p) + 0.3 * bowl(p))[0],
    )


def test_missing_params_and_unknown_keywords_145(make):
    optimizer, params = make(0.1), weights()
    state = optimizer.init(params)
    expected = optimizer.update(params, state, params)
    same(optimizer.update(params, state, params, value=1.0, nonsense=None), expected)
    if make in ONE_BUFFER:
        same(optimizer.update(params, state), expected)
    else:
        with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
            optimizer.update(params, state)


def test_abstract_init_and_weights_loaded_after_init(make):
    optimizer = make(0.1)
    state = optimizer.init(jax.tree.map(lambda p: p + 100, weights()))
    assert types(jax.eval_shape(optimizer.init, weights())) == types(state)
    same(descend(optimizer, weights(), state=state), descend(optimizer, weights()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_state_is_sharded_as_the_weights_are_1714(make, axis_type):
    mesh = jax.make_mesh((8,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, PartitionSpec("x"))
    optimizer, plain = make(0.1), jnp.arange(32.0).reshape(16, 2)
    expected = np.asarray(descend(optimizer, plain)[0])
    with jax.set_mesh(mesh):
        params = jax.device_put(plain, sharding)
        moved, final = descend(optimizer, params)
        states = optimizer.init(params), final
    for state in states:
        buffers = []
        optax.tree.map_params(optimizer, buffers.append, state)
        assert len(buffers) == (3 if make in THREE_BUFFERS else 1)
        assert all(buffer.sharding.is_equivalent_to(sharding, 2) for buffer in buffers)
    # The recipe's matrix products are summed in another order across devices.
    assert_allclose(moved, expected, rtol=1e-5, atol=2e-5 if make in RECIPES else 1e-6)


def through_flax(tree, blank, folder):
    serialization = pytest.importorskip("flax.serialization")
    return serialization.from_bytes(blank, serialization.to_bytes(tree))


def through_orbax(tree, blank, folder):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", blank)


@pytest.mark.parametrize("store", [through_flax, through_orbax])
def test_a_restored_run_goes_on_bit_for_bit(make, store, tmp_path):
    optimizer = make(optax.linear_schedule(0.1, 0.01, 6))
    start = {"wide": weights(), "narrow": weights(jnp.bfloat16)}
    params, state = store(descend(optimizer, start), (start, optimizer.init(start)), tmp_path)
    same(descend(optimizer, params, state=state), descend(optimizer, start, 6))


def test_train_state_equals_the_plain_loop(make):
    module = pytest.importorskip("flax.training.train_state")
    state = module.TrainState.create(apply_fn=None, params=weights(), tx=make(0.1))
    for _ in range(3):
        state = state.apply_gradients(grads=jax.grad(bowl)(state.params))
    close(state.params, descend(make(0.1), weights())[0])


def test_nnx_optimizer_equals_the_plain_loop(make):
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
    expected, _ = descend(make(0.1), model.kernel[...])
    optimizer = nnx.Optimizer(model, make(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: bowl(m.kernel[...]))(model))

    for _ in range(3):
        step(model, optimizer)
    close(model.kernel[...], expected)


@pytest.mark.parametrize("momentum", [0.9, 0.99])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 2e-3), (jnp.bfloat16, 0.06), (jnp.float16, 0.02)]
)
@pytest.mark.usefixtures("with_and_without_cpu_hints")
@linear
@pytest.mark.long
def test_weights_travel_as_far_as_under_sgd_and_stop_dead(make, dtype, tolerance, momentum):
    params = jnp.array([0.0, 1e-3, 0.3, 1.0, -1.0, 1.5], dtype)
    grads = jnp.zeros((20_000, 6), dtype).at[0].set(jnp.array([1, -1, 1, -1, 2, 1], dtype))
    rate = 2 * (1 - momentum)
    path = np.asarray(feed(make(rate, rho0=1 + momentum, sigma1=0.0), params, grads), np.float64)
    # With a float32 trace, as Optax would round a momentum of 0.99 to 16 bits otherwise.
    sgd = feed(optax.sgd(rate, momentum), jnp.zeros(6), grads.astype(jnp.float32))
    steps = jnp.diff(sgd, axis=0, prepend=0.0).astype(dtype)
    expected = np.asarray(feed(optax.identity(), params, steps)[-1], np.float64)
    start = np.asarray(params, np.float64)
    assert_allclose(path[-1] - start, expected - start, rtol=tolerance + 4 * coarseness(make))
    assert_array_equal(path[5000], path[-1])


@pytest.mark.parametrize("rho0", [0.1, 0.5, 1.0, 1.3, 1.9, 1.999])
def test_weights_of_any_size_stop_dead(make, rho0):
    if make in RECIPES:  # It refuses more at this rate.
        rho0 = min(rho0, 1.99)
    rng = np.random.default_rng(0)
    params, kick = (rng.normal(size=200) * 10 ** rng.uniform(-6, 3, 200) for _ in range(2))
    grads = jnp.zeros((30_000, 200)).at[0].set(jnp.float32(kick))
    path = feed(make(0.01, rho0=rho0), jnp.float32(params), grads)
    assert_array_equal(path[-3], path[-1])
    assert_array_equal(path[-2], path[-1])
    assert_array_equal(path[25_000], path[-1])


def test_an_outside_move_is_not_momentum(make):
    optimizer, zero = make(0.1), jnp.array(0.0)
    _, state = optimizer.update(zero, optimizer.init(zero), zero)
    assert optimizer.update(zero, state, zero + 1)[0] == 0


USUAL = {"rho0": 1.9, "sigma1": -0.5}


@linear
def test_a_later_link_that_lengthens_the_steps_still_converges(make):
    optimizer = optax.chain(make(0.02, **USUAL), optax.scale(1.2))
    end, _ = descend(optimizer, jnp.array(0.0), 400, lambda p: (p - 3) ** 2 / 2)
    assert_allclose(end, 3, atol=1e-4)


def test_reduce_on_plateau_scales_the_steps_by_its_factor(make):
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1, min_scale=0.5)

    def last_update(optimizer):
        def step(carry, _):
            update, state = optimizer.update(jnp.array(1e-3), carry[1], carry[0], value=1.0)
            return (carry[0] + update, state), update

        start = jnp.array(0.0)
        with jax.numpy_dtype_promotion("standard"):  # The link itself divides by an integer.
            return jax.lax.scan(step, (start, optimizer.init(start)), length=150)[1][-1]

    alone = make(0.01, **USUAL)
    assert_allclose(last_update(optax.chain(alone, plateau)), last_update(alone) / 2, rtol=1e-5)


@linear
def test_lookahead_solves_least_squares(make):
    x = jax.random.normal(jax.random.key(0), (40, 4))
    truth, optimizer = jnp.arange(4.0), optax.lookahead(make(0.2, **USUAL), 5, 0.5)

    def step(_, carry):
        grads = jax.grad(lambda w: jnp.mean((x @ (w - truth)) ** 2))(carry[0].fast)
        updates, state = optimizer.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    start = optax.LookaheadParams.init_synced(jnp.zeros(4))
    with jax.numpy_dtype_promotion("standard"):  # Lookahead itself multiplies by a boolean.
        end, _ = jax.lax.fori_loop(0, 500, step, (start, optimizer.init(start)))
    assert_allclose(end.slow, truth, atol=1e-4)


@linear
def test_steps_below_the_rounding_of_the_weights_add_up(make):
    end = feed(make(1e-4, **USUAL), jnp.array(1.0), jnp.full(10_000, 5e-4))[-1]
    # Each step of 2.5e-7 is rounded to four ulps, unless a coarse buffer happens to dither it.
    assert 0.00238 < 1 - end < (0.0026 if make in NARROW else 0.00239)


def test_a_fresh_state_is_at_rest_whatever_its_count(make):
    optimizer, one = make(0.1, **USUAL), jnp.array(1.0)
    state = optax.tree.set(optimizer.init(one), count=jnp.int32(1000))
    assert descend(optimizer, one, loss=lambda p: 0 * p, state=state)[0] == 1


@pytest.mark.usefixtures("with_and_without_cpu_hints")
@pytest.mark.parametrize("sharded", ["state", "params", "grads"])
def test_any_one_argument_may_be_sharded_over_an_explicit_mesh(make, sharded):
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    optimizer, plain = make(0.1), jnp.arange(32.0).reshape(16, 2)
    arguments = {"grads": plain, "state": descend(optimizer, plain)[1], "params": plain + 1}
    expected = jax.jit(optimizer.update)(*arguments.values())

    def place(leaf, split):
        spec = PartitionSpec("x") if split and leaf.ndim == 2 else PartitionSpec()
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    placed = [jax.tree.map(partial(place, split=k == sharded), v) for k, v in arguments.items()]
    with jax.set_mesh(mesh):
        got = jax.jit(optimizer.update)(*placed)
    jax.tree.map(partial(assert_allclose, rtol=1e-5, atol=2e-5), got, expected)


@pytest.mark.parametrize("start_inside", [False, True])
def test_scan_under_a_shard_map_of_the_weights(make, start_inside):
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    optimizer = make(0.1)
    params = {"split": jnp.linspace(1, 9, 48).reshape(16, 3), "whole": jnp.ones(3)}

    def run(params, state):
        def step(carry, _):
            updates, state = optimizer.update(carry[0], carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        state = optimizer.init(params) if start_inside else state
        return jax.lax.scan(step, (params, state), length=3)[0][0]

    start = params, optimizer.init(params)
    specs = jax.tree.map(lambda x: PartitionSpec("x") if x.ndim == 2 else PartitionSpec(), start)
    mapped = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs[0]))
    if make is RECIPES[1] and not start_inside:  # Its factors have the size of a shard.
        with pytest.raises(ValueError, match="call init inside it"):
            mapped(*start)
        return
    end = mapped(*start)
    if make in RECIPES:  # They treat each shard as a matrix of its own.
        assert (np.asarray(end["split"]) < np.asarray(params["split"])).mean() > 0.8
    else:
        close(end, run(*start))


@pytest.mark.parametrize("mask", [-jnp.inf, -1e9])
def test_a_mask_among_the_weights_stays_and_disturbs_nothing(make, mask):
    grads = jax.random.normal(jax.random.key(0), (5, 3, 3)).at[:, 0, 1].set(0)
    masked, plain = (feed(make(0.1), jnp.ones((3, 3)).at[0, 1].set(m), grads) for m in (mask, 1))
    same(masked, plain.at[:, 0, 1].set(mask))


def test_rows_and_entries_that_never_have_a_gradient_stay(make):
    params, grads = jax.random.normal(jax.random.key(0), (2, 50, 6, 4))
    path = feed(make(0.1), params[0], grads.at[:, 2].set(0).at[:, 4, 1].set(0))
    assert_array_equal(path[-1] == params[0], (jnp.zeros((6, 4)).at[2].set(1).at[4, 1].set(1)) > 0)


def test_derivatives_are_finite_where_there_is_no_gradient(make):
    def final(rate, params, grads):
        return bowl(feed(make(rate), params, grads))

    @jax.jit
    def slopes(*point):
        return jax.grad(final, (0, 1, 2))(*point), jax.jacfwd(final, (0, 1, 2))(*point)

    grads = {"w": jnp.ones((3, 2, 2)).at[:, 0, 0].set(2), "b": jnp.ones((3, 2))}
    cases = {
        "everything": optax.tree.zeros_like(grads),
        "a leaf": grads | {"w": 0 * grads["w"]},
        "a row and a column": grads | {"w": grads["w"].at[:, 1].set(0).at[:, :, 1].set(0)},
        "the first step": jax.tree.map(lambda g: g.at[0].set(0), grads),
    }
    for idle, case in cases.items():
        for slope in jax.tree.leaves(slopes(0.1, weights(), case)):
            assert np.isfinite(slope).all(), idle


@linear
@pytest.mark.parametrize("sigma1", [0.1, -0.5])
def test_tiny_steps_go_downhill_and_add_up_in_any_buffer(make, sigma1):
    optimizer, zero = make(1e-3, rho0=1.9, sigma1=sigma1), jnp.array(0.0)
    path = np.asarray(feed(optimizer, zero, jnp.full(2000, 1e-5)))
    assert_allclose(path[0], -1e-8, rtol=1e-6)
    assert (np.diff(path) < 0).all()
    assert_allclose(path[-1], -2000 * 1e-8 * (1 + sigma1) / 0.1, rtol=0.03)


def test_a_warm_up_from_a_rate_of_zero_starts_with_no_step(make):
    optimizer = make(optax.linear_schedule(0.0, 0.1, 3), **USUAL)
    assert_allclose(feed(optimizer, jnp.zeros(3), jnp.array([[0.3, 1.7, -0.9]])), 0, atol=1e-8)


@pytest.mark.parametrize("make", [*THREE_BUFFERS, compact, *RECIPES])
@pytest.mark.parametrize("rate", [-0.1, np.float32(-0.1)])
def test_a_negative_rate_is_refused(make, rate):
    with pytest.raises(ValueError, match=r"learning_rate=-0\.1 is negative"):
        make(rate)


@linear
def test_the_rate_sits_inside_the_recurrence_unless_chained_on(make):
    optimizer = make(lambda k: jnp.where(k == 0, 0.1, 0.01), rho0=1.9, sigma1=0.0)
    end = feed(optimizer, jnp.array(0.0), jnp.ones(2))[-1]
    assert_allclose(end, -0.119 if make is chained_filter else -0.2, rtol=1e-6 + coarseness(make))


@linear
def test_an_injected_change_reaches_one_buffer_a_step_late(make):
    optimizer, params = optax.inject_hyperparams(make)(1.0, sigma1=0.0), jnp.array(0.0)
    state, steps = optimizer.init(params), []
    for grad, rho0 in [(1.0, 1.5), (0.0, 1.25), (0.0, 1.25)]:
        state.hyperparams["rho0"] = jnp.float32(rho0)
        update, state = optimizer.update(jnp.array(grad), state, params)
        params += update
        steps.append(-update)
    assert steps == ([1, 0.5, 0.125] if make in ONE_BUFFER else [1, 0.25, 0.0625])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rho0": float("nan")}, "rho0=nan is not finite"),
        ({"sigma0": float("inf")}, "sigma0=inf is not finite"),
        ({"sigma1": jnp.nan * jnp.ones(())}, "sigma1=nan is not finite"),
        ({"rho0": 2.1}, r"rho0=2\.1.*outside the unit circle.*1 \+ momentum"),
        ({"rho0": -0.5}, r"rho0=-0\.5.*outside the unit circle"),
        ({"sigma0": "1"}, "sigma0='1' is not a real scalar"),
        ({"sigma1": np.ones(2)}, "is not a real scalar"),
    ],
)
def test_weights_that_cannot_work_are_refused(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(0.1, **arguments)


@linear
def test_traced_weights_pass_through(make):
    run = jax.jit(lambda rho0: feed(make(1.0, rho0=rho0, sigma1=0.0), jnp.array(0.0), jnp.ones(2)))
    assert_array_equal(run(3.0), [-1, -4])
