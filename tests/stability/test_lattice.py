import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_ts import stability

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.parametrize("order", [1, 2, 3, 7])
def test_bounded_reflections_mean_roots_inside_the_circle(order, x64):
    reflections = np.random.default_rng(order).uniform(-1.2, 1.2, (300, order))
    polynomials = np.asarray(stability.step_up(reflections))
    inside = np.array([np.abs(np.roots(p)).max() < 1 for p in polynomials])
    assert 0.1 < inside.mean() < 0.9
    np.testing.assert_array_equal(np.abs(reflections).max(axis=1) < 1, inside)
    np.testing.assert_allclose(stability.step_down(polynomials), reflections, atol=1e-7)


@pytest.mark.parametrize(("m0", "m1"), [(0.3, -0.4), (-2, 1), (0.5, 1), (3, 2)])
def test_order_two_is_equation_8(m0, m1):
    np.testing.assert_allclose(stability.step_down([1, m0, m1]), [m0 / (1 + m1), m1], rtol=1e-6)


def test_edge_cases():
    assert stability.step_down([1]).shape == (0,)
    assert stability.step_up([]).tolist() == [1]
    assert stability.step_up(stability.step_down([1, 0, -1])).tolist() == [1, 0, -1]
    assert not np.isfinite(stability.step_down([1, 0.5, -1])).all()


def test_the_recursions_have_inverse_jacobians():
    def round_trip(reflections):
        return stability.step_down(stability.step_up(reflections))

    reflections = jnp.array([[0.3, -0.5, 0.2, 0.6], [0, 0, 0, 0]])
    jacobians = jax.jit(jax.vmap(jax.jacrev(round_trip)))(reflections)
    np.testing.assert_allclose(jacobians, [np.eye(4)] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("coefficients", "message"),
    [
        ([[1, 0], [2, 1]], r"coefficients\[1, 0\] is 2.*monic"),
        ([1, np.nan], "nan"),
        ([], "empty"),
        (1.0, "scalar"),
    ],
)
def test_refuses_bad_input(coefficients, message):
    with pytest.raises(ValueError, match=message):
        stability.step_down(coefficients)
