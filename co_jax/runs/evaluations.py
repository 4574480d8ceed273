"""Evaluations on disk: `RUN/evaluations/DIGEST.json`, and `DIGEST.npz` while one is under way.
`DIGEST.images.npz` has points that broke the model.

A digest covers the weights, the user's own code in the model, the images and the settings.
Reading results needs no model, so JAX and Flax are imported only by what computes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import math
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from co_jax import __version__
from co_jax.errors import UserError, choose, require
from co_jax.evaluation.ledger import Ledger
from co_jax.evaluation.names import AUTOATTACK
from co_jax.evaluation.results import Evaluation, Found
from co_jax.host import host_memory
from co_jax.metrics import largest_share
from co_jax.runs.formats import changed_traces
from co_jax.runs.history import History, read_rows
from co_jax.storage import buckets
from co_jax.storage.files import delete, local_path, write_atomically, write_json
from co_jax.storage.remote import UnreachableError

if TYPE_CHECKING:
    from co_jax.data import Dataset
    from co_jax.evaluation.progress import Status
    from co_jax.runs.models import Model
    from co_jax.runs.run import Run

BYTES_PER_PIXEL = 5  # at least: as stored, and as float32
OUTAGE_SECONDS = 300
FOLDER = "evaluations"
SPLITS = dict.fromkeys(["test", "validation"])
VERSION = 1  # raise it when an attack changes, so that older results are not reused
SAVE_SECONDS = 5.0
NAME_LENGTH = 20
NAMES = "[0-9a-f]" * NAME_LENGTH + "*"
IMAGES = ".images.npz"
PREVIEW = 64  # of so many test images, the points that broke them are always kept, for the report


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
    # Of one that `load_evaluations` read: its file, and digests of the user's own code in it.
    path: Path | None = None
    code: str | None = None
    searches: Mapping[str, str] = dataclasses.field(default_factory=dict)
    traces: Mapping[str, str] = dataclasses.field(default_factory=dict)
    split: str = "test"


def evaluate_checkpoint(
    run: Run,
    checkpoint: str | int = "final",
    *,
    dataset: Dataset | None = None,
    split: str = "test",
    epsilon: float | None = None,
    norm: str | None = None,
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
        split: `test`, or `validation` for the images that the run held out.
        epsilon: The run's unless given.
        norm: The run's unless given.
        pgd_step: The run's unless given.
        search_precision: The run's unless given.
        folder: For results and progress; by default `RUN/evaluations`.
        **options: `examples`, `attacks`, `seed`, `batch_size`, `keep_images`, `on_progress`, and
            a classifier as `transfer_from`.
    """
    choose("split", split, SPLITS)
    run = run.snapshot(checkpoint)
    origin, dataset = origin_of(run, checkpoint), run.shown(dataset or run.dataset())
    epsilon, norm = threat_of(run, epsilon, norm)
    result = evaluate_on_test_images(
        run.classifier(checkpoint),
        dataset if split == "test" else run.validation_as_test(dataset),
        epsilon,
        split=split,
        norm=norm,
        pgd_step=run.settings["evaluation_step"] if pgd_step is None else pgd_step,
        search_precision=search_precision or run.settings["search_precision"],
        folder=folder or run.path / FOLDER,
        origin=origin
        if dataset.digest == run.data.digest
        else None,  # or it would pass for the run's
        **options,
    )
    return SavedEvaluation(origin, result, split=split)


def threat_of(run: Run, epsilon: float | None, norm: str | None) -> tuple[float, str]:
    """The radius and norm that are given, or else the run's."""
    own = run.settings["epsilon"], run.settings["norm"]
    require(
        epsilon is not None or norm in (None, own[1]),
        f"Give `epsilon` with `norm`: the run's radius is one in {own[1]}.",
    )
    return own[0] if epsilon is None else epsilon, norm or own[1]


def origin_of(run: Run, checkpoint: str | int) -> Origin:
    epoch = run.epoch_of(checkpoint)
    logged = run.weights_sha256_at(epoch * run.steps_per_epoch)
    return Origin(epoch, run.is_averaged(checkpoint), logged)


def names_by_weights(run: Run, checkpoints: Iterable[str]) -> list[list[str]]:
    """Those that name the same weights are together."""
    found: dict[Origin, list[str]] = {}
    for name in checkpoints:
        found.setdefault(origin_of(run, name), []).append(name)
    return list(found.values())


def load_evaluations(
    run_path: Path | str, checkpoint: str | int | None = None, split: str = "test"
) -> list[SavedEvaluation]:
    """The run's finished evaluations: first on most images, then with the strongest attacks.

    Results at every radius and PGD step are there; check `.result.epsilon` and `.pgd_step`. Those
    in another `.norm` than the run's, and the later points of curves, come last.

    Args:
        run_path: The run's folder.
        checkpoint: Keeps only `best`, `final`, `averaged` or one epoch, as the run stands now.
        split: Those on the `test` images, or on the `validation` images.
    """
    choose("split", split, SPLITS)
    folder = local_path(run_path)
    if buckets.is_address(run_path):
        buckets.refresh(folder, "config.json", "metrics.jsonl", f"{FOLDER}/{NAMES}")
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

    header = functools.cache(lambda: json.loads((folder / "config.json").read_bytes()))
    found = []
    for path in sorted(folder.glob(f"{FOLDER}/{NAMES}.json")):
        saved = _read_result(path)
        origin = saved.origin
        is_current = (
            origin and saved.split == split and logged.get(origin.epoch) == origin.epoch_sha256
        )
        if origin is None or not is_current or not _is_runs_code(header(), saved):
            continue
        if checkpoint is None or named.get(str(checkpoint)) == (origin.epoch, origin.averaged):
            found.append(saved)
    norm = header()["config"].get("norm") if found else None
    return sorted(found, key=lambda saved: _thoroughness(saved.result, norm), reverse=True)


def _is_runs_code(header: Mapping[str, Any], saved: SavedEvaluation) -> bool:
    """Where either did not record it, a result stands until the code is known to have changed."""
    if header.get("code") is None or (saved.code is None and not header.get("edits")):
        return True
    is_retraced = changed_traces(header.get("traces", {}), saved.traces)
    return saved.code == header["code"].get("model") and not is_retraced


def _thoroughness(result: Evaluation, norm: str | None) -> tuple[int, ...]:
    is_plain = result.norm == (norm or "linf") and result.lost_at_smaller_radii is None
    strong = len({*result.attacks} & {*AUTOATTACK})
    return (
        is_plain,
        result.examples,
        strong,
        len(result.attacks),
        result.search_precision == "float32",
    )


def evaluate_on_test_images(
    classifier: Model,
    dataset: Dataset,
    epsilon: float,
    *,
    norm: str = "linf",
    examples: int | None = None,
    attacks: Any = None,
    pgd_step: float = 0.25,
    seed: int = 0,
    search_precision: str = "auto",
    batch_size: int | None = None,
    transfer_from: Model | None = None,
    lost: np.ndarray | None = None,
    keep_images: bool = False,
    on_progress: Callable[[Status], None] | None = None,
    folder: Path | None = None,
    origin: Origin | None = None,
    split: str = "test",
) -> Evaluation:
    """Evaluates on the first `examples` test images, keeping progress and result in `folder`."""
    from co_jax.evaluation.driver import precision_for
    from co_jax.evaluation.inputs import check_searches, checked_precision, checked_settings
    from co_jax.evaluation.suite import evaluate
    from co_jax.options.user_searches import find_attacks, search_digests
    from co_jax.runs.checkpoints import digest
    from co_jax.runs.models import identity_of, traces_of
    from co_jax.traces import tracer_digest

    require(examples is None or examples > 0, f"Give at least 1 example, not {examples}.")
    attacks, precision = find_attacks(attacks), checked_precision(search_precision)
    settings = checked_settings(epsilon, attacks, pgd_step, seed, norm, transfer_from is not None)
    count = len(dataset.test_labels[:examples])
    size = count * math.prod(dataset.test_images.shape[1:])
    require(
        BYTES_PER_PIXEL * size <= host_memory(),
        f"An evaluation of {count:,} such images needs more memory than this machine has. Pass "
        "`examples=5000`, as is usual on ImageNet, or fewer.",
    )
    images, labels = dataset.test_images[:examples], dataset.test_labels[:examples]
    kept = len(images) if keep_images else min(PREVIEW, len(images))

    def compute(ledger: Ledger, lost: Any = lost, on_progress: Any = on_progress) -> Evaluation:
        options = {"norm": norm, "attacks": attacks, "pgd_step": pgd_step, "seed": seed}
        options |= {"batch_size": batch_size, "search_precision": precision, "ledger": ledger}
        options |= {"transfer_from": transfer_from, "lost": lost, "on_progress": on_progress}
        return evaluate(classifier, images / np.float32(255), labels, epsilon, **options)

    if folder is None:
        return compute(Ledger.blank(len(images), kept))

    few = images[:4] / np.float32(255)
    # What the first format had no field for is left out unless it is used.
    unusual = {
        "norm": None if norm == "linf" else norm,
        "split": None if split == "test" else split,
        "searches": search_digests(attacks),
        "transfer_from": None if transfer_from is None else identity_of(transfer_from, few),
        "lost_sha256": None if lost is None else digest(lost),
    }
    identity = {
        "version": VERSION,
        "origin": origin and vars(origin),
        "images_sha256": digest({"images": images, "labels": labels}),
        "settings": {k: getattr(settings, k) for k in ("epsilon", "attacks", "pgd_step", "seed")},
        **identity_of(classifier, few),
        **{name: value for name, value in unusual.items() if value},
    }
    usual = precision_for(classifier, precision)
    traces = check_searches(settings.own, norm, few.shape[1:])
    traces |= traces_of({"model": classifier, "transfer_from": transfer_from}, few.shape[1:])
    # Work from before format 5 is known by the source alone.
    identities = [identity, identity | {"traces": traces}] if traces else [identity]
    precision, path = _find(local_path(folder), identities, precision, usual)
    if path.exists():
        result = dataclasses.replace(_read_result(path).result, chance=largest_share(labels))
    else:
        keeper = _Keeper(path.with_suffix(".npz"), Ledger.blank(len(images), kept), on_progress)
        try:
            result = compute(keeper.ledger, on_progress=keeper.on_progress)
        except KeyboardInterrupt:
            keeper.save()
            raise
        _save_images(path, keeper.ledger, images.shape[1:])
        found: dict[str, Any] = {
            "co_jax": __version__,
            "summary": result.summary(),
            "result": result.to_json(),
        }
        found["traces"] = traces and {"tracer": tracer_digest(), **traces}
        write_json(path, identity | found)
        delete(keeper.path)
    points, covered = read_images(path) if keep_images else (None, kept)
    if covered < kept:
        # Only the images that it broke are attacked again, with the same draws.
        ledger = Ledger.blank(len(images))
        compute(ledger, result.robust if lost is None else result.robust | lost)
        _save_images(path, ledger, images.shape[1:])
        points = ledger.found(images.shape[1:])
        broken = result.counts["clean"] - result.counts["worst_case"]
        if missing := broken - (result.lost_at_smaller_radii or 0) - len(ledger.points):
            text = f"{missing} of the broken images did not break again, and have no point."
            warnings.warn(f"{text} Rounding decides for those at the very edge.", stacklevel=2)
    return dataclasses.replace(result, found=points)


def _save_images(result_path: Path, ledger: Ledger, image_shape: tuple[int, ...]) -> None:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **ledger.found(image_shape)._asdict(), kept=ledger.kept)
    write_atomically(result_path.with_suffix(IMAGES), buffer.getvalue())


def read_images(result_path: Path) -> tuple[Found | None, int]:
    """The points that broke the first so many images, and how many that is."""
    path = result_path.with_suffix(IMAGES)
    if not path.exists():
        return None, 0
    with _reading(path), np.load(path) as saved:
        return Found(saved["images"], saved["indices"]), int(saved["kept"])


def _find(
    folder: Path, identities: list[dict[str, Any]], precision: str, usual: str
) -> tuple[str, Path]:
    """The search's precision and its result's file. `auto` takes up any device's saved work.

    New work goes under the last of the identities.
    """
    texts = (json.dumps(identity, sort_keys=True).encode() for identity in identities)
    names = tuple(hashlib.sha256(text).hexdigest()[:NAME_LENGTH] for text in texts)
    buckets.refresh(folder, *(f"{name}*" for name in names))

    def path_of(name: str, precision: str) -> Path:
        return folder / f"{name}{'-bfloat16' * (precision == 'bfloat16')}.json"

    precisions = ("float32", "bfloat16") if precision == "auto" else (usual,)
    for suffix, name, each in itertools.product((".json", ".npz"), names, precisions):
        if path_of(name, each).with_suffix(suffix).exists():
            return each, path_of(name, each)
    return usual, path_of(names[-1], usual)


class _Keeper:
    """Reads the ledger if there is one, and saves it every few seconds."""

    def __init__(self, path: Path, blank: Ledger, listener: Callable[[Status], None] | None):
        self.path, self.listener = path, listener
        self.due_at = -math.inf  # so a folder that cannot be written fails at the first look
        with _reading(path):
            self.ledger = Ledger.from_bytes(path.read_bytes()) if path.exists() else blank

    def on_progress(self, progress: Status) -> None:
        if time.monotonic() >= self.due_at:
            try:
                self.save()
            except UnreachableError:  # a bucket's outage costs only the chance to resume
                self.due_at = time.monotonic() + OUTAGE_SECONDS
        if self.listener:
            self.listener(progress)

    def save(self) -> None:
        began = time.monotonic()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, self.ledger.to_bytes())
        # With all the adversarial images in it, a save is no longer quick.
        rest = SAVE_SECONDS and max(SAVE_SECONDS, 50 * (time.monotonic() - began))
        self.due_at = time.monotonic() + rest


def _read_result(path: Path) -> SavedEvaluation:
    with _reading(path):
        saved = json.loads(path.read_bytes())
        origin = saved["origin"] and Origin(**saved["origin"])
        result = Evaluation.from_json(saved["result"])
        own = saved.get("code"), saved.get("searches", {}), saved.get("traces", {})
        return SavedEvaluation(origin, result, path, *own, saved.get("split", "test"))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile, zlib.error):
        raise UserError(f"{path} is damaged. Delete it, and evaluate again.") from None
