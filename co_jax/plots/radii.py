"""The worst case over the radii."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from co_jax.norms import NORMS
from co_jax.plots.panels import PERCENT
from co_jax.plots.style import COLOURS, DASHES, Chart, new_figure
from co_jax.radii import format_epsilon


def chart_name(norm: str) -> str:
    return "radii" if norm == "linf" else f"radii_{norm}"


def radius_chart(curves: Mapping[str, Sequence[Mapping[str, Any]]]) -> Chart:
    """By name, each model's evaluations, as their summaries. Clean accuracy stands at radius 0."""
    figure, (axes,) = new_figure(1, 1, height=2.9, width=4.5)
    every = [each for summaries in curves.values() for each in summaries]
    scale = 255 if any("/" in format_epsilon(each["epsilon"]) for each in every) else 1
    looks = zip(curves.items(), itertools.cycle(COLOURS), itertools.cycle(DASHES))
    for (name, summaries), colour, dashes in looks:
        radii = scale * np.array([0, *(each["epsilon"] for each in summaries)])
        worst = [
            summaries[0]["accuracy"]["clean"],
            *(s["accuracy"]["worst_case"] for s in summaries),
        ]
        look: dict[str, Any] = {"color": colour, "ls": dashes, "marker": "o", "ms": 3.5}
        axes.plot(radii, 100 * np.array(worst), label=f" {name}", **look)
        low, high = 100 * np.array([each["interval"] for each in summaries]).T
        axes.vlines(radii[1:], low, high, color=colour, lw=0.8)
    norm = every[0]["norm"]
    label = f"Radius ε in {NORMS[norm].title}" + " (255ths)" * (scale == 255)
    axes.set(xlabel=label, ylabel="Worst-case accuracy (%)", ylim=PERCENT)
    if len(curves) > 1:
        figure.legend(loc="outside upper center", ncols=2)
    numbers = [
        {"model": name, "epsilon": each["epsilon"], "norm": each["norm"], **each["accuracy"]}
        for name, summaries in curves.items()
        for each in summaries
    ]
    caption = f"On {every[0]['examples']:,} images, with 95% intervals."
    return Chart(chart_name(norm), "Accuracy by radius", caption, figure, numbers)
