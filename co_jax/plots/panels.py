"""One measurement over time, on one pair of axes: what each is called, and how it is drawn."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.lib.stride_tricks import sliding_window_view

from co_jax.collapse import Episode
from co_jax.geometry import ray_name
from co_jax.geometry.series import VECTORS
from co_jax.metrics import Rows
from co_jax.plots.style import BLACK, BLUE, GREEN, INDIGO, ORANGE, PURPLE, SKY, VERMILION

WILD = 3  # times the range of all other values
FEWEST = 5  # points, among which one can be called wild
MOST_LABELS = 16  # of a heatmap's rows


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


PERCENT = (-3, 103)


class Line(NamedTuple):
    key: str  # in the rows
    label: str = ""
    colour: str = BLUE
    dashes: str = "-"


class Panel(NamedTuple):
    title: str
    unit: str
    lines: tuple[Line, ...]
    limits: tuple[float, float] | None = None  # by default, from 0 to what the data need

    def values(self, rows: Rows, key: str) -> np.ndarray:
        """NaN, and so a gap, where a value is undefined."""
        return np.array([row.get(key) for row in rows], float) * (
            100 if self.limits == PERCENT else 1
        )


def ray_panel(ray: str) -> Panel:
    # They share a legend with the accuracies, so they share no colour.
    styles = ((0.2, INDIGO, "-"), (0.6, PURPLE, "--"), (1.0, SKY, "-."))
    lines = tuple(Line(ray_name(ray, k), f"k = {k:g}", *style) for k, *style in styles)
    return Panel(f"Along {VECTORS[ray].title}", "Accuracy at x + kδ (%)", lines, PERCENT)


ACCURACY = Panel(
    "Accuracy",
    "Accuracy (%)",
    (
        Line("clean_accuracy", "Clean", BLACK, ":"),
        Line("fgsm_accuracy", "FGSM", BLUE, "--"),
        Line("training_attack_accuracy", "Training attack", GREEN, "-."),
        Line("pgd_accuracy", "PGD-10", ORANGE),
        Line("strong_attack_accuracy", "Robust", VERMILION),
    ),
    PERCENT,
)
DEEPFOOL_LENGTH = Panel("DF² length", "Mean L2 length", (Line("deepfool_length"),))
DEEPFOOL_STEPS = Panel("DF² steps", "Mean number of steps", (Line("deepfool_steps"),))
GRADIENT_LENGTH = Panel("Input gradient", "Mean L2 length", (Line("gradient_length"),))
ALIGNMENT = Panel(
    "Gradient alignment",
    "Mean cosine",
    (
        Line("gradient_alignment", "Random point"),
        Line("pert_align", "Attacked point", ORANGE, "--"),
    ),
)
DISTORTION = Panel("Distortion", "Distorted images (%)", (Line("distortion"),), PERCENT)
TRAINING_LOSS = Panel("Training loss", "Mean loss", (Line("train_loss"),))
PERTURBATION_LENGTH = Panel(
    "Length",
    "Mean L2 length",
    (
        Line("perturbation_length", "In training"),
        Line("attack_length", "On the sample", ORANGE, "--"),
    ),
)
PERTURBATION_COSINES = Panel(
    "Direction",
    "Mean cosine",
    (
        Line("attack_sign_cosine", "With the gradient's sign"),
        Line("attack_start_cosine", "With its start", ORANGE, "--"),
    ),
)
LOSS_GAP = Panel("Loss gap", "Attacked − clean (nats)", (Line("loss_gap"),))
DIVERSITY = Panel("Diversity", "1 − cosine of two draws", (Line("diversity"),), (-0.03, 1.03))
ABNORMAL = Panel("Abnormal examples", "Share in training", (Line("abnormal_share"),))
PARTICIPATION = Panel("Participation ratio", "(‖g‖₁ / ‖g‖₂)²", (Line("participation_ratio"),))


def draw_heatmap(axes: Axes, title: str, names: Sequence[str], rows: Rows, x: str) -> None:
    """A row for each of the names, which are `title[member]`."""
    values = np.array([[row.get(name) for row in rows] for name in names], float)
    times = np.array([row[x] for row in rows])
    edges = [times[0] - 0.5, *(times[1:] + times[:-1]) / 2, times[-1] + 0.5]
    mesh = axes.pcolormesh(edges, np.arange(len(names) + 1) - 0.5, values, rasterized=True)
    axes.figure.colorbar(mesh, ax=axes)
    ticks = range(0, len(names), -(-len(names) // MOST_LABELS))
    axes.set_yticks(ticks, [names[tick][len(title) + 1 : -1][-24:] for tick in ticks], size=6)
    axes.set(title=textwrap.fill(title, 28), xlabel=x.capitalize(), ylim=(len(names) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.grid(False)


def draw_panel(axes: Axes, panel: Panel, rows: Rows, x: str = "epoch") -> None:
    for line in _lines_to_draw(panel, rows):
        draw_line(axes, panel, rows, line, x)
    label_panel(axes, panel, x)


def draw_line(axes: Axes, panel: Panel, rows: Rows, line: Line, x: str = "epoch") -> None:
    values = panel.values(rows, line.key)
    defined = np.pad(np.isfinite(values), 1)
    alone = defined[1:-1] & ~defined[:-2] & ~defined[2:]  # a line cannot show these
    marked = alone | (len(rows) <= 30)
    axes.plot(
        [row[x] for row in rows],
        values,
        label=line.label,
        color=line.colour,
        linestyle=line.dashes,
        linewidth=1.3 if len(rows) <= 100 else 0.9,
        marker="o" if marked.any() else "",
        markevery=list(marked),
    )


def label_panel(axes: Axes, panel: Panel, x: str = "epoch") -> None:
    """Call it after the lines are drawn, since it fixes the limits."""
    axes.set(title=panel.title, xlabel=x.capitalize(), ylabel=panel.unit)
    axes.xaxis.set_major_locator(
        MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
    )
    drawn = _drawn([axes])
    if not drawn.size:
        axes.text(0.5, 0.5, "Not defined", ha="center", color="grey", transform=axes.transAxes)
        axes.set_yticks([])
    elif panel.limits and drawn.max() <= panel.limits[1]:
        axes.set_ylim(panel.limits)
    else:
        low, high = min(drawn.min(), 0), max(drawn.max(), 0)
        margin = 0.04 * (high - low or 1)
        axes.set_ylim(low - margin, high + 2 * margin)
        tame([axes])


def fit_together(axes: Sequence[Axes]) -> None:
    """One scale for accuracies that may differ by only a few points."""
    drawn = _drawn(axes)
    for each in axes if drawn.size else ():
        margin = 1 + 0.03 * np.ptp(drawn)
        each.set_ylim(drawn.min() - margin, drawn.max() + margin)


def mark_episodes(axes: Axes, episodes: Sequence[Episode], last_epoch: int) -> None:
    """Shades the epochs that were measured as collapsed, and marks each onset."""
    for episode in episodes:
        end = last_epoch if episode.recovery_epoch is None else episode.recovery_epoch - 1
        start = episode.collapse_epoch
        # A tint would change what a heatmap's colours say, so that gets a bar above it.
        style: dict[str, Any] = {"ymin": 1, "ymax": 1.03, "clip_on": False}
        style = style if axes.collections else {"alpha": 0.1}
        axes.axvspan(start - 0.5, end + 0.5, color=VERMILION, lw=0, label="Collapsed", **style)
        axes.axvline(episode.onset_epoch, color="grey", lw=0.8, ls=(0, (4, 3)), label="Onset")


def legend_entries(axes: Iterable[Axes]) -> dict[str, Any]:
    """Keyword arguments for a legend that names each label once."""
    entries = {
        label: handle
        for each in axes
        for handle, label in zip(*each.get_legend_handles_labels(), strict=True)
    }
    return {"handles": list(entries.values()), "labels": list(entries)}


def table(panels: Iterable[Panel], rows: Rows) -> list[dict[str, Any]]:
    """The numbers behind the panels, as they stand in the rows."""
    keys = ["epoch", "step", *(line.key for panel in panels for line in panel.lines)]
    return [{key: row.get(key) for key in keys} for row in rows]


def _drawn(axes: Sequence[Axes]) -> np.ndarray:
    values = np.concatenate([[], *(np.asarray(line.get_ydata()) for a in axes for line in a.lines)])
    return values[np.isfinite(values)]


def _lines_to_draw(panel: Panel, rows: Rows) -> list[Line]:
    lines = [line for line in panel.lines if np.isfinite(panel.values(rows, line.key)).any()]
    if all(row.get("training_attack_accuracy") == row.get("fgsm_accuracy") for row in rows):
        return [line for line in lines if line.key != "training_attack_accuracy"]
    return lines
