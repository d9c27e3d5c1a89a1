"""The jobs of gpu.py. Each runs in a process of its own: `gpu_jobs.py JOB OPTIONS ANSWER`."""

import importlib.metadata
import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from resumable import Record


def lacking(*modules: str) -> Record | None:
    """Returns the outcome of a job that needs `modules`, if one of them is not installed."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return {"status": "skipped", "reason": f"install {', '.join(missing)}"} if missing else None


def torch_runs_on(device: str) -> bool:
    if lacking("torch"):
        return False
    import torch

    return device == "cpu" or torch.cuda.is_available()


def machine() -> Record:
    import jax

    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "optax")}
    facts = {"device": jax.devices()[0].device_kind, "versions": versions}
    return {"status": "done", "backend": jax.default_backend(), "figures": facts}


def updates(tree: str, names: list[str], torch: bool, device: str, **timing: Any) -> Record:
    import optimizers

    rows = optimizers.measure(tree, names, torch=torch and torch_runs_on(device), **timing)
    return {"status": "done", "figures": {"tree": tree, "rows": rows}}


def training(side: str, network: str, device: str, **options: Any) -> Record:
    import networks

    if side in networks.TORCH_SIDES:
        if not torch_runs_on(device):
            return {"status": "skipped", "reason": f"install PyTorch for the {device.upper()}"}
    elif skipped := lacking("flax"):
        return skipped
    row = networks.measure(side, network, "bfloat16", device, evaluate=False, **options)
    return {"status": "done", "figures": {"network": network, "side": side, **row}}


class Tally:
    """A pytest plugin that keeps the reports of tests that ran, or could not."""

    def __init__(self) -> None:
        self.reports: list[Any] = []

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.reports.append(report)


def tests(target: str, needs: list[str], cifar10: bool) -> Record:
    # The test would say this itself, but only after seconds of imports.
    if cifar10 and not os.environ.get("OPTAX_TS_DATA"):
        return {"status": "skipped", "reason": "set OPTAX_TS_DATA to a copy of CIFAR-10"}
    if skipped := lacking("pytest", "hypothesis", *needs):
        return skipped
    import pytest

    tally = Tally()
    # A warning from some other release of a library should not cost the figures.
    options = ["-v", "--tb=short", "-W", "default", "-p", "no:cacheprovider"]
    status = pytest.main([*options, "-m", "", target], plugins=[tally])
    outcomes = [report.outcome for report in tally.reports]
    figures = {outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))}
    for report in tally.reports:
        figures.update(report.user_properties)
    if status != pytest.ExitCode.OK:
        reason = f"pytest ended with {pytest.ExitCode(status).name}"
        return {"status": "failed", "reason": reason, "figures": figures}
    if "passed" not in figures:
        _, _, reason = tally.reports[0].longrepr
        return {"status": "skipped", "reason": reason.removeprefix("Skipped: ")}
    return {"status": "done", "figures": figures}


def main(job: str, options: str, answer: str) -> None:
    jobs: dict[str, Any] = {f.__name__: f for f in (machine, updates, training, tests)}
    try:
        outcome = jobs[job](**json.loads(options))
    except Exception as error:
        traceback.print_exc()
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        outcome = {"status": "failed", "reason": reason}
    Path(answer).write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(*sys.argv[1:])
