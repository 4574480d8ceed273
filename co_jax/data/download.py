"""Official files, fetched and cached by the download manager of TensorFlow Datasets.

Its builders are not used: they need TensorFlow, shuffle the images, and consult Google Cloud.
"""

import concurrent.futures
import contextlib
import functools
import hashlib
import io
import itertools
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import filelock
from tqdm import tqdm

from co_jax.data.dataset import Dataset
from co_jax.data.editions import MNIST_FILES
from co_jax.data.local import decode, read_members, read_path
from co_jax.errors import UserError

PATIENCE = 10.0  # seconds of silence from the server before giving up


class Remote(NamedTuple):
    url: str
    size: int
    sha256: str


def _idx_files(folder: str, *checksums: tuple[int, str]) -> tuple[Remote, ...]:
    pairs = zip(MNIST_FILES, checksums, strict=True)
    return tuple(Remote(f"{folder}/{name}.gz", *checksum) for name, checksum in pairs)


REMOTES = {
    "cifar10": (
        Remote(
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            170052171,
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        ),
    ),
    "cifar100": (
        Remote(
            "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
            168513733,
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        ),
    ),
    "mnist": _idx_files(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        (9912422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
        (28881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
        (1648877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
        (4542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
    ),
    "fashion_mnist": _idx_files(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        (26421880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
        (29515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
        (4422102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
        (5148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
    ),
    "kmnist": _idx_files(
        "http://codh.rois.ac.jp/kmnist/dataset/kmnist",
        (18165135, "51467d22d8cc72929e2a028a0428f2086b092bb31cfb79c69cc0a90ce135fde4"),
        (29497, "e38f9ebcd0f3ebcdec7fc8eabdcdaef93bb0df8ea12bee65224341c8183d8e17"),
        (3041136, "edd7a857845ad6bb1d0ba43fe7e794d164fe2dce499a1694695a792adfac43c5"),
        (5120, "20bb9a0ef54c7db3efc55a92eef5582c109615df22683c380526788f98e42a1c"),
    ),
}


def data_folder() -> Path:
    """Where TensorFlow Datasets keeps everything."""
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser().absolute()


def download(name: str) -> Dataset:
    remotes = REMOTES[name]
    paths = _fetch(name, remotes)
    if len(paths) == 1:
        return read_path(paths[0])
    return decode(
        read_members(
            (remote.url, io.BytesIO(path.read_bytes()), remote.size)
            for remote, path in zip(remotes, paths, strict=True)
        )
    )


def _fetch(name: str, remotes: tuple[Remote, ...]) -> list[Path]:
    from tensorflow_datasets.core.download import checksums, download_manager, downloader
    from tensorflow_datasets.core.utils import tqdm_utils

    cache = data_folder() / "downloads"
    manager = download_manager.DownloadManager(
        download_dir=cache,
        dataset_name=f"co_jax_{name}",
        url_infos={file.url: checksums.UrlInfo(file.size, file.sha256, None) for file in remotes},
        force_checksums_validation=True,
    )
    abandoned = threading.Event()
    with (
        filelock.FileLock(cache / f"co_jax_{name}.lock"),  # the jobs of a sweep download once
        # The stock opener has no timeout, and offline it retries for minutes.
        mock.patch.object(downloader, "_open_url", functools.partial(_open_url, abandoned)),
        mock.patch.object(tqdm_utils, "_active", False),  # its bars show even for a cached file
    ):
        try:
            return [_verified(Path(manager.download(file.url)), file) for file in remotes]
        except download_manager.NonMatchingChecksumError:
            cause = "what arrived has the wrong checksum"
        except _DownloadError as error:
            cause = str(error)
        finally:
            abandoned.set()  # or Ctrl-C would wait for the download's thread to finish
            for partial in (cache / f"co_jax_{name}").glob("*.tmp.*"):
                shutil.rmtree(partial, ignore_errors=True)
    urls = " ".join(remote.url for remote in remotes)
    raise UserError(
        f"Could not download {name}: {cause}. Try again, or pass --data=PATH with "
        f"{'a copy of' if len(remotes) == 1 else 'a folder that holds'} {urls}"
    )


def _verified(path: Path, remote: Remote) -> Path:
    """The download manager checks a file as it arrives, and trusts its cache ever after."""
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() == remote.sha256:
            return path
    path.unlink()
    raise _DownloadError("the cached copy was damaged, and has been removed")


class _DownloadError(Exception):
    pass


@contextlib.contextmanager
def _open_url(
    abandoned: threading.Event, url: str, verify: bool
) -> Iterator[tuple[Any, Iterator[bytes]]]:
    import requests

    answer: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def ask() -> None:
        try:
            answer.set_result(requests.get(url, stream=True, verify=verify, timeout=PATIENCE))
        except Exception as error:
            answer.set_exception(error)

    # A socket's timeout leaves out the name look-up, and starts anew for each address of a host.
    threading.Thread(target=ask, daemon=True).start()
    try:
        with answer.result(PATIENCE) as response:
            if not response.ok:
                raise _DownloadError(f"the server answered {response.status_code}")
            chunks = _with_progress(response, Path(url).name)
            yield response, itertools.takewhile(lambda _: not abandoned.is_set(), chunks)
    except (TimeoutError, requests.RequestException):
        raise _DownloadError("the connection failed or broke off") from None


def _with_progress(response: Any, name: str) -> Iterator[bytes]:
    """The body in chunks, with a bar on a terminal only."""
    size = int(response.headers.get("Content-Length", 0))
    with tqdm(desc=name, total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for chunk in response.iter_content(2**16):
            bar.update(len(chunk))
            yield chunk
