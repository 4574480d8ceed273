"""Keeps one wild epoch from flattening a curve: it runs off the scale, and its value is written."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.lib.stride_tricks import sliding_window_view

WILD = 3  # times the range of all other values
FEWEST = 5  # points, among which one can be called wild


def _curves(axes: Axes) -> list[np.ndarray]:
    """Each line's defined points, as rows of x and y."""
    points = (np.asarray(line.get_xydata(), float) for line in axes.lines)
    return [each[kept] for each in points if (kept := np.isfinite(each[:, 1])).any()]


def _without_spikes(values: np.ndarray) -> np.ndarray:
    """Each as the median of itself and its neighbours, so a rise that lasts stays."""
    if len(values) < FEWEST:
        return values
    return np.median(sliding_window_view(np.pad(values, 1, "reflect"), 3), axis=1)


def tame(axes: Sequence[Axes]) -> None:
    """The axes share one scale, which is left alone if nothing on it is wild."""
    curves = [curve[:, 1] for each in axes for curve in _curves(each)]
    usual, drawn = (np.concatenate([[0], *each]) for each in (map(_without_spikes, curves), curves))
    is_tame = np.abs(drawn - usual.mean()) <= WILD * np.ptp(usual)
    if is_tame.all() or not np.ptp(usual):
        return
    low, high = drawn[is_tame].min(), drawn[is_tame].max()
    low, high = low - 0.04 * (high - low), high + 0.15 * (high - low)
    axes[0].set_ylim(low, high)
    for each in filter(_curves, axes):
        points = np.concatenate(_curves(each))
        for x, y in points[[points[:, 1].argmin(), points[:, 1].argmax()]]:
            if not low <= y <= high:
                each.annotate(
                    f" {'↑' if y > high else '↓'} {y:.3g} ",
                    (x, np.clip(y, low, high)),
                    ha="right" if x > np.mean(each.get_xlim()) else "left",
                    va="top" if y > high else "bottom",
                    fontsize=6,
                )


def tame_shared(axes: Sequence[Axes]) -> None:
    """For each set of axes with one scale. Those with fixed limits are left alone."""
    for each in axes:
        shared = [other for other in axes if other in each.get_shared_y_axes().get_siblings(each)]
        if each is shared[0] and each.get_autoscaley_on():
            tame(shared)
