"""The figures that are drawn from rows of metrics."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from co_jax import collapse
from co_jax.geometry import RAY_FRACTIONS, ray_name
from co_jax.geometry.series import Replay, evenly
from co_jax.geometry.suite import RAYS
from co_jax.metrics import Rows, own_groups, own_names, with_robust_accuracy, with_sample
from co_jax.plots import panels
from co_jax.plots.panels import Line, Panel
from co_jax.plots.style import COLOURS, DASHES, Chart, new_figure

MOST_RAYS = 12  # epochs drawn in one panel


def accuracy_chart(rows: Rows) -> Chart:
    """Each accuracy by epoch, with any collapse shaded.

    Args:
        rows: From `Run.metrics()`.
    """
    figure, (axes,) = new_figure(1, 1, height=2.8)
    panels.draw_panel(axes, panels.ACCURACY._replace(title=""), rows)
    _mark_collapses([axes], rows)
    chance = with_sample(rows)[-1]["chance"]
    axes.axhline(100 * chance, color="grey", lw=0.6, label="Chance", zorder=1)
    figure.legend(**panels.legend_entries([axes]), loc="outside upper center", ncols=8)
    caption = (
        "Robust accuracy is under PGD-10 and then APGD. A collapsed model has lost it, though it "
        "withstands its own training attack."
    )
    return Chart("accuracy", "Accuracy", caption, figure, _table([panels.ACCURACY], rows))


def ray_chart(rows: Rows) -> Chart:
    figure, axes = new_figure(2, 2, height=4.8)
    epochs = ScalarMappable(
        Normalize(rows[0]["epoch"] - 0.5, rows[-1]["epoch"] + 0.5),
        ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0, 0.9, 256))),
    )
    shown = [rows[index] for index in evenly(len(rows), MOST_RAYS)]
    numbers = []
    for ray, by_length, by_time in zip(RAYS, axes[:2], axes[2:], strict=True):
        panel = panels.ray_panel(ray)
        whole_ray = panel._replace(lines=tuple(Line(ray_name(ray, k)) for k in RAY_FRACTIONS))
        numbers.append(whole_ray)
        curves = np.transpose([panel.values(shown, line.key) for line in whole_ray.lines])
        for row, curve in zip(shown, curves, strict=True):
            by_length.plot(RAY_FRACTIONS, curve, color=epochs.to_rgba(row["epoch"]), marker="o")
        by_length.set(title=panel.title, ylabel=panel.unit)
        by_length.set_xlabel("k, the fraction of the perturbation δ")
        panels.draw_panel(by_time, panel._replace(title=""), rows)
    panels.fit_together(axes)
    ticks = MaxNLocator(6, integer=True, min_n_ticks=1)
    figure.colorbar(epochs, ax=axes[:2], label="Epoch", ticks=ticks, pad=0.02)
    _mark_collapses(axes[2:], rows)
    figure.legend(**panels.legend_entries(axes[2:]), loc="outside lower center", ncols=5)
    caption = (
        "Accuracy part of the way along a one-step perturbation: by length above, over time "
        "below. If it is lowest at a small k, a wrong region lies between x and x + δ."
    )
    return Chart("rays", "Accuracy along a ray", caption, figure, _table(numbers, rows))


def geometry_chart(rows: Rows) -> Chart:
    shown = (
        *(panels.DEEPFOOL_LENGTH, panels.DEEPFOOL_STEPS, panels.GRADIENT_LENGTH),
        *(panels.ALIGNMENT, panels.DISTORTION, panels.TRAINING_LOSS),
    )
    caption = (
        "DF² is the way to the decision boundary. Alignment compares the input gradient with the "
        "one at a random point of the ball, or at the attacked point in training. Distortion is "
        "the share of images, right at both ends of FGSM's ray, that are wrong in between."
    )
    return Chart("geometry", "Geometry", caption, _by_epoch(shown, 3, rows), _table(shown, rows))


def perturbation_chart(rows: Rows) -> Chart:
    shown = (
        *(panels.PERTURBATION_LENGTH, panels.PERTURBATION_COSINES),
        *(panels.LOSS_GAP, panels.DIVERSITY, panels.ABNORMAL, panels.PARTICIPATION),
    )
    caption = (
        "What the training attack does to the fixed sample, and in training. It lowers the loss of "
        "an abnormal example. The participation ratio counts the pixels that its gradient is on."
    )
    figure = _by_epoch(shown, 3, rows)
    return Chart("perturbation", "The training perturbation", caption, figure, _table(shown, rows))


def replay_chart(replay: Replay) -> Chart:
    shown = (
        *(panels.ACCURACY, panels.ray_panel("fgsm"), panels.ray_panel("df_inf_1")),
        *(panels.DEEPFOOL_LENGTH, panels.DEEPFOOL_STEPS, panels.GRADIENT_LENGTH),
    )
    figure, axes = new_figure(2, 3, height=4.3, sharex=True)
    for each, panel in zip(axes, shown, strict=True):
        panels.draw_panel(each, panel, replay.rows, x="step")
        each.tick_params(labelbottom=True)
    panels.fit_together(axes[1:3])
    figure.legend(**panels.legend_entries(axes[:3]), loc="outside upper center", ncols=8)
    often = "every batch" if replay.every == 1 else f"every {replay.every} batches"
    fidelity = (
        "It reached the very weights of the original run."
        if replay.exact
        else "It was not exact: it did not reach the original run's weights."
    )
    return Chart(
        f"replay_{replay.start_epoch}-{replay.end_epoch}",
        f"Batch by batch, from epoch {replay.start_epoch} to {replay.end_epoch}",
        f"A replay, measured {often}. A step is one batch. {fidelity}",
        figure,
        panels.table(shown, replay.rows),
    )


def own_charts(rows: Rows, name: str = "own", history: Rows = ()) -> Iterator[Chart]:
    """The method's own scalars and the user's measurements, with the collapses of `history`."""
    if groups := own_groups(rows):
        figure, axes = _draw_own([(*group, rows) for group in groups.items()], "epoch")
        for each in axes:
            panels.mark_episodes(each, collapse.episodes(history or rows), rows[-1]["epoch"])
            each.set_xlim(rows[0]["epoch"] - 0.5, rows[-1]["epoch"] + 0.5)
        title = "Your own, at kept checkpoints" if history else "Your own"
        caption = (
            "A method's scalars are means over the epoch. Measurements are taken at its end. "
            "A dashed line is a collapse's onset, and red marks the collapsed epochs."
        )
        shown = [_own_panel(each) for each in own_names(rows)]
        yield Chart(name, title, caption, figure, _table(shown, rows, history))


def own_replay_chart(replays: Sequence[Replay]) -> Chart:
    """A panel for each name in each stretch, from the replay that measured it most often."""
    found = {
        (group, replay.start_epoch, replay.end_epoch): (group, names, replay.rows)
        for replay in sorted(replays, key=lambda replay: len(replay.rows))
        for group, names in own_groups(replay.rows).items()
    }
    numbers = [
        {"name": name, "epoch": row["epoch"], "step": row["step"], "value": row.get(name)}
        for _, names, rows in found.values()
        for name in names
        for row in rows
    ]
    figure = _draw_own([*found.values()], "step")[0]
    caption = "From replays. A step is one batch."
    return Chart("own_replayed", "Your own, replayed", caption, figure, numbers)


def _own_panel(name: str) -> Panel:
    return Panel(textwrap.fill(name, 28), "", (Line(name),))


def _draw_own(shown: Sequence[tuple[str, list[str], Rows]], x: str) -> tuple[Figure, list[Axes]]:
    """A line for each scalar, and a heatmap for each vector or group."""
    columns = min(len(shown), 3 if all(len(names) == 1 for _, names, _ in shown) else 2)
    lines = math.ceil(len(shown) / columns)
    figure, axes = new_figure(lines, columns, 0.2 + 2 * lines, width=3.5 if columns == 1 else 7)
    for each, (group, names, rows) in zip(axes, shown, strict=False):
        if len(names) == 1:
            panels.draw_panel(each, _own_panel(names[0]), rows, x)
        else:
            panels.draw_heatmap(each, group, names, rows, x)
    for each in axes[len(shown) :]:
        each.remove()
    return figure, axes[: len(shown)]


def overlay_chart(runs: Mapping[str, Rows]) -> Chart:
    """The same measurements for several runs, by name."""
    clean, _, attack, _, robust = (
        panels.ACCURACY._replace(title=line.label, lines=(line,)) for line in panels.ACCURACY.lines
    )
    runs = {name: with_robust_accuracy(rows) for name, rows in runs.items()}
    geometry = (panels.DEEPFOOL_LENGTH, panels.DEEPFOOL_STEPS, panels.GRADIENT_LENGTH)
    shown = (clean, attack, robust, *geometry)
    columns = 3 if max(map(len, runs)) <= 32 else 1
    figure, axes = new_figure(2, 3, height=4.2 + 0.15 * len(runs) / columns, sharex=True)
    styles = list(zip(runs.values(), itertools.cycle(COLOURS), itertools.cycle(DASHES)))
    for each, panel in zip(axes, shown, strict=True):
        for rows, colour, dashes in styles:
            panels.draw_line(each, panel, rows, Line(panel.lines[0].key, "", colour, dashes))
        panels.label_panel(each, panel)
        each.tick_params(labelbottom=True)
    handles, labels = list(axes[0].lines), [f" {name}" for name in runs]  # "_name" would be hidden
    cross: dict[str, Any] = {"marker": "X", "ms": 8, "markeredgecolor": "white", "linestyle": ""}
    for rows, colour, _ in styles:
        epoch = collapse.collapse_epoch(rows)
        for row in (row for row in rows if row["epoch"] == epoch):
            axes[2].add_line(
                Line2D([row["epoch"]], [100 * row["strong_attack_accuracy"]], c=colour, **cross)
            )
    if len(axes[2].lines) > len(runs):
        handles.append(Line2D([], [], color="grey", **cross))
        labels.append("Lasting collapse")
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
    numbers = [{"run": name, **row} for name, rows in runs.items() for row in _table(shown, rows)]
    caption = "Each run is measured at its own radius, and against its own training attack."
    return Chart("overlay", "The runs compared", caption, figure, numbers)


def timeline(rows: Rows, x: str) -> tuple[Figure, Axes]:
    """The curves beside the slider, and one of their axes, to place the cursor by."""
    shown = (panels.ACCURACY, panels.DEEPFOOL_LENGTH, panels.GRADIENT_LENGTH)
    figure, axes = new_figure(3, 1, height=3.9, width=3.9, sharex=True, height_ratios=[3, 2, 2])
    for each, panel, unit in zip(
        axes, shown, ("Accuracy (%)", "DF² length", "Gradient length"), strict=True
    ):
        panels.draw_panel(each, panel._replace(title="", unit=unit), rows, x)
        each.label_outer()
    figure.legend(**panels.legend_entries(axes), loc="outside upper center", ncols=4)
    figure.align_ylabels()
    return figure, axes[0]


def _by_epoch(shown: Sequence[Panel], columns: int, rows: Rows) -> Figure:
    figure, axes = new_figure(2, columns, height=4.3, sharex=True)
    for each, panel in zip(axes, shown, strict=True):
        panels.draw_panel(each, panel, rows)
        each.tick_params(labelbottom=True)
        if len(panel.lines) > 1 and each.lines:
            each.legend(loc="upper center", bbox_to_anchor=(0.5, -0.25), ncols=2, columnspacing=1)
    _mark_collapses(axes, rows)
    if collapse.episodes(rows):
        figure.legend(**panels.legend_entries(axes[2:3]), loc="outside lower center", ncols=2)
    figure.align_ylabels()
    return figure


def _mark_collapses(axes: Sequence[Axes], rows: Rows) -> None:
    for each in axes:
        panels.mark_episodes(each, collapse.episodes(rows), rows[-1]["epoch"])
        each.set_xlim(rows[0]["epoch"] - 0.5, rows[-1]["epoch"] + 0.5)


def _table(shown: Sequence[Panel], rows: Rows, history: Rows = ()) -> list[dict[str, object]]:
    episodes = collapse.episodes(history or rows)
    return [
        row | {"collapsed": int(any(episode.covers(row["epoch"]) for episode in episodes))}
        for row in panels.table(shown, rows)
    ]
