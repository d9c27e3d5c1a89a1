"""What each leaf of a tree of weights is, and a user's corrections to that."""

import collections
import difflib
import fnmatch
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_ts import _layout_names, _layout_rules, _leaves

_WITH_INPUTS = ("matrix", "embedding", "depthwise")
_KINDS = (*_WITH_INPUTS, "bias", "vector", "free")
_AXES = ("stack", "in", "out")


class Leaf(NamedTuple):
    """What one array is. Each of its axes is in exactly one of `stack`, `inputs` and `outputs`.

    Attributes:
        kind: "matrix", "embedding", "depthwise", "bias", "vector" or "free". The last three have
            no inputs.
        shape: The array's shape.
        stack: The axes that count layers or experts.
        inputs: The axes of a layer's inputs: those in space first, and then the channels.
        outputs: The axes of its outputs.
    """

    kind: str
    shape: tuple[int, ...]
    stack: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def folded(self) -> tuple[int, int, int]:
        """The numbers of layers, of inputs and of outputs."""
        layers, inputs, outputs = (math.prod(self.shape[i] for i in axes) for axes in self[2:])
        return layers, inputs, outputs

    @property
    def is_convolution(self) -> bool:
        """Whether the leaf is a matrix whose inputs include a window of two or three dimensions."""
        window = [self.shape[axis] for axis in self.inputs[:-1]]
        return self.kind == "matrix" and len(window) > 1 and math.prod(window) > 1

    def fold(self, x: Any) -> Any:
        """Turns an array of this shape into a stack of matrices, of shape `folded`."""
        x = x if hasattr(x, "transpose") else np.asarray(x)
        return x.transpose(self.stack + self.inputs + self.outputs).reshape(self.folded)

    def unfold(self, x: Any) -> Any:
        """Undoes `fold`."""
        order = self.stack + self.inputs + self.outputs
        x = x.reshape(tuple(self.shape[axis] for axis in order))
        return x.transpose(tuple(map(order.index, range(len(order)))))


class Layout(Mapping[str, Leaf]):
    """A `Leaf` under the name of each array that can be trained. It prints as a table."""

    def __init__(self, named: Mapping[str, Leaf], leaves: Iterable[Leaf | None]) -> None:
        self._named, self._leaves = dict(named), tuple(leaves)

    @property
    def leaves(self) -> tuple[Leaf | None, ...]:
        """One entry for each of `jax.tree.leaves(params)`; None for those that are passed over."""
        return self._leaves

    def __getitem__(self, name: str) -> Leaf:
        return self._named[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)

    def __repr__(self) -> str:
        rows = [("name", "shape", "kind", "axes")]
        for name, leaf in self.items():
            words = {i: word for word, axes in zip(_AXES, leaf[2:], strict=True) for i in axes}
            axes = " ".join(words[i] for i in sorted(words))
            rows.append((name, str(leaf.shape), leaf.kind + ":" * bool(axes), axes))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


Corrections = Mapping[str, str | Leaf]


def layout(params: Any, corrections: Corrections | None = None) -> Layout:
    """Says what each leaf of a model is: its kind, and its stacked, input and output axes.

    It reads names, shapes and the types of Equinox's layers, and never a value. Leaves that are
    not real or complex are passed over.

    Args:
        params: Any pytree, such as the weights of a Linen, NNX, Equinox or Haiku model, or their
            shapes.
        corrections: Maps patterns of names, as in `fnmatch`, to a kind ("vector"), to a word for
            each axis ("stack in out"), or to both ("embedding: in out"). Later patterns win. It
            may also be the layout of a model of which `params` is a part.

    Returns:
        A read-only mapping from names to entries with `kind`, `shape`, `stack`, `inputs` and
        `outputs`, which prints as a table. If two paths give one name, the second ends in "#2".

    Raises:
        ValueError: If a correction matches no leaf, or does not fit one that it matches.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax_ts
        >>> params = {"w": jnp.ones((4, 8, 2)), "b": jnp.ones((4, 2)), "codes": jnp.ones((9, 8))}
        >>> optax_ts.layout(params, {"codes": "embedding"})
        name   shape      kind        axes
        b      (4, 2)     bias:       stack out
        codes  (9, 8)     embedding:  in out
        w      (4, 8, 2)  matrix:     stack in out
    """
    # Empty nodes are counted too, so that masking a leaf does not rename another.
    seen: collections.Counter[str] = collections.Counter()
    sites = {}
    for site in _layout_names.sites(params):
        name = base = _leaves.name(site.path)
        while name in sites:
            seen[base] += 1
            name = f"{base}#{seen[base] + 1}"
        sites[name] = site
    shapes = {name: shape for name, site in sites.items() if (shape := site.shape) is not None}
    inferred = _layout_rules.infer([sites[name] for name in shapes])
    found = {
        name: _leaf(kind, shape, tuple(range(stack)), outputs)
        for (name, shape), (kind, stack, outputs) in zip(shapes.items(), inferred, strict=True)
    }
    if corrections is not None:
        for name, correction in _match(corrections, sites).items():
            if name in found:
                found[name] = _corrected(name, found[name], correction)
    leaves = (found.get(name) for name, site in sites.items() if jax.tree.leaves(site.leaf))
    return Layout(found, leaves)


def _leaf(kind: str, shape: tuple, stack: tuple, outputs: tuple) -> Leaf:
    own = tuple(axis for axis in range(len(shape)) if axis not in stack)
    inputs = tuple(axis for axis in own if axis not in outputs)
    if inputs[-2:] == own[-2:] and len(inputs) > 1:  # Channels come first, as in Equinox.
        inputs = inputs[1:] + inputs[:1]
    return Leaf(kind, shape, stack, inputs, outputs)


def _match(corrections: Corrections, sites: Mapping[str, _layout_names.Site]) -> Corrections:
    """Returns the last correction that matches each name, with or without a box's ".value"."""
    if not isinstance(corrections, Mapping):
        raise ValueError(f"The layout is {corrections!r}. Give a dict, as {{'*.gain': 'vector'}}.")
    names = {_leaves.name(site.keys): name for name, site in sites.items()}
    names |= {name: name for name in sites}
    matched: dict[str, str | Leaf] = {}
    for pattern, correction in corrections.items():
        if not (isinstance(pattern, str) and isinstance(correction, str | Leaf)):
            raise ValueError(
                f"The layout maps {pattern!r} to {correction!r}. Map a name or a pattern to a "
                "string, as {'*.kernel': 'stack in out'}."
            )
        if isinstance(correction, str):
            _parse(correction)
        if pattern in names:
            hits = [pattern]
        elif isinstance(corrections, Layout):
            hits = [bare for bare in [pattern.removesuffix(".value")] if bare in names]
        else:
            is_glob = any(sign in pattern for sign in "*?[")
            hits = [n for n in names if fnmatch.fnmatchcase(n, pattern)] if is_glob else []
        if not hits and isinstance(correction, str):
            raise ValueError(_no_match(f"The layout's pattern {pattern!r}", pattern, sites))
        matched |= {names[hit]: correction for hit in hits}
    trained = any(site.shape is not None for site in sites.values())
    if isinstance(corrections, Layout) and corrections and trained and not matched:
        first = next(iter(corrections))
        raise ValueError(_no_match(f"The layout, which starts with {first!r},", first, sites))
    return matched


def _no_match(subject: str, pattern: str, names: Iterable[str]) -> str:
    near = ", ".join(map(repr, difflib.get_close_matches(pattern, list(names), cutoff=0)))
    return (
        f"{subject} matches no leaf. The nearest names are {near or 'none'}. "
        "Print optax_ts.layout(params) to see them all."
    )


def _parse(text: str) -> tuple[str, list[str]]:
    words = text.replace(":", " ").split()
    kind = words.pop(0) if words and words[0] in _KINDS else ""
    if (unknown := [word for word in words if word not in _AXES]) or not (kind or words):
        raise ValueError(
            f"The layout {text!r} has {repr(unknown[0]) if unknown else 'no words'}. Give a kind "
            f"({', '.join(_KINDS)}), a word for each axis ({', '.join(_AXES)}), or both, as in "
            "'matrix: stack in out'."
        )
    return kind, words


def _corrected(name: str, old: Leaf, correction: str | Leaf) -> Leaf:
    shape, axes = old.shape, tuple(range(len(old.shape)))
    subject = f"The layout {correction!r} does not fit {name!r}, of shape {shape}."
    if isinstance(correction, Leaf):
        new = correction
        covers = tuple(sorted(new.stack + new.inputs + new.outputs)) == axes
        if new.shape != shape or new.kind not in _KINDS or not covers:
            raise ValueError(f"{subject} Take it from optax_ts.layout of this model.")
    else:
        kind, words = _parse(correction)
        if words and len(words) != len(shape):
            raise ValueError(f"{subject} Give one word for each of its {len(shape)} axes.")
        if words:
            stack, outputs = (tuple(i for i in axes if words[i] == w) for w in ("stack", "out"))
        elif kind not in _WITH_INPUTS:
            stack, outputs = old.stack, axes[len(old.stack) :]
        elif old.inputs:
            stack, outputs = old.stack, axes[-1:] if kind == "embedding" else old.outputs
        else:
            stack, outputs = axes[:-2], axes[-1:]
        if not kind and ("in" in words) != bool(old.inputs):
            kind = "vector" if old.inputs else "matrix"
        new = _leaf(kind or old.kind, shape, stack, outputs)
    if new.kind in _WITH_INPUTS and not (new.inputs and new.outputs):
        raise ValueError(f"{subject} The kind {new.kind} needs an 'in' axis and an 'out' axis.")
    if new.kind not in _WITH_INPUTS and new.inputs:
        raise ValueError(f"{subject} The kind {new.kind} has only 'stack' and 'out' axes.")
    return new
