"""The devices and processes that share a run. Each holds all the weights and part of a batch.

Every process must make the same calls in the same order. `from_leader`, `all_agree`, `anyone`,
`wait_for_all` and `batch_sharding` each begin with a roll call, which waits for a process that is
late and raises `UserError` if one has gone.
"""

import atexit
import contextlib
import faulthandler
import hashlib
import json
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_ts._leaves import is_key
from optax_ts.training.errors import UserError

T = TypeVar("T")

_JOIN_SECONDS = 1800  # As long as XLA lets a collective wait on the CPU.
_LEAVE_SECONDS = 300  # As long as JAX lets an exiting process wait for the others.
_CHUNK_BYTES = 2**26  # A message passes through the devices, where memory may be short.
_GONE = -1


def join(coordinator: str, num_processes: int | None, process_id: int | None) -> None:
    """Waits for the other processes. It must come before JAX first uses a device.

    From here on Ctrl-C, like SIGTERM, ends the process at once unless a handler is installed.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal()):
        raise UserError(f"`coordinator={coordinator}` is not an address. Give HOST:PORT.")
    count, index, gpu = _from_launcher()
    count = count if num_processes is None else num_processes
    index = index if process_id is None else process_id
    if count is None or index is None:
        raise UserError("Outside srun and mpirun, give `num_processes` and `process_id`.")
    if not 0 <= index < count:
        raise UserError(f"`process_id={index}` must be from 0 and below `num_processes={count}`.")
    with _ended_by_signals():
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            local_device_ids=None if os.environ.get("JAX_LOCAL_DEVICE_IDS") else gpu,
            cluster_detection_method="deactivate",  # It gives any launched process just one GPU.
            initialization_timeout=_JOIN_SECONDS,
        )
    # In JAX 0.12.1 a collective hangs if the processes compiled it from different source lines.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # Gloo gives a group of devices 30 s to connect, at its first collective. Later ones can wait.
    wait_for_all()
    atexit.register(_leave)


def _from_launcher() -> tuple[int | None, int | None, int | None]:
    """Returns the number of processes, this one's index, and its GPU if it is not to have all."""

    def read(prefix: str, *names: str) -> list[int]:
        return [int(os.environ[prefix + name]) for name in names]

    # Open MPI comes first, because mpirun inside a Slurm job sets the variables of both.
    with contextlib.suppress(KeyError):
        count, index, here, gpu = read(
            "OMPI_COMM_WORLD_", "SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"
        )
        return count, index, gpu if here > 1 else None
    with contextlib.suppress(KeyError):
        count, index, machines, gpu = read(
            "SLURM_", "STEP_NUM_TASKS", "PROCID", "STEP_NUM_NODES", "LOCALID"
        )
        return count, index, gpu if count > machines else None
    return None, None, None


@contextlib.contextmanager
def _ended_by_signals() -> Iterator[None]:
    """Takes SIGTERM back from JAX, whose handler only takes note, and makes Ctrl-C fatal.

    Python cannot raise `KeyboardInterrupt` while JAX waits for another process.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    terminate, interrupt = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    if interrupt is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    except Exception:
        signal.signal(signal.SIGINT, interrupt)
        raise
    finally:
        signal.signal(signal.SIGTERM, terminate or signal.SIG_DFL)


def _leave() -> None:
    """Answers roll calls with `_GONE` until every process does, so that none waits for this one."""
    if not jax.distributed.is_initialized():
        return
    sys.stdout.flush()
    # A process that waits for this one inside a training step never reaches a roll call.
    faulthandler.dump_traceback_later(_LEAVE_SECONDS, exit=True, file=2)
    with contextlib.suppress(UserError):
        while set(_gather(_GONE)) != {_GONE}:
            pass
    faulthandler.cancel_dump_traceback_later()


def _split_over(devices_each: int | None) -> jax.NamedSharding:
    devices = [
        device
        for process in range(jax.process_count())
        for device in jax.local_devices(process)[:devices_each]
    ]
    mesh = jax.sharding.Mesh(np.array(devices), ("batch",), (jax.sharding.AxisType.Auto,))
    return jax.NamedSharding(mesh, jax.P("batch"))


def _pool(combine: Callable, row: np.ndarray, devices_each: int | None = 1) -> np.ndarray:
    """Stacks a row from each device of each process, and gives them all `combine` of the stack.

    `multihost_utils` would take memory on every device, and needs as many in each process.
    """
    sharding = _split_over(devices_each)
    rows = np.tile(row, (len(sharding.addressable_devices), 1))
    shape = sharding.num_devices, row.size
    stack = jax.make_array_from_process_local_data(sharding, rows, shape)
    try:
        pooled = jax.jit(combine, out_shardings=sharding.update(spec=jax.P()))(stack)
        return np.asarray(pooled.block_until_ready())
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # Gloo's failures come as either.
        cause = str(error).partition("\n")[0]
        raise UserError(f"Another process has died or cannot be reached: {cause}") from error


def _first(stack: jax.Array) -> jax.Array:
    return stack[0]


def _gather(number: int) -> list[int]:
    if jax.process_count() == 1:
        return [number]
    row = np.array([number], "<i8").view(np.uint8)  # JAX would cut the number itself to 32 bits.
    return _pool(jnp.ravel, row).view("<i8").tolist()


def _roll_call(number: int) -> list[int]:
    """Returns every process's number, which must not be negative."""
    numbers = _gather(number)
    if _GONE in numbers:
        raise UserError(f"Process {numbers.index(_GONE)} has stopped. Its own output says why.")
    return numbers


def is_leader() -> bool:
    """Says whether this is the one process that reads and writes the run's folder."""
    return jax.process_index() == 0


def wait_for_all() -> None:
    """Returns once every process has called it."""
    _roll_call(0)


def anyone(flag: bool) -> bool:
    """Says whether any process passed True. With several, it waits for the devices' queued work."""
    return any(_roll_call(int(flag)))


def all_agree(value: Any) -> bool:
    """Says whether every process holds the same JSON value, whatever the order of its keys."""
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
    return len(set(_roll_call(int.from_bytes(digest[:7])))) == 1


def from_leader(task: Callable[[], Any]) -> Any:
    """Runs `task` in the leader alone, and gives every process its result.

    The result may hold JSON values and NumPy arrays. Between processes, a tuple becomes a list and
    a NumPy scalar a Python one. If `task` raises, so does the leader, and the others raise a plain
    `UserError`, or `KeyboardInterrupt` if it was that.
    """
    if jax.process_count() == 1:
        return task()
    wait_for_all()
    message = b""
    if is_leader():
        try:
            message = _encode({"result": task()})
        except BaseException as error:
            text = str(error) if isinstance(error, UserError) else f"Process 0 failed: {error!r}"
            with contextlib.suppress(UserError):
                _broadcast(_encode({"error": text, "stop": isinstance(error, KeyboardInterrupt)}))
            raise
    reply = _decode(_broadcast(message))
    if "error" in reply:
        raise KeyboardInterrupt if reply["stop"] else UserError(reply["error"])
    return reply["result"]


def _broadcast(message: bytes) -> bytes:
    size = _roll_call(len(message))[0]
    whole = np.frombuffer(message.ljust(size), np.uint8)
    chunks = np.split(whole, range(_CHUNK_BYTES, size, _CHUNK_BYTES))
    return b"".join(_pool(_first, chunk).tobytes() for chunk in chunks)


def _encode(tree: Any) -> bytes:
    """Returns a line of JSON, followed by the bytes of the arrays that it describes."""
    data = bytearray()

    def describe(value: Any) -> Any:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            # NumPy's own description of bfloat16 and its kin is "some bytes", so they go by name.
            foreign = value.dtype.isbuiltin == 2
            dtype = value.dtype.name if foreign else np.lib.format.dtype_to_descr(value.dtype)
            offset = len(data)
            data.extend(value.tobytes())
            return {"dtype": dtype, "shape": value.shape, "offset": offset}
        if isinstance(value, dict):
            return {"items": describe(list(value.items()))}
        if isinstance(value, list | tuple):
            return [describe(item) for item in value]
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(f"Processes exchange JSON and arrays of plain data, not {value!r}.")

    return json.dumps(describe(tree)).encode() + b"\n" + data


def _decode(message: bytes) -> Any:
    line, _, data = message.partition(b"\n")

    def build(entry: dict[str, Any]) -> Any:
        if "items" in entry:
            return dict(entry["items"])
        dtype = np.lib.format.descr_to_dtype(entry["dtype"])
        # Unlike `np.ndarray`, `np.frombuffer` refuses to read bytes as pointers to objects.
        flat = np.frombuffer(data, dtype, math.prod(entry["shape"]), entry["offset"])
        return flat.reshape(entry["shape"]).copy()

    return json.loads(line, object_hook=build)


def batch_sharding(batch_size: int, devices_each: int | None) -> jax.NamedSharding:
    """Splits a batch over the first `devices_each` devices of every process."""
    if not all_agree([int(batch_size), int(devices_each or jax.local_device_count())]):
        raise UserError("The processes differ in `batch_size` or `devices`. Start them all alike.")
    if devices_each is not None and devices_each > jax.local_device_count():
        raise UserError(
            f"`devices={devices_each}` is more than JAX sees. "
            f"Give at most {jax.local_device_count()}."
        )
    sharding = _split_over(devices_each)
    if batch_size % (count := sharding.num_devices):
        raise UserError(
            f"`batch_size={batch_size}` cannot be split over {count} devices. "
            f"Give a multiple of {count}, or fewer `devices`."
        )
    if jax.process_count() > 1:
        # These devices connect now, while the processes are in step, for the reason in `join`.
        _pool(jnp.sum, np.zeros(1, np.float32), devices_each)
    return sharding


def local(tree: T) -> T:
    """Returns this process's own copy of a replicated tree."""
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def replicate(tree: T, everywhere: jax.NamedSharding) -> T:
    """Puts a whole copy of the tree, which every process holds, on every device."""

    def one(leaf: Any) -> jax.Array:
        if is_key(leaf):
            return jax.random.wrap_key_data(one(jax.random.key_data(leaf)))
        return jax.make_array_from_process_local_data(everywhere, np.asarray(leaf), leaf.shape)

    return jax.tree.map(one, tree)
