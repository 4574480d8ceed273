"""The training attack's grip by epoch, and what a guard did about it."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from co_jax import collapse
from co_jax.metrics import Rows
from co_jax.plots import panels
from co_jax.plots.panels import Line, Panel
from co_jax.plots.style import BLACK, BLUE, GREEN, SKY, Chart, new_figure

GRIP = Panel(
    "The training attack's grip",
    "Grip",
    (Line("grip", "Mean", BLUE), Line("lowest_grip", "Lowest", SKY, "--")),
)
COST = Panel("The guard's cost", "Passes over the method's", (Line("guard_cost", "", GREEN),))
MARKS = {"stepped_in": ("|", GREEN, "Stepped in"), "went_back": ("v", BLACK, "Went back")}
MARKS["gave_up"] = ("X", BLACK, "Gave up")


def grip_chart(rows: Rows) -> Chart:
    shown = (GRIP, COST) if "guard_cost" in rows[-1] else (GRIP,)
    figure, axes = new_figure(1, len(shown), height=2.7, width=min(7, 4.5 * len(shown)))
    for each, panel in zip(axes, shown, strict=True):
        panels.draw_panel(each, panel, rows)
        panels.mark_episodes(each, collapse.episodes(rows), rows[-1]["epoch"])
    mark_events(axes[:1], rows)
    figure.legend(**panels.legend_entries(axes), loc="outside lower center", ncols=6)
    caption = (
        "An audit attacks a training batch twice: with the training attack, and with a stronger "
        "one. The grip is 1 on a linear model, and falls towards 0 in a collapse."
    )
    return Chart("grip", "Audits", caption, figure, panels.table(shown, rows))


def mark_events(axes: Sequence[Axes], rows: Rows) -> None:
    """Along the bottom, each at its place within its epoch."""
    events = [event for row in rows for event in row.get("guard_events", ())]
    steps_per_epoch = rows[-1]["step"] / rows[-1]["epoch"]
    for action, (marker, colour, label) in MARKS.items():
        epochs = [each["step"] / steps_per_epoch for each in events if each["action"] == action]
        for each in axes if epochs else ():
            place = each.get_xaxis_transform()
            look = {"marker": marker, "color": colour, "ms": 7, "ls": "", "label": label}
            each.plot(epochs, [0.04] * len(epochs), transform=place, **look)  # type: ignore[arg-type]
