"""The `optax-ts` command."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from optax_ts.training.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    try:
        with _train_extra():
            _run(sys.argv[1:] if argv is None else list(argv))
    except UserError as error:
        print(f"optax-ts: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("optax-ts: interrupted", file=sys.stderr)
        return 130
    return 0


@contextlib.contextmanager
def _train_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed. The command needs the [train] extra: "
            "in a clone of optax_ts, run pip install '.[train]'"
        ) from error


def _run(args: list[str]) -> None:
    # Imported late, so that a missing extra gets one line and --help does not wait for Flax.
    import tyro

    from optax_ts.training.config import CompareConfig, TrainConfig

    config = tyro.extras.subcommand_cli_from_dict(
        {"train": TrainConfig, "compare": CompareConfig},
        prog="optax-ts",
        description="Train with the stochastic two-step optimizer, and compare it with others.",
        args=args,
    )
    # A study and a resumed run fill in options of their own. Any other can be refused at once.
    if not (config.study if isinstance(config, CompareConfig) else config.resume):
        config.resolved()
    if isinstance(config, CompareConfig):
        from optax_ts.training.comparison.command import run_comparison

        run_comparison(config)
        return

    from optax_ts.training import folder, run

    stored = folder.read_config(config.out) if config.resume and config.out else None
    if stored is not None and stored["command"] == "train":
        names = {field.name for field in dataclasses.fields(TrainConfig)}
        before = {
            name: value for name, value in (stored | stored["settings"]).items() if name in names
        }
        # The folder may have moved to a machine that keeps its data elsewhere.
        if (data_dir := before.pop("data_dir", None)) and Path(data_dir).exists():
            before["data_dir"] = Path(data_dir)
        config = tyro.cli(TrainConfig, args=args[1:], default=TrainConfig(**before))
    run.train(config)
