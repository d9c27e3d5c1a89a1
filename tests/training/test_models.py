import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import optax_ts
from optax_ts.training.models import VGG16, AlexNet, EfficientNetV2, FastCNN, layers

NETWORKS = [AlexNet, VGG16, EfficientNetV2]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


IMAGES = normal(8, 32, 32, 3) / 4


def narrow(network, seed=0, **options):
    return network(7, width=0.125, rngs=nnx.Rngs(seed), **options)


def leaves(model, kind):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(nnx.state(model, kind))]


def all_equal(first, second):
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


@nnx.jit
def call(model, images):
    return model(images)


@pytest.mark.parametrize(
    ("network", "num_classes", "weights"),
    # The last is timm's count for B0; the others are those of the PyTorch twins in benchmarks/.
    [(AlexNet, 10, 23_272_266), (VGG16, 10, 15_249_354), (EfficientNetV2, 1000, 7_139_704)],
)
def test_full_size(network, num_classes, weights):
    model = network(num_classes, rngs=nnx.Rngs(0))
    assert sum(leaf.size for leaf in leaves(model, nnx.Param)) == weights


@pytest.mark.parametrize("network", NETWORKS)
def test_training_is_random_and_moves_every_statistic_and_evaluation_does_neither(network):
    model = narrow(network)
    start = leaves(model, nnx.BatchStat)
    model.train()
    assert not np.allclose(call(model, IMAGES), call(model, IMAGES))
    trained = leaves(model, nnx.BatchStat)
    assert not any(map(np.array_equal, start, trained))

    model.eval()
    logits = call(model, IMAGES)
    assert (logits.shape, logits.dtype) == ((8, 7), jnp.float32)
    assert not np.array_equal(logits[0], logits[1])
    other_company = np.concatenate([IMAGES[:1], 3 * IMAGES[1:]])
    np.testing.assert_array_equal(call(model, other_company)[0], logits[0])
    assert all_equal(leaves(model, nnx.BatchStat), trained)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.long
def test_bfloat16_computes_in_16_bits_over_float32_weights(network):
    exact, rounded = (narrow(network, dtype=dtype) for dtype in (jnp.float32, jnp.bfloat16))
    _, trained = nnx.eval_shape(lambda model: (model(IMAGES), model), rounded)
    stored = jax.tree.leaves(nnx.state(trained, (nnx.Param, nnx.BatchStat)))
    assert {leaf.dtype for leaf in stored} == {np.dtype("float32")}

    exact.eval()
    rounded.eval()
    expected, logits = call(exact, IMAGES), call(rounded, IMAGES)
    assert logits.dtype == jnp.float32
    assert 1e-4 < np.abs(logits - expected).max() / np.abs(expected).max() < 0.05


def test_sgd_with_momentum_fits_a_batch():
    model = narrow(AlexNet)  # With no batch norm, it depends most on how its weights start.
    model.dropout.deterministic = True
    optimizer = nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)

    def loss(model):
        labels = np.arange(8) % 7
        return optax.softmax_cross_entropy_with_integer_labels(model(IMAGES), labels).mean()

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(loss)(model)
        optimizer.update(model, grads)
        return value

    losses = [step(model, optimizer) for _ in range(40)]
    assert losses[0] == pytest.approx(np.log(7), abs=0.3)
    assert losses[-1] < 0.1


def test_weights_depend_on_the_seed_alone():
    def kernel(seed):
        rngs = nnx.Rngs(jax.random.key(seed))
        return layers.conv(64, 32, 3, dtype=jnp.float32, rngs=rngs).kernel[...]

    eager = np.stack([kernel(0), kernel(1)])
    np.testing.assert_array_equal(jax.jit(jax.vmap(kernel))(np.arange(2)), eager)
    assert not np.array_equal(*eager)
    assert eager.var() == pytest.approx(2 / (9 * 64), rel=0.02)
    assert eager.mean() == pytest.approx(0, abs=1e-3)


def test_models_built_alike_share_compiled_code():
    assert nnx.graphdef(narrow(VGG16, seed=0)) == nnx.graphdef(narrow(VGG16, seed=1))


@pytest.mark.parametrize(("width", "features"), [(1, 112), (0.3, 32), (0.01, 8), (2, 224)])
def test_scaled(width, features):
    assert layers.scaled(112, width) == features


def test_batch_norm_does_not_round_its_statistics_to_bfloat16():
    norm = layers.batch_norm(1, epsilon=0, rngs=nnx.Rngs(0))
    norm.mean[...] = jnp.array([256.5])
    y = norm(jnp.array([[256]], jnp.bfloat16), use_running_average=True)
    assert (y.dtype, y.item()) == (jnp.bfloat16, -0.5)


@pytest.mark.parametrize("size", [(4, 6), (5, 3)])
def test_max_pool_matches_flax(size):
    x = normal(2, *size, 8)

    def results(pool):
        y, pull_back = jax.vjp(pool, x)
        return y, *pull_back(normal(*y.shape, seed=1))

    theirs = results(lambda x: nnx.max_pool(x, (2, 2), (2, 2)))
    assert all_equal(jax.jit(lambda: results(layers.max_pool))(), theirs)


def test_fast_cnn_whitens_the_patches_of_the_images_that_it_was_shown():
    images = np.cumsum(normal(64, 12, 12, 3), axis=1) + normal(64, 1, 1, 1, seed=1)
    model = FastCNN(7, image_shape=(12, 12, 3), width=0.125, rngs=nnx.Rngs(0))
    model.whiten(images)
    features = np.asarray(model.whitening(images))[:, :-1, :-1].reshape(-1, 24)
    np.testing.assert_allclose(features[:, 12:], -features[:, :12], atol=1e-5)
    moments = features[:, :12].T @ features[:, :12] / len(features)
    np.testing.assert_allclose(moments, np.eye(12), atol=0.08)
    assert not any(leaf.shape[:2] == (2, 2) for leaf in leaves(model, nnx.Param))


def test_grey_images_in_three_channels_leave_no_filter_silent():
    model, grey = FastCNN(7, width=0.125, rngs=nnx.Rngs(0)), IMAGES[..., :1].repeat(3, axis=3)
    model.whiten(grey)
    assert np.asarray(model.whitening(grey)).std(axis=(0, 1, 2)).min() > 0.2


def test_a_passing_kernel_copies_its_inputs_and_is_not_taken_for_a_trained_one():
    layer = layers.conv(3, 8, 3, init=layers.passing, dtype=jnp.float32, rngs=nnx.Rngs(0))
    y = layer(IMAGES)
    np.testing.assert_allclose(y[..., :3], IMAGES, atol=1e-6)
    assert y[..., 3:].std() == pytest.approx(IMAGES.std(), rel=0.3)

    params = nnx.to_pure_dict(nnx.state(FastCNN(10, width=0.25, rngs=nnx.Rngs(0)), nnx.Param))
    recipe = optax_ts.preconditioned_two_step(total_steps=100)
    assert not jax.jit(lambda p: recipe.update(p, recipe.init(p), p)[1].pretrained)(params)
