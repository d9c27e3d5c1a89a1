"""A folder of results: it is claimed by one job, and its files are replaced whole or not at all."""

import contextlib
import importlib.metadata
import io
import json
import os
import platform
import secrets
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from optax_ts.training.checks import check, whole
from optax_ts.training.errors import UserError

FORMAT_VERSION = 2


def new_folder(name: str) -> Path:
    """Names a folder under runs/ that no job has used."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{name}-{secrets.token_hex(3)}")


@contextlib.contextmanager
def claim(
    folder: Path,
    command: str,
    settings: dict[str, Any],
    *,
    resume: bool,
    fingerprints: dict[str, str] | None = None,
    extra: Any = None,
) -> Iterator[bool]:
    """Holds `folder` for a new job, or with `resume` for the job that it has, if that is this one.

    Args:
        folder: Made if it is missing.
        command: The kind of job.
        settings: The options that decide the result. A resumed job must repeat them.
        resume: Whether the folder may hold the job already.
        fingerprints: A hash of each program that the options do not describe, by its name.
        extra: Anything else to record in config.json.

    Yields:
        Whether the fingerprints are known to match. Other libraries or devices give other hashes,
        and format 1 has none.
    """
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UserError(f"{folder} is in use by a running job. Choose another `out`.") from None
    try:
        programs = {"fingerprints": fingerprints or {}, "versions": _versions()}
        if (stored := read_config(folder)) is None:
            _check_unused(folder)
            stored = {"format_version": FORMAT_VERSION, "command": command, "settings": settings}
            write_json(folder / "config.json", stored := stored | (extra or {}) | programs)
        elif not resume or stored["command"] != command:
            go_on = "Add `resume` to go on with it, or choose" if not resume else "Choose"
            raise UserError(f"{folder} already holds a run. {go_on} another `out`.")
        elif changes := differences(stored["settings"], settings):
            raise UserError(
                f"{folder} holds a different run: {changes}. "
                "Go on with its settings, or choose another `out`."
            )
        before = stored.get("fingerprints") or {}
        changed = [name for name, now in (fingerprints or {}).items() if before.get(name) != now]
        if changed and before and stored.get("versions") == programs["versions"]:
            raise UserError(
                f"{folder} holds a different run: the model, the loss or the optimizer has changed "
                f"for {', '.join(changed)}. Choose another `out`."
            )
        yield not changed
    finally:
        lock.release()


def read_json(path: Path) -> Any:
    """Returns the contents of a JSON file, or says where it is broken."""
    try:
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} is not JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            "Mend it there, or just before."
        ) from None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def read_config(folder: Path) -> dict[str, Any] | None:
    """Returns the folder's config.json in today's format, or None if it has none."""
    path = folder / "config.json"
    if not path.is_file():
        return None
    stored = read_json(path)
    if not (
        isinstance(stored, dict)
        and stored.keys() >= {"format_version", "command", "settings"}
        and isinstance(stored["settings"], dict)
    ):
        raise UserError(f"{path} is another program's, or has lost a part. Choose another `out`.")
    try:
        stored = {name: check(name, value) for name, value in stored.items()}
        settings = stored["settings"]
        if (
            stored["command"] == "train"
        ):  # A comparison's settings may be in its caller's own words.
            settings = {name: check(name, value) for name, value in settings.items()}
    except UserError as error:
        raise UserError(f"In {path}: {str(error).replace('`', '')}") from None
    if check_version(path, stored["format_version"]) == 1:
        settings["schedule"] = "halving"  # There was no other.
    # The folder may have moved to a machine that keeps CIFAR-10 elsewhere.
    if stored.get("data_dir") and not stored["data_dir"].exists():
        stored["data_dir"] = None
    return stored | {"settings": settings}


def stored_setting(folder: Path | None, name: str) -> Any:
    """Returns one setting of the job that a folder holds, if it holds one."""
    stored = folder and read_config(folder)
    return stored["settings"].get(name) if stored else None


def study_summaries(folder: Path, parts: Iterable[str]) -> list[Path]:
    """Returns the summary of each part that a study has finished in its folder."""
    paths = (folder / part / "summary.json" for part in parts)
    return [path for path in paths if path.exists() and stored_setting(path.parent, "study")]


def check_study(folder: Path, key: str) -> None:
    """Refuses a folder whose summary.json, which a study replaces, lacks that study's key."""
    is_free = not (path := folder / "summary.json").exists()
    with contextlib.suppress(UserError, AttributeError):
        is_free = is_free or read_json(path).keys() >= {"format_version", key}
    if read_config(folder) or not is_free:
        raise UserError(f"{folder} already holds other results. Choose another `out`.")


def check_version(path: Path, version: Any) -> int:
    """Returns the number of a format, or refuses one that this release does not know."""
    with contextlib.suppress(UserError):
        return whole("format_version", version, 1, FORMAT_VERSION)
    raise UserError(
        f"{path} has format {version}, and this release reads formats 1 to {FORMAT_VERSION}. "
        "Upgrade optax-ts."
    )


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> str:
    """Describes each setting that has changed."""
    wanted = json.loads(json.dumps(wanted))
    stored = {k: str(v) if isinstance(v, Path) else v for k, v in stored.items()}
    return "; ".join(
        f"{name} was {stored.get(name)} and is now {wanted.get(name)}"
        for name in stored | wanted
        if stored.get(name) != wanted.get(name)
    )


def write(path: Path, content: bytes) -> None:
    """Replaces a file in one move, so that a kill leaves either the old one or the new one."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON, as `write` does."""
    write(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


def write_figure(path: Path, figure: Any) -> None:
    """Writes a matplotlib figure as PNG, as `write` does."""
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    write(path, picture.getvalue())


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write, as on a full disk, into a `UserError`."""
    try:
        yield
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(
            f"Cannot write {path}: {reason}. Mend that, or choose another `out`."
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
        "tensorboard",
    ]
    if taken := next((path for name in ours for path in folder.glob(name)), None):
        raise UserError(f"{folder} already holds {taken.name}. Choose another `out`.")


def _versions() -> dict[str, str]:
    packages = ["optax-ts", "jax", "jaxlib", "optax", "flax", "orbax-checkpoint", "numpy"]
    packages += ["equinox", "rollfast"]
    versions = {}
    for name in packages:
        # The last two are optional, and a checkout runs without being installed.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions | {
        "python": platform.python_version(),
        "device": f"{jax.device_count()} x {jax.local_devices()[0].device_kind}",
    }
