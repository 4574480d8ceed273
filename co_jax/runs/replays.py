"""Replays on disk: `RUN/zoom/NAME/`, with `replay.json` and `frames.npz`."""

import dataclasses
import io
import json
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from co_jax.errors import UserError
from co_jax.geometry.sections import CrossSection, Window
from co_jax.geometry.series import Replay
from co_jax.storage import buckets
from co_jax.storage.files import unused_name, write_atomically

_SECTION_FIELDS = [field.name for field in dataclasses.fields(CrossSection)]


def save_replay(run_path: Path | str, replay: Replay) -> Path:
    """Returns its folder. It replaces no replay that measured anything else."""
    name = f"epochs_{replay.start_epoch}-{replay.end_epoch}_image_{replay.image}"
    name += f"_{replay.vector}_every_{replay.every}"
    arrays: dict[str, Any] = {
        field: np.array([getattr(frame, field) for frame in replay.frames.values()])
        for field in _SECTION_FIELDS
    }
    buffer = io.BytesIO()
    np.savez_compressed(buffer, steps=np.array(list(replay.frames), int), **arrays)
    record = {
        field: value for field, value in vars(replay).items() if field not in ("frames", "folder")
    }
    record["rows"] = [{key: _plain(value) for key, value in row.items()} for row in replay.rows]
    text = json.dumps(record, indent=1, default=_plain) + "\n"
    folder = Path(run_path) / "zoom" / name
    buckets.refresh(folder, "replay.json")
    if (
        buckets.exists(folder / "replay.json")
        and (folder / "replay.json").read_text("utf-8") != text
    ):
        folder = unused_name(folder, "again")
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "frames.npz", buffer.getvalue())
    # Written last, since it marks the folder as complete.
    write_atomically(folder / "replay.json", text)
    return folder


def load_replays(run_path: Path | str) -> list[Replay]:
    """Every complete replay of the run, by stretch and then by image."""
    files = sorted(Path(run_path).glob("zoom/*/replay.json"), reverse=True)  # repeats first
    replays = [_load(file.parent) for file in files]
    return sorted(
        replays, key=lambda each: (each.start_epoch, each.end_epoch, each.image, each.every)
    )


def _load(folder: Path) -> Replay:
    try:
        record = json.loads((folder / "replay.json").read_text(encoding="utf-8"))
        with (folder / "frames.npz").open("rb") as file, np.load(file) as arrays:
            columns = [arrays[field] for field in ("steps", *_SECTION_FIELDS)]
        frames = {int(step): _section(*values) for step, *values in zip(*columns, strict=True)}
        return Replay(**record, frames=frames, folder=folder)
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise UserError(f"The replay {folder} is damaged. Delete it, and zoom again.") from error


def _section(*values: np.ndarray) -> CrossSection:
    classes, window, deepfool, attack, label, prediction, spanned = values
    return CrossSection(
        classes,
        Window(*window.tolist()),
        deepfool,
        attack,
        int(label),
        int(prediction),
        bool(spanned),
    )


def _plain(value: Any) -> Any:
    """A Python scalar, with null for the NaN that JSON lacks. A list is plain already."""
    value = value if isinstance(value, list) else np.asarray(value).item()
    return None if isinstance(value, float) and not math.isfinite(value) else value
