"""The stochastic two-step optimizer for Optax."""

from optax_ts import presets, schedules, stability
from optax_ts._compact import ScaleByTwoStepState, compact_two_step, scale_by_two_step
from optax_ts._stochastic import stochastic_two_step
from optax_ts._two_step import TwoStepState, two_step

__all__ = [
    "ScaleByTwoStepState",
    "TwoStepState",
    "compact_two_step",
    "presets",
    "scale_by_two_step",
    "schedules",
    "stability",
    "stochastic_two_step",
    "two_step",
]
