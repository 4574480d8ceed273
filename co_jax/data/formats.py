"""The published layouts of each data set: which files it has, and how to decode them."""

import dataclasses
import io
import math
import struct
from collections.abc import Callable, Mapping

import numpy as np

from co_jax.data.dataset import Dataset, Split, check_size, from_arrays
from co_jax.data.pickles import read_pickled_arrays
from co_jax.data.tiny_imagenet import CLASS_LIST, LABEL_LIST, decode_tiny_imagenet
from co_jax.errors import UserError

Files = Mapping[str, bytes]

CIFAR_SHAPE = (3, 32, 32)
CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
MNIST_FILES = tuple(
    f"{split}-{part}-ubyte"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
)
SVHN_FILES = ("train_32x32.mat", "test_32x32.mat")


@dataclasses.dataclass(frozen=True)
class Edition:
    title: str
    files: tuple[str, ...]
    decode: Callable[[Files], Dataset]
    places: tuple[str, ...]  # where it lies in a folder of downloads, such as a torchvision root
    optional_files: tuple[str, ...] = ()


def _records(name: str, files: Files, label_bytes: int) -> Split:
    """Each record is its labels, the finest last, and then three colour planes."""
    size = label_bytes + math.prod(CIFAR_SHAPE)
    if not files[name] or len(files[name]) % size:
        raise UserError(f"{name} is truncated: it ends inside an image. Download it again.")
    records = np.frombuffer(files[name], np.uint8).reshape(-1, size)
    return records[:, label_bytes:].reshape(-1, *CIFAR_SHAPE), records[:, label_bytes - 1]


def _pickled(name: str, files: Files, label_key: str) -> Split:
    batch = read_pickled_arrays(name, files[name])
    if not {"data", label_key} <= set(batch) or batch["data"].shape[1:] != (3072,):
        raise UserError(f"{name} is not a CIFAR batch, with 'data' of (N, 3072) and {label_key!r}.")
    return batch["data"].reshape(-1, *CIFAR_SHAPE), batch[label_key].ravel()


def _cifar10(suffix: str, read: Callable[[str, Files], Split], *places: str) -> Edition:
    names = (*(f"data_batch_{number}{suffix}" for number in range(1, 6)), f"test_batch{suffix}")

    def decode(files: Files) -> Dataset:
        *train, test = (read(name, files) for name in names)
        images, labels = zip(*train, strict=True)
        counts = [len(batch) for batch in images]
        if counts[0] == 10_000:  # the published size, which the test batch shares
            counts.append(len(test[0]))
        if min(counts) != max(counts):
            raise UserError(f"{names[np.argmin(counts)]} is truncated. Download it again.")
        return from_arrays((np.concatenate(images), np.concatenate(labels)), test, CIFAR10_CLASSES)

    return Edition("CIFAR-10", names, decode, places)


def _cifar100_classes(names: list[str]) -> list[str]:
    return names if len(names) == 100 else [str(label) for label in range(100)]


def _cifar100_binary(files: Files) -> Dataset:
    names = files.get("fine_label_names.txt", b"").decode(errors="replace").split()
    train, test = (_records(name, files, 2) for name in ("train.bin", "test.bin"))
    return from_arrays(train, test, _cifar100_classes(names))


def _cifar100_python(files: Files) -> Dataset:
    meta = read_pickled_arrays("meta", files["meta"]) if "meta" in files else {}
    names = np.ravel(meta.get("fine_label_names", [])).astype(str).tolist()
    train, test = (_pickled(name, files, "fine_labels") for name in ("train", "test"))
    return from_arrays(train, test, _cifar100_classes(names))


def _idx(name: str, files: Files, rank: int) -> np.ndarray:
    content, header = files[name], 4 + 4 * rank
    if len(content) < header or content[:4] != bytes([0, 0, 8, rank]):
        raise UserError(f"{name} is not an IDX file of bytes. Download it again.")
    shape = struct.unpack(f">{rank}I", content[4:header])
    if len(content) - header != math.prod(shape):
        raise UserError(
            f"{name} is truncated or damaged: it declares shape {shape} "
            f"and holds {len(content) - header:,} bytes. Download it again."
        )
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def _mnist(files: Files) -> Dataset:
    train, test = (
        (_idx(f"{split}-images-idx3-ubyte", files, 3), _idx(f"{split}-labels-idx1-ubyte", files, 1))
        for split in ("train", "t10k")
    )
    return from_arrays(train, test)


def _svhn_split(name: str, files: Files) -> Split:
    """X is (height, width, channel, image), and the digit 0 has the label 10."""
    import scipy.io

    try:
        listed = {key: shape for key, shape, _ in scipy.io.whosmat(io.BytesIO(files[name]))}
        check_size(sum(math.prod(listed[key]) for key in "Xy"))
        arrays = scipy.io.loadmat(io.BytesIO(files[name]), variable_names=["X", "y"])
        images, labels = np.moveaxis(arrays["X"].reshape(32, 32, 3, -1), 3, 0), arrays["y"].ravel()
        return images, np.where(labels == 10, 0, labels)
    except (UserError, MemoryError):
        raise
    except Exception:  # a damaged file can raise anything
        raise UserError(
            f"{name} is truncated, or lacks SVHN's X and y. Download it again."
        ) from None


def _svhn(files: Files) -> Dataset:
    train, test = (_svhn_split(name, files) for name in SVHN_FILES)
    return from_arrays(train, test, list("0123456789"))


EDITIONS = (
    _cifar10(
        ".bin",
        lambda name, files: _records(name, files, 1),
        "cifar-10-batches-bin",
        "cifar-10-binary.tar.gz",
    ),
    _cifar10(
        "",
        lambda name, files: _pickled(name, files, "labels"),
        "cifar-10-batches-py",
        "cifar-10-python.tar.gz",
    ),
    Edition(
        "CIFAR-100",
        ("train.bin", "test.bin"),
        _cifar100_binary,
        ("cifar-100-binary", "cifar-100-binary.tar.gz"),
        ("fine_label_names.txt",),
    ),
    Edition(
        "CIFAR-100",
        ("train", "test"),
        _cifar100_python,
        ("cifar-100-python", "cifar-100-python.tar.gz"),
        ("meta",),
    ),
    Edition(
        "MNIST",
        MNIST_FILES,
        _mnist,
        ("MNIST/raw", "raw", "mnist.npz"),
    ),
    Edition("SVHN", SVHN_FILES, _svhn, ("svhn", "SVHN")),
    Edition(
        "Tiny-ImageNet",
        (CLASS_LIST, LABEL_LIST),
        decode_tiny_imagenet,
        ("tiny-imagenet-200", "tiny-imagenet-200.zip"),
    ),
)
