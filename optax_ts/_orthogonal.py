"""The orthogonalised direction, which needs no state."""

import jax
import jax.numpy as jnp

from optax_ts._stacks import inverse_root

# The Newton-Schulz steps of Dion (Ahn et al., 2025), as Optax lists them.
_NEWTON_SCHULZ = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def orthogonalized(stack: jax.Array) -> jax.Array:
    """Returns each matrix's polar factor, with a root mean square of 1 if it has full rank.

    Optax's Muon takes these steps in a loop with a branch, for which a GPU waits on the host.
    """
    # The products are taken on the shorter side, without a transpose, which a CPU would store.
    tall = stack.shape[1] > stack.shape[2]
    x, identity = stack, jnp.eye(min(stack.shape[1:]), dtype=stack.dtype)[None]
    for number, (a, b, c) in enumerate(_NEWTON_SCHULZ):
        gram = jnp.einsum("ski,skj->sij" if tall else "sik,sjk->sij", x, x)
        if number == 0:  # This scaling of the shorter side leaves no singular value above 1.
            scale = inverse_root(jnp.abs(gram).sum(2, keepdims=True))
            x, gram = x * (scale.mT if tall else scale), gram * scale * scale.mT
        polynomial = a * identity + b * gram + c * (gram @ gram)
        x = x @ polynomial if tall else polynomial @ x
    return x * max(stack.shape[1:]) ** 0.5
