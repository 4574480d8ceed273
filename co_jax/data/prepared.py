"""Image data sets that TensorFlow Datasets has prepared, read without TensorFlow.

The records are decoded here because its own reader imports any module that the folder names.
"""

import io
import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from co_jax.data.dataset import Dataset, Split, check_size, from_arrays
from co_jax.errors import UserError

INFO = "dataset_info.json"


def prepared_folders(root: Path) -> dict[str, Path]:
    """The newest version under `root` of each `name` or `name/config`."""
    folders = [info.parent for depth in (2, 3) for info in root.glob("*/" * depth + INFO)]
    versions = [folder for folder in folders if folder.name.replace(".", "").isdecimal()]
    versions.sort(key=lambda folder: [int(part or 0) for part in folder.name.split(".")])
    return {folder.parent.relative_to(root).as_posix(): folder for folder in versions}


def read_prepared(folder: Path) -> Dataset:
    from google.protobuf.message import DecodeError
    from PIL.Image import DecompressionBombError

    try:
        splits = json.loads((folder / INFO).read_bytes())["splits"]
        counts = {split["name"]: sum(map(int, split["shardLengths"])) for split in splits}
        held_out = "test" if "test" in counts else "validation"
        if not {"train", held_out} <= set(counts):
            raise UserError(f"It has the splits {list(counts)}, and needs train and test.")
        train = _read_split(folder, "train", counts["train"], 0)
        test = _read_split(folder, held_out, counts[held_out], train[0].nbytes)
        names = folder / "label.labels.txt"
        return from_arrays(
            train, test, names.read_text("utf-8").splitlines() if names.exists() else None
        )
    except UserError:
        raise
    except (
        *(DecodeError, DecompressionBombError, struct.error),
        *(KeyError, OSError, RuntimeError, TypeError, ValueError),
    ) as error:
        raise UserError(f"It is truncated or damaged ({error!r}). Prepare it again.") from None


def _read_split(folder: Path, split: str, count: int, already_read: int) -> Split:
    from PIL import Image

    images, labels, identifiers = np.empty(0), [], []
    for index, features in zip(range(count), _examples(folder, split), strict=False):
        encoded, label = features["image"].bytes_list.value, features["label"].int64_list.value
        if len(encoded) != 1 or len(label) != 1:
            raise UserError("It needs an Image feature 'image' and a ClassLabel 'label'.")
        with Image.open(io.BytesIO(encoded[0]), formats=("PNG", "JPEG")) as image:
            decoded = image.convert("RGB") if image.mode == "P" else image
            shape = (image.height, image.width, len(decoded.getbands()))
            if index == 0:
                check_size(already_read + count * math.prod(shape))
                images = np.empty((count, *shape), np.asarray(decoded).dtype)
            if shape != images.shape[1:]:
                raise UserError(
                    f"It has images of shape {images.shape[1:]} and {shape}. "
                    "Resize them to one, and save an .npz."
                )
            images[index] = np.asarray(decoded).reshape(shape)
        labels.append(label[0])
        identifiers.append(list(features["id"].bytes_list.value))
    if len(labels) != count:
        raise UserError(f"Its {split} split is truncated: {len(labels)} of {count} images remain.")
    # Preparing shuffles. An `id`, where there is one, gives the official order back.
    order = sorted(range(count), key=identifiers.__getitem__)
    return images[order], np.array(labels)[order]


def _examples(folder: Path, split: str) -> Iterator[Any]:
    from tensorflow_datasets.proto import tf_example_pb2

    for suffix, read in (("tfrecord", _tf_records), ("array_record", _array_records)):
        if shards := sorted(folder.glob(f"*-{split}.{suffix}-*[0-9]")):
            records = (record for shard in shards for record in read(shard))
            examples = map(tf_example_pb2.Example.FromString, records)
            return (example.features.feature for example in examples)
    raise UserError(f"It has no TFRecord or ArrayRecord files for its {split} split.")


def _tf_records(path: Path) -> Iterator[bytes]:
    """Each is a length, its checksum, the record and its checksum."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(12):
            (length,) = struct.unpack("<Q4x", header)
            yield file.read(min(length, size))
            file.read(4)


def _array_records(path: Path) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path))
    for _ in range(reader.num_records()):
        yield reader.read()
    reader.close()
