"""`layout` reads one model alike, however a framework stores it."""

import collections
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_ts import layout

KEY = jax.random.key(0)
# As many layers as heads, and as the window is wide, to invite a mistake.
DEPTH, HEADS, WIDTH, HIDDEN, TOKENS = 3, 3, 12, 24, 50


def shapes(tree):
    def is_shape(node):
        return isinstance(node, tuple) and all(isinstance(size, int) for size in node)

    return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s, jnp.float32), tree, is_leaf=is_shape)


def census(params):
    counts = collections.Counter()
    for leaf in layout(params).values():
        counts[leaf.kind, *leaf.folded[1:]] += leaf.folded[0]
    return counts


def rows(found):
    """Returns the kind and the axes of each leaf, as the table prints them."""
    lines = str(found).splitlines()[1:]
    return [" ".join(line.rpartition(")")[2].split()) for line in lines]


def linen(stacked, bias):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, image):
            x = nn.MultiHeadDotProductAttention(HEADS, use_bias=bias)(nn.RMSNorm()(x))
            x = nn.Dense(HIDDEN, use_bias=bias, name="a")(nn.LayerNorm(use_bias=bias)(x))
            y = nn.Conv(32, (3, 3), feature_group_count=32, use_bias=bias)(image)
            nn.Conv(16, (3, 3), feature_group_count=2, use_bias=bias)(nn.GroupNorm(4)(y))
            return nn.Dense(WIDTH, use_bias=bias, name="b")(x), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self):
            x = nn.Embed(TOKENS, WIDTH)(jnp.zeros((1, 5), int))
            image = nn.Conv(32, (7, 7), use_bias=bias)(jnp.zeros((1, 8, 8, 3)))
            nn.ConvTranspose(5, (2, 2), use_bias=bias)(image)
            nn.Conv(6, (3,), use_bias=bias)(x)
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            if stacked:
                return nn.scan(Block, **axes, in_axes=nn.broadcast, length=DEPTH)(name="h")(
                    x, image
                )
            return [Block()(x, image) for _ in range(DEPTH)]

    return jax.eval_shape(Model().init, KEY)


def flax_nnx(stacked, bias):
    nnx = import_nnx()

    def block(key):
        options = {"use_bias": bias, "rngs": nnx.Rngs(key)}
        return nnx.Sequential(
            nnx.RMSNorm(WIDTH, rngs=options["rngs"]),
            nnx.MultiHeadAttention(HEADS, WIDTH, **options),
            nnx.LayerNorm(WIDTH, **options),
            nnx.Linear(WIDTH, HIDDEN, **options),
            nnx.Linear(HIDDEN, WIDTH, **options),
            nnx.Conv(32, 32, (3, 3), feature_group_count=32, **options),
            nnx.GroupNorm(32, 4, rngs=options["rngs"]),
            nnx.Conv(32, 16, (3, 3), feature_group_count=2, **options),
        )

    def model():
        keys, options = jax.random.split(KEY, DEPTH), {"use_bias": bias, "rngs": nnx.Rngs(0)}
        return nnx.Sequential(
            nnx.Embed(TOKENS, WIDTH, rngs=options["rngs"]),
            nnx.Conv(3, 32, (7, 7), **options),
            nnx.ConvTranspose(32, 5, (2, 2), **options),
            nnx.Conv(WIDTH, 6, (3,), **options),
            *([nnx.vmap(block)(keys)] if stacked else map(block, keys)),
        )

    return nnx.eval_shape(model)


def import_nnx():
    # Flax's NNX does not import under every release of JAX.
    try:
        from flax import nnx
    except (ImportError, AttributeError):
        pytest.skip("needs Flax NNX")
    return nnx


def equinox(stacked, bias):
    eqx = pytest.importorskip("equinox")

    def block(key):
        options = {"use_bias": bias, "key": key}
        biases = {f"use_{name}_bias": bias for name in ("query", "key", "value", "output")}
        return [
            eqx.nn.RMSNorm(WIDTH, use_bias=False),
            eqx.nn.MultiheadAttention(HEADS, WIDTH, **biases, key=key),
            eqx.nn.LayerNorm(WIDTH, use_bias=bias),
            eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, 1, use_final_bias=bias, **options),
            eqx.nn.Conv2d(32, 32, 3, groups=32, **options),
            eqx.nn.GroupNorm(4, 32),
            eqx.nn.Conv2d(32, 16, 3, groups=2, **options),
        ]

    def model():
        keys, options = jax.random.split(KEY, DEPTH), {"use_bias": bias, "key": KEY}
        return [
            eqx.nn.Embedding(TOKENS, WIDTH, key=KEY),
            eqx.nn.Conv2d(3, 32, 7, **options),
            eqx.nn.ConvTranspose2d(32, 5, 2, **options),
            eqx.nn.Conv1d(WIDTH, 6, 3, **options),
            eqx.filter_vmap(block)(keys) if stacked else list(map(block, keys)),
        ]

    return eqx.filter_eval_shape(model)


def haiku(stacked, bias):
    hk = pytest.importorskip("haiku")

    def block(x):
        x = hk.RMSNorm(-1)(x)
        init = hk.initializers.Constant(0)
        x = hk.MultiHeadAttention(HEADS, WIDTH // HEADS, w_init=init, with_bias=bias)(x, x, x)
        y = hk.DepthwiseConv2D(1, 3, with_bias=bias)(jnp.zeros((1, 8, 8, 32)))
        y = hk.GroupNorm(4)(y).transpose(0, 3, 1, 2)
        hk.Conv2D(16, 3, feature_group_count=2, with_bias=bias, data_format="NCHW")(y)
        return hk.nets.MLP([HIDDEN, WIDTH], with_bias=bias)(hk.LayerNorm(-1, True, bias)(x))

    def model():
        x = hk.Embed(TOKENS, WIDTH)(jnp.zeros((1, 5), int))
        image = hk.Conv2D(32, 7, with_bias=bias)(jnp.zeros((1, 8, 8, 3)))
        hk.Conv2DTranspose(5, 2, with_bias=bias)(image)
        hk.Conv1D(6, 3, with_bias=bias)(x)
        return hk.layer_stack(DEPTH)(block)(x) if stacked else [block(x) for _ in range(DEPTH)]

    return jax.eval_shape(hk.transform(model).init, KEY)


@pytest.fixture
def _lenient():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.usefixtures("_lenient")
@pytest.mark.parametrize("bias", [True, False], ids=["biases", "no biases"])
@pytest.mark.parametrize("stacked", [True, False], ids=["stacked", "unstacked"])
@pytest.mark.parametrize("build", [linen, flax_nnx, equinox, haiku])
def test_one_model_folds_alike_in_every_framework(build, stacked, bias):
    block = [("matrix", WIDTH, WIDTH)] * 4 + [("matrix", WIDTH, HIDDEN), ("matrix", HIDDEN, WIDTH)]
    block += [("depthwise", 9, 32), ("matrix", 9 * 16, 16)]
    layers = [("matrix", 147, 32), ("matrix", 4 * 32, 5), ("matrix", 3 * WIDTH, 6), *block * DEPTH]
    vectors = [WIDTH, WIDTH, 32, 32] * DEPTH
    if bias:
        vectors += [WIDTH] * DEPTH
    expected = [("embedding", TOKENS, WIDTH), *layers, *(("vector", 1, n) for n in vectors)]
    expected += [("bias", 1, outputs) for *_, outputs in layers if bias]
    assert census(build(stacked, bias)) == collections.Counter(expected)


@pytest.mark.usefixtures("_lenient")
def test_filtering_a_flax_model_changes_nothing():
    nnx, nn = import_nnx(), pytest.importorskip("flax.linen")
    model = flax_nnx(True, False)
    state = nnx.state(model, nnx.Param)
    assert list(layout(model).values()) == list(layout(state).values())
    assert layout(state).leaves == layout(nnx.to_pure_dict(state)).leaves
    corrected = layout(model, {"layers.0.embedding": "matrix"})
    assert layout(nnx.to_pure_dict(state), corrected)["layers.0.embedding"].kind == "matrix"
    variables = linen(True, False)
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), variables)
    assert layout(variables).leaves == layout(variables["params"]).leaves == layout(boxed).leaves


def test_filtering_an_equinox_model_changes_nothing():
    eqx = pytest.importorskip("equinox")
    model = equinox(True, True)
    assert layout(model) == layout(eqx.filter(model, lambda x: hasattr(x, "shape")))
    assert len(layout(model).leaves) == len(jax.tree.leaves(model))


def test_equinox_types_settle_what_shapes_cannot():
    eqx = pytest.importorskip("equinox")

    def model():
        cells = eqx.filter_vmap(eqx.filter_vmap(lambda k: eqx.nn.GRUCell(2, 2, key=k)))
        grey = eqx.nn.Conv2d(1, 8, 3, use_bias=False, key=KEY)
        return cells(jax.random.split(KEY, (2, 2))), eqx.nn.RMSNorm((4, 8), use_bias=False), grey

    assert rows(layout(eqx.filter_eval_shape(model))) == [
        *["matrix: stack stack out in"] * 2,
        *["bias: stack stack out"] * 2,
        "vector: out out",
        "matrix: out in in in",
    ]


def test_a_kernel_folds_to_one_matrix_in_either_order():
    kernel = np.arange(120.0).reshape(2, 3, 4, 5)
    for name, x in {"kernel": kernel, "weight": kernel.transpose(3, 2, 0, 1)}.items():
        leaf = layout({name: x})[name]
        np.testing.assert_array_equal(leaf.fold(x), kernel.reshape(1, 24, 5))
        np.testing.assert_array_equal(leaf.unfold(leaf.fold(x)), x)
    scalar = layout(0.5).leaves[0]
    assert scalar.unfold(scalar.fold(0.5)) == 0.5


M, V, F, E = "matrix: in out", "vector: out", "free: out", "embedding: in out"
SM, SV = "matrix: stack in out", "vector: stack out"
CONV1, CONV2, DW = "matrix: in in out", "matrix: in in in out", "depthwise: in in in out"
B, SB = "bias: out", "bias: stack out"
QUERY = "matrix: in out out"

# Each leaf's name, its shape, and what it is.
CASES = {
    "numbered": {"w1": ((3, 8), M), "b1": ((8,), B), "w2": ((8, 1), M), "b2": ((1,), B)},
    "outputs first": {"W1": ((8, 3), "matrix: out in"), "b1": ((8,), B)},
    "row biases": {
        "w1": ((3, 8), M),
        "b1": ((1, 8), "bias: out out"),
        "w2": ((8, 1), M),
        "b2": ((1, 1), "bias: out out"),
    },
    "lists of each": {"weights.0": ((3, 8), M), "biases.0": ((8,), B)},
    "constants": {
        "net.w": ((3, 1), M),
        "net.b": ((1,), B),
        "net.nu": ((1,), F),
        "viscosity": ((3,), F),
        "beta": ((2,), F),
        "scale": ((), "free"),
    },
    "curve": {"a": ((2,), F), "b": ((2,), F), "loc": ((2,), F), "scale": ((2,), F)},
    "lora": {"x.a": ((8, 2), M), "x.b": ((2, 8), M), "y.lora_b": ((3, 2, 8), SM)},
    "heads without biases": {
        "query.kernel": ((8, 2, 4), QUERY),
        "key.kernel": ((8, 1, 4), QUERY),
        "out.kernel": ((2, 4, 8), CONV1),
        "wo": ((2, 4, 8), CONV1),
        "DenseGeneral_0.kernel": ((8, 2, 3), QUERY),
    },
    "as many heads as features": {
        "query.kernel": ((4, 4, 2), QUERY),
        "query.bias": ((4, 2), "bias: out out"),
    },
    "as many layers as features": {
        "norm.scale": ((4, 4), SV),
        "query.kernel": ((4, 4, 4), SM),
        "query.bias": ((4, 4), SB),
        "x.kernel": ((4, 4, 4), SM),
    },
    "a stack without norms": {
        "query.kernel": ((3, 8, 2, 4), "matrix: stack in out out"),
        "out.kernel": ((3, 2, 4, 8), "matrix: stack in in out"),
    },
    "a stack of one": {
        "norm.scale": ((1, 8), SV),
        "query.kernel": ((1, 8, 2, 4), "matrix: stack in out out"),
    },
    "a stack beside a convolution of its length": {
        "blocks.norm.weight": ((3, 8), SV),
        "blocks.x.kernel": ((3, 8, 8), SM),
        "blocks.layer_scale": ((3, 8), SV),
        "blocks.alpha": ((3,), "free: stack"),
        "x.kernel": ((3, 8, 8), CONV1),
        "norm.scale": ((8,), V),
    },
    "named stacks": {
        "VmapVmapX_0.x.kernel": ((2, 3, 8, 8), "matrix: stack stack in out"),
        "ScanCell_0.x.kernel": ((8, 8), M),
        "Dense_0.kernel": ((5, 8, 8), SM),
    },
    "experts": {
        "h.norm.scale": ((2, 8), SV),
        "h.router.kernel": ((2, 8, 4), SM),
        "h.experts.x.kernel": ((2, 4, 8, 6), "matrix: stack stack in out"),
        "h.w_out": ((2, 4, 6, 8), "matrix: stack stack in out"),
    },
    "grey images": {
        "Conv_0.kernel": ((3, 3, 1, 8), CONV2),
        "Conv_1.kernel": ((3, 3, 8, 8), CONV2),
    },
    "an inverted block": {"a.kernel": ((1, 1, 4, 8), CONV2), "b.kernel": ((3, 3, 1, 8), DW)},
    "a transposed kernel": {"kernel": ((3, 3, 4, 8), "matrix: in in out in"), "bias": ((4,), B)},
    "haiku": {
        "batch_norm.scale": ((1, 1, 1, 8), "vector: out out out out"),
        "conv2_d.w": ((1, 1, 8, 8), CONV2),
        "gru.w_i": ((4, 12), M),
        "gru.w_h": ((4, 12), M),
        "gru.b": ((12,), B),
    },
    "hugging face": {
        "embeddings.cls_token": ((1, 1, 8), "vector: out out out"),
        "embeddings.class_embedding": ((8,), V),
        "embeddings.position_embeddings": ((1, 17, 8), "embedding: in in out"),
        "embeddings.patch_embedding.kernel": ((4, 4, 3, 8), CONV2),
        "embeddings.LayerNorm.scale": ((8,), V),
        "embed_tokens.weight": ((50, 8), E),
        "relative_attention_bias.embedding": ((32, 2), E),
        "relative_position_bias_table": ((49, 2), E),
        "input_layernorm.weight": ((8,), V),
        "c_attn.kernel": ((24, 8), "matrix: out in"),
        "c_attn.bias": ((24,), B),
        "lm_head.bias": ((50,), V),
    },
    "unknown": {"x": ((5, 6), M), "y": ((4, 5, 6), SM), "z": ((3, 3, 5, 6), CONV2)},
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_layers_are_read_from_names_and_shapes(case):
    found = layout(shapes({name: shape for name, (shape, _) in case.items()}))
    assert dict(zip(found, rows(found), strict=True)) == {n: row for n, (_, row) in case.items()}
    assert layout(shapes({n: case[n][0] for n in case}), {n: case[n][1] for n in case}) == found


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ([[(3, 8), (8,)], [(8, 1), (1,)]], [M, B, M, B]),
        ([(8, 3), (8,), (2, 8), (2,)], ["matrix: out in", B] * 2),
        ([(4, 3, 8), (4, 8)], [SM, SB]),
        ([(3, 3, 8, 8), (8, 8)], [CONV2, M]),
        ((5,), [F]),
        ((5, 6), [M]),
        ({}, []),
    ],
)
def test_trees_without_names(tree, expected):
    assert rows(layout(shapes(tree))) == expected


def test_what_cannot_be_trained_is_passed_over():
    tree = [None, 1, KEY, jnp.tanh, "a", optax.MaskedNode(), np.ones(2, int), jnp.float32, 0.5, 1j]
    found = layout(tree)
    assert list(found) == ["8", "9"]
    assert found.leaves == (*[None] * 6, *found.values())


def test_tracers_are_read_like_shapes():
    tree, seen = shapes({"w": (3, 4), "b": (4,)}), []
    jax.eval_shape(lambda traced: seen.append(layout(traced)), tree)
    assert seen == [layout(tree)]


def test_two_paths_with_one_name_stay_apart():
    tree = shapes({"a": {"x": (2, 3)}, "a.x": (4,)})
    found = layout(tree)
    assert {name: leaf.shape for name, leaf in found.items()} == {"a.x": (2, 3), "a.x#2": (4,)}
    assert layout(tree | {"a": {"x": optax.MaskedNode()}}, found).leaves == found.leaves[1:]


PARAMS = shapes({"x": {"kernel": (3, 8, 8)}, "norm": {"scale": (8,)}, "codes": (9, 8)})


def test_later_corrections_win():
    corrections = {"*": "stack in out", "*.scale": "free", "codes": "embedding"}
    assert rows(layout(PARAMS, corrections)) == [E, F, SM]
    assert rows(layout(PARAMS, {"codes": "stack out"}))[0] == SV


def test_a_part_takes_the_layout_of_the_whole():
    whole = layout(PARAMS, {"x.kernel": "stack in out"})
    assert rows(layout({"x": PARAMS["x"]}, whole)) == [SM]
    assert rows(layout({"x": PARAMS["x"]}, dict(whole))) == [SM]
    assert rows(layout(PARAMS | {"codes": optax.MaskedNode()}, {"codes": "free"})) == [V, CONV1]


@pytest.mark.parametrize(
    ("corrections", "message"),
    [
        ({"x.kernal": "matrix"}, r"'x.kernal' matches no leaf. The nearest names are 'x.kernel'"),
        ({"CODES": "matrix"}, "matches no leaf"),
        ({"codes": "table"}, "has 'table'. Give a kind"),
        ({"codes": ""}, "has no words"),
        ({"codes": "stack in out"}, "each of its 2 axes"),
        ({"codes": "in in"}, "needs an 'in' axis and an 'out' axis"),
        ({"norm.scale": "matrix"}, "needs an 'in' axis and an 'out' axis"),
        ({"codes": "vector: in out"}, "only 'stack' and 'out'"),
        ({"codes": (0, 1)}, r"maps 'codes' to \(0, 1\)"),
        ("matrix", "Give a dict"),
        (layout(shapes({"codes": (7, 8)})), r"does not fit 'codes', of shape \(9, 8\)"),
        (layout({"params": PARAMS}), "starts with 'params.codes', matches no leaf"),
    ],
)
def test_a_bad_correction_is_named(corrections, message):
    with pytest.raises(ValueError, match=message):
        layout(PARAMS, corrections)


def test_the_work_is_linear_in_the_number_of_leaves():
    def calls(layers):
        tree = shapes(
            {f"{n}{i}": s for i in range(layers) for n, s in [("w", (4, 4)), ("b", (4,))]}
        )
        events, profile = [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            layout(tree, layout(tree))
        finally:
            sys.setprofile(profile)
        return len(events)

    assert calls(200) < 5 * calls(50)
