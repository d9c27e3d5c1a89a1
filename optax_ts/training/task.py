"""The data and the network that a resolved configuration names."""

import dataclasses
from typing import TypeVar

import jax
from flax import nnx

from optax_ts.training import data, models
from optax_ts.training.config import DATASETS, TaskConfig

Config = TypeVar("Config", bound=TaskConfig)


def with_precision(config: Config) -> Config:
    """Settles "auto": bfloat16 on a device with matrix units for it, and float32 on any other."""
    if config.precision != "auto":
        return config
    device = jax.local_devices()[0]
    ampere_or_later = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
    fast = ampere_or_later or device.platform == "tpu"
    return dataclasses.replace(config, precision="bfloat16" if fast else "float32")


def load_data(config: TaskConfig) -> tuple[data.Examples, data.Examples]:
    """Returns the training and the test examples."""
    return data.load(config.dataset, config.data_dir, config.train_size, config.test_size)


def make_model(config: TaskConfig, seed: int) -> nnx.Module:
    """Returns the network with the starting weights of `seed`."""
    assert config.model is not None
    return models.build(
        config.model,
        DATASETS[config.dataset].image_shape,
        width=config.width or 1.0,
        dtype=config.precision,
        pretrained=config.pretrained,
        seed=seed,
    )
