"""Finds catastrophic overfitting in the rows of `metrics.jsonl`.

A model is *robust* if its accuracy under the strong attack is clearly above chance. It has
*collapsed* if that accuracy was robust, and is now down to chance or under half of both its peak
and the accuracy against the training attack, and clearly below both.

"Clearly" is by three standard errors.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from co_jax.metrics import (
    Estimate,
    Rows,
    beats_chance,
    is_measured,
    robust_accuracy,
    with_sample,
)

Outcome: TypeAlias = Literal["robust", "collapsed", "never_robust", "learned_nothing"]
KEPT_EPISODES = 4  # the latest ones; the first is kept too


@dataclasses.dataclass(frozen=True)
class Episode:
    onset_epoch: int  # the last one before the fall that is within noise of the peak
    collapse_epoch: int
    recovery_epoch: int | None  # None if it lasts

    def covers(self, epoch: float) -> bool:
        return self.collapse_epoch <= epoch < (self.recovery_epoch or math.inf)


class _Point(NamedTuple):
    epoch: int
    images: int
    chance: Estimate
    clean: Estimate
    pgd: float
    robust: Estimate
    attack: Estimate | None  # against the training attack, if there is one
    is_strong: bool  # whether `robust` is under more than PGD-10

    @property
    def is_robust(self) -> bool:
        return self.robust.is_clearly_above(self.chance)

    @property
    def withstands_own_attack(self) -> bool:
        return self.attack is not None and self.attack.is_clearly_above(self.chance)

    @property
    def has_learned(self) -> bool:
        """A collapsed model may read the label off its attack, and fail on clean images."""
        return self.clean.is_clearly_above(self.chance) or self.withstands_own_attack

    @property
    def knows_only_own_attack(self) -> bool:
        """A slow start hovers about chance, and the strong attack leaves it a few points."""
        is_far_below = (
            self.pgd < self.chance.value / 2 or self.robust.value < self.chance.value / 10
        )
        return self.withstands_own_attack and is_far_below

    def has_fallen_from(self, peak: Estimate) -> bool:
        """If the training attack's accuracy fell as well, it is a dip or a divergence."""
        if self.attack is None or not self.has_learned:
            return False
        level = min(peak, self.attack)
        is_low = self.robust.value < level.value / 2 or self.robust.value <= self.chance.value
        return is_low and level.is_clearly_above(self.robust)

    def has_recovered_from(self, peak: Estimate) -> bool:
        level = min(peak, self.attack or peak)
        is_back = not level.is_clearly_above(self.robust) and self.robust.value >= level.value / 2
        return self.is_robust and (is_back or self.robust.is_clearly_above(level.halved()))


def _point(row: Mapping[str, Any]) -> _Point | None:
    """None for a row that cannot be judged: untrained, or without its accuracies."""
    images, clean = row["monitored_images"], row.get("clean_accuracy")
    robust, attack = robust_accuracy(row), row.get("training_attack_accuracy")
    if row["epoch"] <= 0 or not (is_measured(clean) and is_measured(robust)):
        return None
    assert clean is not None and robust is not None
    error = max(Estimate.on(images, robust).error, row.get("strong_attack_accuracy_error") or 0)
    return _Point(
        epoch=row["epoch"],
        images=images,
        chance=Estimate(row["chance"]),
        clean=Estimate.on(images, clean),
        pgd=row.get("pgd_accuracy", robust),
        robust=Estimate(robust, error),
        attack=Estimate.on(images, attack) if attack is not None and is_measured(attack) else None,
        is_strong="strong_attack_accuracy" in row,
    )


class Detector:
    """Takes rows one at a time, each at the same cost however many came before."""

    def __init__(
        self, rows: Rows = (), images: int | None = None, chance: float | None = None
    ) -> None:
        self.episodes: list[Episode] = []  # only the last can lack a recovery
        self._given = images, chance
        self._points: list[_Point] = []
        self._peak: _Point | None = None  # of robust epochs, since the start or the last recovery
        self._onset = 0  # of the next collapse
        self._epochs_before: list[int] = []  # each episode's collapse
        for row in with_sample(rows, images, chance):
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        if point := _point(row if "chance" in row else with_sample([row], *self._given)[0]):
            if "accuracy_at_fork" in row:  # its parent's robustness is there to be lost
                before = Estimate.on(point.images, row["accuracy_at_fork"])
                self._follow(point._replace(epoch=point.epoch - 1, robust=before))
            self._follow(point)

    def _follow(self, point: _Point) -> None:
        if self._peak and point.is_strong > self._peak.is_strong and not self.lasting_episode:
            self._peak = None  # a fall to a stronger attack is none of the model's
        peak = self._peak
        if peak and (episode := self.lasting_episode):
            if point.has_recovered_from(peak.robust):
                self.episodes[-1] = dataclasses.replace(episode, recovery_epoch=point.epoch)
                self._peak, self._onset = point, point.epoch
        elif peak and point.has_fallen_from(peak.robust):
            self.episodes.append(Episode(self._onset, point.epoch, None))
            self._epochs_before.append(self._points[-1].epoch)
        elif point.is_robust and not (peak and peak.robust.is_clearly_above(point.robust)):
            self._onset = point.epoch
            if peak is None or point.robust.value >= peak.robust.value:
                self._peak = point
        self._points.append(point)

    @property
    def lasting_episode(self) -> Episode | None:
        return next((each for each in self.episodes[-1:] if each.recovery_epoch is None), None)

    @property
    def collapse_epoch(self) -> int | None:
        return self.lasting_episode.collapse_epoch if self.lasting_episode else None

    @property
    def outcome(self) -> Outcome | None:
        """As of the last row. None before the first, or on too few images to tell."""
        if not self._points:
            return None
        last = self._points[-1]
        if self.lasting_episode:
            return "collapsed"
        if last.is_robust:
            return "robust"
        if not beats_chance(1.0, last.chance.value, last.images):
            return None
        return "never_robust" if last.has_learned else "learned_nothing"

    def is_lost(self, patience: int) -> bool:
        """Whether it has been collapsed, or known only its own attack, for `patience` + 1 epochs.

        It is not lost while its robust accuracy is climbing.
        """
        recent, episode = self._points[-patience - 1 :], self.lasting_episode
        return (
            len(recent) > patience
            and all(
                (episode and episode.covers(p.epoch)) or p.knows_only_own_attack for p in recent
            )
            and not recent[-1].robust.is_clearly_above(min(point.robust for point in recent))
        )

    def epochs_to_keep(self) -> set[int]:
        """The checkpoints around each collapse, and those that the next collapse would need.

        An epoch that leaves this set never comes back as rows are added, so it may be deleted.
        """
        keep = {point.epoch for point in self._points[-1:]}
        every = range(len(self.episodes))
        for index in [*every[:1], *every[-KEPT_EPISODES:]]:
            episode = self.episodes[index]
            keep |= {episode.onset_epoch, self._epochs_before[index], episode.collapse_epoch}
        return keep | ({self._onset} if self._peak else set())

    def end_of_fall(self, episode: Episode) -> int:
        """When 80% of the fall is over; at the earliest, an epoch after the collapse."""
        robust = {point.epoch: point.robust.value for point in self._points}
        during = {epoch: value for epoch, value in robust.items() if episode.covers(epoch)}
        lowest = min(during.values())
        low = lowest + (robust[episode.onset_epoch] - lowest) / 5
        return max(next(e for e in during if during[e] <= low), episode.collapse_epoch + 1)

    def verdict(self) -> str:
        """What happened, in one sentence."""
        if not self._points:
            return "No verdict: no epoch has been measured yet."
        last, outcome = self._points[-1], self.outcome
        chance = f"chance is {last.chance.value:.1%}"
        if outcome is None:
            return f"No verdict: {last.images} images are too few to tell, as {chance}."
        if outcome == "learned_nothing":
            figures = f"clean accuracy is {last.clean.value:.1%}, and {chance}"
        else:
            strong = "the strong attack" if last.is_strong else "PGD-10"
            own = f" and {last.attack.value:.1%} under the training attack" if last.attack else ""
            figures = f"accuracy is {last.robust.value:.1%} under {strong}{own}"
            figures += f", and {chance}" if outcome == "never_robust" else ""
        return f"{self._headline(outcome)}: at epoch {last.epoch} {figures}."

    def _headline(self, outcome: Outcome) -> str:
        peak, found = self._peak, self.episodes
        if peak is None:
            return outcome.replace("_", " ").capitalize()
        highest = f"a peak of {peak.robust.value:.1%} in epoch {peak.epoch}"
        count = f" ({len(found)} collapses in all)" if len(found) > 1 else ""
        if outcome == "robust":
            if not found:
                has_sunk = peak.robust.is_clearly_above(self._points[-1].robust)
                return "Robust, with no collapse" + f" but below {highest}" * has_sunk
            fall, recovery = found[-1].collapse_epoch, found[-1].recovery_epoch
            return f"Robust again since epoch {recovery}, after a collapse in epoch {fall}{count}"
        opening = {
            "collapsed": f"Collapsed in epoch {self.collapse_epoch}{count}, from",
            "never_robust": "Never robust for long, despite",
            "learned_nothing": "Learned nothing that lasted, despite",
        }
        return f"{opening[outcome]} {highest}"


def outcome(rows: Rows, images: int | None = None, chance: float | None = None) -> Outcome | None:
    """`robust`, `collapsed`, `never_robust` or `learned_nothing`, as of the last row.

    Args:
        rows: The metrics, a mapping for each epoch.
        images: How many images were monitored, for rows that do not say.
        chance: The largest class's share of them, likewise.
    """
    return Detector(rows, images, chance).outcome


def verdict(rows: Rows, images: int | None = None, chance: float | None = None) -> str:
    """What happened, in one sentence.

    Args:
        rows: The metrics, a mapping for each epoch.
        images: How many images were monitored, for rows that do not say.
        chance: The largest class's share of them, likewise.
    """
    return Detector(rows, images, chance).verdict()


def episodes(rows: Rows, images: int | None = None, chance: float | None = None) -> list[Episode]:
    """Every collapse, in order. Only the last can lack a recovery.

    Args:
        rows: The metrics, a mapping for each epoch.
        images: How many images were monitored, for rows that do not say.
        chance: The largest class's share of them, likewise.
    """
    return Detector(rows, images, chance).episodes


def collapse_epoch(
    rows: Rows, images: int | None = None, chance: float | None = None
) -> int | None:
    """The first epoch of the collapse that lasts to the final row.

    Args:
        rows: The metrics, a mapping for each epoch.
        images: How many images were monitored, for rows that do not say.
        chance: The largest class's share of them, likewise.
    """
    return Detector(rows, images, chance).collapse_epoch
