"""From options to a task: the data set and the network that they name."""

import math
from typing import Any, NamedTuple

import jax

from optax_ts.training import catalogue, data, models
from optax_ts.training.config import Resolved, TaskConfig
from optax_ts.training.task import Task

_WHITENING_PIXELS = 3_000_000


class Workload(NamedTuple):
    """An image classifier's task, with all that options left open filled in.

    Attributes:
        task: The network and the data.
        options: Those whose defaults depend on the data set and the network.
        precision: What the network computes in.
        images: What it takes to use the trained network on other images, as JSON values.
    """

    task: Task
    options: Resolved
    precision: str
    images: dict[str, Any]

    @property
    def rates(self) -> catalogue.Rates:
        return catalogue.MODELS[self.options.model].rates


def load(config: TaskConfig) -> Workload:
    """Reads the data that checked options name."""
    options, precision = config.resolved(), _precision(config.precision)
    sizes = config.train_size, config.test_size
    if config.data is None:
        classes = data.CLASSES[options.dataset]
        train, test = data.load(options.dataset, config.data_dir, *sizes)
    else:
        from optax_ts.training import images

        own = images.load(config.data, config.image_size)
        classes, (train, test) = own.classes, data.prepared(own.train, own.test, own.white, *sizes)
        if config.batch_size is None:  # A small set still gets a few steps in an epoch.
            quarter = 2 ** max(train.size.bit_length() - 3, 0)  # A power of 2 suits any devices.
            options = options._replace(batch_size=min(options.batch_size, quarter))
    shape = train.inputs.shape[1:]

    def make_model(seed: int) -> models.ImageClassifier:
        model = models.build(
            options.model,
            shape,
            width=options.width,
            dtype=precision,
            pretrained=config.pretrained,
            seed=seed,
            num_classes=len(classes),
        )
        if isinstance(model, models.FastCNN):
            count = math.ceil(_WHITENING_PIXELS / math.prod(shape))
            model.whiten(train.inputs[:count] * train.scale - train.mean)
        return model

    images_facts = {
        "classes": list(classes),
        "image_shape": list(shape),
        "pixel_scale": float(train.scale),
        "pixel_mean": train.mean.ravel().tolist(),
    }
    task = Task(make_model, train, test, augment=catalogue.MODELS[options.model].augment or False)
    task = task.under(options.augment, options.label_smoothing)
    return Workload(task, options, precision, images_facts)


def _precision(given: str) -> str:
    """Settles "auto": bfloat16 on a device with matrix units for it, and float32 on any other."""
    if given != "auto":
        return given
    device = jax.local_devices()[0]
    ampere_or_later = "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8
    return "bfloat16" if ampere_or_later or device.platform == "tpu" else "float32"
