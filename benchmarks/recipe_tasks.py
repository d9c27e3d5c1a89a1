"""The tasks on which benchmarks/recipe.py measures `preconditioned_two_step`."""

import functools
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from optax_ts.training import data, models

WIDTH, HEADS, CONTEXT = 64, 4, 32


class Block(nnx.Module):
    """A pre-norm transformer block. Its kernels have two axes, which is what stock Muon expects."""

    def __init__(self, causal: bool, rngs: nnx.Rngs) -> None:
        self.causal = causal
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.qkv = nnx.List(nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs) for _ in range(3))
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        normed = self.norms[0](x)
        q, k, v = (layer(normed).reshape(*x.shape[:2], HEADS, -1) for layer in self.qkv)
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=self.causal).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    """Two blocks, over the characters of a text or the sixteen 8 x 8 patches of an image."""

    def __init__(self, seed: int, *, text: bool) -> None:
        rngs, self.text = nnx.Rngs(seed), text
        self.embed = (nnx.Embed if text else nnx.Linear)(128 if text else 192, WIDTH, rngs=rngs)
        self.places = nnx.Param(0.02 * rngs.normal((CONTEXT if text else 16, WIDTH)))
        self.blocks = nnx.Sequential(*(Block(text, rngs) for _ in range(2)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 128 if text else 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.text:
            x = x.reshape(-1, 4, 8, 4, 8, 3).swapaxes(2, 3).reshape(-1, 16, 192)
        x = self.norm(self.blocks(self.embed(x) + self.places[None]))
        return self.head(x if self.text else x.mean(axis=1))


def digits() -> tuple[data.Examples, data.Examples]:
    return data.hold_out(data.load("digits")[0])


def cifar10() -> tuple[data.Examples, data.Examples]:
    return data.hold_out(data.load("cifar10")[0], 2500)


def python_source() -> tuple[data.Examples, data.Examples]:
    """Returns windows of the standard library's top-level modules, with each next character."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    text = text[text < 128].astype(np.int32)
    windows = text[: len(text) - len(text) % (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    return data.hold_out(data.Examples(windows[:, :-1], windows[:, 1:]), 2500)


def network(name: str, width: float, side: int = 32) -> Callable[[int], nnx.Module]:
    shape = side, side, 3 if side == 32 else 1
    return lambda seed: models.build(name, shape, width=width, seed=seed)


class Task(NamedTuple):
    """A model, its training and validation data, and the length of the rivals' runs."""

    make_model: Callable[[int], nnx.Module]
    load: Callable[[], tuple[data.Examples, data.Examples]]
    batch_size: int
    steps: int
    all_rivals: bool = False


vit = functools.partial(Transformer, text=False)
TASKS = {
    # The recipe was developed on these two.
    "digits": Task(network("mlp", 1, side=8), digits, 32, 360),
    "small-cnn": Task(network("small-cnn", 0.33), cifar10, 128, 1484),
    # These had no part in choosing its defaults.
    "vgg16": Task(network("vgg16", 0.125), cifar10, 32, 600, all_rivals=True),
    "language": Task(functools.partial(Transformer, text=True), python_source, 32, 600, True),
    "vit": Task(vit, cifar10, 128, 360, all_rivals=True),
    "vit-32": Task(vit, cifar10, 32, 1440),
    "vit-512": Task(vit, cifar10, 512, 120),
}
