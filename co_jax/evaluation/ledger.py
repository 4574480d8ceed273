"""What an evaluation has learnt so far about each image: all that it needs to resume."""

import dataclasses
import io
from typing import NamedTuple

import numpy as np

from co_jax.evaluation.names import ATTACKS
from co_jax.evaluation.results import Found

USUAL_RESTARTS = 10  # there is always room for these, so that most searches share compiled code
SEARCH, RECHECK = 0, 1  # an attack's first search, and its repeat in float32 on survivors
_BY_IMAGE = ("seen", "correct", "rivals", "zero_gradient", "nan_gradient", "nan_logits")


class Outcomes(NamedTuple):
    """One search's part of a ledger."""

    broken: np.ndarray  # [image]: a point of some restart is wrong
    survived: np.ndarray  # [restart, image]: the trial ended without one
    margins: np.ndarray  # [image]: the highest reached

    def waiting(self, chosen: np.ndarray, restarts: int) -> np.ndarray:
        """The trials still to make on the `chosen` images: [restart, image]."""
        is_made = np.arange(len(self.survived))[:, None] < restarts
        return is_made & chosen & ~self.broken & ~self.survived


@dataclasses.dataclass(frozen=True)
class Ledger:
    """It is updated in place. Doing a piece of work twice leaves it the same."""

    seen: np.ndarray  # the clean pass has reached the image
    correct: np.ndarray
    rivals: np.ndarray  # [image, rank]: the clean image's likeliest wrong classes
    zero_gradient: np.ndarray
    nan_gradient: np.ndarray
    nan_logits: np.ndarray
    kept: int  # of the first so many images, the point that broke each is kept
    searches: dict[tuple[int, str], Outcomes] = dataclasses.field(default_factory=dict)
    points: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def blank(cls, count: int, kept: int | None = None) -> "Ledger":
        flags = {name: np.zeros(count, bool) for name in _BY_IMAGE}
        flags["rivals"] = np.zeros((count, USUAL_RESTARTS), np.int32)
        return cls(**flags, kept=count if kept is None else kept)  # type: ignore[arg-type]

    def outcomes(self, phase: int, attack: str, restarts: int) -> Outcomes:
        if (phase, attack) not in self.searches:
            count = len(self.seen)
            survived = np.zeros((max(restarts, USUAL_RESTARTS), count), bool)
            margins = np.full(count, -np.inf, np.float32)
            self.searches[phase, attack] = Outcomes(np.zeros(count, bool), survived, margins)
        return self.searches[phase, attack]

    def keep(self, indices: np.ndarray, points: np.ndarray) -> None:
        for index, point in zip(indices.tolist(), points, strict=True):
            if index < self.kept:
                self.points.setdefault(index, point)

    def found(self, image_shape: tuple[int, ...]) -> Found:
        indices = sorted(self.points)
        points = np.array([self.points[index] for index in indices], np.float32)
        return Found(points.reshape(-1, *image_shape), np.array(indices, int))

    def to_bytes(self) -> bytes:
        arrays = {name: getattr(self, name) for name in (*_BY_IMAGE, "kept")}
        for (phase, attack), outcomes in self.searches.items():
            arrays |= {
                f"{phase} {part} {attack}": each for part, each in outcomes._asdict().items()
            }
        arrays |= {"indices": [*self.points], "points": [*self.points.values()]}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Ledger":
        with np.load(io.BytesIO(content)) as file:
            saved = dict(file)
        saved = saved if "kept" in saved else _from_format_1(saved)
        ledger = cls(**{name: saved[name] for name in _BY_IMAGE}, kept=int(saved["kept"]))  # type: ignore[arg-type]
        for phase, _, attack in (name.split(" ", 2) for name in saved if name[1:9] == " broken "):
            parts = (saved[f"{phase} {part} {attack}"] for part in Outcomes._fields)
            ledger.searches[int(phase), attack] = Outcomes(*parts)
        ledger.keep(saved["indices"], saved["points"])
        return ledger


def _from_format_1(saved: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """It had a row for each default attack, one margin for them all, and no rechecks or points."""
    saved["margins"] = np.full(saved["broken"].shape, -np.inf, np.float32)
    saved["margins"][0] = saved["closest"]
    for part in Outcomes._fields:
        saved |= {f"{SEARCH} {part} {a}": x for a, x in zip(ATTACKS, saved[part], strict=True)}
    return saved | {"kept": np.array(0), "indices": np.zeros(0, int), "points": np.zeros(0)}
