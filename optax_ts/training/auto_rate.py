"""The automatic rate: the limit of stability bounds it, and short trial runs choose below that."""

import functools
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
_SPACING, _MOST_MOVES = 2.5, 8
# A whole run does best at this share of a trial's best rate. From benchmarks/auto_rate.py.
_HORIZON = 0.5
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
        """Returns the sharpest step over its limit, a fifth of the way into a trial.

        The first steps change the curvature severalfold, and give Adam its preconditioner.
        """
        setting = {"learning_rate": rate, "steps": self.steps}
        loop = Loop(self.program, self.start(setting), self.steps // 5)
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
    total = program.engine.learner.length.total_steps
    steps = min(max(round(total * _TRIAL_SHARE), _SHORTEST), _LONGEST, total)
    trials, horizon = _Trials(program, start, steps), max(_HORIZON, steps / total)
    limit = _limit(trials, guess)
    centre, best = limit / _SPACING if limit < math.inf else guess / horizon, 0
    score = functools.cache(lambda rung: trials.score(centre * _SPACING**rung))

    def may_rise() -> bool:
        return horizon * centre * _SPACING**best < limit

    for _ in range(_MOST_MOVES):
        if may_rise() and score(best + 1) < score(best):
            best += 1
        elif score(best - 1) < score(best) or score(best) == math.inf:
            best -= 1
        else:
            break
    if score(best) == math.inf:
        raise UserError("Every trial diverged. Give `learning_rate` as a number, to see why.")
    shift = _vertex(*map(score, (best - 1, best, best + 1))) if may_rise() else 0
    return float(f"{min(horizon * centre * _SPACING ** (best + shift), limit):.3g}")


def _limit(trials: _Trials, rate: float) -> float:
    """Returns the rate at the edge of stability, or infinity if the optimizer has none."""
    for _ in range(6):
        if not (ratio := trials.ratio(rate)) > 0:
            break
        if 0.01 < ratio < 3:
            return rate / ratio
        # A network that has blown up, or has hardly moved, says little of its limit.
        rate /= min(max(3 * ratio, 0.01), 100)
    return math.inf


def _vertex(low: float, middle: float, high: float) -> float:
    """Returns where a parabola through the scores at -1, 0 and 1 is lowest, within half a rung."""
    if math.isinf(high):
        return -0.5
    bend = low - 2 * middle + high
    return float(np.clip((low - high) / (2 * bend), -0.5, 0.5)) if 0 < bend < math.inf else 0.0
