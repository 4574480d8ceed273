"""What an evaluation has learnt so far about each image: all that it needs to resume."""

import dataclasses
import io
from typing import NamedTuple

import numpy as np

from co_jax.evaluation.results import ATTACKS

MOST_RESTARTS = 10
SEARCH, RECHECK = 0, 1  # an attack's first search, and its repeat in float32 on survivors


class Book(NamedTuple):
    """One search's part of a ledger."""

    broken: np.ndarray  # [image]: a point of some restart is wrong
    survived: np.ndarray  # [restart, image]: the trial ended without one
    margins: np.ndarray  # [image]: the highest reached

    def waiting(self, chosen: np.ndarray, restarts: int) -> np.ndarray:
        """The trials still to make on the `chosen` images: [restart, image]."""
        is_made = np.arange(MOST_RESTARTS)[:, None] < restarts
        return is_made & chosen & ~self.broken & ~self.survived


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Arrays that are updated in place. Doing a piece of work twice leaves them the same."""

    seen: np.ndarray  # the clean pass has reached the image
    correct: np.ndarray
    rivals: np.ndarray  # [image, rank]: the clean image's likeliest wrong classes
    zero_gradient: np.ndarray
    nan_gradient: np.ndarray
    nan_logits: np.ndarray
    # As in Book, each behind [SEARCH or RECHECK, attack].
    broken: np.ndarray
    survived: np.ndarray
    margins: np.ndarray

    @classmethod
    def blank(cls, count: int) -> "Ledger":
        books = (2, len(ATTACKS))
        return cls(
            seen=np.zeros(count, bool),
            correct=np.zeros(count, bool),
            rivals=np.zeros((count, MOST_RESTARTS), np.int32),
            zero_gradient=np.zeros(count, bool),
            nan_gradient=np.zeros(count, bool),
            nan_logits=np.zeros(count, bool),
            broken=np.zeros((*books, count), bool),
            survived=np.zeros((*books, MOST_RESTARTS, count), bool),
            margins=np.full((*books, count), -np.inf, np.float32),
        )

    def book(self, phase: int, attack: int) -> Book:
        return Book(*(each[phase, attack] for each in (self.broken, self.survived, self.margins)))

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **vars(self))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Ledger":
        with np.load(io.BytesIO(content)) as saved:
            return cls(**_from_format_1(dict(saved)) if "closest" in saved else saved)


def _from_format_1(saved: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """It had no rechecks, and one margin for all gradient attacks."""
    blank = Ledger.blank(len(saved["seen"]))
    blank.broken[SEARCH], blank.survived[SEARCH] = saved.pop("broken"), saved.pop("survived")
    blank.margins[SEARCH, 0] = saved.pop("closest")
    return vars(blank) | saved
