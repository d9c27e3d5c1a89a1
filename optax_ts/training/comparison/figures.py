"""A comparison's pictures."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from optax_ts.training.comparison import tuning
from optax_ts.training.comparison.trials import Trial


def curves(finals: dict[str, list[Trial]]) -> Figure:
    """Draws each optimizer's mean by epoch, in a band from its lowest seed to its highest."""
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    lines: dict[str, Artist] = {}
    panels = {"train_loss": "log", "validation_loss": "log", "validation_accuracy": "linear"}
    for axes, (measure, scale) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for i, (name, runs) in enumerate(finals.items()):
            if seeds := [getattr(trial, measure) for trial in runs if not trial.diverged]:
                epochs, colour = np.arange(1, len(seeds[0]) + 1), f"C{i}"
                (lines[name],) = axes.plot(epochs, np.mean(seeds, 0), ".-", ms=3, color=colour)
                band = np.min(seeds, 0), np.max(seeds, 0)
                axes.fill_between(epochs, *band, color=colour, alpha=0.15, linewidth=0)
        axes.set(xlabel="epoch", title=measure.replace("_", " "), yscale=scale)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
    return _with_legend(figure, lines)


def rates(grids: dict[str, list[Trial]]) -> Figure:
    """Draws validation accuracy against the rate. A ring marks a winner, a cross a divergence."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, lines = figure.subplots(), {}
    for i, (name, grid) in enumerate(grids.items()):
        accuracies = [np.nan if trial.diverged else trial.merit[0] for trial in grid]
        (lines[name],) = axes.plot([trial.rate for trial in grid], accuracies, f"C{i}.-")
        winner = tuning.best(grid)
        axes.plot(winner.rate, accuracies[grid.index(winner)], f"C{i}o", ms=10, mfc="none")
        lost = [trial.rate for trial in grid if trial.diverged]
        axes.plot(lost, [0.03] * len(lost), f"C{i}x", transform=axes.get_xaxis_transform())
    axes.set(xscale="log", xlabel="learning rate", ylabel="validation accuracy")
    axes.grid(alpha=0.3)
    return _with_legend(figure, lines)


def _with_legend(figure: Figure, lines: dict) -> Figure:
    legend = figure.legend(lines.values(), [""] * len(lines), loc="outside lower center", ncols=4)
    for text, name in zip(legend.get_texts(), lines, strict=True):
        text.set(text=name, parse_math=False)
    return figure
