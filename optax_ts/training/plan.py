"""What a training run will compute: its options, settled into a task and a traced optimizer."""

import copy
import dataclasses
from typing import Any, NamedTuple

import jax

from optax_ts import stability
from optax_ts.training import catalogue, cluster, data, folder, optimizers, results, workload
from optax_ts.training.checks import check
from optax_ts.training.config import TrainConfig, essentials
from optax_ts.training.engine import Engine, Program, Setting
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner
from optax_ts.training.task import Task

# The options that name a network and its data. `start_from` supplies them, and a `Task` has none.
_NETWORK = ("model", "width")
_DATA = ("dataset", "data", "data_dir", "image_size", "train_size", "test_size")


class Plan(NamedTuple):
    """A run that has been checked, and has not touched its folder.

    Attributes:
        config: The options, with those that it inherits.
        settings: All that decides the result. `model` and `optimizer` are None for a user's own.
        program: The steps. Their setting is the `learning_rate`, and under auto also the `steps`.
        test: The test data, on the devices.
        images: As in `Workload`, or empty for a user's own task.
        usual_rate: The rate that the optimizer has by default, if it takes one.
    """

    config: TrainConfig
    settings: dict[str, Any]
    program: Program
    test: Any
    images: dict[str, Any]
    usual_rate: float | None

    def warmth(self, step: int) -> float:
        """Returns the share of the rate that a step has under the linear schedule, and else 1."""
        name, total = self.settings["optimizer"], self.program.engine.learner.length.total_steps
        own = self.settings["schedule"] != "linear" or (
            name and catalogue.OPTIMIZERS[name].own_schedule
        )
        return 1.0 if own else float(optimizers.linear_share(step, total))

    def fingerprints(self) -> dict[str, str] | None:
        """Returns a hash of the program, unless the settings describe it in full."""
        if self.settings["model"] and self.settings["optimizer"]:
            return None
        # On one device, as the number of devices may change.
        learner, seed = copy.copy(self.program.engine.learner), self.config.seed
        learner.sharding = learner.watcher = None
        engine, setting = Engine(learner), _any_setting(self.settings)
        program = Program(engine, self.program.optimizer_at, setting, seed)
        return {"this run": program.fingerprint(setting, seed, engine.place(learner.task.test))}


def _any_setting(settings: dict[str, Any]) -> Setting:
    return {"learning_rate": 0} | ({"steps": 1} if settings["learning_rate"] == "auto" else {})


def make(config: TrainConfig, task: Task | None, optimizer: Any) -> Plan:
    """Takes the arguments of `train`, in every process."""
    if isinstance(optimizer, str):
        config, optimizer = (
            dataclasses.replace(config, optimizer=check("optimizer", optimizer)),
            None,
        )
    config = _with_inherited(config, own_task=task is not None)
    settings = essentials(config)
    if task is None:
        task, options, precision, images = work = workload.load(config)
        settings |= options._asdict() | {"precision": precision}
        settings["epochs"], rates = None if config.steps else options.epochs, work.rates
    elif given := [name for name in (*_NETWORK, *_DATA, "pretrained") if getattr(config, name)]:
        raise UserError(f"`{given[0]}` does not apply to a task of your own. Leave it out.")
    else:
        task = task.under(config.augment, config.label_smoothing).checked()
        settings["augment"] = bool(config.augment)
        images, rates = {}, catalogue.Rates()

    sizes = {name: settings[name] for name in ("batch_size", "epochs", "steps")}
    learner = Learner(task, config.seed, **sizes)
    learner.sharding = cluster.batch_sharding(learner.batch_size, config.devices)
    learner.watcher = stability.track_reflection() if config.diagnose else None
    if not images and task.loss is None:
        learner.classes(config.seed)
    length, named = learner.length, optimizer is None
    build, centre, _ = entry = optimizers.contender(
        "`optimizer`",
        config.optimizer if named else optimizer,
        rates,
        length,
        settings["schedule"],
        recipes=named or config.learning_rate is not None,
    )
    is_recipe = named and config.optimizer in catalogue.RECIPES
    rate = config.learning_rate or centre
    if rate and centre is None:
        raise UserError("This `learning_rate` does not apply to that `optimizer`. Leave it out.")
    if rate == "auto" and is_recipe:  # Its rate depends on the length, which trials do not share.
        rate = centre
    if named and rate != "auto" and not config.resume:
        try:  # Training traces the rate, which hides it from the optimizer's own checks.
            build(rate, length)
        except ValueError as error:
            raise UserError(str(error)) from error

    def optimizer_at(setting: Setting) -> Any:
        if is_recipe and rate == centre:
            return build(None, length)  # Only then does a recipe spare pretrained weights.
        run = length
        if "steps" in setting:  # A trial is the whole run in fewer steps.
            run = length._replace(steps_per_epoch=setting["steps"] / length.epochs)
        if named:
            return build(setting["learning_rate"], run)
        return build(
            setting["learning_rate"] if rate == "auto" else rate, run, **entry.first_numbers
        )

    settings |= {"optimizer": config.optimizer if named else None, "learning_rate": rate}
    settings["data_checksum"] = data.fingerprint(task.train, task.test)
    if not cluster.all_agree(settings):
        raise UserError("The processes differ in their options or data. Start them all alike.")
    engine = Engine(learner)
    try:
        program = Program(engine, optimizer_at, _any_setting(settings), config.seed)
    except jax.errors.JAXTypeError as error:
        if named or rate != "auto":
            raise
        raise UserError(
            "`learning_rate=auto` traces the rate and the length of the run, and something needs "
            "a plain number. Give `learning_rate` as one."
        ) from error
    return Plan(config, settings, program, engine.place(task.test), images, centre)


def _with_inherited(config: TrainConfig, *, own_task: bool) -> TrainConfig:
    """Fills in what a run takes from the folder that it resumes, and from `start_from`."""

    def read() -> dict[str, Any]:
        resumed = config.out if config.resume else None
        found = {"schedule": folder.stored_setting(resumed, "schedule") or "linear"}
        # A resumed run may have outlived the one that it started from.
        if config.start_from and not own_task and (config.start_from.exists() or not resumed):
            earlier = results.finished_settings(config.start_from)
            same_data = not config.data and config.dataset in (None, earlier["dataset"])
            found |= {name: earlier.get(name) for name in _NETWORK + _DATA * same_data}
            # A network's own augmentation must not come back once it has been turned off.
            if same_data and earlier["model"] and catalogue.MODELS[earlier["model"]].augment:
                found |= {name: earlier.get(name) for name in ("augment", "label_smoothing")}
        texts = {name: str(value) for name, value in found.items() if value is not None}
        # A recipe's default rate may have moved since the run began.
        same = folder.stored_setting(resumed, "optimizer") == config.optimizer
        if same and config.optimizer in catalogue.RECIPES:
            return texts | {"learning_rate": folder.stored_setting(resumed, "learning_rate")}
        return texts

    found = cluster.from_leader(read)
    inherited: Any = {name: value for name, value in found.items() if getattr(config, name) is None}
    return dataclasses.replace(config, **inherited).checked()
