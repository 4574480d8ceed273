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


def episodes(rows: Rows) -> list[Episode]:
    """Every collapse, in order. Only the last can lack a recovery."""
    found: list[Episode] = []
    healthy: list[_Point] = []  # since the last recovery
    collapsed: list[_Point] = []  # in the current episode
    for point in _points(rows):
        peak = max((each.pgd for each in healthy), default=0.0)
        if _has_gap(point) and (_has_fallen(point, peak) or not _has_weak_attack(point)):
            if not collapsed:
                found.append(Episode(_peak_epoch(healthy), point.epoch, None))
            collapsed.append(point)
        elif not collapsed:
            healthy.append(point)
        elif _has_recovered(point, collapsed, peak):
            found[-1] = dataclasses.replace(found[-1], recovery_epoch=point.epoch)
            healthy, collapsed = [point], []
    return found


def lasting_episode(rows: Rows) -> Episode | None:
    return next((each for each in episodes(rows) if each.recovery_epoch is None), None)


def collapse_epoch(rows: Rows) -> int | None:
    """The first epoch of the collapse that lasts to the final row."""
    episode = lasting_episode(rows)
    return episode.collapse_epoch if episode else None


def is_robust(rows: Rows) -> bool:
    """Whether the run ends with robustness to speak of. It may lack that without a collapse."""
    return any(
        _has_learned(last) and _at_least(last.pgd, LEAST_CHANGE) for last in _points(rows)[-1:]
    )


def is_a_loss(rows: Rows, episode: Episode) -> bool:
    """Whether PGD accuracy fell. In a slow start it only takes its time to rise."""
    peak, during = _fall(rows, episode)
    return episode.onset_epoch is not None and _at_least(peak - min(during.values()), LEAST_CHANGE)


def stays_collapsed(rows: Rows, patience: int) -> bool:
    """Whether `patience` more epochs have passed since a collapse, and PGD is not climbing back."""
    epoch = collapse_epoch(rows)
    if epoch is None or rows[-1]["epoch"] - epoch < patience:
        return False
    recent = [point.pgd for point in _points(rows)[-patience - 1 :]]
    return not _at_least(recent[-1] - min(recent), LEAST_CHANGE)


def end_of_fall(rows: Rows, episode: Episode) -> int:
    """When PGD accuracy has made 80% of its fall; at the earliest, an epoch after the collapse."""
    peak, during = _fall(rows, episode)
    lowest = min(during.values())
    low = lowest + max(peak - lowest, 0) / 5
    return max(next(epoch for epoch in during if during[epoch] <= low), episode.collapse_epoch + 1)


def epochs_to_keep(rows: Rows) -> set[int]:
    """The checkpoints around each collapse, and those that the next collapse would need.

    An epoch that leaves this set never comes back as rows are added, so it may be deleted.
    """
    points, found = _points(rows), episodes(rows)
    if not points:
        return set()
    keep: set[int | None] = {points[-1].epoch}
    for episode in found[:1] + found[-KEPT_EPISODES:]:
        before = max((p.epoch for p in points if p.epoch < episode.collapse_epoch), default=None)
        keep |= {episode.onset_epoch, before, episode.collapse_epoch}
    healthy_since = found[-1].recovery_epoch if found else 0
    if healthy_since is not None:
        keep.add(_peak_epoch([point for point in points if point.epoch >= healthy_since]))
    return {epoch for epoch in keep if epoch is not None}


def verdict(rows: Rows) -> str:
    """What happened, in one sentence."""
    points, found = _points(rows), episodes(rows)
    if not any(row["epoch"] > 0 for row in rows):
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
                f"No collapse, but clean accuracy is only {last.clean:.1%} at epoch {last.epoch}: "
                "the model is untrained or has diverged."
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
    if episode.onset_epoch is None:
        return f"Collapsed from the first measurement, at epoch {episode.collapse_epoch}: {now}."
    peak = next(point.pgd for point in points if point.epoch == episode.onset_epoch)
    return (
        f"Collapsed in epoch {episode.collapse_epoch}{count}, after PGD accuracy peaked at "
        f"{peak:.1%} in epoch {episode.onset_epoch}: {now}."
    )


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


def _has_recovered(point: _Point, collapsed: list[_Point], peak: float) -> bool:
    """The gap must close because PGD accuracy rose, not because the other accuracy fell."""
    if not _has_learned(point) or point.pgd <= collapsed[-1].pgd:
        return False
    # Under a weak attack the gap never closes, so the goal is the robustness that was lost.
    if _has_weak_attack(point) and _at_least(point.pgd, max(REGAINED_SHARE * peak, LEAST_CHANGE)):
        return True
    lowest = min(each.pgd for each in collapsed)
    return point.pgd >= point.attack / 2 and _at_least(point.pgd - lowest, LEAST_CHANGE)


def _peak_epoch(points: list[_Point]) -> int | None:
    """The latest of equal peaks, which is the nearest to the collapse."""
    return max(points, key=lambda point: (point.pgd, point.epoch)).epoch if points else None
