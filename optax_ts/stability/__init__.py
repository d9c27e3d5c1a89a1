"""Know before training whether the weights and the learning rate will hold."""

from optax_ts.stability.curvature import sharpness
from optax_ts.stability.limits import (
    convergence_rate,
    is_stable,
    max_learning_rate,
    min_learning_rate,
)

__all__ = ["convergence_rate", "is_stable", "max_learning_rate", "min_learning_rate", "sharpness"]
