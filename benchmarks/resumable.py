"""Runs commands in order within a time limit, with a ledger from which a later call goes on."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]

MAX_STARTS = 2
# A part that takes this many times its estimate is taken to hang.
PATIENCE = 3


class Part(NamedTuple):
    """One piece of work.

    The command gets one more argument, a path. There it writes a JSON object with a "status" of
    "done", "failed" or "skipped", and with any "figures" and "reason".
    """

    name: str
    command: Sequence[str]
    estimate: float  # In seconds. The part is not started with less time than this in hand.


class Ledger:
    """What has happened to each part, as one line of JSON for each event."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records: list[Record] = []
        text = path.read_text() if path.exists() else ""
        for line in text.splitlines():
            with contextlib.suppress(json.JSONDecodeError):  # A kill can cut a line short.
                self.records.append(json.loads(line))
        if text and not text.endswith("\n"):
            self._write("\n")

    def add(self, name: str, record: Record) -> None:
        self.records.append({"part": name, **record})
        self._write(json.dumps(self.records[-1]) + "\n")

    def forget(self, name: str) -> None:
        """Makes a part due again. Its earlier lines stay in the file."""
        self.add(name, {"status": "left"})

    def standing(self, name: str) -> Record:
        """Returns a part's last outcome: "done", "failed", "skipped" or else "left"."""
        last: Record = {"status": "left"}
        starts = 0
        for record in self.records:
            if record["part"] == name:
                last = record
                if record["status"] != "cut short":
                    starts = starts + 1 if record["status"] == "started" else 0
        if last["status"] not in ("started", "cut short"):
            return last
        if starts >= MAX_STARTS:
            return {"status": "failed", "reason": f"it was cut short {starts} times"}
        return {"status": "left", "reason": "it was cut short once"}

    def _write(self, text: str) -> None:
        with self.path.open("a") as file:
            file.write(text)


def work_through(
    parts: Iterable[Part], ledger: Ledger, log: Path, deadline: float, context: Record
) -> Iterator[Part]:
    """Runs the parts that are due and fit before `deadline`, and yields each once it is recorded.

    A skipped part is due again, since what it lacked may have come. `context` joins each outcome.
    """
    for part in parts:
        in_hand = deadline - time.monotonic()
        if ledger.standing(part.name)["status"] in ("done", "failed") or in_hand < part.estimate:
            continue
        ledger.add(part.name, {"status": "started"})
        start, limit = time.monotonic(), PATIENCE * part.estimate
        try:
            outcome = execute(part, log, min(limit, in_hand))
        except subprocess.TimeoutExpired:
            hung = {"status": "failed", "reason": f"it was not finished after {limit:g} s"}
            outcome = hung if limit <= in_hand else {"status": "cut short"}
        ledger.add(part.name, outcome | context | {"seconds": round(time.monotonic() - start, 1)})
        yield part


def execute(part: Part, log: Path, timeout: float) -> Record:
    """Returns a part's outcome, and adds its output to `log`. None of its processes outlives it."""
    with tempfile.TemporaryDirectory() as folder, log.open("a") as output:
        print(f"\n==== {part.name}", file=output, flush=True)
        answer = Path(folder, "answer.json")
        command = [*part.command, str(answer)]
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        ) as process:
            try:
                status = process.wait(timeout)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            return json.loads(answer.read_text())
    return {"status": "failed", "reason": f"it exited with status {status}; see {log.name}"}
