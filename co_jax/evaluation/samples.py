"""Samples of survivors, on which a costly search is tried before it is run on all of them."""

from typing import NamedTuple

import numpy as np

# Two searches that differ only by rounding part on about this share of all images, or on fewer.
CHANCE = 0.0025


class Sample(NamedTuple):
    """Two masks over the images."""

    near: np.ndarray  # the survivors that came closest to breaking
    drawn: np.ndarray  # as many others, at random

    @property
    def chosen(self) -> np.ndarray:
        return self.near | self.drawn

    def breaks_beyond_chance(self, broken: np.ndarray) -> bool:
        """Rounding explains a few near misses. It does not explain an image drawn at random."""
        few = min(max(CHANCE * len(broken), 2), 0.75 * self.near.sum())
        return bool((broken & self.drawn).any() or (broken & self.near).sum() > few)


def sample(survivors: np.ndarray, margins: np.ndarray, size: int, seed: int) -> Sample:
    ranked = np.argsort(-margins, kind="stable")
    ranked, half = ranked[survivors[ranked]], size // 2
    near, drawn = np.zeros_like(survivors), np.zeros_like(survivors)
    near[ranked[:half]] = True
    drawn[np.random.default_rng(seed).permutation(np.sort(ranked[half:]))[:half]] = True
    return Sample(near, drawn)
