"""Regression: a differential equation and a denoiser in Equinox, and a field in plain JAX."""

import itertools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from optax_ts.training.suite.vision import cifar10
from optax_ts.training.task import Task

# The PINN and the field are fitted about as closely as a GPU's products are rounded by default.
_PRECISION = "highest"


def _psnr(error: jax.Array) -> jax.Array:
    return -10 * jnp.log10(error)


def pinn() -> Task:
    """Helmholtz's equation on [-1, 1] squared, whose solution is sin(pi x) sin(3 pi y)."""

    def exact(point: jax.Array) -> jax.Array:
        return jnp.sin(jnp.pi * point[0]) * jnp.sin(3 * jnp.pi * point[1])

    def solution(network: Any, point: jax.Array) -> jax.Array:
        # It is 0 on the boundary. Unless its inputs are stretched, training starts on a plateau.
        with jax.default_matmul_precision(_PRECISION):
            return (1 - point[0] ** 2) * (1 - point[1] ** 2) * network(3 * point)

    def residual(network: Any, point: jax.Array) -> jax.Array:
        def curvature(axis: jax.Array) -> jax.Array:
            def slope(at: jax.Array) -> jax.Array:
                return jax.jvp(lambda p: solution(network, p), (at,), (axis,))[1]

            return jax.jvp(slope, (point,), (axis,))[1]

        left = sum(map(curvature, jnp.eye(2))) + solution(network, point)
        return left / (1 - 10 * jnp.pi**2) - exact(point)

    def loss(network: Any, points: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.mean(jax.vmap(lambda point: residual(network, point))(points) ** 2)

    def relative_error(network: Any, points: jax.Array) -> jax.Array:
        found, truth = jax.vmap(lambda point: (solution(network, point), exact(point)))(points)
        return jnp.linalg.norm(found - truth) / jnp.linalg.norm(truth)

    def sample(key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (256, 2), minval=-1)

    def make_model(seed: int) -> Any:
        return eqx.nn.MLP(2, "scalar", 48, 3, jnp.tanh, key=jax.random.key(seed))

    return Task(make_model, sample, sample, loss, relative_error)


def photograph() -> Task:
    """A neural field: a 128 x 128 photograph from 64 Fourier features. All pixels are scored."""
    from sklearn.datasets import load_sample_image

    image = load_sample_image("china.jpg")[20:404, 128:512].reshape(128, 3, 128, 3, 3)
    colours = image.mean(axis=(1, 3), dtype=np.float32).reshape(-1, 3) / 255
    phases = np.indices((128, 128)).reshape(2, -1).T / 128 @ np.random.RandomState(0).randn(2, 32)
    features = np.hstack([wave(2 * np.pi * 6 * phases) for wave in (np.sin, np.cos)])

    def make_model(seed: int) -> list[dict[str, np.ndarray]]:
        random = np.random.RandomState(seed)
        return [
            {"w": (random.randn(m, n) / m**0.5).astype(np.float32), "b": np.zeros(n, np.float32)}
            for m, n in itertools.pairwise([64, 96, 96, 96, 3])
        ]

    def loss(layers: Any, batch: Any, key: Any = None) -> jax.Array:
        x, truth = batch
        for i, layer in enumerate(layers):
            x = jnp.matmul(jax.nn.gelu(x) if i else x, layer["w"], precision=_PRECISION)
            x += layer["b"][None]
        return jnp.mean((x - truth) ** 2)

    pixels = features.astype(np.float32), colours
    return Task(make_model, pixels, pixels, loss, lambda *both: _psnr(loss(*both)))


class Denoiser(eqx.Module):
    """Three residual blocks that take a noisy patch, and its level of noise, to the noise."""

    first: eqx.nn.Linear
    level_embedding: eqx.nn.Embedding
    blocks: list[eqx.nn.Sequential]
    last: eqx.nn.Linear

    def __init__(self, seed: int, size: int, levels: int, width: int = 128) -> None:
        keys = iter(jax.random.split(jax.random.key(seed), 6))
        self.first = eqx.nn.Linear(size, width, key=next(keys))
        self.level_embedding = eqx.nn.Embedding(levels, width, key=next(keys))
        self.blocks = [
            eqx.nn.Sequential(
                [eqx.nn.LayerNorm(width), eqx.nn.MLP(width, width, width, 1, jax.nn.silu, key=key)]
            )
            for key in itertools.islice(keys, 3)
        ]
        self.last = eqx.nn.Linear(width, size, key=next(keys))

    def __call__(self, patch: jax.Array, level: jax.Array) -> jax.Array:
        x = self.first(patch) + self.level_embedding(level)
        for block in self.blocks:
            x += block(x)
        return self.last(x)


def denoiser(data_dir: Any) -> Task:
    """The objective of a diffusion model, on 6 x 6 patches of CIFAR-10."""
    spreads = np.geomspace(0.05, 2, 8, dtype=np.float32)

    def patches(examples: Any) -> np.ndarray:
        middle = examples.inputs[:, 4:28, 4:28].reshape(-1, 4, 6, 4, 6, 3).swapaxes(2, 3)
        return middle.reshape(-1, 108).astype(np.float32) / 64 - 2

    def errors(network: Any, clean: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        level_key, noise_key = jax.random.split(key)
        level = jax.random.randint(level_key, clean.shape[:1], 0, len(spreads))
        noise, spread = jax.random.normal(noise_key, clean.shape), jnp.asarray(spreads)[level, None]
        guess = jax.vmap(network)((clean + spread * noise) / jnp.hypot(1.0, spread), level)
        return guess - noise, spread

    def loss(network: Any, clean: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.mean(errors(network, clean, key)[0] ** 2)

    def psnr(network: Any, clean: jax.Array, key: jax.Array) -> jax.Array:
        error, spread = errors(network, clean, key)
        return _psnr(jnp.mean((error * spread / 4) ** 2))

    train, test = map(patches, cifar10(data_dir, 16_000))
    return Task(lambda seed: Denoiser(seed, 108, len(spreads)), train, test, loss, psnr)
