"""Runs the GPU tests and benchmarks for a limited time. The same command goes on from there.

It exits with 3 while parts are left, then with 1 if a part failed, and otherwise with 0.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gpu_plan
from gpu_report import report
from resumable import Ledger, Record, execute, work_through

ROOT = Path(__file__).resolve().parents[1]
_SECONDS_TO_CLOSE = 5


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/gpu.sh", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--seconds", type=float, default=540, help="the limit of this call (540)")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="run parts with this in their name"
    )
    parser.add_argument("--again", action="store_true", help="repeat the parts that --only names")
    parser.add_argument("--rehearse", action="store_true", help="try it all on a CPU, at toy size")
    args = parser.parse_args()
    if not args.seconds > _SECONDS_TO_CLOSE:
        parser.error(f"--seconds {args.seconds:g} is too few. Give more than {_SECONDS_TO_CLOSE}.")
    if args.again and args.only == [""]:
        parser.error("--again needs --only. To repeat everything, choose another folder.")
    names = [part.name for part in gpu_plan.plan(rehearsal=args.rehearse)]
    for text in args.only:
        if not any(text in name for name in names):
            parser.error(f"No part has {text!r} in its name. The parts are {', '.join(names)}.")
    if (other := args.out / ("gpu.jsonl" if args.rehearse else "rehearsal.jsonl")).exists():
        parser.error(f"{other} exists. Keep a rehearsal and real results in separate folders.")
    return args


def enter_checkout(*, rehearsal: bool) -> None:
    """Sets the folder and the environment that every part inherits."""
    if data := os.environ.get("OPTAX_TS_DATA"):
        os.environ["OPTAX_TS_DATA"] = str(Path(data).expanduser().resolve())
    paths = [str(ROOT), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(str(Path(path).resolve()) for path in paths),
        PYTHONUNBUFFERED="1",
        HF_HUB_OFFLINE="1",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",  # PyTorch's Adam shares a process with JAX.
    )
    if rehearsal:
        os.environ["JAX_PLATFORMS"] = "cpu"
    os.chdir(ROOT)


def identify(log: Path, deadline: float, *, rehearsal: bool) -> Record:
    """Returns the device and the versions. Only a child imports JAX, so the GPU stays free."""
    try:
        found = execute(gpu_plan.part("machine", 0, "machine"), log, deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        sys.exit("JAX did not start in time. Give more --seconds.")
    if found["status"] != "done":
        sys.exit(f"JAX did not start: {found['reason']}")
    if rehearsal:
        return found["figures"] | {"device": "CPU (rehearsal)"}
    if found["backend"] != "gpu":
        sys.exit("JAX sees no GPU. Install the [cuda12] or [cuda13] extra, or add --rehearse.")
    return found["figures"]


def main() -> int:
    args = parse()
    deadline = time.monotonic() + args.seconds - _SECONDS_TO_CLOSE
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    stem = args.out.resolve() / ("rehearsal" if args.rehearse else "gpu")
    log, page = stem.with_suffix(".log"), stem.with_suffix(".md")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        log.touch()
    except OSError as error:
        sys.exit(f"Cannot write to {args.out}: {error.strerror}. Choose another folder.")
    enter_checkout(rehearsal=args.rehearse)
    context = identify(log, deadline, rehearsal=args.rehearse)

    ledger, parts = Ledger(stem.with_suffix(".jsonl")), gpu_plan.plan(rehearsal=args.rehearse)
    chosen = [part for part in parts if any(text in part.name for text in args.only)]
    for part in chosen if args.again else ():
        ledger.forget(part.name)

    def publish() -> dict[str, Record]:
        standings = {part.name: ledger.standing(part.name) for part in parts}
        page.write_text(report(standings, rehearsal=args.rehearse))
        return standings

    try:
        for part in work_through(chosen, ledger, log, deadline, context):
            print(f"{context['device']}: {part.name}: {publish()[part.name]['status']}", flush=True)
    except KeyboardInterrupt:
        print("Interrupted.")

    standings = publish()
    print(f"\n{page.read_text()}")
    if left := [part.estimate for part in parts if standings[part.name]["status"] == "left"]:
        print(f"Parts left: {len(left)}, estimated at {sum(left):g} s. Call again to go on.")
        if max(left) >= args.seconds - _SECONDS_TO_CLOSE:
            print(f"The longest is started only with {max(left):g} s in hand: give more --seconds.")
        return 3
    print("Nothing is left to run.")
    return int(any(record["status"] == "failed" for record in standings.values()))


if __name__ == "__main__":
    sys.exit(main())
