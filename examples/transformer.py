"""A Linen transformer whose layers are stacked by `scan`, which learns to sort 16 digits.

    python examples/transformer.py

It needs Flax. It prints how the recipe reads each leaf, and ends with over 99% of the digits of
fresh sequences in their right places.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import optax_ts

LENGTH, FEATURES, LAYERS = 16, 32, 3


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        x += nn.MultiHeadAttention(num_heads=4, name="attention")(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(4 * FEATURES, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(FEATURES, name="down")(hidden), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, digits: jax.Array) -> jax.Array:
        x = nn.Embed(10, FEATURES, name="digits")(digits)
        x += nn.Embed(LENGTH, FEATURES, name="places")(jnp.arange(LENGTH))
        # Each leaf of the blocks gets a first axis that counts the layers.
        stack = nn.scan(
            Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS
        )
        x, _ = stack(name="blocks")(x, None)
        return nn.Dense(10, name="head")(nn.LayerNorm()(x))


def loss(params: optax.Params, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the loss and the accuracy on a fresh batch."""
    digits = jax.random.randint(key, (64, LENGTH), 0, 10)
    logits, wanted = Transformer().apply(params, digits), jnp.sort(digits)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, wanted)
    return losses.mean(), jnp.mean(logits.argmax(-1) == wanted)


def main(steps: int = 400) -> float:
    """Returns the accuracy on the last batch."""
    params = jax.jit(Transformer().init)(jax.random.key(0), jnp.zeros((1, LENGTH), int))
    print(optax_ts.layout(params))
    optimizer = optax_ts.whitened_two_step(total_steps=steps)

    @jax.jit
    def step(params: optax.Params, state: optax.OptState, key: jax.Array) -> tuple:
        grads, accuracy = jax.grad(loss, has_aux=True)(params, key)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, accuracy

    state = optimizer.init(params)
    for number, key in enumerate(jax.random.split(jax.random.key(1), steps), start=1):
        params, state, accuracy = step(params, state, key)
        if number % 100 == 0:
            print(f"step {number}: accuracy {accuracy:.1%}")
    return float(accuracy)


if __name__ == "__main__":
    main()
