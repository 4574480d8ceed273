"""Weights by name from the Hugging Face Hub, and the JSON files that come with such weights."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from co_jax.errors import UserError, require

HUB = "hf:"
# As Transformers and timm name them. The first that is there is read.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
DESCRIPTIONS = ("config.json", "preprocessor_config.json")
VIT_FIELDS = {"num_attention_heads": "heads", "layer_norm_eps": "norm_epsilon"}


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
    import huggingface_hub as hub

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
