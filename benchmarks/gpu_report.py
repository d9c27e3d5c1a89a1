"""Turns the outcomes of gpu.py's parts into a page of Markdown."""

from collections.abc import Iterable, Sequence

from gpu_plan import MAIN_TREE
from resumable import Record

UPDATE_GOAL = 1.4  # Adam moves 7 arrays in a step, and the compact form 5.
TRAINING_GOAL = 2.0
# Above this share of a step, the host's time to launch it may be what the clock shows.
_MAX_DISPATCH_SHARE = 0.5


def report(standings: dict[str, Record], *, rehearsal: bool) -> str:
    """Returns the figures so far, and then every part that is not done."""

    def measured(kind: str) -> dict[str, Record]:
        return {k: v for k, v in standings.items() if k.startswith(kind) and v.get("figures")}

    title = "REHEARSAL on a CPU at toy size: no figure here means anything"
    sections = [
        f"# {title if rehearsal else 'Results on a GPU'}",
        _updates(measured("updates/").values(), judge=not rehearsal),
        _training(measured("training/").values(), judge=not rehearsal),
        _tests(measured("tests/")),
        _table(
            "Not done",
            ["Part", "Status", "Reason"],
            [
                [name, record["status"], record.get("reason", "it has not been started")]
                for name, record in standings.items()
                if record["status"] != "done"
            ],
        ),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _updates(records: Iterable[Record], *, judge: bool) -> str:
    lines = []
    for record in records:
        tree, rows = record["figures"]["tree"], record["figures"]["rows"]
        for name, row in rows.items():
            ratio = f"{row['ratio']:.2f} ({row['q1']:.2f} to {row['q3']:.2f})"
            pair = row, rows["optax.adam"]
            if any(side["dispatch_ms"] > _MAX_DISPATCH_SHARE * side["ms"] for side in pair):
                ratio += ", limited by the host"
            elif judge and (tree, name) == (MAIN_TREE, "compact_two_step"):
                ratio += _verdict(row["ratio"], UPDATE_GOAL)
            times = row["ms"], row["dispatch_ms"], row.get("temporary_mb", "")
            lines.append([record["device"], tree, name, ratio, *times])
    header = ["Device", "Weights", "Optimizer", "Speed over Adam's (quartiles)", "Step, ms"]
    return _table("One update", [*header, "Launch, ms", "Temporary, MB"], lines)


def _training(records: Iterable[Record], *, judge: bool) -> str:
    found = {(r["figures"]["network"], r["figures"]["side"]): r for r in records}
    lines = []
    for (network, side), record in found.items():
        train, ours = record["figures"]["train"], found.get((network, "optax_ts"))
        if ours is None or ours is record:
            cell = ""
        elif ours["device"] != record["device"]:
            cell = "measured on different devices"
        else:
            ratio = ours["figures"]["train"]["images_per_second"] / train["images_per_second"]
            cell = f"{ratio:.2f}"
            if judge and side == "torch.compile":
                cell += _verdict(ratio, TRAINING_GOAL)
        times = f"{train['images_per_second']:,.0f}", cell, train["first_call_seconds"]
        lines.append([network, side, record["device"], *times])
    header = ["Network", "Side", "Device", "Images a second", "optax_ts over it", "First step, s"]
    return _table("Training in bfloat16", header, sorted(lines))


def _tests(records: dict[str, Record]) -> str:
    lines = [
        [name, record["device"], ", ".join(f"{k} {v:g}" for k, v in record["figures"].items())]
        for name, record in records.items()
    ]
    return _table("Tests", ["Part", "Device", "Figures"], lines)


def _verdict(ratio: float, goal: float) -> str:
    return f", {'meets' if ratio >= goal else 'misses'} the goal of {goal:g}"


def _table(title: str, header: Sequence[str], lines: Sequence[Sequence[object]]) -> str:
    rows = [
        "| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *lines)
    ]
    return "\n".join([f"## {title}", "", *rows]) if lines else ""
