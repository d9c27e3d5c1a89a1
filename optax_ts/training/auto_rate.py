"""`--learning-rate auto`: a rate from the network's curvature."""

from flax import nnx

from optax_ts import presets, stability
from optax_ts.training.data import Examples
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner, variables

# On the networks here, this many Hessian-vector products come within a tenth of the eigenvalue.
_PRODUCTS = 8


def suggest(
    learner: Learner, model: nnx.Module, train: Examples, weights: presets.Weights
) -> float:
    """Returns a starting rate, to three digits, for a method with these starting weights."""
    params, others = variables(model)
    batch = train.batch(slice(learner.batch_size))
    curvature = stability.sharpness(
        lambda *arguments: learner.loss(*arguments)[0],
        params,
        others,
        *batch,
        max_products=_PRODUCTS,
    )
    if curvature <= 0:
        raise UserError("The loss has no curvature to go by. Give --learning-rate as a number.")
    return float(f"{stability.suggest_learning_rate(curvature, **weights):.3g}")
