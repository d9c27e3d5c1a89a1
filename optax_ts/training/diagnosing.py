"""`stability.diagnose` on the states of a run: as it goes, and after it has diverged."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from optax_ts import _leaves, stability
from optax_ts.training import cluster
from optax_ts.training.engine import Program, Setting
from optax_ts.training.learner import State

# A product costs about four steps, so a run is diagnosed with few products, and not too often.
_FIRST_PRODUCTS, _LATER_PRODUCTS = 12, 8
_STEPS_BETWEEN, _FEWEST_POINTS = 700, 4
# A loss has blown up once it is above the run's first by this many times that one's size.
_BLOW_UP = 5


def _init(optimizer_at: Any, setting: Setting, params: Any) -> Any:
    return optimizer_at(setting).init(params)


def _update(optimizer_at: Any, setting: Setting, *arguments: Any, **extra_args: Any) -> Any:
    return optax.with_extra_args_support(optimizer_at(setting)).update(*arguments, **extra_args)


class Examiner:
    """Diagnoses the states of one program, with one compilation."""

    def __init__(self, program: Program) -> None:
        self._program, self._engine, self._learner = program, program.engine, program.engine.learner
        self._previous: stability.Diagnosis | None = None  # Only the leader has one.
        self._batch: Any = None

    def report(
        self, state: State, setting: Setting, batch: Any, **options: Any
    ) -> stability.Diagnosis:
        """Takes a batch from `Engine.next_batch`. One process can call it alone."""
        params, others, own = cluster.local((state.params, state.others, state.optimizer))
        # As a pytree, so that its setting is traced, and another needs no compilation.
        given = self._program.optimizer_at, self._program.lay([setting])
        optimizer = optax.GradientTransformationExtraArgs(
            jax.tree_util.Partial(_init, *given), jax.tree_util.Partial(_update, *given)
        )
        loss = self._learner.mere_loss
        try:
            return stability.diagnose(loss, params, optimizer, own, others, *batch, **options)
        except Exception as error:  # It must neither end a healthy run nor hide a divergence.
            cause = str(error).partition("\n")[0]
            return stability.Diagnosis(obstacle=f"probing it failed ({cause})")

    def figures(self, state: State, setting: Setting, step: int) -> dict[str, float]:
        """Returns the reflection coefficients after a round, and after some rounds the ratio."""
        found = _leaves.named(jax.device_get(cluster.local(state.watched.reflection)))
        figures = {f"reflection_{name}": round(float(x), 3) for name, x in found.items()}
        total = self._learner.length.total_steps
        points = max(total // _STEPS_BETWEEN, _FEWEST_POINTS)
        before = (step - 1) // self._learner.round_steps * self._learner.round_steps
        # The rate may be 0 after the last step, so that point is taken only for want of another.
        if (step == total and self._batch) or step * points // total == before * points // total:
            return figures
        self._batch = self._batch or self._engine.next_batch(state)  # So that a change is real.

        def measure() -> dict[str, float]:
            products = _LATER_PRODUCTS if self._previous else _FIRST_PRODUCTS
            options: Any = {"max_products": products, "previous": self._previous}
            report = self._previous = self.report(state, setting, self._batch, **options)
            if report.overshoot is not None:
                return {"stability_overshoot": report.overshoot}
            return {"stability_ratio": report.ratio} if math.isfinite(report.ratio) else {}

        return cluster.from_leader(measure) | figures

    def explain(
        self, state: State, setting: Setting, share: float, usual_rate: float | None
    ) -> "Explanation":
        """Diagnoses a state of a run that has diverged.

        Args:
            state: That state.
            setting: The run's. Its rate is 0 if the optimizer has its own.
            share: The share of that rate that a warm-up had reached.
            usual_rate: The optimizer's default.
        """
        batch, rate = self._engine.next_batch(state), setting["learning_rate"]

        def explanation() -> tuple:
            report = self.report(state, setting, batch, learning_rate=share * rate or None)
            place = report.not_finite[0] if report.not_finite else ""
            return str(report), _advice(report, rate, usual_rate), place

        return Explanation(*cluster.from_leader(explanation))


class Explanation(NamedTuple):
    """A report's text, advice in one line, and the place that is not finite, if any."""

    text: str
    advice: str
    not_finite: str


def _advice(report: stability.Diagnosis, rate: float, usual_rate: float | None) -> str:
    found = str(report).splitlines()[0]
    if math.isinf(report.ratio) or (report.not_finite and report.not_finite[0] == "the data"):
        return found
    if report.layers:
        layer = next(iter(report.layers)) or "the weights"
        found = f"At the last good step, the curvature was highest in {layer}."
        if report.ratio > 0:
            found = f"At the last good step, {layer} was at {report.ratio:.3g} times its limit."
        if report.stable:
            found += " That leaves noise or a wild batch as the cause."
    if not rate:
        return f"{found} Start a new run at {1 / np.nanmax([3, 2 * report.ratio]):.2g} of the rate."
    lower = usual_rate if usual_rate and usual_rate < rate / 2 else rate / 3
    lower = min(lower, (report.edge_rate or math.inf) / 2)
    return f"{found} Start a new run at a learning rate of {lower:.2g}."


class Onset:
    """Remembers where a blow-up began, from which the run has not recovered.

    Attributes:
        steps: The numbers of steps taken when the loss had last not doubled, and when it had blown
            up; or None.
    """

    def __init__(self) -> None:
        self.steps: tuple[int, int] | None = None
        self._first: float | None = None

    def see(self, losses: np.ndarray, step: int, history: list[dict[str, Any]]) -> None:
        """Takes the losses up to `step` of a round that is not yet in the history."""
        if not losses.size:
            return
        if self._first is None:
            self._first = history[0]["train_loss"] if history else float(losses[0])
        before = step - len(losses)
        first, usual = self._first, history[-1]["train_loss"] if history else self._first
        losses = losses[: np.append(np.isfinite(losses), False).argmin() + 1]
        blown = ~(losses <= first + _BLOW_UP * abs(first))
        if (recovered := np.flatnonzero(losses < first - abs(first) / 10)).size:
            self.steps, blown[: recovered[-1]] = None, False
        if blown.any() and self.steps is None:
            good = np.flatnonzero(losses[: blown.argmax()] <= usual + abs(usual))
            self.steps = before + int(max(good, default=0)), before + int(blown.argmax())
