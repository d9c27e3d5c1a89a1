"""Several processes at once. Run as a script, this file is one of them."""

import functools
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_ts.training import cluster
from optax_ts.training.errors import UserError

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

DTYPES = [bool, "u1", "i8", "f8", ">f4", "c8", "U3", "M8[s]", "i2,(2,)f4"]
DTYPES += [jnp.bfloat16, jnp.float8_e4m3fn, jnp.int4]
TREE = {
    "json": [None, True, 2**70, 0.1, math.nan, -math.inf, "é\n", {}, []],
    "arrays": [np.arange(6).reshape(2, 3).astype(dtype).T for dtype in DTYPES],
    "shapes": [np.array(math.nan), np.zeros((0, 3))],
    "lookalike": {"items": [], "dtype": "f4", "shape": [1], "offset": 0},
}


def exactly(tree):
    """Returns text that differs if any type, shape or bit does."""
    return repr(
        jax.tree.map(lambda x: (x.dtype, x.shape, x.tobytes()) if hasattr(x, "dtype") else x, tree)
    )


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except BaseException as error:
        return f"{type(error).__name__}: {error}"


def total(sharding):
    ones = np.ones(sharding.num_devices, np.float32)
    return float(jax.make_array_from_process_local_data(sharding, ones, ones.shape).sum())


def talk(me):
    def throw(error):
        raise error

    cluster._CHUNK_BYTES = 1000
    tasks = {
        "none": lambda: None,
        "who": lambda: (np.int64(me),),
        "refusal": lambda: throw(UserError("No room.")),
        "bug": lambda: throw(OSError("disk")),
        "interrupt": lambda: throw(KeyboardInterrupt()),
        "object": lambda: Path("run"),
    }
    heard = {name: outcome(cluster.from_leader, task) for name, task in tasks.items()}
    heard["tree"] = exactly(cluster.from_leader(lambda: None if me else TREE))
    heard["anyone"] = [cluster.anyone(flag) for flag in (False, me == 0, me == 1, True)]
    shuffled = dict([("a", math.nan), ("b", 1)][:: -1 if me else 1])
    heard["agree"] = [cluster.all_agree(shuffled), cluster.all_agree({"seed": me})]
    heard["devices"] = [total(cluster.batch_sharding(4, each)) for each in (None, 1)]
    heard["uneven"] = outcome(cluster.batch_sharding, 4, me + 1)
    if me == 0:
        heard["left"] = [outcome(cluster.anyone, False), outcome(cluster.from_leader, dict)]
    print("heard", json.dumps(heard))
    sys.exit(3 * me)


def dawdle(me):
    sharding = cluster.batch_sharding(4, None)
    time.sleep(35 * me)  # Gloo's deadline is 30 s.
    print("heard", total(sharding))


def stall(me):
    print("ready", flush=True)
    time.sleep(600 * me)
    cluster.wait_for_all()


def die(me):
    if me:
        signal.raise_signal(signal.SIGTERM)
    print("heard", json.dumps(outcome(cluster.wait_for_all)), flush=True)


def fail_in_a_step(me):
    cluster._LEAVE_SECONDS = 1
    sharding = cluster.batch_sharding(4, None)
    if me == 0:
        raise OSError("disk")
    total(sharding)


class Pair:
    """Starts two processes with two CPU devices each, and kills what is left of them."""

    def __init__(self, arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        variables = {
            "JAX_PLATFORMS": "cpu",
            "JAX_NUM_CPU_DEVICES": "2",
            "JAX_COORDINATOR_BIND_ADDRESS": address,
        }
        self.processes = [
            subprocess.Popen(
                [sys.executable, *arguments(address, str(me))],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for me in range(2)
        ]

    def __enter__(self):
        return self.processes

    def __exit__(self, *_):
        for process in self.processes:
            with process:
                process.kill()


def play(scene):
    return Pair(lambda address, me: [__file__, scene.__name__, address, me])


def finish(process, status=None):
    """Returns the output of a process that ends with this status, or else with any failure."""
    output, _ = process.communicate(timeout=120)
    assert process.returncode != 0 if status is None else process.returncode == status, output
    return output


def report(output):
    (line,) = (line for line in output.splitlines() if line.startswith("heard "))
    return json.loads(line.removeprefix("heard "))


@pytest.fixture(scope="module")
def heard():
    with play(talk) as (leader, other):
        reports = report(finish(leader, 0)), report(finish(other, 3))
    return lambda name: [entry.get(name) for entry in reports]


def test_json_and_arrays_arrive_bit_for_bit(heard):
    assert heard("tree") == [exactly(TREE)] * 2
    assert heard("none") == [None, None]
    assert heard("who") == [[0], [0]]


def test_whatever_the_leader_raises_reaches_the_other(heard):
    assert heard("refusal") == ["UserError: No room."] * 2
    assert heard("bug") == ["OSError: disk", "UserError: Process 0 failed: OSError('disk')"]
    assert heard("interrupt") == ["KeyboardInterrupt: "] * 2


def test_objects_are_neither_sent_nor_received(heard):
    assert all("exchange JSON and arrays" in message for message in heard("object"))
    with pytest.raises(TypeError, match="exchange JSON and arrays"):
        cluster._encode(np.array([print]))
    with pytest.raises(ValueError, match="OBJECT"):
        cluster._decode(b'{"dtype": "O", "shape": [1], "offset": 0}\n' + bytes(8))


def test_processes_vote(heard):
    assert heard("anyone") == [[False, True, True, True]] * 2
    assert heard("agree") == [[True, False]] * 2


def test_a_batch_spans_the_processes(heard):
    assert heard("devices") == [[4, 2]] * 2
    assert all("differ in `batch_size` or `devices`" in message for message in heard("uneven"))


def test_a_process_that_exits_is_missed_at_every_later_call(heard):
    assert heard("left")[0] == ["UserError: Process 1 has stopped. Its own output says why."] * 2


def test_one_process_needs_no_others():
    assert [cluster.anyone(False), cluster.anyone(True)] == [False, True]
    assert cluster.all_agree({"loss": math.nan})
    assert cluster.from_leader(lambda: TREE) is TREE


def test_ctrl_c_ends_a_process_that_is_waiting_and_then_the_other():
    with play(stall) as (leader, other):
        assert "ready\n" in leader.stdout
        time.sleep(0.5)
        leader.send_signal(signal.SIGINT)
        finish(leader, -signal.SIGINT)
        finish(other)


@pytest.mark.long
def test_sigterm_ends_a_process_and_then_the_leader():
    with play(die) as (leader, other):
        finish(other, -signal.SIGTERM)
        assert "UserError: Another process has died" in report(finish(leader))


def test_a_process_that_fails_while_the_other_is_in_a_step_ends_both():
    with play(fail_in_a_step) as (leader, other):
        assert "OSError: disk" in finish(leader, 1)
        finish(other)


@pytest.mark.long
def test_a_process_may_come_late_to_its_first_step():
    with play(dawdle) as processes:
        assert [report(finish(process, 0)) for process in processes] == [4, 4]


@pytest.mark.long
def test_a_signal_to_either_process_saves_and_the_run_goes_on_bit_for_bit(tmp_path):
    def train(out, extra=""):
        options = f"--model mlp --epochs 10 --checkpoint-seconds 1000 {extra}"
        return Pair(
            lambda address, me: [
                *f"-m optax_ts train {options} --num-processes 2 --process-id {me}".split(),
                *["--coordinator", address, "--out", str(tmp_path / out)],
            ]
        )

    steps = [0]
    for who, number, extra in (1, signal.SIGTERM, ""), (0, signal.SIGINT, "--resume"):
        with train("broken", extra) as processes:
            assert any(line.startswith("epoch") for line in processes[0].stdout)
            processes[who].send_signal(number)
            outputs = [finish(process, 130) for process in processes]
        (step,) = (int(path.name) for path in (tmp_path / "broken/checkpoints").iterdir())
        assert f"Stopped after step {step}." in outputs[0]
        assert step > steps[-1]
        steps.append(step)
    for out, extra in ("broken", "--resume"), ("whole", ""):
        with train(out, extra) as processes:
            for process in processes:
                finish(process, 0)
    broken, whole = (tmp_path / out / "weights.safetensors" for out in ("broken", "whole"))
    assert broken.read_bytes() == whole.read_bytes()


def srun(tasks, machines, place):
    names = "JOB_ID", "NTASKS", "STEP_NUM_TASKS", "PROCID", "STEP_NUM_NODES", "LOCALID"
    values = 7, tasks, tasks, 1, machines, place
    return {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}


def mpirun(tasks, here, place):
    values = {"SIZE": tasks, "RANK": 1, "LOCAL_SIZE": here, "LOCAL_RANK": place}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("variables", "given", "expected"),
    [
        (srun(2, 2, 0), (None, None), (2, 1, None)),
        (srun(16, 2, 1), (None, None), (16, 1, 1)),
        (mpirun(2, 1, 0), (None, None), (2, 1, None)),
        (mpirun(16, 8, 1), (None, None), (16, 1, 1)),
        (srun(2, 2, 0) | mpirun(16, 8, 1), (None, None), (16, 1, 1)),
        (srun(4, 2, 1) | {"JAX_LOCAL_DEVICE_IDS": "4,5,6,7"}, (None, None), (4, 1, None)),
        (srun(2, 2, 0), (3, 0), (3, 0, None)),
        ({"SLURM_JOB_ID": "7"}, (2, 0), (2, 0, None)),
    ],
)
def test_only_processes_that_share_a_machine_are_held_to_one_gpu(
    monkeypatch, variables, given, expected
):
    def initialize(address, count, index, local_device_ids, cluster_detection_method, **_):
        assert cluster_detection_method == "deactivate"
        raise LookupError(count, index, local_device_ids)

    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(LookupError) as caught:
        cluster.join("127.0.0.1:1", *given)
    assert caught.value.args == expected
    assert signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (cluster.join, ("host", 2, 0), "`coordinator=host` is not an address"),
        (cluster.join, ("127.0.0.1:1", 2, None), "give `num_processes` and `process_id`"),
        (cluster.join, ("127.0.0.1:1", 2, 2), "`process_id=2` must be"),
        (cluster.batch_sharding, (30, 4), "`batch_size=30` cannot be split over 4 devices"),
        (cluster.batch_sharding, (32, 99), "`devices=99` is more than JAX sees"),
    ],
)
def test_errors_name_the_argument(monkeypatch, function, arguments, message):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(UserError, match=message):
        function(*arguments)


if __name__ == "__main__":
    scene, address, me = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    jax.distributed.initialize = functools.partial(
        jax.distributed.initialize, heartbeat_timeout_seconds=10
    )
    cluster.join(address, 2, int(me))
    globals()[scene](int(me))
