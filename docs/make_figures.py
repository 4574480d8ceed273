"""Draws the manual's figures from the records in results/."""

from pathlib import Path

from co_jax.options.presets import METHOD_TITLES
from co_jax.plots.curves import overlay_chart
from co_jax.plots.style import paper_style, render
from co_jax.runs.history import read_rows

DOCS = Path(__file__).parent
RECORDS = DOCS.parent / "results" / "cifar10"


def main() -> None:
    runs = {
        METHOD_TITLES[method]: read_rows(RECORDS / f"sprint_small_16_{method}" / "metrics.jsonl")
        for method in ("fgsm", "rs_fgsm_wo_proj")
    }
    with paper_style():
        image = render(overlay_chart(runs).figure, "png")
    (DOCS / "images" / "cifar_overlay.png").write_bytes(image)


if __name__ == "__main__":
    main()
