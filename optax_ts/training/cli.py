"""The `optax-ts` command. Only this module knows of flags."""

import contextlib
import dataclasses
import inspect
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from optax_ts.training.checks import CHOICES
from optax_ts.training.config import CompareConfig, TrainConfig
from optax_ts.training.errors import Stopped, UserError

_OPTIONS = {f.name for kind in (TrainConfig, CompareConfig) for f in dataclasses.fields(kind)}
_METAVARS = {option: "{" + ",".join(names) + "}" for option, names in CHOICES.items()} | {
    "optimizers": "NAME [NAME ...]",
    "tasks": "NAME [NAME ...]",
    "coordinator": "HOST:PORT",
    "learning_rate": "FLOAT|auto",
}
_CACHE_BYTES = 2 * 10**9


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    try:
        with _train_extra():
            _run(sys.argv[1:] if argv is None else list(argv))
    except UserError as error:
        print(f"optax-ts: {as_flags(str(error))}", file=sys.stderr)
        return 1
    except Stopped as stop:
        go_on = shlex.join(["optax-ts", "train", "--resume", "--out", str(stop)])
        print(f"optax-ts: interrupted. To go on: {go_on}", file=sys.stderr)
        return 130
    except KeyboardInterrupt:
        print("optax-ts: interrupted", file=sys.stderr)
        return 130
    return 0


def as_flags(text: str) -> str:
    """Rewrites `batch_size` as --batch-size, and `seed=3` as --seed 3."""

    def flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in _OPTIONS:
            return match[0]
        return f"--{name.replace('_', '-')}{' ' + value if value else ''}"

    return re.sub(r"`(\w+)(?:=([^`]*))?`", flag, text)


@contextlib.contextmanager
def _train_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed. The command needs the [train] extra: "
            "in a clone of optax_ts, run pip install '.[train]'"
        ) from error


def _for_tyro(kind: type) -> type:
    """Returns a subclass of a configuration whose help lists the choices and speaks of flags."""
    import tyro

    source = "".join(map(inspect.getsource, kind.__mro__[:-1]))
    helps = dict(re.findall(r'^    (\w+): .*\n    """(.*)"""$', source, re.MULTILINE))
    # It is None unless one of its two flags is given.
    switch = Annotated[bool | None, tyro.conf.DisallowNone]
    fields = [
        (
            field.name,
            Annotated[
                switch if field.type == bool | None else field.type,
                tyro.conf.arg(metavar=_METAVARS.get(field.name), help=as_flags(helps[field.name])),
            ],
            field.default,
        )
        for field in dataclasses.fields(kind)
    ]
    return dataclasses.make_dataclass(
        kind.__name__, fields, bases=(kind,), frozen=True, namespace={"__doc__": kind.__doc__}
    )


def _run(args: list[str]) -> None:
    # Imported late, so that a missing extra gets one line and --help does not wait for Flax.
    import tyro

    @dataclasses.dataclass
    class Predict:
        """Print the most likely class of each image, by the network of a finished run."""

        run: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
        """The folder of a finished training run."""
        images: Annotated[tyro.conf.Positional[list[Path]], tyro.conf.arg(metavar="IMAGE...")]
        """Image files, of any size."""

    train = _for_tyro(TrainConfig)
    config: Any = tyro.extras.subcommand_cli_from_dict(
        {"train": train, "compare": _for_tyro(CompareConfig), "predict": Predict},
        prog="optax-ts",
        description="Train with the stochastic two-step optimizer, and compare it with others.",
        args=args,
    )
    if isinstance(config, Predict):
        _predict(config.run, config.images)
        return
    config = config.checked()
    # A study and a run that goes on from another fill in options. Any other can be refused at once.
    if not any(getattr(config, name, None) for name in ("study", "resume", "start_from")):
        config.resolved()
    _keep_compiled_programs()
    if isinstance(config, CompareConfig):
        from optax_ts.training.comparison.command import run_comparison

        print(as_flags(run_comparison(config)))
        return

    from optax_ts.training import folder, run

    stored = folder.read_config(config.out) if config.resume else None
    if stored is not None and stored["command"] == "train":
        names = {field.name for field in dataclasses.fields(TrainConfig)}
        before = {
            k: v for k, v in (stored | stored["settings"]).items() if k in names and v is not None
        }
        if None in (stored["settings"].get(name, "") for name in ("model", "optimizer")):
            raise UserError(f"{config.out} was started from Python. Resume it in the same way.")
        config = tyro.cli(train, args=args[1:], default=train(**before))
    run.train(config)


def _predict(run: Path, paths: list[Path]) -> None:
    if not paths:
        raise UserError("Give at least one image after the run's folder.")
    _keep_compiled_programs()
    from optax_ts.training.results import predict

    for path, (name, chance) in zip(paths, predict(run, paths), strict=True):
        print(f"{path}\t{name}\t{chance:.1%}")


def _keep_compiled_programs() -> None:
    """Turns on JAX's cache of compiled programs, unless the user has placed it or turned it off."""
    import jax

    if jax.config.jax_compilation_cache_dir is not None:
        return
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "optax-ts")  # noqa: PTH111
    with contextlib.suppress(OSError):  # Without a place for it, every command compiles.
        (cache := home / "compiled").mkdir(0o700, parents=True, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
