"""The largest eigenvalue of a loss's Hessian, from Hessian-vector products."""

from collections.abc import Callable
from typing import Any

import numpy as np

from optax_ts.stability.objective import Objective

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
        loss_fn: Any pure function that `jax.grad` can differentiate. If JAX cannot differentiate
            its gradient, differences stand in; if it cannot be compiled, it runs as it is.
        params: Any pytree, or a model of NNX, Linen or Equinox. Its floating and complex leaves are
            the weights, but for those that the framework does not train, such as batch statistics.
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
    objective = Objective(loss_fn, params, args)
    return top_eigenpair(objective.product, objective, int(max_products), tolerance, seed)[0]


def top_eigenpair(
    product: Callable[[np.ndarray], np.ndarray],
    objective: Objective,
    budget: int,
    tolerance: float = 1e-2,
    seed: int = 0,
    start: np.ndarray | None = None,
) -> tuple[float, np.ndarray]:
    """Return the largest eigenvalue of a symmetric map of the weights, and its unit vector."""
    from scipy.linalg import norm
    from scipy.sparse.linalg import LinearOperator, eigsh

    size, dtype = objective.size, objective.dtype
    if size <= min(budget, _BASIS):
        dense = np.stack([product(column) for column in np.eye(size, dtype=dtype)])
        values, vectors = np.linalg.eigh(dense)
        return float(values[-1]), vectors[:, -1]

    vector = np.random.default_rng(seed).standard_normal(size, dtype)
    if start is not None:  # The random part lets a new direction overtake the old one.
        vector = start + 0.3 * vector / norm(vector)
    vector = vector / norm(vector)
    image = product(vector)
    # ARPACK cannot see a null space, so it gets I + H / scale, whose top eigenvalue is >= 1/2.
    scale = 2 * float(norm(image))
    if scale == 0:
        return 0.0, vector
    shifted = LinearOperator((size, size), matvec=lambda v: v + product(v) / scale, dtype=dtype)
    while True:
        # ARPACK returns nothing if it stops short of its tolerance. An infinite one makes it hand
        # back its estimate after one pass, which leaves the stopping rule and the budget to us.
        basis = min(budget - 2, _BASIS, size - 1)
        first = vector + image / scale
        values, vectors = eigsh(shifted, k=1, which="LA", v0=first, ncv=basis, tol=np.inf)
        value, vector = (float(values[0]) - 1) * scale, vectors[:, 0].copy()
        budget -= basis + 2
        if budget < _SHORTEST_PASS:
            return value, vector
        image = product(vector)
        if norm(image - value * vector) <= tolerance * abs(value):
            return value, vector
