"""The optimizers against Eq. 4 as printed, in float64 NumPy."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import optax_ts
from optax_ts import presets, schedules, stability

CURVATURES = np.array([0.1, 0.5, 1.0, 2.0])
START = np.array([1.0, -2.0, 0.5, 3.0])
STEPS = 60
NOISE = np.random.default_rng(0).normal(size=(STEPS, 4))


def printed(learning_rate, rho0, sigma0, sigma1, rho1=None):
    u, u_prev, g_prev, path = START, START, 0.0, []
    for k in range(STEPS):
        rate, r0, s0, s1, r1 = (
            float(v(k)) if callable(v) else v for v in (learning_rate, rho0, sigma0, sigma1, rho1)
        )
        g = CURVATURES * u + NOISE[k]
        r1 = 1 - r0 if r1 is None else r1
        u, u_prev, g_prev = r0 * u + r1 * u_prev - rate * (s0 * g + s1 * g_prev), u, g
        path.append(u)
    return np.array(path)


def run(optimizer, dtype=jnp.float64, noise=NOISE):
    def step(carry, noise):
        u, state = carry
        updates, state = optimizer.update(jnp.asarray(CURVATURES, dtype) * u + noise, state, u)
        u = optax.apply_updates(u, updates)
        return (u, state), u

    start = jnp.asarray(START, dtype)
    return np.array(
        jax.lax.scan(step, (start, optimizer.init(start)), jnp.asarray(noise, dtype))[1]
    )


def wave(middle, height):
    return lambda k: middle + height * jnp.cos(jnp.asarray(k, float) * 2.3)


SCHEDULED = {
    "learning_rate": wave(0.06, 0.05),
    "rho0": wave(1.45, 0.45),
    "sigma0": wave(1.2, 0.3),
    "sigma1": wave(0.0, 0.4),
}
BOTH = pytest.mark.parametrize("make", [optax_ts.two_step, optax_ts.compact_two_step])
pytestmark = pytest.mark.usefixtures("x64")


@BOTH
@pytest.mark.parametrize("fixed", [{}, {"rho0": 1.9}, {"rho0": 1.9, "sigma1": 0.0}])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float64, 1e-13), (jnp.float32, 1e-5)])
@pytest.mark.usefixtures("with_and_without_cpu_hints")
def test_scheduled_weights(make, fixed, dtype, tolerance):
    weights = SCHEDULED | fixed
    assert_allclose(run(make(**weights), dtype), printed(**weights), atol=tolerance, rtol=0)


def test_scheduled_rho1_need_not_be_consistent():
    weights = SCHEDULED | {"rho0": wave(1.3, 0.1), "rho1": wave(-0.45, 0.05)}
    assert_allclose(run(optax_ts.two_step(**weights)), printed(**weights), atol=1e-13, rtol=0)


@BOTH
@pytest.mark.parametrize("momentum", [0.0, 1e-30, 1e-7, 1e-3, -1e-3, 0.49, 0.5, -0.5])
def test_at_and_near_zero_momentum(make, momentum):
    weights = {"learning_rate": 0.1, "rho0": 1 + momentum, "sigma0": 1.5, "sigma1": -0.5}
    assert_allclose(run(make(**weights), jnp.float32), printed(**weights), atol=3e-6, rtol=0)


@BOTH
@settings(max_examples=12)
@given(st.floats(0.05, 1.99), st.floats(0.1, 3), st.floats(-1, 1))
def test_any_constant_weights(make, rho0, sigma0, sigma1):
    weights = {"learning_rate": 0.02, "rho0": rho0, "sigma0": sigma0, "sigma1": sigma1}
    assert_allclose(run(make(**weights)), printed(**weights), atol=1e-11, rtol=1e-11)


def test_the_filter_is_the_compact_form_without_its_rate():
    weights = SCHEDULED | {"learning_rate": 0.05}
    alone = optax_ts.scale_by_two_step(**{k: weights[k] for k in ("rho0", "sigma0", "sigma1")})
    assert_allclose(run(optax.chain(alone, optax.scale(-0.05))), printed(**weights), atol=1e-13)


@pytest.mark.parametrize("rho0", [1.9, optax.constant_schedule(1.9)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_state_is_step_previous_weights_and_previous_gradient(rho0, dtype):
    optimizer = optax_ts.two_step(0.01, rho0=rho0, sigma1=0.1)
    params = jnp.asarray(START, dtype)
    state = optimizer.init(params)
    for k, grad in enumerate(jnp.asarray(NOISE[:5], dtype)):
        updates, state = optimizer.update(grad, state, params)
        assert state._fields == ("count", "prev_params", "prev_grads", "prev_step")
        assert state.count == k + 1
        assert_array_equal(state.prev_params, params)
        assert_array_equal(state.prev_grads, grad)
        assert_array_equal(state.prev_step.astype(dtype), updates)
        params += updates


def test_state_is_half_of_adams_and_a_quarter_in_bfloat16():
    def size(optimizer):
        state = optimizer.init(jnp.zeros(1000, jnp.float32))
        return sum(leaf.nbytes for leaf in jax.tree.leaves(state) if leaf.ndim)

    adam = size(optax.adam(0.1))
    assert size(optax_ts.compact_two_step(0.1)) == adam / 2
    assert size(optax_ts.compact_two_step(0.1, accumulator_dtype=jnp.bfloat16)) == adam / 4


@pytest.mark.parametrize("rho0", [1.0, 1.001, 1.9])
def test_a_bfloat16_buffer_follows_the_recurrence(rho0):
    weights = {"learning_rate": 0.05, "rho0": rho0, "sigma0": 1.9, "sigma1": -0.9}
    path = run(optax_ts.compact_two_step(**weights, accumulator_dtype=jnp.bfloat16), jnp.float32)
    assert_allclose(path, printed(**weights), atol=0.02)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_buffer_decays_at_a_momentum_that_rounding_would_hide(dtype):
    transform = optax_ts.scale_by_two_step(rho0=1.999, sigma1=0.0, accumulator_dtype=dtype)
    grads = jnp.zeros(40_000, jnp.float32).at[0].set(1)
    step = lambda state, g: transform.update(g, state)[::-1]  # noqa: E731
    _, updates = jax.lax.scan(step, transform.init(grads[0]), grads)
    assert_allclose(updates.sum(), 1000, rtol=0.02)
    assert abs(updates[-1]) < 1e-15


@pytest.mark.parametrize(
    "optimizer",
    [
        optax_ts.compact_two_step(0.1),
        optax_ts.compact_two_step(0.1, accumulator_dtype=jnp.bfloat16),
        optax_ts.compact_two_step(0.1, **presets.nesterov()),
        optax_ts.compact_two_step(0.1, **presets.adams_bashforth2()),
        optax_ts.compact_two_step(0.1, rho0=schedules.rho0_ramp()),
        optax.chain(optax_ts.scale_by_two_step(), optax.scale(-0.1)),
        optax_ts.two_step(0.1),
        optax_ts.two_step(0.1, rho1=-0.91),
        optax_ts.two_step(0.1, **presets.heavy_ball()),
        optax.chain(optax_ts.two_step(0.1), optax.scale(0.5)),
        optax_ts.two_step(0.1, **presets.nesterov()),
        optax_ts.stochastic_two_step(0.1, steps_per_epoch=10),
    ],
)
def test_a_donated_update_needs_no_temporary_buffer(optimizer):
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = jax.ShapeDtypeStruct((1000, 1000), jnp.float32)
    state = jax.eval_shape(optimizer.init, params)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(params, state, params).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 10_000
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 10_000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optax_ts.two_step(float("nan")), "learning_rate=nan"),
        (lambda: optax_ts.compact_two_step(None), "learning_rate=None"),
        (lambda: optax_ts.two_step(0.1, rho0=1.9, rho1=0.9), "modulus 2.29"),
        (lambda: optax_ts.two_step(0.1, rho0=1.0, rho1=-1.5), "modulus 1.22"),
        (lambda: optax_ts.scale_by_two_step(accumulator_dtype=jnp.int8), "int8 is not a float"),
        (lambda: optax_ts.stochastic_two_step(0.1, steps_per_epoch=0), "steps_per_epoch=0"),
        (lambda: optax_ts.stochastic_two_step(0.1, steps_per_epoch=5, rho0_end=3), "rho0_end=3"),
        (lambda: schedules.sigma0_ramp(transition_steps=-1), "transition_steps=-1"),
        (lambda: presets.triple_momentum(0.5), "condition_number=0.5"),
        (lambda: presets.nesterov(float("nan")), "momentum=nan"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, "bfloat16"])
def test_the_type_of_the_buffer_survives_injection(dtype):
    optimizer = optax.inject_hyperparams(optax_ts.compact_two_step)(0.5, accumulator_dtype=dtype)
    ones = jnp.ones(2, jnp.float32)
    updates, state = jax.jit(optimizer.update)(ones, optimizer.init(ones), ones)
    assert state.inner_state.carry.dtype == jnp.bfloat16
    assert_array_equal(updates, [-0.5, -0.5])


def test_rounded_rho0_and_rho1_still_count_as_consistent():
    optimizer = optax.inject_hyperparams(optax_ts.two_step)(0.1, rho0=1.95, rho1=-0.95)
    params = jnp.ones(3, jnp.bfloat16)
    state = optimizer.init(params)
    assert float(state.hyperparams["rho0"]) + float(state.hyperparams["rho1"]) > 1.003
    assert not optimizer.update(jnp.zeros_like(params), state, params)[0].any()


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
def test_the_check_the_update_and_the_verdict_agree_on_what_adds_up_to_one(dtype):
    rho0, ulp = dtype(1.9), float(jnp.finfo(dtype).eps) / 2
    verdicts = []
    for ulps in range(-8, 9):
        pair = {"rho0": rho0, "rho1": dtype(1 - float(rho0) + ulps * ulp)}
        verdicts.append(bool(stability.check_conditions(0.1, 1.0, **pair).consistent))
        assert (update_at_rest(pair) == 0) == verdicts[-1]
        if ulps > 0 and not verdicts[-1]:
            with pytest.raises(ValueError, match="outside the unit circle"):
                optax_ts.two_step(0.1, **pair)
        else:
            optax_ts.two_step(0.1, **pair)
    assert (verdicts[0], verdicts[8], verdicts[-1]) == (False, True, False)


@jax.jit
def update_at_rest(pair):
    optimizer, one = optax_ts.two_step(0.1, **pair), jnp.ones(())
    return optimizer.update(0 * one, optimizer.init(one), one)[0]


class TestAlgorithm2:
    def test_the_printed_reading(self):
        optimizer = optax_ts.stochastic_two_step(
            0.05, steps_per_epoch=3, rho0_end=2.0, rho0_steps=40, sigma0_steps=50, decay_epochs=4
        )
        expected = printed(
            lambda k: 0.05 * 0.5 ** (k // 3 // 4),
            lambda k: min(1.9 + 0.1 * k / 40, 2.0),
            lambda k: min(1.0 + 0.5 * k / 50, 1.5),
            -0.5,
        )
        assert_allclose(run(optimizer), expected, atol=1e-12)

    def test_by_default_rho0_follows_the_printed_line_in_epochs(self):
        expected = printed(
            lambda k: 0.05 * 0.5 ** (k // 40), lambda k: 1.9 + k / 2e4, lambda k: 1 + k / 2e4, -0.5
        )
        assert_allclose(run(optax_ts.stochastic_two_step(0.05, steps_per_epoch=2)), expected)

    @pytest.mark.parametrize("count", [1000, 10**6, 2**31 - 1])
    def test_the_default_stays_damped(self, count):
        optimizer = optax_ts.stochastic_two_step(0.1, steps_per_epoch=1)
        state = optimizer.init(0.0)._replace(count=jnp.int32(count), prev_step=jnp.ones(()))
        momentum, state = optimizer.update(jnp.zeros(()), state, jnp.ones(()))
        assert_allclose(momentum, 0.95)
        assert state.count >= count

    def test_its_schedules_are_what_it_runs_and_what_is_checked(self):
        options = {"steps_per_epoch": 2, "sigma0_steps": 40, "curvature": 2.0}
        expected = run(optax_ts.stochastic_two_step(0.05, **options))
        same = schedules.algorithm2(0.05, **options)
        assert_allclose(printed(**same), expected, atol=1e-12)
        assert_allclose(run(optax_ts.compact_two_step(**same)), expected, atol=1e-12)

        at_the_limit = schedules.algorithm2(1.8, steps_per_epoch=1000)
        assert stability.check_schedule(curvature=1.0, total_steps=20_000, **at_the_limit)
        # Left to follow the ramp, as it would in `two_step`, sigma1 is another schedule.
        following = at_the_limit | {"sigma1": None}
        assert not stability.check_schedule(curvature=1.0, total_steps=20_000, **following)

    def test_its_schedules_take_its_arguments(self):
        own, schedules_take = map(
            inspect.signature, (optax_ts.stochastic_two_step, schedules.algorithm2)
        )
        assert own.parameters == schedules_take.parameters

    def test_the_rate_is_cut_exactly_on_the_epoch(self):
        with jax.enable_x64(False):
            for period in 7820, 49, 4700:
                counts = period * jnp.arange(1, 20)
                rate = jax.jit(schedules.halving_rate(1.0, period))
                assert_allclose(rate(counts), 0.5 ** np.arange(1, 20), rtol=1e-6)
                assert_allclose(rate(counts - 1), 0.5 ** np.arange(19), rtol=1e-6)

    @settings(max_examples=25)
    @given(st.floats(0, 0.5), st.floats(0.01, 0.99), st.floats(1.5, 40))
    def test_held_ramps_rise_and_stay_stable(self, sigma1, share, sigma0_end):
        rate = schedules.halving_rate(share * stability.max_learning_rate(4.0, sigma1=sigma1), 700)
        ramps = {
            "rho0": schedules.rho0_ramp(1.9, 2.0, 1000),
            "sigma0": schedules.sigma0_ramp(1.0, sigma0_end, 500),
        }
        held, k = schedules.hold_stable(rate, 4.0, sigma1=sigma1, **ramps), jnp.arange(5000)
        weights = {name: held[name](k) for name in ramps}
        assert stability.is_stable(rate(k), 4.0, sigma1=sigma1, **weights).all()
        for name, values in weights.items():
            assert values[0] == ramps[name](0)
            assert values[-1] > values[0]
            assert (jnp.diff(values) >= 0).all()

    def test_a_curvature_rescues_the_printed_ramp(self):
        ramp = {"steps_per_epoch": 1000, "rho0_end": 2.0, "rho0_steps": 1000, "sigma1": 0.1}
        quiet = np.zeros((4000, 4))
        loose = run(optax_ts.stochastic_two_step(0.2, **ramp), noise=quiet + 1e-3)
        held = run(optax_ts.stochastic_two_step(0.2, curvature=2.0, **ramp), noise=quiet + 1e-3)
        assert np.abs(loose[-1]).max() > 1e3
        assert_allclose(held[-1], -1e-3 / CURVATURES, rtol=1e-3)

    @pytest.mark.parametrize(
        ("rate", "weights"),
        [
            (0.01, {"sigma0": 3.0, "sigma1": -2.0}),
            (0.1, presets.nesterov()),
            (1, presets.qhm(0.99)),
        ],
    )
    def test_the_default_ramp_of_sigma0_suits_any_start(self, rate, weights):
        optimizer = optax_ts.stochastic_two_step(rate, steps_per_epoch=390, **weights)
        assert np.abs(run(optimizer, noise=np.zeros((12_000, 4)))[-1]).max() < 1e-3

    def test_holding_never_pushes_a_weight_below_its_start(self):
        held = schedules.hold_stable(optax.linear_schedule(0, 1, 10), 100.0, sigma1=0.1)
        assert (held["rho0"](10), held["sigma0"](10)) == (1.9, 1.0)

    def test_a_start_outside_the_region_is_refused(self):
        with pytest.raises(ValueError, match=r"learning_rate=0\.6 .* Use a rate below 0\.5"):
            optax_ts.stochastic_two_step(0.6, steps_per_epoch=10, sigma1=0.1, curvature=2.0)


@BOTH
class TestPresets:
    @pytest.mark.parametrize("sigma0", [1, 0.1, optax.constant_schedule(0.1)])
    def test_sigma1_is_by_default_minus_half_of_sigma0(self, make, sigma0):
        value = sigma0(0) if callable(sigma0) else sigma0
        assert_allclose(run(make(0.1, sigma0=sigma0)), printed(0.1, 1.9, value, -value / 2))

    def test_heavy_ball_is_optax_sgd(self, make):
        ours = run(make(0.1, **presets.heavy_ball(0.6)))
        assert_allclose(ours, run(optax.sgd(0.1, 0.6)), atol=1e-12)

    def test_nesterov_is_optax_sgd(self, make):
        ours = run(make(0.1, **presets.nesterov(0.8)))
        assert_allclose(ours, run(optax.sgd(0.1, 0.8, nesterov=True)), atol=1e-12)

    def test_nesterov_with_a_rising_momentum(self, make):
        gamma = lambda k: jnp.asarray(k, float) / (jnp.asarray(k, float) + 3)  # noqa: E731
        x, y, path = START, START, []
        for k in range(STEPS):
            x, x_prev = y - 0.1 * (CURVATURES * y + NOISE[k]), x
            y = x + k / (k + 3) * (x - x_prev)
            path.append(y)
        assert_allclose(run(make(0.1, **presets.nesterov(gamma))), path, atol=1e-12)

    def test_qhm(self, make):
        u, average, path = START, 0.0, []
        for noise in NOISE:
            g = CURVATURES * u + noise
            average = 0.95 * average + 0.05 * g
            u = u - 0.5 * (0.3 * g + 0.7 * average)
            path.append(u)
        assert_allclose(run(make(0.5, **presets.qhm(0.95, 0.7))), path, atol=1e-12)

    def test_optimistic_gradient_is_optax_after_a_zero_first_gradient(self, make):
        noise = np.vstack([-CURVATURES * START, NOISE])
        ours = run(make(0.1, **presets.optimistic_gradient(0.7, 0.4)), noise=noise)
        theirs = run(optax.optimistic_gradient_descent(0.1, 0.7, 0.4), noise=noise)
        assert_allclose(ours, theirs, atol=1e-12)

    def test_adams_bashforth2(self, make):
        u, slope_prev, path = START, 0.0, []
        for noise in NOISE:
            slope = -(CURVATURES * u + noise)
            u, slope_prev = u + 0.1 * (3 * slope - slope_prev) / 2, slope
            path.append(u)
        assert_allclose(run(make(0.1, **presets.adams_bashforth2())), path, atol=1e-12)

    def test_triple_momentum(self, make):
        rho = 1 - np.sqrt(0.1 / 2.0)
        alpha, beta, gamma = (1 + rho) / 2.0, rho**2 / (2 - rho), rho**2 / (1 + rho) / (2 - rho)
        xi, xi_prev, y, path = START, START, START, []
        for noise in NOISE:
            xi, xi_prev = (1 + beta) * xi - beta * xi_prev - alpha * (CURVATURES * y + noise), xi
            y = (1 + gamma) * xi - gamma * xi_prev
            path.append(y)
        weights = presets.triple_momentum(20.0)
        assert_allclose(run(make(1 / 2.0, **weights)), path, atol=1e-12)
        assert_allclose(stability.convergence_rate(0.5, CURVATURES, **weights).max(), rho)
