"""A comparison's summary as text: for a terminal and for a spreadsheet."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from optax_ts.training.comparison.trials import Trial


def line(trial: Trial) -> str:
    """Describes a finished trial."""
    start = f"{trial.optimizer}, rate {trial.rate:g}, seed {trial.seed}:"
    if trial.diverged:
        return f"{start} diverged in epoch {len(trial.seconds) + 1}"
    test = "" if trial.test_accuracy is None else f", test {trial.test_accuracy:.2%}"
    return f"{start} validation {trial.validation_accuracy[-1]:.2%}{test}"


def plus_minus(estimate: dict[str, Any] | None, scale: float = 1, style: str = ".2f") -> str:
    """Writes a mean and half of its interval."""
    if estimate is None:
        return "-"
    mean, margin = scale * estimate["mean"], scale * (estimate["high"] - estimate["mean"])
    return f"{mean:{style}} ± {margin:{style.lstrip('+')}}"


def terminal(summary: dict[str, Any]) -> Group:
    """Returns two tables that each fit 80 columns, and any warnings."""
    seeds, reference = summary["settings"]["seeds"], summary["reference"]
    quality = Table("optimizer", "rate", "test %", "difference", "", box=box.SIMPLE_HEAD)
    cost = Table(
        "optimizer", "steps", "seconds", "seeds", "state kB", "roughness", box=box.SIMPLE_HEAD
    )
    notes = [
        f"Means over {seeds} seeds, with 95% intervals.",
        f"Differences are from {reference}, paired by seed.",
        f"Steps and seconds are to {summary['target']:.1%} on validation, where it was reached.",
    ]
    for name, row in summary["optimizers"].items():
        gap = row.get("minus_reference", {}).get("test_accuracy")
        quality.add_row(
            Text(name),
            f"{row['learning_rate']:g}",
            plus_minus(row["test_accuracy"], 100),
            plus_minus(gap, 100, "+.2f"),
            gap["verdict"] if gap else "",
        )
        reached = row["seeds_at_target"]
        cost.add_row(
            Text(name),
            f"{row['steps_to_target']:,.0f}" if reached else "-",
            f"{row['seconds_to_target']:.2f}" if reached else "-",
            f"{reached}/{seeds}",
            f"{row['state_bytes'] / 1000:,.0f}",
            plus_minus(row["roughness"], style=".3f"),
        )
        if row["rate_on_edge"]:
            notes.append(f"The best rate of {name} is still on the edge of its grid.")
        if row["diverged_seeds"]:
            notes.append(
                f"{name} diverged on {row['diverged_seeds']} seeds, which count as guessing."
            )
    return Group(quality, cost, *map(Text, notes))


def spreadsheet(summary: dict[str, Any]) -> bytes:
    """Returns CSV with a row for each optimizer."""
    rows = [
        {"optimizer": _as_text(name), **dict(_flatten(row))}
        for name, row in summary["optimizers"].items()
    ]
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _flatten(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}_")
        elif value is not None and not isinstance(value, list):
            yield prefix + key, float(f"{value:.6g}") if isinstance(value, float) else value


def _as_text(name: str) -> str:
    """Keeps a spreadsheet from taking a name for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
