"""Hints that let XLA update donated buffers in place. They change no value.

On a CPU each output is a loop of its own. If one loop overwrites a buffer that another reads, and
neither depends on the other, XLA copies the buffer first, which costs more than the whole update.
Other backends write several outputs from one loop, which `stored` and `after` would only split.
"""

import jax
import jax.numpy as jnp

from optax_ts import _leaves


def on_cpu() -> bool:
    """Says whether the CPU's hints apply. A wrong answer, for a second backend, only costs time."""
    return jax.default_backend() == "cpu"


def over(old: jax.Array, value: jax.typing.ArrayLike, count: jax.Array) -> jax.Array:
    """Returns `value` in the type of `old`, to be written over it.

    Returned as it is, an input would be copied by a kernel of its own, and `jit` would not reuse an
    `old` that nothing reads. `count` is never negative, but the compiler cannot know that.
    """
    return _leaves.select(count < 0, old, jnp.asarray(value, old.dtype))


def stored(value: jax.Array) -> jax.Array:
    """Makes later loops read `value` from memory and not compute it again from its inputs."""
    return jax.lax.optimization_barrier(value) if on_cpu() else value


def after(earlier: jax.Array, value: jax.Array, count: jax.Array) -> jax.Array:
    """Returns `value`, to be computed only once `earlier` has been."""
    return over(stored(earlier).astype(value.dtype), value, count) if on_cpu() else value
