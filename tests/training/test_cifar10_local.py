"""Local copies of CIFAR-10, mostly with batches shrunk to RECORDS records."""

import io
import os
import pickle
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest

from optax_ts.training.cifar10 import batch, load, local
from optax_ts.training.errors import UserError

RECORDS = 7
NAMES = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(6, RECORDS, 32, 32, 3), dtype=np.uint8)
LABELS = RNG.integers(10, size=(6, RECORDS), dtype=np.int32)
PIXELS = IMAGES.transpose(0, 1, 4, 2, 3).reshape(6, RECORDS, 3072)
HTML = b"\n<!DOCTYPE html><html><body>503 Service Unavailable</body></html>"


def binary(pixels, labels):
    return np.column_stack([labels, pixels]).astype(np.uint8).tobytes()


def python2(pixels, labels):
    """The opcodes of Python 2's cPickle at protocol 2, as in the official files."""
    return b"".join(
        [
            b"\x80\x02}q\x01(U\x04dataq\x02cnumpy.core.multiarray\n_reconstruct\nq\x03",
            b"cnumpy\nndarray\nq\x04K\x00\x85U\x01b\x87Rq\x05(K\x01",
            struct.pack("<cHcH", b"M", len(pixels), b"M", pixels.shape[1]),
            b"\x86cnumpy\ndtype\nq\x06U\x02u1K\x00K\x01\x87Rq\x07(K\x03U\x01|NNN",
            b"J\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T",
            struct.pack("<I", pixels.size) + pixels.tobytes(),
            b"tbU\x06labelsq\x08]q\x09(",
            *(b"K" + bytes([label]) for label in labels),
            b"eU\x0bbatch_labelq\x0aU\x05batchq\x0bu.",
        ]
    )


def python3(pixels=PIXELS[0], labels=(0,) * RECORDS):
    return pickle.dumps({"data": pixels, "labels": labels})


def contents(encode):
    suffix = ".bin" if encode is binary else ""
    files = {name + suffix: encode(PIXELS[i], LABELS[i]) for i, name in enumerate(NAMES)}
    return files | {f"._data_batch_1{suffix}": b"junk", ".DS_Store": b"junk", "readme.html": HTML}


def write_folder(path, files):
    path.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path / name).write_bytes(content)
    return path


def write_archive(path, files, folder="cifar-10-batches", mode="w:gz"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in reversed(files.items()):  # Official archives are out of order too.
            member = tarfile.TarInfo(f"{folder}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty folder, in a world where a batch has RECORDS records."""
    monkeypatch.setattr(batch, "RECORDS", RECORDS)
    return write_folder(tmp_path / "root", {})


def assert_loads(path):
    train, test = load(path)
    expected = [np.concatenate(IMAGES[:5]), np.concatenate(LABELS[:5]), IMAGES[5], LABELS[5]]
    for actual, desired in zip([*train, *test], expected, strict=True):
        np.testing.assert_array_equal(actual, desired, strict=True)


def assert_fails(path, pattern):
    with pytest.raises(UserError, match=pattern) as error:
        load(path)
    assert "\n" not in str(error.value)
    assert "point `data_dir` at" in str(error.value)


def test_known_facts_of_the_real_data(cifar10_dir):
    train, test = load(cifar10_dir)
    assert train.images.shape == (50_000, 32, 32, 3)
    assert test.images.shape == (10_000, 32, 32, 3)
    assert np.bincount(train.labels).tolist() == [5000] * 10
    assert np.bincount(test.labels).tolist() == [1000] * 10
    assert train.labels[:5].tolist() == [6, 9, 9, 4, 1]
    assert test.labels[:5].tolist() == [3, 8, 8, 0, 6]
    assert train.images[0, 0, :2].tolist() == [[59, 62, 63], [43, 46, 45]]
    means = [train.images[..., channel].mean() / 255 for channel in range(3)]
    np.testing.assert_allclose(means, [0.4914, 0.4822, 0.4465], atol=5e-5)


@pytest.mark.parametrize(
    ("write", "encode", "place"),
    [
        (write_folder, binary, "cifar-10-batches-bin"),
        (write_folder, python2, "cifar-10-batches-py"),
        (write_folder, python2, "datasets/cifar-10-batches-py-target/cifar-10-batches-py"),
        (write_archive, binary, "cifar-10-binary.tar.gz"),
        (write_archive, python2, "CIFAR10/cifar-10-python.tar.gz"),
        (write_archive, python2, "datasets/cifar-10-batches-py.tar.gz"),
        (write_archive, python2, "datasets/cifar-10-batches-py-target_archive"),
    ],
)
def test_layout_loads_from_every_level(root, write, encode, place):
    write(root / place, contents(encode))
    before = sorted(root.rglob("*"))
    for level in [place, *Path(place).parents]:
        assert_loads(root / level)
    assert sorted(root.rglob("*")) == before


def test_any_name_works_when_given_directly(root):
    assert_loads(write_folder(root / "a", contents(binary)))
    assert_loads(write_archive(root / "b", contents(python2), folder=".", mode="w"))


def test_home_is_expanded(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root))
    write_folder(root / "data", contents(binary))
    assert_loads(Path("~/data"))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("order", "CF")
def test_batches_pickled_again_by_python_3(root, protocol, order):
    def encode(pixels, labels):
        return pickle.dumps({b"data": pixels.copy(order), b"labels": labels}, protocol)

    assert_loads(write_folder(root, contents(encode)))


@pytest.mark.parametrize(("name", "cause"), [("data_batch_1", "missing"), (NAMES[5], "truncated")])
def test_half_extracted_folder_yields_to_its_archive(root, name, cause):
    files = contents(python2)
    extracted = {key: files[key] for key in NAMES[: NAMES.index(name)]} | {name: files[name][:99]}
    write_folder(root / "cifar-10-batches-py", extracted)
    assert_fails(root, f"cifar-10-batches-py': .*{cause}")
    write_archive(root / "cifar-10-python.tar.gz", files)
    assert_loads(root)


BAD_BATCHES = {
    "short": (binary, binary(PIXELS[0], LABELS[0])[:-1], "is truncated"),
    "long": (binary, binary(PIXELS[0], LABELS[0]) * 2, "is too large"),
    "binary label": (binary, binary(PIXELS[0], [10] * RECORDS), "has labels other than"),
    "binary html": (binary, HTML, "is a web page"),
    "empty": (python2, b"", "is truncated"),
    "cut": (python2, python2(PIXELS[0], LABELS[0])[:999], "is truncated"),
    "html": (python2, HTML, "is a web page"),
    "list": (python2, pickle.dumps([1]), "is .*not a pickled batch"),
    "records": (python2, python2(PIXELS[0, :3], LABELS[0, :3]), r"holds .*\(3, 3072\)"),
    "label count": (python2, python3(labels=[0, 1]), "holds .* 2 labels"),
    "negative": (python2, python3(labels=[-1] * RECORDS), "has labels other than"),
    "fraction": (python2, python3(labels=[0.5] * RECORDS), "has labels other than"),
    "floats": (python2, python3(PIXELS[0] / 255), "holds float64"),
    "objects": (python2, python3(PIXELS[0].astype(object)), "is .*not a pickled batch"),
    "cifar-100": (python2, pickle.dumps({b"fine_labels": []}), "belongs to CIFAR-100"),
}


@pytest.mark.parametrize("write", [write_folder, write_archive])
@pytest.mark.parametrize("case", BAD_BATCHES)
def test_bad_batch_is_named(root, write, case):
    encode, content, cause = BAD_BATCHES[case]
    name = "data_batch_3.bin" if encode is binary else "data_batch_3"
    assert_fails(write(root / "data", contents(encode) | {name: content}), f"{name} {cause}")


@pytest.mark.parametrize("write", [write_folder, write_archive])
def test_missing_batch_is_named(root, write):
    files = contents(binary)
    del files["data_batch_4.bin"]
    assert_fails(write(root / "data", files), "missing data_batch_4.bin;")


def test_a_batch_needs_ten_thousand_records(tmp_path):
    assert_fails(write_folder(tmp_path / "py", contents(python2)), "not 10000 records")
    assert_fails(write_folder(tmp_path / "bin", contents(binary)), "instead of 30,730,000")


def test_pickle_cannot_run_code(root):
    marker = root / "marker"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    write_folder(root, contents(python2) | {"data_batch_1": python3(Payload())})
    assert_fails(root, "mkdir', which is refused")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda raw: b"", "not a tar archive"),
        (lambda raw: raw[:20], "truncated"),
        (lambda raw: raw[: len(raw) // 2], "truncated"),
        (lambda raw: raw[:-4], "truncated"),
        (lambda raw: raw[:-8] + bytes(4) + raw[-4:], "damaged"),  # Only the CRC is wrong.
        (lambda raw: HTML, "web page"),
    ],
)
def test_bad_archive(root, damage, cause):
    path = write_archive(root / "cifar-10-binary.tar.gz", contents(binary))
    path.write_bytes(damage(path.read_bytes()))
    assert_fails(root, f"cifar-10-binary.tar.gz': it is .*{cause}")


def test_oversized_files(root, monkeypatch):
    write_folder(root, contents(python2))
    os.truncate(root / "data_batch_2", batch.MAX_BYTES + 1)
    assert_fails(root, "data_batch_2 is too large")
    monkeypatch.setattr(local, "_MAX_UNPACKED_BYTES", 1_000_000)
    path = write_archive(root / "big", contents(binary) | {"other": bytes(1_000_000)})
    assert_fails(path, "archive is too large")


def test_cifar_100(root):
    files = {"train": b"", "test": b""}
    folder = write_folder(root / "cifar-100-python", files)
    archive = write_archive(root / "renamed.tar.gz", files, folder="cifar-100-python")
    for path in (root, folder, archive):
        assert_fails(path, "holds CIFAR-100, not CIFAR-10")
    shutil.copy(archive, root / "cifar-100-python.tar.gz")
    write_archive(root / "cifar-10-binary.tar.gz", contents(binary))
    assert_loads(root)


def test_nothing_there(root):
    assert_fails(root, "holds no CIFAR-10")
    assert_fails(root / "two\nlines", "No such file")
    assert_fails(Path("~no-such-user/data"), "No such file")
    assert_fails(write_archive(root / "other.tar.gz", {"notes": b""}), "holds no CIFAR-10")


def test_single_batch_is_not_enough(root):
    assert_fails(write_folder(root, contents(binary)) / "test_batch.bin", "it is a single batch")


def test_pipe_is_not_opened(root):
    os.mkfifo(root / "pipe")
    assert_fails(root / "pipe", "neither a file nor a folder")


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read every file")
@pytest.mark.parametrize("name", ["test_batch.bin", "."])
def test_unreadable(root, name):
    path = write_folder(root, contents(binary)) / name
    path.chmod(0)
    try:
        assert_fails(root, "Permission denied; check its permissions")
    finally:
        path.chmod(0o700)
