"""`optax-ts compare`: from its options to calls of `compare`."""

import dataclasses
import functools
import json
import time
from pathlib import Path
from typing import Any

from optax_ts.training import folder, task
from optax_ts.training.comparison import studies
from optax_ts.training.comparison.protocol import Contender, compare
from optax_ts.training.comparison.trials import OutOfTime
from optax_ts.training.config import MODELS, CompareConfig, choose
from optax_ts.training.errors import UserError
from optax_ts.training.optimizers import OPTIMIZERS, default_rate


def run_comparison(config: CompareConfig) -> None:
    """Runs one comparison, or a study's comparison for each of its networks."""
    begun = time.monotonic()
    parts = _parts(config)
    out = parts[0].out or folder.new_folder(config.study or "compare")
    if config.study is not None:
        _check_study_folder(out)
    try:
        for part in parts:
            if config.minutes is not None:
                part = dataclasses.replace(
                    part, minutes=config.minutes - (time.monotonic() - begun) / 60
                )
            if part.study is None:
                _compare(part, out)
            else:
                _compare_in_study(part, out)
    except OutOfTime:
        print(f"Out of time. To go on, repeat the command with --out {out}")
    else:
        print(f"Results are in {out}")


def _parts(config: CompareConfig) -> list[CompareConfig]:
    """Returns the resolved options of each comparison. Given options override a study's."""
    if config.study is None:
        if config.scale != CompareConfig.scale:
            raise UserError("--scale is the size of a study. Add --study, or leave it out.")
        return [config.resolved()]
    study = choose("--study", config.study, ["paper", "causes"])
    sizes = studies.SIZES[study, choose("--scale", config.scale, ["full", "reduced"])]
    if config.optimizers != CompareConfig.optimizers:
        raise UserError("A study has its own optimizers. Leave out --optimizers or --study.")
    parts = []
    for model in sizes if config.model is None else [choose("--model", config.model, sizes)]:
        options = {k: v for k, v in sizes[model].items() if getattr(config, k) is None}
        options |= {"dataset": "cifar10", "model": model, "study": study}
        if sizes[model].get("pretrained"):
            options["pretrained"] = True
        parts.append(dataclasses.replace(config, **options).resolved())
    return parts


def _summaries(out: Path) -> list[Path]:
    """Returns the summary of each network that a study has finished in `out`."""
    return [
        out / model / "summary.json"
        for model in MODELS
        if (out / model / "summary.json").exists()
        and (stored := folder.read_config(out / model))
        and stored["settings"].get("study")
    ]


def _check_study_folder(out: Path) -> None:
    """Refuses a folder whose summary.json, which a study replaces, is not a study's."""
    if folder.read_config(out) or ((out / "summary.json").exists() and not _summaries(out)):
        raise UserError(f"{out} already holds other results. Choose another --out.")


def _compare_in_study(config: CompareConfig, out: Path) -> None:
    assert config.study is not None
    assert config.model is not None
    print(f"{config.model}, {config.epochs} epochs")
    entries = studies.contenders(config.study, config.model)
    summary = _compare(config, out / config.model, entries, spacing=studies.SPACING)
    if config.study == "paper":
        verdicts = studies.verdicts(summary)
        print(*(f"{claim}: {verdict}" for claim, verdict in verdicts.items()), sep="\n")
    # From all the networks that have finished, which other commands may have run.
    finished = {path.parent.name: json.loads(path.read_bytes()) for path in _summaries(out)}
    overview = {
        name: {"test_accuracy": {k: row["test_accuracy"] for k, row in one["optimizers"].items()}}
        | ({"verdicts": studies.verdicts(one)} if one["settings"].get("study") == "paper" else {})
        for name, one in finished.items()
    }
    folder.write_json(
        out / "summary.json", {"format_version": folder.FORMAT_VERSION, "networks": overview}
    )


def _compare(
    config: CompareConfig, out: Path, entries: dict[str, Contender] | None = None, **options: Any
) -> dict[str, Any]:
    config = task.with_precision(config)
    train, test = task.load_data(config)
    entries = entries or {
        name: Contender(OPTIMIZERS[name].build, default_rate(config, name, train.size))
        for name in config.optimizers
    }
    described = "study", "dataset", "model", "width", "pretrained", "precision"
    passed = (
        "epochs",
        "batch_size",
        "trials",
        "seeds",
        "validation_size",
        "target",
        "augment",
        "seed",
        "minutes",
    )
    return compare(
        functools.partial(task.make_model, config),
        train,
        test,
        entries,
        out=out,
        task={name: getattr(config, name) for name in described},
        **{name: getattr(config, name) for name in passed},
        **options,
    )
