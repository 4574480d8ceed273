"""Official files, fetched and verified by Pooch, in the cache of TensorFlow Datasets.

The latter's builders need TensorFlow and shuffle the images, and its downloader has no timeout.
"""

import base64
import io
import os
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

import filelock
from tqdm import tqdm

from co_jax.data.dataset import Dataset
from co_jax.data.formats import MNIST_FILES, SVHN_FILES
from co_jax.data.local import decode, read_members, read_path
from co_jax.errors import UserError

PATIENCE = 10.0  # seconds of silence from the server before giving up


class Remote(NamedTuple):
    url: str
    size: int | None
    checksum: str
    algorithm: str = "sha256"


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
    "svhn": (
        Remote(
            f"http://ufldl.stanford.edu/housenumbers/{SVHN_FILES[0]}",
            182040794,
            "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
        ),
        Remote(
            f"http://ufldl.stanford.edu/housenumbers/{SVHN_FILES[1]}",
            64275384,
            "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
        ),
    ),
    "tiny_imagenet": (
        Remote(
            "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
            None,
            "90528d7ca1a48142e341f4ef8d21d0de",
            "md5",
        ),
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
            (remote.url, io.BytesIO(path.read_bytes()), path.stat().st_size)
            for remote, path in zip(remotes, paths, strict=True)
        )
    )


def _fetch(name: str, remotes: tuple[Remote, ...]) -> list[Path]:
    import requests

    folder = data_folder() / "downloads" / f"co_jax_{name}"
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):  # the jobs of a sweep download once
        for partial in folder.glob("tmp" + "?" * 8):  # Pooch's, left by a kill
            partial.unlink()
        try:
            return [_retrieve(remote, _cached_path(folder, remote)) for remote in remotes]
        except requests.HTTPError as error:
            assert error.response is not None
            cause = f"the server answered {error.response.status_code}"
        except (TimeoutError, requests.RequestException):
            cause = "the connection failed or broke off"
        except ValueError:
            cause = "what arrived has the wrong checksum"
    urls = " ".join(remote.url for remote in remotes)
    raise UserError(
        f"Could not download {name}: {cause}. Try again, or pass `data=PATH` with "
        f"{'a copy of' if len(remotes) == 1 else 'a folder that holds'} {urls}"
    )


def _cached_path(folder: Path, remote: Remote) -> Path:
    """A copy that TensorFlow Datasets fetched, with the checksum in its name, serves as well."""
    checksum = base64.urlsafe_b64encode(bytes.fromhex(remote.checksum)).decode().rstrip("=")
    copies = (
        copy
        for place in (folder, folder.parent)
        for copy in place.glob(f"*{checksum}*{Path(remote.url).suffix}")
    )
    return next(copies, folder / Path(remote.url).name)


def _retrieve(remote: Remote, path: Path) -> Path:
    """Downloads unless `path` has the right checksum. Only a whole, right file gets that name."""
    import pooch

    pooch.get_logger().setLevel("WARNING")  # the bar says as much
    pooch.retrieve(
        remote.url,
        f"{remote.algorithm}:{remote.checksum}",
        fname=path.name,
        path=path.parent,
        downloader=lambda _url, partial, _pooch: _transfer(remote, Path(partial)),
    )
    return path


def _transfer(remote: Remote, partial: Path) -> None:
    """Pooch's downloader, with a bar on a terminal and a deadline for the first bytes.

    A socket's timeout leaves out the name look-up, and starts anew for each address of a host.
    """
    import pooch

    name, size = Path(remote.url).name, remote.size
    partial.unlink()  # it was made private, and a lab may share its cache
    with (
        tqdm(desc=name, total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar,
        partial.open("xb") as file,  # closing it ends an abandoned transfer
        ThreadPool(1) as pool,  # unlike an executor, it does not wait for its thread
    ):
        downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=2**14, timeout=PATIENCE)
        transfer = pool.apply_async(downloader, (remote.url, file, None))
        transfer.wait(PATIENCE)
        if not transfer.ready() and not file.tell():
            raise TimeoutError
        transfer.get()
