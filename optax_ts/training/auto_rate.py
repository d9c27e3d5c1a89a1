"""The automatic rate: a rate from the network's curvature."""

import math
from typing import Any

import jax

from optax_ts import stability
from optax_ts.training import cluster, data
from optax_ts.training.engine import Engine, Loop
from optax_ts.training.errors import UserError
from optax_ts.training.learner import State

# On the networks here, this many Hessian-vector products come within a tenth of the eigenvalue.
_PRODUCTS = 6
_STEPS = 10
_CALIBRATION = 1.5  # From benchmarks/auto_rate.py.


def suggest(loop: Loop, engine: Engine, coefficients: tuple[float, float, float]) -> float:
    """Returns a starting rate, to three digits, for a first rho0, sigma0 and sigma1.

    The starting sharpness alone misleads: long steps sharpen a shallow network several times over,
    and flatten a deep one. So a copy takes a few, and the mean of before and after sets the rate.
    """
    rule: dict[str, Any] = dict(zip(("rho0", "sigma0", "sigma1"), coefficients, strict=True))
    learner, train, key = engine.learner, engine.learner.task.train, jax.random.key(0)
    batch = train(key) if callable(train) else data.take(train, slice(learner.batch_size))

    def loss(*arguments: Any) -> jax.Array:
        return learner.loss(*arguments)[0]

    def sharpness(state: State) -> float:
        params, others = cluster.local((state.params, state.others))
        try:
            return stability.sharpness(loss, params, others, batch, key, max_products=_PRODUCTS)
        except ValueError:  # The steps overflowed.
            return math.nan

    before = cluster.from_leader(lambda: sharpness(loop.state))
    if not before > 0:
        raise UserError("The loss has no curvature to go by. Give `learning_rate` as a number.")
    bold = min(
        5 * float(stability.suggest_learning_rate(before, **rule)),
        0.9 * float(stability.max_learning_rate(before, **rule)),
    )
    moved = loop.try_steps([{"learning_rate": bold}], _STEPS)
    after = cluster.from_leader(lambda: sharpness(moved))
    # A copy that has blown up or died must not drag the rate with it.
    change = min(max(after / before, 0.1), 10) if after > 0 else 10
    curvature = before * math.sqrt(change)
    return float(f"{_CALIBRATION * stability.suggest_learning_rate(curvature, **rule):.3g}")
