"""Data by name, from a loopback server, and data that TensorFlow Datasets has prepared."""

import concurrent.futures
import contextlib
import functools
import hashlib
import http.server
import importlib.metadata
import io
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from co_jax.data import download, load_dataset
from tests.test_data import (
    assert_holds,
    cifar_files,
    gzipped,
    idx_files,
    refusal,
    twin,
    write_folder,
    write_tar,
)
from tests.tiny import ROOT

OFFICIAL = dict(download.REMOTES)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, no real address, and a failure if anything looks beyond loopback."""
    strays, look_up = [], socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            strays.append(host)
            raise socket.gaierror(host)
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "cache"))
    for name in OFFICIAL:
        monkeypatch.setitem(download.REMOTES, name, ())
    yield tmp_path / "cache"
    assert not strays


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        self.folder, self.requests, self.fault, self.done = folder, [], None, threading.Event()

    def publish(self, name):
        """Puts small data under the official file names, and points `name` at them."""
        names = [Path(remote.url).name for remote in OFFICIAL[name]]
        classes = 100 if name == "cifar100" else 10
        arrays = twin((32, 32, 3) if "cifar" in name else (28, 28, 1), classes)
        if "cifar" in name:
            write_tar(self.folder / names[0], cifar_files(arrays, classes, "binary"))
        else:
            write_folder(self.folder, gzipped(idx_files(arrays)))
        contents = {file: (self.folder / file).read_bytes() for file in names}
        download.REMOTES[name] = tuple(
            download.Remote(
                f"http://127.0.0.1:{self.server_port}/{file}",
                len(content),
                hashlib.sha256(content).hexdigest(),
            )
            for file, content in contents.items()
        )
        return arrays


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.fault == "silent":
            self.server.done.wait()
        elif self.server.fault == "busy":
            self.send_error(503)
        else:
            super().do_GET()

    def copyfile(self, source, output):
        content, fault = source.read(), self.server.fault
        if fault == "other":
            content = content[::-1]
        half = len(content) // 2
        output.write(content[:half])
        if fault in ("stalled", "paused"):
            self.server.done.wait()
        if fault not in ("stalled", "cut"):
            output.write(content[half:])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with Server(write_folder(tmp_path / "served", {})) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.done.set()
        server.shutdown()


def cached_files(cache):
    return sorted(cache.glob("downloads/co_jax_*/*"))


@pytest.mark.parametrize("source", ["cifar10", "cifar100", "mnist", "tfds:fashion_mnist"])
def test_a_name_downloads_once_in_official_order(server, capsys, source):
    arrays = server.publish(source.removeprefix("tfds:"))
    assert_holds(load_dataset(source), arrays)
    server.fault = "busy"
    assert_holds(load_dataset(source), arrays)
    assert len(server.requests) == (1 if "cifar" in source else 4)
    assert "tensorflow" not in sys.modules
    assert capsys.readouterr() == ("", "")


def test_checksums_are_those_that_tensorflow_datasets_records():
    files = importlib.metadata.files("tensorflow_datasets")
    tables = [
        file for file in files if "checksums" in str(file) and file.suffix in (".txt", ".tsv")
    ]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()]
    known = {(Path(row[0]).name, *row[1:3]) for row in rows if row}
    for remote in (remote for remotes in OFFICIAL.values() for remote in remotes):
        is_known = (Path(remote.url).name, str(remote.size), remote.checksum) in known
        assert is_known != ("tiny-imagenet" in remote.url)  # which it lacks
        assert "google" not in remote.url


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("silent", "connection failed"),
        ("stalled", "broke off"),
        ("cut", "broke off"),
        ("busy", "503"),
        ("other", "wrong checksum"),
    ],
)
def test_a_failed_download_says_how_to_pass_a_path(server, cache, monkeypatch, fault, cause):
    arrays, server.fault = server.publish("cifar10"), fault
    with monkeypatch.context() as patch:
        if fault in ("silent", "stalled"):
            patch.setattr(download, "PATIENCE", 0.3)
        message = refusal("cifar10")
    assert cause in message
    assert "`data=PATH`" in message
    assert len(server.requests) <= 1  # no retries, so one wait bounds the whole
    assert not cached_files(cache)
    server.fault = None
    assert_holds(load_dataset("cifar10"), arrays)


def test_offline_gives_up_even_if_the_name_look_up_hangs(server, monkeypatch):
    server.publish("mnist")
    assert download.PATIENCE < 15

    def hang(*_, **__):
        server.done.wait()
        raise socket.gaierror

    monkeypatch.setattr(download, "PATIENCE", 0.3)
    monkeypatch.setattr(socket, "getaddrinfo", hang)
    assert "`data=PATH` with a folder" in refusal("mnist")


def test_a_refused_connection():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/cifar-10-binary.tar.gz"
        download.REMOTES["cifar10"] = (download.Remote(url, 1, "0" * 64),)
        assert "`data=PATH`" in refusal("cifar10")


def test_a_damaged_cache_is_downloaded_again(server, cache):
    arrays = server.publish("cifar10")
    load_dataset("cifar10")
    (cached,) = cached_files(cache)
    cached.write_bytes(cached.read_bytes()[::-1])
    server.fault = "busy"
    assert "503" in refusal("cifar10")
    server.fault = None
    assert_holds(load_dataset("cifar10"), arrays)


@pytest.mark.parametrize("name", ["cifar10", "mnist"])
@pytest.mark.parametrize("folder", ["co_jax_{}", ""])
def test_files_that_tensorflow_datasets_fetched_are_found(server, cache, tmp_path, name, folder):
    """Its download manager filled the cache of co_jax 0.1."""
    import tensorflow_datasets as tfds

    arrays = server.publish(name)
    tfds.download.DownloadManager(
        download_dir=cache / "downloads" / folder.format(name),
        dataset_name="",
        register_checksums=True,
        register_checksums_path=tmp_path / "checksums.tsv",
    ).download([remote.url for remote in download.REMOTES[name]])
    server.requests.clear()
    assert_holds(load_dataset(name), arrays)
    assert not server.requests


def test_files_copied_into_the_cache_are_found(server, cache):
    arrays = server.publish("mnist")
    shutil.copytree(server.folder, cache / "downloads" / "co_jax_mnist")
    assert_holds(load_dataset("mnist"), arrays)
    assert not server.requests


def test_a_download_is_as_readable_as_any_new_file(server, cache):
    server.publish("cifar10")
    load_dataset("cifar10")
    (cached,) = cached_files(cache)
    assert cached.stat().st_mode == (server.folder / cached.name).stat().st_mode


def test_a_terminal_gets_a_progress_bar(server, monkeypatch, capsys):
    server.publish("cifar10")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    load_dataset("cifar10")
    assert "cifar-10-binary.tar.gz:   0%|" in capsys.readouterr().err
    load_dataset("cifar10")
    assert not capsys.readouterr().err


@contextlib.contextmanager
def downloading(cache, name):
    """Another process, once it has written a part of a file that the server holds back."""
    code = (
        "from co_jax.data import download; from co_jax.data.download import Remote; "
        f"download.REMOTES[{name!r}] = {download.REMOTES[name]}; download.PATIENCE = 600; "
        f"download.download({name!r})"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as process:
        try:
            while not any(path.stat().st_size for path in cached_files(cache)):
                assert process.poll() is None
                time.sleep(0.02)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_download_leaves_no_torn_file(server, cache, number):
    arrays, server.fault = server.publish("cifar10"), "stalled"
    with downloading(cache, "cifar10") as process:
        process.send_signal(number)
        assert process.wait(60) == -number
    assert not list(cache.rglob("*.gz"))
    server.fault = None
    assert_holds(load_dataset("cifar10"), arrays)
    assert [path.name for path in cached_files(cache)] == ["cifar-10-binary.tar.gz"]


def test_two_processes_download_once(server, cache):
    arrays, server.fault = server.publish("cifar10"), "paused"
    with concurrent.futures.ThreadPoolExecutor() as pool, downloading(cache, "cifar10") as process:
        second = pool.submit(load_dataset, "cifar10")
        concurrent.futures.wait([second], 0.3)  # its chance to ask the server too
        server.done.set()
        assert_holds(second.result(), arrays)
        assert process.wait(60) == 0
    assert len(server.requests) == 1


def test_a_download_may_outlast_the_patience(server, monkeypatch):
    """The deadline is for the first bytes. With the socket's timeout off, nothing else stops it."""
    arrays, server.fault = server.publish("cifar10"), "paused"
    monkeypatch.setattr(download, "PATIENCE", 2.0)
    monkeypatch.setattr(socket.socket, "settimeout", lambda *_: None)
    threading.Timer(2.5, server.done.set).start()
    assert_holds(load_dataset("cifar10"), arrays)


def prepare(cache, monkeypatch, arrays):
    """Has TensorFlow Datasets itself write `arrays`, shuffled, and returns the folder."""
    pytest.importorskip("array_record", reason="ArrayRecord is installed on Linux only")
    import tensorflow_datasets as tfds
    from PIL import Image
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)

    class Shapes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.10.0")
        code_path = None  # it has no folder of checksums and metadata to look for

        def _info(self):
            label = tfds.features.ClassLabel(names=["round", "square", "long"])
            features = {"id": tfds.features.Text(), "image": tfds.features.Image(), "label": label}
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {split: self._generate_examples(split) for split in ("train", "test")}

        def _generate_examples(self, split):
            for index, image in enumerate(arrays[f"{split}_images"]):
                file, label = io.BytesIO(), arrays[f"{split}_labels"][index]
                Image.fromarray(image.squeeze()).save(file, "PNG")
                yield index, {"id": f"{split}_{index:05}", "image": file.getvalue(), "label": label}

    builder = Shapes(data_dir=cache, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return Path(builder.data_dir)


@pytest.mark.parametrize("channels", [1, 3])
def test_prepared_data_in_both_formats(cache, monkeypatch, channels):
    arrays = twin((8, 6, channels), 3)
    folder = prepare(cache, monkeypatch, arrays)
    write_folder(folder.with_name("1.9.0"), {"dataset_info.json": b"{}"})
    features = folder / "features.json"
    features.write_text(features.read_text().replace("tensorflow_datasets.core.features", "this"))
    data = load_dataset("tfds:shapes")
    assert_holds(data, arrays)
    assert data.class_names == ("round", "square", "long")
    assert "this" not in sys.modules
    assert "tfds:shapes" in refusal("tfds:shape")

    from array_record.python.array_record_module import ArrayRecordReader
    from tensorboard.summary.writer.record_writer import RecordWriter

    for shard in list(folder.glob("*.array_record-*")):
        with shard.with_name(shard.name.replace("array_record", "tfrecord")).open("wb") as file:
            for record in ArrayRecordReader(str(shard)).read_all():
                RecordWriter(file).write(record)
    assert_holds(load_dataset(str(folder)), arrays)


def test_wrong_prepared_data(cache, monkeypatch, tmp_path):
    arrays = twin((8, 6, 3), 3)
    folder = prepare(cache, monkeypatch, arrays)
    (shard,) = shutil.copytree(folder, tmp_path / "cut").glob("*-test.array_record-*")
    shard.write_bytes(shard.read_bytes()[:200])
    assert "truncated" in refusal(shard.parent)

    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0]["shardLengths"] = [str(10**9)]
    (folder / "dataset_info.json").write_text(json.dumps(info))
    assert "past the limit" in refusal(folder)

    images = [np.zeros((8, 7, 3), np.uint8), *arrays["test_images"][1:]]
    ragged = prepare(tmp_path / "ragged", monkeypatch, arrays | {"test_images": images})
    assert "Resize them" in refusal(ragged)


def test_an_unprepared_name_is_told_how_to_prepare(cache):
    message = refusal("tfds:svhn_cropped")
    assert all(word in message for word in ("tfds build", "needs TensorFlow", "tfds:kmnist"))
    assert not cache.exists()
