"""Finds catastrophic overfitting in the rows of `metrics.jsonl`.

A model has collapsed when PGD breaks it and its own training attack does not. A fall in every
accuracy at once is a dip or a divergence, not a collapse. Nor has a model collapsed that a weak
training attack never made robust.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

Rows: TypeAlias = Sequence[Mapping[str, Any]]

# Collapsed: PGD accuracy is under `share` of the training attack's, and `gap` or more below it.
# The second pair is for models whose accuracy against their own attack is itself low.
SHARES_AND_GAPS = ((1 / 2, 0.20), (1 / 5, 0.10))
WEAK_SHARE = 1 / 3  # of that gap: if FGSM closes more, PGD accuracy must also have fallen
LEAST_LEAK = 0.02  # by which accuracy against the training attack exceeds clean accuracy
LEAST_ACCURACY = 0.20  # below this, a model is untrained or has diverged
LEAST_CHANGE = 0.10  # of PGD accuracy, to count as a gain or a loss
REGAINED_SHARE = 3 / 4  # of the peak before a collapse, to recover under a weak attack
KEPT_EPISODES = 4  # the latest ones; the first is kept too


@dataclasses.dataclass(frozen=True)
class Episode:
    onset_epoch: int | None  # the PGD peak before it; None if it was there from the start
    collapse_epoch: int
    recovery_epoch: int | None  # None if it lasts

    def covers(self, epoch: float) -> bool:
        return self.collapse_epoch <= epoch < (self.recovery_epoch or math.inf)


class _Point(NamedTuple):
    epoch: int
    clean: float
    fgsm: float
    pgd: float
    attack: float


class Detector:
    """Takes rows one at a time, each at the same cost however many came before."""

    def __init__(self, rows: Rows = ()) -> None:
        self.episodes: list[Episode] = []  # only the last can lack a recovery
        self._points: list[_Point] = []
        self._has_trained = False
        self._peak: _Point | None = None  # of PGD accuracy, outside a collapse and since the last
        self._lowest: float | None = None  # PGD accuracy in the current collapse, if there is one
        self._latest_collapsed = 0.0
        self._epochs_before: list[int | None] = []  # each episode's collapse
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        self._has_trained |= row["epoch"] > 0
        for point in _points([row]):
            self._follow(point)
            self._points.append(point)

    def _follow(self, point: _Point) -> None:
        peak = self._peak.pgd if self._peak else 0.0
        if _has_gap(point) and (_has_fallen(point, peak) or not _has_weak_attack(point)):
            if self._lowest is None:
                onset = self._peak.epoch if self._peak else None
                self.episodes.append(Episode(onset, point.epoch, None))
                self._epochs_before.append(self._points[-1].epoch if self._points else None)
            self._lowest = point.pgd if self._lowest is None else min(self._lowest, point.pgd)
            self._latest_collapsed = point.pgd
        elif self._lowest is None:
            if point.pgd >= peak:  # the latest of equal peaks is the nearest to a collapse
                self._peak = point
        elif _has_recovered(point, self._latest_collapsed, self._lowest, peak):
            self.episodes[-1] = dataclasses.replace(self.episodes[-1], recovery_epoch=point.epoch)
            self._peak, self._lowest = point, None

    @property
    def lasting_episode(self) -> Episode | None:
        return None if self._lowest is None else self.episodes[-1]

    @property
    def collapse_epoch(self) -> int | None:
        return self.lasting_episode.collapse_epoch if self.lasting_episode else None

    def stays_collapsed(self, patience: int) -> bool:
        """Whether a collapse has lasted `patience` more epochs, with PGD not climbing back."""
        if self.collapse_epoch is None or self._points[-1].epoch - self.collapse_epoch < patience:
            return False
        recent = [point.pgd for point in self._points[-patience - 1 :]]
        return not _at_least(recent[-1] - min(recent), LEAST_CHANGE)

    def epochs_to_keep(self) -> set[int]:
        """The checkpoints around each collapse, and those that the next collapse would need.

        An epoch that leaves this set never comes back as rows are added, so it may be deleted.
        """
        keep: set[int | None] = {point.epoch for point in self._points[-1:]}
        every = range(len(self.episodes))
        for index in [*every[:1], *every[-KEPT_EPISODES:]]:
            episode = self.episodes[index]
            keep |= {episode.onset_epoch, self._epochs_before[index], episode.collapse_epoch}
        keep.add(self._peak.epoch if self._peak else None)
        return {epoch for epoch in keep if epoch is not None}

    def verdict(self) -> str:
        """What happened, in one sentence."""
        points, found = self._points, self.episodes
        if not self._has_trained:
            return "No verdict: no epoch has been measured yet."
        if not points:
            return "No verdict: the run has no training attack to compare with PGD."
        last = points[-1]
        now = (
            f"at epoch {last.epoch} accuracy is {last.pgd:.1%} against PGD "
            f"and {last.attack:.1%} against the training attack"
        )
        if not found:
            if not _has_learned(last):
                return (
                    f"No collapse, but clean accuracy is only {last.clean:.1%} at epoch "
                    f"{last.epoch}: the model is untrained or has diverged."
                )
            if _has_gap(last):
                return f"No collapse, but the training attack is too weak for this radius: {now}."
            return f"No collapse: {now}."
        episode = found[-1]
        count = f" ({len(found)} episodes in all)" if len(found) > 1 else ""
        if episode.recovery_epoch is not None:
            return (
                f"Collapsed in epoch {episode.collapse_epoch} and recovered in epoch "
                f"{episode.recovery_epoch}{count}: {now}."
            )
        if self._peak is None:
            return (
                f"Collapsed from the first measurement, at epoch {episode.collapse_epoch}: {now}."
            )
        return (
            f"Collapsed in epoch {episode.collapse_epoch}{count}, after PGD accuracy peaked at "
            f"{self._peak.pgd:.1%} in epoch {episode.onset_epoch}: {now}."
        )


def episodes(rows: Rows) -> list[Episode]:
    """Every collapse, in order. Only the last can lack a recovery."""
    return Detector(rows).episodes


def lasting_episode(rows: Rows) -> Episode | None:
    return Detector(rows).lasting_episode


def collapse_epoch(rows: Rows) -> int | None:
    """The first epoch of the collapse that lasts to the final row."""
    return Detector(rows).collapse_epoch


def verdict(rows: Rows) -> str:
    return Detector(rows).verdict()


def is_robust(rows: Rows) -> bool:
    """Whether the run ends with robustness to speak of. It may lack that without a collapse."""
    return any(
        _has_learned(last) and _at_least(last.pgd, LEAST_CHANGE) for last in _points(rows)[-1:]
    )


def is_a_loss(rows: Rows, episode: Episode) -> bool:
    """Whether PGD accuracy fell. In a slow start it only takes its time to rise."""
    peak, during = _fall(rows, episode)
    return episode.onset_epoch is not None and _at_least(peak - min(during.values()), LEAST_CHANGE)


def end_of_fall(rows: Rows, episode: Episode) -> int:
    """When PGD accuracy has made 80% of its fall; at the earliest, an epoch after the collapse."""
    peak, during = _fall(rows, episode)
    lowest = min(during.values())
    low = lowest + max(peak - lowest, 0) / 5
    return max(next(epoch for epoch in during if during[epoch] <= low), episode.collapse_epoch + 1)


def _points(rows: Rows) -> list[_Point]:
    """The rows that can be judged: trained, and with every accuracy."""
    names = ("epoch", "clean_accuracy", "fgsm_accuracy", "pgd_accuracy", "training_attack_accuracy")
    return [
        _Point(*(row[name] for name in names))
        for row in rows
        if all(row.get(name) is not None and math.isfinite(row[name]) for name in names)
        and row["epoch"] > 0
    ]


def _fall(rows: Rows, episode: Episode) -> tuple[float, dict[int, float]]:
    """PGD accuracy before an episode (without an onset, at its start), and by epoch during it."""
    pgd = {point.epoch: point.pgd for point in _points(rows)}
    during = {epoch: accuracy for epoch, accuracy in pgd.items() if episode.covers(epoch)}
    return pgd[episode.onset_epoch or episode.collapse_epoch], during


def _at_least(value: float, bound: float) -> bool:
    return value >= bound - 1e-6  # 0.3 - 0.1 falls short of 0.2 in floating point


def _has_learned(point: _Point) -> bool:
    """A collapsed model may read the label off its attack, and fail on clean images."""
    return _at_least(max(point.clean, point.attack), LEAST_ACCURACY)


def _has_gap(point: _Point) -> bool:
    return _has_learned(point) and any(
        point.pgd < share * point.attack and _at_least(point.attack - point.pgd, gap)
        for share, gap in SHARES_AND_GAPS
    )


def _has_weak_attack(point: _Point) -> bool:
    """FGSM closes much of the gap, as when training takes only a part of its step.

    An attack that makes the model more accurate is not weak: the model reads the label off it.
    """
    is_closed = point.attack - point.fgsm > WEAK_SHARE * (point.attack - point.pgd)
    return is_closed and not _at_least(point.attack - point.clean, LEAST_LEAK)


def _has_fallen(point: _Point, peak: float) -> bool:
    return point.pgd < peak / 2 and _at_least(peak - point.pgd, LEAST_CHANGE)


def _has_recovered(point: _Point, latest: float, lowest: float, peak: float) -> bool:
    """The gap must close because PGD accuracy rose, not because the other accuracy fell."""
    if not _has_learned(point) or point.pgd <= latest:
        return False
    # Under a weak attack the gap never closes, so the goal is the robustness that was lost.
    if _has_weak_attack(point) and _at_least(point.pgd, max(REGAINED_SHARE * peak, LEAST_CHANGE)):
        return True
    return point.pgd >= point.attack / 2 and _at_least(point.pgd - lowest, LEAST_CHANGE)
