"""What both recipes do: the two-step filter, then a direction, then a step sized by the weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_ts import (
    _gradient_size,
    _layout,
    _leaves,
    _pretrained,
    _recipe_rate,
    _reflection,
    _scalars,
)
from optax_ts._recipe_step import Leaves, Numbers, leaf_state, step_leaves
from optax_ts._whitening import Whitening

# The limit on rate / (1 - momentum). It admits 0.1 and 0.95, even when rounded to bfloat16.
_MOST_REACH = 2.2
# Bouncing steps cancel and make no matrix grow, so weight decay fades out below this `calm`.
_FADE = 0.4


class RecipeState(NamedTuple):
    """State of `preconditioned_two_step` and `whitened_two_step`.

    Attributes:
        count: The number of updates made so far.
        carry: The buffer of the two-step filter, as in `ScaleByTwoStepState`.
        reflection: The running estimate of `cos(g[k], g[k-1])` times the momentum.
        white_power: The mean square that uncorrelated gradients would have left in `carry`.
        coefficients: The `rho0`, `sigma0` and `sigma1` of the last update.
        open_steps: The number of updates that were made before `total_steps` was known.
        gradient_size: The usual size of the whole gradient.
        pretrained: Whether the first update found the weights to be trained already.
        leaves: What else each leaf keeps, in the order of `layout`. A matrix has its own such
            verdict and any whitening factors; another leaf has its gradient's mean squares.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    carry: optax.Updates
    reflection: jax.Array
    white_power: jax.Array
    coefficients: tuple[jax.Array, jax.Array, jax.Array]
    open_steps: jax.Array
    gradient_size: _gradient_size.SizeState
    pretrained: jax.Array
    leaves: Any


def recipe(
    whitening: Whitening | None,
    *,
    total_steps: Any,
    learning_rate: Any,
    rho0: Any,
    sigma0: Any,
    sigma1: Any,
    shrinkage: Any,
    layout: _layout.Corrections | None,
) -> optax.GradientTransformationExtraArgs:
    """Builds a recipe from its public arguments. Without `whitening`, it orthogonalises."""
    if total_steps is not None:
        _scalars.check_positive(total_steps=total_steps)
    _scalars.check_nonnegative(shrinkage=shrinkage)
    if learning_rate is not None:
        _scalars.check_nonnegative(learning_rate=learning_rate)
    given = _given_coefficients(rho0, sigma0, sigma1)
    with jax.ensure_compile_time_eval():  # So that it is checked under `jit` too.
        default = (
            _recipe_rate.open_rate(0)
            if total_steps is None
            else _recipe_rate.default_rate(total_steps)
        )
    _check_reach(default if learning_rate is None else learning_rate, 1.9 if rho0 is None else rho0)

    def init(params: optax.Params) -> RecipeState:
        found = zip(_layout.layout(params, layout).leaves, jax.tree.leaves(params), strict=True)
        leaves = tuple(leaf_state(leaf, jnp.asarray(x), whitening) for leaf, x in found if leaf)
        return RecipeState(
            count=jnp.zeros([], jnp.int32),
            carry=_leaves.zeros(params),
            reflection=_scalars.as_float(0),
            white_power=_scalars.as_float(0),
            coefficients=(_scalars.as_float(0), _scalars.as_float(0), _scalars.as_float(0)),
            open_steps=jnp.zeros([], jnp.int32),
            gradient_size=_gradient_size.init(),
            # `optax.tree.map_params` learns a state's shape from an empty model, and needs a leaf
            # wherever a real one has something that is not shaped like the weights.
            pretrained=jnp.zeros([], bool),
            leaves=leaves or jnp.zeros([], jnp.int32),
        )

    def numbers_at(state: RecipeState) -> tuple[Numbers, tuple]:
        count, calm = state.count, _reflection.calm(state.reflection)
        later = optax.safe_increment(count)
        length = _scalars.as_float(later if total_steps is None else total_steps)
        spared = learning_rate is None and not given
        haste = _pretrained.haste(state.pretrained & spared, length)
        now = ahead = _reflection.coefficients(calm, haste)
        if given:
            now, ahead = (tuple(_scalars.at(x, k) for x in given) for k in (count, later))
        return Numbers(
            count=count,
            rate=_recipe_rate.rate_at(count, state.open_steps, total_steps, learning_rate, calm),
            shrinkage=_scalars.float_at(shrinkage, count) * jnp.minimum(calm / _FADE, 1) ** 2,
            sigma0=_scalars.as_float(now[1]),
            next_momentum=_scalars.momentum(ahead[0]),
            next_sigma1=_scalars.as_float(ahead[2]),
            calm=calm,
            haste=haste,
        ), tuple(map(_scalars.as_float, now))

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, RecipeState]:
        del extra_args
        if params is None:
            raise ValueError("A recipe needs the weights. Call update(grads, state, params).")
        structure: Any
        grads, structure = jax.tree.flatten(updates, is_leaf=lambda leaf: leaf is None)
        weights, carries = structure.flatten_up_to(params), structure.flatten_up_to(state.carry)
        trained = _trained(_layout.layout(params, layout), grads, weights)
        places, slots, kinds = zip(*trained, strict=True) if trained else ((), (), ())
        own = list(state.leaves) if isinstance(state.leaves, tuple | list) else []
        live_grads, live_carries, live_weights = (
            [jnp.asarray(column[i]) for i in places] for column in (grads, carries, weights)
        )
        states = [own[i] for i in slots]
        shared = state.gradient_size, state.reflection, state.white_power, state.pretrained
        old = Leaves(live_grads, live_carries, states, *shared)
        numbers, coefficients = numbers_at(state)
        step = functools.partial(step_leaves, kinds, whitening, learning_rate is None)
        new = _with_automatic_axes(step, old, live_weights, numbers)

        steps = [_no_step(grad, carry) for grad, carry in zip(grads, carries, strict=True)]
        for place, slot, *results in zip(places, slots, *new[:3], strict=True):
            steps[place], carries[place], own[slot] = results
        count = optax.safe_increment(state.count)
        return structure.unflatten(steps), RecipeState(
            count=count,
            carry=structure.unflatten(carries),
            reflection=new.reflection,
            white_power=new.white_power,
            coefficients=coefficients,
            open_steps=jnp.copy(count) if total_steps is None else state.open_steps,
            gradient_size=new.gradient_size,
            pretrained=new.pretrained,
            leaves=tuple(own) or state.leaves,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _given_coefficients(rho0: Any, sigma0: Any, sigma1: Any) -> tuple | None:
    """Returns the checked coefficients if the user has passed any, with the rest filled in."""
    if rho0 is None and sigma0 is None and sigma1 is None:
        return None
    rho0, sigma0 = 1.9 if rho0 is None else rho0, 1.0 if sigma0 is None else sigma0
    sigma1 = _scalars.default_sigma1(sigma0, sigma1, share=0.65)
    _scalars.check_finite(sigma0=sigma0, sigma1=sigma1)
    _scalars.check_rho(rho0)
    return rho0, sigma0, sigma1


def _check_reach(rate: Any, rho0: Any) -> None:
    """Refuses a rate at which one direction, repeated by the momentum, outgrows the weights."""
    rate, rho0 = _scalars.known(rate), _scalars.known(rho0)
    if rate is not None and rho0 is not None and rate > _MOST_REACH * (2 - rho0):
        raise ValueError(
            f"learning_rate={rate:.3g} with rho0={rho0:g} would make the weights run away: a "
            "recipe's rate is the share of its own size by which a matrix moves in each step. "
            "Leave both at their defaults, or keep learning_rate below 2 - rho0."
        )


def _trained(layout: _layout.Layout, grads: list, weights: list) -> list[tuple]:
    """Returns, for each leaf with a gradient, its places in `grads` and `layout`, and its kind."""
    entries, slot, found = iter(layout.leaves), 0, []
    for place, (grad, subtree) in enumerate(zip(grads, weights, strict=True)):
        for _ in jax.tree.leaves(subtree):  # A gradient of None may stand for several leaves.
            if leaf := next(entries):
                found += [(place, slot, leaf)] * _leaves.is_trained(grad)
                slot += 1
    return found


def _no_step(grad: Any, carry: Any) -> Any:
    if grad is None or carry is None:
        return None
    return grad if _leaves.is_inexact(carry) else jnp.zeros_like(carry)


def _with_automatic_axes(step: Callable[..., Leaves], old: Leaves, *others: Any) -> Leaves:
    """Explicit axes would ask how to shard each product, which the compiler can decide."""
    for array in jax.tree.leaves((old, others)):
        if axes := (mesh := jax.typeof(array).sharding.mesh).explicit_axes:
            same = jax.tree.map(
                lambda x, on=mesh: jax.NamedSharding(on, jax.typeof(x).sharding.spec), old
            )
            return jax.sharding.auto_axes(step, axes=axes, out_sharding=same)(old, *others)
    return step(old, *others)
