"""The options of a run and their defaults. The text under each is also the command's help.

Nothing here imports JAX, so that `--help` and a mistyped option are answered at once.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple, Self

from optax_ts.training import catalogue
from optax_ts.training.checks import check, choose, whole
from optax_ts.training.errors import UserError


def cifar10_folder(given: Path | str | None) -> Path | None:
    """Returns the given place, or else that in OPTAX_TS_DATA. None stands for a download."""
    place = given or os.environ.get("OPTAX_TS_DATA")
    return Path(place) if place else None


class Resolved(NamedTuple):
    """The options whose defaults depend on the data set and the network, filled in."""

    dataset: str
    model: str
    width: float
    epochs: int
    batch_size: int
    augment: bool
    label_smoothing: float | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What is learned, by which network, and for how long."""

    dataset: str | None = None
    """By default digits, from scikit-learn. cifar10 is downloaded once unless `data_dir` has it."""
    data_dir: Path | None = None
    """A copy of CIFAR-10: the official folder, its parent or the archive. Or set OPTAX_TS_DATA."""
    data: Path | None = None
    """Your own images: an .npz file, or a folder with a folder for each class."""
    image_size: int | None = None
    """The side that `data` is resized to. By default 32 for folders, and an .npz keeps its own."""
    model: str | None = None
    """By default mlp for digits, and otherwise small-cnn."""
    width: float | None = None
    """Multiplies the number of features in every layer. By default 1."""
    pretrained: bool = False
    """Start efficientnetv2 from ImageNet weights, as the paper does."""
    epochs: int | None = None
    """By default 50 for digits, 10 for cifar10 and 20 for your own images."""
    steps: int | None = None
    """The length of the run in steps, in place of `epochs`."""
    batch_size: int | None = None
    """Examples in one step, over all devices. By default 128 for cifar10, and otherwise 32."""
    schedule: str | None = None
    """For optimizers without their own: a warm-up and a linear fall (default), or the paper's."""
    precision: str = "auto"
    """What the network computes in; weights stay float32. auto is bfloat16 on a recent GPU."""
    augment: bool | None = None
    """Flip and shift the training images. Only fast-cnn does so by default, and not on digits."""
    label_smoothing: float | None = None
    """The share of each training label that is spread over all classes. fast-cnn has 0.2."""
    train_size: int | None = None
    """Use only this many training images."""
    test_size: int | None = None
    """Use only this many test images."""
    seed: int = 0
    """Sets the starting weights, the order of the data, dropout and augmentation."""
    out: Path | None = None
    """The folder for the results. By default a new one under runs/."""

    def checked(self) -> Self:
        """Returns a copy with each value in its own type, or refuses one that cannot work."""
        values: dict[str, Any] = {}
        for field in dataclasses.fields(self):
            given = getattr(self, field.name)
            values[field.name] = field.default if given is None else check(field.name, given)
        if self.epochs is not None and self.steps is not None:
            raise UserError("`epochs` and `steps` both set the length of the run. Give one.")
        return dataclasses.replace(self, **values)

    def resolved(self) -> Resolved:
        """Fills in the defaults of the data and the network, and refuses options that clash."""
        dataset = self.dataset or ("own" if self.data else "digits")
        facts = catalogue.DATASETS[dataset]
        model, width = self.model or facts.model, self.width or 1.0
        network = catalogue.MODELS[model]
        if (dataset == "own") != bool(self.data):
            raise UserError(
                f"`dataset={dataset}` does not go with these options. Give `data` alone."
            )
        if self.image_size and not self.data:
            raise UserError("`image_size` is for your own images. Add `data`, or leave it out.")
        if facts.image_shape and network.image_shape not in (None, facts.image_shape):
            raise UserError(f"`model={model}` needs 32 x 32 images. Add `dataset=cifar10`.")
        if self.pretrained and (model, width) != ("efficientnetv2", 1):
            raise UserError("`pretrained` needs `model=efficientnetv2` at `width=1`.")
        if self.data_dir is not None and dataset != "cifar10":
            raise UserError("`data_dir` is for CIFAR-10. Add `dataset=cifar10`, or leave it out.")
        # A mirrored digit is no digit.
        augment = bool(network.augment) and dataset != "digits"
        smoothing = network.label_smoothing or None
        return Resolved(
            dataset,
            model,
            width,
            epochs=self.epochs or facts.epochs,
            batch_size=self.batch_size or facts.batch_size,
            augment=augment if self.augment is None else self.augment,
            label_smoothing=smoothing if self.label_smoothing is None else self.label_smoothing,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(TaskConfig):
    """Train one network with one optimizer."""

    optimizer: str = "stochastic-two-step"
    """The first three bring their own schedules. kron needs the rollfast package."""
    learning_rate: float | str | None = None
    """The starting rate; auto chooses it by short trial runs. By default one for the model."""
    start_from: Path | None = None
    """Start from the weights of this finished run, whose data and network are the defaults."""
    resume: bool = False
    """Go on with the run in `out`. Options that are left out keep that run's values."""
    checkpoint_seconds: float = 10.0
    """Save at the end of an epoch if the last checkpoint is at least this old."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, in a folder of that name in `out`."""
    diagnose: bool = False
    """Also measure how near the run is to diverging, and plot that in diagnosis.png."""
    devices: int | None = None
    """Split each batch over this many devices of each process. By default all of them."""
    coordinator: str | None = None
    """To train on several machines: the address of process 0, as HOST:PORT."""
    num_processes: int | None = None
    """The number of processes, with `coordinator`. Slurm and Open MPI supply it."""
    process_id: int | None = None
    """The number of this process, from 0, with `coordinator`. Slurm and Open MPI supply it."""

    def checked(self) -> Self:
        """Returns a copy with each value in its own type, or refuses one that cannot work."""
        config = super().checked()
        if config.resume and config.out is None:
            raise UserError("`resume` needs the run's folder. Add `out`.")
        if config.coordinator is None and (self.num_processes, self.process_id) != (None, None):
            raise UserError("`num_processes` and `process_id` need `coordinator`.")
        if config.num_processes and config.process_id:
            whole("process_id", config.process_id, 0, config.num_processes - 1)
        return config


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompareConfig(TaskConfig):
    """Tune several optimizers equally on validation data, then test each on fresh seeds."""

    optimizers: tuple[str, ...] = ()
    """Names as for train. By default two of ours, momentum, nesterov, adam, adamw and muon."""
    trials: int | None = None
    """Tuning runs of each optimizer, over its rate, momentum and decay. By default 10."""
    seeds: int | None = None
    """Final runs of each optimizer. By default 5."""
    validation_size: float | None = None
    """The number or share of training images held out to tune. By default a fifth, up to 5,000."""
    target: float | None = None
    """The validation accuracy to time, from 0 to 1. By default 98 in 100 of the best one's."""
    step_ratio: bool = False
    """Rerun the winners at a half and a quarter of the length, to compare steps to equal loss."""
    study: str | None = None
    """The paper's comparison, the parts of its method, or the suite of tasks."""
    scale: str = "full"
    """The size of the first two studies: full needs a GPU, and reduced can do without one."""
    tasks: tuple[str, ...] = ()
    """The tasks of the suite to run, or all. By default those that are not kept for testing."""
    minutes: float | None = None
    """Save and stop after about this long. The same command goes on from there."""

    def checked(self) -> Self:
        """Returns a copy with each value in its own type, or refuses one that cannot work."""

        def names(option: str, known: Any) -> tuple[str, ...]:
            words = (word for entry in getattr(self, option) for word in entry.split(",") if word)
            return tuple(choose(option, word, known) for word in words)

        return dataclasses.replace(
            super().checked(),
            optimizers=names("optimizers", catalogue.OPTIMIZERS),
            tasks=names("tasks", [*catalogue.SUITE, "all"]),
        )


# Options that say where and how a run is carried out, and do not change what it computes.
_CIRCUMSTANCES = {
    "data",
    "data_dir",
    "out",
    "resume",
    "checkpoint_seconds",
    "tensorboard",
    "diagnose",
    "devices",
    "coordinator",
    "num_processes",
    "process_id",
}


def essentials(config: TaskConfig) -> dict[str, Any]:
    """Returns the options that decide the result, which a resumed run must keep, as JSON values."""
    return {
        name: str(value.resolve()) if isinstance(value, Path) else value
        for name, value in dataclasses.asdict(config).items()
        if name not in _CIRCUMSTANCES
    }
