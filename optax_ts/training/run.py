"""One training run, from its configuration to the files in its folder."""

import contextlib
import dataclasses
import math
import shlex
import time
from pathlib import Path
from typing import Any

import jax
import optax
from flax import nnx
from jax.typing import ArrayLike
from rich.console import Console
from rich.progress import Progress

from optax_ts.training import auto_rate, checkpoints, cluster, data, folder, results, task
from optax_ts.training.config import TrainConfig, essentials
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner, variables
from optax_ts.training.loop import Diverged, Loop, deferred_interrupts
from optax_ts.training.optimizers import OPTIMIZERS, RunLength, default_rate

_GUESSING_LOSS = 0.99 * math.log(10)


def train(config: TrainConfig) -> dict[str, Any]:
    """Trains as `optax-ts train` does, and returns what it writes to summary.json.

    Raises:
        UserError: An option, the data or the folder is wrong, or the loss stopped being finite.
        KeyboardInterrupt: The run was asked to stop, and can be resumed.
    """
    config = config.resolved()
    if config.coordinator is not None:
        cluster.join(config.coordinator, config.num_processes, config.process_id)
    with contextlib.ExitStack() as held:
        return _Run(task.with_precision(config), held).finish()


class _Run:
    """A run that has been checked, has claimed its folder and has read its checkpoint, if any."""

    def __init__(self, config: TrainConfig, held: contextlib.ExitStack) -> None:
        assert config.epochs is not None
        assert config.batch_size is not None
        self.console = Console(
            markup=False,
            emoji=False,
            highlight=False,
            soft_wrap=True,
            quiet=not cluster.is_leader(),
        )
        sharding = cluster.batch_sharding(config.batch_size, config.devices)
        self.train_set, self.test_set = task.load_data(config)
        self.config = config
        if config.learning_rate is None:
            rate = default_rate(config, config.optimizer, self.train_set.size)
            self.config = dataclasses.replace(config, learning_rate=rate)
        model = task.make_model(config, config.seed)
        self.learner = Learner(
            model, self.train_set.size, config.batch_size, augment=config.augment, sharding=sharding
        )
        self.length = RunLength(config.epochs, self.learner.steps_per_epoch)
        if isinstance(self.config.learning_rate, int | float) and not config.resume:
            try:  # Training traces the rate, which hides it from the optimizer's own checks.
                OPTIMIZERS[config.optimizer].build(self.config.learning_rate, self.length)
            except ValueError as error:
                raise UserError(str(error)) from error
        self.size = sum(leaf.size for leaf in jax.tree.leaves(variables(model)[0]))

        checksum = data.fingerprint(self.train_set, self.test_set)
        settings = essentials(self.config) | {"data_checksum": checksum}
        if not cluster.all_agree(settings):
            raise UserError("The processes differ in their options or data. Start them all alike.")
        self.out, saved = cluster.from_leader(lambda: self._open_folder(settings, held))
        self.console.print(
            f"Compiling {config.model} ({self.size:,} weights, {config.precision}) "
            f"for {sharding.num_devices} x {jax.local_devices()[0].device_kind}"
        )
        self.loop = self._compile(model, saved, sharding.update(spec=jax.P()))
        self.rate = saved.progress["learning_rate"] if saved else self._starting_rate()
        self.history: list[results.Metrics] = saved.progress["history"] if saved else []
        self.console.print(f"{config.optimizer} on {config.dataset}, at a rate of {self.rate:.3g}")
        self.saved_at, self.saved_step = -math.inf, self.loop.step
        if config.resume:
            found = "Resuming" if saved else f"{self.out} has no checkpoint. Starting"
            self.console.print(f"{found} at step {self.loop.step}")

    def finish(self) -> dict[str, Any]:
        """Runs the remaining epochs and writes the results."""
        try:
            self._run_epochs()
        except Diverged as error:
            kept = f" The checkpoint of step {self.saved_step} is kept in {self.out}."
            raise Diverged(
                f"{error} Start a new run with a lower --learning-rate than {self.rate:.3g}."
                + (kept if self.saved_step else "")
            ) from None
        last, seconds = self.history[-1], sum(row["train_seconds"] for row in self.history)
        speed = self.length.total_steps * self.learner.batch_size / seconds
        summary = {
            "format_version": folder.FORMAT_VERSION,
            **{
                key: getattr(self.config, key)
                for key in ("dataset", "model", "optimizer", "epochs")
            },
            "learning_rate": self.rate,
            "parameters": self.size,
            "train_size": self.train_set.size,
            "test_size": self.test_set.size,
            **{key: value for key, value in last.items() if key.endswith(("loss", "accuracy"))},
            "train_seconds": seconds,
            "images_per_second": speed,
        }
        cluster.from_leader(
            lambda: results.write_final(self.out, self.loop.state, self.history, summary)
        )
        self.console.print(
            f"Test accuracy {last['test_accuracy']:.2%}, {speed:,.0f} images a second. "
            f"Results are in {self.out}"
        )
        if last["train_loss"] > _GUESSING_LOSS and self.length.total_steps >= 100:
            self.console.print("The network has learned nothing. Try another --learning-rate.")
        return summary

    def _open_folder(
        self, settings: dict[str, Any], held: contextlib.ExitStack
    ) -> tuple[Path, checkpoints.Checkpoint | None]:
        config = self.config
        out = config.out or folder.new_folder(f"{config.dataset}-{config.model}")
        extra = {
            "data_dir": config.data_dir and str(config.data_dir.expanduser().absolute()),
            "devices": config.devices,
            "checkpoint_seconds": config.checkpoint_seconds,
        }
        held.enter_context(folder.claim(out, "train", settings, resume=config.resume, extra=extra))
        return out, checkpoints.restore(out) if config.resume else None

    def _starting_rate(self) -> float:
        if isinstance(self.config.learning_rate, int | float):
            return self.config.learning_rate
        weights = OPTIMIZERS[self.config.optimizer].weights
        assert weights is not None
        return auto_rate.suggest(self.loop, self.learner, self.train_set, weights)

    def _compile(
        self, model: nnx.Module, saved: checkpoints.Checkpoint | None, everywhere: jax.NamedSharding
    ) -> Loop:
        def optimizer_at(rate: ArrayLike) -> optax.GradientTransformation:
            return OPTIMIZERS[self.config.optimizer].build(rate, self.length)

        start = jax.jit(self.learner.start, static_argnums=0)
        state = start(optimizer_at(0.0), *variables(model), self.config.seed)
        if saved:
            state = checkpoints.from_arrays(saved.arrays, state)
        placed = cluster.replicate((state, self.train_set, self.test_set), everywhere)
        seconds = saved.progress["epoch_seconds"] if saved else 0.0
        return Loop(self.learner, optimizer_at, *placed, seconds)

    def _run_epochs(self) -> None:
        loop, total = self.loop, self.length.total_steps
        cluster.from_leader(lambda: results.restart_metrics(self.out, self.history))
        bar = Progress(console=self.console, transient=True, disable=not self.console.is_terminal)
        with deferred_interrupts() as asked_to_stop, bar:
            row = bar.add_task("training", total=total, completed=loop.step)
            while loop.step < total and not asked_to_stop.is_set():
                for step in loop.steps(self.rate):
                    bar.update(row, completed=step)
                    if asked_to_stop.is_set():
                        loop.check()
                        break
                if loop.step % self.length.steps_per_epoch == 0:
                    metrics = loop.end_epoch()
                    self.history.append(metrics)
                    cluster.from_leader(self._record_epoch)
            if loop.step < total:
                go_on = shlex.join(["optax-ts", "train", "--resume", "--out", str(self.out)])
                if loop.step > self.saved_step:
                    self._save()
                self.console.print(f"Stopped after step {loop.step}. To go on: {go_on}")
                raise KeyboardInterrupt

    def _record_epoch(self) -> None:
        metrics, epochs = self.history[-1], self.length.epochs
        results.append_metrics(self.out, metrics)
        due = time.monotonic() - self.saved_at >= self.config.checkpoint_seconds
        if due or metrics["epoch"] == epochs:
            self._save()
        self.console.print(
            f"epoch {metrics['epoch']:>{len(str(epochs))}}/{epochs}  "
            f"train loss {metrics['train_loss']:.4f}  test accuracy {metrics['test_accuracy']:.2%}"
        )

    def _save(self) -> None:
        progress = {
            "learning_rate": self.rate,
            "history": self.history,
            "epoch_seconds": self.loop.seconds,
        }
        content = checkpoints.Checkpoint(checkpoints.to_arrays(self.loop.state), progress)
        checkpoints.save(self.out, self.loop.step, content)
        self.saved_at, self.saved_step = time.monotonic(), self.loop.step
