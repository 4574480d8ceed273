"""How a hub model's files say that its images are resized, in timm's words or Transformers'."""

import typing
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from co_jax.data import Dataset
from co_jax.data.pictures import LARGEST_SIZE, Pictures
from co_jax.data.resizing import Interpolation, Resizing
from co_jax.errors import UserError
from co_jax.interop.hub import read_descriptions, weights_path

STRETCHED_FROM = 384  # Transformers' processor for ConvNeXt and ResNet cuts nothing off from here


class Preprocessing(NamedTuple):
    size: int | None = None
    resizing: Resizing | None = None
    class_names: tuple[str, ...] = ()


def read_preprocessing(source: str | Path) -> Preprocessing:
    path = weights_path(source)
    described = read_descriptions(path)
    try:
        labels = described.get("id2label") or dict(enumerate(described.get("label_names") or ()))
        names = tuple(str(labels[key]) for key in sorted(labels, key=int))
        timm = described.get("pretrained_cfg", {})
        if "input_size" in timm:
            size, resizing = _timms(timm)
        elif "size" in described and described.get("do_resize", True):
            size, resizing = _transformers(described)
        else:
            return Preprocessing(class_names=names)
        is_known = resizing.interpolation in typing.get_args(Interpolation)
        if not (is_known and 0 < size <= LARGEST_SIZE and 0.25 <= resizing.crop_pct <= 4):
            raise ValueError(f"size {size}, {resizing}")
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"The JSON files beside {path} ask for what cannot be done ({error}). "
            "Pass a copy of the weights alone."
        ) from None
    return Preprocessing(size, resizing, names)


def _timms(described: dict[str, Any]) -> tuple[int, Resizing]:
    keeps_aspect = {"center": True, "squash": False}[described.get("crop_mode") or "center"]
    share = described.get("crop_pct") or 0.875
    how: Any = described.get("interpolation") or "bicubic"
    return _side(*described["input_size"][1:]), Resizing(share, how, keeps_aspect, True)


def _transformers(described: dict[str, Any]) -> tuple[int, Resizing]:
    def side(size: Any) -> int:
        return _side(*size.values()) if isinstance(size, dict) else _side(size)

    size, share = side(described["size"]), described.get("crop_pct")
    how: Any = Image.Resampling(described.get("resample", 3 if share else 2)).name.lower()
    if share and size < STRETCHED_FROM:
        return size, Resizing(share, how, True, True, True)
    keeps_aspect = not share and "shortest_edge" in str(described["size"])
    cut = side(described["crop_size"]) if described.get("do_center_crop") else size
    return cut, Resizing(cut / size, how, keeps_aspect, True, True)


def _side(*sides: int) -> int:
    if len({*sides}) != 1:
        raise ValueError(f"the size {sides} is no square")
    return int(sides[0])


def resizing_notes(dataset: Dataset) -> list[str]:
    if not isinstance(images := dataset.test_images, Pictures):
        return []
    how = images.resizing.describe(*images.image_shape[:2])
    whose = ", as the model's files say" * bool(dataset.resizing)
    return [f"Images of another size are {how}{whose}."]
