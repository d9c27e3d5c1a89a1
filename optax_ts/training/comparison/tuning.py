"""The search for each optimizer's rate, with the same number of trials for all."""

import math
from collections.abc import Callable, Mapping

from optax_ts.training.comparison.trials import Trial

_MOST_EXTRA_ROUNDS = 6


def tune(
    run: Callable[[str, list[float]], list[Trial]],
    centres: Mapping[str, float],
    points: int,
    spacing: float,
) -> dict[str, list[Trial]]:
    """Returns each optimizer's trials in order of rate.

    Each starts with a grid of `points` rates around its centre. While any has its best rate on an
    edge, all get one more trial: beyond that edge, or else beside their best.
    """
    factors = [spacing ** (i - (points - 1) / 2) for i in range(points)]
    grids = {
        name: run(name, [_tidy(centre * factor) for factor in factors])
        for name, centre in centres.items()
    }
    for _ in range(_MOST_EXTRA_ROUNDS):
        if not any(map(on_edge, grids.values())):
            break
        for name, grid in grids.items():
            grid.extend(run(name, [_tidy(_next_rate(grid, spacing))]))
            grid.sort(key=lambda trial: trial.rate)
    return grids


def best(grid: list[Trial]) -> Trial:
    """Returns the winning trial. If all have diverged, that is the one with the lowest rate."""
    return max(grid, key=lambda trial: trial.merit)


def on_edge(grid: list[Trial]) -> bool:
    """Says whether a better rate may lie outside the grid."""
    return best(grid) in (grid[0], grid[-1])


def _next_rate(grid: list[Trial], spacing: float) -> float:
    i = grid.index(best(grid))
    if on_edge(grid):
        return grid[i].rate * (spacing if i else 1 / spacing)
    # Halve the wider of the two gaps beside the best; if they are alike, the more promising.
    neighbour = max(
        (grid[i - 1], grid[i + 1]),
        key=lambda trial: (round(abs(math.log(trial.rate / grid[i].rate)), 1), trial.merit),
    )
    return math.sqrt(grid[i].rate * neighbour.rate)


def _tidy(rate: float) -> float:
    return float(f"{rate:.3g}")
