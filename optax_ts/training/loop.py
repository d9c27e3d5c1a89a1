"""The epochs of one run: compiled steps on the devices, watched from the host."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from optax_ts.training.data import Examples
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner, State

_FEWEST_STEPS = 4


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


class Diverged(UserError):
    """The loss stopped being finite."""


class Loop:
    """Takes a state through its epochs. Making one compiles everything, so that no clock sees it.

    Attributes:
        state: The current state. Each step donates the one before.
        step: The number of steps taken.
        seconds: The time spent in the steps of the current epoch.
    """

    def __init__(
        self,
        learner: Learner,
        optimizer_at: Callable[[jax.Array], optax.GradientTransformation],
        state: State,
        train: Examples,
        test: Examples,
        seconds: float = 0.0,
    ) -> None:
        self.state, self.step, self.seconds = state, int(state.step), seconds
        self._train, self._test, self._learner = train, test, learner

        def compiled(function: Callable, *example: Any, **options: Any) -> Any:
            jitted = jax.jit(function, out_shardings=state.step.sharding, **options)
            return jitted.lower(*example).compile()

        self._shuffle = compiled(learner.shuffle, state.key, state.step)
        order = self._shuffle(state.key, state.step)

        def advance(
            state: State, train: Examples, order: jax.Array, rate: Any, count: Any
        ) -> State:
            def one(_: Any, state: State) -> State:
                return learner.step(optimizer_at(rate), state, train, order)

            # A GPU would ask the host about a loop of unknown length at every turn.
            return jax.lax.fori_loop(0, count, one, state) if _on_cpu() else one(0, state)

        self._advance = compiled(
            advance, state, train, order, self._scalar(1.0), 1, donate_argnums=0
        )
        self._score = compiled(learner.score, state.params, state.others, test)
        self._stride = _FEWEST_STEPS if _on_cpu() else 1

    def steps(self, rate: float) -> Iterator[int]:
        """Takes the steps that are left of the current epoch, yielding the count as it grows.

        A CPU takes about a second's steps in each call, because every call faults in its scratch
        memory anew. An accelerator is handed the whole epoch before anything is read back.
        """
        first = self.step - self.step % self._learner.steps_per_epoch
        last = first + self._learner.steps_per_epoch
        begun = time.perf_counter() - self.seconds
        order = self._shuffle(self.state.key, self.state.step)
        on_device = self._scalar(rate)
        while self.step < last:
            count = min(self._stride, last - self.step)
            self.state = self._advance(self.state, self._train, order, on_device, count)
            self.step += count
            if _on_cpu() or self.step == last:
                self._check_losses(first)
            self.seconds = time.perf_counter() - begun
            if _on_cpu() and jax.process_count() == 1:  # Processes must all make the same calls.
                self._stride = max(_FEWEST_STEPS, int((self.step - first) / self.seconds))
            yield self.step

    def try_steps(self, rate: float, count: int) -> State:
        """Returns a copy of the state after some steps. The run is not affected."""
        state = jax.tree.map(jax.numpy.copy, self.state)
        order = self._shuffle(state.key, state.step)
        for _ in range(count):
            state = self._advance(state, self._train, order, self._scalar(rate), 1)
        return state

    def check(self) -> None:
        """Waits for the steps in flight, and raises `Diverged` if a loss was not finite."""
        begun = time.perf_counter()
        self._check_losses(self.step - self.step % self._learner.steps_per_epoch)
        self.seconds += time.perf_counter() - begun

    def end_epoch(self) -> dict[str, Any]:
        """Scores the test set and returns the metrics of the epoch that has just ended."""
        loss, hits = map(float, self._score(self.state.params, self.state.others, self._test))
        if not np.isfinite(loss):
            raise Diverged(f"The test loss is {loss} after step {self.step}.")
        seconds, self.seconds = self.seconds, 0.0
        return {
            "epoch": self.step // self._learner.steps_per_epoch,
            "step": self.step,
            "train_loss": float(np.array(self.state.losses).mean()),
            "train_accuracy": float(np.array(self.state.accuracies).mean()),
            "test_loss": loss,
            "test_accuracy": hits / self._test.size,
            "train_seconds": seconds,
        }

    def _scalar(self, value: float) -> jax.Array:
        return jax.device_put(np.float32(value), self.state.step.sharding)

    def _check_losses(self, first: int) -> None:
        losses = np.array(self.state.losses)
        if (bad := np.flatnonzero(~np.isfinite(losses))).size:
            raise Diverged(f"The training loss is {losses[bad[0]]} at step {first + bad[0] + 1}.")


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into an event, so that the run can save before it stops.

    Several processes could not agree on a step to stop at, so there the signals act at once.
    """
    asked = threading.Event()
    can_defer = threading.current_thread() is threading.main_thread() and jax.process_count() == 1

    def handle(*_: Any) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if can_defer else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
