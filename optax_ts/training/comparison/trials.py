"""Running trials, with one compilation for each optimizer, and keeping them as they end."""

import functools
import json
import math
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from optax_ts.training import checkpoints, folder
from optax_ts.training.data import Examples
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner, State, variables
from optax_ts.training.optimizers import Factory, RunLength


class OutOfTime(Exception):
    """The allowed minutes are spent. The same call goes on from here."""


class Trial(NamedTuple):
    """One run. Each list has an entry for every finished epoch."""

    optimizer: str
    rate: float
    seed: int
    train_loss: list[float]
    validation_loss: list[float]
    validation_accuracy: list[float]
    seconds: list[float]
    diverged: bool = False
    test_accuracy: float | None = None

    @property
    def merit(self) -> tuple[float, float]:
        """What tuning maximises: the last validation accuracy, with the loss to break ties."""
        if self.diverged:
            return -math.inf, -math.inf
        return self.validation_accuracy[-1], -self.validation_loss[-1]

    def extended(self, *epoch: float) -> "Trial":
        """Adds an epoch's value to each list, or records that a loss was not finite."""
        if self.diverged or not np.isfinite(epoch).all():
            return self._replace(diverged=True)
        lists: Any = [
            [*old, float(f"{new:.5g}")] for old, new in zip(self[3:7], epoch, strict=True)
        ]
        return Trial(*self[:3], *lists)


class Runner:
    """Runs the trials of one task. A trial that `out` holds is read and not run again.

    `lanes` trials run at once under `vmap`, so every array of a state has that leading axis.
    """

    def __init__(
        self,
        make_model: Callable[[int], nnx.Module],
        learner: Learner,
        length: RunLength,
        train: Examples,
        validation: Examples,
        *,
        lanes: int = 1,
        out: Path | None = None,
        deadline: float = math.inf,
    ) -> None:
        self._learner, self._length, self._lanes = learner, length, lanes
        self._out, self._deadline = out, deadline
        self._train, self._validation = jax.device_put((train, validation))
        self._variables = functools.lru_cache(lanes + 1)(lambda seed: variables(make_model(seed)))
        self._programs: dict[tuple[str, float | None], tuple[Callable, Callable]] = {}
        self._shuffle = jax.jit(self._across(learner.shuffle))
        self._score = jax.jit(self._across(learner.score, shared=1))
        self._done = {trial[:3]: trial for trial in _read(out)}

    def run(
        self, name: str, build: Factory, jobs: list[tuple[float, int]], test: Examples | None = None
    ) -> Iterator[Trial]:
        """Yields a trial for each (rate, seed). Only with `test` do they see a test set."""
        keys = [(name, rate, seed) for rate, seed in jobs]
        traceable = (name, None) in self._programs or _takes_a_traced_rate(build, self._length)
        for key in keys:
            if key not in self._done:
                fixed = None if traceable else key[1]
                waiting = [job for job in keys if job not in self._done and fixed in (None, job[1])]
                group = [Trial(*job, [], [], [], []) for job in waiting[: self._lanes]]
                self._keep(self._run(group, build, fixed, test))
            yield self._done[key]

    def _run(
        self, trials: list[Trial], build: Factory, fixed: float | None, test: Examples | None
    ) -> list[Trial]:
        """Runs trials at once. A `fixed` rate, which they then share, is compiled in."""
        filled = trials + trials[-1:] * (self._lanes - len(trials))
        rates = np.array([trial.rate for trial in filled], np.float32)
        seeds = np.array([trial.seed for trial in filled], np.int32)
        weights = [self._variables(trial.seed) for trial in filled]
        if (key := (trials[0].optimizer, fixed)) not in self._programs:
            at_rate = build if fixed is None else lambda _, length: build(fixed, length)
            self._programs[key] = self._compile(at_rate, rates, weights, seeds)
        start, epoch = self._programs[key]
        trials, state = self._unpause(trials, start(rates, weights, seeds))

        while any(len(t.seconds) < self._length.epochs and not t.diverged for t in trials):
            order = self._shuffle(state.key, state.step)
            begun = time.perf_counter()
            state = epoch(rates, state, order, self._train)
            train_losses = np.array(state.losses, np.float64).mean(axis=1)
            seconds = (time.perf_counter() - begun) / self._lanes
            losses, hits = jax.device_get(self._score(state.params, state.others, self._validation))
            trials = [
                trial.extended(
                    train_losses[i], losses[i], int(hits[i]) / self._validation.size, seconds
                )
                for i, trial in enumerate(trials)
            ]
            if time.monotonic() > self._deadline:
                self._pause(trials, state)
        if test is None:
            return trials
        _, hits = jax.device_get(self._score(state.params, state.others, test))
        return [
            trial if trial.diverged else trial._replace(test_accuracy=int(hits[i]) / test.size)
            for i, trial in enumerate(trials)
        ]

    def _compile(
        self, build: Factory, rates: Any, weights: Any, seeds: Any
    ) -> tuple[Callable, Callable]:
        """Returns the start of a trial and one epoch, both for any rate and seed."""
        learner, length = self._learner, self._length

        def start(rate: jax.Array, weights: Any, seed: jax.Array) -> State:
            params, others = weights
            return learner.start(build(rate, length), params, others, seed)

        def epoch(rate: jax.Array, state: State, order: jax.Array, train: Examples) -> State:
            step = functools.partial(learner.step, build(rate, length), train=train, order=order)
            return jax.lax.fori_loop(0, length.steps_per_epoch, lambda _, s: step(s), state)

        @jax.jit
        def starts(rates: jax.Array, weights: list, seeds: jax.Array) -> State:
            return self._across(start)(
                rates, jax.tree.map(lambda *x: jnp.stack(x), *weights), seeds
            )

        state = starts(rates, weights, seeds)
        order = self._shuffle(state.key, state.step)
        epochs = jax.jit(self._across(epoch, shared=1), donate_argnums=1)
        return starts, epochs.lower(rates, state, order, self._train).compile()

    def _across(self, function: Callable, shared: int = 0) -> Callable:
        """Maps a function over the lanes. Its last `shared` arguments are the same for all."""

        def mapped(*arguments: Any) -> Any:
            own, common = arguments[: len(arguments) - shared], arguments[len(arguments) - shared :]
            if self._lanes > 1:
                return jax.vmap(lambda *lane: function(*lane, *common))(*own)
            # Even for one lane, vmap would turn every product into a slower, batched one.
            result = function(*jax.tree.map(lambda x: x[0], own), *common)
            return jax.tree.map(lambda x: x[None], result)

        return mapped

    def _keep(self, trials: list[Trial]) -> None:
        self._done |= {trial[:3]: trial for trial in trials}
        if self._out is not None:
            lines = (json.dumps(trial._asdict()) + "\n" for trial in self._done.values())
            folder.write(self._out / "trials.jsonl", "".join(lines).encode())
            shutil.rmtree(self._out / "checkpoints", ignore_errors=True)

    def _pause(self, trials: list[Trial], state: State) -> None:
        assert self._out is not None
        progress = {"trials": [trial._asdict() for trial in trials]}
        # Each pause needs a higher number than the one before.
        number = len(self._done) * self._length.total_steps + int(np.array(state.step)[0])
        checkpoints.save(
            self._out, number, checkpoints.Checkpoint(checkpoints.to_arrays(state), progress)
        )
        raise OutOfTime

    def _unpause(self, trials: list[Trial], state: State) -> tuple[list[Trial], State]:
        if self._out is None or not (self._out / "checkpoints").exists():
            return trials, state
        if saved := checkpoints.restore(self._out):
            paused = [Trial(**fields) for fields in saved.progress["trials"]]
            if [trial[:3] for trial in paused] == [trial[:3] for trial in trials]:
                return paused, jax.device_put(checkpoints.from_arrays(saved.arrays, state))
        return trials, state


def _takes_a_traced_rate(build: Factory, length: RunLength) -> bool:
    """Says no to a factory that branches on its rate, as `warmup_cosine_decay_schedule` does."""
    try:
        jax.eval_shape(lambda rate: build(rate, length) and None, 1.0)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError):
        return False
    return True


def _read(out: Path | None) -> list[Trial]:
    if out is None or not (path := out / "trials.jsonl").exists():
        return []
    try:
        return [
            Trial(**json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()
        ]
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete the broken line.") from error
