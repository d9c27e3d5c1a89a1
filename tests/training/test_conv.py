import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from optax_ts.training import conv

pytestmark = pytest.mark.usefixtures("strict")

NHWC = ("NHWC", "HWIO", "NHWC")

# Name: the map and its features, the kernel, and options.
FAST = {
    "tiles": ((8, 12, 8), (3, 3, 8, 5), {}),
    "one tile": ((4, 4, 8), (3, 3, 8, 5), {}),
    "2 x 2 map": ((2, 2, 8), (3, 3, 8, 5), {}),
    "1 x 1 map": ((1, 1, 8), (3, 3, 8, 5), {}),
    "odd map": ((5, 6, 8), (3, 3, 8, 5), {}),
    "pointwise": ((4, 4, 8), (1, 1, 8, 5), {}),
    "strided": ((8, 2, 8), (3, 3, 8, 5), {"window_strides": (2, 2)}),
    "lopsided": ((7, 6, 3), (4, 2, 3, 5), {"window_strides": (1, 3), "padding": [(3, 0), (0, 1)]}),
    "valid": ((4, 4, 8), (3, 3, 8, 5), {"padding": "VALID"}),
    "depthwise": ((2, 3, 4), (3, 3, 1, 4), {"feature_group_count": 4}),
    "depthwise, strided": (
        (4, 5, 4),
        (3, 2, 1, 4),
        {"feature_group_count": 4, "window_strides": (2, 1)},
    ),
}
STOCK = {
    "grouped": ((4, 4, 4), (3, 3, 2, 4), {"feature_group_count": 2}),
    "channel multiplier": ((4, 4, 4), (3, 3, 1, 8), {"feature_group_count": 4}),
    "depthwise on a large map": ((9, 9, 4), (3, 3, 1, 4), {"feature_group_count": 4}),
    "dilated": ((4, 4, 8), (3, 3, 8, 5), {"rhs_dilation": (2, 2)}),
    "transposed": ((4, 4, 8), (3, 3, 8, 5), {"lhs_dilation": (2, 2), "padding": [(1, 1)] * 2}),
    "cropped": ((4, 4, 8), (1, 1, 8, 5), {"padding": [(-1, 0), (0, 0)]}),
    "kernel larger than the map": ((2, 2, 8), (3, 3, 8, 5), {"padding": "VALID"}),
    "channels first": ((3, 3, 3), (3, 3, 3, 3), {"dimension_numbers": None}),
    "one axis": (
        (4, 8),
        (3, 8, 5),
        {"window_strides": (1,), "dimension_numbers": ("NWC", "WIO", "NWC")},
    ),
    "precision": ((4, 4, 8), (3, 3, 8, 5), {"precision": "highest"}),
}


@pytest.fixture(autouse=True)
def _cpu():
    with jax.default_device(jax.devices("cpu")[0]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "cpu")
        yield


def problem(name, *, batch=2, dtype=np.float32):
    """Our convolution, lax's, and an input and a kernel for them."""
    shape, kernel_shape, options = (FAST | STOCK)[name]
    options = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": NHWC} | options
    random = np.random.default_rng(0)
    x, kernel = (random.normal(size=s).astype(dtype) for s in ((batch, *shape), kernel_shape))
    ours, theirs = (functools.partial(m.conv_general_dilated, **options) for m in (conv, lax))
    return ours, theirs, x, kernel


def gradients(f):
    """The gradients of a loss that weighs every output differently and has curvature."""

    def loss(x, kernel):
        y = f(x, kernel)
        weights = np.random.default_rng(1).normal(size=y.shape).astype(y.dtype)
        return jnp.sum(weights * y * y)

    return jax.grad(loss, argnums=(0, 1))


def assert_close(actual, expected, tolerance=1e-5):
    """Compares trees, to within a fraction of each array's largest entry."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max(), strict=True)


@pytest.mark.parametrize("name", FAST)
def test_values_and_gradients_match_lax(name):
    ours, theirs, x, kernel = problem(name)

    def results(f):
        return jax.jit(lambda *args: (f(*args), gradients(f)(*args)))(x, kernel)

    assert "conv_general_dilated" not in str(jax.make_jaxpr(ours)(x, kernel))
    assert_close(results(ours), results(theirs))


@pytest.mark.parametrize("name", STOCK)
def test_other_convolutions_go_to_lax(name):
    ours, theirs, *args = problem(name)
    assert str(jax.make_jaxpr(ours)(*args)) == str(jax.make_jaxpr(theirs)(*args))


def test_a_tpu_keeps_lax(monkeypatch):
    ours, theirs, *args = problem("pointwise")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "tpu")
        assert str(jax.make_jaxpr(ours)(*args)) == str(jax.make_jaxpr(theirs)(*args))


@pytest.mark.parametrize(
    ("name", "cudnn"),
    [
        ("tiles", True),
        ("one tile", True),
        ("2 x 2 map", False),
        ("depthwise, strided", True),
        ("pointwise", False),
        ("depthwise", False),
    ],
)
def test_the_gpu_branch_matches_lax_and_fixes_the_layout_for_cudnn(name, cudnn, monkeypatch):
    ours, theirs, x, kernel = problem(name)
    kernels = np.stack([kernel, -2 * kernel])

    def results(f):
        return f(x, kernel), jax.jit(jax.vmap(gradients(f), (None, 0)))(x, kernels)

    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        assert_close(results(ours), results(theirs))
        program = str(jax.make_jaxpr(gradients(ours))(x, kernel))
    assert ("conv_general_dilated" in program) == cudnn
    for hint in "layout_constraint", "optimization_barrier":
        assert program.count(hint) == 2 * cudnn  # The kernel and its gradient.


@pytest.mark.parametrize("name", ["tiles", "2 x 2 map", "pointwise", "depthwise"])
def test_the_gpu_branch_keeps_its_products_in_bfloat16(name, monkeypatch):
    ours, _, *args = problem(name, dtype=jnp.bfloat16)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        program = str(jax.make_jaxpr(gradients(ours))(*args))
    types = re.findall(r":(\w+)\[[\d,]*\] = (?:dot_general|conv_general_dilated)", program)
    assert set(types) == {"bf16"}


def test_mismatched_arguments_get_the_errors_of_lax():
    ours, _, x, kernel = problem("tiles")
    with pytest.raises(ValueError, match="feature dimension"):
        ours(x, kernel[:, :, :1])
    with pytest.raises(TypeError, match="same dtypes"):
        ours(x, kernel.astype(np.float16))


@pytest.mark.usefixtures("x64")
def test_winograd_is_exact_but_for_rounding():
    ours, theirs, *args = problem("tiles", dtype=np.float64)
    assert_close(ours(*args), theirs(*args), tolerance=1e-13)


@pytest.mark.parametrize("name", ["tiles", "strided", "depthwise"])
def test_bfloat16_is_within_two_roundings(name):
    ours, theirs, *args = problem(name, dtype=jnp.bfloat16)
    y = ours(*args)
    assert y.dtype == jnp.bfloat16
    exact = theirs(*(a.astype(np.float32) for a in args))
    assert_close(y.astype(np.float32), exact, tolerance=2**-7)


@pytest.mark.parametrize("name", ["tiles", "depthwise"])
def test_hessian_vector_products_match_lax(name):
    ours, theirs, *args = problem(name)

    def product(f):
        return jax.jit(lambda: jax.jvp(gradients(f), args, [np.cos(a) for a in args])[1])()

    assert_close(product(ours), product(theirs))


def test_vmap_and_scan_over_kernels():
    ours, theirs, x, kernel = problem("tiles")
    kernels = np.stack([kernel, kernel[::-1]])
    expected = jax.vmap(gradients(theirs), (None, 0))(x, kernels)
    step = functools.partial(gradients(ours), x)
    assert_close(jax.jit(jax.vmap(step))(kernels), expected)
    assert_close(lax.map(step, kernels), expected)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "cpu") for name in ("tiles", "one tile", "strided", "depthwise")), ("tiles", "gpu")],
)
def test_a_sharded_batch_stays_sharded(name, backend, monkeypatch):
    ours, theirs, x, kernel = problem(name, batch=16)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "batch")
    assert mesh.size == 8
    shards = jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        compiled = jax.jit(gradients(ours)).lower(shards, kernel).compile()
    assert_close(compiled(shards, kernel), jax.jit(gradients(theirs))(x, kernel))
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
