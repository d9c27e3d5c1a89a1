"""Where each leaf sits in a tree, and what the names along its path say about it."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_NORM = re.compile(r"norms?\b|normali[sz]ation|\b(ln|bn|gn|rms)\b")
_NOUNS = {
    word: noun
    for noun, words in {
        "kernel": "kernel kernels proj",
        "weight": "weight",
        "w": "w ws weights",
        "b": "b bs",
        "bias": "bias biases",
        "gain": "scale gain offset",
        "factor": "gamma beta lambda ls layerscale slope g",
        "token": "cls class token",
        "table": "embedding embeddings embed emb wte wpe pos positional table codebook",
    }.items()
    for word in words.split()
}
_LAYERS_OWN = {"kernel", "weight", "w", "b", "bias"}


class Site(NamedTuple):
    """A leaf, its path, and the node that holds it. `keys` is the path without Flax's boxes."""

    path: tuple[Any, ...]
    keys: tuple[Any, ...]
    leaf: Any
    owner: Any

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The leaf's shape, or None if it is not real or complex."""
        if hasattr(self.leaf, "dtype") and not isinstance(self.leaf, type):
            return tuple(self.leaf.shape) if jnp.issubdtype(self.leaf.dtype, jnp.inexact) else None
        is_setting = type(self.owner).__module__.startswith("equinox.")  # Such as dropout's rate.
        return () if isinstance(self.leaf, float | complex) and not is_setting else None


def sites(node: Any, path: tuple = (), keys: tuple = (), owner: Any = None) -> Iterator[Site]:
    """Yields the leaves in JAX's order, and among them the empty nodes, such as None."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    if not children or not children[0][0]:
        yield Site(path, keys, node, owner)
    elif len(children) == 1 and children[0][0] == (jax.tree_util.GetAttrKey("value"),):
        yield from sites(children[0][1], path + children[0][0], keys, owner)
    else:
        for key, child in children:
            yield from sites(child, path + key, keys + key, node)


@functools.lru_cache(maxsize=4096)
def _words(text: str) -> str:
    words = " ".join(_WORD.findall(text)).lower()
    return re.sub(r"\b([wb])([qkvio])\b", r"\1 \2", words)


class Name:
    """The names along a path, in lower-case words: `LayerNorm_0` is "layer norm 0".

    Attributes:
        parts: One for each level. Keys such as Haiku's "mlp/linear" count as several levels.
        own: The last part.
        noun: What that calls the leaf, or "".
        stem: The path without the noun, which a weight and its bias have in common.
        near: The words of the leaf and of its layer.
    """

    def __init__(self, keys: tuple[Any, ...]) -> None:
        text = jax.tree_util.keystr(keys, simple=True, separator="/")
        self.parts = tuple(re.split(r"[/.]", text))
        labels = ["", *map(_words, self.parts)]
        self.own = labels[-1]
        if self.own.isdigit() and _NOUNS.get(labels[-2]) in _LAYERS_OWN:  # Lists of each.
            labels[-2:] = [" ".join(labels[-2:])]
        *layers, own = labels
        words = own.split()
        known = [word for word in words if word in _NOUNS]
        word = "" if not known else known[0 if _NOUNS[known[0]] in ("w", "b") else -1]
        self.noun = _NOUNS.get(word, "")
        self.stem = (*layers, *(other for other in words if other != word))
        layer = next((label for label in reversed(layers) if not label.isdigit()), "")
        self.near = f"{layer} {own}"
        self.in_norm = bool(_NORM.search(self.near))

    def says(self, words: str) -> bool:
        """Says whether the leaf or its layer is named by one of these words, joined by |."""
        return bool(re.search(rf"\b({words})\b", self.near))
