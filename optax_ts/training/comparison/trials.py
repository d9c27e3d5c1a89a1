"""Running trials, with one compilation for each optimizer, and keeping them as they end."""

import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optax_ts.training import checkpoints, folder
from optax_ts.training.engine import Engine, Loop, Program, Setting
from optax_ts.training.errors import UserError
from optax_ts.training.learner import State
from optax_ts.training.optimizers import Contender

# How far a trial's training losses may move under other libraries, as a share of the first,
_REPLAY_TOLERANCE = 0.05
_REPLAY_SECONDS = 5  # and how much of the trial is run again to see.


class OutOfTime(Exception):
    """The allowed minutes are spent. The same call goes on from here."""


class Trial(NamedTuple):
    """One run. Each sequence has an entry for every finished round, if the task has that figure."""

    optimizer: str
    rate: float | None
    seed: int
    train_loss: Sequence[float] = ()
    validation_loss: Sequence[float] = ()
    validation_accuracy: Sequence[float] = ()
    seconds: Sequence[float] = ()
    diverged: bool = False
    test_accuracy: float | None = None
    numbers: Mapping[str, float] = {}  # What was tuned beside the rate.
    steps: int | None = None  # Of a run that is shorter than the others.
    test_loss: float | None = None
    validation_metric: Sequence[float] = ()
    test_metric: float | None = None

    @property
    def key(self) -> tuple:
        """All that was decided before the run."""
        return self.optimizer, self.rate, self.seed, tuple(sorted(self.numbers.items())), self.steps

    @property
    def merit(self) -> tuple[float, ...]:
        """What tuning maximises: a classifier's last validation accuracy, then the lower loss."""
        if self.diverged:
            return -math.inf, -math.inf
        return *self.validation_accuracy[-1:], -self.validation_loss[-1]

    def afresh(self, steps: int | None) -> "Trial":
        """Returns the same run, not yet begun, at this length."""
        return Trial(self.optimizer, self.rate, self.seed, numbers=self.numbers, steps=steps)

    def extended(self, metrics: dict[str, Any]) -> "Trial":
        """Adds a round's value to each sequence, or records that a loss was not finite."""
        if self.diverged or not np.isfinite([metrics["train_loss"], metrics["test_loss"]]).all():
            return self._replace(diverged=True)
        renamed = {k.replace("test_", "validation_"): v for k, v in metrics.items()}
        renamed["seconds"] = metrics["train_seconds"]
        longer: dict[str, Any] = {
            name: [*getattr(self, name), _tidy(value)]
            for name, value in renamed.items()
            if name in self._fields
        }
        return self._replace(**longer)

    def as_json(self) -> dict[str, Any]:
        """Returns the fields, less the optional ones after `test_accuracy` that are empty."""
        return {
            name: value
            for name, value in self._asdict().items()
            if name in self._fields[:9] or value not in (None, (), [], {})
        }


def _tidy(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None


def read(path: Path) -> list[Trial]:
    """Returns the trials in a file of JSON lines."""
    trials = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], start=1):
        try:
            if line.strip():
                trial = Trial(**json.loads(line))
                hash((trial.key, trial.merit))
                trials.append(trial)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise UserError(
                f"Line {number} of {path} is damaged. Delete it, and that trial will be run again."
            ) from error
    return trials


def write(path: Path, trials: Sequence[Trial]) -> None:
    """Undoes `read`."""
    folder.write(path, "".join(json.dumps(trial.as_json()) + "\n" for trial in trials).encode())


class Runner:
    """Runs the trials of some optimizers on one engine, and never one that `out` holds already.

    Args:
        engine: The task's engine.
        contenders: The optimizers, by name.
        validation: The data to score after every round.
        deadline: Pause after the first round that ends after this time of `time.monotonic`.
    """

    def __init__(
        self,
        engine: Engine,
        contenders: Mapping[str, Contender],
        validation: Any,
        deadline: float = math.inf,
    ) -> None:
        self._engine, self.contenders, self._deadline = engine, contenders, deadline
        self.validation, self._length = engine.place(validation), engine.learner.length
        self._programs: dict[tuple, Program] = {}
        self._compiled_in: dict[str, tuple[str, ...]] = {}
        self._out: Path | None = None
        self._done: dict[tuple, Trial] = {}
        self._paused: checkpoints.Checkpoint | None = None

    def first(self, name: str, seed: int) -> Trial:
        """Returns the trial that an optimizer's tuning is centred on."""
        entry = self.contenders[name]
        return Trial(name, entry.learning_rate, seed, numbers=entry.first_numbers)

    def fingerprints(self, seed: int, test: Any = None) -> dict[str, str]:
        """Returns a hash of each optimizer's whole program, with that of a test sampler."""
        scored = [self.validation, *([test] if callable(test) else [])]
        firsts = (self.first(name, seed) for name in self.contenders)
        return {
            t.optimizer: self.program(t).fingerprint(self.setting(t), seed, *scored) for t in firsts
        }

    def keep_in(self, out: Path, *, replay: bool) -> None:
        """Takes up the trials in a claimed folder, and keeps new ones there.

        Args:
            out: The folder.
            replay: Whether to check each optimizer by repeating its best trial, or the start of it.
                That is for when the fingerprints cannot say, as under other libraries.
        """
        self._done = {trial.key: trial for trial in read(out / "trials.jsonl")}
        try:
            self._paused = checkpoints.restore(out)
        except checkpoints.Damaged:  # It held part of a trial, which can be run again.
            checkpoints.discard(out)
        stored = [t for t in (*self._done.values(), *self._paused_trials()) if not t.diverged]
        for name in self.contenders if replay else ():
            if own := [trial for trial in stored if trial.optimizer == name]:
                self._replay(max(own, key=lambda trial: trial.merit), out)
        self._out = out

    def run(self, trials: Sequence[Trial], test: Any = None) -> Iterator[Trial]:
        """Yields one optimizer's trials, finished. Only with `test` do they see test data."""
        for trial in trials:
            if trial.key not in self._done:
                program = self.program(trial)
                alike = [
                    other
                    for other in trials
                    if other.key not in self._done and self._shares(other, trial)
                ]
                self._keep(self._run(alike[: self._engine.lanes], program, test))
            yield self._done[trial.key]

    def program(self, trial: Trial) -> Program:
        """Returns a trial's program, with as little of its setting compiled in as will trace."""
        name, setting = trial.optimizer, self.setting(trial)
        least = () if self._length.epochs == 1 else ("steps",)
        singles = [(*least, key) for key in ("steps", *trial.numbers) if key not in least]
        attempts = [least, *singles, tuple(setting)]
        if name in self._compiled_in:
            attempts = [self._compiled_in[name]]
        for names in attempts:
            fixed = {key: setting[key] for key in names}
            try:
                if (key := (name, *fixed.items())) not in self._programs:
                    self._programs[key] = self._trace(name, setting, fixed, trial.seed)
                break
            except Exception as error:  # Plain Python fails on a tracer in many ways.
                if names is attempts[-1] or isinstance(error, UserError):
                    raise
        self._compiled_in[name] = names
        return self._programs[key]

    def _trace(self, name: str, setting: Setting, fixed: Setting, seed: int) -> Program:
        def optimizer_at(traced: Setting) -> Any:
            numbers, run = {**traced, **fixed}, self._length
            steps = numbers.pop("steps")
            if run.epochs == 1:
                run = run._replace(steps_per_epoch=steps)
            elif steps != run.total_steps:
                run = run._replace(epochs=steps / run.steps_per_epoch)
            return self.contenders[name].build(numbers.pop("learning_rate", None), run, **numbers)

        free = {key: value for key, value in setting.items() if key not in fixed}
        return Program(self._engine, optimizer_at, free, seed)

    def setting(self, trial: Trial) -> Setting:
        """Returns the numbers that a trial gives to its program."""
        rate = {} if trial.rate is None else {"learning_rate": trial.rate}
        return {**rate, **trial.numbers, "steps": trial.steps or self._length.total_steps}

    def _shares(self, one: Trial, other: Trial) -> bool:
        """Says whether two trials can run at once."""
        left, right = self.setting(one), self.setting(other)
        return all(left[key] == right[key] for key in ("steps", *self._compiled_in[one.optimizer]))

    def _run(self, trials: list[Trial], program: Program, test: Any) -> list[Trial]:
        settings, seeds = [self.setting(t) for t in trials], [t.seed for t in trials]
        state = program.start(settings, seeds)
        if self._paused and [t.key for t in self._paused_trials()] == [t.key for t in trials]:
            trials, state = self._paused_trials(), self._unpaused(self._paused.arrays, state)
        loop = Loop(program, state, settings[0]["steps"])
        while not (loop.finished or all(trial.diverged for trial in trials)):
            trials = self._round(loop, trials)
            if time.monotonic() > self._deadline:
                self._pause(trials, loop)
        if test is None:
            return trials

        scores = self._engine.score(loop.state, test)
        finite = np.isfinite(scores["test_loss"])
        lost = [trial.diverged or not finite[lane] for lane, trial in enumerate(trials)]
        # Such a run counts as the model that it started from.
        untrained = any(lost) and self._engine.score(program.start(settings, seeds), test)
        for lane, trial in enumerate(trials):
            found = (untrained if untrained and lost[lane] else scores).items()
            results: Any = {k: float(x[lane]) if np.isfinite(x[lane]) else None for k, x in found}
            trials[lane] = trial._replace(diverged=lost[lane], **results)
        return trials

    def _round(self, loop: Loop, trials: list[Trial]) -> list[Trial]:
        for _ in loop.steps([self.setting(trial) for trial in trials]):
            pass
        return list(map(Trial.extended, trials, loop.end_round(self.validation)))

    def _replay(self, stored: Trial, out: Path) -> None:
        fresh = stored.afresh(stored.steps)
        program, setting = self.program(fresh), self.setting(fresh)
        loop = Loop(program, program.start([setting], [fresh.seed]), setting["steps"])
        rounds = len(stored.train_loss)
        while (
            not fresh.diverged
            and len(fresh.seconds) < rounds
            and sum(fresh.seconds) < _REPLAY_SECONDS
        ):
            (fresh,) = self._round(loop, [fresh])
        # Late rounds are at the mercy of rounding, so they are judged on the scale of the first.
        gaps = [abs(a - b) for a, b in zip(stored.train_loss, fresh.train_loss, strict=False)]
        if fresh.diverged or max(gaps) > _REPLAY_TOLERANCE * abs(stored.train_loss[0]):
            raise UserError(
                f"{out} holds a different run: a stored trial of {stored.optimizer} now has other "
                "losses, so the task or that optimizer has changed. Choose another `out`."
            )

    def _keep(self, trials: list[Trial]) -> None:
        self._done |= {trial.key: trial for trial in trials}
        if self._out is not None:
            write(self._out / "trials.jsonl", list(self._done.values()))
            checkpoints.discard(self._out)

    def _pause(self, trials: list[Trial], loop: Loop) -> None:
        assert self._out is not None
        progress = {"trials": [trial.as_json() for trial in trials]}
        # Each pause needs a higher number than the one before.
        number = len(self._done) * self._length.total_steps + loop.step
        content = checkpoints.Checkpoint(checkpoints.to_arrays(loop.state), progress)
        checkpoints.save(self._out, number, content)
        raise OutOfTime

    def _paused_trials(self) -> list[Trial]:
        return (
            [Trial(**fields) for fields in self._paused.progress["trials"]] if self._paused else []
        )

    def _unpaused(self, arrays: dict[str, np.ndarray], like: State) -> State:
        # Format 1 gave a single run an axis of lanes too, and filled spare lanes up to `trials`.
        if arrays["step"].shape != like.step.shape:
            lanes = slice(self._engine.lanes) if like.step.shape else 0
            arrays = {name: array[lanes] for name, array in arrays.items()}
        return checkpoints.from_arrays(arrays, like)
