"""`--learning-rate auto`: a rate from the network's curvature."""

import functools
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
_ROUNDS = 6
_STEPS_A_ROUND = 10


def suggest(loop: Loop, learner: Learner, train: Examples, weights: presets.Weights) -> float:
    """Returns a starting rate, to three digits, for a method with these starting weights.

    A deep network starts far sharper than it trains, and a few long steps shed that. So a copy
    takes such steps for as long as they flatten it, and the lowest sharpness sets the rate.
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
            return float("inf")

    state = jax.tree.map(jax.numpy.copy, loop.state)
    lowest = cluster.from_leader(functools.partial(sharpness, state))
    if not 0 < lowest < float("inf"):
        raise UserError("The loss has no curvature to go by. Give --learning-rate as a number.")
    for _ in range(_ROUNDS):
        bold = min(
            5 * float(stability.suggest_learning_rate(lowest, **rule)),
            0.9 * float(stability.max_learning_rate(lowest, **rule)),
        )
        state = loop.try_steps(state, bold, _STEPS_A_ROUND)
        curvature = cluster.from_leader(functools.partial(sharpness, state))
        if not 0 < curvature < 0.75 * lowest:
            break
        lowest = curvature
    return float(f"{stability.suggest_learning_rate(lowest, **rule):.3g}")
