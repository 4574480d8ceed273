"""A study's figures. Published values are hollow and black, so that none passes for ours."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from co_jax import collapse
from co_jax.evaluation.names import title_of
from co_jax.metrics import with_robust_accuracy
from co_jax.plots import curves, panels
from co_jax.plots.panels import PERCENT, Line, Panel, tame_shared
from co_jax.plots.style import BLACK, BLUE, COLOURS, DASHES, VERMILION, Chart, new_figure
from co_jax.radii import format_epsilon
from co_jax.runs.replays import load_replays
from co_jax.studies.folder import Folder
from co_jax.studies.report.printed import WARNED, label_of
from co_jax.studies.report.tables import series
from co_jax.studies.results import BROKEN, Group, Results, mean_and_deviation
from co_jax.studies.study import CHOSEN_BY_NAME, RADIUS

CURVES = {
    panel.lines[0].key: panel
    for panel in (
        Panel("", "PGD-10 accuracy (%)", (Line("pgd_accuracy"),), PERCENT),
        Panel("", "Robust accuracy (%)", (Line("strong_attack_accuracy"),), PERCENT),
        Panel("", "Training attack (%)", (Line("training_attack_accuracy"),), PERCENT),
        Panel("", "Perturbation's L2 length", (Line("perturbation_length"),)),
        Panel("", "Cosine with gradient's sign", (Line("attack_sign_cosine"),)),
        Panel("", "Cosine with the start", (Line("attack_start_cosine"),)),
        panels.DIVERSITY._replace(title="", unit="Diversity"),
        panels.LOSS_GAP._replace(title="", unit="Loss gap (nats)"),
    )
}
# Where the outcomes without an epoch go, as shares of the run's length.
BAND, BANDS = 0.34, {"robust": 1.24, "never_robust": -0.2, "learned_nothing": -0.54, BROKEN: -0.88}
MARKERS = "osD^vP"
FAINT: dict[str, Any] = {"markerfacecolor": "white", "lw": 0.9}
HOLLOW: dict[str, Any] = {"color": BLACK, "markerfacecolor": "none", "ms": 6, "lw": 0.7, "mew": 0.7}


def study_charts(folder: Folder, results: Results) -> Iterator[Chart]:
    """Those that there are numbers for yet."""
    study = results.study
    if any(group.done for group in results.groups):
        if study.axis:
            yield sweep_chart(results)
        if not study.axis or any(_is_off_axis(results, group) for group in results.groups):
            yield accuracy_chart(results)
        if study.ranked:
            yield cost_chart(results)
        if study.axis and "perturbation_length" in study.curves:
            yield length_chart(results)
    if any(outcome.metrics for outcome in results.outcomes):
        if study.curves:
            yield curves_chart(results)
        if study.replays:
            yield side_by_side_chart(results)
            yield from replay_charts(folder, results)


def _is_off_axis(results: Results, group: Group) -> bool:
    """Whether the sweep's figure lacks it, or lacks its published values."""
    return bool(group.case.published) or (results.study.axis != RADIUS and group.case.x is None)


def accuracy_chart(results: Results) -> Chart:
    groups, checkpoints = results.groups, results.study.checkpoints
    if results.study.axis:  # the sweep's own figure has the rest
        groups = [group for group in groups if _is_off_axis(results, group)]
    height = 0.9 + len(groups) * (0.16 + 0.07 * len(checkpoints))
    figure, axes = new_figure(1, len(results.measures), height, sharey=True)
    numbers, whose = [], "Ours, " * any(group.case.published for group in groups)
    for each, measure in zip(axes, results.measures, strict=True):
        for (row, group), (index, checkpoint) in itertools.product(
            enumerate(groups), enumerate(checkpoints)
        ):
            y = row + 0.36 * (index - (len(checkpoints) - 1) / 2)
            values = group.percentages(checkpoint, measure)
            mean, deviation = mean_and_deviation(values)
            colour = VERMILION if checkpoint == "final" else BLUE
            style: dict[str, Any] = {"color": colour, "marker": MARKERS[index], "ms": 4, "ls": ""}
            each.errorbar(mean, y, xerr=deviation, label=f"{whose}{checkpoint}", **style)
            each.plot(values, [y] * len(values), "|", color=colour, ms=6, alpha=0.6)
            paper, paper_deviation = _published(group, checkpoint, measure)
            if not math.isnan(paper):
                label, hollow = f"Paper, {checkpoint}", style | HOLLOW
                each.errorbar(paper, y, xerr=paper_deviation, label=label, **hollow)
            numbers.append(
                _names(group)
                | {"checkpoint": checkpoint, "measure": measure, "seeds": len(values)}
                | _percent(mean=mean, deviation=deviation, paper=paper)
            )
        each.set(xlabel=f"{title_of(measure)} (%)", ylim=(len(groups) - 0.5, -0.5))
        each.set_xlim(*np.clip(each.get_xlim(), *PERCENT))
        each.grid(False, axis="y")
        for row in range(0, len(groups), 2):
            each.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", lw=0, zorder=0)
    axes[0].set_yticks(range(len(groups)), [_marked_label(results, group) for group in groups])
    figure.legend(**panels.legend_entries(axes), loc="outside lower center", ncols=4)
    caption = "Mean and standard deviation over the finished seeds, with a tick for each."
    return Chart("accuracy", "Accuracy", caption, figure, numbers)


def sweep_chart(results: Results) -> Chart:
    study, lines = results.study, series(results)
    fixed = list(dict.fromkeys(key[1] for key in lines))
    styles = _method_styles(results)
    columns = len(study.checkpoints) + 1
    figure, axes = new_figure(len(fixed), columns, 0.6 + 2.0 * len(fixed), sharex=True)
    scale, label = _axis(results)
    epochs = max(task.settings["epochs"] for task in results.plan.unique_tasks)
    numbers = []
    for (method, at), points in lines.items():
        *by_checkpoint, when = axes[fixed.index(at) * columns :][:columns]
        x, style = [scale * place for place, _ in points], styles[method]
        for each, checkpoint in zip(by_checkpoint, study.checkpoints, strict=True):
            for measure, dashes in (("clean", ":"), (results.measures[-1], "-")):
                spreads = [
                    mean_and_deviation(g.percentages(checkpoint, measure)) for _, g in points
                ]
                means, deviations = np.transpose(spreads)
                look = style | (FAINT if measure == "clean" else {})
                each.errorbar(x, means, deviations, ls=dashes, **look)
                for at_x, mean, (_, group) in zip(x, means, points, strict=True):
                    _mark_if(measure != "clean" and group.warnings(checkpoint), each, at_x, mean)
                numbers += [
                    _names(group)
                    | {"checkpoint": checkpoint, "measure": measure}
                    | _percent(mean=mean, deviation=deviation)
                    | {"outcomes": " ".join(f"{o.collapse_epoch or o.fate}" for o in group.judged)}
                    for (_, group), (mean, deviation) in zip(points, spreads, strict=True)
                ]
            title = ", ".join(filter(None, [f"{checkpoint.capitalize()} model", at]))
            each.set(title=title, xlabel=label, ylabel="Accuracy (%)", ylim=PERCENT)
        offset = 0.8 * ((list(styles).index(method) + 0.5) / len(styles) - 0.5)  # within a band
        for place, (_, group) in zip(x, points, strict=True):
            heights = [
                outcome.collapse_epoch or epochs * (BANDS[str(outcome.fate)] + BAND * offset)
                for outcome in group.judged
            ]
            when.plot([place] * len(heights), heights, ls="", **style)
        if (limit := _published_limit(results, points)) is not None:
            when.axvline(scale * limit, color=style["color"], lw=0.8, ls="--")
        _label_outcomes(when, epochs, any(each.fate == BROKEN for each in results.outcomes))
        when.set_xlabel(label)
    for each in axes:
        each.tick_params(labelbottom=True)
    key = {f" {method}": Line2D([], [], **style) for method, style in styles.items()}
    key[title_of(results.measures[-1])] = Line2D([], [], color="grey")
    key["Clean"] = Line2D([], [], color="grey", ls=":")
    if any(_published_limit(results, points) is not None for points in lines.values()):
        key["Paper's last without collapse"] = Line2D([], [], color="grey", ls="--", lw=0.8)
    figure.legend(key.values(), key, loc="outside lower center", ncols=4)
    caption = "Mean and standard deviation over the finished seeds; on the right, a mark for each."
    return Chart("sweep", "Along the sweep", caption, figure, numbers)


def _label_outcomes(axes: Axes, epochs: int, has_broken: bool) -> None:
    bands = {fate: height for fate, height in BANDS.items() if has_broken or fate != BROKEN}
    ticks = [t for t in MaxNLocator(3, integer=True).tick_values(0, epochs) if 0 < t <= epochs]
    labels = {tick: f"collapsed in {tick:g}" for tick in ticks}
    for fate, height in bands.items():
        labels[height * epochs] = fate.replace("_", " ")
        edges = (epochs * (height + side * 0.45 * BAND) for side in (-1, 1))
        axes.axhspan(*edges, color="#f3f3f3", lw=0, zorder=0)
    axes.set_yticks(list(labels), labels.values())
    limits = epochs * (min(bands.values()) - BAND / 2), epochs * (max(bands.values()) + BAND / 2)
    axes.set(title="Outcome", ylim=limits)


def length_chart(results: Results) -> Chart:
    lines, styles, measure = series(results), _method_styles(results), results.measures[1]
    fixed = list(dict.fromkeys(key[1] for key in lines))
    figure, axes = new_figure(1, len(fixed), 2.7, width=1.0 + 3.0 * min(len(fixed), 2), sharey=True)
    numbers = []
    for (method, at), points in lines.items():
        each = axes[fixed.index(at)]
        for group in (group for _, group in points if group.done):
            rows = [row for outcome in group.done for row in outcome.metrics]
            length = float(np.mean([row["perturbation_length"] for row in rows]))
            accuracy = float(np.mean(group.percentages("final", measure)))
            each.plot(length, accuracy, ls="", label=f" {method}", **styles[method])
            _mark_if(group.warnings("final"), each, length, accuracy)
            numbers.append(_names(group) | {"length": length} | _percent(**{measure: accuracy}))
        each.set(title=at, xlabel="Mean L2 length in training", ylim=PERCENT)
    axes[0].set_ylabel(f"Final {title_of(measure)} (%)")
    figure.legend(**panels.legend_entries(axes), loc="outside lower center", ncols=3)
    caption = "A mark for each step size. If length alone decided, all would lie on one curve."
    return Chart("length", "Robustness against the perturbation's length", caption, figure, numbers)


def curves_chart(results: Results) -> Chart:
    study = results.study
    shown = [CURVES[key] for key in study.curves]
    scale, label = _axis(results)
    columns: dict[str, list[tuple[Group, Line]]] = {}
    has_bar = False
    if study.axis:
        lines = series(results)
        places = sorted({scale * place for points in lines.values() for place, _ in points})
        has_bar = len(places) > len(COLOURS)
        viridis = ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0, 0.9, 256)))
        colours = ScalarMappable(Normalize(min(places), max(places)), viridis)

        def look_at(place: float, group: Group) -> Line:
            if has_bar:
                return Line("", "", colours.to_rgba(scale * place))  # type: ignore[arg-type]
            index, radius = places.index(scale * place), f"ε = {format_epsilon(group.epsilon)}"
            name = radius if study.axis == RADIUS else f" {label} = {place:g}"
            return Line("", name, COLOURS[index], DASHES[index % len(DASHES)])

        for key, points in lines.items():
            columns["\n".join(filter(None, key))] = [(g, look_at(at, g)) for at, g in points]
    else:
        names = list(dict.fromkeys(label_of(results, group, False) for group in results.groups))
        for group in results.groups:
            index = names.index(label_of(results, group, False))
            look = COLOURS[index % len(COLOURS)], DASHES[index % len(DASHES)]
            title = f"ε = {format_epsilon(group.epsilon)}"
            columns.setdefault(title, []).append((group, Line("", f" {names[index]}", *look)))

    is_single = len(columns) == 1  # then its panels stand side by side
    rows, across = (1, len(shown)) if is_single else (len(shown), len(columns))
    height, width = 0.8 + 1.75 * rows, max(7.0 if across > 1 else 4.5, 1.3 * across)
    sharey = False if is_single else "row"
    figure, axes = new_figure(rows, across, height, width, sharex=True, sharey=sharey)
    for each, (panel, (title, members)) in zip(
        axes, itertools.product(shown, columns.items()), strict=True
    ):
        for group, line in members:
            for outcome in group.outcomes:
                history = with_robust_accuracy(outcome.metrics)
                panels.draw_line(each, panel, history, line._replace(key=panel.lines[0].key))
                for x, y in np.asarray(each.lines[-1].get_xydata())[-1:]:
                    _mark_if(any(outcome.warnings.values()), each, x, y)
        each.set(xlabel="Epoch", ylabel=panel.unit)
        _fix_if_percent(each, panel)
        each.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        if is_single or panel is shown[0]:
            parts = re.split(", |\n", title)  # a column is too narrow for them side by side
            each.set_title((", " if is_single else "\n").join(parts), fontsize=8)
        if not is_single:
            each.label_outer()
    tame_shared(axes)
    if has_bar:
        figure.colorbar(colours, ax=axes, label=label, pad=0.02, aspect=15 * rows)
    else:
        figure.legend(**panels.legend_entries(axes), loc="outside lower center", ncols=3)
    figure.align_ylabels()
    caption = "A line for each run, from its monitor."
    return Chart("curves", "During training", caption, figure, _histories(results, shown))


def cost_chart(results: Results) -> Chart:
    checkpoint, measure = results.study.checkpoints[0], results.measures[-1]
    groups = [group for group in results.groups if group.done]
    radii = list(dict.fromkeys(group.epsilon for group in groups))
    names = dict.fromkeys(label_of(results, group, False) for group in groups)
    looks = dict(zip(names, itertools.cycle(itertools.product(MARKERS, COLOURS))))
    figure, axes = new_figure(1, len(radii), max(3.2, 0.15 * len(names)), sharex=True)
    numbers, key, is_ranked = [], {}, results.is_ranked
    for each, radius in zip(axes, radii, strict=True):
        points = []
        for group in (group for group in groups if group.epsilon == radius):
            mean, deviation = mean_and_deviation(group.percentages(checkpoint, measure))
            seconds, _ = mean_and_deviation(group.seconds())
            marker, colour = looks[name := label_of(results, group, False)]
            each.errorbar(seconds, mean, deviation, color=colour, lw=0.7)
            (key[name],) = each.plot(seconds, mean, ls="", marker=marker, color=colour, ms=5)
            _mark_if(group.warnings(checkpoint), each, seconds, mean)
            points.append((seconds, mean))
            spread = _percent(mean=mean, deviation=deviation)
            numbers.append(_names(group) | {"training_seconds": seconds} | spread)
        if is_ranked:
            times, accuracies = np.array(sorted(points)).T
            unbeaten = np.maximum.accumulate(accuracies)  # by any faster run
            each.step(times, unbeaten, where="post", color="grey", lw=0.8, zorder=1)
        each.set(title=f"ε = {format_epsilon(radius)}", xlabel="Training time (s)")
    axes[0].set(xlim=(0, None), ylabel=f"{title_of(measure)}, {checkpoint} model (%)")
    ranks = (f"{rank}." * (is_ranked and len(radii) == 1) for rank in itertools.count(1))
    labels = [f"{rank} {name}" for rank, name in zip(ranks, key, strict=False)]
    figure.legend(key.values(), labels, loc="outside right lower", labelspacing=0.35)
    caption = "Mean and standard deviation over the finished seeds."
    caption += " The line is the most that any method reaches within a given time." * is_ranked
    return Chart("cost", "Robustness against training time", caption, figure, numbers)


def side_by_side_chart(results: Results) -> Chart:
    shown = (
        *(panels.ACCURACY, panels.DEEPFOOL_LENGTH, panels.DEEPFOOL_STEPS, panels.GRADIENT_LENGTH),
        *(panels.ray_panel("fgsm"), panels.ray_panel("df_inf_1")),
    )
    count = len(results.groups)
    figure, axes = new_figure(len(shown), count, 8.4, sharex=True, sharey="row")
    for each, (panel, group) in zip(axes, itertools.product(shown, results.groups), strict=True):
        rows = group.outcomes[0].metrics
        for line in panel.lines:
            panels.draw_line(each, panel, rows, line)
        if rows:
            panels.mark_episodes(each, collapse.episodes(rows), rows[-1]["epoch"])
        unit = " (%)" if panel.limits else ""
        each.set(xlabel="Epoch", ylabel=panel.title + unit)
        _fix_if_percent(each, panel)
        each.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        each.set_title(_marked_label(results, group) if panel is shown[0] else "")
        each.label_outer()
    tame_shared(axes)
    for first in axes[::count]:
        first.set_ylim(bottom=min(0, first.get_ylim()[0]))
    figure.align_ylabels()
    figure.legend(**panels.legend_entries(axes), loc="outside lower center", ncols=5)
    caption = "The first seed of each method. The last two rows are accuracy at x + kδ."
    return Chart("side_by_side", "Side by side", caption, figure, _histories(results, shown))


def replay_charts(folder: Folder, results: Results) -> Iterator[Chart]:
    for group in results.groups:
        task = group.outcomes[0].task
        for replay in load_replays(folder.runs / task.run)[-1:]:
            chart = curves.replay_chart(replay)
            for legend in chart.figure.legends:
                legend.set_loc("outside lower center")  # the top is for the study's warnings
            first = chart.figure.axes[0]
            first.set_title(first.get_title() + WARNED * bool(group.warnings()))
            title = f"{label_of(results, group)}: {chart.title[0].lower()}{chart.title[1:]}"
            yield dataclasses.replace(chart, name=f"replay_{task.run}", title=title)


def _fix_if_percent(axes: Axes, panel: Panel) -> None:
    """Other scales stay free, so that a shared one grows to hold every panel's lines."""
    if panel.limits == PERCENT:
        axes.set_ylim(PERCENT)


def _axis(results: Results) -> tuple[float, str]:
    """The factor and label of the study's axis: 255ths if the radii were given so."""
    if results.study.axis != RADIUS:
        return 1, results.study.axis or ""
    in_255ths = any("/" in format_epsilon(group.epsilon) for group in results.groups)
    return (255, f"{RADIUS} (255ths)") if in_255ths else (1, RADIUS)


def _method_styles(results: Results) -> dict[str, dict[str, Any]]:
    methods = dict.fromkeys(method for method, _ in series(results))
    looks = zip(methods, itertools.cycle(COLOURS), itertools.cycle(MARKERS))
    return {method: {"color": colour, "marker": mark, "ms": 3.5} for method, colour, mark in looks}


def _marked_label(results: Results, group: Group) -> str:
    return label_of(results, group) + WARNED * bool(group.warnings())


def _mark_if(is_warned: object, axes: Axes, x: float, y: float) -> None:
    if is_warned:
        mark = axes.annotate(WARNED, (x, y), (2, 2), textcoords="offset points", fontsize=7)
        mark.set_in_layout(False)


def _names(group: Group) -> dict[str, Any]:
    own = {name: value for name in CHOSEN_BY_NAME if (value := getattr(group.case, name))}
    return {
        "method": group.name,
        "epsilon": group.epsilon,
        **own,
        **group.case.settings,
        "warnings": " ".join(group.warnings()),
    }


def _percent(**values: float) -> dict[str, float | None]:
    return {f"{name}_percent": None if math.isnan(v) else v for name, v in values.items()}


def _published(group: Group, checkpoint: str, measure: str) -> tuple[float, float]:
    mean, _, deviation = group.case.published.get(checkpoint, {}).get(measure, "").partition("±")
    return float(mean or "nan"), float(deviation or "nan")


def _published_limit(results: Results, points: Sequence[tuple[float, Group]]) -> float | None:
    """The last place before the paper's collapse, if the axis is the paper's and shows both."""
    is_rescaled = any(group.case.epsilon != group.epsilon for _, group in points)
    if is_rescaled and results.study.axis == RADIUS:
        return None
    safe = [place for place, group in points if group.case.published_collapse is False]
    return max(safe) if safe and any(g.case.published_collapse for _, g in points) else None


def _histories(results: Results, shown: Sequence[Panel]) -> list[dict[str, Any]]:
    return [
        _names(group) | {"seed": outcome.task.settings["seed"]} | row
        for group in results.groups
        for outcome in group.outcomes
        for row in panels.table(shown, with_robust_accuracy(outcome.metrics))
    ]
