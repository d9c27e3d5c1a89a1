"""`optax-ts train`, called in this process."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

from optax_ts.training import checkpoints, cli, config, data, folder, loop, models, optimizers
from optax_ts.training.config import TrainConfig
from optax_ts.training.learner import Learner, variables
from optax_ts.training.optimizers import OPTIMIZERS, RunLength
from optax_ts.training.results import load_model
from optax_ts.training.run import train


def command(out, *options):
    return cli.main(["train", "--devices", "1", "--out", str(out), *map(str, options)])


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    assert command(out) == 0
    return out


def test_the_default_run_learns_digits_and_leaves_its_files(finished):
    summary = json.loads((finished / "summary.json").read_text())
    rows = [json.loads(line) for line in (finished / "metrics.jsonl").read_text().splitlines()]
    config = json.loads((finished / "config.json").read_text())
    assert summary["test_accuracy"] >= 0.95
    assert [row["epoch"] for row in rows] == list(range(1, 51))
    assert summary["train_loss"] == rows[-1]["train_loss"] < rows[0]["train_loss"] / 10
    seconds = sum(row["train_seconds"] for row in rows)
    assert summary["images_per_second"] == pytest.approx(50 * 44 * 32 / seconds)
    assert config["settings"]["optimizer"] == "stochastic-two-step"
    assert config["versions"]["jax"] == jax.__version__
    assert (finished / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_saved_weights_give_the_reported_accuracy(finished):
    images, labels = data.load("digits")[1].batch(slice(None))
    accuracy = np.mean(np.asarray(load_model(finished)(images).argmax(-1) == labels))
    assert accuracy == json.loads((finished / "summary.json").read_text())["test_accuracy"]


@pytest.mark.parametrize("optimizer", list(OPTIMIZERS)[1:])
def test_each_optimizer_works_at_its_default_rate(optimizer, tmp_path):
    summary = train(TrainConfig(optimizer=optimizer, epochs=20, devices=1, out=tmp_path))
    assert summary["test_accuracy"] >= 0.95


def test_bfloat16_computes_over_float32_weights(tmp_path):
    summary = train(TrainConfig(precision="bfloat16", epochs=20, devices=1, out=tmp_path))
    assert summary["test_accuracy"] >= 0.95
    weights = safetensors.numpy.load_file(tmp_path / "weights.safetensors")
    assert {array.dtype for array in weights.values()} == {np.dtype("float32")}
    assert load_model(tmp_path).first(jnp.ones((1, 64))).dtype == jnp.bfloat16


def test_runs_without_out_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert folder.new_folder("x") != folder.new_folder("x")
    assert cli.main(["train", "--epochs", "1", "--optimizer", "two_step"]) == 0
    assert len(list(tmp_path.glob("runs/*-digits-mlp-*/summary.json"))) == 1


@pytest.mark.parametrize(("epochs", "cuts"), [(15, 7), (150, 7), (300, 14)])
def test_schedules_shrink_for_short_runs_only(epochs, cuts):
    length = RunLength(epochs, 40)
    optimizer = OPTIMIZERS["stochastic-two-step"].build(1.0, length)
    last = optimizer.init(0.0)._replace(count=jnp.int32(length.total_steps - 1))
    push, _ = optimizer.update(jnp.array(1.0), last, jnp.array(0.0))
    momentum, _ = optimizer.update(jnp.array(0.0), last._replace(prev_step=jnp.ones(())), 1.0)
    paper_epochs = max(epochs, 150)
    sigma0 = min(1 + 0.5 * 40 * paper_epochs / 10_000, 1.5)
    assert -float(push) == pytest.approx(0.5**cuts * sigma0, rel=1e-3)
    assert float(momentum) == pytest.approx(0.9 + paper_epochs / 10_000, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--epochs 0", "--epochs 0 is impossible"),
        ("--batch-size 0", "--batch-size 0 is impossible"),
        ("--batch-size 2000", "larger than the 1437 training images"),
        ("--train-size 20", "larger than the 20 training images"),
        ("--test-size 361", "Give at most 360"),
        ("--batch-size 30 --devices 4", "cannot be split over 4 devices"),
        ("--devices 99", "more than JAX sees"),
        ("--width nan", "--width nan is impossible"),
        ("--width 100", "from 0.01 to 8"),
        ("--seed -1", "--seed -1 is impossible"),
        ("--learning-rate 0", "above 0"),
        ("--learning-rate nan", "above 0"),
        ("--learning-rate auto --optimizer adam", "no rule for adam"),
        ("--learning-rate 0.7 --optimizer preconditioned-two-step", "weights run away"),
        ("--model vg16", "Did you mean vgg16?"),
        ("--optimizer lion", "Choose from stochastic-two-step"),
        ("--model alexnet", "Add --dataset cifar10"),
        ("--pretrained", "needs --model efficientnetv2"),
        ("--data-dir somewhere", "Add --dataset cifar10"),
        ("--dataset cifar10 --data-dir nowhere", "nowhere"),
        ("--process-id 1", "need --coordinator"),
        ("--coordinator host", "Give HOST:PORT"),
    ],
)
def test_impossible_options_get_one_line_and_no_folder(options, message, tmp_path, capsys):
    assert command(tmp_path / "out", *options.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "already holds a run. Add --resume"),
        ("--resume --epochs 60 --seed 1", "epochs was 50 and is now 60; seed was 0 and is now 1"),
        ("--resume --train-size 1000", "data_checksum was"),
    ],
)
def test_a_run_is_never_overwritten(finished, options, message, capsys):
    before = contents(finished)
    assert command(finished, *options.split()) == 1
    assert message in capsys.readouterr().err
    assert contents(finished) == before


def test_the_names_in_a_checkpoint_are_those_of_format_2(finished):
    arrays, progress = checkpoints.restore(finished)
    weights = [f"{a}.{b}" for a in ("first", "second", "head") for b in ("kernel", "bias")]
    groups = "params", "optimizer.prev_params", "optimizer.prev_grads", "optimizer.prev_step"
    rest = {"optimizer.count", "key", "step", "losses", "accuracies"}
    assert set(arrays) == {f"{group}.{name}" for group in groups for name in weights} | rest
    assert set(progress) == {"learning_rate", "history", "epoch_seconds"}


def test_an_automatic_rate_works_and_is_kept_on_resuming(tmp_path):
    assert command(tmp_path, "--learning-rate", "auto") == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["test_accuracy"] >= 0.95
    assert 0.03 < summary["learning_rate"] < 0.3
    assert command(tmp_path, "--resume") == 0
    assert json.loads((tmp_path / "summary.json").read_text()) == summary


def test_resuming_keeps_the_devices_and_suits_any_folder_name(tmp_path, capsys):
    out = tmp_path / "run [1] é"
    assert command(out, "--batch-size", 33, "--epochs", 1) == 0
    assert cli.main(["train", "--resume", "--out", str(out)]) == 0
    assert "Resuming at step 43" in capsys.readouterr().out


def test_resuming_a_finished_run_changes_nothing(finished):
    before = contents(finished)
    assert command(finished, "--resume") == 0
    assert contents(finished) == before


@pytest.mark.parametrize("name", ["config.json", "summary.json", "weights.safetensors"])
def test_other_peoples_files_are_left_alone(name, tmp_path, capsys):
    (tmp_path / name).write_text('{"mine": 1}')
    assert command(tmp_path, "--resume") == 1
    assert name in capsys.readouterr().err
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_a_file_as_out_and_a_folder_in_use_are_refused(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert command(tmp_path / "file") == 1
    assert "a file is in the way" in capsys.readouterr().err
    with folder.claim(tmp_path, "train", {}, resume=False):
        assert command(tmp_path, "--resume") == 1
    assert "in use by a running job" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", b'"format_version": 2', b'"format_version": 3', "has format 3"),
        ("checkpoints/*/progress/*", b'"format_version": 2', b'"format_version": 3', "format 3"),
        ("checkpoints/*/progress/*", b"{", b"", "cannot be read"),
    ],
)
def test_newer_or_damaged_files_are_named(finished, file, old, new, message, tmp_path, capsys):
    for path, content in contents(finished).items():
        copy = tmp_path / path.relative_to(finished)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content.replace(old, new) if copy.match(file) else content)
    assert command(tmp_path, "--resume") == 1
    assert message in capsys.readouterr().err


def test_a_rate_far_too_high_ends_with_the_step_and_a_remedy(tmp_path, capsys):
    assert command(tmp_path, "--learning-rate", 1e12) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "at step" in line
    assert "lower --learning-rate than 1e+12" in line
    assert not (tmp_path / "summary.json").exists()


def test_a_run_that_stays_finite_but_learns_nothing_says_so(tmp_path, capsys):
    assert command(tmp_path, "--learning-rate", 5, "--epochs", 5) == 0
    assert "learned nothing" in capsys.readouterr().out


def test_divergence_keeps_the_last_good_checkpoint(tmp_path, capsys, monkeypatch):
    def poisoned(rate, length):
        return optax.sgd(lambda k: jnp.where(k == 99, jnp.nan, rate), 0.9)

    monkeypatch.setitem(OPTIMIZERS, "momentum", OPTIMIZERS["momentum"]._replace(build=poisoned))
    assert command(tmp_path, "--optimizer", "momentum", "--checkpoint-seconds", 0) == 1
    error = capsys.readouterr().err
    assert "loss is nan at step 101" in error
    assert "checkpoint of step 88 is kept" in error
    monkeypatch.undo()
    assert command(tmp_path, "--resume") == 0
    assert "Resuming at step 88" in capsys.readouterr().out


def test_preprocessing_is_the_papers():
    train_set, test_set = data.load("digits")
    images, _ = train_set.batch(slice(None))
    assert abs(images.mean()) < 1e-6
    assert float(images.max() - images.min()) == pytest.approx(1)
    assert (train_set.size, test_set.size) == (1437, 360)
    assert test_set.mean == train_set.mean


def test_augmentation_gives_every_mirror_and_shift_and_nothing_else():
    image = np.arange(1.0, 65, dtype=np.float32).reshape(8, 8, 1)
    padded = [np.pad(view, ((1, 1), (1, 1), (0, 0))) for view in (image, image[:, ::-1])]
    allowed = {p[i : i + 8, j : j + 8].tobytes() for p in padded for i, j in np.ndindex(3, 3)}
    batch = data.flip_and_crop(jax.random.key(0), jnp.broadcast_to(image, (400, 8, 8, 1)))
    assert {row.tobytes() for row in np.asarray(batch)} == allowed


def test_each_epoch_has_its_own_order_without_repeats():
    learner = Learner(models.build("mlp", (8, 8, 1)), 103, 10)
    first, same, second = (learner.shuffle(jax.random.key(0), step) for step in (0, 9, 10))
    assert len(np.unique(first)) == first.size == 100
    assert (first == same).all()
    assert (first != second).any()


@pytest.mark.parametrize("batch_size", [7, 360, 500])
def test_evaluation_counts_every_image_once_with_running_statistics(batch_size):
    model, test_set = models.build("small-cnn", (8, 8, 1), width=0.25), data.load("digits")[1]
    loss, hits = jax.jit(Learner(model, 1000, batch_size).score)(*variables(model), test_set)
    model.eval()
    images, labels = test_set.batch(slice(None))
    logits = nnx.jit(lambda model: model(images))(model)
    assert hits == (logits.argmax(-1) == labels).sum()
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)


def small_loop():
    model, (train_set, test_set) = models.build("mlp", (8, 8, 1)), data.load("digits")
    learner, optimizer = Learner(model, train_set.size, 32), optax.sgd(0.1)
    state = learner.start(optimizer, *variables(model), 0)
    return loop.Loop(learner, optax.sgd, *jax.device_put((state, train_set, test_set)))


def test_memory_stays_flat_over_the_epochs():
    running, held = small_loop(), []
    for _ in range(6):
        list(running.steps(0.1))
        running.end_epoch()
        held.append(sum(array.nbytes for array in jax.live_arrays()))
    assert max(held[1:]) <= held[0]


def test_the_accelerator_path_reads_back_once_an_epoch_and_agrees(monkeypatch):
    expected = small_loop()
    list(expected.steps(0.1))
    monkeypatch.setattr(loop, "_on_cpu", lambda: False)
    running, reads = small_loop(), []
    monkeypatch.setattr(running, "_check_losses", lambda first: reads.append(running.step))
    with jax.transfer_guard("disallow"):
        assert list(running.steps(0.1)) == list(range(1, 45))
    assert reads == [44]
    np.testing.assert_allclose(running.state.losses, expected.state.losses, rtol=1e-4)


@pytest.mark.skipif(jax.device_count() < 8, reason="needs 8 devices")
def test_eight_devices_match_one_batch_norm_included(tmp_path):
    config = TrainConfig(model="small-cnn", width=0.25, epochs=2, train_size=128, augment=True)
    runs = []
    for devices in 1, 8:
        out = tmp_path / str(devices)
        summary = train(dataclasses.replace(config, devices=devices, out=out))
        runs.append((summary, safetensors.numpy.load_file(out / "weights.safetensors")))
    (one, one_weights), (eight, eight_weights) = runs
    assert eight["test_loss"] == pytest.approx(one["test_loss"], rel=1e-4)
    assert abs(one_weights["norms.0.mean"]).max() > 0
    for name, array in one_weights.items():
        np.testing.assert_allclose(eight_weights[name], array, atol=1e-4, err_msg=name)


def test_every_listed_name_has_an_optimizer_or_a_rate():
    assert tuple(OPTIMIZERS) == config.OPTIMIZER_NAMES
    assert tuple(optimizers.RATES) == config.MODELS
    without_weights = tuple(name for name, entry in OPTIMIZERS.items() if entry.weights is None)
    assert without_weights == config._WITHOUT_AUTO_RATE


def test_batches_cover_every_example_or_shuffle_whole_ones():
    examples = data.Examples(np.arange(10), np.arange(10))
    in_order, shuffled = ([y.tolist() for _, y in examples.batches(4, s)] for s in (None, 0))
    assert in_order == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert np.shape(shuffled) == (2, 4)
    assert np.unique(shuffled).size == 8
    assert shuffled != in_order[:2]
