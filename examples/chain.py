"""An Optax pipeline: clipping, two groups of weights, accumulation, and a rate set from outside.

    python examples/chain.py

It fits a linear model from noisy minibatches, and ends with every weight within 0.02 of the truth.
"""

import jax
import jax.numpy as jnp
import optax

import optax_ts

truth = {"kernel": jnp.linspace(-1, 1, 20), "bias": jnp.array(0.5)}


@optax.inject_hyperparams
def pipeline(learning_rate: float) -> optax.GradientTransformation:
    groups = {
        "decayed": optax.chain(optax.add_decayed_weights(1e-4), optax_ts.two_step(learning_rate)),
        "plain": optax_ts.compact_two_step(learning_rate, **optax_ts.presets.nesterov(0.9)),
    }
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.partition(groups, {"kernel": "decayed", "bias": "plain"}),
    )


# One update from the mean of every four gradients.
optimizer = optax.MultiSteps(pipeline(learning_rate=0.04), every_k_schedule=4)


def predict(params: optax.Params, x: jax.Array) -> jax.Array:
    return x @ params["kernel"] + params["bias"]


@jax.jit
def step(
    params: optax.Params, state: optax.OptState, key: jax.Array
) -> tuple[optax.Params, optax.OptState]:
    x_key, noise_key = jax.random.split(key)
    x = jax.random.normal(x_key, (16, 20))
    y = predict(truth, x) + 0.1 * jax.random.normal(noise_key, (16,))
    grads = jax.grad(lambda p: jnp.mean((predict(p, x) - y) ** 2))(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def main() -> float:
    params = optax.tree.zeros_like(truth)
    state = optimizer.init(params)
    for stage, keys in enumerate(jax.random.split(jax.random.key(0), (3, 400))):
        # The rate lives in the state, so changing it compiles nothing.
        state = optax.tree.set(state, learning_rate=jnp.float32(0.04 / 4**stage))
        for key in keys:
            params, state = step(params, state, key)
        error = float(optax.tree.norm(optax.tree.sub(params, truth), ord="inf"))
        print(f"stage {stage}: largest error {error:.4f}")
    return error


if __name__ == "__main__":
    main()
