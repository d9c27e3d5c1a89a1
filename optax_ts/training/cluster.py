"""The devices and processes that share a run. Each holds all the weights and part of a batch."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from optax_ts.training.errors import UserError

T = TypeVar("T")


def join(coordinator: str, num_processes: int | None, process_id: int | None) -> None:
    """Waits for the other processes. It must come before JAX first uses a device."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal()):
        raise UserError(f"--coordinator {coordinator} is not an address. Give HOST:PORT.")
    try:
        jax.distributed.initialize(coordinator, num_processes, process_id)
    except ValueError as error:
        raise UserError(f"{error} Give --num-processes and --process-id.") from error


def is_leader() -> bool:
    """Says whether this is the one process that reads and writes the run's folder."""
    return jax.process_index() == 0


def from_leader(task: Callable[[], T]) -> T:
    """Runs `task` in the leader alone, and gives every process its result or its `UserError`."""
    if jax.process_count() == 1:
        return task()
    message = b""
    if is_leader():
        try:
            message = pickle.dumps(task())
        except UserError as error:
            message = pickle.dumps(error)
    size = int(multihost_utils.broadcast_one_to_all(np.uint32(len(message))))
    sent = multihost_utils.broadcast_one_to_all(np.frombuffer(message.ljust(size), np.uint8))
    result = pickle.loads(sent.tobytes())
    if isinstance(result, UserError):
        raise result
    return result


def all_agree(value: Any) -> bool:
    """Says whether every process holds an equal value."""
    same = value == from_leader(lambda: value)
    return jax.process_count() == 1 or bool(multihost_utils.process_allgather(np.bool_(same)).all())


def batch_sharding(batch_size: int, devices_each: int | None) -> jax.NamedSharding:
    """Splits a batch over the first `devices_each` devices of every process."""
    if devices_each is not None and devices_each > jax.local_device_count():
        raise UserError(
            f"--devices {devices_each} is more than JAX sees. "
            f"Give at most {jax.local_device_count()}."
        )
    devices = [
        device
        for process in range(jax.process_count())
        for device in jax.local_devices(process)[:devices_each]
    ]
    if batch_size % len(devices):
        raise UserError(
            f"--batch-size {batch_size} cannot be split over {len(devices)} devices. "
            f"Give a multiple of {len(devices)}, or fewer --devices."
        )
    mesh = jax.sharding.Mesh(np.array(devices), ("batch",), (jax.sharding.AxisType.Auto,))
    return jax.NamedSharding(mesh, jax.P("batch"))


def local(tree: T) -> T:
    """Returns this process's own copy of a replicated tree."""
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


def replicate(tree: T, everywhere: jax.NamedSharding) -> T:
    """Puts a whole copy of the tree, which every process holds, on every device."""

    def one(leaf: Any) -> jax.Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(one(jax.random.key_data(leaf)))
        return jax.make_array_from_process_local_data(everywhere, np.asarray(leaf), leaf.shape)

    return jax.tree.map(one, tree)
