"""Self-contained HTML pages, and the slider that moves a cross-section through time."""

import base64
import io
from typing import Any

import jinja2
import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image

from co_jax.geometry.series import VECTORS, Film
from co_jax.plots import curves, sections
from co_jax.plots.sections import Palette
from co_jax.plots.style import render

SIDE = 400  # of the cross-section, in the units of its SVG


def render_page(template: str, **values: Any) -> str:
    """Fills a file of `templates/`. Every value is escaped; `| png` makes bytes an address."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("co_jax.plots"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["png"] = _png_address
    return environment.get_template(template).render(values)


def slider(film: Film, palette: Palette) -> dict[str, Any]:
    """What the template needs, with every position worked out, so that its script only copies."""
    figure, axes = curves.timeline(film.rows, film.clock)
    timeline = render(figure, "png")
    to_figure = axes.transData + figure.transFigure.inverted()
    first = film.frames[0].section
    low, high = sections.extent(first)

    def place(coordinate: float) -> float:
        return round(SIDE * (float(np.clip(coordinate, low, high)) - low) / (high - low), 2)

    frames = [
        {
            "title": title,
            "readout": film.accuracies_at(time),
            "remarks": "; ".join(sections.remarks(section)),
            "picture": _png_address(_png(palette.paint(section))),
            "deepfool": [place(section.deepfool[0]), SIDE - place(section.deepfool[1])],
            "attack": [place(section.attack[0]), SIDE - place(section.attack[1])],
            "cursor": round(100 * float(to_figure.transform((time, 0))[0]), 2),
        }
        for time, title, section in film.frames
    ]
    ticks = np.round(MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(low, high), 9)
    return {
        "frames": frames,
        "side": SIDE,
        "origin": place(0),
        "ticks": [(place(tick), f"{tick + 0:g}") for tick in ticks if low <= tick <= high],
        "axis_labels": sections.AXIS_LABELS,
        "classes": palette.legend([frame.section for frame in film.frames]),
        "arrows": [
            ("attack", VECTORS[film.vector].title, sections.ATTACK_COLOUR),
            ("deepfool", "DF²", sections.DEEPFOOL_COLOUR),
        ],
        "timeline": timeline,
        "cursor_top": 100 * (1 - axes.get_position().y1),
        "cursor_bottom": 100 * figure.axes[-1].get_position().y0,
        "image": film.image,
        "choice": film.choice,
        "is_replay": film.clock == "step",
    }


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


def _png_address(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
