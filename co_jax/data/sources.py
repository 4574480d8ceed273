"""What `--data` may say."""

import os
from pathlib import Path

from co_jax.data.checks import check_dataset
from co_jax.data.dataset import Dataset
from co_jax.data.digits import load_digits
from co_jax.data.download import REMOTES, data_folder, download
from co_jax.data.local import ACCEPTED, read_path
from co_jax.data.pictures import check_image_size
from co_jax.data.prepared import prepared_folders
from co_jax.errors import UserError

ARRAYS = "arrays-"  # begins the name of data that was given as objects
NAMES = ("cifar10", "cifar100", "svhn", "tiny_imagenet", "mnist", "digits")
# `Dataset.digest` of the data that the studies are defined on.
PUBLISHED_DIGESTS = {
    "cifar10": "c257da322a0d649bdb1b5d7e7f6510de712a96dc7ce9d782e28bf81f8b5df748",
    "mnist": "e01a2336dfa29a82d2f956a620da1be7d0b6fdfcadd0a9b2725ffcb8e1274d74",
}


def load_dataset(source: str, image_size: int | None = None) -> Dataset:
    """Reads a data set, and downloads a built-in one the first time.

    Args:
        source: A built-in name, `tfds:NAME` or a path. A name wins over a folder of that name.
        image_size: The side of the squares that the images are scaled to, if not their own size.
    """
    check_image_size(image_size)
    dataset = read_dataset(str(source))
    check_dataset(dataset, str(source))
    return dataset.at_size(image_size)


def read_dataset(source: str) -> Dataset:
    """Without `check_dataset`, for a caller that knows whether a run has the data already."""
    if source == "digits":
        return load_digits()
    if source in NAMES:
        return download(source)
    if source.startswith("tfds:"):
        return _load_tfds(source.removeprefix("tfds:"))
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown ~user)
    if source == "imagenet100" and not path.exists():
        raise UserError(
            "ImageNet-100 cannot be downloaded, and papers differ in its classes. Pass your copy "
            "as `data=FOLDER`, with train/CLASS/ and val/CLASS/ in it."
        )
    if not source or not path.exists():
        raise UserError(
            f"No data set or path {source!r}. Choose from: {', '.join(NAMES)}, tfds:NAME, "
            f"or a path to {ACCEPTED}."
        )
    return read_path(path)


def is_copy_of(name: str, dataset: Dataset) -> bool:
    return dataset.digest == PUBLISHED_DIGESTS.get(name)


def _load_tfds(name: str) -> Dataset:
    prepared = prepared_folders(data_folder())
    if name in prepared:
        return read_path(prepared[name])
    if name in REMOTES:
        return download(name)
    choices = ", ".join(f"tfds:{choice}" for choice in sorted({*REMOTES, *prepared}))
    raise UserError(
        f"No data set {name!r} is prepared in {str(data_folder())!r}. Choose from: {choices}; "
        "or prepare it once with `tfds build NAME`, which needs TensorFlow."
    )
