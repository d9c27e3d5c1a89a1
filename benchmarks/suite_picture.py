"""Draws the recipes' ratios of steps on the suite, from its summary.

    python benchmarks/suite_picture.py benchmarks/results/suite/summary.json docs/images/suite.png

A line spans the seeds, and a star marks a task that the recipes were not developed on.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from optax_ts.training import catalogue, folder

RIVALS = {"adamw": "tuned AdamW", "muon": "tuned Muon"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("summary", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    tasks = folder.read_json(args.summary)["tasks"]
    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (rival, title) in zip(panels, RIVALS.items(), strict=True):
        for shift, marker, recipe in zip((0.17, -0.17), "so", catalogue.RECIPES, strict=True):
            found = [task["optimizers"][recipe]["step_ratios"][rival] for task in tasks.values()]
            ratio, low, high = ([x[key] for x in found] for key in ("ratio", "low", "high"))
            rows = [row + shift for row in range(len(tasks))]
            (dots,) = axes.plot(ratio, rows, marker, ms=5, label=recipe.replace("-", "_"))
            axes.hlines(rows, low, high, color=dots.get_color())
        axes.axvspan(0.7, 1, color="crimson", alpha=0.12, linewidth=0)
        axes.axvline(1, color="0.3", linewidth=0.8)
        axes.text(0.84, 0.5, "the recipe loses", color="crimson", rotation=90, ha="right",
                  va="center", transform=axes.get_xaxis_transform())  # fmt: skip
        axes.set(xscale="log", xlim=(0.7, 4.4), title=f"Against {title}")
        axes.set_xlabel("the rival's steps over the recipe's, to the same loss")
        axes.set_xticks([0.75, 1, 1.5, 2, 3, 4], ["0.75", "1", "1.5", "2", "3", "4 or more"])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    names = [name + " *" * catalogue.SUITE[name].held_out for name in tasks]
    panels[0].set_yticks(range(len(tasks)), names)
    panels[0].invert_yaxis()
    panels[1].legend(loc="lower right")
    folder.write_figure(args.picture, figure)


if __name__ == "__main__":
    main()
