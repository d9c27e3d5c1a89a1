"""Hints that let XLA's CPU compiler update donated buffers in place. They change no value.

On a CPU each output is a loop of its own. If one loop overwrites a buffer that another reads, and
neither depends on the other, XLA copies the buffer first, which costs more than the whole update.
Other backends write several outputs from one loop, and these hints would only split it.
"""

import jax
import jax.numpy as jnp


def on_cpu() -> bool:
    """Says whether the hints apply. A wrong answer, for a second backend, only costs time."""
    return jax.default_backend() == "cpu"


def stored(value: jax.Array) -> jax.Array:
    """Makes later loops read `value` from memory and not compute it again from its inputs."""
    return jax.lax.optimization_barrier(value) if on_cpu() else value


def over(old: jax.Array, value: jax.Array, count: jax.Array) -> jax.Array:
    """Returns a new array equal to `value` that seems to need `old`, which jit then keeps to reuse.

    `count` is never negative, but the compiler cannot know that.
    """
    return jnp.where(count < 0, old.astype(value.dtype), value)


def after(earlier: jax.Array, value: jax.Array, count: jax.Array) -> jax.Array:
    """Returns a new array equal to `value`, which is computed only once `earlier` has been."""
    return over(stored(earlier), value, count) if on_cpu() else jnp.copy(value)


def opaque(scalar: jax.Array, count: jax.Array) -> jax.Array:
    """Returns `scalar` in disguise, so that work done with it is repeated and not stored."""
    return over(jnp.zeros_like(scalar), scalar, count)
