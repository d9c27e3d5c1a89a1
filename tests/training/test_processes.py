"""`optax-ts train` as real processes: killed, interrupted, and two at once."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

# Batch norm and augmentation make the statistics, the key and the place in the data all matter.
RUN = "--model small-cnn --width 0.25 --augment --epochs 12 --checkpoint-seconds 0"


@pytest.fixture(scope="module")
def start():
    """Starts the command on the CPU."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    started = []

    def start(out, options, **variables):
        arguments = ["-m", "optax_ts", "train", "--out", str(out), *options.split()]
        started.append(
            subprocess.Popen(
                [sys.executable, *arguments],
                env=environment | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == status, output
    return output


def wait_for(process, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def epochs_done(out):
    path = out / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def outcome(out):
    """Returns all that a run computed, which leaves out its timings."""
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return (out / "weights.safetensors").read_bytes(), [row | {"train_seconds": 0} for row in rows]


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert "WARNING" not in finish(start(out, RUN))
    return outcome(out)


@pytest.mark.long
def test_killed_again_and_again_it_ends_bit_for_bit(start, unbroken, tmp_path):
    def saving():
        return any(tmp_path.glob("checkpoints/*.orbax-checkpoint-tmp*"))

    def stopped_mid_save(process):
        if not (epochs_done(tmp_path) >= 3 and saving()):
            return False
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if not (caught := saving()):
            process.send_signal(signal.SIGCONT)
        return caught

    moments = [
        (RUN, lambda process: (tmp_path / "config.json").exists()),
        ("--resume", stopped_mid_save),
        (f"{RUN} --resume", lambda process: epochs_done(tmp_path) >= 7 and not saving()),
    ]
    for options, moment in moments:
        process = start(tmp_path, options)
        wait_for(process, lambda: moment(process))  # noqa: B023
        process.kill()
        finish(process, -signal.SIGKILL)
        assert saving() or moment is not stopped_mid_save
    assert "Resuming at step" in finish(start(tmp_path, "--resume"))
    assert outcome(tmp_path) == unbroken
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [str(12 * 44)]


@pytest.mark.long
def test_ctrl_c_saves_and_the_run_goes_on_bit_for_bit(start, unbroken, tmp_path):
    process = start(tmp_path, f"{RUN} --checkpoint-seconds 1000")
    wait_for(process, lambda: epochs_done(tmp_path) >= 3)
    process.send_signal(signal.SIGINT)
    output = finish(process, 130)
    assert "Traceback" not in output
    (step,) = (int(path.name) for path in (tmp_path / "checkpoints").iterdir())
    assert 3 * 44 <= step < 12 * 44
    assert f"Resuming at step {step}" in finish(start(tmp_path, "--resume"))
    assert outcome(tmp_path) == unbroken


def pair(start, outs, options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = f"--coordinator {address} --num-processes 2"
    return [
        start(out, f"{own} {cluster} --process-id {i}", JAX_COORDINATOR_BIND_ADDRESS=address)
        for i, (out, own) in enumerate(zip(outs, options, strict=True))
    ]


@pytest.mark.long
def test_two_processes_match_one_and_only_the_first_writes(start, tmp_path):
    short = f"{RUN} --epochs 3 --train-size 96 --learning-rate auto"
    finish(start(tmp_path / "alone", short))
    outs = tmp_path / "first", tmp_path / "second"
    outputs = [finish(process) for process in pair(start, outs, [short] * 2)]
    assert "2 x cpu" in outputs[0]
    assert "epoch" not in outputs[1]
    assert not outs[1].exists()
    alone, together = (
        safetensors.numpy.load_file(out / "weights.safetensors")
        for out in (tmp_path / "alone", outs[0])
    )
    for name, array in alone.items():
        np.testing.assert_allclose(together[name], array, atol=1e-4, err_msg=name)

    # The second process has no copy of the folder, and hears of it only from the first.
    for process in pair(start, outs, [short] * 2):
        assert "already holds a run" in finish(process, 1)
    before = outcome(outs[0])
    (outs[0] / "summary.json").unlink()
    outputs = [finish(process) for process in pair(start, outs, [f"{short} --resume"] * 2)]
    assert "Resuming at step 9" in outputs[0]
    assert outcome(outs[0]) == before


@pytest.mark.long
def test_processes_with_different_options_all_refuse(start, tmp_path):
    for process in pair(start, [tmp_path] * 2, ["--seed 1", "--seed 2"]):
        assert "differ in their options" in finish(process, 1)


def test_the_core_imports_neither_flax_nor_matplotlib():
    script = "import sys; from optax_ts import *; "
    script += "print({'flax', 'matplotlib', 'tyro'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_help_does_not_load_jax():
    script = "from optax_ts.training import cli; cli.main(['train', '--help'])"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script], capture_output=True, text=True
    )
    assert "preconditioned-two-step" in done.stdout
    assert " tyro\n" in done.stderr
    assert " jax\n" not in done.stderr


@pytest.mark.long
def test_another_process_goes_on_with_a_comparison_and_reuses_its_compilations(tmp_path):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_COMPILATION")}
    environment |= {"XDG_CACHE_HOME": str(tmp_path)}
    options = "compare --epochs 2 --trials 3 --seeds 2 --optimizers muon --out".split()  # noqa: SIM905
    listings = []
    for out in "first", "first", "second":
        command = [sys.executable, "-m", "optax_ts", *options, str(tmp_path / out)]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        listings.append(sorted(tmp_path.glob("optax-ts/compiled/jit_mapped-*-cache")))
    assert listings[0]
    largest = [max(listing, key=lambda path: path.stat().st_size) for listing in listings]
    assert largest[0] == largest[2]
