"""The guard's rule: from what an audit found to what training does next.

It is plain Python on a few numbers. `guard/audit.py` measures them, and `guard/training.py`
acts on the result.
"""

import enum
import math
import numbers
from dataclasses import dataclass
from typing import NamedTuple

from co_jax.attacks import PGD
from co_jax.errors import require, require_fraction, require_positive
from co_jax.metrics import Estimate

STRONG_ATTACK = PGD(steps=5, step=0.4)
TIGHTENING = 0.25  # of the way from the threshold to 1, at each return
ALARM, ALL_CLEAR = 0.55, 0.7
USUAL_RAMP = 0.2
STALE_AUDITS = 4  # intervals between audits, after which the kept weights are due to be replaced
LEVEL_MEMORY = 0.8  # the share of the level that outlasts a passed audit


@dataclass(frozen=True)
class Guard:
    """Audits the method's attack against a stronger one, and trains with that one when it must.

    Attributes:
        attack: The stronger attack.
        every: Batches from one audit to the next.
        threshold: The grip below which the guard steps in. None never steps in.
        hold: Batches from one audit to the next while it has stepped in.
        ramp: The share of the run over which the radius grows from 0.
        patience: Bad audits in a row before it goes back to the last weights that passed an
            audit. None never goes back.
        tries: How often it goes back before it gives up.
    """

    attack: PGD = STRONG_ATTACK
    every: int = 25
    threshold: float | None = 0.6
    hold: int = 5
    ramp: float = USUAL_RAMP
    patience: int | None = 4
    tries: int = 3

    def __post_init__(self) -> None:
        require(isinstance(self.attack, PGD), "The guard's attack must be a co_jax.attacks.PGD.")
        for name, least in {"every": 1, "hold": 1, "tries": 0}.items():
            value = getattr(self, name)
            is_whole = isinstance(value, numbers.Integral) and int(value) >= least
            require(is_whole, f"{name} must be a whole number from {least}, not {value}.")
        require_positive(self, "patience")
        require_fraction(self, "threshold", "ramp")


class Finding(NamedTuple):
    """What one audit saw on its batch."""

    grip: float  # NaN if even the strong attack does no damage
    clean_accuracy: float
    robust_accuracy: float
    chance: float  # the largest class's share of the labels
    gives_one_answer: bool


NO_FINDING = Finding(math.nan, 0.0, 0.0, 0.0, False)


class Action(enum.IntEnum):
    """What became of a batch. Checkpoints hold these numbers."""

    OWN = 0  # the method's own step
    STRONG = 1  # a step against the strong attack, as are all audits
    AUDITED = 2
    STEPPED_IN = 3
    STEPPED_OUT = 4
    WENT_BACK = 5
    GAVE_UP = 6
    SKIPPED = 7  # after giving up


class Memory(NamedTuple):
    """What the guard carries from one batch to the next."""

    next_audit: int = 0
    is_in: bool = False
    has_learned: bool = False
    level: float = 0.0  # a running mean of the passed audits' robust accuracy
    sound_step: int = 0  # batches finished in the state that it would go back to
    bad_audits: int = 0  # in a row
    bad_accuracy: float = 0.0  # their sum
    collapses: int = 0  # returns after a loss of robustness
    deaths: int = 0  # returns after the network came to give one answer
    ramp_from: int = 0  # the ramp after the latest death
    ramp_until: int = 0
    has_given_up: bool = False


class Alarm:
    """Without a guard, says when the grip is slipping. Its audits are small, so it takes two."""

    def __init__(self) -> None:
        self.previous, self.mean, self.is_raised = 1.0, 1.0, False

    def is_raised_by(self, grip: float) -> bool:
        """True once for each fall."""
        self.mean, was_raised = (self.previous + grip) / 2, self.is_raised
        self.previous, self.is_raised = grip, self.mean < (ALL_CLEAR if was_raised else ALARM)
        return self.is_raised and not was_raised


def radius_share(guard: Guard, memory: Memory, step: int, total_steps: int) -> float:
    """How much of the radius the batch after `step` finished ones is attacked at."""
    ramps = (0, guard.ramp * total_steps), (memory.ramp_from, memory.ramp_until)
    return min([1.0, *((step + 1 - start) / (end - start) for start, end in ramps if end > start)])


def decide(
    guard: Guard, memory: Memory, found: Finding, step: int, total_steps: int, images: int
) -> tuple[Memory, Action]:
    """The verdict on the audit of the batch after `step` finished ones, which had `images`."""
    is_slipping = guard.threshold is not None and found.grip < _tightened(guard.threshold, memory)
    if _is_bad(memory, found):
        memory = memory._replace(
            bad_audits=memory.bad_audits + 1,
            bad_accuracy=memory.bad_accuracy + found.robust_accuracy,
        )
        if _is_lost(guard, memory, found, images):
            return _go_back(guard, memory, found, step, total_steps)
    else:
        memory = memory._replace(bad_audits=0, bad_accuracy=0.0)
        # Accuracy falls as the radius grows, and a long intervention trains a good model too.
        is_ramping = radius_share(guard, memory, step, total_steps) < 1
        is_overdue = step - memory.sound_step > STALE_AUDITS * guard.every
        if (not is_slipping or is_ramping or is_overdue) and not found.gives_one_answer:
            memory = _as_sound(memory, found, step, images)
    changes = {(False, True): Action.STEPPED_IN, (True, False): Action.STEPPED_OUT}
    action = changes.get((memory.is_in, is_slipping), Action.AUDITED)
    return _scheduled(guard, memory._replace(is_in=is_slipping), step), action


def _tightened(threshold: float, memory: Memory) -> float:
    return 1 - (1 - threshold) * (1 - TIGHTENING) ** memory.collapses


def _scheduled(guard: Guard, memory: Memory, step: int) -> Memory:
    gap = guard.hold if memory.is_in else max(guard.every >> memory.collapses, 1)
    return memory._replace(next_audit=step + gap)


def _is_bad(memory: Memory, found: Finding) -> bool:
    """A network that has yet to learn, or to become robust, has nothing to lose."""
    has_fallen = memory.level > found.chance and found.robust_accuracy < memory.level / 2
    return memory.has_learned and (found.gives_one_answer or has_fallen)


def _is_lost(guard: Guard, memory: Memory, found: Finding, images: int) -> bool:
    if guard.patience is None or memory.bad_audits < guard.patience:
        return False
    lately = Estimate.on(images * memory.bad_audits, memory.bad_accuracy / memory.bad_audits)
    return found.gives_one_answer or Estimate(memory.level).is_clearly_above(lately)


def _as_sound(memory: Memory, found: Finding, step: int, images: int) -> Memory:
    knows = Estimate.on(images, found.clean_accuracy).is_clearly_above(Estimate(found.chance))
    kept = LEVEL_MEMORY if memory.has_learned else 0.0
    return memory._replace(
        has_learned=memory.has_learned or knows,
        level=kept * memory.level + (1 - kept) * found.robust_accuracy,
        sound_step=step + 1,
    )


def _go_back(
    guard: Guard, memory: Memory, found: Finding, step: int, total_steps: int
) -> tuple[Memory, Action]:
    """A collapse calls for more of the strong attack. A death was too much of it, too soon."""
    if memory.collapses + memory.deaths >= guard.tries:
        return memory._replace(has_given_up=True), Action.GAVE_UP
    memory = memory._replace(bad_audits=0, bad_accuracy=0.0, is_in=False)
    if found.gives_one_answer:
        # At most half of what is left, so that the run ends at the full radius.
        length = (guard.ramp or USUAL_RAMP) * total_steps * 2**memory.deaths
        length = min(length, (total_steps - step) / 2)
        memory = memory._replace(
            deaths=memory.deaths + 1, ramp_from=step + 1, ramp_until=step + 1 + int(length)
        )
    else:
        memory = memory._replace(collapses=memory.collapses + 1)
    return memory._replace(next_audit=step + 1), Action.WENT_BACK
