"""The results of every study in a sweep's folder, finished or not, as files and one page."""

import hashlib
import json
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from co_jax.plots.page import render_page
from co_jax.plots.style import Chart, chart_files, chart_paths, paper_style
from co_jax.plots.tables import to_csv
from co_jax.storage.files import try_lock
from co_jax.storage.outputs import Outputs, is_ours, withdraw
from co_jax.studies.folder import RESULTS, Folder
from co_jax.studies.report import layout, tables
from co_jax.studies.report.figures import study_charts
from co_jax.studies.report.latex import all_latex, printed_latex
from co_jax.studies.report.printed import explain_warnings
from co_jax.studies.results import Results, read_results

PIXELS_SHOWN = 0.7  # on the page, of a figure's own


def write_results(folder: Folder, output: Path | None = None, *, redraw: bool = False) -> Path:
    """Returns the page's path. A figure whose numbers are as before is kept, unless `redraw`."""
    output = output or folder.path
    plans = folder.plans()  # a damaged one must leave no new folder behind
    outputs = Outputs(renames=output.resolve() == folder.path.resolve())
    printed = [f"tables/{plan.study.name}.tex" for plan in plans]
    outputs.check(output / name for name in [*RESULTS, *printed])
    output.mkdir(parents=True, exist_ok=True)
    # Two sweeps that end together take turns, so the later one's results are those that stay.
    while True:
        with try_lock(output / ".report.lock", output) as is_ours_now:
            if is_ours_now:
                folder.refresh()
                return _write(folder, output, redraw, outputs)
        time.sleep(0.1)


def _write(folder: Folder, output: Path, redraw: bool, outputs: Outputs) -> Path:
    every = [read_results(folder, plan) for plan in folder.plans()]
    sheets = [tables.make_sheet(results) for results in every]
    studies = [
        {
            "name": results.study.name,
            "sheet": sheet,
            "figures": [
                *_figures(
                    folder, results, output / "figures" / results.study.name, redraw, outputs
                ),
                *_cross_sections(folder, results),
            ],
            "outcomes": results.outcomes,
            "reported": [
                each.task.run
                for each in results.outcomes
                if output == folder.path and (folder.runs / each.task.run / "report.html").exists()
            ],
        }
        for results, sheet in zip(every, sheets, strict=True)
    ]
    title = folder.path.resolve().name
    texts = {
        "results.md": "\n".join(map(layout.to_markdown, sheets)),
        "results.tex": all_latex(sheets),
        "report.html": render_page("study.html", title=title, studies=studies, charts=[]),
    }
    for results, sheet in zip(every, sheets, strict=True):
        texts[f"tables/{results.study.name}.tex"] = printed_latex(sheet)
    numbers = to_csv([row for results in every for row in results.rows()])
    files = {output / name: text.encode() for name, text in texts.items()}
    outputs.write({output / "results.csv": numbers} | files)
    return output / "report.html"


def _figures(
    folder: Folder, results: Results, place: Path, redraw: bool, outputs: Outputs
) -> list[dict[str, Any]]:
    """Drawing takes seconds, and a folder may hold a dozen studies that have not changed."""
    index = place / "index.json"
    before = json.loads(index.read_bytes()) if is_ours(index) else {"digest": None, "charts": []}
    replays = [str(path) for path in sorted(folder.runs.glob("*/zoom/*/replay.json"))]
    state = [
        results.plan.to_json(),
        list(results.rows()),
        [outcome.metrics for outcome in results.outcomes],
        replays if results.study.replays else None,
    ]
    digest = hashlib.sha256(json.dumps(state).encode()).hexdigest()
    charts = before["charts"]
    is_whole = all((place / f"{chart['name']}.png").exists() for chart in charts)
    if redraw or before["digest"] != digest or not is_whole:
        # One that is not drawn again would show an older plan.
        withdraw([index, *(path for chart in charts for path in chart_paths(chart["name"], place))])
        files: dict[Path, bytes] = {}
        charts = []
        with paper_style():
            for chart in study_charts(folder, results):
                files |= chart_files(_stamped(chart, results), place)
                charts.append({"name": chart.name, "title": chart.title, "caption": chart.caption})
        if charts:
            outputs.write(
                files | {index: json.dumps({"digest": digest, "charts": charts}).encode()}
            )
    return [_picture(place / f"{c['name']}.png", c["title"], c["caption"]) for c in charts]


def _stamped(chart: Chart, results: Results) -> Chart:
    """A figure travels without its table, so it carries the table's warnings in short."""
    done = sum(outcome.state == "done" for outcome in results.outcomes)
    stamps = ["Scaled down or changed: not the study's own setting."] * bool(results.plan.changes)
    if done < len(results.outcomes):
        stamps.append(f"Incomplete: {done} of {len(results.outcomes)} runs done.")
    stamps += filter(None, [explain_warnings(results.groups)])
    if stamps:
        text = textwrap.fill(" ".join(stamps), int(18 * chart.figure.get_figwidth()))
        chart.figure.suptitle(text, x=0.005, ha="left", fontsize=7, color="#8a5a00")
    return chart


def _cross_sections(folder: Folder, results: Results) -> Iterator[dict[str, Any]]:
    for group in results.groups if results.study.replays else ():
        path = folder.runs / group.outcomes[0].task.run / "figures" / "cross_sections.png"
        if path.exists():
            caption = "From the run's own report, which has a slider through time."
            yield _picture(path, f"{group.title}: cross-sections", caption)


def _picture(path: Path, title: str, caption: str) -> dict[str, Any]:
    with Image.open(path) as image:
        width = round(PIXELS_SHOWN * image.width)
    return {"title": title, "caption": caption, "png": path.read_bytes(), "width": width}
