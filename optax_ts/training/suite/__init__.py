"""Ten small tasks to judge an optimizer on, against rivals that are tuned already."""

from optax_ts.training.suite.study import run_suite

__all__ = ["run_suite"]
