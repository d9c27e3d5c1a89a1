"""A comparison's summary as text: for a terminal and for a spreadsheet."""

import csv
import io
from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from optax_ts.training.comparison.trials import Trial


def console(*, quiet: bool = False) -> Console:
    """Returns a console that prints names as they are."""
    return Console(markup=False, emoji=False, highlight=False, force_jupyter=False, quiet=quiet)


def setting(rate: float | None, numbers: Mapping[str, float]) -> str:
    """Describes the numbers that tuning chose."""
    named = {"rate": rate, **numbers}
    return "untuned" if rate is None else ", ".join(f"{k} {v:g}" for k, v in named.items())


def line(trial: Trial) -> str:
    """Describes a finished trial."""
    length = f", {trial.steps} steps" if trial.steps else ""
    start = f"{trial.optimizer}, {setting(trial.rate, trial.numbers)}{length}, seed {trial.seed}:"
    if trial.diverged:
        return f"{start} diverged"
    if trial.validation_accuracy:
        test = "" if trial.test_accuracy is None else f", test {trial.test_accuracy:.2%}"
        return f"{start} validation {trial.validation_accuracy[-1]:.2%}{test}"
    test = "" if trial.test_loss is None else f", test loss {trial.test_loss:g}"
    return f"{start} validation loss {trial.validation_loss[-1]:g}{test}"


def times(ratio: dict[str, Any]) -> str:
    """Writes a ratio of steps, with its range over the seeds."""
    side = "" if not ratio["bound"] else "≥ " if ratio["ratio"] > 1 else "≤ "
    return f"{side}{ratio['ratio']:.2f} ({ratio['low']:.2f}-{ratio['high']:.2f})"


def table(*columns: str) -> Table:
    """Returns a table that never cuts a name or a figure short."""
    return Table(*(Column(name, overflow="fold") for name in columns), box=box.SIMPLE_HEAD)


def plus_minus(estimate: dict[str, Any] | None, scale: float = 1, style: str = ".2f") -> str:
    """Writes a mean and half of its interval."""
    if estimate is None:
        return "-"
    mean, margin = scale * estimate["mean"], scale * (estimate["high"] - estimate["mean"])
    return f"{mean:{style}} ± {margin:{style.lstrip('+')}}"


def terminal(summary: dict[str, Any]) -> Group:
    """Returns the tables, best optimizer first, then any warnings and the conclusion."""
    seeds, reference = summary["settings"]["seeds"], summary["reference"]
    measure, target, rows = summary["measure"], summary["target"], summary["optimizers"]
    accuracy = measure == "test_accuracy"
    scale, style, title = (100, ".2f", "test %") if accuracy else (1, ".3g", "test loss")
    metric = ["metric"] * ("test_metric" in rows[reference])
    quality = table("optimizer", title, "difference", "", *metric)
    cost = table("optimizer", "steps", "seconds", "seeds", "state kB", "roughness")
    search = table("optimizer", "trials", "seconds", "tuned to")
    ratios = table("optimizer", "its steps over the first's, to the same loss")
    notes = [
        f"Means over {seeds} seeds, with 95% intervals.",
        f"Differences are from {reference}, paired by seed.",
    ]
    if target is not None:
        goal = f"{target:.1%}" if accuracy else f"a loss of {target:g}"
        notes.append(f"Steps and seconds are to {goal} on validation, where it was reached.")
    for name in summary["ranking"]:
        row, label = rows[name], Text(name)
        gap, reached = row.get("minus_reference", {}).get(measure), row["seeds_at_target"]
        quality.add_row(
            label,
            plus_minus(row[measure], scale, style),
            plus_minus(gap, scale, f"+{style}"),
            gap["verdict"] if gap else "",
            *(plus_minus(row["test_metric"], style=".3g") for _ in metric),
        )
        cost.add_row(
            label,
            f"{row['steps_to_target']:,.0f}" if reached else "-",
            f"{row['seconds_to_target']:.2f}" if reached else "-",
            f"{reached}/{seeds}",
            f"{row['state_bytes'] / 1000:,.0f}",
            plus_minus(row["roughness"], style=".3f"),
        )
        chosen = Text(setting(row["learning_rate"], row["numbers"]))
        search.add_row(label, str(row["tuning_trials"]), f"{row['tuning_seconds']:.1f}", chosen)
        if "step_ratio" in row:
            ratios.add_row(label, times(row["step_ratio"]))
        if row["rate_on_edge"]:
            notes.append(f"The best rate of {name} is still on the edge of its grid.")
        if count := row["diverged_seeds"]:
            notes.append(f"{name} diverged on {count} seeds, which count as if untrained.")
    shown = [part for part in (quality, cost, search, ratios) if part.row_count]
    return Group(*shown, *map(Text, [*notes, summary["conclusion"]]))


def spreadsheet(summary: dict[str, Any]) -> bytes:
    """Returns CSV with a row for each optimizer, best first."""
    rows = [
        {"optimizer": _as_text(name), **dict(_flatten(summary["optimizers"][name]))}
        for name in summary["ranking"]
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
