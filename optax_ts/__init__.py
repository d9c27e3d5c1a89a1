"""The stochastic two-step optimizer for Optax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optax_ts import presets, schedules, stability
    from optax_ts._compact import ScaleByTwoStepState, compact_two_step, scale_by_two_step
    from optax_ts._layout import layout
    from optax_ts._migration import migrate_state
    from optax_ts._preconditioned import preconditioned_two_step, whitened_two_step
    from optax_ts._recipe import RecipeState
    from optax_ts._stochastic import stochastic_two_step
    from optax_ts._two_step import TwoStepState, two_step

__all__ = [
    "RecipeState",
    "ScaleByTwoStepState",
    "TwoStepState",
    "compact_two_step",
    "layout",
    "migrate_state",
    "preconditioned_two_step",
    "presets",
    "scale_by_two_step",
    "schedules",
    "stability",
    "stochastic_two_step",
    "two_step",
    "whitened_two_step",
]

_HOMES = {
    "RecipeState": "_recipe",
    "ScaleByTwoStepState": "_compact",
    "TwoStepState": "_two_step",
    "compact_two_step": "_compact",
    "layout": "_layout",
    "migrate_state": "_migration",
    "preconditioned_two_step": "_preconditioned",
    "scale_by_two_step": "_compact",
    "stochastic_two_step": "_stochastic",
    "two_step": "_two_step",
    "whitened_two_step": "_preconditioned",
}


def _load(name: str) -> Any:
    """Imports each name on first use, so that `optax-ts --help` does not wait for JAX."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
