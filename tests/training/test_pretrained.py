from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from flax import nnx

from optax_ts.training.errors import UserError
from optax_ts.training.models import EfficientNetV2
from optax_ts.training.models.pretrained import FILE, REPOSITORY, REVISION, load_efficientnetv2


def loaded(model):
    try:
        huggingface_hub.hf_hub_download(REPOSITORY, FILE, revision=REVISION)
    except OSError:
        pytest.skip(f"cannot download {REPOSITORY}")
    load_efficientnetv2(model)
    model.eval()
    return model


@pytest.fixture(scope="module")
def imagenet_model():
    return loaded(EfficientNetV2(1000, rngs=nnx.Rngs(0)))


def pixels(size):
    """Two smooth images in [0, 1]."""
    coarse = np.random.default_rng(0).random((2, 4, 4, 3), np.float32)
    return np.array(jax.image.resize(coarse, (2, size, size, 3), "linear"))


def logits(model, pixels):
    centred = pixels - np.array([0.485, 0.456, 0.406], np.float32)  # ImageNet's mean.
    with jax.default_matmul_precision("highest"):
        return nnx.jit(lambda model: model(centred))(model)


@pytest.mark.parametrize("size", [32, 192])
def test_logits_match_timm(imagenet_model, size):
    timm = pytest.importorskip("timm", reason="install timm to compare logits with it")
    import torch

    reference = timm.create_model(REPOSITORY.removeprefix("timm/"), pretrained=True).eval()
    mean, std = (np.array(reference.pretrained_cfg[key], np.float32) for key in ("mean", "std"))
    with torch.no_grad():
        expected = reference(torch.from_numpy((pixels(size) - mean) / std).permute(0, 3, 1, 2))
    np.testing.assert_allclose(
        logits(imagenet_model, pixels(size)), expected.numpy(), atol=1e-3, rtol=0
    )


def test_logits_match_those_recorded_from_timm(imagenet_model):
    recorded = [0.2467, 0.4953, -0.6188, 0.193, 0.2609]  # timm 1.0.32, every 200th class.
    np.testing.assert_allclose(
        logits(imagenet_model, pixels(32))[0, ::200], recorded, atol=1e-3, rtol=0
    )


def test_other_class_counts_keep_their_fresh_head(imagenet_model):
    model = EfficientNetV2(10, rngs=nnx.Rngs(1))
    head = np.array(model.head.kernel[...])
    loaded(model)
    np.testing.assert_array_equal(model.head.kernel[...], head)
    body = nnx.All((nnx.Param, nnx.BatchStat), nnx.Not(nnx.PathContains("head")))
    jax.tree.map(
        np.testing.assert_array_equal, nnx.state(model, body), nnx.state(imagenet_model, body)
    )


def test_the_pinned_revision_is_read_from_the_cache_without_a_network(
    imagenet_model, monkeypatch, tmp_path
):
    # This cache knows no branch, so it can answer only a request for the commit.
    cached = Path(huggingface_hub.try_to_load_from_cache(REPOSITORY, FILE, revision=REVISION))
    link = tmp_path.joinpath(*cached.parts[-4:])
    link.parent.mkdir(parents=True)
    link.symlink_to(cached)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    model = EfficientNetV2(10, rngs=nnx.Rngs(1))
    load_efficientnetv2(model)
    np.testing.assert_array_equal(model.top.conv.kernel[...], imagenet_model.top.conv.kernel[...])


def test_other_widths_are_refused():
    with pytest.raises(UserError, match=r"only width 1, not 0\.125; use width 1"):
        load_efficientnetv2(EfficientNetV2(10, width=0.125, rngs=nnx.Rngs(0)))


def test_no_network_is_one_line_with_a_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match=r"^cannot download .*check the connection.*scratch$"):
        load_efficientnetv2(EfficientNetV2(10, rngs=nnx.Rngs(0)))


def test_a_damaged_file_is_one_line_with_a_remedy(monkeypatch, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"cut short")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(path))
    with pytest.raises(UserError, match=r"^\S+ is damaged; fetch it again"):
        load_efficientnetv2(EfficientNetV2(10, rngs=nnx.Rngs(0)))
