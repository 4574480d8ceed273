"""What an evaluation has learnt so far about each image: all that it needs to resume."""

import dataclasses
import io

import numpy as np

from co_jax.evaluation.results import ATTACKS

MOST_RESTARTS = 10


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Arrays that are updated in place. Doing a piece of work twice leaves them the same."""

    seen: np.ndarray  # the clean pass has reached the image
    correct: np.ndarray
    rivals: np.ndarray  # [image, rank]: the clean image's likeliest wrong classes
    closest: np.ndarray  # the highest margin that a gradient attack has reached
    zero_gradient: np.ndarray
    nan_gradient: np.ndarray
    nan_logits: np.ndarray
    broken: np.ndarray  # [attack, image]
    survived: np.ndarray  # [attack, restart, image]

    @classmethod
    def blank(cls, count: int) -> "Ledger":
        return cls(
            seen=np.zeros(count, bool),
            correct=np.zeros(count, bool),
            rivals=np.zeros((count, MOST_RESTARTS), np.int32),
            closest=np.full(count, -np.inf, np.float32),
            zero_gradient=np.zeros(count, bool),
            nan_gradient=np.zeros(count, bool),
            nan_logits=np.zeros(count, bool),
            broken=np.zeros((len(ATTACKS), count), bool),
            survived=np.zeros((len(ATTACKS), MOST_RESTARTS, count), bool),
        )

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **vars(self))
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Ledger":
        with np.load(io.BytesIO(content)) as arrays:
            return cls(**arrays)
