import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy
from jax.flatten_util import ravel_pytree

from optax_ts import stability


def quadratic(x, eigenvalues):
    return jnp.sum(eigenvalues * x**2) / 2


def network_loss(params, x, y):
    return jnp.mean((jnp.tanh(x @ params["w"]) @ params["v"] - y) ** 2)


@pytest.fixture
def network():
    rng = np.random.default_rng(0)
    w, v, x, y = (rng.standard_normal(s, np.float32) for s in [(8, 16), 16, (64, 8), 64])
    return {"w": w, "v": v}, x, y


def test_matches_the_dense_hessian_of_a_network(network, strict):
    params, x, y = network
    flat, unravel = ravel_pytree(params)
    dense = jax.jit(jax.hessian(lambda p: network_loss(unravel(p), x, y)))(flat)
    eigenvalues = np.linalg.eigvalsh(dense)
    assert eigenvalues[0] < 0
    assert stability.sharpness(network_loss, *network) == pytest.approx(eigenvalues[-1], rel=1e-4)
    cheap = stability.sharpness(network_loss, *network, max_products=15)
    assert cheap == pytest.approx(eigenvalues[-1], rel=1e-2)


@pytest.mark.parametrize("size", [1, 2, 3, 21, 200])
@pytest.mark.parametrize(
    ("top", "bottom"),
    [(5, 1), (2, -50), (-1, -9), (0, -3), (0, 0), (3, 3), (-1, -1), (1e-25, 0), (1e25, 0)],
)
def test_finds_the_largest_algebraic_eigenvalue(size, top, bottom):
    eigenvalues = np.linspace(top, bottom, size, dtype=np.float32)
    found = stability.sharpness(quadratic, np.ones(size, np.float32), eigenvalues, tolerance=1e-3)
    assert found == pytest.approx(top, abs=1e-4 * max(abs(top), abs(bottom)))


def test_finds_one_spike_among_many_equal_eigenvalues():
    eigenvalues = np.ones(200_000, np.float32)
    eigenvalues[7] = 2
    assert stability.sharpness(quadratic, eigenvalues, eigenvalues) == pytest.approx(2, rel=1e-3)


def test_keeps_double_precision(x64):
    eigenvalues = np.append(np.linspace(0, 1, 99), np.pi)
    assert stability.sharpness(quadratic, np.ones(100), eigenvalues) == pytest.approx(np.pi, 1e-12)


@pytest.mark.parametrize("top", ["half", "single", "complex"])
def test_takes_mixed_trees_and_static_arguments(top, strict):
    params = {
        "half": jnp.ones(10, jnp.bfloat16),
        "single": jnp.ones((2, 5)),
        "complex": jnp.ones(5, jnp.complex64),
        "fixed": [jnp.arange(3), jax.random.key(0), "label", None],
    }

    def loss(p, name):
        parts = {"half": p["half"].astype("f"), "single": p["single"], "complex": p["complex"].imag}
        return sum(quadratic(x, 8.0 if key == name else 1.0) for key, x in parts.items())

    assert stability.sharpness(loss, params, top) == pytest.approx(8, rel=1e-2)


def test_passes_through_custom_vjp():
    @jax.custom_vjp
    def sine(x):
        return jnp.sin(x)

    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * jnp.cos(x),))
    found = stability.sharpness(lambda x: jnp.sum(sine(x) ** 2), jnp.linspace(0, 1.5, 30))
    assert found == pytest.approx(2, rel=1e-3)


def cube_with(rule):
    cube = jax.custom_vjp(lambda x: x**3)
    cube.defvjp(lambda x: (x**3, x), lambda x, g: (g * rule(x),))
    return lambda x: jnp.sum(cube(x))


def by_a_loop(x):
    return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + x**2), (0, 0 * x))[1]


@pytest.mark.parametrize(
    "loss",
    [
        cube_with(by_a_loop),
        cube_with(lambda x: jax.pure_callback(lambda y: 3 * y**2, x, x)),
        lambda x: jnp.sum(x**3) if x[0] > 0 else 0.0,
        lambda x: jnp.sum(x[x > 1.5] ** 3),
    ],
    ids=["a loop in a rule", "a callback in a rule", "a branch in Python", "a boolean index"],
)
def test_takes_whatever_grad_takes(loss):
    assert stability.sharpness(loss, jnp.array([1.0, 2.0])) == pytest.approx(12, rel=1e-3)


def test_differences_suit_each_leafs_size():
    cube = cube_with(lambda x: jax.pure_callback(lambda y: 4 * y**3, x, x))
    params = {"small": jnp.array([0.01]), "large": jnp.array([100.0])}
    assert stability.sharpness(lambda p: cube(p["small"]), params) == pytest.approx(12e-4, rel=1e-2)


def test_a_fault_in_the_loss_is_raised_as_it_is():
    with pytest.raises(KeyError, match="bias"):
        stability.sharpness(lambda params: params["bias"], {"kernel": 1.0})


def test_takes_a_loss_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Loss:
        scale: float

        def __call__(self, x):
            return self.scale * x**2

    assert stability.sharpness(Loss(2.0), 1.0) == 4


def test_traces_once_and_keeps_to_the_budget():
    traces, products = [], []

    def loss(x, eigenvalues):
        traces.append(eigenvalues)
        jax.debug.callback(lambda: products.append(1))
        return quadratic(x, eigenvalues)

    def count(eigenvalues, **options):
        products.clear()
        stability.sharpness(loss, np.ones(500, np.float32), eigenvalues, **options)
        jax.effects_barrier()
        return len(products)

    spread = np.linspace(0, 1, 500, dtype=np.float32)
    slack = 6 if scipy.__version__.startswith("1.14.") else 4  # Its ARPACK takes fewer products.
    for budget in (4, 15, 30, 47):
        assert budget - slack < count(spread, max_products=budget, tolerance=0) <= budget
        for degenerate in (np.ones_like(spread), np.floor(spread)):
            assert count(degenerate, max_products=budget, tolerance=0) <= budget
    assert count(spread**200, max_products=100) <= 23
    assert len(traces) == 1
    assert isinstance(traces[0], jax.core.Tracer)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (np.arange(3), {}, "no weights"),
        (np.nan, {}, "NaN or infinity"),
        (1.0, {"max_products": 1}, "max_products is 1"),
        (1.0, {"tolerance": -1}, "tolerance is -1"),
    ],
)
def test_refuses_bad_input(params, options, message):
    with pytest.raises(ValueError, match=message):
        stability.sharpness(lambda x: jnp.sum(x**4), params, **options)


def test_says_that_it_cannot_be_traced():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: stability.sharpness(quadratic, x, 1.0))(jnp.ones(3))
