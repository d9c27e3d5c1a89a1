"""A user's own images, from folders and .npz files that the tests write."""

import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, JpegImagePlugin

from optax_ts.training import images
from optax_ts.training.errors import UserError
from optax_ts.training.images import pixels

X = np.random.RandomState(1).randint(0, 256, (20, 6, 5, 3)).astype(np.uint8)
Y = np.arange(20) % 2
PETS = ["cat/0.png", "cat/1.png", "dog/0.png", "dog/1.png"]


def write(root, names):
    """Writes flat images, each as bright as its place in `names`."""
    for shade, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4 + shade % 3, 5), shade).save(root / name, "PNG")
    return root


def under(*parts):
    return [f"{part}/{name}" for part in parts for name in PETS]


def shades(split):
    return split.images[:, 0, 0, 0].tolist()


def refusal(function, *args):
    with pytest.raises(UserError) as caught:
        function(*args)
    assert "\n" not in str(caught.value)
    assert " --" not in str(caught.value)
    return str(caught.value)


def assert_same(got, expected):
    for ours, theirs in zip(got.train + got.test, expected.train + expected.test, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save


def test_class_folders_are_split_by_class_and_shuffled(tmp_path, monkeypatch):
    names = [
        f"{name}/{i}.png"
        for name, n in {"a": 30, "b": 10, "c": 2, "d": 1}.items()
        for i in range(n)
    ]
    write(tmp_path / "pets", names)
    monkeypatch.setenv("HOME", str(tmp_path))
    train, test, classes, white = got = images.load(Path("~/pets"))
    assert (classes, white) == (["a", "b", "c", "d"], 255)
    assert train.images.shape == (34, 32, 32, 3)
    assert (train.images.dtype, train.labels.dtype) == (np.uint8, np.int32)
    assert np.bincount(test.labels).tolist() == [6, 2, 1]
    assert sorted(shades(train) + shades(test)) == list(range(43))
    for split in (train, test):
        assert [names[i][0] for i in shades(split)] == [classes[i] for i in split.labels]
        assert (np.diff(split.labels) < 0).any()
    listing = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda folder: reversed(list(listing(folder))))
    assert_same(images.load(tmp_path / "pets"), got)


def test_every_image_is_found_and_clutter_is_not(tmp_path):
    root = write(tmp_path / "data", ["car/a.JPG", "car/deep/er/b.png", "train/c", "train/d.Png"])
    write(root, ["__MACOSX/car/a.png", "car/.ipynb_checkpoints/a.png"])
    (root / "notes").mkdir()
    for name in [".DS_Store", "README.txt", "car/Thumbs.db", "car/._a.png", "notes/a.txt"]:
        (root / name).write_text("Not an image.")
    (root / "car/up").symlink_to(root)
    (root / "van").symlink_to(write(tmp_path / "elsewhere", ["a.png"]))
    got = images.load(root, 2)
    assert got.classes == ["car", "train", "van"]
    assert sorted(shades(got.train) + shades(got.test)) == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(
    "parts",
    [("train", name) for name in ["test", "val", "valid", "validation"]]
    + [("Training", "Testing"), ("train", "val", "test")],
)
def test_a_given_test_folder_is_kept(tmp_path, parts):
    names = under(*parts)
    got = images.load(write(tmp_path, names))
    assert got.classes == ["cat", "dog"]
    assert sorted(shades(got.train)) + sorted(shades(got.test)) == list(range(len(names)))
    assert len(got.test.labels) == 4


def test_a_lone_train_folder_is_split(tmp_path):
    got = images.load(write(tmp_path, under("train")))
    assert (got.classes, sorted(got.test.labels)) == (["cat", "dog"], [0, 1])


def test_accents_match_however_they_are_spelt(tmp_path):
    write(tmp_path, ["train/\u00e9/0.png", "train/f/0.png", "test/e\u0301/0.png"])
    assert images.load(tmp_path).test.labels.tolist() == [1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "holds no images"),
        (under("unzipped"), "only the class 'unzipped'"),
        (["a/0.png", "b/0.png"], "none can be held out"),
        ([*PETS, "loose.png"], "loose.png is in no class folder"),
        ([*under("train"), "test/0.png"], "0.png is in no class folder"),
        (under("train", "test", "extra"), "extra is neither"),
        (under("seg_train", "seg_test"), "not classes"),
        ([*under("train"), "test/fox/0.png"], "class 'fox'"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, names, message):
    assert message in refusal(images.load, write(tmp_path, names))


@pytest.mark.parametrize("name", ["photo.HEIC", "empty.jpg", "cut.png", "cut.jpg", "link"])
def test_an_unreadable_file_is_named(tmp_path, name):
    path = write(tmp_path, PETS) / "cat" / name
    if name == "link":
        path.symlink_to(tmp_path / "gone")
    elif name.startswith("cut"):
        Image.fromarray(X.reshape(20, 30, 3)).save(path)
        path.write_bytes(path.read_bytes()[:-100])
    else:
        path.write_bytes(b"\0\0\0\x18ftypheic" if name == "photo.HEIC" else b"")
    assert str(path) in refusal(images.load, tmp_path)
    assert str(path) in refusal(images.read, [path], (8, 8, 3))


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "options", "expected"),
    [
        ("1", 1, "png", {}, 255),
        ("L", 70, "jpg", {}, 70),
        ("LA", (0, 0), "png", {}, 255),
        ("P", (10, 20, 30), "gif", {}, (10, 20, 30)),
        ("P", (10, 20, 30), "png", {"transparency": 0}, 255),
        ("RGBA", (255, 0, 0, 128), "png", {}, (255, 127, 127)),
        ("CMYK", (0, 255, 255, 0), "jpg", {}, (255, 0, 0)),
        ("I;16", 257 * 100, "png", {}, 100),
        ("I;16B", 257 * 100, "tif", {}, 100),
        ("F", 0.2, "tif", {}, 51),
    ],
)
def test_modes(tmp_path, mode, colour, suffix, options, expected):
    Image.new(mode, (9, 7), colour).save(tmp_path / f"a.{suffix}", **options)
    got = images.read([tmp_path / f"a.{suffix}"], (4, 4, 3))
    np.testing.assert_array_equal(got, np.broadcast_to(expected, (1, 4, 4, 3)))


def test_pixels_on_an_unknown_scale_are_not_clipped(tmp_path):
    Image.new("F", (4, 4), 300).save(tmp_path / "a.tif")
    assert "between 0 and 1" in refusal(images.read, [tmp_path / "a.tif"], (4, 4, 3))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_images_are_turned_upright_and_cropped_to_the_centre(tmp_path, suffix):
    upright = np.kron(np.arange(8).reshape(4, 2) * 30, np.ones((8, 8))).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: a quarter turn.
    Image.fromarray(np.rot90(upright)).convert("RGB").save(tmp_path / f"a.{suffix}", exif=exif)
    for height, expected in [(16, upright[8:24]), (32, upright)]:
        got = images.read([tmp_path / f"a.{suffix}"], (height, 16, 1))
        np.testing.assert_allclose(got[0, ..., 0], expected, atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_agrees_with_pillow(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(X[0]).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(images.read([tmp_path / "a.png"], expected.shape)[0], expected)


# An orientation of 6, and a resolution that is text.
MISTYPED = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x112, 3, 1, 6, 0x11A, 2, 4, b"abc", 0)


@pytest.mark.parametrize("exif", [MISTYPED, b"not metadata"])
def test_bad_metadata_does_not_spoil_a_photo(tmp_path, exif):
    Image.new("L", (8, 16), 70).save(tmp_path / "a.jpg", exif=b"Exif\0\0" + exif, dpi=(72, 72))
    assert (images.read([tmp_path / "a.jpg"], (4, 4, 3)) == 70).all()


def test_a_big_jpeg_is_decoded_small_and_without_a_warning(tmp_path, monkeypatch):
    Image.new("L", (800, 640), 70).save(tmp_path / "a.jpg")
    sizes, load = set(), JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda i: sizes.add(i.size) or load(i)
    )
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500_000)
    assert (images.read([tmp_path / "a.jpg"], (32, 32, 3)) == 70).all()
    assert sizes == {(100, 80)}


@pytest.mark.parametrize("channels", [1, 3])
def test_files_and_arrays_get_the_same_conversion(tmp_path, npz, channels):
    x = X if channels == 3 else X[..., 0]
    files = [tmp_path / f"{label}" / f"{row:02}.png" for row, label in enumerate(Y)]
    for file, image in zip(files, x, strict=True):
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(file)
    for source, depth in [(tmp_path, 3), (npz(x=x, y=Y), channels)]:
        got = images.load(source, 4)
        loaded = sorted(map(np.ndarray.tobytes, [*got.train.images, *got.test.images]))
        assert loaded == sorted(map(np.ndarray.tobytes, images.read(files, (4, 4, depth))))


def test_an_npz_keeps_its_pixels_and_its_split_for_good(npz):
    got = images.load(npz(x=X, y=Y))
    rows = [3, 19, 15, 12, 0, 4, 5, 13, 14, 11, 6, 2, 10, 18, 9, 7, 8, 16, 1, 17]
    np.testing.assert_array_equal(np.concatenate([got.train.images, got.test.images]), X[rows])
    np.testing.assert_array_equal(np.concatenate([got.train.labels, got.test.labels]), Y[rows])


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": X, "labels": Y[:, None], "names": np.array([None])},
        {"arr_0": X.transpose(0, 3, 1, 2), "arr_1": np.eye(2)[Y]},
        {"X": X.astype(np.int64), "Y": Y.astype(float)},
        {"data": X / np.float32(255), "target": Y == 1},
        {"x_train": (X / 255).astype(np.float16), "y_train": Y},
        {"x": X.astype(float), "y": Y},
        {"x": np.insert(X, 3, 255, axis=3), "y": Y},
    ],
)
def test_npz_spellings_and_layouts_agree(npz, arrays):
    got = images.load(npz(**arrays))
    assert got.classes == ["0", "1"]
    assert_same(got, images.load(npz(x=X, y=Y)))


@pytest.mark.parametrize("x", [X[..., 0], X[:, None, ..., 0], X[..., :1] > 9])
def test_grey_arrays_keep_one_channel(npz, x):
    got = images.load(npz(x=x, y=Y)).train.images
    assert (got.shape, got.max()) == ((16, 6, 5, 1), 255 if x.dtype == bool else x.max())


@pytest.mark.parametrize("names", [[2, 10], [-1, 1], ["cat", "dog"], [b"cat", b"dog"]])
def test_labels_are_renumbered_and_keep_their_names(npz, names):
    got = images.load(npz(x=X, y=np.array(names)[Y]))
    assert got.classes == np.array(names).astype(str).tolist()
    assert_same(got, images.load(npz(x=X, y=Y)))


@pytest.mark.parametrize(("x", "y"), [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}X", "{}Y")])
@pytest.mark.parametrize("parts", [("train", "test"), ("train", "val"), ("train", "val", "test")])
def test_a_given_test_array_is_kept(npz, x, y, parts):
    arrays = {}
    for part, rows in zip(parts, np.array_split(np.arange(20), len(parts)), strict=True):
        arrays |= {x.format(part): X[rows], y.format(part): Y[rows]}
    got = images.load(npz(**arrays))
    assert sorted(shades(got.test)) == sorted(X[rows, 0, 0, 0])
    assert len(got.train.labels) == 20 - len(rows)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X / 64 - 2}, "without standardising"),
        ({"x": X / 240}, "scale is unknown"),
        ({"x": X * np.nan}, "from nan"),
        ({"x": X.astype(int) * 257}, "to 65535"),
        ({"x": X.astype(str)}, "as uint8"),
        ({"x": X.reshape(20, -1)}, "Reshape it"),
        ({"x": X[:0]}, "is empty"),
        ({"y": Y.astype(object)}, "Python objects"),
        ({"y": Y[:5]}, "Save 20 labels"),
        ({"y": Y / 2}, "not whole numbers"),
        ({"y": np.ones((20, 3))}, "not one-hot"),
        ({"y": Y * 0}, "only the class 0"),
        ({"photos": X}, "['x', 'y', 'photos']"),
        ({"images": X}, "Cannot tell"),
        ({"x_test": X}, "Cannot tell"),
        ({"x_test": X, "y_test": Y + 1}, "class 2"),
        ({"x_test": X[:, :4], "y_test": Y}, "different shapes"),
    ],
)
def test_unclear_arrays_are_refused(npz, arrays, message):
    assert message in refusal(images.load, npz(**{"x": X, "y": Y} | arrays))


def test_what_is_no_npz_is_refused(tmp_path, npz):
    assert "No such file" in refusal(images.load, tmp_path / "gone")
    path = npz(x=X, y=Y)
    path.write_bytes(path.read_bytes().replace(X.tobytes()[:8], bytes(8)))
    assert "Bad CRC" in refusal(images.load, path)
    path.write_text("Not an archive.")
    assert "np.savez" in refusal(images.load, path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("cat/0.png", "")
    assert "unzip it" in refusal(images.load, path)


def test_limits_are_checked_before_decoding(tmp_path, npz, monkeypatch):
    monkeypatch.delattr(Image, "open")
    monkeypatch.delattr(np.lib.format, "read_array")
    for source in (write(tmp_path, PETS), npz(x=X, y=Y)):
        assert "8 GiB. Give a smaller `image_size`" in refusal(images.load, source, 30_000)
        assert "`image_size` 0" in refusal(images.load, source, 0)
    monkeypatch.setattr(pixels, "MAX_BYTES", X.nbytes)
    assert "Save fewer" in refusal(images.load, source)


def test_jax_is_not_imported():
    code = "import sys, optax_ts.training.images; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
