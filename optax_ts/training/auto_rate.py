"""`--learning-rate auto`: a rate from the network's curvature."""

import math
from typing import Any

import jax

from optax_ts import presets, stability
from optax_ts.training import cluster
from optax_ts.training.data import Examples
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner, State
from optax_ts.training.loop import Loop

# On the networks here, this many Hessian-vector products come within a tenth of the eigenvalue.
_PRODUCTS = 6
_STEPS = 10
_CALIBRATION = 1.5  # From benchmarks/auto_rate.py.


def suggest(loop: Loop, learner: Learner, train: Examples, weights: presets.Weights) -> float:
    """Returns a starting rate, to three digits, for a method with these starting weights.

    The starting sharpness alone misleads: long steps sharpen a shallow network several times over,
    and flatten a deep one. So a copy takes a few, and the mean of before and after sets the rate.
    """
    rule: dict[str, Any] = dict(weights)
    batch = train.batch(slice(learner.batch_size))

    def loss(*arguments: Any) -> jax.Array:
        return learner.loss(*arguments)[0]

    def sharpness(state: State) -> float:
        params, others = cluster.local((state.params, state.others))
        try:
            return stability.sharpness(loss, params, others, *batch, max_products=_PRODUCTS)
        except ValueError:  # The steps overflowed.
            return math.nan

    before = cluster.from_leader(lambda: sharpness(loop.state))
    if not before > 0:
        raise UserError("The loss has no curvature to go by. Give --learning-rate as a number.")
    bold = min(
        5 * float(stability.suggest_learning_rate(before, **rule)),
        0.9 * float(stability.max_learning_rate(before, **rule)),
    )
    moved = loop.try_steps(bold, _STEPS)
    after = cluster.from_leader(lambda: sharpness(moved))
    # A copy that has blown up or died must not drag the rate with it.
    change = min(max(after / before, 0.1), 10) if after > 0 else 10
    curvature = before * math.sqrt(change)
    return float(f"{_CALIBRATION * stability.suggest_learning_rate(curvature, **rule):.3g}")
