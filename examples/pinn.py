"""A physics-informed network in Equinox, which finds a solution and an unknown constant together.

    python examples/pinn.py

It needs Equinox. The heat equation u_t = k u_xx is enforced at random points, and 64 readings of u
are given. The run starts from k = 1 and ends within 1% of the true 0.1.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

import optax_ts

TRUE_DIFFUSIVITY = 0.1


class Heat(eqx.Module):
    """The temperature at a place and a time, both in [0, 1]."""

    network: eqx.nn.MLP
    diffusivity: jax.Array

    def __call__(self, x: jax.Array, t: jax.Array) -> jax.Array:
        return self.network(2 * jnp.stack([x, t]) - 1)

    def residual(self, x: jax.Array, t: jax.Array) -> jax.Array:
        return jax.grad(self, 1)(x, t) - self.diffusivity * jax.grad(jax.grad(self))(x, t)


def loss(model: Heat, key: jax.Array) -> jax.Array:
    x, t = jax.random.uniform(jax.random.key(1), (2, 64))
    readings = jnp.sin(jnp.pi * x) * jnp.exp(-TRUE_DIFFUSIVITY * jnp.pi**2 * t)
    residuals = jax.vmap(model.residual)(*jax.random.uniform(key, (2, 128)))
    return jnp.mean((jax.vmap(model)(x, t) - readings) ** 2) + jnp.mean(residuals**2)


def main(steps: int = 2000) -> float:
    """Returns the constant that it has found."""
    network = eqx.nn.MLP(2, "scalar", 32, depth=2, activation=jnp.tanh, key=jax.random.key(0))
    model = Heat(network, jnp.array(1.0))
    optimizer = optax_ts.whitened_two_step(total_steps=steps)
    state = optimizer.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model: Heat, state: optax.OptState, key: jax.Array) -> tuple:
        value, grads = eqx.filter_value_and_grad(loss)(model, key)
        updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, value

    for number, key in enumerate(jax.random.split(jax.random.key(2), steps), start=1):
        model, state, value = step(model, state, key)
        if number % 500 == 0:
            print(f"step {number}: loss {value:.1e}, diffusivity {model.diffusivity:.4f}")
    return float(model.diffusivity)


if __name__ == "__main__":
    main()
