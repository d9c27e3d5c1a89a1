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

from optax_ts.training import (
    augmentation,
    catalogue,
    checkpoints,
    cli,
    data,
    engine,
    folder,
    models,
    optimizers,
)
from optax_ts.training.config import TrainConfig
from optax_ts.training.errors import UserError
from optax_ts.training.learner import Learner
from optax_ts.training.optimizers import RunLength
from optax_ts.training.results import load_model
from optax_ts.training.run import train
from optax_ts.training.task import Task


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


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(x, marks=[pytest.mark.long] * (x in ("kron", *catalogue.RECIPES)))
        for x in list(catalogue.OPTIMIZERS)[1:]
    ],
)
def test_each_optimizer_works_at_its_default_rate(optimizer, tmp_path):
    if optimizer == "kron":
        pytest.importorskip("rollfast")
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
    optimizer = optimizers.algorithm2(1.0, length)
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
        ("--batch-size 2000", "larger than the 1437 training examples"),
        ("--train-size 20", "larger than the 20 training examples"),
        ("--test-size 361", "Give at most 360"),
        ("--batch-size 30 --devices 4", "cannot be split over 4 devices"),
        ("--devices 99", "more than JAX sees"),
        ("--width nan", "--width nan is impossible"),
        ("--width 100", "from 0.01 to 8"),
        ("--seed -1", "--seed -1 is impossible"),
        ("--learning-rate 0", "above 0"),
        ("--learning-rate nan", "above 0"),
        ("--learning-rate 0.7 --optimizer preconditioned-two-step", "weights run away"),
        ("--model vg16", "Did you mean vgg16?"),
        ("--optimizer lion", "Choose from stochastic-two-step"),
        ("--model alexnet", "Add --dataset cifar10"),
        ("--pretrained", "needs --model efficientnetv2"),
        ("--data-dir somewhere", "Add --dataset cifar10"),
        ("--dataset cifar10 --data-dir nowhere", "nowhere"),
        ("--epochs 2 --steps 9", "--epochs and --steps both"),
        ("--data nowhere", "nowhere"),
        ("--data somewhere --dataset cifar10", "Give --data alone"),
        ("--start-from nowhere", "holds no finished run"),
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
    assert set(progress) == {"learning_rate", "history", "epoch_seconds", "settings"}


def test_resuming_keeps_the_devices_and_suits_any_folder_name(tmp_path, capsys):
    out = tmp_path / "run [1] é %20 #?|*"
    assert command(out, "--batch-size", 33, "--epochs", 1) == 0
    (out / "summary.json").unlink()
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


def test_divergence_keeps_the_last_good_checkpoint(tmp_path, capsys, monkeypatch):
    def poisoned(rate):
        return optax.sgd(lambda k: jnp.where(k == 99, jnp.nan, rate(k)), 0.9)

    monkeypatch.setattr(optimizers, "heavy_ball", poisoned)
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
    batch = augmentation.flip_and_crop(jax.random.key(0), jnp.broadcast_to(image, (400, 8, 8, 1)))
    assert {row.tobytes() for row in np.asarray(batch)} == allowed


def digits_task(model="mlp", train_size=None, **options):
    parts = data.load("digits", train_size=train_size)
    return Task(lambda seed: models.build(model, (8, 8, 1), seed=seed, **options), *parts)


def test_each_epoch_has_its_own_order_without_repeats():
    learner = Learner(digits_task(train_size=103), batch_size=10, epochs=2)
    first, same, second = (learner.shuffle(jax.random.key(0), step) for step in (0, 9, 10))
    assert len(np.unique(first)) == first.size == 100
    assert (first == same).all()
    assert (first != second).any()


@pytest.mark.parametrize("steps", [30, 250])
def test_a_run_given_in_steps_takes_the_same_examples_as_one_in_epochs(steps):
    task, key = digits_task(train_size=103), jax.random.key(0)
    orders = []
    for length in {"epochs": steps // 10}, {"steps": steps}:
        learner = Learner(task, batch_size=10, **length)
        shuffle = jax.jit(learner.shuffle)
        orders.append(np.vstack([shuffle(key, k) for k in range(0, steps, learner.round_steps)]))
    np.testing.assert_array_equal(*orders)


@pytest.mark.parametrize("batch_size", [7, 360, 500])
@pytest.mark.parametrize("own_loss", [False, True])
def test_evaluation_counts_every_image_once_with_running_statistics(batch_size, own_loss):
    def cross_entropy(model, batch, key=None):
        return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()

    def accuracy(model, batch):
        return (model(batch[0]).argmax(-1) == batch[1]).mean()

    task = digits_task("small-cnn", width=0.25)
    task = task._replace(loss=cross_entropy, metric=accuracy) if own_loss else task
    learner = Learner(task, batch_size=batch_size, epochs=1)
    sums = jax.jit(learner.score)(*learner.variables(0), task.test)
    loss, hits = sums["loss"] / 360, sums["metric" if own_loss else "accuracy"]
    model, everything = task.make_model(0), task.test.batch(slice(None))
    model.eval()
    assert hits == pytest.approx(360 * float(nnx.jit(accuracy)(model, everything)), abs=1e-3)
    assert float(loss) == pytest.approx(float(nnx.jit(cross_entropy)(model, everything)), rel=1e-5)


def small_loop():
    shared = engine.Engine(Learner(task := digits_task(), batch_size=32, epochs=6))
    program = engine.Program(shared, lambda setting: optax.sgd(setting["rate"]), RATE[0], 0)
    return engine.Loop(program, program.start(RATE, [0]), 6 * 44), shared.place(task.test)


RATE = [{"rate": 0.1}]


def test_memory_stays_flat_over_the_epochs():
    (running, test_set), held = small_loop(), []
    for _ in range(6):
        list(running.steps(RATE))
        running.end_round(test_set)
        held.append(sum(array.nbytes for array in jax.live_arrays()))
    assert max(held[1:]) <= held[0]


def test_the_accelerator_path_reads_back_once_an_epoch_and_agrees(monkeypatch):
    expected, _ = small_loop()
    list(expected.steps(RATE))
    monkeypatch.setattr(engine, "on_cpu", lambda: False)
    (running, _), reads = small_loop(), []
    monkeypatch.setattr(running, "failures", lambda: reads.append(running.step) or [None])
    with jax.transfer_guard("disallow"):
        assert list(running.steps(RATE)) == list(range(1, 45))
    assert reads == [44]
    np.testing.assert_allclose(running.state.losses, expected.state.losses, rtol=1e-4)


@pytest.mark.long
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


def test_every_listed_name_has_its_network_or_its_builder():
    assert all(callable(getattr(optimizers, x.builder)) for x in catalogue.OPTIMIZERS.values())
    assert {x.class_name for x in catalogue.MODELS.values()} <= set(models.__all__)


def test_a_python_caller_is_told_of_arguments_and_never_of_flags():
    with pytest.raises(UserError, match=r"^`batch_size=2000` is larger than [^-]*$"):
        train(TrainConfig(batch_size=2000))


def test_numpy_scalars_are_numbers(tmp_path):
    numbers = {"epochs": np.int64(1), "width": np.float32(0.5), "learning_rate": np.float32(0.125)}
    summary = train(
        TrainConfig(
            **numbers, augment=np.True_, devices=np.int8(1), checkpoint_seconds=np.inf, out=tmp_path
        )
    )
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert summary["learning_rate"] == 0.125


def test_the_rivals_warm_up_and_fall_to_zero_along_a_line():
    rate = optimizers.linear(lambda schedule: schedule)(2.0, RunLength(10, 20))
    found = [float(rate(step)) for step in (0, 9, 105, 199, 200, 300)]
    assert found == pytest.approx([0.2, 2, 1, 2 / 190, 0, 0])


def test_tensorboard_gets_each_epoch_once_even_after_resuming(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    def stop(metrics):
        if metrics["epoch"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(TrainConfig(epochs=3, tensorboard=True, devices=1, out=tmp_path), callback=stop)
    assert command(tmp_path, "--resume") == 0
    (path,) = (tmp_path / "tensorboard").iterdir()
    records, logged = path.read_bytes(), []
    while records:  # Each is a length, a checksum, an event and another checksum.
        size = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        logged += [
            (event.step, x.simple_value) for x in event.summary.value if x.tag == "test/loss"
        ]
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert logged == [(row["step"], pytest.approx(row["test_loss"])) for row in rows]
    assert len(logged) == 3


def test_batches_cover_every_example_or_shuffle_whole_ones():
    examples = data.Examples(np.arange(10), np.arange(10))
    in_order, shuffled = ([y.tolist() for _, y in examples.batches(4, s)] for s in (None, 0))
    assert in_order == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert np.shape(shuffled) == (2, 4)
    assert np.unique(shuffled).size == 8
    assert shuffled != in_order[:2]
