"""The look of every figure, and its files. Build and save figures inside `paper_style()`."""

import dataclasses
import io
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from co_jax.plots.tables import to_csv
from co_jax.storage.files import local_path
from co_jax.storage.outputs import Outputs

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PURPLE, SKY, BLACK = "#CC79A7", "#56B4E9", "#222222"
INDIGO = "#332288"  # Tol's, for a figure that needs an eighth
COLOURS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, BLACK)
DASHES = ("-", "--", "-.", ":")
PAGE_WIDTH = 7.0  # inches: both columns of a paper

_SETTINGS = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.3,
    "lines.markersize": 2.5,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "figure.dpi": 200,
    "savefig.dpi": 200,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a $ in a user's name is a dollar sign
}


@dataclasses.dataclass(frozen=True)
class Chart:
    """A figure with its numbers."""

    name: str  # of its files
    title: str
    caption: str
    figure: Figure
    rows: Sequence[Mapping[str, Any]]


def paper_style() -> AbstractContextManager[None]:
    """A context in which to build and save figures."""
    return matplotlib.style.context(["default", _SETTINGS])


def new_figure(
    rows: int, columns: int, height: float, width: float = PAGE_WIDTH, **sharing: Any
) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row. It needs no display, and leaves pyplot alone."""
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)


def render(figure: Figure, file_format: str) -> bytes:
    if layout := figure.get_layout_engine():
        # Laying out takes half the time, so do it once. `savefig` would draw all twice for it.
        layout.execute(figure)
        figure.set_layout_engine(None)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format)
    return buffer.getvalue()


def chart_paths(name: str, folder: Path) -> list[Path]:
    return [folder / f"{name}.{suffix}" for suffix in ("png", "pdf", "csv")]


def chart_files(chart: Chart, folder: Path) -> dict[Path, bytes]:
    contents = render(chart.figure, "png"), render(chart.figure, "pdf"), to_csv(chart.rows)
    return dict(zip(chart_paths(chart.name, folder), contents, strict=True))


def save_chart(chart: Chart, folder: Path) -> bytes:
    """Writes NAME.png, NAME.pdf and NAME.csv, and returns the PNG. It replaces only its own.

    Args:
        chart: The figure and its numbers.
        folder: Where they go.
    """
    files = chart_files(chart, local_path(folder))
    Outputs().write(files)
    return next(iter(files.values()))
