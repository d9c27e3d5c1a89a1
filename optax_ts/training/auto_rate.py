"""The automatic rate: the limit of stability bounds it, and short trial runs choose below that."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from optax_ts.training import cluster
from optax_ts.training.diagnosing import Examiner
from optax_ts.training.engine import Loop, Program, Setting
from optax_ts.training.errors import UserError
from optax_ts.training.learner import State

# A trial has this share of the run's steps, within these bounds.
_TRIAL_SHARE, _SHORTEST, _LONGEST = 1 / 40, 50, 2000
_SPACING, _MOST_RUNGS = 2.5, 10
# Scores within this share of each other are level, as those of networks that have died are.
_LEVEL = 0.01
# The share of the limit that may be used.
_MARGIN = 0.9
# A whole run does best at this share of a trial's best rate. From benchmarks/auto_rate.py.
_HORIZON = 0.5
# Smaller batches than this take less still. A long run meets wild ones that a trial does not.
_SMALL_BATCH = 16
_PRODUCTS = 7


class _Trials(NamedTuple):
    """Short runs from the run's own start, each with the whole schedule in its few steps."""

    program: Program
    start: Callable[[Setting], State]
    steps: int

    def score(self, rate: float) -> float:
        """Returns the mean training loss over the last quarter of a trial."""
        setting = {"learning_rate": rate, "steps": self.steps}
        losses = Loop(self.program, self.start(setting), self.steps).unscored([setting])[0]
        late = losses[-math.ceil(self.steps / 4) :]
        return float(late.mean()) if np.isfinite(losses).all() else math.inf

    def ratio(self, rate: float) -> float:
        """Returns the sharpest step over its limit, a tenth of the way into a trial.

        The first steps change the curvature severalfold, and give Adam its preconditioner. The
        schedules are still near their highest rate there.
        """
        setting = {"learning_rate": rate, "steps": self.steps}
        loop = Loop(self.program, self.start(setting), self.steps // 10)
        loop.unscored([setting])
        batch = self.program.engine.next_batch(loop.state)

        def measure() -> float:
            found = Examiner(self.program).report(
                loop.state, setting, batch, max_products=_PRODUCTS
            )
            return math.inf if found.not_finite else found.ratio

        return cluster.from_leader(measure)


def choose(program: Program, start: Callable[[Setting], State], guess: float) -> float:
    """Returns a rate, to three digits.

    Args:
        program: The run's own steps, so that the trials compile nothing. Their setting is the
            `learning_rate` and the number of `steps`.
        start: Returns the run's first state under a setting.
        guess: The rate at which to look for the limit.
    """
    learner = program.engine.learner
    total, batch = learner.length.total_steps, learner.batch_size
    share = _HORIZON * min(batch / _SMALL_BATCH if batch < learner.size else 1, 1) ** 0.5
    steps = min(max(round(total * _TRIAL_SHARE), _SHORTEST), _LONGEST, total)
    trials, horizon = _Trials(program, start, steps), max(share, steps / total)
    limit = _limit(trials, guess)
    centre = limit if limit < math.inf else guess / horizon
    rung = _best_rung(lambda rung: trials.score(centre * _SPACING**rung))
    rate = horizon * centre * _SPACING**rung
    if rate > limit:  # A higher rate flattens a deep network, and so raises its own limit.
        limit = max(limit, _MARGIN * rate / ratio) if (ratio := trials.ratio(rate)) > 0 else limit
    return float(f"{min(rate, limit):.3g}")


def _best_rung(score: Callable[[int], float]) -> float:
    """Tries rungs outwards from 0 until the best has a worse one on each side, and interpolates."""
    scores = {rung: score(rung) for rung in (-1, 0)}
    while len(scores) < _MOST_RUNGS:
        best, low, high = min(sorted(scores), key=scores.__getitem__), min(scores), max(scores)
        if low >= best - 1 and scores[low] <= scores[best] + _LEVEL * abs(scores[best]):
            scores[low - 1] = score(low - 1)
        elif best == high:
            scores[high + 1] = score(high + 1)
        else:
            break
    best = min(sorted(scores), key=scores.__getitem__)
    if scores[best] == math.inf:
        raise UserError("Every trial diverged. Give `learning_rate` as a number, to see why.")
    return best + _vertex(*(scores.get(best + i, math.inf) for i in (-1, 0, 1)))


def _limit(trials: _Trials, rate: float) -> float:
    """Returns a rate just below the edge of stability, or infinity if the optimizer has none."""
    for _ in range(6):
        if not (ratio := trials.ratio(rate)) > 0:
            break
        if 0.01 < ratio < 3:
            return _MARGIN * rate / ratio
        # A network that has blown up, or has hardly moved, says little of its limit.
        rate /= min(max(3 * ratio, 0.01), 100)
    return math.inf


def _vertex(low: float, middle: float, high: float) -> float:
    """Returns where a parabola through the scores at -1, 0 and 1 is lowest, within half a rung."""
    if math.isinf(high):
        return -0.5
    bend = low - 2 * middle + high
    return float(np.clip((low - high) / (2 * bend), -0.5, 0.5)) if 0 < bend < math.inf else 0.0
