"""One training run, from its configuration to the files in its folder."""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from rich.console import Console
from rich.progress import Progress

from optax_ts.training import (
    auto_rate,
    catalogue,
    checkpoints,
    cluster,
    data,
    folder,
    interrupts,
    plan,
    results,
    resuming,
)
from optax_ts.training.config import TrainConfig
from optax_ts.training.engine import Loop
from optax_ts.training.errors import Stopped, UserError
from optax_ts.training.memory import within_memory
from optax_ts.training.results import Metrics
from optax_ts.training.task import Task

__all__ = ["Task", "train"]

# Several processes must wait for their devices to agree on stopping, so they ask only this often.
_STEPS_BETWEEN_VOTES = 16


class Diverged(UserError):
    """The loss stopped being finite."""


@within_memory()
def train(
    config: TrainConfig,
    task: Task | None = None,
    *,
    optimizer: Any = None,
    callback: Callable[[Metrics], object] | None = None,
) -> dict[str, Any]:
    """Trains as `optax-ts train` does, and returns what it writes to summary.json.

    Args:
        config: The options of the command.
        task: A model, data and loss of your own, in place of a data set and a network.
        optimizer: In place of `config.optimizer`, anything that `compare` takes for one.
        callback: Is given each line of metrics.jsonl, as a dictionary, when it has been written.

    Raises:
        UserError: An option, the data or the folder is wrong, or the loss stopped being finite.
        KeyboardInterrupt: The run was asked to stop, and can be resumed.
    """
    config = config.checked()
    if config.coordinator is not None:
        cluster.join(config.coordinator, config.num_processes, config.process_id)
    planned, quiet = plan.make(config, task, optimizer), not cluster.is_leader()
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=quiet)
    with contextlib.ExitStack() as held:
        found = resuming.Found(*cluster.from_leader(lambda: resuming.open_folder(planned, held)))
        if found.summary is not None:
            console.print(f"{found.out} is finished. A new run can go further from its weights.")
            return found.summary
        run, listeners = _Run(planned, found, console), [callback] if callback else []
        del found  # It may hold a copy of the whole state.
        cluster.from_leader(lambda: results.restart_metrics(run.out, run.history))
        if config.tensorboard and cluster.is_leader():
            listeners.append(held.enter_context(results.tensorboard(run.out, run.history)))
        run.take_rounds(listeners)
        return run.finish()


class _Run:
    """A run under way. Making one compiles its step and settles its rate."""

    def __init__(self, planned: plan.Plan, found: resuming.Found, console: Console) -> None:
        self.config, self.settings, program, self.test, self.images = planned
        self.out, self.console, engine = Path(found.out), console, program.engine
        self.learner, seed, settings = engine.learner, self.config.seed, self.settings
        precision = f", {settings['precision']}" if settings["model"] else ""
        console.print(
            f"Compiling {settings['model'] or 'the model'} ({self.learner.weight_count:,} weights"
            f"{precision}) for {engine.devices} x {jax.local_devices()[0].device_kind}"
        )
        progress = found.progress or {}
        self.rate: Any = progress.get("learning_rate", settings["learning_rate"])
        if found.arrays is not None:
            state = engine.place(checkpoints.from_arrays(found.arrays, program.blank))
        else:
            variables = self.learner.variables(seed)
            if found.weights is not None:
                variables = results.variables_from(found.weights, variables)
            state = program.start(self._setting(), [seed], [variables])
        total = self.learner.length.total_steps
        self.loop = Loop(program, state, total, progress.get("epoch_seconds", 0.0))
        cluster.wait_for_all()
        self.history: list[Metrics] = progress.get("history", [])
        self.saved_at, self.saved_step = -math.inf, self.loop.step
        coefficients = catalogue.OPTIMIZERS[self.config.optimizer].coefficients
        if self.rate == "auto" and coefficients:
            self.rate = auto_rate.suggest(self.loop, engine, coefficients)
        on = f" on {settings['dataset']}" if settings["dataset"] else ""
        at = f", at a rate of {self.rate:.3g}" if self.rate else ""
        console.print(f"{settings['optimizer'] or 'Your optimizer'}{on}{at}")
        if self.config.resume:
            begin = "Resuming" if progress else f"{self.out} has no checkpoint. Starting"
            console.print(f"{begin} at step {self.loop.step}")

    def _setting(self) -> list[dict[str, float]]:
        return [{"learning_rate": self.rate if isinstance(self.rate, float) else 0}]

    def take_rounds(self, listeners: list[Callable[[Metrics], object]]) -> None:
        """Trains to the end, unless it diverges or is asked to stop."""
        loop, total = self.loop, self.learner.length.total_steps
        bar = Progress(console=self.console, transient=True, disable=not self.console.is_terminal)
        with interrupts.deferred() as asked_to_stop, bar:
            row = bar.add_task("training", total=total, completed=loop.step)
            while not (loop.finished or cluster.anyone(asked_to_stop.is_set())):
                voted = loop.step
                for step in loop.steps(self._setting()):
                    bar.update(row, completed=step)
                    if jax.process_count() == 1 or step - voted >= _STEPS_BETWEEN_VOTES:
                        voted = step
                        if cluster.anyone(asked_to_stop.is_set()):
                            break
                if failure := loop.failures()[0]:
                    raise self._diverged(f"training loss is {failure[1]} at step {failure[0]}")
                if loop.at_end_of_round:
                    self._end_round()
                    for listener in listeners:
                        listener(dict(self.history[-1]))
            if not loop.finished:
                cluster.from_leader(lambda: self._save() if loop.step > self.saved_step else None)
                self.console.print(f"Stopped after step {loop.step}. {self.out} can be resumed.")
                raise Stopped(self.out)

    def finish(self) -> dict[str, Any]:
        """Writes the results."""
        learner, last = self.learner, self.history[-1]
        seconds = sum(row["train_seconds"] for row in self.history)
        speed = last["step"] * learner.batch_size / seconds if learner.size else None
        summary = {
            "format_version": folder.FORMAT_VERSION,
            **{key: self.settings[key] for key in ("dataset", "model", "optimizer", "epochs")},
            "steps": last["step"],
            "learning_rate": self.rate,
            "parameters": learner.weight_count,
            "train_size": learner.size or None,
            "test_size": data.size(learner.task.test) or None,
            **{key: value for key, value in last.items() if key.startswith(("train_", "test_"))},
            "train_seconds": seconds,
            "images_per_second": speed,
            **self.images,
        }
        cluster.from_leader(
            lambda: results.write_final(self.out, self.loop.state, self.history, summary)
        )
        pace = f", {speed:,.0f} {'images' if self.images else 'examples'} a second" if speed else ""
        self.console.print(f"{_outcome(last).capitalize()}{pace}. Results are in {self.out}")
        guessing = 0.99 * math.log(len(self.images["classes"])) if self.images else math.inf
        if last["train_loss"] > guessing and last["step"] >= 100:
            self.console.print("The network has learned nothing. Try another learning rate.")
        return summary

    def _diverged(self, symptom: str) -> Diverged:
        than = f" than {self.rate:.3g}" if self.rate else ""
        kept = f" The checkpoint of step {self.saved_step} is kept in {self.out}."
        return Diverged(
            f"The {symptom}. Start a new run with a lower `learning_rate`{than}."
            + (kept if self.saved_step else "")
        )

    def _end_round(self) -> None:
        (metrics,) = self.loop.end_round(self.test)
        if not math.isfinite(metrics["test_loss"]):
            raise self._diverged(f"test loss is {metrics['test_loss']} after step {self.loop.step}")
        self.history.append({k: v if math.isfinite(v) else None for k, v in metrics.items()})
        cluster.from_leader(self._record_round)
        epochs = self.settings["epochs"]
        unit, total = ("epoch", epochs) if epochs else ("step", self.settings["steps"])
        self.console.print(
            f"{unit} {metrics[unit]:>{len(str(total))}}/{total}  "
            f"train loss {metrics['train_loss']:#.4g}  {_outcome(metrics)}"
        )

    def _record_round(self) -> None:
        results.append_metrics(self.out, self.history[-1])
        if self.loop.finished or time.monotonic() - self.saved_at >= self.config.checkpoint_seconds:
            self._save()

    def _save(self) -> None:
        progress = {
            "settings": self.settings,
            "learning_rate": self.rate,
            "history": self.history,
            "epoch_seconds": self.loop.seconds,
        }
        content = checkpoints.Checkpoint(checkpoints.to_arrays(self.loop.state), progress)
        checkpoints.save(self.out, self.loop.step, content)
        self.saved_at, self.saved_step = time.monotonic(), self.loop.step


def _outcome(metrics: Metrics) -> str:
    if "test_accuracy" in metrics:
        return f"test accuracy {metrics['test_accuracy']:.2%}"
    metric = "" if metrics.get("test_metric") is None else f"  metric {metrics['test_metric']:#.4g}"
    return f"test loss {metrics['test_loss']:#.4g}{metric}"
