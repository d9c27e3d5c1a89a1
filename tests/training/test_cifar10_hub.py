"""The real Hugging Face client against a server on loopback."""

import hashlib
import io
import logging
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import close_session, constants
from PIL import Image

from optax_ts.training.cifar10 import hub, load
from optax_ts.training.errors import UserError

REVISION = "0b2714987fa478483af9968de7c934580d0bb9a2"
URL = f"/datasets/uoft-cs/cifar10/resolve/{REVISION}/plain_text/{{}}-00000-of-00001.parquet"
RNG = np.random.default_rng(0)
DATA = {
    name: (RNG.integers(256, size=(n, 32, 32, 3), dtype=np.uint8), RNG.integers(10, size=n))
    for name, n in [("train", 12), ("test", 5)]
}


def parquet(images, labels):
    rows = []
    for image in images:
        Image.fromarray(image).save(png := io.BytesIO(), "PNG")
        rows.append({"bytes": png.getvalue(), "path": None})
    pq.write_table(pa.table({"img": rows, "label": labels}), file := io.BytesIO())
    return file.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        server.requests.append(self.command)
        status = server.status[self.command] if self.path in server.files else 404
        body = server.files[self.path] if status == 200 else b"<html>Error</html>"
        self.send_response(status)
        if server.is_hub:
            self.send_header("X-Repo-Commit", REVISION)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(server.damage(body))

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Serve DATA, with empty caches. The client reads its environment only on import."""
    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests = {}, []
    server.status, server.damage, server.is_hub = {"HEAD": 200, "GET": 200}, bytes, True
    for name, split in DATA.items():
        body = server.files[URL.format(name)] = parquet(*split)
        monkeypatch.setitem(hub.SHA256, name, hashlib.sha256(body).hexdigest())
    point_at(monkeypatch, server.server_port)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    close_session()
    server.shutdown()
    server.server_close()
    thread.join()


@pytest.fixture(autouse=True)
def sleeps(monkeypatch):
    """Record the client's waits between retries instead of waiting."""
    monkeypatch.setattr(time, "sleep", (sleeps := []).append)
    return sleeps


@pytest.fixture
def fails(caplog):
    def fails(pattern):
        with pytest.raises(UserError, match=pattern) as error:
            load(None)
        assert "\n" not in str(error.value)
        assert "`data_dir`" in str(error.value)
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    return fails


def assert_loads():
    for split, (images, labels) in zip(load(None), DATA.values(), strict=True):
        np.testing.assert_array_equal(split.images, images, strict=True)
        np.testing.assert_array_equal(split.labels, labels.astype(np.int32), strict=True)


def flip_a_bit(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("deleted", ["hub", "assets"])
def test_either_cache_alone_spares_the_network(server, tmp_path, deleted):
    assert_loads()
    assert server.requests.count("GET") == 2
    server.requests.clear()
    shutil.rmtree(tmp_path / deleted)
    assert_loads()
    assert not server.requests


def test_a_terminal_shows_progress(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    assert_loads()
    assert "parquet" in terminal.getvalue()
    assert "Decoding CIFAR-10" in terminal.getvalue()


def test_no_network_fails_without_retries(monkeypatch, fails, sleeps):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(monkeypatch, closed.getsockname()[1])
        fails(r"connection to http://127.0.0.1:\d+ failed .*check your network")
    assert not sleeps


def test_offline_mode_needs_the_cache(server, monkeypatch, fails):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fails("unset HF_HUB_OFFLINE")
    assert not server.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert_loads()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(
    ("status", "remedy"),
    [(401, "check HF_ENDPOINT"), (404, "check HF_ENDPOINT"), (503, "try again later")],
)
def test_http_error(server, fails, sleeps, method, status, remedy):
    server.status[method] = status
    fails(f"answered HTTP {status}; {remedy}")
    assert not sleeps
    server.status[method] = 200
    assert_loads()


def test_captive_portal(server, fails):
    server.is_hub = False
    fails("check your network")


@pytest.mark.parametrize(
    ("damage", "cause"), [(flip_a_bit, "wrong checksum"), (lambda body: body[:999], "connection")]
)
def test_running_again_repairs_a_bad_download(server, fails, damage, cause):
    server.damage = damage
    fails(f"{cause}.*run again")
    server.damage = bytes
    assert_loads()


def test_damaged_parquet_is_replaced(server, tmp_path, fails):
    assert_loads()
    shutil.rmtree(tmp_path / "assets")
    for path in tmp_path.rglob("*.parquet"):
        path.write_bytes(flip_a_bit(path.read_bytes()))
    server.status["HEAD"] = 503
    fails("damaged cached copy.*HTTP 503")
    server.status["HEAD"] = 200
    assert_loads()


@pytest.mark.parametrize("damage", [flip_a_bit, lambda content: content[:999]])
def test_damaged_arrays_are_decoded_again(tmp_path, damage):
    assert_loads()
    path, _ = tmp_path.rglob("*.npz")
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert_loads()
    assert path.read_bytes() != damaged


def test_unusable_download_cache(tmp_path, monkeypatch, fails):
    (tmp_path / "hub").touch()
    fails("set HF_HUB_CACHE")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "elsewhere"))
    assert_loads()


def test_unusable_array_cache_is_no_error(tmp_path):
    (tmp_path / "assets").touch()
    assert_loads()
