"""`optax-ts compare`: from its options to calls of `compare`."""

import dataclasses
import time
from pathlib import Path
from typing import Any

from optax_ts.training import catalogue, folder, workload
from optax_ts.training.checks import choose
from optax_ts.training.comparison import studies
from optax_ts.training.comparison.protocol import compare
from optax_ts.training.comparison.trials import OutOfTime
from optax_ts.training.config import CompareConfig
from optax_ts.training.errors import UserError

_SUITE_OPTIONS = ("study", "tasks", "optimizers", "data_dir", "out", "minutes")


def run_comparison(config: CompareConfig) -> str:
    """Runs one comparison, the suite or a study, and returns a sentence on where it stands."""
    begun, out = time.monotonic(), config.out or folder.new_folder(config.study or "compare")
    try:
        if config.study == "suite":
            _run_suite(config, out)
        for part in _parts(config, out):
            if config.minutes is not None:
                left = config.minutes - (time.monotonic() - begun) / 60
                part = dataclasses.replace(part, minutes=left)
            if part.study is None:
                before = folder.stored_setting(out, "optimizers")
                _compare(part, out, part.optimizers or list(before or catalogue.COMPARED))
            else:
                _compare_in_study(part, part.study, out)
    except OutOfTime:
        return f"Out of time. To go on, repeat the command with `out={out}`"
    return f"Results are in {out}"


def _run_suite(config: CompareConfig, out: Path) -> None:
    from optax_ts.training.suite import run_suite

    for field in dataclasses.fields(config):
        if field.name not in _SUITE_OPTIONS and getattr(config, field.name) != field.default:
            raise UserError(f"The suite's tasks are fixed. Leave out `{field.name}`.")
    given: Any = {"optimizers": config.optimizers} if config.optimizers else {}
    run_suite(
        **given, tasks=config.tasks, data_dir=config.data_dir, out=out, minutes=config.minutes
    )


def _parts(config: CompareConfig, out: Path) -> list[CompareConfig]:
    """Returns the options of each comparison. Given options override a study's."""
    if config.study == "suite":
        return []
    if config.tasks:
        raise UserError("`tasks` are those of the suite. Add `study=suite`, or leave it out.")
    if config.study is None:
        if config.scale != CompareConfig.scale:
            raise UserError("`scale` is the size of a study. Add `study`, or leave it out.")
        return [config]
    if config.optimizers or config.schedule == "linear":
        raise UserError("This study has its own optimizers. Leave out `optimizers` and `schedule`.")
    sizes, parts = studies.SIZES[config.study, config.scale], []
    for model in sizes if config.model is None else [choose("model", config.model, sizes)]:
        size = _begun_size(out / model) or sizes[model]
        options = {k: v for k, v in size.items() if getattr(config, k) in (None, False)}
        options |= {"dataset": "cifar10", "model": model, "schedule": "halving"}
        parts.append(dataclasses.replace(config, **options))
    return parts


def _begun_size(out: Path) -> dict[str, Any] | None:
    """Returns the size at which a network's comparison was begun, if it was."""
    if not folder.stored_setting(out, "study"):
        return None
    names = "epochs steps width pretrained batch_size trials seeds validation_size train_size"
    size = {name: folder.stored_setting(out, name) for name in names.split()}
    return size | {"train_size": size["train_size"] + size["validation_size"]}


def _compare_in_study(config: CompareConfig, study: str, out: Path) -> None:
    folder.check_study(out, "networks")
    options = config.resolved()
    length = f"{config.steps} steps" if config.steps else f"{options.epochs} epochs"
    print(f"{options.model} at width {options.width:g}, {length}")
    begun = folder.stored_setting(out / options.model, "optimizers")
    entries = studies.entrants(study, options.model, begun)
    summary = _compare(config, out / options.model, entries, spacing=studies.SPACING)
    if study == "paper":
        print(*studies.verdicts(summary).values(), sep="\n")
    # From all the networks that have finished, which other commands may have run.
    paths = folder.study_summaries(out, catalogue.MODELS)
    overview = {
        name: {"test_accuracy": {k: row["test_accuracy"] for k, row in one["optimizers"].items()}}
        | ({"verdicts": studies.verdicts(one)} if one["settings"].get("study") == "paper" else {})
        for name, one in ((path.parent.name, folder.read_json(path)) for path in paths)
    }
    folder.write_json(
        out / "summary.json", {"format_version": folder.FORMAT_VERSION, "networks": overview}
    )


def _scale(config: CompareConfig, out: Path) -> str | None:
    """Returns the scale to hold a study's folder to. Format 1 did not record one."""
    unrecorded = folder.read_config(out) and not folder.stored_setting(out, "scale")
    return config.scale if config.study and not unrecorded else None


def _compare(config: CompareConfig, out: Path, entries: Any, **more: Any) -> dict[str, Any]:
    work = workload.load(config)
    described = {name: getattr(work.options, name) for name in ("dataset", "model", "width")}
    described |= {
        "study": config.study,
        "scale": _scale(config, out),
        "pretrained": config.pretrained,
        "precision": work.precision,
    }
    passed = "steps trials schedule validation_size target step_ratio seed minutes"
    return compare(
        work.task.make_model,
        work.task.train,
        work.task.test,
        entries,
        epochs=None if config.steps else work.options.epochs,
        batch_size=work.options.batch_size,
        seeds=config.seeds or 5,
        rates=work.rates,
        augment=work.task.augment,
        label_smoothing=work.task.label_smoothing,
        out=out,
        task=described,
        **{name: getattr(config, name) for name in passed.split()},
        **more,
    )
