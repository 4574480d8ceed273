"""Reads a run folder. Opening one executes nothing in it, and imports nothing that it names."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from co_jax import options
from co_jax.config import Config
from co_jax.data import Dataset, load_dataset
from co_jax.data.description import DataDescription
from co_jax.errors import UserError, require, unknown
from co_jax.network import Network, TrainedClassifier
from co_jax.runs.checkpoints import Checkpoints
from co_jax.runs.formats import FORMAT_VERSION, with_added_fields
from co_jax.runs.history import History, Row, read_rows
from co_jax.types import Attack

CONFIG, METRICS, SUMMARY = "config.json", "metrics.jsonl", "summary.json"


@dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, Any]  # the configuration, as plain JSON
    data: DataDescription
    steps_per_epoch: int
    named_method: str | None = None
    named_model: str | None = None

    @classmethod
    def open(cls, path: str | Path, method: str | None = None, model: str | None = None) -> "Run":
        """`method` and `model` name the user's own code again, if the run used any."""
        path = Path(path).expanduser()
        if not (path / CONFIG).is_file():
            runs = sorted(file.parent.name for file in path.parent.glob(f"*/{CONFIG}"))
            nearby = f" Runs beside it: {', '.join(runs[:10])}." if runs else ""
            raise UserError(f"{path} is not a run folder: it has no {CONFIG}.{nearby}")
        try:
            saved = json.loads((path / CONFIG).read_bytes())
            require(
                saved["format_version"] <= FORMAT_VERSION,
                f"{path} has format version {saved['format_version']}, and this co_jax reads up "
                f"to {FORMAT_VERSION}. Upgrade co_jax.",
            )
            data = DataDescription.from_json(saved["data"])
            settings = with_added_fields(saved["config"])
            return cls(path, settings, data, saved["steps_per_epoch"], method, model)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
            raise UserError(
                f"{path / CONFIG} is damaged, or is not a co_jax run's. Name another folder."
            ) from None

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def first_epoch(self) -> int:
        """The epoch that the run began after: 0, unless it is a fork."""
        return self.settings["fork"]["epoch"] if self.settings["fork"] else 0

    def weights_sha256_at(self, step: int) -> str | None:
        """The digest that was logged at the end of an epoch."""
        return next((row["weights_sha256"] for row in self.metrics() if row["step"] == step), None)

    def metrics(self) -> list[Row]:
        return read_rows(self.path / METRICS)

    def summary(self) -> dict[str, Any]:
        """What summary.json says, from the metrics themselves, which it can trail after a kill."""
        return History(self.metrics()).summary(self.settings)

    def kept_epochs(self) -> list[int]:
        steps = self.checkpoints.steps()
        return [step // self.steps_per_epoch for step in steps if step % self.steps_per_epoch == 0]

    def epoch_of(self, checkpoint: str | int) -> int:
        """`best`, `final`, `averaged` (the final epoch's averaged weights), or a kept epoch."""
        summary = self.summary()
        require(
            summary["epoch"] is not None,
            f"{self.path} has not finished an epoch yet. Run its training command again.",
        )
        choices = {"best": summary["best_epoch"], "final": summary["epoch"]}
        if self.settings["average_decay"] is not None:
            choices["averaged"] = summary["epoch"]
        choices |= {str(epoch): epoch for epoch in self.kept_epochs()}
        if str(checkpoint) not in choices:
            raise unknown("checkpoint", checkpoint, choices)
        return choices[str(checkpoint)]

    def is_averaged(self, checkpoint: str | int) -> bool:
        is_best_averaged = self.summary()["best_weights"] == "averaged"
        return checkpoint == "averaged" or (checkpoint == "best" and is_best_averaged)

    def network(self) -> Network:
        return self.data.network(options.restore_part(self.settings, "model", self.named_model))

    def classifier(self, checkpoint: str | int = "best") -> TrainedClassifier:
        network = self.network()
        arrays = self.checkpoints.load(self.epoch_of(checkpoint) * self.steps_per_epoch).arrays
        variables = arrays["average" if self.is_averaged(checkpoint) else "variables"]
        return network.classifier(jax.tree.map(jnp.asarray, variables))

    def attack(self) -> Attack | None:
        return options.restore_part(self.settings, "method", self.named_method).attack

    def config(self) -> Config:
        method = options.restore_part(self.settings, "method", self.named_method)
        model = options.restore_part(self.settings, "model", self.named_model)
        return options.restore_config(self.settings, method, model)

    def dataset(self, source: str | None = None) -> Dataset:
        """The run's data, from where the run found it or from `source`."""
        saved = self.settings["data"]
        require(
            source or not Path(saved).is_absolute() or Path(saved).exists(),
            f"The run's data is no longer at {saved}. Say where it is with --data.",
        )
        dataset = load_dataset(source or saved)
        self.check_data(source or saved, dataset.digest)
        return dataset

    def check_data(self, source: str, digest: str) -> None:
        require(
            digest == self.data.digest,
            f"The data in {source} is not what {self.path} was trained on (digest {digest[:12]}, "
            f"not {self.data.digest[:12]}). Pass the original with --data.",
        )
