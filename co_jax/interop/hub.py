"""Weights by name from the Hugging Face Hub, and the JSON files that come with such weights."""

import contextlib
import functools
import json
import re
import typing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from co_jax.data import Dataset
from co_jax.data.pictures import LARGEST_SIZE, Pictures
from co_jax.data.resizing import Interpolation, Resizing
from co_jax.errors import UserError, import_extra, require

HUB = "hf:"
# As Transformers and timm name them. The first that is there is read.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
DESCRIPTIONS = ("config.json", "preprocessor_config.json")
VIT_FIELDS = {"num_attention_heads": "heads", "layer_norm_eps": "norm_epsilon"}
STRETCHED_FROM = 384  # Transformers' processor for ConvNeXt and ResNet cuts nothing off from here
_CROPS = {"do_center_crop": True, "crop_size": 224, "resample": 3}
PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {  # where they are not ViT's
    "ConvNext": {"crop_pct": 0.875},
    "DeiT": _CROPS,
    **{kind: _CROPS | {"default_to_square": False} for kind in ("CLIP", "Bit")},
}


class Companions(NamedTuple):
    normalisation: dict[str, np.ndarray]  # the mean and then the deviation, or nothing
    fields: dict[str, Any]  # of the model


def weights_path(source: str | Path) -> Path:
    """From a file, a folder as `save_pretrained` writes it, or `hf:OWNER/NAME`."""
    if str(source).startswith(HUB):
        return _download(str(source).removeprefix(HUB))
    path = Path(source).expanduser()
    found = next(filter(Path.is_file, [path, *(path / name for name in WEIGHT_FILES)]), None)
    require(
        found,
        f"There is no such file: {path}. Give `weights` a .safetensors or PyTorch file, or a model "
        "of the Hugging Face Hub as hf:OWNER/NAME.",
    )
    assert found
    return found


@functools.cache  # a sweep asks once for each run
def _download(name: str) -> Path:
    hub = import_extra("huggingface_hub", "hub")

    def fetch(*files: str) -> Path:
        return Path(str(hub.snapshot_download(name, allow_patterns=[*files, *DESCRIPTIONS])))

    try:
        for file in WEIGHT_FILES:
            if (path := fetch(file) / file).is_file():
                return path
    except Exception as error:  # its errors, and those of its HTTP client, share no base
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Could not download {name} ({cause}). Check the name, or pass a file as `weights`."
        ) from None
    raise UserError(f"{name} has no {' or '.join(WEIGHT_FILES)}. Download its weights yourself.")


def read_descriptions(path: Path) -> dict[str, Any]:
    """Only a file with the hub's own name is taken to be described by what lies beside it."""
    described: dict[str, Any] = {}
    for file in (path.with_name(name) for name in DESCRIPTIONS if path.name in WEIGHT_FILES):
        with contextlib.suppress(FileNotFoundError):
            try:
                described |= json.loads(file.read_bytes())
            except (TypeError, ValueError):
                raise UserError(f"{file} is damaged. Copy it again, or move it away.") from None
    return described


def read_companions(path: Path) -> Companions:
    described = read_descriptions(path)
    timm = described.get("pretrained_cfg", {})
    pair = [timm.get(name, described.get(f"image_{name}")) for name in ("mean", "std")]
    pair = pair if described.get("do_normalize", True) else [0, 1]
    values = {} if None in pair else dict(zip(("mean", "std"), pair, strict=True))
    fields = {ours: described[theirs] for theirs, ours in VIT_FIELDS.items() if theirs in described}
    fields |= {"activation": described["hidden_act"]} if "hidden_act" in described else {}
    return Companions({name: np.array(each, np.float32) for name, each in values.items()}, fields)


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

    processor = described.get("image_processor_type") or described.get("feature_extractor_type")
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", processor or "")
    stated = {name: value for name, value in described.items() if value is not None}
    described = PROCESSOR_DEFAULTS.get(kind, {}) | stated
    size, share = side(described["size"]), described.get("crop_pct")
    how: Any = Image.Resampling(described.get("resample", 3 if share else 2)).name.lower()
    if share and size < STRETCHED_FROM:
        return size, Resizing(share, how, True, True, True)
    is_edge = isinstance(described["size"], int) and not described.get("default_to_square", True)
    keeps_aspect = not share and (is_edge or "shortest_edge" in str(described["size"]))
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
