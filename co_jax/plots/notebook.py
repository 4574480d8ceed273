"""What a notebook shows for a result: tables, notes and a figure."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from co_jax.metrics import Rows
from co_jax.plots import panels
from co_jax.plots.curves import accuracy_chart
from co_jax.plots.page import render_page
from co_jax.plots.style import BLUE, new_figure, paper_style, render
from co_jax.radii import describe_radius

Grid = Sequence[Sequence[str]]  # a header, and then rows


def display(
    title: str,
    tables: Sequence[Grid],
    notes: Sequence[str],
    draw: Callable[[], Figure] | None = None,
) -> str:
    with paper_style():
        picture = render(draw(), "png") if draw else None
    return render_page("notebook.html", title=title, tables=tables, notes=notes, picture=picture)


def accuracy_bars(accuracies: Mapping[str, float]) -> Figure:
    figure, (axes,) = new_figure(1, 1, height=0.6 + 0.25 * len(accuracies), width=5)
    bars = axes.barh(list(accuracies), [100 * each for each in accuracies.values()], color=BLUE)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(xlabel="Accuracy (%)", xlim=(0, 108))
    axes.invert_yaxis()
    axes.grid(False, axis="y")
    return figure


def display_run(settings: Mapping[str, Any], summary: Mapping[str, Any], rows: Rows) -> str:
    title = (
        f"{settings['method_name']} with {settings['model_name']} at "
        f"{describe_radius(settings['epsilon'], settings['norm'])}: "
        f"epoch {summary['epoch'] or 0} of {settings['epochs']}"
    )
    lines, by_epoch = panels.ACCURACY.lines, {row["epoch"]: row for row in rows}
    table = [["", "Epoch", *(line.label for line in lines)]]
    for name, epoch in (
        (("best", summary["best_epoch"]), ("latest", summary["epoch"])) if rows else ()
    ):
        values = (by_epoch[epoch].get(line.key) for line in lines)
        table.append([name, str(epoch), *("" if v is None else f"{v:.1%}" for v in values)])
    notes = [
        summary["verdict"],
        f"Accuracies are the monitor's, on {summary['selected_on']} images.",
    ]
    return display(title, [table], notes, (lambda: accuracy_chart(rows).figure) if rows else None)
