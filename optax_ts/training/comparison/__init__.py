"""A fair comparison of optimizers: equal tuning on validation data, then fresh seeds."""

from optax_ts.training.comparison.protocol import compare
from optax_ts.training.comparison.trials import OutOfTime
from optax_ts.training.optimizers import Contender, RunLength

__all__ = ["Contender", "OutOfTime", "RunLength", "compare"]
