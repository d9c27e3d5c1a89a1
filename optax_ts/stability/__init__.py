"""Find out why a run diverged, and which rates and coefficients will hold."""

from optax_ts.stability.bouncing import ReflectionState, track_reflection
from optax_ts.stability.conditions import Report, check_conditions
from optax_ts.stability.curvature import sharpness
from optax_ts.stability.design import Setting, fastest_setting, stable_setting
from optax_ts.stability.diagnosis import diagnose
from optax_ts.stability.findings import Diagnosis
from optax_ts.stability.lattice import step_down, step_up
from optax_ts.stability.limits import (
    convergence_rate,
    is_stable,
    max_learning_rate,
    min_learning_rate,
)
from optax_ts.stability.plots import (
    plot_convergence_rate,
    plot_frequency_response,
    plot_poles,
    plot_region,
    plot_triangle,
)
from optax_ts.stability.schedule import ScheduleReport, check_schedule
from optax_ts.stability.suggestion import suggest_learning_rate

__all__ = [
    "Diagnosis",
    "ReflectionState",
    "Report",
    "ScheduleReport",
    "Setting",
    "check_conditions",
    "check_schedule",
    "convergence_rate",
    "diagnose",
    "fastest_setting",
    "is_stable",
    "max_learning_rate",
    "min_learning_rate",
    "plot_convergence_rate",
    "plot_frequency_response",
    "plot_poles",
    "plot_region",
    "plot_triangle",
    "sharpness",
    "stable_setting",
    "step_down",
    "step_up",
    "suggest_learning_rate",
    "track_reflection",
]
