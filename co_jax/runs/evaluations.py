"""Evaluations on disk: `RUN/evaluations/DIGEST.json`, and `DIGEST.npz` while one is under way.

A digest covers the weights, the user's own code in the model, the images and the settings.
Reading results needs no model, so JAX and Flax are imported only by what computes.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from co_jax import __version__
from co_jax._core.evidence import largest_share
from co_jax._core.files import local_path, write_atomically, write_json
from co_jax.errors import UserError, require
from co_jax.evaluation.ledger import Ledger
from co_jax.evaluation.results import Evaluation
from co_jax.runs.formats import without_added_fields
from co_jax.runs.history import History, read_rows

if TYPE_CHECKING:
    from co_jax.data import Dataset
    from co_jax.evaluation.suite import Headway
    from co_jax.network import TrainedClassifier
    from co_jax.runs.run import Run

FOLDER = "evaluations"
VERSION = 1  # raise it when an attack changes, so that older results are not reused
SAVE_SECONDS = 5.0
NAME_LENGTH = 20


@dataclasses.dataclass(frozen=True)
class Origin:
    """Which of a run's weights were evaluated."""

    epoch: int
    averaged: bool
    epoch_sha256: str | None  # as metrics.jsonl logged it, to tell a folder that was trained anew


@dataclasses.dataclass(frozen=True)
class SavedEvaluation:
    origin: Origin
    result: Evaluation


def evaluate_checkpoint(
    run: Run,
    checkpoint: str | int = "final",
    *,
    dataset: Dataset | None = None,
    epsilon: float | None = None,
    pgd_step: float | None = None,
    search_precision: str | None = None,
    folder: Path | None = None,
    **options: Any,
) -> SavedEvaluation:
    """Evaluates a checkpoint on the test images, or resumes doing so, or reads the saved result.

    Args:
        run: The run.
        checkpoint: `best`, `final`, `averaged` or a kept epoch.
        dataset: The run's unless given.
        epsilon: The run's unless given.
        pgd_step: The run's unless given.
        search_precision: The run's unless given.
        folder: For results and progress; by default `RUN/evaluations`.
        **options: `examples`, `attacks`, `seed`, `batch_size` and `on_progress`.
    """
    run = run.snapshot(checkpoint)
    origin = origin_of(run, checkpoint)
    result = evaluate_on_test_images(
        run.classifier(checkpoint),
        dataset or run.dataset(),
        run.settings["epsilon"] if epsilon is None else epsilon,
        pgd_step=run.settings["evaluation_step"] if pgd_step is None else pgd_step,
        search_precision=search_precision or run.settings["search_precision"],
        folder=folder or run.path / FOLDER,
        origin=origin,
        **options,
    )
    return SavedEvaluation(origin, result)


def origin_of(run: Run, checkpoint: str | int) -> Origin:
    epoch = run.epoch_of(checkpoint)
    logged = run.weights_sha256_at(epoch * run.steps_per_epoch)
    return Origin(epoch, run.is_averaged(checkpoint), logged)


def load_evaluations(
    run_path: Path | str, checkpoint: str | int | None = None
) -> list[SavedEvaluation]:
    """The run's finished evaluations: first on most images, then most attacks, then in float32.

    Results at every radius and PGD step are there; check `.result.epsilon` and `.pgd_step`.

    Args:
        run_path: The run's folder.
        checkpoint: Keeps only `best`, `final`, `averaged` or one epoch, as the run stands now.
    """
    folder = local_path(run_path)
    history = History(read_rows(folder / "metrics.jsonl"))
    logged = {row["epoch"]: row["weights_sha256"] for row in history.rows}
    best_epoch, best_weights = history.best
    last = max(logged, default=None)
    named = {
        "best": (best_epoch, best_weights == "averaged"),
        "final": (last, False),
        "averaged": (last, True),
        "onset": (getattr(history.detector.lasting_episode, "onset_epoch", None), False),
    } | {str(epoch): (epoch, False) for epoch in logged}

    found = []
    for path in sorted(folder.glob(f"{FOLDER}/{'[0-9a-f]' * NAME_LENGTH}*.json")):
        origin, result, code = _read_result(path)
        is_current = origin and logged.get(origin.epoch) == origin.epoch_sha256
        if origin is None or not is_current or not _is_runs_code(folder, code):
            continue
        if checkpoint is None or named.get(str(checkpoint)) == (origin.epoch, origin.averaged):
            found.append(SavedEvaluation(origin, result))
    return sorted(found, key=lambda saved: _thoroughness(saved.result), reverse=True)


def _is_runs_code(folder: Path, code: str | None) -> bool:
    """Where either did not record it, a result stands until the code is known to have changed."""
    header = json.loads((folder / "config.json").read_bytes())
    if header.get("code") is None or (code is None and not header.get("edits")):
        return True
    return code == header["code"].get("model")


def _thoroughness(result: Evaluation) -> tuple[int, int, bool]:
    return result.examples, len(result.attacks), result.search_precision == "float32"


def evaluate_on_test_images(
    classifier: TrainedClassifier,
    dataset: Dataset,
    epsilon: float,
    *,
    examples: int | None = None,
    attacks: Sequence[str] | None = None,
    pgd_step: float = 0.25,
    seed: int = 0,
    search_precision: str = "auto",
    batch_size: int | None = None,
    on_progress: Callable[[Headway], None] | None = None,
    folder: Path | None = None,
    origin: Origin | None = None,
) -> Evaluation:
    """Evaluates on the first `examples` test images, keeping progress and result in `folder`."""
    from co_jax._core.settings import to_plain
    from co_jax.evaluation.inputs import checked_precision, checked_settings
    from co_jax.evaluation.suite import evaluate
    from co_jax.options.fingerprints import fingerprint
    from co_jax.runs.checkpoints import digest

    require(examples is None or examples > 0, f"Give at least 1 example, not {examples}.")
    settings = vars(checked_settings(epsilon, attacks, pgd_step, seed))
    precision = checked_precision(search_precision)
    images, labels = dataset.test_images[:examples], dataset.test_labels[:examples]

    def compute(**options: Any) -> Evaluation:
        options |= {"batch_size": batch_size, "search_precision": precision}
        return evaluate(classifier, images / np.float32(255), labels, **settings, **options)

    if folder is None:
        return compute(on_progress=on_progress)

    identity = {
        "version": VERSION,
        "origin": origin and vars(origin),
        "network": without_added_fields(to_plain(classifier.network)),
        "weights_sha256": digest(classifier.variables),
        "images_sha256": digest({"images": images, "labels": labels}),
        "settings": settings,
    }
    if code := fingerprint(classifier.network.module):
        identity["code"] = code
    precision, path = _find(local_path(folder), identity, precision)
    if path.exists():
        return dataclasses.replace(_read_result(path)[1], chance=largest_share(labels))

    keeper = _Keeper(path.with_suffix(".npz"), len(images), on_progress)
    try:
        result = compute(ledger=keeper.ledger, on_progress=keeper.on_progress)
    except KeyboardInterrupt:
        keeper.save()
        raise
    found = {"co_jax": __version__, "summary": result.summary(), "result": result.to_json()}
    write_json(path, identity | found)
    keeper.path.unlink(missing_ok=True)
    return result


def _find(folder: Path, identity: dict[str, Any], precision: str) -> tuple[str, Path]:
    """The search's precision and its result's file. `auto` takes up any device's saved work."""
    from co_jax._core.hardware import resolve_precision

    name = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:NAME_LENGTH]
    paths = {"float32": folder / f"{name}.json", "bfloat16": folder / f"{name}-bfloat16.json"}
    begun = (
        each
        for suffix in (".json", ".npz")
        for each, path in paths.items()
        if precision == "auto" and path.with_suffix(suffix).exists()
    )
    precision = next(begun, resolve_precision(precision))
    return precision, paths[precision]


class _Keeper:
    """Reads the ledger if there is one, and saves it every few seconds."""

    def __init__(self, path: Path, count: int, listener: Callable[[Headway], None] | None):
        self.path, self.listener = path, listener
        self.saved_at = -math.inf  # so a folder that cannot be written fails at the first look
        try:
            exists = path.exists()
            self.ledger = Ledger.from_bytes(path.read_bytes()) if exists else Ledger.blank(count)
        except (EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error):
            raise _damaged(path) from None

    def on_progress(self, progress: Headway) -> None:
        if time.monotonic() - self.saved_at >= SAVE_SECONDS:
            self.save()
        if self.listener:
            self.listener(progress)

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, self.ledger.to_bytes())
        self.saved_at = time.monotonic()


def _read_result(path: Path) -> tuple[Origin | None, Evaluation, str | None]:
    try:
        saved = json.loads(path.read_bytes())
        origin = saved["origin"] and Origin(**saved["origin"])
        return origin, Evaluation.from_json(saved["result"]), saved.get("code")
    except (ValueError, KeyError, TypeError):
        raise _damaged(path) from None


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged. Delete it, and evaluate again.")
