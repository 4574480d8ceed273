"""Cross-sections in colour: the true class green, and the others reds."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from co_jax.geometry import CrossSection
from co_jax.geometry.series import VECTORS, Film
from co_jax.plots.style import Chart, new_figure

# The green is bluish and lighter than every red, so that it stands out without colour vision.
TRUE_COLOUR = "#bfeedd"
WRONG_COLOURS = ("#d6453d", "#f59a62", "#8c1d2f", "#e07a9f", "#a85a24", "#4f1420")
OTHER_COLOUR = "#9c8585"
DEEPFOOL_COLOUR, ATTACK_COLOUR = "#000000", "#0050c8"
AXIS_LABELS = ("Along DF² (L2 distance)", "Orthogonal to DF² (L2 distance)")


class Palette:
    """Gives each class one colour throughout a film."""

    def __init__(self, film: Film, class_names: Sequence[str]) -> None:
        self.label, self.class_names = film.frames[0].section.label, class_names
        areas: Counter[int] = Counter()
        for frame in film.frames:
            areas.update(frame.section.classes.ravel().tolist())
        wrong = [index for index, _ in areas.most_common() if index != self.label]
        self.colours = {self.label: TRUE_COLOUR} | dict(zip(wrong, WRONG_COLOURS, strict=False))

    def paint(self, section: CrossSection) -> np.ndarray:
        """RGBA bytes, with the top row first."""
        colours = [self.colours.get(index, OTHER_COLOUR) for index in range(len(self.class_names))]
        return np.round(255 * to_rgba_array(colours)).astype(np.uint8)[section.classes[::-1]]

    def legend(self, sections: Sequence[CrossSection]) -> list[tuple[str, str]]:
        """The name and colour of each class that the sections show."""
        shown = {self.label, *np.unique([section.classes for section in sections]).tolist()}
        entries = [
            (
                f"{'True class' if index == self.label else 'Class'} {self.class_names[index]}",
                colour,
            )
            for index, colour in self.colours.items()
            if index in shown
        ]
        return entries + [("Other classes", OTHER_COLOUR)] * bool(shown - set(self.colours))


def extent(section: CrossSection) -> tuple[float, float]:
    """The window's outer edges, since each point is the centre of its cell."""
    low, high = section.window
    half_cell = (high - low) / (len(section.classes) - 1) / 2
    return low - half_cell, high + half_cell


def remarks(section: CrossSection) -> list[str]:
    """What makes a section unlike the usual one."""
    found = {
        "x is misclassified": section.prediction != section.label,
        "the vectors span no plane": not section.spanned,
        "DF² ends outside the window": section.deepfool[0] > section.window.high,
    }
    return [remark for remark, applies in found.items() if applies]


def section_chart(film: Film, palette: Palette) -> Chart:
    frames = film.before_and_after
    figure, axes = new_figure(1, len(frames), height=3.2, width=1.6 + 2.7 * len(frames))
    numbers = []
    for each, (time, title, section) in zip(axes, frames, strict=True):
        _draw(each, section, palette)
        details = [film.accuracies_at(time), *remarks(section)]
        each.set_title(title, pad=6 + 9 * len(details))
        each.annotate(
            "\n".join(details),
            (0.5, 1.02),
            xycoords="axes fraction",
            ha="center",
            va="bottom",
            size=7,
        )
        coordinates = section.coordinates.round(6)
        points = [
            ("deepfool", *section.deepfool, None),
            (film.vector, *section.attack, None),
            *(
                ("grid", coordinates[column], coordinates[row], predicted)
                for (row, column), predicted in np.ndenumerate(section.classes)
            ),
        ]
        columns = (film.clock, "point", "along_deepfool", "orthogonal", "predicted_class")
        numbers += [dict(zip(columns, (time, *point), strict=True)) for point in points]

    classes = palette.legend([frame.section for frame in frames])
    handles = [
        *(Patch(color=colour, label=name) for name, colour in classes),
        Line2D([], [], ls="", marker="o", ms=4, c="black", mfc="white", label="Image x"),
        Line2D([], [], color=DEEPFOOL_COLOUR, label="DF²"),
        Line2D([], [], color=ATTACK_COLOUR, label=VECTORS[film.vector].title),
    ]
    figure.legend(handles=handles, loc="outside right center")
    caption = (
        f"The predicted class on the plane through test image {film.image} that holds both "
        f"perturbations. Each model has its own plane; the scale is the same. {film.choice}"
    )
    return Chart("cross_sections", "Cross-sections", caption, figure, numbers)


def _draw(axes: Axes, section: CrossSection, palette: Palette) -> None:
    edges = extent(section)
    axes.imshow(palette.paint(section), extent=(*edges, *edges), interpolation="none")
    outline = [withStroke(linewidth=2.6, foreground="white")]
    for tip, colour in ((section.attack, ATTACK_COLOUR), (section.deepfool, DEEPFOOL_COLOUR)):
        arrow = {"arrowstyle": "-|>", "color": colour, "lw": 1.3, "shrinkA": 0, "shrinkB": 0}
        end = np.clip(tip, *section.window)
        axes.annotate("", tuple(end), (0, 0), arrowprops=arrow | {"path_effects": outline})
    axes.plot(0, 0, marker="o", markersize=4, color="black", markerfacecolor="white", zorder=4)
    axes.set(xlabel=AXIS_LABELS[0], ylabel=AXIS_LABELS[1])
    axes.locator_params(nbins=6)
    axes.grid(False)
    axes.spines[:].set_visible(True)
