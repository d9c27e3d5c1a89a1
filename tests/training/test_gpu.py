"""The tests for a GPU that need no copy of CIFAR-10."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from optax_ts.training import conv

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX sees no GPU"),
]


@pytest.mark.parametrize(
    ("side", "size", "groups"),
    [(8, 3, 1), (2, 3, 1), (4, 1, 1), (4, 3, 32)],
    ids=["cuDNN", "2 x 2 map", "pointwise", "depthwise"],
)
def test_bfloat16_values_and_gradients_match_lax_in_float32(side, size, groups):
    random = np.random.default_rng(0)
    maps = (16, side, side, 32)
    shapes = maps, (size, size, 32 // groups, 32), maps
    x, kernel, cotangent = (random.normal(size=shape).astype(jnp.bfloat16) for shape in shapes)
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": groups}

    def results(module, dtype):
        @jax.jit
        def run(x, kernel, cotangent):
            y, pull_back = jax.vjp(
                lambda *args: module.conv_general_dilated(*args, (1, 1), "SAME", **options),
                x,
                kernel,
            )
            return y, *pull_back(cotangent)

        arrays = run(x.astype(dtype), kernel.astype(dtype), cotangent.astype(dtype))
        return [np.asarray(array, np.float32) for array in arrays]

    with jax.default_matmul_precision("highest"):
        exact = results(lax, np.float32)
    for actual, expected in zip(results(conv, jnp.bfloat16), exact, strict=True):
        assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "optimizer", ["stochastic-two-step", "preconditioned-two-step", "whitened-two-step"]
)
def test_digits_are_learned(optimizer, tmp_path):
    # Imported here, so that the test above needs none of the command's dependencies.
    from optax_ts.training.config import TrainConfig
    from optax_ts.training.run import train

    config = TrainConfig(model="small-cnn", optimizer=optimizer, epochs=10, devices=1, out=tmp_path)
    assert train(config)["test_accuracy"] >= 0.95
