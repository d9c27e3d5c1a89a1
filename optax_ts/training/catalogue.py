"""The data sets, networks, optimizers and tasks that have names, each in one table.

Nothing here imports JAX, so that `--help` and a mistyped name are answered at once.
"""

from typing import Literal, NamedTuple


class Dataset(NamedTuple):
    """What a run on a data set takes by default."""

    model: str
    epochs: int
    batch_size: int
    image_shape: tuple[int, int, int] | None  # None if the user's files decide.


DATASETS = {
    "digits": Dataset("mlp", epochs=50, batch_size=32, image_shape=(8, 8, 1)),
    "cifar10": Dataset("small-cnn", epochs=10, batch_size=128, image_shape=(32, 32, 3)),
    "own": Dataset("small-cnn", epochs=20, batch_size=32, image_shape=None),
}


class Rates(NamedTuple):
    """Learning rates for heavy ball and for Adam, from which the other optimizers' follow."""

    plain: float = 0.05
    adaptive: float = 3e-3


class Model(NamedTuple):
    """A network of `optax_ts.training.models`, and what a run of it takes by default.

    Attributes:
        class_name: Its name there.
        rates: The default rates.
        image_shape: None if it is built for any.
        augment: Its own kind of augmentation, as in `Task`, if it has one.
        label_smoothing: As in `Task`.
    """

    class_name: str
    rates: Rates
    image_shape: tuple[int, int, int] | None = (32, 32, 3)
    augment: Literal["alternating"] | None = None
    label_smoothing: float = 0.0


MODELS = {
    "mlp": Model("MLP", Rates(0.05, 3e-3), image_shape=None),
    "small-cnn": Model("SmallCNN", Rates(0.15, 1e-2), image_shape=None),
    "fast-cnn": Model("FastCNN", Rates(0.1, 5e-3), None, "alternating", label_smoothing=0.2),
    "alexnet": Model("AlexNet", Rates(0.015, 1e-3)),
    "vgg16": Model("VGG16", Rates(0.01, 1e-3)),
    "efficientnetv2": Model("EfficientNetV2", Rates(0.015, 1e-3)),
}

# The values that tuning may try for each number beside the rate. The first is the default.
_MOMENTUM = (0.9, 0.0, 0.6, 0.8, 0.95, 0.975, 0.99)
_PLAIN = {"momentum": _MOMENTUM, "decay": (0.0, 5e-4, 5e-3)}
_DECOUPLED = {"momentum": _MOMENTUM, "decay": (0.1, 0.0, 0.3, 1.0, 3.0)}
_B2 = {"b2": (0.99, 0.8, 0.95, 0.999)}


class Optimizer(NamedTuple):
    """An optimizer of `optax_ts.training.optimizers`.

    Attributes:
        builder: The name of its function there.
        choices: The numbers to tune beside the rate.
        coefficients: Its starting rho0, sigma0 and sigma1, if it is a case of Eq. 4.
        over_adam: Otherwise, its default rate over Adam's; None for a recipe, which sets its own.
        own_schedule: Whether it brings a schedule, or is given one.
    """

    builder: str
    choices: dict[str, tuple[float, ...]]
    coefficients: tuple[float, float, float] | None = None
    over_adam: float | None = None
    own_schedule: bool = False


OPTIMIZERS = {
    "stochastic-two-step": Optimizer("algorithm2", _PLAIN, (1.9, 1.0, -0.5), own_schedule=True),
    "preconditioned-two-step": Optimizer("preconditioned", {}, own_schedule=True),
    "whitened-two-step": Optimizer("whitened", {}, own_schedule=True),
    "two-step": Optimizer("two_step", _PLAIN, (1.9, 1.0, -0.5)),
    "compact-two-step": Optimizer("compact_two_step", _PLAIN, (1.9, 1.0, -0.5)),
    "momentum": Optimizer("heavy_ball", _PLAIN, (1.9, 1.0, 0.0)),
    "nesterov": Optimizer("nesterov", _PLAIN, (1.9, 1.9, -0.9)),
    "adam": Optimizer("adam", {"momentum": _MOMENTUM, "b2": (0.999, 0.95, 0.99)}, over_adam=1),
    "adamw": Optimizer("adamw", _DECOUPLED | _B2, over_adam=1),
    "muon": Optimizer("muon", _DECOUPLED, over_adam=2),
    "kron": Optimizer("kron", _DECOUPLED, over_adam=1),
}
RECIPES = ("preconditioned-two-step", "whitened-two-step")
COMPARED = (
    "stochastic-two-step",
    "preconditioned-two-step",
    "momentum",
    "nesterov",
    "adam",
    "adamw",
    "muon",
)
SCHEDULES = ("linear", "halving")


class SuiteTask(NamedTuple):
    """A task of `optax_ts.training.suite`.

    Attributes:
        builder: The module there, and the name of its function.
        steps: The length of a full run.
        batch_size: None where a sampler makes the batches.
        rates: The centres of the grids.
        metric: What is reported beside the loss.
        held_out: Whether it is kept for testing, so that no recipe is developed on it.
        trials: The number of tuning trials for each rival.
    """

    builder: str
    steps: int
    batch_size: int | None
    rates: Rates
    metric: str
    held_out: bool = False
    trials: int = 16


SUITE = {
    "characters": SuiteTask("language.characters", 600, 32, Rates(0.1, 0.01), "accuracy"),
    "vit": SuiteTask("vision.vit", 200, 512, Rates(0.05, 0.004), "accuracy"),
    "small-cnn": SuiteTask("vision.small_cnn", 1484, 128, Rates(0.15, 0.01), "accuracy"),
    "pinn": SuiteTask("fields.pinn", 2000, None, Rates(0.001, 0.01), "relative error"),
    "field": SuiteTask("fields.photograph", 1000, 2048, Rates(0.3, 0.02), "PSNR"),
    "fine-tuning": SuiteTask("vision.fine_tuning", 100, 64, Rates(0.015, 0.002), "accuracy"),
    "long-cnn": SuiteTask("vision.long_cnn", 1248, 128, Rates(0.1, 0.01), "accuracy", True),
    "denoiser": SuiteTask("fields.denoiser", 1000, 256, Rates(0.1, 0.005), "PSNR", True),
    "lora": SuiteTask("vision.lora", 200, 256, Rates(0.05, 0.015), "accuracy", True),
    "language": SuiteTask("language.large", 2000, 8, Rates(0.1, 0.001), "accuracy", True, 6),
}
