"""The integration test: jit-compiled training on real CIFAR-10, on whichever backend JAX has."""

import json

import huggingface_hub
import jax
import pytest

from optax_ts.training import cli
from optax_ts.training.config import TrainConfig
from optax_ts.training.models.pretrained import FILE, REPOSITORY, REVISION
from optax_ts.training.run import train

pytestmark = [pytest.mark.cifar10, pytest.mark.long]


@pytest.fixture
def run(cifar10_dir, tmp_path, record_property):
    def run(**options):
        where = {"dataset": "cifar10", "data_dir": cifar10_dir, "out": tmp_path, "devices": 1}
        summary = train(TrainConfig(**where, **options))
        for name in "test_accuracy", "averaged_test_accuracy", "train_seconds":
            if name in summary:
                record_property(name, summary[name])
        return summary

    return run


def test_small_cnn_reaches_72_percent_in_four_epochs(run):
    summary = run(model="small-cnn", epochs=4)
    assert (summary["train_size"], summary["test_size"]) == (50_000, 10_000)
    assert summary["test_accuracy"] >= 0.72


# Guessing scores 10%, give or take 1 on this many images.
@pytest.mark.parametrize(
    ("model", "options", "floor"),
    [
        ("alexnet", {"width": 0.25, "train_size": 12_800}, 0.18),
        ("vgg16", {"width": 0.125, "train_size": 32_000, "learning_rate": 0.06}, 0.21),
        ("efficientnetv2", {"width": 0.25, "train_size": 25_600, "learning_rate": 0.15}, 0.28),
    ],
    ids=["alexnet", "vgg16", "efficientnetv2"],
)
def test_narrow_networks_learn(run, model, options, floor):
    summary = run(model=model, epochs=1, batch_size=64, test_size=1000, **options)
    assert summary["test_accuracy"] >= floor


def test_the_papers_study_runs_end_to_end(cifar10_dir, tmp_path, capsys):
    tiny = "--model alexnet --width 0.03 --epochs 3 --train-size 96 --validation-size 32"
    options = f"--study paper {tiny} --test-size 32 --batch-size 32 --trials 3 --seeds 2".split()
    places = ["--data-dir", str(cifar10_dir), "--out", str(tmp_path)]
    assert cli.main(["compare", *options, *places]) == 0
    alexnet = json.loads((tmp_path / "summary.json").read_text())["networks"]["alexnet"]
    assert len(alexnet["test_accuracy"]) == 5
    assert alexnet["verdicts"]["beats momentum and Nesterov"] in capsys.readouterr().out
    # The folder knows the size at which it was begun.
    trials = (tmp_path / "alexnet/trials.jsonl").read_bytes()
    shorter = ["compare", "--study", "paper", "--model", "alexnet", "--test-size", "32"]
    assert cli.main([*shorter, *places]) == 0
    assert (tmp_path / "alexnet/trials.jsonl").read_bytes() == trials
    assert cli.main([*shorter, *places, "--scale", "reduced"]) == 1


def test_fast_cnn_learns_in_one_short_epoch(run):
    options = {"width": 0.25, "train_size": 8000, "test_size": 1000, "batch_size": 64}
    summary = run(model="fast-cnn", epochs=1, optimizer="preconditioned-two-step", **options)
    assert min(summary["averaged_test_accuracy"], summary["test_accuracy"]) >= 0.55


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX sees no GPU")
@pytest.mark.parametrize(
    ("model", "options", "floor"),
    [
        ("alexnet", {"epochs": 20}, 0.70),
        ("vgg16", {"epochs": 20}, 0.78),
        ("efficientnetv2", {"epochs": 8}, 0.50),
        ("efficientnetv2", {"epochs": 8, "pretrained": True}, 0.75),
    ],
    ids=["alexnet", "vgg16", "efficientnetv2", "pretrained"],
)
def test_full_size_networks_on_a_gpu(run, model, options, floor):
    if options.get("pretrained"):
        try:
            huggingface_hub.hf_hub_download(REPOSITORY, FILE, revision=REVISION)
        except OSError:
            pytest.skip(f"{REPOSITORY} is not in Hugging Face's cache")
    assert run(model=model, **options)["test_accuracy"] >= floor


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX sees no GPU")
def test_fast_cnn_reaches_94_percent_on_a_gpu(run):
    summary = run(model="fast-cnn", epochs=10, optimizer="preconditioned-two-step")
    assert summary["averaged_test_accuracy"] >= 0.94
