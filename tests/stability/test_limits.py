import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_ts import stability

pytestmark = pytest.mark.usefixtures("strict")

NESTEROV = {"rho0": 1.9, "sigma0": 1.9, "sigma1": -0.9}


def random_methods(count, consistent):
    rng = np.random.default_rng(0)
    rho0, rho1, sigma0, sigma1 = rng.uniform([-1, -1.3, -1, -1], [2.4, 1, 2, 1], (count, 4)).T
    weights = {"rho0": rho0, "sigma0": sigma0, "sigma1": sigma1}
    return rng.uniform(0, 2, count), weights if consistent else {**weights, "rho1": rho1}


def radius_from_roots(h, rho0, sigma0, sigma1, rho1=None):
    rho1 = 1 - rho0 if rho1 is None else rho1
    rows = zip(h * sigma0 - rho0, h * sigma1 - rho1, strict=True)
    return np.array([np.abs(np.roots([1, a, b])).max() for a, b in rows])


@pytest.mark.parametrize("consistent", [True, False])
def test_verdict_rate_and_interval_match_the_roots(consistent, x64):
    h, weights = random_methods(3000, consistent)
    radius = radius_from_roots(h, **weights)
    assert 0.1 < np.mean(radius < 1) < 0.9
    rate = h / 4
    np.testing.assert_array_equal(stability.is_stable(rate, 4, **weights), radius < 1)
    np.testing.assert_allclose(stability.convergence_rate(rate, 4, **weights), radius, rtol=1e-10)
    lower = np.asarray(stability.min_learning_rate(4, **weights))
    upper = np.asarray(stability.max_learning_rate(4, **weights))
    np.testing.assert_array_equal((lower < rate) & (rate < upper), radius < 1)
    assert (lower > 0).any()
    assert (upper == 0).any()
    for end in (lower, upper):
        np.testing.assert_allclose(radius_from_roots(4 * end, **weights)[end > 0], 1, rtol=1e-9)


@pytest.mark.parametrize(
    ("curvature", "weights", "limit"),
    [
        (1, {}, 3.8),
        (1, {"sigma0": 0.1, "sigma1": None}, 38 / 1.5),
        (1, {"sigma1": 0.1}, 1.0),
        (1, {"sigma1": 0.5}, 0.2),
        (10, {"rho0": 1}, 0.2),
        (1, NESTEROV, 3.8 / 2.8),
        (1, {"rho0": 2}, 0),
        (1, {"rho0": 2, "sigma0": 2, "sigma1": -1}, 4 / 3),
        (1, {"sigma1": -1}, 0),
        (1, {"sigma0": 0}, 0),
        (1, {"rho0": 0.5, "rho1": 0, "sigma0": 0}, np.inf),
        (0, {}, np.inf),
        (0, {"rho0": 2}, 0),
    ],
)
def test_known_limits(curvature, weights, limit):
    weights = {"sigma1": 0.0} | weights
    assert float(stability.max_learning_rate(curvature, **weights)) == pytest.approx(limit, 1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("double", [False, True])
def test_rounding_does_not_move_the_root_at_one(dtype, double):
    momentum = np.linspace(0, 0.98, 99)
    rho0 = (1 + momentum).astype(dtype)
    with jax.enable_x64(double):
        for rho1 in (None, (-momentum).astype(dtype)):
            for h in (0.0, 1e-37, 1e-9):
                assert stability.is_stable(h, 1.0, rho0=rho0, rho1=rho1, sigma0=0.01).all()
                assert (stability.convergence_rate(h, 1.0, rho0=rho0, rho1=rho1) <= 1).all()
            assert (stability.convergence_rate(0.1, 0.0, rho0=rho0, rho1=rho1) == 1).all()


def test_a_small_real_inconsistency_counts():
    assert not stability.is_stable(1e-9, 1.0, rho1=-0.89999)
    assert stability.convergence_rate(0, 1.0, rho1=-0.90001) < 1


@pytest.mark.parametrize(
    ("rho0", "rho1", "stable"),
    [(2, -1, False), (-2, -1, False), (0, 1, True), (1, -1, True), (2.1, None, False)],
)
def test_roots_on_the_circle_must_be_simple_without_curvature(rho0, rho1, stable):
    assert bool(stability.is_stable(0.1, 0, rho0=rho0, rho1=rho1)) is stable


def test_undamped_oscillation_is_not_stable():
    assert not stability.is_stable(0.1, 1.0, rho0=2.0, sigma1=0.0)


@pytest.mark.parametrize("double", [False, True])
def test_within_rounding_of_any_edge_is_not_stable(double):
    m, h = np.meshgrid(np.arange(1, 100) / 100, [0.1, 0.3, 1.0, 1.7])
    edges = [
        {"sigma0": (1 - m) / h, "sigma1": (1 - m) / h},  # Undamped.
        {"sigma0": 2 * (1 + m) / h - 0.3, "sigma1": -0.3},  # A root at -1.
        {"sigma0": 3 * m / 10, "sigma1": -0.1 * 3 * m},  # A root at 1.
    ]
    with jax.enable_x64(double):
        assert not stability.is_stable(0.1, 1.0, rho0=1.9, sigma1=1.0)
        for sigmas in edges:
            report = stability.check_conditions(h, 1.0, rho0=1 + m, **sigmas)
            assert not report.stable.any()
            assert not (report.gamma1.holds & report.gamma2.holds).any()
        for sigmas in edges[:2]:
            assert stability.is_stable(0.999 * h, 1.0, rho0=1 + m, **sigmas).all()


def test_the_limit_itself_is_outside_and_just_below_it_is_inside():
    curvature, weights = random_methods(3000, consistent=True)
    limit = np.asarray(stability.max_learning_rate(curvature, **weights))
    some = limit > 1.001 * np.asarray(stability.min_learning_rate(curvature, **weights))
    assert some.sum() > 500
    assert not stability.is_stable(limit, curvature, **weights)[some].any()
    assert stability.is_stable(0.9999 * limit, curvature, **weights)[some].all()


def test_slow_rates_are_accurate_in_single_precision():
    h, rho0 = np.logspace(-8, -2, 50), float(np.float32(1.99))
    expected = radius_from_roots(h, rho0, 1.0, 0.0)
    np.testing.assert_allclose(
        stability.convergence_rate(h, 1, rho0=rho0, sigma1=0), expected, rtol=2e-7
    )


def test_broadcasts_mixed_types_as_vmap_does():
    rates, curvatures = jnp.linspace(0, 1, 5, dtype=jnp.bfloat16), jnp.arange(7)
    for function in (stability.is_stable, stability.convergence_rate):
        mapped = jax.jit(jax.vmap(jax.vmap(function, (None, 0)), (0, None)))(rates, curvatures)
        np.testing.assert_allclose(function(rates[:, None], curvatures), mapped, rtol=1e-6)
    assert mapped.dtype == jnp.float32


@pytest.mark.parametrize("consistent", [True, False])
def test_gradients_match_finite_differences(consistent, x64):
    h, weights = random_methods(200, consistent)
    for function in (
        lambda w: stability.convergence_rate(h, 1.0, **w),
        lambda w: stability.max_learning_rate(h, **w),
        lambda w: stability.min_learning_rate(h, **w),
    ):
        for name, gradient in jax.grad(lambda w, f=function: f(w).sum())(weights).items():
            up, down = (function({**weights, name: weights[name] + d}) for d in (1e-7, -1e-7))
            np.testing.assert_allclose(gradient, (up - down) / 2e-7, rtol=1e-4, atol=1e-6)


def test_gradients_are_finite_at_the_corners():
    switch = 0.25 + np.spacing(np.float32(0.25)) * np.arange(-4, 5)  # A double root at rho0 = 1.25.
    h, rho0 = np.meshgrid([0, 1, *switch], [0, 1, 1.25, 2])
    for function in (functools.partial(stability.convergence_rate, 1), stability.max_learning_rate):
        gradient = jax.grad(lambda h, r, f=function: f(h, rho0=r).sum(), (0, 1))(h, rho0)
        assert np.isfinite(gradient).all()


def test_a_consistent_rho1_keeps_its_gradient():
    gradient = jax.grad(lambda rho1: stability.max_learning_rate(1.0, rho1=rho1, sigma1=0))(-0.9)
    assert float(gradient) == pytest.approx(-1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"curvature": [1, -2]}, r"curvature\[1\] is -2\. Pass"),
        ({"learning_rate": -0.1}, "learning_rate is -0.1"),
        ({"sigma1": np.nan}, "sigma1 is nan"),
        ({"rho1": jnp.array(np.inf, jnp.bfloat16)}, "rho1 is inf"),
        ({"rho0": 1j}, "real number"),
        ({"sigma0": None}, "real number"),
        ({"learning_rate": lambda step: 0.1}, "check_schedule"),
    ],
)
def test_refuses_concrete_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        stability.is_stable(**{"learning_rate": 0.1, "curvature": 1.0, **arguments})


@pytest.mark.parametrize("bad", [-1.0, np.nan])
def test_traced_bad_input_is_never_called_stable(bad):
    assert not jax.jit(stability.is_stable)(0.1, bad)
    assert not jax.jit(stability.convergence_rate)(0.1, bad) <= 1
    assert jax.jit(stability.max_learning_rate)(bad) == 0
