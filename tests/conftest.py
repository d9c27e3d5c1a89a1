import os
from pathlib import Path

import hypothesis
import jax
import jax.experimental
import pytest

jax.config.update("jax_num_cpu_devices", 8)
if not hasattr(jax, "enable_x64"):  # Before JAX 0.8.
    jax.enable_x64 = jax.experimental.enable_x64

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def strict():
    """Refuse implicit dtype and rank promotion."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def cifar10_dir():
    if not os.environ.get("OPTAX_TS_DATA"):
        pytest.skip("set OPTAX_TS_DATA to a copy of CIFAR-10")
    return Path(os.environ["OPTAX_TS_DATA"])
