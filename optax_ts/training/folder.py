"""A folder of results: it is claimed by one job, and its files are replaced whole or not at all."""

import contextlib
import importlib.metadata
import io
import json
import os
import platform
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from optax_ts.training.errors import UserError

FORMAT_VERSION = 2


def new_folder(name: str) -> Path:
    """Names a folder under runs/ that no job has used."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(3)}")


@contextlib.contextmanager
def claim(
    folder: Path, command: str, settings: dict[str, Any], *, resume: bool, extra: Any = None
) -> Iterator[None]:
    """Holds `folder` for a new job, or with `resume` for the job that it has, if that is this one.

    Args:
        folder: Made if it is missing.
        command: The kind of job.
        settings: All that decides the result. A resumed job must repeat it.
        resume: Whether the folder may hold the job already.
        extra: Anything else to record in config.json.
    """
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"{folder} is in use by a running job. Choose another --out.") from None
    try:
        if (stored := read_config(folder)) is None:
            _check_unused(folder)
            record = {"format_version": FORMAT_VERSION, "command": command, "settings": settings}
            write_json(folder / "config.json", record | (extra or {}) | {"versions": _versions()})
        elif not resume or stored["command"] != command:
            go_on = "Add --resume to go on with it, or choose" if not resume else "Choose"
            raise UserError(f"{folder} already holds a run. {go_on} another --out.")
        else:
            _check_same(folder, stored["settings"], json.loads(json.dumps(settings)))
        yield
    finally:
        lock.release()


def read_config(folder: Path) -> dict[str, Any] | None:
    """Returns the folder's config.json, or None if it has none."""
    path = folder / "config.json"
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        version, _, _ = stored["format_version"], stored["command"], stored["settings"].items()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged or another program's. Choose another --out.") from None
    check_version(path, version)
    return stored


def check_version(path: Path, version: Any) -> None:
    """Refuses a format that this release does not know."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format {version}, and this release reads formats 1 to {FORMAT_VERSION}. "
            "Upgrade optax-ts."
        )


def write(path: Path, content: bytes) -> None:
    """Replaces a file in one move, so that a kill leaves either the old one or the new one."""
    draft = path.with_name(f".{path.name}.draft")
    with _writing(path):
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON, as `write` does."""
    write(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


def write_figure(path: Path, figure: Any) -> None:
    """Writes a matplotlib figure as PNG, as `write` does."""
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    write(path, picture.getvalue())


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(
            f"Cannot write {path}: {reason}. Mend that, or choose another --out."
        ) from error


def _check_unused(folder: Path) -> None:
    """Refuses a folder in which one of our files would replace somebody else's."""
    ours = [
        "summary.*",
        "*.jsonl",
        "*.png",
        "*.csv",
        "*.safetensors",
        "checkpoints",
    ]
    if taken := next((path for name in ours for path in folder.glob(name)), None):
        raise UserError(f"{folder} already holds {taken.name}. Choose another --out.")


def _check_same(folder: Path, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
    differences = [
        f"{name} was {stored.get(name)} and is now {wanted.get(name)}"
        for name in stored | wanted
        if stored.get(name) != wanted.get(name)
    ]
    if differences:
        raise UserError(
            f"{folder} holds a different run: {'; '.join(differences)}. "
            "Resume with its settings, or choose another --out."
        )


def _versions() -> dict[str, str]:
    packages = ["optax-ts", "jax", "jaxlib", "optax", "flax", "orbax-checkpoint", "numpy"]
    versions = {}
    for name in packages:
        # A checkout runs without being installed.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions | {
        "python": platform.python_version(),
        "device": f"{jax.device_count()} x {jax.local_devices()[0].device_kind}",
    }
