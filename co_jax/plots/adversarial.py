"""Adversarial images beside their originals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from co_jax.plots.style import Chart, new_figure

SHOWN = 6


class Pair(NamedTuple):
    place: int  # among the test images
    original: np.ndarray
    attacked: np.ndarray
    label: str
    answer: str  # the model's, on the attacked image


def pairs_chart(pairs: Sequence[Pair], setting: str) -> Chart:
    figure, axes = new_figure(3, len(pairs), height=3.9, width=0.5 + 1.08 * len(pairs))
    for column, pair in enumerate(pairs):
        delta = pair.attacked - pair.original
        stretched = 0.5 + delta / max(2 * np.abs(delta).max(), 1e-12)
        shown = {"Original": pair.original, "Adversarial": pair.attacked, "Difference": stretched}
        titles = (pair.label, pair.answer, "")
        for each, (name, image), title in zip(
            axes[column :: len(pairs)], shown.items(), titles, strict=True
        ):
            picture = image if image.shape[-1] == 3 else image.mean(axis=-1)
            each.imshow(picture, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            each.set(xticks=[], yticks=[], ylabel=name * (column == 0))
            each.set_title(title[:16], fontsize=8)
    caption = (
        f"The first test images that the evaluation of {setting} broke, each under the model's "
        "answer. Differences are stretched to fill the range."
    )
    numbers = [{"image": each.place, "label": each.label, "answer": each.answer} for each in pairs]
    return Chart("adversarial", "Adversarial images", caption, figure, numbers)
