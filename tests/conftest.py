import importlib.util
import os
from pathlib import Path

import hypothesis
import jax
import jax.experimental
import pytest
from jax.experimental.compilation_cache import compilation_cache

jax.config.update("jax_num_cpu_devices", 8)
if not hasattr(jax, "enable_x64"):  # Before JAX 0.8.
    jax.enable_x64 = jax.experimental.enable_x64

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _shared_compilations(tmp_path_factory):
    """Compiles each program once, for all workers and the processes that they start."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    # A limit on the size makes JAX lock the cache, so that no worker reads half of an entry.
    options = {
        "jax_compilation_cache_dir": str(cache),
        "jax_compilation_cache_max_size": 10**10,
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in options.items() if importlib.util.find_spec("filelock") else ():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        compilation_cache.reset_cache()
        yield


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
