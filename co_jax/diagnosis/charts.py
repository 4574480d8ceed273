"""A diagnosis's figures: one for each question."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from co_jax.diagnosis.record import Diagnosis, Table, decode_picture
from co_jax.plots import curves
from co_jax.plots.style import BLACK, BLUE, GREEN, VERMILION, Chart, new_figure

MOST_BARS = 20
COLOURS = {"before": BLUE, "after": VERMILION}


def diagnosis_charts(diagnosis: Diagnosis, rows: Table) -> Iterator[Chart]:
    """`rows` are the run's metrics, which say where it collapsed."""
    drawn = _layers, _channels, _examples, _frequencies, _label
    yield from (chart for draw in drawn if (chart := draw(diagnosis)))
    if diagnosis.measurements:
        yield from curves.own_charts(diagnosis.measurements, "own_diagnosed", rows)


def _percent(rows: Table, key: str) -> np.ndarray:
    return 100 * np.array([row.get(key) for row in rows], float)


def _numbers(diagnosis: Diagnosis, *names: str) -> list[dict[str, Any]]:
    return [
        {"table": name} | {key: value for key, value in row.items() if key != "picture"}
        for name in names
        for row in diagnosis.tables[name]
    ]


def _epochs(diagnosis: Diagnosis) -> dict[str, str]:
    return {time: f"Epoch {getattr(diagnosis, time)}" for time in COLOURS}


def _name_ticks(axes: Axes, names: Sequence[object]) -> None:
    is_long = sum(len(str(name).split("\n")[0]) + 1 for name in names) > 45
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    size = min(7, 140 / max(len(names), 1))
    axes.set_xticks(range(len(names)), [*map(str, names)], size=size, **(slant if is_long else {}))


def _bars(axes: Axes, diagnosis: Diagnosis, rows: Table, key: str, names: str) -> None:
    for shift, (time, epoch) in zip((-0.2, 0.2), _epochs(diagnosis).items(), strict=True):
        places, heights = np.arange(len(rows)) + shift, _percent(rows, f"{key}_{time}")
        axes.bar(places, heights, 0.4, color=COLOURS[time], label=epoch)
    _name_ticks(axes, [row[names] for row in rows])
    axes.margins(y=0.25)
    axes.legend(ncols=2)


def _edits(axes: Axes, diagnosis: Diagnosis, rows: Table, names: Sequence[object]) -> None:
    """The later model's accuracies after each edit, beside both models' own."""
    places, errors = range(len(rows)), _percent(rows, "robust_error")
    axes.plot(places, _percent(rows, "clean"), "o", color=BLACK, mfc="white", ms=4, label="Clean")
    axes.bar(places, _percent(rows, "robust"), 0.6, yerr=errors, color=GREEN, label="Robust")
    levels = _percent(diagnosis.tables["accuracy"], "robust")
    for level, (time, epoch) in zip(levels, _epochs(diagnosis).items(), strict=True):
        axes.axhline(level, color=COLOURS[time], ls="--", lw=0.9, label=f"{epoch}, robust")
    _name_ticks(axes, names)
    axes.margins(y=0.4)
    axes.set(ylabel="Accuracy (%)", ylim=(0, None))
    axes.set_yticks([tick for tick in axes.get_yticks() if tick <= min(100, axes.get_ylim()[1])])
    axes.legend(ncols=2, loc="upper center", columnspacing=1)


def _with_pictures(rows: Table, title: str) -> tuple[Any, list[Axes]]:
    """Two panels, above a strip of the pictures that the rows have."""
    shown = [row for row in rows if "picture" in row]
    figure, (whole,) = new_figure(1, 1, height=4.0 if shown else 2.9)
    whole.remove()
    parts: Any = figure.subfigures(2, height_ratios=[2.9, 1.1]) if shown else [figure]
    top, *strip = parts
    for each, row in zip(strip[0].subplots(1, 8) if shown else (), shown + [{}] * 8, strict=False):
        each.set_axis_off()
        if row:
            each.imshow(decode_picture(row["picture"]), interpolation="nearest")
            each.set_title(title.format(**row), size=7)
    return figure, list(top.subplots(1, 2))


def _layers(diagnosis: Diagnosis) -> Chart:
    rows = diagnosis.tables["layers"]
    figure, (left, right) = new_figure(1, 2, height=3.3)
    names = [row["layer"] for row in rows]
    for time, epoch in _epochs(diagnosis).items():
        for kind, style in {"attack": "o-", "noise": "o:"}.items():
            values = _percent(rows, f"{kind}_{time}")
            left.plot(values, style, color=COLOURS[time], label=f"{epoch}, {kind}")
    _name_ticks(left, names)
    left.set(title="Amplification", ylabel="Change of the output (%)", ylim=(0, None))
    left.legend()
    _edits(right, diagnosis, rows, names)
    right.set_title("With one layer's earlier weights")
    caption = (
        "Left: how far the training attack moves each layer's output, beside noise of its size. "
        "Right: the later model with one layer put back. Whiskers are one standard error."
    )
    numbers = _numbers(diagnosis, "layers", "accuracy")
    return Chart("diagnosis_layers", "Which layers?", caption, figure, numbers)


def _channels(diagnosis: Diagnosis) -> Chart | None:
    rows, removed = diagnosis.tables["channels"], diagnosis.tables["removed_channels"]
    if not rows:
        return None
    figure, (left, right) = _with_pictures(rows, "{layer:.12}\nfilter {channel}")
    layer = max(removed or rows, key=lambda row: row.get("robust", 0))["layer"]  # that helps most
    _bars(left, diagnosis, [r for r in rows if r["layer"] == layer][:12], "share", "channel")
    left.set(title=f"Channels of {layer}", ylabel="Share of the response (%)", xlabel="Channel")
    removed = [row for row in removed if row["layer"] == layer]
    names = [f"{r['removed']}\n{'other' if r['which'] == 'others' else 'top'}" for r in removed]
    _edits(right, diagnosis, removed, names)
    right.set(title="With channels removed", xlabel="Channels removed")
    caption = (
        "The channels that respond most to the training attack, and the later model without them "
        "or without as many others. Any pictures are the first layer's most responsive filters."
    )
    numbers = _numbers(diagnosis, "channels", "removed_channels")
    return Chart("diagnosis_channels", "Which channels?", caption, figure, numbers)


def _examples(diagnosis: Diagnosis) -> Chart:
    classes, abnormal = diagnosis.tables["classes"], diagnosis.tables["abnormal"]
    figure, (left, right) = _with_pictures(abnormal, "{class:.12}\nno. {position}")
    worst = sorted(classes, key=lambda row: row["robust_after"] - row["robust_before"])
    _bars(left, diagnosis, worst[:MOST_BARS], "robust", "class")
    left.set(title="The classes that fell most", ylabel="Robust accuracy (%)")
    most = sorted(classes, key=lambda row: -row["abnormal_after"])
    _bars(right, diagnosis, most[:MOST_BARS], "abnormal", "class")
    right.set(title="Abnormal examples", ylabel="Share of the class (%)", ylim=(0, None))
    caption = (
        "An example is abnormal if the training attack lowers its loss. Any pictures are the most "
        "abnormal, with their positions in the training data. The CSV file lists them all."
    )
    numbers = _numbers(diagnosis, "classes", "abnormal")
    return Chart("diagnosis_examples", "Which examples and classes?", caption, figure, numbers)


def _frequencies(diagnosis: Diagnosis) -> Chart:
    spectrum, filtered = diagnosis.tables["spectrum"], diagnosis.tables["low_pass"]
    figure, axes = new_figure(1, 3, height=2.6, width_ratios=[1, 1, 1.5])
    maps = np.array([_percent(spectrum, f"share_{time}") for time in COLOURS])
    highest = np.nanmax(maps, initial=1e-9)
    scale = LogNorm(highest / 1e3, highest, clip=True)
    for each, shares, epoch in zip(axes, maps, _epochs(diagnosis).values(), strict=False):
        mesh = each.imshow(shares.reshape(spectrum[-1]["vertical"] + 1, -1), norm=scale)
        each.set(title=epoch, xlabel="Half-waves across")
        each.grid(False)
    axes[0].set_ylabel("Half-waves down")
    figure.colorbar(
        mesh,
        ax=axes[:2],
        label="Share of the energy (%)",
        format="%g",
        location="bottom",
        aspect=40,
    )
    _edits(axes[2], diagnosis, filtered, [f"{row['kept']:.0%}" for row in filtered])
    axes[2].set(title="Behind a low-pass filter", xlabel="Frequencies kept along each side")
    caption = (
        "The cosine transform of the input gradient, and the later model behind a filter that the "
        "attack knows of."
    )
    numbers = _numbers(diagnosis, "low_pass", "spectrum")
    return Chart("diagnosis_frequencies", "Which frequencies?", caption, figure, numbers)


def _label(diagnosis: Diagnosis) -> Chart:
    rows = diagnosis.tables["label"]
    figure, (axes,) = new_figure(1, 1, height=2.2, width=4.5)
    alone = _percent(rows, "named_alone")
    axes.plot(alone, "_", color=BLACK, ms=40, label="Without the perturbation")
    _bars(axes, diagnosis, rows, "named", "carrier")
    axes.set_ylabel("Its class is named (%)")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), markerscale=0.3)
    caption = "How often an image's perturbation, added to another picture, gives away its class."
    title = "Has the perturbation become the label?"
    return Chart("diagnosis_label", title, caption, figure, _numbers(diagnosis, "label"))
