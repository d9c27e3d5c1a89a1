"""One update of a recipe, with the leaves of one shape joined in a stack."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_ts import (
    _compact,
    _gradient_size,
    _leaves,
    _pretrained,
    _reflection,
    _scalars,
    _sized_steps,
    _stacks,
)
from optax_ts._layout import Leaf
from optax_ts._orthogonal import orthogonalized
from optax_ts._stacks import inverse_root, mean
from optax_ts._whitening import Whitening, weight_of_newest

# A leaf takes a shorter step once its buffer is this many times its current gradient.
_STALE = 10.0
# All of a network's leaves do once the whole gradient is this many times smaller than usual.
_SLACK = 2.0

State = dict[str, jax.Array]


class Numbers(NamedTuple):
    """The scalars of one update."""

    count: jax.Array  # type: ignore[assignment]  # Optax's name, which hides tuple.count
    rate: jax.Array
    shrinkage: jax.Array
    sigma0: jax.Array
    next_momentum: jax.Array
    next_sigma1: jax.Array
    calm: jax.Array
    haste: jax.Array

    @property
    def second(self) -> jax.Array:
        """The coefficient of this gradient in the next buffer."""
        return self.next_momentum * self.sigma0 + self.next_sigma1


class _Measures(NamedTuple):
    """What the whole gradient, and those before it, mean for one stack."""

    divisor: jax.Array
    fall: jax.Array  # The divisor over the gradient's usual size, up to 1.
    power: jax.Array  # The mean square of each matrix of the divided gradient,
    white_power: jax.Array  # and that of its next buffer, had the gradients been uncorrelated.
    seen: jax.Array


class Leaves(NamedTuple):
    """The gradients, or the steps made of them, with the state that one update changes."""

    updates: list[jax.Array]
    carries: list[jax.Array]
    states: list[State]
    gradient_size: _gradient_size.SizeState
    reflection: jax.Array
    white_power: jax.Array
    pretrained: jax.Array


def leaf_state(leaf: Leaf, param: jax.Array, whitening: Whitening | None) -> State:
    """Returns what a leaf keeps beside its buffer, before the first update."""
    dtype = _leaves.working_dtype(param.dtype)
    if not leaf.inputs:
        return _sized_steps.vector_init(leaf, jnp.zeros_like(param, dtype))
    factors = whitening.init(leaf, param, jnp.finfo(dtype).dtype) if whitening else {}
    return {"trained": jnp.zeros([], bool)} | factors


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def step_leaves(
    leaves: tuple[Leaf, ...],
    whitening: Whitening | None,
    spare_trained: bool,
    old: Leaves,
    params: list[jax.Array],
    numbers: Numbers,
) -> Leaves:
    """Makes one update. `spare_trained` lowers the rate of matrices that began as trained ones."""
    groups = [
        _Group(places, leaves, old, params)
        for places in _stacks.groups(leaves, old.updates, old.carries, params)
    ]
    scales, size = _gradient_size.update([group.grad for group in groups], old.gradient_size)
    seen, pretrained = _scalars.as_float(size.count), old.pretrained
    matrices = [group for group in groups if group.leaf.inputs and spare_trained]
    verdicts = _pretrained.judge([(group.leaf, group.weights) for group in matrices])
    for group, trained in zip(matrices, verdicts, strict=True):
        group.keep_first(trained, numbers.count)
        pretrained |= group.states[0]["trained"]
    # Steps shorten as the gradient falls below its usual size, or the weights would go on growing
    # once the data is fitted. One that falls while it bounces is making headway, and is spared.
    slowing = jnp.clip(scales.share * _SLACK / numbers.calm**2, 1e-9, 1)
    slowed = numbers._replace(rate=numbers.rate * slowing, shrinkage=numbers.shrinkage / slowing)

    weight = jnp.where(size.count > old.gradient_size.count, scales.weight, 0)
    white = numbers.next_momentum**2 * old.white_power + (numbers.second * weight) ** 2
    fall = jnp.minimum(scales.share / scales.weight, 1)

    results: dict[int, tuple] = {}
    readings = voices = _scalars.as_float(0)
    for group, power in zip(groups, scales.powers, strict=True):
        # Constants in other units must not be slowed because one of them has converged.
        own = numbers if group.leaf.kind == "free" else slowed
        if spare_trained and group.leaf.inputs:
            share = _pretrained.rate_share(group.leaf, group.states[0]["trained"], numbers.haste)
            own = own._replace(rate=own.rate * share)
        measures = _Measures(scales.divisor, fall, power, power * white / scales.weight**2, seen)
        results |= zip(group.places, group.step(whitening, own, measures), strict=True)
        readings, voices = readings + group.readings, voices + group.voices
    reflection = _reflection.update(old.reflection, readings / jnp.maximum(voices, 1), seen)
    steps, carries, states = ([results[k][i] for k in range(len(leaves))] for i in range(3))
    kept = states, size, jnp.where(voices > 0, reflection, old.reflection), white, pretrained
    return Leaves(steps, carries, *jax.tree.map(_leaves.shared_like, kept, old[2:]))


class _Group:
    """Leaves of one kind and one folded shape. It lives for the tracing of one update."""

    def __init__(
        self, places: Sequence[int], leaves: Sequence[Leaf], old: Leaves, params: list[jax.Array]
    ) -> None:
        self.places, self.leaves = places, [leaves[i] for i in places]
        self.leaf, self.states = self.leaves[0], [old.states[i] for i in places]
        columns = [[column[i] for i in places] for column in (old.updates, old.carries, params)]
        self.types = [column[0].dtype for column in columns]
        grad, self.carry, weights = (_stacks.join(self.leaves, column) for column in columns)
        self.dtype = _leaves.working_dtype(self.carry.dtype)
        self.grad, self.weights = grad.astype(self.dtype), weights.astype(self.dtype)
        self.layers = [_stacks.layers(leaf, self.types[1]) for leaf in self.leaves]
        # A fainter gradient is lost in the buffer's rounding, or in that of the direction.
        self.least_power = max(1e-15, (8 * float(jnp.finfo(self.types[1]).smallest_subnormal)) ** 2)
        self.readings = self.voices = _scalars.as_float(0)

    def keep_first(self, trained: jax.Array, count: jax.Array) -> None:
        """Takes the verdict on the weights from the first update, and keeps it from then on."""
        self._keep({"trained": [jnp.where(count == 0, trained, s["trained"]) for s in self.states]})

    def step(self, whitening: Whitening | None, numbers: Numbers, measures: _Measures) -> Any:
        """Returns each leaf's step, buffer and state."""
        count, dtype = numbers.count, self.dtype
        numbers, measures = jax.tree.map(lambda x: x.astype(dtype), (numbers, measures))
        live = self.grad != 0
        weights, grad = jnp.where(live, self.weights, 0), self.grad / measures.divisor
        if self.leaf.kind == "free":  # As in Adam, an entry slows when its own gradient falls.
            grad *= measures.fall

        # Divided by the filter's gain, so that a steady gradient comes out as it went in.
        memory = jnp.maximum(1 - jnp.abs(numbers.next_momentum), 1e-4)
        gain = jnp.abs(numbers.sigma0) + jnp.abs(numbers.second) / memory
        terms = _compact.Terms(numbers.sigma0, numbers.next_momentum, numbers.next_sigma1)
        filtered, carry = _compact.step(terms, count, grad, self.carry, None, recover=False)
        filtered *= inverse_root(gain**2)

        if self.leaf.inputs:
            stored, enough = mean(carry.astype(dtype) ** 2), measures.power * (_STALE * gain) ** 2
            fresh = enough * inverse_root(jnp.maximum(enough, stored)) ** 2
            fresh = jnp.where(measures.power > self.least_power, fresh, 0)
            newest = weight_of_newest(measures.seen, numbers.calm)
            stacks = grad, self._direction(whitening, grad, filtered, newest), weights
            step = _sized_steps.matrix_step(
                self.leaf, stacks, measures.power, live, numbers.rate * fresh, numbers.shrinkage
            )
            readings = _reflection.readings(stored, measures.white_power)
            self.readings = _scalars.as_float(jnp.sum(fresh * readings))
            self.voices = _scalars.as_float(jnp.sum(fresh))
        else:
            step = self._vector_step((grad, filtered, weights), numbers.rate, measures.seen)

        if self.types[2].itemsize < 4:  # A step below half an ulp would otherwise be lost.
            moved = _compact.dithered(weights + step, self.types[2], count)
            step = moved.astype(dtype) - weights
        steps = _stacks.split(self.leaves, jnp.where(live, step, 0), self.types[0])
        return zip(
            steps, _stacks.split(self.leaves, carry, self.types[1]), self.states, strict=True
        )

    def _direction(
        self, whitening: Whitening | None, grad: jax.Array, filtered: jax.Array, newest: jax.Array
    ) -> jax.Array:
        if whitening is None or "inputs" not in self.states[0]:
            return orthogonalized(filtered)
        factors = {k: jnp.concatenate([s[k] for s in self.states]) for k in ("inputs", "outputs")}
        direction, factors = whitening.update(grad, filtered, factors, newest)
        self._keep({name: _stacks.pieces(x, self.layers) for name, x in factors.items()})
        return direction

    def _vector_step(self, stacks: Any, rate: jax.Array, seen: jax.Array) -> jax.Array:
        first = self.states[0]
        state = {k: _stacks.join(self.leaves, [s[k] for s in self.states]) for k in first}
        step, state = _sized_steps.vector_step(self.leaf, stacks, state, rate, seen)
        self._keep({k: _stacks.split(self.leaves, x, first[k].dtype) for k, x in state.items()})
        return step

    def _keep(self, parts: dict[str, Sequence[jax.Array]]) -> None:
        self.states = [s | {k: x[i] for k, x in parts.items()} for i, s in enumerate(self.states)]
