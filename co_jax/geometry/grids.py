"""The predicted class at every point of a square grid, without a pass for most of them.

The grid is refined from a coarse one. A new point's logits are interpolated, and it gets a pass of
its own unless its class would stand even if every logit were off by the most that it changes
between two neighbouring points nearby.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

LogitsAt = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of points, by their rows and columns


def classes_on_grid(logits_at: LogitsAt, wanted: np.ndarray, stride: int) -> np.ndarray:
    """`wanted` marks the points that get a pass in any case. `stride` is a power of two."""
    size = len(wanted)
    ticks = _ticks(size, stride)
    rows, columns = np.meshgrid(ticks, ticks, indexing="ij")
    logits = _centred(logits_at(rows.ravel(), columns.ravel())).reshape(*rows.shape, -1)
    while stride > 1:
        stride //= 2
        coarse, ticks = ticks, _ticks(size, stride)
        logits, doubt = (_refined(each, coarse, ticks) for each in (logits, _change(logits)))
        is_old = np.isin(ticks, coarse)
        needs_pass = (wanted[np.ix_(ticks, ticks)] | ~_stands(logits, doubt)) & ~np.outer(
            is_old, is_old
        )
        rows, columns = np.nonzero(needs_pass)
        if len(rows):
            logits[rows, columns] = _centred(logits_at(ticks[rows], ticks[columns]))
    return logits.argmax(axis=-1)


def _ticks(size: int, stride: int) -> np.ndarray:
    return np.union1d(np.arange(0, size, stride), size - 1)


def _centred(logits: np.ndarray) -> np.ndarray:
    """A shift of all logits changes no class, and should raise no doubt. It must be finite."""
    finite = np.nan_to_num(np.float64(logits), nan=1e300, posinf=1e300, neginf=-1e300)
    unmasked = np.ma.masked_less(finite, -1e8)  # a mask's value would round the others away
    return finite - np.ma.median(unmasked, axis=-1, keepdims=True).filled(0)


def _change(logits: np.ndarray) -> np.ndarray:
    """Each logit's largest change between two neighbours, within a point of here."""
    padded = np.pad(logits, [(1, 1), (1, 1), (0, 0)], mode="edge")
    down, across = (np.abs(np.diff(padded, axis=axis)) for axis in (0, 1))
    return np.maximum(
        sliding_window_view(down, (2, 3), (0, 1)).max(axis=(3, 4)),
        sliding_window_view(across, (3, 2), (0, 1)).max(axis=(3, 4)),
    )


def _refined(values: np.ndarray, coarse: np.ndarray, ticks: np.ndarray) -> np.ndarray:
    """Bilinear, and exact at the coarse points."""
    place = np.interp(ticks, coarse, np.arange(len(coarse)))
    below, above, share = np.floor(place).astype(int), np.ceil(place).astype(int), place % 1
    for _ in range(2):
        values = (values[below] + share[:, None, None] * (values[above] - values[below])).swapaxes(
            0, 1
        )
    return values


def _stands(logits: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    is_top = logits.argmax(axis=-1, keepdims=True) == np.arange(logits.shape[-1])
    at_worst = np.where(is_top, logits - doubt, -np.inf).max(axis=-1)
    return at_worst > np.where(is_top, -np.inf, logits + doubt).max(axis=-1)
