"""The largest eigenvalue of a loss's Hessian, from Hessian-vector products."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BASIS = 20  # The most Lanczos vectors kept at once. Each is as large as the weights.
_SHORTEST_PASS = 4  # Products: two to start a pass, and two Lanczos vectors.


def sharpness(
    loss_fn: Callable[..., Any],
    params: Any,
    *args: Any,
    max_products: int = 100,
    tolerance: float = 1e-2,
    seed: int = 0,
) -> float:
    """Estimate the largest eigenvalue of the Hessian of `loss_fn(params, *args)` in `params`.

    ARPACK's Lanczos iteration runs on the host, in passes of up to 22 Hessian-vector products, so
    call this outside `jax.jit`. The product is compiled once, and used again by later calls with
    the same `loss_fn` and shapes. The estimate approaches the eigenvalue from below.

    Args:
        loss_fn: A pure function that returns a real scalar. It may contain `jax.custom_vjp`.
        params: Any pytree. Its floating and complex leaves are the weights; the rest is held fixed.
        *args: Further arguments of `loss_fn`, such as a batch. Arrays and floats are traced.
        max_products: The budget of Hessian-vector products, at least 4. When it is spent, the
            estimate so far is returned.
        tolerance: Stop after a pass that leaves `|H v - value v| <= tolerance * |value|`.
        seed: The seed of the starting vector.

    Returns:
        The largest algebraic eigenvalue, which is negative at a strict maximum.

    Examples:
        >>> def loss(params, scale):
        ...     return scale * params["w"] ** 2 - 50 * params["b"] ** 2
        >>> round(sharpness(loss, {"w": 1.0, "b": 1.0}, 3.0), 3)
        6.0
    """
    if not max_products >= _SHORTEST_PASS:
        raise ValueError(f"max_products is {max_products}. Allow at least {_SHORTEST_PASS}.")
    if not tolerance >= 0:
        raise ValueError(f"tolerance is {tolerance}. Pass 0 or more, such as 0.01.")
    product, size, dtype = _hessian(loss_fn, params, args)
    if size <= min(max_products, _BASIS):
        dense = np.stack([product(column) for column in np.eye(size, dtype=dtype)])
        return float(np.linalg.eigvalsh(dense)[-1])
    start = np.random.default_rng(seed).standard_normal(size, dtype)
    return _top_eigenvalue(product, start, int(max_products), tolerance)


def _top_eigenvalue(
    product: Callable[[np.ndarray], np.ndarray], vector: np.ndarray, budget: int, tolerance: float
) -> float:
    from scipy.linalg import norm
    from scipy.sparse.linalg import LinearOperator, eigsh

    vector = vector / norm(vector)
    image = product(vector)
    # ARPACK cannot see a null space, so it gets I + H / scale, whose top eigenvalue is >= 1/2.
    scale = 2 * float(norm(image))
    if scale == 0:
        return 0.0
    shifted = LinearOperator(
        (vector.size, vector.size), matvec=lambda v: v + product(v) / scale, dtype=vector.dtype
    )
    while True:
        # ARPACK returns nothing if it stops short of its tolerance. An infinite one makes it hand
        # back its estimate after one pass, which leaves the stopping rule and the budget to us.
        basis = min(budget - 2, _BASIS, vector.size - 1)
        start = vector + image / scale
        values, vectors = eigsh(shifted, k=1, which="LA", v0=start, ncv=basis, tol=np.inf)
        value, vector = (float(values[0]) - 1) * scale, vectors[:, 0].copy()
        budget -= basis + 2
        if budget < _SHORTEST_PASS:
            return value
        image = product(vector)
        if norm(image - value * vector) <= tolerance * abs(value):
            return value


class _Layout(NamedTuple):
    """What the compiled product must know of `(params, args, loss_fn)` beside its arrays."""

    treedef: Any
    static_leaves: tuple[Any, ...]  # `None` where the leaf is traced.
    sizes: tuple[int, ...]  # The number of real weights in each leaf of `params`.


def _hessian(
    loss_fn: Callable[..., Any], params: Any, args: tuple[Any, ...]
) -> tuple[Callable[[np.ndarray], np.ndarray], int, np.dtype]:
    """Return the Hessian as a function of flat real vectors, with their size and type."""
    leaves, treedef = jax.tree.flatten((params, args, loss_fn))
    traceable = jax.Array | np.ndarray | np.number | float | complex
    arrays = [jnp.asarray(leaf) if isinstance(leaf, traceable) else None for leaf in leaves]
    candidates = arrays[: len(jax.tree.leaves(params))]
    sizes = tuple(_real_size(array) for array in candidates)
    if not any(sizes):
        raise ValueError(f"params holds no weights: {params!r}. Pass floating-point arrays.")
    double = any(x is not None and x.dtype in (np.float64, np.complex128) for x in candidates)
    static = tuple(leaf if x is None else None for leaf, x in zip(leaves, arrays, strict=True))
    layout = _Layout(treedef, static, sizes)
    try:
        compiled = _compile(layout)
    except TypeError:  # Something in the layout cannot be hashed, so it cannot be cached.
        compiled = _compile.__wrapped__(layout)

    def product(vector: np.ndarray) -> np.ndarray:
        result = compiled(arrays, vector)
        if isinstance(result, jax.core.Tracer):
            raise ValueError(
                "sharpness was traced, but its eigensolver runs on the host. "
                "Call it outside jit, vmap and grad; it compiles the costly part itself."
            )
        if not np.isfinite(image := np.asarray(result)).all():
            raise ValueError(
                "A Hessian-vector product holds NaN or infinity. Check that params and the data "
                "are finite, and that the loss has second derivatives there."
            )
        return image

    return product, sum(sizes), np.dtype(np.float64 if double else np.float32)


def _real_size(array: jax.Array | None) -> int:
    if array is None or not jnp.issubdtype(array.dtype, jnp.inexact):
        return 0
    return array.size * (2 if jnp.iscomplexobj(array) else 1)


@functools.lru_cache(maxsize=4)
def _compile(layout: _Layout) -> Callable[..., jax.Array]:
    def loss(move: jax.Array, arrays: list[Any]) -> jax.Array:
        leaves = [s if x is None else x for s, x in zip(layout.static_leaves, arrays, strict=True)]
        for i, part in enumerate(jnp.split(move, list(itertools.accumulate(layout.sizes[:-1])))):
            if part.size:
                if jnp.iscomplexobj(leaves[i]):
                    part = jax.lax.complex(*jnp.split(part, 2))
                leaves[i] = leaves[i] + part.reshape(leaves[i].shape).astype(leaves[i].dtype)
        params, args, loss_fn = jax.tree.unflatten(layout.treedef, leaves)
        return loss_fn(params, *args)

    def product(arrays: list[Any], vector: jax.Array) -> jax.Array:
        # Reverse mode twice, because forward mode cannot pass through `jax.custom_vjp`.
        _, pull_back = jax.vjp(lambda move: jax.grad(loss)(move, arrays), jnp.zeros_like(vector))
        return pull_back(vector)[0]

    return jax.jit(product)
