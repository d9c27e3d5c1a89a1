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
    checkpoints,
    cluster,
    data,
    diagnosing,
    folder,
    interrupts,
    outputs,
    plan,
    results,
    resuming,
)
from optax_ts.training.config import TrainConfig
from optax_ts.training.engine import Loop, Setting
from optax_ts.training.errors import Stopped, UserError
from optax_ts.training.learner import State
from optax_ts.training.memory import within_memory
from optax_ts.training.outputs import Metrics
from optax_ts.training.task import Task

__all__ = ["Task", "train"]

# Several processes must wait for their devices to agree on stopping, so they ask only this often.
_STEPS_BETWEEN_VOTES = 16
_MOST_REPEATED_SECONDS = 60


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
        cluster.from_leader(lambda: outputs.restart_metrics(run.out, run.history))
        if config.tensorboard and cluster.is_leader():
            listeners.append(held.enter_context(outputs.tensorboard(run.out, run.history)))
        run.take_rounds(listeners)
        return run.finish()


class _Run:
    """A run under way. Making one compiles its step and settles its rate."""

    def __init__(self, planned: plan.Plan, found: resuming.Found, console: Console) -> None:
        self.config, self.settings, self.program, self.test, self.images, _ = self.plan = planned
        self.out, self.console, engine = Path(found.out), console, self.program.engine
        self.learner, settings = engine.learner, self.settings
        precision = f", {settings['precision']}" if settings["model"] else ""
        console.print(
            f"Compiling {settings['model'] or 'the model'} ({self.learner.weight_count:,} weights"
            f"{precision}) for {engine.devices} x {jax.local_devices()[0].device_kind}"
        )
        progress = found.progress or {}
        self.rate: Any = progress.get("learning_rate", settings["learning_rate"])
        self.first_weights, total = found.weights, self.learner.length.total_steps
        if self.rate == "auto":
            self.rate = auto_rate.choose(self.program, self._first_state, planned.usual_rate or 0)
        state = self._restored(found.arrays)
        self.loop = Loop(self.program, state, total, progress.get("epoch_seconds", 0.0))
        self.examiner, self.onset = diagnosing.Examiner(self.program), diagnosing.Onset()
        cluster.wait_for_all()
        self.history: list[Metrics] = progress.get("history", [])
        self.saved_at, self.saved_step = -math.inf, self.loop.step
        on = f" on {settings['dataset']}" if settings["dataset"] else ""
        at = f", at a rate of {self.rate:.3g}" if self.rate else ""
        console.print(f"{settings['optimizer'] or 'Your optimizer'}{on}{at}")
        if self.config.resume:
            begin = "Resuming" if progress else f"{self.out} has no checkpoint. Starting"
            console.print(f"{begin} at step {self.loop.step}")

    def _setting(self) -> list[Setting]:
        setting = {"learning_rate": self.rate or 0}
        if self.settings["learning_rate"] == "auto":
            setting["steps"] = self.learner.length.total_steps
        return [setting]

    def _first_state(self, setting: Setting) -> State:
        variables = self.learner.variables(self.config.seed)
        if self.first_weights is not None:
            variables = results.variables_from(self.first_weights, variables)
        return self.program.start([setting], [self.config.seed], [variables])

    def _restored(self, arrays: dict[str, Any] | None) -> State:
        """Returns the state of a checkpoint, or the first one if there is none."""
        if arrays is None:
            return self._first_state(self._setting()[0])
        state = checkpoints.from_arrays(arrays, self.program.blank._replace(watched=None))
        watched = self.learner.watcher and self.learner.watcher.init(state.params)
        return self.program.engine.place(state._replace(watched=watched))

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
                self.onset.see(loop.losses[0], loop.step, self.history)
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
        averaged = ""
        if learner.task.augment == "alternating" and learner.task.loss is None:
            scores = self.program.engine.score(self.loop.state, self.test, averaged=True)
            summary["averaged_test_accuracy"] = accuracy = float(scores["test_accuracy"][0])
            averaged = f" ({accuracy:.2%} averaged over flips and shifts)"
        cluster.from_leader(
            lambda: outputs.write_final(self.out, self.loop.state, self.history, summary)
        )
        pace = f", {speed:,.0f} {'images' if self.images else 'examples'} a second" if speed else ""
        outcome = _outcome(last).capitalize() + averaged
        self.console.print(f"{outcome}{pace}. Results are in {self.out}")
        guessing = 0.99 * math.log(len(self.images["classes"])) if self.images else math.inf
        if last["train_loss"] > guessing and last["step"] >= 100:
            blew_up = self.onset.steps is not None
            advice = self._advice() if blew_up else "Try another learning rate."
            self.console.print(f"The network has learned nothing. {advice}")
        return summary

    def _diverged(self, symptom: str) -> Diverged:
        cluster.from_leader(lambda: outputs.write_diagnosis(self.out, self.history))
        kept = f" The checkpoint of step {self.saved_step} is kept in {self.out}."
        return Diverged(f"The {symptom}. {self._advice()}" + (kept if self.saved_step else ""))

    def _advice(self) -> str:
        """Repeats the run up to its last good step, and prints a diagnosis of that."""
        good, bad = self.onset.steps or (self.loop.step - 1, self.loop.step)
        # If the checkpoint came too late, a run that went wrong early is repeated from its start.
        seconds = sum(row["train_seconds"] for row in self.history if row["step"] <= good)
        knows_start = self.first_weights is not None or not self.config.start_from
        afresh = self.saved_step > good and seconds < _MOST_REPEATED_SECONDS and knows_start
        if self.saved_step > good and not afresh:
            return f"The loss blew up at step {bad + 1}, before the checkpoint. Try a lower rate."
        self.console.print(f"Going back to the last good step, which is step {good + 1}")
        for array in jax.tree.leaves(self.loop.state):  # Its memory is needed.
            array.delete()
        saved = cluster.from_leader(lambda: None if afresh else checkpoints.restore(self.out))
        state, found = self._restored(saved and saved[0]), []
        for step in good, bad:
            loop = Loop(self.program, state, step)
            loop.unscored(self._setting())
            given = self._setting()[0], self.plan.warmth(step), self.plan.usual_rate
            found.append(self.examiner.explain(state := loop.state, *given))
        # One bad example spoils a step that follows a perfectly good one.
        text, advice, _ = found[found[1].not_finite == "the data"]
        self.console.print(text)
        return advice

    def _end_round(self) -> None:
        (metrics,) = self.loop.end_round(self.test)
        if not math.isfinite(metrics["test_loss"]):
            raise self._diverged(f"test loss is {metrics['test_loss']} after step {self.loop.step}")
        if self.config.diagnose:
            metrics |= self.examiner.figures(self.loop.state, self._setting()[0], self.loop.step)
        self.history.append({k: v if math.isfinite(v) else None for k, v in metrics.items()})
        cluster.from_leader(self._record_round)
        epochs = self.settings["epochs"]
        unit, total = ("epoch", epochs) if epochs else ("step", self.settings["steps"])
        self.console.print(
            f"{unit} {metrics[unit]:>{len(str(total))}}/{total}  "
            f"train loss {metrics['train_loss']:#.4g}  {_outcome(metrics)}"
            + (f"  ratio {metrics['stability_ratio']:.2f}" if "stability_ratio" in metrics else "")
        )

    def _record_round(self) -> None:
        outputs.append_metrics(self.out, self.history[-1])
        if self.loop.finished or time.monotonic() - self.saved_at >= self.config.checkpoint_seconds:
            self._save()

    def _save(self) -> None:
        progress = {
            "settings": self.settings,
            "learning_rate": self.rate,
            "history": self.history,
            "epoch_seconds": self.loop.seconds,
        }
        arrays = checkpoints.to_arrays(self.loop.state._replace(watched=None))
        content = checkpoints.Checkpoint(arrays, progress)
        checkpoints.save(self.out, self.loop.step, content)
        self.saved_at, self.saved_step = time.monotonic(), self.loop.step


def _outcome(metrics: Metrics) -> str:
    if "test_accuracy" in metrics:
        return f"test accuracy {metrics['test_accuracy']:.2%}"
    metric = "" if metrics.get("test_metric") is None else f"  metric {metrics['test_metric']:#.4g}"
    return f"test loss {metrics['test_loss']:#.4g}{metric}"
