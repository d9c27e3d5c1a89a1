"""A user's loss as a function of its trained weights, with its gradient and Hessian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_ts import _leaves, _trained
from optax_ts.stability import programs


class NotFinite(ValueError):
    """A product holds NaN or infinity, and is this error's `product`."""

    def __init__(self, product: np.ndarray) -> None:
        self.product = product
        super().__init__(
            "A Hessian-vector product holds NaN or infinity. Check that params and the data "
            "are finite, and that the loss has second derivatives there."
        )


class Loss(NamedTuple):
    """All that the loss depends on, but for the trained weights."""

    function: Callable[..., Any]
    untrained: Any
    args: tuple[Any, ...]

    def at(self, weights: Any) -> jax.Array:
        value = self.function(_trained.merge(weights, self.untrained), *self.args)
        return value.reshape(()) if getattr(value, "size", 0) == 1 else value


class Objective:
    """The loss at one point. Its vectors are flat, real and on the host.

    Attributes:
        weights: The trained part of the model.
        names: The name of each of its leaves.
        sizes: The number of entries that each leaf has in a vector.
    """

    def __init__(
        self, loss_fn: Callable[..., Any], params: Any, args: tuple[Any, ...], wrt: Any = None
    ) -> None:
        weights, untrained = _trained.split(params, wrt)
        self.weights, self.loss = jax.tree.map(jnp.asarray, weights), Loss(loss_fn, untrained, args)
        like = programs.shapes(self.weights)
        self.sizes, self.dtype = np.array(programs.sizes(like), int), programs.flat_type(like)
        self.size = int(self.sizes.sum())
        if not self.size:
            raise ValueError(f"params holds no weights: {params!r}. Pass floating-point arrays.")
        self.names = [_leaves.name(path) for path, _ in _leaves.with_paths(self.weights)]
        ways = _forward_over_reverse, _reverse_twice, _by_differences
        self._evaluate = programs.bind(ways, self.loss, self.weights)

    def value_and_grad(self) -> tuple[float, np.ndarray]:
        """Costs one product, and saves compiling another program."""
        value, grad, _ = self._on_host(np.zeros(self.size, self.dtype))
        return float(value), grad

    def product(self, vector: np.ndarray) -> np.ndarray:
        """Multiplies by the Hessian."""
        if not np.isfinite(image := self._on_host(vector)[2]).all():
            raise NotFinite(image)
        return image

    def by_leaf(self, vector: np.ndarray) -> np.ndarray:
        """Sums a vector over each leaf."""
        parts = np.split(vector, np.cumsum(self.sizes)[:-1])
        return np.array([part.sum(dtype=np.float64) for part in parts])

    def _on_host(self, vector: np.ndarray) -> list[np.ndarray]:
        results = self._evaluate(vector.astype(self.dtype, copy=False))
        if any(isinstance(x, jax.core.Tracer) for x in results):
            raise ValueError(
                "The call was traced, but its eigensolver runs on the host. "
                "Call it outside jit, vmap and grad; it compiles the costly part itself."
            )
        return list(map(np.asarray, results))


# Each way returns the loss, its gradient and the Hessian times the vector.


def _gradient(loss: Loss, weights: Any) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
    """Returns the gradient and then the loss, as a function of a flat move of the weights."""

    def moved(move: jax.Array) -> jax.Array:
        parts = programs.unravel(move, programs.shapes(weights))
        return loss.at(jax.tree.map(jnp.add, weights, parts))

    return lambda move: jax.value_and_grad(moved)(move)[::-1]


def _forward_over_reverse(loss: Loss, weights: Any, vector: jax.Array) -> tuple:
    """The way of `jax.hessian`, and the fastest."""
    zeros = jnp.zeros_like(vector)
    grad, image, value = jax.jvp(_gradient(loss, weights), (zeros,), (vector,), has_aux=True)
    return value, grad, image


def _reverse_twice(loss: Loss, weights: Any, vector: jax.Array) -> tuple:
    """For a `jax.custom_vjp` that calls itself, which forward mode cannot pass through."""
    grad, pull_back, value = jax.vjp(_gradient(loss, weights), jnp.zeros_like(vector), has_aux=True)
    return value, grad, pull_back(vector)[0]


def _by_differences(loss: Loss, weights: Any, vector: jax.Array) -> tuple:
    """For a gradient that has no derivative in JAX, as when a callback computes it."""
    gradient, leaves = _gradient(loss, weights), jax.tree.leaves(weights)
    share = max(float(jnp.finfo(x.dtype).eps) for x in leaves) ** (1 / 3)
    # No leaf moves by more than that share of its size.
    sizes = [jnp.mean(jnp.abs(x), where=jnp.isfinite(x)) for x in leaves]
    units = jnp.repeat(jnp.fmax(jnp.array(sizes), 0.01), np.array(programs.sizes(leaves)))
    scale = share / jnp.maximum(jnp.abs(vector / units).max(), 1e-18).astype(vector.dtype)
    (grad, value), (ahead, _), (behind, _) = (gradient(s * scale * vector) for s in (0, 1, -1))
    return value, grad, (ahead - behind) / (2 * scale)
