"""The loss around one image, before and after."""

from collections.abc import Mapping

import numpy as np

from co_jax.geometry.surfaces import SURFACE_STEPS, LossSurface
from co_jax.plots.style import VERMILION, Chart, new_figure


def surface_chart(surfaces: Mapping[int, LossSurface], image: int) -> Chart:
    """`surfaces` are by epoch. Each has its own scale, as a collapse may flatten or steepen it."""
    figure, axes = new_figure(1, len(surfaces), height=2.8, width=0.4 + 3.3 * len(surfaces))
    numbers = []
    for each, (epoch, surface) in zip(axes, surfaces.items(), strict=True):
        loss, is_right, odds = map(np.asarray, surface)
        mesh = each.pcolormesh(SURFACE_STEPS, SURFACE_STEPS, odds, rasterized=True)
        figure.colorbar(mesh, ax=each, label="Log-odds against the label")
        down, across = (SURFACE_STEPS[indices] for indices in np.nonzero(~is_right))
        each.plot(across, down, "x", color=VERMILION, ms=3, mew=0.8)
        each.plot(0, 0, "o", ms=4, color="black", markerfacecolor="white")
        each.set(
            title=f"Epoch {epoch}", xlabel="Along FGSM (ε)", ylabel="Along a random direction (ε)"
        )
        each.grid(False)
        numbers += [
            {"epoch": epoch, "along_fgsm": SURFACE_STEPS[j], "along_random": SURFACE_STEPS[i]}
            | {"loss": float(value), "log_odds": float(odds[i, j]), "right": int(is_right[i, j])}
            for (i, j), value in np.ndenumerate(loss)
        ]
    caption = (
        f"Around test image {image}, which is the dot. The log-odds rise with the cross-entropy, "
        "but do not go flat where the model is sure. Crosses are misclassified. Off the two axes "
        "the steps add up, so the corners lie outside the ball."
    )
    return Chart("loss_surface", "The loss surface", caption, figure, numbers)
