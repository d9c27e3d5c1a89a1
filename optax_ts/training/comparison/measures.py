"""From trials to figures: means, confidence intervals and paired differences."""

import math
import statistics
from collections.abc import Mapping, Sequence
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

    A loss that changes by the same factor every round has 0, however steeply it falls or rises.
    """
    if trial.diverged or len(trial.validation_loss) < 3 or min(trial.validation_loss) < 0:
        return None
    bends = np.diff(np.log(np.maximum(trial.validation_loss, 1e-30)), n=2)
    return float(np.sqrt(np.mean(bends**2)))


def by_length(trials: Sequence[Trial], full: int) -> dict[int, list[float]]:
    """Returns each seed's final validation loss, for each length. Divergence gives infinity."""
    losses: dict[int, list[float]] = {}
    for trial in sorted(trials, key=lambda trial: trial.seed):
        loss = math.inf if trial.diverged else trial.validation_loss[-1]
        losses.setdefault(trial.steps or full, []).append(loss)
    return losses


def step_ratio(
    ours: Mapping[int, Sequence[float]], rival: Mapping[int, Sequence[float]]
) -> dict[str, Any]:
    """Returns the rival's steps over ours to reach one loss, given the results of `by_length`.

    That loss is the higher of the two final ones, and the other side's length for it is
    interpolated between its finished runs. The ratio is only a `bound` if even the shortest of
    those gets there. `low` and `high` are its range over single seeds.
    """
    lengths = sorted(ours, reverse=True)
    table = np.array([[side[length] for length in lengths] for side in (ours, rival)])

    def ratio(losses: np.ndarray) -> float:
        losses = np.minimum(losses, 1e300)
        losses = np.log(losses) if (losses > 0).all() else losses
        ahead = int(losses[1, 0] < losses[0, 0])
        # A longer run that does worse, as by overfitting, is not credited to a shorter one.
        ladder, goal = np.maximum.accumulate(losses[ahead]), losses[1 - ahead, 0]
        needed = (
            np.exp(np.interp(goal, ladder, np.log(lengths))) if goal > ladder[0] else lengths[0]
        )
        return float((lengths[0] / needed) ** (-1 if ahead else 1))

    value, seeds = ratio(table.mean(axis=2)), list(map(ratio, np.moveaxis(table, 2, 0)))
    bound = math.isclose(max(value, 1 / value), lengths[0] / lengths[-1])
    return {"ratio": value, "bound": bound, "low": min(seeds), "high": max(seeds)}


def summarize(
    tuned: dict[str, list[Trial]],
    finals: dict[str, list[Trial]],
    *,
    round_steps: int,
    total_steps: int,
    figures: Sequence[str],
    chance: float | None,
    target: float | None,
) -> dict[str, Any]:
    """Returns each optimizer's figures, its differences from the first, and their ranking.

    Args:
        tuned: The trials of tuning.
        finals: The runs on fresh seeds.
        round_steps: The steps between two scores.
        total_steps: The length of a run.
        figures: The names of what the task reports beside the loss.
        chance: The accuracy of guessing. If there is one, accuracy decides, and otherwise loss.
        target: The validation accuracy, or else loss, to time.
    """
    sign = 1 if chance else -1  # That of the first part of a trial's merit.
    if target is None:
        ends = [[max(t.merit[0], 0) if chance else t.merit[0] for t in r] for r in finals.values()]
        top = max(map(statistics.fmean, ends))
        target = float(f"{sign * (top - 0.02 * abs(top)):.4g}") if math.isfinite(top) else None
    rows: dict[str, dict[str, Any]] = {}
    for name, runs in finals.items():
        by_seed = {
            "test_loss": [t.test_loss for t in runs],
            "roughness": list(map(roughness, runs)),
        }
        for figure in figures:
            # Leaving out a run that diverged would flatter its optimizer.
            by_seed[f"test_{figure}"] = [
                chance if figure == "accuracy" and t.diverged else getattr(t, f"test_{figure}")
                for t in runs
            ]
        reached = [t.seconds[:n] for t in runs if (n := _rounds_to_reach(t, target, sign))]
        best = tuning.best(tuned[name]) if tuned[name] else None
        score = None if best is None or best.diverged else sign * best.merit[0]
        rows[name] = {
            "learning_rate": runs[0].rate,
            "numbers": dict(runs[0].numbers),
            f"tuned_validation_{'accuracy' if chance else 'loss'}": score,
            "rate_on_edge": tuning.on_edge(tuned[name]),
            "tuning_trials": len(tuned[name]),
            "tuning_seconds": sum(sum(trial.seconds) for trial in tuned[name]),
            "diverged_trials": sum(trial.diverged for trial in tuned[name]),
            "diverged_seeds": sum(trial.diverged for trial in runs),
            **{measure: estimate(values) for measure, values in by_seed.items()},
            "seeds_at_target": len(reached),
            "steps_to_target": _mean([min(len(r) * round_steps, total_steps) for r in reached]),
            "seconds_to_target": _mean([sum(rounds) for rounds in reached]),
            "by_seed": by_seed,
        }
    reference, *rivals = rows
    for name in rivals:
        rows[name]["minus_reference"] = {
            measure: difference(values, rows[reference]["by_seed"][measure])
            for measure, values in rows[name]["by_seed"].items()
        }
    measure = "test_accuracy" if chance else "test_loss"
    means = {
        name: (row[measure] or {"mean": -sign * math.inf})["mean"] for name, row in rows.items()
    }
    ranking = sorted(rows, key=lambda name: -sign * means[name])
    return {
        "reference": reference,
        "target": target,
        "measure": measure,
        "ranking": ranking,
        "conclusion": _conclusion(rows, ranking, measure),
        "optimizers": rows,
    }


def _conclusion(rows: dict[str, dict[str, Any]], ranking: list[str], measure: str) -> str:
    """Names the winner, and those that it cannot be told from."""
    winner, *rest = ranking
    seeds = rows[winner]["by_seed"][measure]
    if rows[winner]["diverged_seeds"] == len(seeds) or not rows[winner][measure]:
        return "No optimizer learned anything: the best of them diverged on every seed."
    mean = rows[winner][measure]["mean"]
    figure = f"accuracy of {mean:.2%}" if measure == "test_accuracy" else f"loss of {mean:.4g}"
    if not rest:
        return f"{winner} reaches a test {figure}."
    gaps = {name: difference(seeds, rows[name]["by_seed"][measure]) for name in rest}
    level = [name for name, gap in gaps.items() if not gap or gap["verdict"] == "within noise"]
    lead = (
        f"but its lead over {', '.join(level)} is within noise" if level else "by more than noise"
    )
    return f"{winner} wins with a test {figure}, {lead}."


def _rounds_to_reach(trial: Trial, target: float | None, sign: int) -> int | None:
    values = enumerate(trial.validation_accuracy if sign > 0 else trial.validation_loss, start=1)
    return next((n for n, x in values if target is not None and sign * x >= sign * target), None)


def _mean(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None
