"""Inferring the kind and the axes of each leaf.

Each layer first bounds how many of its leading axes can be stacked. A subtree is then as deeply
stacked as any layer in it claims, so far as all its leaves allow and agree on the sizes. What is
left of each leaf is read as an ordinary layer.
"""

import collections
import itertools
import math
import re

from optax_ts._layout_names import Name, Site

Axes = tuple[int, ...]

_HEADS = "q|k|v|kv|qkv|query|key|value"
_DENSE = "dense|linear|fc|mlp|ffn|moe|experts?|up|down|gate|lora"
_STATISTICS = {"mean", "var"}
_OF_A_NORM = {"scale", "bias", "offset", "gain", "gamma", "beta"} | _STATISTICS
_STACKING = re.compile(r"Scan(?=[A-Z])|Vmap(?=[A-Z])|^__layer_stack|^experts$")


class _Reading:
    """What is known of a leaf so far."""

    def __init__(self, site: Site, shape: tuple[int, ...]) -> None:
        self.name, self.owner = Name(site.keys), site.owner
        self.shape, self.rank = shape, len(shape)
        self.layer = self.name.parts[:-1]
        self.kind = ""
        self.stack, self.most = 0, self.rank  # The number of stacked axes, and its limit.
        self.outputs: dict[int, Axes] = {}  # For each number of stacked axes that fits.
        self.bias: _Reading | None = None
        self.typed = False

    def bound(self, kind: str, stack: int, most: int) -> None:
        self.kind, self.most = kind, max(most, 0)
        self.stack = min(max(stack, 0), self.most)

    @property
    def out(self) -> Axes:
        return self.outputs.get(self.stack, (self.rank - 1,))

    @property
    def width(self) -> int:
        return math.prod(self.shape[axis] for axis in self.out)

    @property
    def fan_in(self) -> tuple[int, int]:
        """The size of a convolution's window, which is 1 for a dense layer, and its channels."""
        sizes = [self.shape[i] for i in range(self.stack, self.rank) if i not in self.out]
        channels = sizes.pop(0 if self.out == (self.stack,) else -1)
        return math.prod(sizes), channels


def infer(sites: list[Site]) -> list[tuple[str, int, Axes]]:
    """Returns each leaf's kind, its number of stacked axes, and its output axes."""
    leaves = [_Reading(site, site.shape or ()) for site in sites]
    layers = collections.defaultdict(set)
    for leaf in leaves:
        layers[leaf.layer].add(leaf.name.own)
        _read_equinox(leaf)
    _pair_biases([leaf for leaf in leaves if not leaf.kind])
    for leaf in leaves:
        if not leaf.kind:
            _read_name(leaf, layers[leaf.layer])
    _share_stacks(leaves)
    _read_matrices(leaves)
    _find_depthwise([leaf for leaf in leaves if leaf.kind in ("matrix", "embedding")])
    _find_vectors(leaves)
    _find_biases(leaves)
    flat = "bias", "vector", "free"
    return [
        (x.kind, x.stack, tuple(range(x.stack, x.rank)) if x.kind in flat else x.out)
        for x in leaves
    ]


def _read_equinox(leaf: _Reading) -> None:
    """Equinox's layers keep their types when filtered, and those give the ranks exactly."""
    layer, noun = leaf.owner, leaf.name.noun
    types = {t.__name__ for t in type(layer).__mro__ if t.__module__.startswith("equinox.nn")}
    if "WeightNorm" in types:
        leaf.bound("vector", 0, leaf.rank - 2)
    if not types or not leaf.name.own.startswith(("weight", "bias")):
        return
    if types & {"Linear", "Conv", "ConvTranspose", "GRUCell", "LSTMCell"}:
        kind = "vector" if noun == "bias" else "matrix"
        if kind == "matrix" and 1 < getattr(layer, "groups", 1) == layer.in_channels:
            kind = "depthwise"
        rank = getattr(layer, "num_spatial_dims", 0) + (1 if noun == "bias" else 2)
    elif "Embedding" in types:
        kind, rank = "embedding", 2
    else:
        kind, rank = "vector", len(getattr(layer, "shape", (1,)))
    if (stack := leaf.rank - rank) >= 0:
        leaf.bound(kind, stack, stack)
        leaf.outputs, leaf.typed = {} if kind == "embedding" else {stack: (stack,)}, True


def _output_axes(leaf: _Reading, stack: int) -> Axes:
    """Returns the axes that may hold a layer's outputs, the likeliest first."""
    last = leaf.rank - 1
    if leaf.name.noun == "weight":  # As in Equinox and PyTorch.
        return stack, stack + 1, last
    if leaf.name.says(r"d transpose( \d+)? w"):  # Haiku's.
        return last - 1, last
    return last, last - 1, stack


def _pair_biases(leaves: list[_Reading]) -> None:
    """A bias has the axes of its layer's stack, and then those of its outputs."""
    weights = {x.name.stem: x for x in leaves if x.name.noun in ("kernel", "weight", "w")}
    for before, bias in itertools.pairwise([None, *leaves]):
        assert bias is not None
        named = bias.name.noun in ("b", "bias")
        weight = weights.get(bias.name.stem) if named else None
        if not weight and before and before.layer == bias.layer and bias.name.own.isdigit():
            weight, named = before, False
        if not weight or weight.kind:
            continue
        if named and weight.shape == bias.shape and weight.name.noun == "weight":
            weight.name.in_norm = weight.name.in_norm or weight.shape[-1:] != (1,)
        fits = {}
        for stack in range(min(bias.rank, weight.rank - 1)):
            if bias.shape[:stack] != weight.shape[:stack]:
                break
            tail = bias.shape[stack:]
            sizes = tail if len(tail) == 1 else tuple(size for size in tail if size != 1)
            if named and 1 < len(tail) < weight.rank - stack and tail == weight.shape[-len(tail) :]:
                fits[stack] = tuple(range(weight.rank - len(tail), weight.rank))
            elif found := [i for i in _output_axes(weight, stack) if (weight.shape[i],) == sizes]:
                fits[stack] = (found[0],)
            elif tail == (1, 1) == (1, weight.shape[-1]) and weight.rank == 2:
                fits[stack] = (1,)
        if fits and not (weight.name.in_norm and weight.shape == bias.shape):
            weight.bound("matrix", min(fits) if weight.name.says(_HEADS) else max(fits), max(fits))
            bias.bound("vector", weight.stack, weight.most)
            weight.outputs, weight.bias = fits, bias


def _read_name(leaf: _Reading, siblings: set[str]) -> None:
    name, shape, rank = leaf.name, leaf.shape, leaf.rank
    is_norm = name.in_norm or (siblings <= _OF_A_NORM and (rank > 1 or "scale" in siblings))
    if rank == 0:
        leaf.kind = "free"
    elif name.noun == "token" and (rank == 1 or 1 in shape):
        leaf.bound("vector", 0, rank - 1)
    elif (
        (is_norm and name.noun not in ("kernel", "table"))
        or name.noun == "bias"
        or (name.noun == "gain" and rank > 1)
    ):
        # Axes of length 1 are there to broadcast: (1, 1, 1, C) and (C, 1, 1) are not stacked.
        stack = min((*shape, 1).index(1), sum(size != 1 for size in shape) - 1)
        leaf.bound("vector", 1 if rank == 2 else stack, rank - 1)
    elif rank > 1 and (
        name.noun in ("table", "token")
        or (name.noun in ("weight", "w") and name.says("embed|embeddings?|emb|wte|wpe|pos"))
    ):
        is_lookup = name.own in ("embedding", "embeddings")
        leaf.bound("embedding", rank - 2 if is_lookup else 0, rank - 2)
    elif rank > 2 and (spatial := re.search(r"conv ([123]) d\b", name.near)):
        leaf.bound("matrix", rank - 2 - int(spatial[1]), rank - 2 - int(spatial[1]))
    elif rank > 2 and "conv" in name.near:
        leaf.bound("matrix", rank - 5, rank - 3)
    elif rank > 1 and re.search(r"^(dense \d+ kernel|linear( \d+)? w)$|lora [ab]$", name.near):
        leaf.bound("matrix", rank - 2, rank - 2)
    elif rank > 1 and name.says(_HEADS):  # The model's width exceeds its depth and its heads.
        leaf.bound("matrix", shape.index(max(shape[:-1])), rank - 2)
    elif name.noun == "kernel" and rank > 1:
        leaf.bound("matrix", 0, rank - 2)
    elif rank == 2 and name.noun == "w":
        leaf.bound("matrix", 0, 0)


def _share_stacks(leaves: list[_Reading]) -> None:
    common: dict[tuple[str, ...], tuple[int, ...]] = {}
    claimed: dict[tuple[str, ...], int] = collections.defaultdict(int)
    subtrees = [[x.layer[:i] for i in range(len(x.layer) + 1)] for x in leaves]
    for leaf, enclosing in zip(leaves, subtrees, strict=True):
        if leaf.name.own in _STATISTICS:  # They are absent once a model is filtered.
            continue
        for subtree in enclosing:
            sizes = common.get(subtree, leaf.shape)[: leaf.most]
            while sizes != leaf.shape[: len(sizes)]:
                sizes = sizes[:-1]
            common[subtree], claimed[subtree] = sizes, max(claimed[subtree], leaf.stack)
    for leaf, enclosing in zip(leaves, subtrees, strict=True):
        depth = 0
        for subtree in enclosing:
            named = len(_STACKING.findall(subtree[-1])) if subtree else 0
            depth = min(len(common.get(subtree, ())), max(claimed[subtree], depth + named))
            leaf.stack = max(leaf.stack, min(depth, leaf.most))


def _read_matrices(leaves: list[_Reading]) -> None:
    """Finds the axes of the matrices that neither a type nor a bias has explained."""
    queries = {x.shape[x.stack :] for x in leaves if x.kind == "matrix" and x.name.says(_HEADS)}
    for leaf in leaves:
        name, shape = leaf.name, leaf.shape[leaf.stack :]
        if leaf.bias:
            leaf.stack = leaf.bias.stack = min(n for n in leaf.outputs if n >= leaf.stack)
        if leaf.outputs or leaf.kind not in ("", "matrix") or len(shape) < 2:
            continue
        if not (leaf.kind or name.noun) and len(shape) > 2 and max(shape) == math.prod(shape):
            leaf.kind = "vector"
            continue
        leaf.kind = "matrix"
        if "conv" not in name.near and len(shape) > 2:
            is_general = name.says("general|einsum")
            if name.says(_HEADS) or (is_general and shape[0] >= shape[-1]):
                leaf.outputs[leaf.stack] = tuple(range(leaf.stack + 1, leaf.rank))
                continue
            if is_general or (shape[-1], *shape[:-1]) in queries:  # It joins the heads.
                continue
            is_dense = name.says(_DENSE) or re.search("mlp|ffn|moe", "/".join(leaf.layer).lower())
            if len(shape) == 3 and (is_dense or name.noun not in ("kernel", "weight")):
                leaf.stack += 1
            leaf.stack = max(leaf.stack, leaf.rank - 5)
        leaf.outputs[leaf.stack] = _output_axes(leaf, leaf.stack)[:1]


def _find_depthwise(leaves: list[_Reading]) -> None:
    """A kernel with one input channel is depthwise, unless it is the first layer of grey images."""
    fans = [(1, 0) if leaf.kind == "embedding" else leaf.fan_in for leaf in leaves]
    made = {x.width for x, (window, n) in zip(leaves, fans, strict=True) if window == 1 or n > 1}
    convolved = {channels for window, channels in fans if window > 1}
    for leaf, (window, channels) in zip(leaves, fans, strict=True):
        if window > 1 and channels == 1 and not leaf.typed:
            is_inner = 3 in convolved or (leaf.width in made and leaf.width not in convolved)
            if is_inner or leaf.name.says(r"depthwise\w*|dw\w*"):
                leaf.kind = "depthwise"


def _find_vectors(leaves: list[_Reading]) -> None:
    """Tells the remaining vectors from free leaves, by whether they are as wide as a layer."""
    widths, beside = set(), set()
    for leaf in leaves:
        if leaf.kind in ("matrix", "embedding", "depthwise"):
            widths |= {leaf.width, leaf.fan_in[1]} - {1}
            if leaf.width > 1 or not leaf.bias:
                beside.add((leaf.layer, leaf.width))
    for leaf in leaves:
        if not leaf.kind:
            size = leaf.shape[-1] if leaf.rank > leaf.stack else None
            is_vector = (leaf.layer, size) in beside or (leaf.name.noun and size in widths)
            leaf.kind = "vector" if is_vector else "free"


def _find_biases(leaves: list[_Reading]) -> None:
    """Sets the vectors that are added to a matrix's outputs apart from those of norms."""
    weights = [leaf for leaf in leaves if leaf.kind in ("matrix", "depthwise")]
    paired, layers = {leaf.bias for leaf in weights}, {leaf.layer for leaf in weights}
    for leaf in leaves:
        plain = leaf.name.noun in ("", "b", "bias") and not leaf.name.in_norm
        if leaf.kind == "vector" and (leaf in paired or (plain and leaf.layer in layers)):
            leaf.kind = "bias"
