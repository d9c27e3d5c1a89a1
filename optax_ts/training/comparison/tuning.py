"""The search for each optimizer's rate and other numbers, with the same count of trials for all."""

import math
from collections.abc import Callable, Mapping, Sequence

from optax_ts.training.comparison.trials import Trial
from optax_ts.training.optimizers import Contender

_FINEST = 1.45  # Two rates whose ratio is below this count as neighbours, with none between.

Choices = Mapping[str, Sequence[float]]


def tune(
    run: Callable[[list[Trial]], list[Trial]],
    contenders: Mapping[str, Contender],
    *,
    seed: int,
    trials: int,
    points: int,
    spacing: float,
    at_once: int = 1,
    extra_rounds: int = 6,
) -> dict[str, list[Trial]]:
    """Returns each optimizer's trials, which are none for one that is not tuned.

    Each starts with a grid of `points` rates around its centre. It spends the rest of its `trials`
    on the neighbours of its best, `at_once` at a time. Then, while any has its best rate on an
    edge, all get one more trial.
    """
    factors = [spacing ** (i - (points - 1) / 2) for i in range(points)]
    done: dict[str, list[Trial]] = {name: [] for name in contenders}

    def go_on(name: str, count: int) -> None:
        done[name] += run(_neighbours(done[name], contenders[name].choices, spacing)[:count])

    for name, entry in contenders.items():
        if (centre := entry.learning_rate) is not None:
            numbers = entry.first_numbers
            done[name] = run(
                [Trial(name, _tidy(centre * x), seed, numbers=numbers) for x in factors]
            )
            while len(done[name]) < trials:
                go_on(name, min(at_once, trials - len(done[name])))
    for _ in range(extra_rounds):
        if any(map(on_edge, done.values())):
            for name in filter(done.get, done):
                go_on(name, 1)
    return done


def best(trials: list[Trial]) -> Trial:
    """Returns the winning trial. If all have diverged, that is the one with the lowest rate."""
    return max(sorted(trials, key=_rate), key=lambda trial: trial.merit)


def on_edge(trials: list[Trial]) -> bool:
    """Says whether a better rate may lie outside those that were tried."""
    rates = list(map(_rate, trials))
    return bool(trials) and best(trials).rate in (min(rates), max(rates))


def _neighbours(trials: list[Trial], choices: Choices, spacing: float) -> list[Trial]:
    """Returns untried trials that differ from the best in one number, the most promising first."""
    top, tried = best(trials), {trial.key for trial in trials}
    rates, rate = sorted(set(map(_rate, trials))), _rate(top)
    place = rates.index(rate)

    def at(rate: float, **numbers: float) -> Trial:
        return Trial(top.optimizer, _tidy(rate), top.seed, numbers={**top.numbers, **numbers})

    def merit_at(rate: float) -> tuple[float, ...]:
        return max(trial.merit for trial in trials if trial.rate == rate)

    # The wider of the two gaps comes first; if they are alike, the more promising.
    beside = sorted(
        (other for other in rates[max(place - 1, 0) : place + 2] if other != rate),
        key=lambda other: (round(abs(math.log(other / rate)), 1), merit_at(other)),
        reverse=True,
    )
    beyond = [at(rate * (spacing if place else 1 / spacing))] if on_edge(trials) else []
    between = [at(math.sqrt(rate * other)) for other in beside]

    # Each move has the number of times that its value has been tried, under other numbers.
    moves = []
    for name, values in choices.items():
        ladder = sorted(set(values))
        rung = ladder.index(top.numbers[name])
        for value in ladder[max(rung - 1, 0) : rung + 2]:
            moves.append((sum(t.numbers[name] == value for t in trials), at(rate, **{name: value})))
    for other, middle in zip(beside, between, strict=True):
        wide = not choices or max(other / rate, rate / other) > _FINEST**2
        moves.append((0, middle) if wide else (sum(t.rate == other for t in trials), at(other)))
    ranked = [trial for _, trial in sorted(moves, key=lambda move: move[0])]
    # Three digits hold only so many rates, so there is always one past the highest to fall back on.
    everything = [*beyond, *ranked, *between, at(rates[-1] * spacing)]
    return list({trial.key: trial for trial in everything if trial.key not in tried}.values())


def _rate(trial: Trial) -> float:
    return trial.rate or 0.0


def _tidy(rate: float) -> float:
    return float(f"{rate:.3g}")
