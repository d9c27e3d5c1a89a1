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
    """Returns the runs on fresh seeds, by family and length."""
    runs: Finals = defaultdict(lambda: defaultdict(list))
    for run in map(json.loads, log.read_text().splitlines()):
        name = run["optimizer"]
        if run["seed"]:
            runs[name if name.startswith("ours") else name.split()[0]][run["steps"]].append(run)
    return runs


def losses(runs: list[dict]) -> list[float]:
    return [math.inf if run["loss"] is None else run["loss"] for run in runs]


def cell(runs: list[dict]) -> str:
    accuracy = statistics.fmean(run["accuracy"] for run in runs)
    return f"{np.mean(losses(runs)):.3f} ± {np.std(losses(runs), ddof=1):.3f} ({accuracy:.1%})"


def fewer_steps(runs: Finals, family: str) -> tuple[str, float]:
    """Returns the rival's steps over ours at its mean loss, and a sign if that is only a bound."""
    ((steps, rival),) = runs[family].items()
    lengths = sorted(runs["ours"], reverse=True)
    # A longer run that does worse, as by overfitting, is not credited to a shorter one.
    ladder = np.maximum.accumulate([np.mean(losses(runs["ours"][n])) for n in lengths])
    goal = np.mean(losses(rival))
    sign = "< " if goal < ladder[0] else "> " if goal > ladder[-1] else ""
    return sign, steps / math.exp(np.interp(goal, ladder, np.log(lengths)))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def report(out: Path, tasks: list[str]) -> None:
    """Prints the tables of docs/results.md and draws its figure."""
    results = {task: finals(out / f"{task}.jsonl") for task in tasks}
    for task, runs in results.items():
        ratios = {name: fewer_steps(runs, name) for name in FAMILIES if name in runs}
        cells = ["{}{:.2f}".format(*ratios[name]) if name in ratios else "" for name in FAMILIES]
        if (path := out / f"{task}-costs.json").exists():
            adam, muon, ours = json.loads(path.read_text()).values()
            sign, ratio = ratios["adam"]
            cells.append(f"{sign}{ratio * adam['ms'] / ours['ms']:.2f}")
            cells += [f"{ours[cost] / muon[cost]:.2f}" for cost in ("ms", "state_bytes")]
        row(task, *cells)
    print()
    for task, runs in results.items():
        steps = max(runs["ours"])
        whole = [cell(runs[name][steps]) for name in ("adam", "muon", "ours")]
        row(task, *whole, *(cell(runs[name][steps // 2]) for name in ("ours", "ours nesterov")))
    if PICTURED.keys() <= results.keys():
        figure(results).savefig(out / "recipe.png", dpi=90)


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
