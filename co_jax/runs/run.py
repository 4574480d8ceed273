"""Reads a run folder. Opening one executes nothing in it, and imports nothing that it names."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from co_jax.attacks import in_norm
from co_jax.data import Dataset
from co_jax.data.batches import hold_out
from co_jax.data.checks import check_dataset
from co_jax.data.classes import by_name
from co_jax.data.dataset import as_dataset
from co_jax.data.description import DataDescription
from co_jax.data.folders import is_folder
from co_jax.data.sources import ARRAYS, read_dataset
from co_jax.errors import UserError, choose, require, unknown
from co_jax.metrics import with_sample
from co_jax.network import Network, TrainedClassifier
from co_jax.options import resolve
from co_jax.options.config import Config
from co_jax.options.fingerprints import fingerprint
from co_jax.options.user_code import as_linen
from co_jax.runs.checkpoints import Checkpoints, digest, fill
from co_jax.runs.formats import FORMAT_VERSION, Traces, changed_traces
from co_jax.runs.header import Code, read_header
from co_jax.runs.history import History, Row, SavedConfig, Summary, read_rows
from co_jax.runs.migrations import method_as_begun
from co_jax.storage import buckets
from co_jax.storage.files import local_path
from co_jax.traces import retrace_classifier, tracer_digest
from co_jax.types import Attack, PyTree

CONFIG, METRICS, SUMMARY = "config.json", "metrics.jsonl", "summary.json"
# All that readers use, and so all that is copied from a bucket. A checkpoint follows on demand.
READ_FILES = (
    *(CONFIG, METRICS, SUMMARY, "diagnosis.json", f"checkpoints/*/{buckets.CHECKSUMS}"),
    *(f"evaluations/{'[0-9a-f]' * 20}*", "zoom/*/replay.json", "zoom/*/frames.npz"),
)
MOST_ATTEMPTS = 100  # to read a checkpoint before a writer replaces it


def accepts(edited_code: str | None) -> bool:
    return edited_code is not None and choose(
        "choice for edited code", edited_code, {"accept": True}
    )


@dataclass(frozen=True, repr=False)
class Run:
    """A training run. In a notebook it shows as a table and a figure.

    Every call reads the folder anew. For several that must agree, take a `snapshot`. A run in
    a bucket stays as it was when it was opened.

    Attributes:
        path: Its folder; for a bucket, this process's copy.
        settings: Its configuration, as in `config.json`.
    """

    path: Path
    settings: SavedConfig
    data: DataDescription
    steps_per_epoch: int
    code: Code | None = None  # None if the run did not record it
    traces: Traces = dataclasses.field(default_factory=dict)
    first_format: int = FORMAT_VERSION
    edited_after_epochs: tuple[int, ...] = ()
    environment: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # that it began in
    named_method: Any = None
    named_model: Any = None
    accepts_edits: bool = False
    optimizer: Any = None
    given_data: Dataset | None = None

    @classmethod
    def open(
        cls,
        path: str | Path,
        method: Any = None,
        model: Any = None,
        *,
        optimizer: Any = None,
        data: Any = None,
        edited_code: str | None = None,
    ) -> "Run":
        """Opens a run's folder. That loads no code, so what is your own must be given again.

        Args:
            path: The folder, or its address in a bucket.
            method: Your own, as `file.py:attribute` or itself. Replays and forks need it.
            model: Likewise. Anything that uses the weights needs it.
            optimizer: Your Optax optimiser, likewise. Replays and forks need it.
            data: The arrays or `Dataset`, if the run was trained on those.
            edited_code: `"accept"` uses your code although it has changed since training.
        """
        is_remote, path = buckets.is_address(path), local_path(path)
        if is_remote:
            buckets.refresh(path, *READ_FILES)
        if not (path / CONFIG).is_file():
            runs = sorted(file.parent.name for file in path.parent.glob(f"*/{CONFIG}"))
            nearby = f" Runs beside it: {', '.join(runs[:10])}." if runs else ""
            where = buckets.address_of(path)
            raise UserError(f"{where} is not a run folder: it has no {CONFIG}.{nearby}")
        saved = read_header(path / CONFIG)
        return Run(
            path,
            saved.config,
            saved.data,
            saved.steps_per_epoch,
            code=saved.code,
            traces=saved.traces,
            first_format=saved.first_format_version,
            edited_after_epochs=tuple(dict.fromkeys(edit["after_epoch"] for edit in saved.edits)),
            environment=saved.environment,
            named_method=method,
            named_model=as_linen(model),
            accepts_edits=accepts(edited_code),
            optimizer=optimizer,
            given_data=data if data is None or isinstance(data, Dataset) else as_dataset(data),
        )

    @property
    def address(self) -> str:
        """Where it is kept: in its bucket, or else at its path."""
        return buckets.address_of(self.path)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def first_epoch(self) -> int:
        """The epoch that the run began after: 0, unless it is a fork."""
        return self.settings["fork"]["epoch"] if self.settings["fork"] else 0

    def __repr__(self) -> str:
        return f"<Run {self.address!r}: {self.summary()['verdict']}>"

    def _repr_html_(self) -> str:
        from co_jax.plots import notebook  # it imports Matplotlib

        still = self.snapshot()
        summary, rows = still.summary(), still.history().rows
        return notebook.display_run(self.settings, summary, rows)

    def metrics(self) -> list[Row]:
        """A mapping for each epoch, as in `metrics.jsonl`."""
        return read_rows(self.path / METRICS)

    def history(self) -> History:
        return self.history_of(self.metrics())

    def history_of(self, rows: list[Row]) -> History:
        """Rows of format 1 do not state their sample, so the run says what it knows of it."""
        counts = self.settings["validation"], self.settings["monitor_examples"]
        images = min(filter(None, counts), default=None)
        history = History(with_sample(rows, images, least=1 / self.data.num_classes))
        if rows and "chance" not in rows[-1] and self.settings["stop_on_collapse"]:
            history.stopped_after = self._stopped_by_format_1()
        return history

    def _stopped_by_format_1(self) -> int | None:
        """Its rule was another, so only the summary tells that the run is over."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            saved = json.loads((self.path / SUMMARY).read_bytes())
            return saved.get("epoch") if saved.get("status") == "stopped_on_collapse" else None
        return None

    def summary(self) -> Summary:
        """What `summary.json` says, such as `outcome`, `verdict` and `best_epoch`."""
        return self.history().summary(self.settings)

    def weights_sha256_at(self, step: int) -> str | None:
        """The digest that was logged at the end of an epoch."""
        return next((row["weights_sha256"] for row in self.metrics() if row["step"] == step), None)

    def kept_epochs(self) -> list[int]:
        """Those that have a checkpoint."""
        return self._still().kept_epochs()

    def epoch_of(self, checkpoint: str | int) -> int:
        """`best`, `final`, `averaged` (the final epoch's averaged weights), or a kept epoch.

        Or `onset`, which is the last epoch before the lasting collapse.
        """
        summary = self.summary()
        require(
            summary["epoch"] is not None,
            f"{self.path} has not finished an epoch yet. Run its training command again.",
        )
        choices: dict[str, Any] = {"best": summary["best_epoch"], "final": summary["epoch"]}
        if self.settings["average_decay"] is not None:
            choices["averaged"] = summary["epoch"]
        if episode := self.history().detector.lasting_episode:
            choices["onset"] = episode.onset_epoch
        require(
            checkpoint != "onset" or episode,
            f"{self.path} has no lasting collapse, and so no onset. Name an epoch, best or final.",
        )
        choices |= {str(epoch): epoch for epoch in self.kept_epochs()}
        if str(checkpoint) not in choices:
            raise unknown("checkpoint", checkpoint, choices)
        return choices[str(checkpoint)]

    def is_averaged(self, checkpoint: str | int) -> bool:
        is_best_averaged = self.summary()["best_weights"] == "averaged"
        return checkpoint == "averaged" or (checkpoint == "best" and is_best_averaged)

    def snapshot(
        self, *checkpoints: str | int, choose: Callable[["Run"], Iterable[int]] | None = None
    ) -> "Snapshot":
        """The run as it stands now, holding these checkpoints and the epochs that `choose` picks.

        A writer may delete one before it is read. Then all is read again, so the parts agree.

        Args:
            *checkpoints: Each `best`, `final`, `averaged` or a kept epoch.
            choose: Picks more epochs, from the run as it then stands.
        """
        for _ in range(MOST_ATTEMPTS):
            still = self._still()
            try:
                epochs = {*map(still.epoch_of, checkpoints), *(choose(still) if choose else ())}
                # The latest are the first to be deleted.
                held = {epoch: still.weights_at(epoch) for epoch in sorted(epochs, reverse=True)}
                return dataclasses.replace(still, held=held)
            except UserError:
                buckets.refresh(self.path, *READ_FILES)
                if self._still() == still:
                    raise
        raise UserError(f"{self.path} changes faster than it can be read. Name a kept epoch.")

    def _still(self) -> "Snapshot":
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Run)}
        return Snapshot(**fields, rows=self.metrics(), steps=self.checkpoints.steps())

    def classifier(self, checkpoint: str | int = "best") -> TrainedClassifier:
        """The model at a checkpoint, as a function from images in [0, 1] to logits.

        Args:
            checkpoint: `best`, `final`, `averaged` or a kept epoch.
        """
        network = self.network()
        weights = self.snapshot(checkpoint)
        kind = "average" if weights.is_averaged(checkpoint) else "variables"
        variables = weights.held[weights.epoch_of(checkpoint)][kind]
        if not network.is_built_in:  # a checkpoint holds arrays, and not Flax's boxes or tuples
            variables = fill(self._shapes(network), variables)
        return network.classifier(jax.tree.map(jnp.asarray, variables))

    def method_state(self, checkpoint: str | int = "final") -> PyTree:
        """The method's state, in NumPy arrays. Tuples and classes come as dicts, by place or name.

        Args:
            checkpoint: `best`, `final` or a kept epoch.
        """
        step = self.epoch_of(checkpoint) * self.steps_per_epoch
        return self.checkpoints.load(step).arrays.get("method")

    def network(self) -> Network:
        return self.data.network(self._part("model"))

    def attack(self) -> Attack | None:
        return in_norm(self._part("method"), self.settings["norm"]).attack

    def config(self) -> Config:
        return resolve.restore_config(
            self.settings, self._part("method"), self._part("model"), self.optimizer
        )

    def is_edited(self, kind: str) -> bool:
        """Whether the `method` or `model` that was named is not the code that the run recorded."""
        named = getattr(self, f"named_{kind}")
        if named is None:
            return False
        part, traces = resolve.restore_part(self.settings, kind, named), {}
        if kind == "model" and not (network := self.data.network(part)).is_built_in:
            classifier = network.classifier(self._shapes(network))
            traces = {"tracer": tracer_digest()}
            traces["model"] = retrace_classifier(classifier, self.data.image_shape)
        is_rewritten = self.code is not None and fingerprint(part) != self.code.get(kind)
        return is_rewritten or bool(changed_traces(self.traces, traces))

    def refuse_edits(self, parts: Sequence[str]) -> None:
        require(
            self.accepts_edits or not parts,
            f"Your {' and '.join(parts)}'s code is not what {self.path} was trained with. Undo the "
            "edit, or pass `edited_code=accept` to use it all the same.",
        )

    def _shapes(self, network: Network) -> PyTree:
        return jax.eval_shape(lambda: network.init(jax.random.key(0), self.data.image_shape))

    def _part(self, kind: str) -> Any:
        part = resolve.restore_part(self.settings, kind, getattr(self, f"named_{kind}"))
        self.refuse_edits([kind] if self.is_edited(kind) else [])
        return method_as_begun(part, self.first_format) if kind == "method" else part

    def dataset(self, source: str | None = None) -> Dataset:
        """The run's data, which is checked to be what it was trained on.

        Args:
            source: Its name or path, if it is not where the run found it.
        """
        saved = self.settings["data"]
        if self.given_data and source in (None, saved):
            return self._own(self.given_data, "`data`")
        require(
            source or not saved.startswith(ARRAYS),
            "The run was trained on arrays. Pass them as `data` where you open or fork it. A "
            "command takes an .npz of them.",
        )
        require(
            source or not Path(saved).is_absolute() or Path(saved).exists(),
            f"The run's data is no longer at {saved}. Say where it is with `data`.",
        )
        return self._own(read_dataset(str(source or saved)), str(source or saved))

    def held_out(self, source: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The validation images, NHWC in [0, 1], and their labels. The run never trains on them.

        Args:
            source: As for `dataset`.
        """
        split = self.validation_as_test(self.dataset(source))
        return np.asarray(split.test_images) / np.float32(255), split.test_labels

    def validation_as_test(self, dataset: Dataset) -> Dataset:
        """The run's data, with its validation images in place of the test images."""
        require(
            self.settings["validation"],
            f"{self.path} held no images out. Train with `validation=1000` to have some.",
        )
        images, labels, _ = hold_out(dataset, self.settings["validation"])[1]
        return dataclasses.replace(dataset, test_images=images, test_labels=labels)

    def _own(self, dataset: Dataset, source: str) -> Dataset:
        shown = self.shown(dataset)
        self.check_data(source, shown.digest)
        check_dataset(dataset, source, is_new=False)
        return shown

    def shown(self, dataset: Dataset) -> Dataset:
        """With its images resized as the run's were.

        Args:
            dataset: The run's data, or other images for its model.
        """
        shape, found = self.data.image_shape, dataset.test_images.shape[1:]
        # A folder's size is only a choice, and grey fills every channel.
        if is_folder(dataset) and found != shape and found[-1] in (1, shape[-1]):
            dataset = dataset.shown(image_shape=shape)
        return dataset.at_size(self.settings["image_size"]).with_resizing(self.data.resizing)

    def test_data(self, source: str | None = None) -> Dataset:
        """As `dataset`, but data with no training images may be any that suits the model.

        Args:
            source: A name or a path.
        """
        if source in (None, self.settings["data"]):
            return self.dataset(source)
        dataset = read_dataset(str(source))
        if len(dataset.train_labels):
            return self._own(dataset, str(source))
        check_dataset(dataset, str(source))
        dataset = by_name(self.shown(dataset), self.data.class_names)
        require(
            dataset.test_images.shape[1:] == self.data.image_shape,
            f"The images in {source} have shape {dataset.test_images.shape[1:]}, and the run's "
            f"{self.data.image_shape}. Pass other `data`.",
        )
        return dataset

    def check_data(self, source: str, digest: str) -> None:
        require(
            digest == self.data.digest,
            f"The data in {source} is not what {self.path} was trained on (digest {digest[:12]}, "
            f"not {self.data.digest[:12]}). Pass the original with `data`.",
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Snapshot(Run):
    """One state of a run, whatever its writer does next."""

    rows: list[Row]
    steps: list[int]  # of the checkpoints
    held: Mapping[int, PyTree] = dataclasses.field(default_factory=dict, compare=False)  # by epoch

    def metrics(self) -> list[Row]:
        return list(self.rows)

    def history(self) -> History:
        return self._history

    @functools.cached_property
    def _history(self) -> History:
        return self.history_of(self.rows)

    def kept_epochs(self) -> list[int]:
        """A checkpoint counts once its row is written."""
        logged = {self.first_epoch, *(row["epoch"] for row in self.rows)}
        return sorted(epoch for epoch in logged if epoch * self.steps_per_epoch in self.steps)

    def weights_at(self, epoch: int) -> PyTree:
        """`variables` and `average`, checked against the epoch's row."""
        if epoch in self.held:
            return self.held[epoch]
        step = epoch * self.steps_per_epoch
        arrays = self.checkpoints.load(step).arrays
        require(
            self.weights_sha256_at(step) in (None, digest(arrays["variables"])),
            f"The checkpoint of epoch {epoch} in {self.path} is not the one that {METRICS} "
            "logged. Restore both from one copy.",
        )
        return {kind: arrays.get(kind) for kind in ("variables", "average")}

    def _still(self) -> "Snapshot":
        return self
