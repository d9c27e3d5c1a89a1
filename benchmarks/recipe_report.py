"""The tables and the figure of benchmarks/recipe.py."""

import json
import math
import statistics
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

FAMILIES = {
    "adam": "Adam",
    "muon": "Muon",
    "ademamix": "AdEMAMix",
    "schedule-free": "Schedule-free",
}
PICTURED = {"vgg16": "VGG16", "vit": "Vision transformer", "language": "Language model"}
Finals = dict[str, dict[int, list[dict]]]


def finals(log: Path) -> Finals:
    """Returns the runs on fresh seeds, by family and length. A family's are its tuning winner's."""
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    tuned = [run for run in lines if run["seed"] == 0 and run["loss"] is not None]
    winners = {
        run["optimizer"].split()[0]: (run["optimizer"], run["rate"])
        for run in sorted(tuned, key=lambda run: -run["loss"])
    }
    runs: Finals = defaultdict(lambda: defaultdict(list))
    for run in lines:
        name = run["optimizer"] if run["rate"] is None else run["optimizer"].split()[0]
        if run["seed"] and (
            run["rate"] is None or winners[name] == (run["optimizer"], run["rate"])
        ):
            runs[name][run["steps"]].append(run)
    return runs


def losses(runs: list[dict]) -> list[float]:
    values = [run["loss"] for run in runs]
    if len(values) < 5 or None in values:
        raise SystemExit(f"{runs[0]['optimizer']} has unfinished or diverged seeds: {values}")
    return values


def cell(runs: list[dict]) -> str:
    accuracy = statistics.fmean(run["accuracy"] for run in runs)
    return f"{np.mean(losses(runs)):.3f} ± {np.std(losses(runs), ddof=1):.3f} ({accuracy:.1%})"


def fewer_steps(runs: Finals, family: str) -> np.ndarray:
    """Returns the rival's steps over ours at its mean loss, then a 95% bootstrap interval.

    The ratio stops at those of our longest and shortest runs, so there it is only a bound.
    """
    ((steps, rival),) = runs[family].items()
    lengths = sorted(runs["ours"], reverse=True)
    table = np.array([losses(rival), *(losses(runs["ours"][n]) for n in lengths)])

    def ratio(seeds: np.ndarray) -> float:
        goal, *ladder = table[:, seeds].mean(axis=1)
        # A longer run that does worse, as by overfitting, is not credited to a shorter one.
        return steps / math.exp(np.interp(goal, np.maximum.accumulate(ladder), np.log(lengths)))

    count = table.shape[1]
    draws = [ratio(seeds) for seeds in np.random.default_rng(0).integers(count, size=(2000, count))]
    return np.array([ratio(np.arange(count)), *np.percentile(draws, [2.5, 97.5])])


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def report(out: Path, tasks: list[str]) -> None:
    """Prints the tables of docs/results.md and draws its figure."""
    results = {task: finals(out / f"{task}.jsonl") for task in tasks}
    for task, runs in results.items():
        ratios = {name: fewer_steps(runs, name) for name in FAMILIES if name in runs}
        cells = [
            "{:.2f} ({:.2f} to {:.2f})".format(*ratios[name]) if name in ratios else ""
            for name in FAMILIES
        ]
        if (path := out / f"{task}-costs.json").exists():
            adam, muon, ours = json.loads(path.read_text()).values()
            cells.append(f"{ratios['adam'][0] * adam['ms'] / ours['ms']:.2f}")
            cells += [f"{ours[cost] / muon[cost]:.2f}" for cost in ("ms", "state_bytes")]
        row(task, *cells)
    print()
    for task, runs in results.items():
        steps = max(runs["ours"])
        whole = [cell(runs[name][steps]) for name in ("adam", "muon", "ours")]
        row(task, *whole, *(cell(runs[name][steps // 2]) for name in ("ours", "ours nesterov")))
    if PICTURED.keys() <= results.keys():
        figure(results).savefig(Path(__file__).parents[1] / "docs/images/recipe.png", dpi=90)


def figure(results: dict[str, Finals]) -> Figure:
    picture = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (task, title) in zip(picture.subplots(1, 3), PICTURED.items(), strict=True):
        labels = {"ours": "Ours, untuned", "adam": "Tuned Adam", "muon": "Tuned Muon"}
        for name, label in labels.items():
            lengths = sorted(results[task][name])
            values = np.array([losses(results[task][name][n]) for n in lengths])
            means = values.mean(axis=1)
            bars = axes.errorbar(lengths, means, values.std(axis=1, ddof=1), fmt="o-", label=label)
            if name != "ours":
                axes.axhline(means[0], color=bars[0].get_color(), linestyle=":", linewidth=1)
        axes.set(title=title, xlabel="steps in the run")
    picture.axes[0].set_ylabel("final validation loss")
    picture.axes[0].legend(fontsize="small")
    return picture
