"""ImageNet weights for `EfficientNetV2`, from the Hugging Face Hub."""

from collections.abc import Iterator

import jax
import numpy as np
from flax import nnx

from optax_ts.training.errors import UserError
from optax_ts.training.models.efficientnet import ConvNorm, EfficientNetV2

REPOSITORY = "timm/tf_efficientnetv2_b0.in1k"
REVISION = "30b1df5883752d711e047538d9b01db797782818"
FILE = "model.safetensors"
_IMAGENET_CLASSES = 1000

# timm's names for the steps of a block, by the number of steps.
_STEP_NAMES = {
    1: [("conv", "bn1")],
    2: [("conv_exp", "bn1"), ("conv_pwl", "bn2")],
    4: [
        ("conv_pw", "bn1"),
        ("conv_dw", "bn2"),
        ("se.conv_reduce", "se.conv_expand"),
        ("conv_pwl", "bn3"),
    ],
}

_VARIABLE_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def load_efficientnetv2(model: EfficientNetV2) -> None:
    """Overwrite the weights and batch statistics of `model` with timm's ImageNet ones.

    The head is loaded only if it has ImageNet's 1,000 classes. The file (29 MB) is downloaded once,
    into Hugging Face's cache.

    Raises:
        UserError: If the model's width is not 1, or the weights cannot be had.
    """
    if model.width != 1:
        raise UserError(
            f"the pretrained weights fit only width 1, not {model.width:g}; "
            "use width 1, or train from scratch"
        )
    tensors = _fetch()
    for prefix, layer in _layers(model):
        for name, variable in nnx.state(layer).items():
            tensor = tensors[f"{prefix}.{_VARIABLE_NAMES[name]}"]
            if name == "kernel":  # PyTorch keeps (out, in, ...), and Flax (..., in, out).
                tensor = np.moveaxis(tensor, (0, 1), (-1, -2))
            variable[...] = jax.device_put(tensor)


def _fetch() -> dict[str, np.ndarray]:
    # Only a pretrained run pays for these imports.
    import huggingface_hub
    import safetensors.numpy

    try:
        path = huggingface_hub.hf_hub_download(REPOSITORY, FILE, revision=REVISION)
    except Exception as error:  # A broken transfer raises the HTTP client's own errors.
        raise UserError(
            f"cannot download {REPOSITORY} from the Hugging Face Hub ({type(error).__name__}); "
            "check the connection, set HF_HOME to a cache that holds it, or train from scratch"
        ) from error
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is damaged; fetch it again with "
            f"`hf download {REPOSITORY} {FILE} --revision {REVISION} --force-download`"
        ) from error


def _layers(model: EfficientNetV2) -> Iterator[tuple[str, nnx.Module]]:
    """Each layer to load, under timm's name for it."""
    yield from {"conv_stem": model.stem.conv, "bn1": model.stem.norm}.items()
    for i, stage in enumerate(model.stages):
        for j, block in enumerate(stage):
            for step, names in zip(block.steps, _STEP_NAMES[len(block.steps)], strict=True):
                pair = (
                    (step.conv, step.norm)
                    if isinstance(step, ConvNorm)
                    else (step.reduce, step.expand)
                )
                yield from zip((f"blocks.{i}.{j}.{name}" for name in names), pair, strict=True)
    yield from {"conv_head": model.top.conv, "bn2": model.top.norm}.items()
    if model.head.out_features == _IMAGENET_CLASSES:
        yield "classifier", model.head
