"""The two-step method in an Optax chain, fitting a linear model from noisy minibatches.

    python examples/chain.py

It ends with every weight within 0.02 of the truth.
"""

import jax
import jax.numpy as jnp
import optax

import optax_ts

STEPS = 500
truth = jnp.linspace(-1, 1, 20)

optimizer = optax.chain(
    optax.clip_by_global_norm(1.0),
    optax.add_decayed_weights(1e-4),
    # Last in the chain, because it reads its momentum off the weights.
    optax_ts.two_step(optax.linear_schedule(0.02, 0.0, STEPS), **optax_ts.presets.nesterov(0.9)),
)


@jax.jit
def step(
    weights: jax.Array, state: optax.OptState, key: jax.Array
) -> tuple[jax.Array, optax.OptState]:
    x_key, noise_key = jax.random.split(key)
    x = jax.random.normal(x_key, (32, 20))
    y = x @ truth + 0.1 * jax.random.normal(noise_key, (32,))
    grads = jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(weights)
    updates, state = optimizer.update(grads, state, weights)
    return optax.apply_updates(weights, updates), state


weights = jnp.zeros(20)
state = optimizer.init(weights)
for key in jax.random.split(jax.random.key(0), STEPS):
    weights, state = step(weights, state, key)

error = float(jnp.abs(weights - truth).max())
print(f"largest error: {error:.4f}")
