import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_ts import stability

pytestmark = pytest.mark.usefixtures("strict")


def worst_rate(setting, low, high):
    curvatures = np.linspace(low, high, 20)[:, None]
    return stability.convergence_rate(setting.learning_rate, curvatures, **setting.weights).max(0)


@pytest.mark.parametrize("high", [1, 4, 1000])
def test_no_nearby_or_random_setting_beats_the_fastest(high, x64):
    fastest = stability.fastest_setting(1, high)
    best = float(worst_rate(fastest, 1, high)[0])
    assert best == pytest.approx((high**0.5 - 1) / (high**0.5 + 1), abs=1e-7)
    rng = np.random.default_rng(0)
    nearby = jax.tree.map(lambda x: x + 1e-4 * rng.standard_normal(5000), fastest)
    anywhere = stability.stable_setting(2 * rng.standard_normal((5000, 3)), high)
    for rivals in (nearby, anywhere):
        assert worst_rate(rivals, 1, high).min() > best


def test_the_fastest_setting_survives_rounding_over_any_range():
    high = np.logspace(0, 30, 1000)
    rate, weights = stability.fastest_setting(1, high)
    assert stability.is_stable(rate, np.stack([np.ones_like(high), high]), **weights).all()


@pytest.mark.parametrize("curvature", [1e-12, 1.0, 1e12])
def test_any_real_numbers_give_a_stable_setting_and_finite_gradients(curvature):
    rng = np.random.default_rng(0)
    corners = list(itertools.product([-3e38, -1e4, -20, 0, 20, 1e4, 3e38], repeat=3))
    spread = rng.standard_normal((20_000, 3)) * 10 ** rng.uniform(-3, 4, (20_000, 3))
    raw = np.concatenate([corners, spread]).astype(np.float32)
    rate, weights = stability.stable_setting(raw, curvature)
    assert (rate > 0).all()
    curvatures = curvature * np.array([[0], [1e-6], [0.5], [1]])
    assert stability.is_stable(rate, curvatures, **weights).all()
    assert np.isfinite(setting_gradients(raw, curvature)).all()


@jax.jit
def setting_gradients(raw, curvature):
    def rate_of(numbers):
        rate, weights = stability.stable_setting(numbers, curvature)
        return stability.convergence_rate(rate, curvature, **weights)

    return jax.vmap(jax.grad(rate_of))(raw)


def test_stable_settings_fill_the_triangle():
    raw = np.random.default_rng(0).normal(0, 2, (20_000, 3))
    rate, weights = stability.stable_setting(raw, 1)
    report = stability.check_conditions(rate, 1, **weights)
    counts, *_ = np.histogram2d(report.gamma1.value, report.gamma2.value, 4, [(-1, 1)] * 2)
    assert counts.all()


def test_the_fastest_setting_has_gradients():
    def rate(ends):
        return stability.fastest_setting(*ends).learning_rate

    np.testing.assert_allclose(jax.grad(rate)(jnp.array([1.0, 9.0])), [-1 / 16, -1 / 48], 1e-5)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (stability.fastest_setting, (0, 1), "min_curvature is 0"),
        (stability.fastest_setting, (2, 1), "swap"),
        (stability.stable_setting, ([0, 0], 1), "length 3"),
        (stability.stable_setting, ([0, 0, np.nan], 1), r"raw\[2\] is nan"),
        (stability.stable_setting, ([0, 0, 0], 0), "above 0"),
    ],
)
def test_refuses_bad_input(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
