"""One check for each option, whether it comes from the command, from Python or from config.json."""

import difflib
import math
import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from optax_ts.training import catalogue
from optax_ts.training.errors import UserError

# Above what one machine can train, so that a slip of the keyboard is refused and not attempted.
_MAX_WIDTH = 8
_MAX_EPOCHS = 100_000
_MAX_SEED = _MAX_STEPS = 2_000_000_000  # With the seeds that follow it, it must fit 32 bits.
_MAX_RUNS = 100  # Of tuning trials and of seeds; studies use 3 to 20.

CHOICES: dict[str, Collection[str]] = {
    "dataset": catalogue.DATASETS,
    "model": catalogue.MODELS,
    "optimizer": catalogue.OPTIMIZERS,
    "precision": ("auto", "float32", "bfloat16"),
    "schedule": catalogue.SCHEDULES,
    "study": ("paper", "causes", "suite"),
    "scale": ("full", "reduced"),
}


def choose(option: str, name: Any, names: Collection[str]) -> str:
    """Returns the listed spelling of `name`, or refuses it."""
    spelt = str(name).strip().lower().replace("_", "-")
    if spelt in names:
        return spelt
    close = difflib.get_close_matches(spelt, names, n=1, cutoff=0.7)
    hint = f"Did you mean {close[0]}?" if close else f"Choose from {', '.join(names)}."
    raise UserError(f"`{option}={name}` is not known. {hint}")


def real(option: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns a number of any type as a float, if it is finite and within [low, high]."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise UserError(f"`{option}={value}` is not a number.") from None
    if not (low <= number <= high and math.isfinite(number)):
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise UserError(f"`{option}={value}` is impossible. Give a finite value {allowed}.")
    return number


def whole(option: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """As `real`, for a whole number."""
    if not (number := real(option, value, low, high)).is_integer():
        raise UserError(f"`{option}={value}` is not a whole number.")
    return int(number)


def _switch(option: str, value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0"):
        raise UserError(f"`{option}={value}` is neither true nor false.")
    return word in ("true", "1")


def _rate(option: str, value: Any) -> float | str:
    if str(value).strip().lower() == "auto":
        return "auto"
    try:
        return real(option, value, math.ulp(0))
    except UserError:
        raise UserError(
            f"`{option}={value}` is impossible. Give a number above 0, or auto."
        ) from None


def _size_or_share(option: str, value: Any) -> float:
    return number if 0 < (number := real(option, value)) < 1 else whole(option, value)


def _path(option: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"`{option}={value}` is not a path.")
    return Path(os.path.expanduser(value))  # noqa: PTH111, as pathlib refuses a name like ~draft.


def _out(option: str, value: Any) -> Path:
    path = _path(option, value)
    # TensorStore, under Orbax, takes a backslash for a separator, and would write somewhere else.
    if "\\" in path.resolve().as_posix():
        raise UserError(f"{path.resolve()} has a backslash. Write `{option}` with / in its place.")
    return path


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    **{option: partial(choose, names=names) for option, names in CHOICES.items()},
    **dict.fromkeys(["batch_size", "train_size", "test_size", "devices", "num_processes"], whole),
    **dict.fromkeys(["pretrained", "resume", "step_ratio", "tensorboard", "diagnose"], _switch),
    "augment": lambda option, x: x if x == "alternating" else _switch(option, x),
    **dict.fromkeys(["data", "data_dir", "start_from", "run"], _path),
    "out": _out,
    "width": partial(real, low=0.01, high=_MAX_WIDTH),
    "image_size": partial(whole, low=8, high=1024),
    "epochs": partial(whole, high=_MAX_EPOCHS),
    "steps": partial(whole, high=_MAX_STEPS),
    "seed": partial(whole, low=0, high=_MAX_SEED),
    "learning_rate": _rate,
    # JSON has no infinity.
    "checkpoint_seconds": lambda option, x: real(option, 1e30 if x == math.inf else x, 0),
    "process_id": partial(whole, low=0),
    "trials": partial(whole, low=3, high=_MAX_RUNS),
    "seeds": partial(whole, low=2, high=_MAX_RUNS),
    "spacing": partial(real, low=1.1, high=100),
    "validation_size": _size_or_share,
    "label_smoothing": partial(real, low=0, high=0.9),
    "target": real,
    "minutes": real,
}


def check(option: str, value: Any) -> Any:
    """Returns a value in its option's own type, or refuses it. None stays None."""
    return value if value is None or option not in _CHECKS else _CHECKS[option](option, value)
