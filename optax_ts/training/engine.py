"""The one training loop: compiled steps on the devices, watched from the host."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ts._in_place import on_cpu
from optax_ts.training import cluster
from optax_ts.training.learner import Learner, State, scored_size
from optax_ts.training.memory import check_memory, nbytes
from optax_ts.training.program_hash import program_hash

# The numbers of an optimizer, such as its rate. They are traced, so one program serves them all.
Setting = Mapping[str, Any]

# On a CPU, every call faults in its scratch memory anew, which can take as long as most of a step.
_FEWEST_STEPS = 4
_CALL_SECONDS = 3


class Engine:
    """Holds a task's data on the devices, with the programs that every optimizer shares.

    Args:
        learner: The task's pure functions.
        lanes: The number of runs that go at once, under `vmap`. With more than one, every array
            of a state has that leading axis.
    """

    def __init__(self, learner: Learner, lanes: int = 1) -> None:
        self.learner, self.lanes = learner, lanes
        self._everywhere = learner.sharding and learner.sharding.update(spec=jax.P())
        self.devices = learner.sharding.num_devices if learner.sharding else 1
        self.train = self.place(learner.task.train)
        self.shuffle = self.jit(self.across(learner.shuffle))
        self.sums = self.jit(self.across(learner.score, shared=1))
        averaged = functools.partial(learner.score, averaged=True)
        self._averaged_sums = self.jit(self.across(averaged, shared=1))
        self._draw = self.jit(learner.draw)

    def place(self, tree: Any) -> Any:
        """Puts arrays on every device. A sampler becomes an argument that `jit` takes."""
        if callable(tree):
            return jax.tree_util.Partial(lambda key: tree(key))
        if self._everywhere is None:
            return jax.device_put(tree)
        return cluster.replicate(tree, self._everywhere)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit`, for a function whose arguments and results are whole on every device."""
        if self._everywhere is not None:
            options |= {"in_shardings": self._everywhere, "out_shardings": self._everywhere}
        return jax.jit(function, **options)

    def across(self, function: Callable[..., Any], shared: int = 0) -> Callable[..., Any]:
        """Maps a function over the lanes. Its last `shared` arguments are the same for all."""
        if self.lanes == 1:  # Even for one lane, vmap would make every product a slower one.
            return function

        def mapped(*arguments: Any) -> Any:
            own, common = arguments[: len(arguments) - shared], arguments[len(arguments) - shared :]
            return jax.vmap(lambda *lane: function(*lane, *common))(*own)

        return mapped

    def stack(self, rows: Sequence[Any]) -> Any:
        """Lays one tree for each run along the lanes, filling spare ones with the last."""
        if self.lanes == 1:
            return rows[0]
        filled = [*rows, *[rows[-1]] * (self.lanes - len(rows))]
        stack: Any = np.stack if all(map(np.isscalar, jax.tree.leaves(rows[0]))) else jnp.stack
        return jax.tree.map(lambda *leaves: stack(leaves), *filled)

    def next_batch(self, state: State) -> tuple[Any, jax.Array]:
        """Returns this process's copy of a single run's next batch, and the key for its loss."""
        order = self.shuffle(state.key, state.step)
        return cluster.local(self._draw(state, self.train, order))

    def score(self, state: State, source: Any, *, averaged: bool = False) -> dict[str, np.ndarray]:
        """Returns each lane's mean loss and other figures, on data that `place` has placed."""
        add_up = self._averaged_sums if averaged else self.sums
        sums = cluster.local(add_up(state.params, state.others, source))
        return {
            f"test_{name}": np.array(sums[name], np.float64, ndmin=1) / scored_size(source)
            for name in ("loss", *self.learner.task.figures)
        }


class Program:
    """The steps of one optimizer on an engine. Making one traces them, and using it compiles them.

    Args:
        engine: The task's engine.
        optimizer_at: Builds the optimizer from a setting.
        setting: One of the settings that it will get. Other names in later ones are passed over.
        seed: That of a model to take the shapes from.

    Attributes:
        blank: The shapes and types of a state.
    """

    def __init__(
        self,
        engine: Engine,
        optimizer_at: Callable[[Setting], optax.GradientTransformation],
        setting: Setting,
        seed: int,
    ) -> None:
        self.engine, self.optimizer_at, learner = engine, optimizer_at, engine.learner
        self._names = list(setting)

        def start(setting: Setting, variables: Any, seed: jax.Array) -> State:
            return learner.start(optimizer_at(setting), variables, seed)

        def advance(state: State, order: Any, setting: Setting, source: Any, count: Any) -> State:
            def one(_: Any, state: State) -> State:
                return learner.step(optimizer_at(setting), state, source, order)

            # A GPU would ask the host about a loop of unknown length at every turn.
            return jax.lax.fori_loop(0, count, one, state) if on_cpu() else one(0, state)

        self._start = jax.jit(engine.across(start))
        arguments = self._arguments([setting], [seed], [learner.variables(seed)])
        self.blank = jax.eval_shape(self._start, *arguments)
        # Placing a state or saving it makes a second copy, and the starting weights are kept.
        check_memory(2 * nbytes(self.blank) + nbytes((self.blank.params, engine.train)))
        order = jax.eval_shape(engine.shuffle, self.blank.key, self.blank.step)
        steps = engine.jit(engine.across(advance, shared=2), donate_argnums=0)
        self._traced = steps.trace(self.blank, order, arguments[0], engine.train, 1)

    def _arguments(self, settings: Sequence[Setting], seeds: Sequence[int], variables: Any) -> Any:
        return self.lay(settings), *map(self.engine.stack, (variables, list(map(np.int32, seeds))))

    def lay(self, settings: Sequence[Setting]) -> Setting:
        """Lays the settings along the lanes. The length of a run stays a whole number."""
        rows = [
            {
                name: (np.int32 if name == "steps" else np.float32)(setting[name])
                for name in self._names
            }
            for setting in settings
        ]
        return self.engine.stack(rows)

    @functools.cached_property
    def advance(self) -> Callable[..., State]:
        """Takes a state, its order, its settings, the data and a count. It donates the state."""
        compiled = self._traced.lower().compile()
        if memory := compiled.memory_analysis():
            check_memory(memory.argument_size_in_bytes + memory.temp_size_in_bytes)
        return compiled

    def start(
        self, settings: Sequence[Setting], seeds: Sequence[int], variables: Any = None
    ) -> State:
        """Returns the first state of one run for each seed, from its own variables by default."""
        variables = variables or [self.engine.learner.variables(seed) for seed in seeds]
        return self.engine.place(self._start(*self._arguments(settings, seeds, variables)))

    def fingerprint(self, setting: Setting, seed: int, *scored: Any) -> str:
        """Returns a hash that changes with the model, the loss, the metric or the optimizer."""
        variables = self.engine.learner.variables(seed)
        programs = [
            self._start.trace(*self._arguments([setting], [seed], [variables])),
            self._traced,
            *(self.engine.sums.trace(*self.blank[:2], source) for source in scored),
        ]
        return program_hash(programs, variables)


class Loop:
    """Takes a state through its rounds. Making one compiles the step, so that no clock sees it.

    Attributes:
        state: The current state. Each step donates the one before.
        step: The number of steps taken.
        seconds: The time spent in the steps of the current round.
    """

    def __init__(self, program: Program, state: State, total: int, seconds: float = 0.0) -> None:
        self._program, self._engine, self._advance = program, program.engine, program.advance
        self._round, self._total = self._engine.learner.round_steps, total
        self.state, self.seconds = state, seconds
        self.step = int(np.max(np.array(cluster.local(state.step))))
        self._first = self.step - self.step % self._round
        self._stride = _FEWEST_STEPS if on_cpu() else 1

    @property
    def finished(self) -> bool:
        """Whether the run has taken all its steps."""
        return self.step >= self._total

    @property
    def at_end_of_round(self) -> bool:
        """Whether the current round has taken all its steps."""
        return self.step == self._last

    @property
    def _last(self) -> int:
        return min(self._first + self._round, self._total)

    def steps(self, settings: Sequence[Setting]) -> Iterator[int]:
        """Takes the steps that are left of the round, yielding the count as it grows.

        A CPU takes a few seconds' steps in each call, and stops early if every lane has diverged.
        An accelerator is handed the whole round before anything is read back.
        """
        engine, last = self._engine, self._last
        order = engine.shuffle(self.state.key, self.state.step)
        laid = engine.place(self._program.lay(settings))
        begun = time.perf_counter() - self.seconds
        while self.step < last:
            count = min(self._stride, last - self.step)
            self.state = self._advance(self.state, order, laid, engine.train, count)
            self.step += count
            lost = (on_cpu() or self.step == last) and all(self.failures())
            self.seconds = time.perf_counter() - begun
            if on_cpu() and jax.process_count() == 1:  # Processes must all make the same calls.
                pace = (self.step - self._first) / self.seconds
                self._stride = max(_FEWEST_STEPS, round(_CALL_SECONDS * pace))
            yield self.step
            if lost:
                return

    def unscored(self, settings: Sequence[Setting]) -> np.ndarray:
        """Takes all the steps that are left, or stops at a failure, and returns their losses."""
        losses = [np.zeros((self._engine.lanes, 0))]
        while not (self.finished or all(self.failures())):
            *_, last = self.steps(settings)
            losses.append(self.losses)
            if not all(self.failures()):
                self._first, self.seconds = last, 0.0
        return np.concatenate(losses, axis=1)

    @property
    def losses(self) -> np.ndarray:
        """Each lane's losses in the current round."""
        return self._so_far(self.state.losses)

    def failures(self) -> list[tuple[int, float] | None]:
        """Waits for the steps in flight, and returns each lane's first bad step and its loss."""
        failed = []
        for losses in self.losses:
            bad = np.flatnonzero(~np.isfinite(losses))
            failed.append((self._first + int(bad[0]) + 1, losses[bad[0]]) if bad.size else None)
        return failed

    def end_round(self, test: Any) -> list[dict[str, Any]]:
        """Scores placed data, and returns each lane's metrics for the round that has ended."""
        task, state = self._engine.learner.task, self.state
        with np.errstate(invalid="ignore"):
            columns = {"train_loss": self.losses.mean(axis=1)}
        if task.loss is None:
            columns["train_accuracy"] = self._so_far(state.accuracies).mean(axis=1)
        columns |= self._engine.score(state, test)
        place = {"epoch": self._first // self._round + 1, "step": self.step}
        clock = {"train_seconds": self.seconds / self._engine.lanes}
        self._first, self.seconds = self.step, 0.0
        return [
            place | {name: float(column[lane]) for name, column in columns.items()} | clock
            for lane in range(self._engine.lanes)
        ]

    def _so_far(self, values: jax.Array) -> np.ndarray:
        return np.array(cluster.local(values), ndmin=2)[:, : self.step - self._first]
