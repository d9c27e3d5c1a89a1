"""The lattice form of a monic polynomial (Eq. 8).

For `H(z) = z**n + c[1] z**(n-1) + ... + c[n]`, the last reflection coefficient `Gamma[n]` is
`+c[n]`, as in the paper. All roots are inside the unit circle exactly when every `|Gamma| < 1`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optax_ts.stability.inputs import Vectors, as_floats, checked, refuse


def step_down(coefficients: Vectors) -> jax.Array:
    """Find the reflection coefficients of a monic polynomial.

    Once some `|Gamma|` is exactly 1, the lower ones are not unique or do not exist. The result is
    then a valid choice (for order 2, that of Eq. 8), or is not finite.

    Args:
        coefficients: `[1, c[1], ..., c[n]]` along the last axis, in the order of `numpy.roots`.

    Returns:
        `[Gamma[1], ..., Gamma[n]]` along the last axis.

    Examples:
        >>> step_down([1.0, -0.75, 0.5]).tolist()
        [-0.5, 0.5]
    """
    polynomial = _checked_vectors("coefficients", coefficients)
    if polynomial.shape[-1] == 0:
        raise ValueError("coefficients is empty. Pass at least the leading 1.")
    if not isinstance(polynomial, jax.core.Tracer):
        array = np.asarray(polynomial)
        not_monic = np.zeros(array.shape, bool)
        not_monic[..., 0] = array[..., 0] != 1
        refuse("coefficients", array, not_monic, "Divide by it to make the polynomial monic.")
    return _step_down(polynomial)


def step_up(reflections: Vectors) -> jax.Array:
    """Build the monic polynomial that has these reflection coefficients.

    Args:
        reflections: `[Gamma[1], ..., Gamma[n]]` along the last axis.

    Returns:
        `[1, c[1], ..., c[n]]` along the last axis.

    Examples:
        >>> step_up([-0.5, 0.5]).tolist()
        [1.0, -0.75, 0.5]
    """
    return _step_up(_checked_vectors("reflections", reflections))


def _checked_vectors(name: str, value: Vectors) -> Any:
    vectors = checked(name, value)
    if np.ndim(vectors) == 0:
        raise ValueError(f"{name} is the scalar {value}. Pass a sequence of them.")
    return vectors


# Both recursions work in place on `[c[1], ..., c[k], Gamma[k+1], ..., Gamma[n]]`. The shape stays
# the same, so they compile as one loop whatever the order.


def _mirror(state: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return `state[k]`, the entries before it reversed, and a mask of those entries."""
    index = jnp.arange(len(state), dtype=k.dtype)
    return state[k], state[k - 1 - index], index < k


def _sweep(stage: Callable[..., jax.Array], state: jax.Array, *, reverse: bool) -> jax.Array:
    """Apply `stage` at each order from 2 up, to every vector along the last axis."""
    if state.shape[-1] < 2:
        return state

    def one(vector: jax.Array) -> jax.Array:
        orders = jnp.arange(1, len(vector))
        return jax.lax.scan(lambda s, k: (stage(s, k), None), vector, orders, reverse=reverse)[0]

    return jnp.vectorize(one, signature="(n)->(n)")(state)


@jax.jit
def _step_down(coefficients: ArrayLike) -> jax.Array:
    def stage(state: jax.Array, k: jax.Array) -> jax.Array:
        gamma, mirrored, lower = _mirror(state, k)
        # The usual (c - gamma * mirrored) / (1 - gamma**2), without its 0 / 0 at gamma = 1.
        even = ratio(jnp.where(lower, state + mirrored, 0), 1 + gamma)
        odd = ratio(jnp.where(lower, state - mirrored, 0), 1 - gamma)
        return jnp.where(lower, (even + odd) / 2, state)

    return _sweep(stage, as_floats(coefficients)[0][..., 1:], reverse=True)


@jax.jit
def _step_up(reflections: ArrayLike) -> jax.Array:
    def stage(state: jax.Array, k: jax.Array) -> jax.Array:
        gamma, mirrored, lower = _mirror(state, k)
        return jnp.where(lower, state + gamma * mirrored, state)

    tail = _sweep(stage, as_floats(reflections)[0], reverse=False)
    return jnp.concatenate([jnp.ones((*tail.shape[:-1], 1), tail.dtype), tail], axis=-1)


def ratio(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """`top / bottom`, with 0 / 0 taken as 0."""
    return top / jnp.where((top == 0) & (bottom == 0), 1, bottom)
