import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optax_ts import presets, stability


@given(st.floats(1e-3, 1e3), st.floats(1.0, 1.999), st.floats(0.1, 5), st.floats(-0.99, 3))
def test_the_suggestion_is_stable_with_room_to_spare(curvature, rho0, sigma0, ratio):
    weights = {"rho0": rho0, "sigma0": sigma0, "sigma1": ratio * sigma0}
    rate = stability.suggest_learning_rate(curvature, **weights)
    assert rate > 0
    assert stability.is_stable(1.99 * rate, curvature, **weights)


def test_methods_with_one_long_run_step_get_one_rate():
    ball, nesterov = (
        float(stability.suggest_learning_rate(2.0, **weights))
        for weights in (presets.heavy_ball(0.9), presets.nesterov(0.9))
    )
    assert ball == pytest.approx(nesterov, rel=1e-5)


@pytest.mark.usefixtures("strict")
def test_it_broadcasts_under_jit_and_has_a_gradient():
    suggest = jax.jit(lambda c, rho0: stability.suggest_learning_rate(c, rho0=rho0))
    rates = suggest(jnp.array([[1.0], [4.0]]), jnp.array([1.9, 2.0]))
    assert rates[0, 0] == 4 * rates[1, 0]
    assert not rates[:, 1].any()
    assert float(jax.grad(suggest)(1.0, 1.9)) == pytest.approx(-float(rates[0, 0]))


def test_negative_curvature_is_refused():
    with pytest.raises(ValueError, match="curvature is -1"):
        stability.suggest_learning_rate(-1.0)
