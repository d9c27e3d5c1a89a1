"""Opening optimizer states that an earlier release stored.

Stored trees come as dictionaries, lists or named tuples, depending on who wrote them, so leaves are
matched by the names along their paths. Format 1 differs from format 2 in two ways:

- `TwoStepState` had no `prev_step`. It was the weights less `prev_params`, which for 16-bit weights
  was float32.
- The recipe was a pair: the state of its filter, and the mean norm of the filtered gradient,
  `usual_norm`. Its step and the direction in its buffer carry over, and the rest starts afresh.
"""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_ts._leaves import is_key, named
from optax_ts._recipe import RecipeState

T = TypeVar("T")
_Leaves = dict[str, Any]
# A recipe filters normalised gradients, which leave about this root mean square in its buffer.
_BUFFER_SIZE = 0.2


def migrate_state(stored: Any, like: T, params: optax.Params) -> T:
    """Converts an optimizer state that this or any earlier release stored.

    Args:
        stored: The state as it was read without a target, by `flax.serialization.msgpack_restore`
            or by Orbax's `restore`. It may be part of a chain or a wrapper, or lie inside a larger
            tree, such as a Flax `TrainState`.
        like: A tree of the same kind made by this release, such as `optimizer.init(params)`. The
            result takes its structure and types, and its sharding if it has several devices.
        params: The weights that were saved with the state.

    Returns:
        The state, ready for `update`.

    Raises:
        ValueError: `stored` or `params` does not fit `like`.

    Examples:
        >>> import jax.numpy as jnp, optax_ts
        >>> params = jnp.array([1.0])
        >>> stored = {"count": 7, "prev_params": params - 0.25, "prev_grads": 2 * params}
        >>> optax_ts.migrate_state(stored, optax_ts.two_step(0.1).init(params), params).prev_step
        Array([0.25], dtype=float32)
    """
    weights = named(params.fast if isinstance(params, optax.LookaheadParams) else params)
    leaves, wanted = named(stored), named(like)
    for name in [name for name in leaves if name.rpartition(".")[2] == "usual_norm"]:
        leaves = _as_recipe_state(leaves, name, wanted)
    for name in wanted.keys() - leaves.keys():
        start, found, end = f".{name}".partition(".prev_step")
        if found and (previous := f"{start}.prev_params{end}"[1:]) in leaves:
            count = leaves[f"{start}.count"[1:]]
            leaves[name] = _last_step(count, leaves[previous], weights, end[1:])

    if unmatched := sorted(wanted.keys() ^ leaves.keys()):
        has, lacks = ("like", "stored") if unmatched[0] in wanted else ("stored", "like")
        raise ValueError(
            f"{has} has the leaf {unmatched[0]!r}, and {lacks} does not. "
            "Build like from the optimizer and the model that the state was saved with."
        )
    filled = [_fitted(name, leaves[name], leaf) for name, leaf in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), filled)


def _last_step(count: Any, previous: Any, weights: _Leaves, name: str) -> np.ndarray:
    if name not in weights or np.shape(weights[name]) != np.shape(previous):
        raise ValueError(
            f"params has no leaf {name!r} of shape {np.shape(previous)}. "
            "Pass the weights that were saved with the state."
        )
    current, previous = np.asarray(weights[name], previous.dtype), np.asarray(previous)
    moved = _leading(count, previous) > 0
    return np.subtract(
        current, previous, out=np.zeros_like(previous), where=moved & np.isfinite(previous)
    )


def _as_recipe_state(leaves: _Leaves, name: str, wanted: _Leaves) -> _Leaves:
    """Converts the recipe whose `usual_norm` has this name."""
    recipe, lanes = name.removesuffix("1.usual_norm"), np.ndim(leaves[name])
    old = {
        key: leaf for key, leaf in leaves.items() if key.startswith((f"{recipe}0.", f"{recipe}1."))
    }
    # `inject_hyperparams` stored these two while their defaults were numbers.
    injected = {f"{recipe.removesuffix('inner_state.')}hyperparams.{x}" for x in ("rho0", "sigma0")}
    gone = old.keys() | (injected - wanted.keys())
    new = {key: leaf for key, leaf in leaves.items() if key not in gone}
    first = f"{recipe}0."
    new |= {recipe + k.removeprefix(first): x for k, x in old.items() if k.startswith(first)}
    carries = {
        key: np.asarray(leaf)
        for key, leaf in new.items()
        if key.startswith(f"{recipe}carry") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    }
    if entries := sum(math.prod(x.shape[lanes:]) for x in carries.values()):
        squares = (np.square(np.abs(x), dtype=np.float64) for x in carries.values())
        rms = np.sqrt(sum(x.sum(tuple(range(lanes, x.ndim))) for x in squares) / entries)
        factor = _BUFFER_SIZE / np.where(rms > 0, rms, 1)
        new |= {key: x * _leading(factor, x) for key, x in carries.items()}
    for key, like in wanted.items():
        is_factor = key.endswith((".inputs", ".outputs"))  # Only `whitened_two_step` has those.
        if key.startswith(tuple(recipe + x for x in RecipeState._fields[2:])) and not is_factor:
            new[key] = np.zeros(like.shape, like.dtype)
    return new


def _leading(scalar: Any, leaf: np.ndarray) -> np.ndarray:
    """Lines up a state's scalar with one of its buffers, both of which `vmap` may have stacked."""
    return np.expand_dims(scalar, tuple(range(np.ndim(scalar), leaf.ndim)))


def _fitted(name: str, value: Any, like: Any) -> Any:
    if not hasattr(like, "dtype"):
        return value
    if is_key(like):
        return value if is_key(value) else jax.random.wrap_key_data(value)
    if np.shape(value) != like.shape:
        raise ValueError(
            f"The leaf {name!r} has shape {np.shape(value)} in stored and {like.shape} in like. "
            "Build like from the optimizer and the model that the state was saved with."
        )
    sharding = getattr(like, "sharding", None)
    shared = sharding is not None and sharding.num_devices > 1
    return jax.device_put(np.asarray(value).astype(like.dtype), sharding if shared else None)
