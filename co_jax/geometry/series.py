"""Geometry through time, as data: a replay's rows, and one image's cross-sections."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from co_jax.attacks import DF_INF_1, FGSM, in_norm
from co_jax.errors import choose, require
from co_jax.geometry.sections import CrossSection
from co_jax.metrics import Rows
from co_jax.settings import is_hashable
from co_jax.types import Attack


class Vector(NamedTuple):
    """A cross-section's second vector. The first is DF²."""

    title: str
    attack: Attack | None  # None stands for the run's own


VECTORS = {
    "training": Vector("Training attack", None),
    "fgsm": Vector("FGSM", FGSM),
    "df_inf_1": Vector("DF∞-1", DF_INF_1),
}


def choose_vector(
    name: str | None, own_attack: Callable[[], Attack | None], norm: str
) -> tuple[str, Attack]:
    """Its name and attack. By default the run's own, or FGSM if the run has none."""
    attack = choose("vector", name or "training", VECTORS).attack or own_attack()
    require(
        attack or not name, "This run has no training attack. Choose `vector=fgsm` or df_inf_1."
    )
    found = in_norm(attack or FGSM, norm)
    # A section takes its attack as static, and one that holds arrays has no hash.
    found = found if is_hashable(found) else functools.partial(found)
    return (name or "training") if attack else "fgsm", found


@dataclasses.dataclass(frozen=True)
class Replay:
    start_epoch: int
    end_epoch: int
    every: int  # batches between rows
    exact: bool  # whether it reached the very weights of the original run
    image: int  # the index, among the test images, of the cross-sections' image
    rows: list[dict[str, Any]]  # as in metrics.jsonl, with `step` and a fractional `epoch`
    frames: Mapping[int, CrossSection]  # by step
    vector: str = "training"  # the sections' second vector: `training`, `fgsm` or `df_inf_1`
    choice: str = ""  # how the image was chosen, unless the user named it
    folder: Path | None = dataclasses.field(default=None, compare=False)  # once it is saved

    def __repr__(self) -> str:
        found = f"{len(self.rows)} rows, {'exact' if self.exact else 'NOT exact'}"
        return f"<Replay of epochs {self.start_epoch} to {self.end_epoch}: {found}>"


class Frame(NamedTuple):
    time: int  # a step or an epoch
    title: str
    section: CrossSection


@dataclasses.dataclass(frozen=True)
class Film:
    """One image's cross-sections through time, with the measurements of the same stretch."""

    frames: list[Frame]
    before_and_after: list[Frame]  # just one, if there is only one frame
    image: int
    vector: str  # a key of VECTORS
    clock: str  # the key in `rows` that the frames' times refer to
    rows: Rows
    choice: str = ""  # as in a replay

    def accuracies_at(self, time: int) -> str:
        row: Mapping[str, float] = next((r for r in self.rows if r[self.clock] == time), {})
        names = {"clean_accuracy": "clean", "fgsm_accuracy": "FGSM", "pgd_accuracy": "PGD-10"}
        return ", ".join(f"{name} {row[key]:.1%}" for key, name in names.items() if key in row)


def evenly(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`, spread from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
