"""The options of a run, their defaults and their checks. The comments are the command's help.

Nothing here imports JAX, so that `--help` and a mistyped option are answered at once.
"""

import dataclasses
import difflib
import math
import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import tyro

from optax_ts.training.errors import UserError


class DatasetFacts(NamedTuple):
    image_shape: tuple[int, int, int]
    models: tuple[str, ...]  # The first is the default.
    epochs: int
    batch_size: int


DATASETS = {
    "digits": DatasetFacts((8, 8, 1), ("mlp", "small-cnn"), epochs=50, batch_size=32),
    "cifar10": DatasetFacts(
        (32, 32, 3),
        ("small-cnn", "mlp", "alexnet", "vgg16", "efficientnetv2"),
        epochs=10,
        batch_size=128,
    ),
}
MODELS = ("mlp", "small-cnn", "alexnet", "vgg16", "efficientnetv2")
OPTIMIZER_NAMES = (
    "stochastic-two-step",
    "preconditioned-two-step",
    "two-step",
    "compact-two-step",
    "momentum",
    "nesterov",
    "adam",
)
_WITHOUT_AUTO_RATE = ("preconditioned-two-step", "adam")
_PRECISIONS = ("auto", "float32", "bfloat16")
_RIVALS = ("stochastic-two-step", "momentum", "nesterov", "adam")
# Above what one machine can train, so that a slip of the keyboard is refused and not attempted.
MAX_WIDTH = 8
MAX_EPOCHS = 100_000
MAX_SEED = 2_000_000_000  # With the seeds that follow it, it must fit 32 bits.


def one_of(names: Collection[str]) -> Any:
    """Lists the names in `--help`. `choose` checks them, for callers in Python too."""
    return tyro.conf.arg(metavar="{" + ",".join(names) + "}")


def choose(option: str, name: str, names: Collection[str]) -> str:
    """Returns the listed spelling of `name`, or refuses it."""
    spelt = name.lower().replace("_", "-")
    if spelt in names:
        return spelt
    close = difflib.get_close_matches(spelt, names, n=1, cutoff=0.7)
    hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(names)}."
    raise UserError(f"{option} {name!r} is not known. {hint}")


def cifar10_folder(given: Path | str | None) -> Path | None:
    """Returns the given place, or else that in OPTAX_TS_DATA. None stands for a download."""
    place = given or os.environ.get("OPTAX_TS_DATA")
    return Path(place) if place else None


def check_range(option: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuses a value that is given and lies outside [low, high]."""
    if value is not None and not low <= value <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"{option} {value} is impossible. Give a value {allowed}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What is learned, by which network, and for how long."""

    dataset: Annotated[str, one_of(DATASETS)] = "digits"
    """digits comes with scikit-learn; cifar10 is downloaded once unless --data-dir has it."""
    data_dir: Path | None = None
    """A copy of CIFAR-10: the official folder, its parent or the archive. Or set OPTAX_TS_DATA."""
    model: Annotated[str | None, one_of(MODELS)] = None
    """By default mlp for digits and small-cnn for cifar10."""
    width: float | None = None
    """Multiplies the number of features in every layer. By default 1."""
    pretrained: bool = False
    """Start efficientnetv2 from ImageNet weights, as the paper does."""
    epochs: int | None = None
    """By default 50 for digits and 10 for cifar10."""
    batch_size: int | None = None
    """Images in one step, over all devices. By default 32 for digits and 128 for cifar10."""
    precision: Annotated[str, one_of(_PRECISIONS)] = "auto"
    """What the network computes in; weights stay float32. auto is bfloat16 on a recent GPU."""
    augment: bool = False
    """Flip and crop the training images at random."""
    train_size: int | None = None
    """Use only this many training images."""
    test_size: int | None = None
    """Use only this many test images."""
    seed: int = 0
    """Sets the starting weights, the order of the data, dropout and augmentation."""
    out: Path | None = None
    """The folder for the results. By default a new one under runs/."""

    def resolved(self) -> Self:
        """Returns a checked copy with the defaults of its data set filled in."""
        dataset = choose("--dataset", self.dataset, DATASETS)
        facts = DATASETS[dataset]
        model = facts.models[0] if self.model is None else choose("--model", self.model, MODELS)
        if model not in facts.models:
            raise UserError(f"--model {model} needs 32 x 32 images. Add --dataset cifar10.")
        if self.pretrained and (model, self.width or 1) != ("efficientnetv2", 1):
            raise UserError("--pretrained needs --model efficientnetv2 at --width 1.")
        if self.data_dir is not None and dataset != "cifar10":
            raise UserError("--data-dir is for CIFAR-10. Add --dataset cifar10, or leave it out.")
        check_range("--width", self.width, 0.01, MAX_WIDTH)
        check_range("--epochs", self.epochs, 1, MAX_EPOCHS)
        check_range("--batch-size", self.batch_size, 1)
        check_range("--train-size", self.train_size, 1)
        check_range("--test-size", self.test_size, 1)
        check_range("--seed", self.seed, 0, MAX_SEED)
        return dataclasses.replace(
            self,
            dataset=dataset,
            data_dir=cifar10_folder(self.data_dir) if dataset == "cifar10" else None,
            out=None if self.out is None else Path(self.out).expanduser(),
            model=model,
            width=self.width or 1.0,
            epochs=self.epochs or facts.epochs,
            batch_size=self.batch_size or facts.batch_size,
            precision=choose("--precision", self.precision, _PRECISIONS),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(TaskConfig):
    """Train one network with one optimizer."""

    optimizer: Annotated[str, one_of(OPTIMIZER_NAMES)] = "stochastic-two-step"
    """preconditioned-two-step brings its own schedule; the others get the paper's halving rate."""
    learning_rate: float | Literal["auto"] | None = None
    """The starting rate; auto derives it from the curvature. By default one for the model."""
    resume: bool = False
    """Go on with the run in --out. Options that are left out keep that run's values."""
    checkpoint_seconds: float = 10.0
    """Save at the end of an epoch if the last checkpoint is at least this old."""
    devices: int | None = None
    """Split each batch over this many devices of each process. By default all of them."""
    coordinator: Annotated[str | None, tyro.conf.arg(metavar="HOST:PORT")] = None
    """To train on several machines: the address of process 0."""
    num_processes: int | None = None
    """The number of processes, with --coordinator. Slurm and Open MPI supply it."""
    process_id: int | None = None
    """The number of this process, from 0, with --coordinator. Slurm and Open MPI supply it."""

    def resolved(self) -> Self:
        """Returns a checked copy with the defaults of its data set filled in."""
        config = super().resolved()
        name = choose("--optimizer", self.optimizer, OPTIMIZER_NAMES)
        rate = self.learning_rate
        if rate == "auto":
            if name in _WITHOUT_AUTO_RATE:
                raise UserError(f"--learning-rate auto has no rule for {name}. Give a number.")
        elif rate is not None and not 0 < rate < math.inf:
            raise UserError(f"--learning-rate {rate} is impossible. Give a number above 0.")
        if self.resume and self.out is None:
            raise UserError("--resume needs the run's folder. Add --out DIR.")
        if self.coordinator is None and (self.num_processes, self.process_id) != (None, None):
            raise UserError("--num-processes and --process-id need --coordinator HOST:PORT.")
        check_range("--checkpoint-seconds", self.checkpoint_seconds, 0)
        check_range("--devices", self.devices, 1)
        check_range("--num-processes", self.num_processes, 1)
        check_range("--process-id", self.process_id, 0, (self.num_processes or math.inf) - 1)
        return dataclasses.replace(config, optimizer=name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareConfig(TaskConfig):
    """Tune several optimizers equally on validation data, then test each on fresh seeds."""

    optimizers: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME [NAME ...]")] = _RIVALS
    """Names as for train --optimizer. The others are compared with the first."""
    trials: int | None = None
    """Rates in each starting grid, half a decade apart. By default 5."""
    seeds: int | None = None
    """Final runs of each optimizer. By default 5."""
    validation_size: int | None = None
    """Images cut from the training set for tuning. By default a fifth, up to 5,000."""
    target: float | None = None
    """The validation accuracy to time, from 0 to 1. By default 98% of the best optimizer's."""
    study: Annotated[str | None, one_of(["paper", "causes"])] = None
    """On CIFAR-10: the paper's comparison on its three networks, or the parts of its method."""
    scale: Annotated[str, one_of(["full", "reduced"])] = "full"
    """The size of a study: full needs a GPU, reduced takes hours on a laptop."""
    minutes: float | None = None
    """Save and stop after about this long. The same command goes on from there."""

    def resolved(self) -> Self:
        """Returns a checked copy with the defaults of its data set filled in."""
        names = [name for entry in self.optimizers for name in entry.split(",") if name]
        return dataclasses.replace(
            super().resolved(),
            optimizers=tuple(choose("--optimizers", name, OPTIMIZER_NAMES) for name in names),
            trials=5 if self.trials is None else self.trials,
            seeds=5 if self.seeds is None else self.seeds,
        )


# Options that say where and how a run is carried out, and do not change what it computes.
_CIRCUMSTANCES = {
    "data_dir",
    "out",
    "resume",
    "checkpoint_seconds",
    "devices",
    "coordinator",
    "num_processes",
    "process_id",
}


def essentials(config: TaskConfig) -> dict[str, Any]:
    """Returns the options that decide the result, which a resumed run must keep."""
    return {k: v for k, v in dataclasses.asdict(config).items() if k not in _CIRCUMSTANCES}
