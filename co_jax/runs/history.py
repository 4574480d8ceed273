"""The rows of metrics.jsonl, and what follows from them."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from co_jax import collapse
from co_jax.errors import UserError

Row = dict[str, Any]
SCORES = {"raw": "pgd_accuracy", "averaged": "averaged_pgd_accuracy"}


def without_nan(row: Mapping[str, Any]) -> Row:
    """JSON has no NaN: what is undefined is null."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }


def to_line(row: Mapping[str, Any]) -> str:
    return json.dumps(without_nan(row)) + "\n"


def read_rows(path: Path) -> list[Row]:
    """A last line without its newline was torn by a kill, and is left out."""
    *lines, _ = (path.read_bytes() if path.exists() else b"").split(b"\n")
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError:
        raise UserError(f"{path} has a line that is not JSON. Restore it from a copy.") from None


def best(rows: Sequence[Row]) -> tuple[int | None, str | None]:
    """The epoch and kind of weights with the highest PGD-10 accuracy; the latest of equals."""
    scored = [
        (row[score], row["epoch"], kind)
        for row in map(without_nan, rows)
        for kind, score in SCORES.items()
        if row.get(score) is not None
    ]
    return max(scored)[1:] if scored else (None, None)


def summarize(rows: Sequence[Row], settings: Mapping[str, Any]) -> dict[str, Any]:
    last = rows[-1] if rows else {}
    best_epoch, best_weights = best(rows)
    finished = last.get("epoch") == settings["epochs"]
    stopped = settings["stop_on_collapse"] and collapse.stays_collapsed(rows, settings["patience"])
    return {
        "status": "finished" if finished else "stopped_on_collapse" if stopped else "unfinished",
        "epoch": last.get("epoch"),
        "best_epoch": best_epoch,
        "best_weights": best_weights,
        "selected_on": "validation" if settings["validation"] else "test",
        "collapse_epoch": collapse.collapse_epoch(rows),
        "episodes": [vars(episode) for episode in collapse.episodes(rows)],
        "verdict": collapse.verdict(rows),
        "weights_sha256": last.get("weights_sha256"),
        "training_seconds": sum(row["training_seconds"] for row in rows),
    }


def epochs_to_keep(rows: Sequence[Row], every: int) -> set[int]:
    """The latest, the best, the periodic ones, and those around a collapse."""
    if not rows:
        return set()
    periodic = {row["epoch"] for row in rows if row["epoch"] % every == 0}
    chosen = {rows[-1]["epoch"], best(rows)[0] or rows[-1]["epoch"]}
    return periodic | chosen | collapse.epochs_to_keep(rows)
