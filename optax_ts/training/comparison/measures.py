"""From trials to figures: means, confidence intervals and paired differences."""

import statistics
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from scipy.special import stdtrit

from optax_ts.training.comparison import tuning
from optax_ts.training.comparison.trials import Trial


class Estimate(TypedDict):
    """A mean over seeds, with its 95% confidence interval."""

    mean: float
    low: float
    high: float


def estimate(values: Sequence[float | None]) -> Estimate | None:
    """Returns Student's interval for the values that exist, or None if fewer than two do."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return None
    mean = statistics.fmean(known)
    margin = float(stdtrit(len(known) - 1, 0.975)) * statistics.stdev(known) / len(known) ** 0.5
    return Estimate(mean=mean, low=mean - margin, high=mean + margin)


def difference(
    left: Sequence[float | None], right: Sequence[float | None]
) -> dict[str, Any] | None:
    """Returns `left - right`, paired by seed, with a verdict: higher, lower or within noise."""
    pairs = zip(left, right, strict=True)
    gap = estimate([a - b for a, b in pairs if a is not None and b is not None])
    if gap is None:
        return None
    verdict = "higher" if gap["low"] > 0 else "lower" if gap["high"] < 0 else "within noise"
    return {**gap, "verdict": verdict}


def roughness(trial: Trial) -> float | None:
    """Returns the root mean square of the second differences of the log validation loss.

    A loss that changes by the same factor every epoch has 0, however steeply it falls or rises.
    """
    if trial.diverged or len(trial.validation_loss) < 3:
        return None
    bends = np.diff(np.log(np.maximum(trial.validation_loss, 1e-30)), n=2)
    return float(np.sqrt(np.mean(bends**2)))


def summarize(
    grids: dict[str, list[Trial]],
    finals: dict[str, list[Trial]],
    *,
    steps_per_epoch: int,
    chance: float,
    target: float | None,
) -> dict[str, Any]:
    """Returns the figures for each optimizer, and its differences from the first."""
    if target is None:
        ends = [[max(trial.merit[0], 0) for trial in runs] for runs in finals.values()]
        target = round(0.98 * max(map(statistics.fmean, ends)), 4)
    rows: dict[str, dict[str, Any]] = {}
    for name, runs in finals.items():
        # Leaving out a run that diverged would flatter its optimizer.
        accuracies = [chance if trial.diverged else trial.test_accuracy for trial in runs]
        bends = [roughness(trial) for trial in runs]
        reached = [t.seconds[:n] for t in runs if (n := _epochs_to_reach(t, target))]
        best = tuning.best(grids[name])
        rows[name] = {
            "learning_rate": best.rate,
            "tuned_validation_accuracy": None if best.diverged else best.merit[0],
            "rate_on_edge": tuning.on_edge(grids[name]),
            "tuning_trials": len(grids[name]),
            "diverged_trials": sum(trial.diverged for trial in grids[name]),
            "diverged_seeds": sum(trial.diverged for trial in runs),
            "test_accuracy": estimate(accuracies),
            "roughness": estimate(bends),
            "seeds_at_target": len(reached),
            "steps_to_target": _mean([len(epochs) * steps_per_epoch for epochs in reached]),
            "seconds_to_target": _mean([sum(epochs) for epochs in reached]),
            "by_seed": {"test_accuracy": accuracies, "roughness": bends},
        }
    reference, *rivals = rows
    for name in rivals:
        rows[name]["minus_reference"] = {
            measure: difference(values, rows[reference]["by_seed"][measure])
            for measure, values in rows[name]["by_seed"].items()
        }
    return {"reference": reference, "target": target, "optimizers": rows}


def _epochs_to_reach(trial: Trial, target: float) -> int | None:
    accuracies = enumerate(trial.validation_accuracy, start=1)
    return next((epoch for epoch, accuracy in accuracies if accuracy >= target), None)


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None
