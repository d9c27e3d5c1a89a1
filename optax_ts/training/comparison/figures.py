"""A comparison's pictures."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from optax_ts.training.comparison import tuning
from optax_ts.training.comparison.trials import Trial


def curves(finals: dict[str, list[Trial]], others: list[str], unit: str) -> Figure:
    """Draws each optimizer's mean by round, in a band from its lowest seed to its highest."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    lines: dict[str, Artist] = {}
    panels = ["train_loss", "validation_loss", *(f"validation_{name}" for name in others)]
    for axes, measure in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for i, (name, runs) in enumerate(finals.items()):
            if seeds := [getattr(trial, measure) for trial in runs if not trial.diverged]:
                values = np.array(seeds, float)
                epochs, colour = np.arange(1, len(seeds[0]) + 1), f"C{i}"
                (lines[name],) = axes.plot(epochs, values.mean(0), ".-", ms=3, color=colour)
                band = values.min(0), values.max(0)
                axes.fill_between(epochs, *band, color=colour, alpha=0.15, linewidth=0)
        logarithmic = measure.endswith("loss") and 0 < axes.dataLim.y0 < np.inf
        axes.set(xlabel=unit, title=measure.replace("_", " "))
        axes.set_yscale("log" if logarithmic else "linear")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    return _with_legend(figure, lines)


def rates(tuned: dict[str, list[Trial]], measure: str) -> Figure:
    """Draws the best validation figure at each rate. A ring marks a winner, a cross divergence."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, lines = figure.subplots(), {}
    for i, (name, trials) in enumerate(tuned.items()):
        if not trials:
            continue
        ranked = sorted(trials, key=lambda trial: (trial.rate, trial.merit))
        best: dict[Any, float] = {
            t.rate: np.nan if t.diverged else getattr(t, measure)[-1] for t in ranked
        }
        (lines[name],) = axes.plot(list(best), list(best.values()), f"C{i % 10}.-")
        winner: Any = tuning.best(trials).rate
        axes.plot(winner, best[winner], f"C{i % 10}o", ms=10, mfc="none")
        lost = [rate for rate, value in best.items() if np.isnan(value)]
        axes.plot(lost, [0.03] * len(lost), f"C{i % 10}x", transform=axes.get_xaxis_transform())
    axes.set(xscale="log", xlabel="learning rate", ylabel=measure.replace("_", " "))
    if measure.endswith("loss") and 0 < axes.dataLim.y0 < np.inf:
        axes.set_yscale("log")
    axes.grid(alpha=0.3)
    return _with_legend(figure, lines)


def _with_legend(figure: Figure, lines: dict) -> Figure:
    if not lines:
        return figure
    legend = figure.legend(lines.values(), [""] * len(lines), loc="outside lower center", ncols=4)
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=name, parse_math=False)
    return figure
