"""A run's figures and `report.html`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from co_jax import collapse
from co_jax.collapse import Rows
from co_jax.config import format_epsilon
from co_jax.errors import UserError, choose, require
from co_jax.files import write_atomically
from co_jax.geometry.sections import RESOLUTION
from co_jax.plots import curves, frames, page, sections
from co_jax.plots.style import Chart, paper_style, save_chart
from co_jax.runs.replays import Replay, load_replays
from co_jax.runs.run import Run


def write_report(
    runs: Sequence[Run],
    output: Path | str | None = None,
    *,
    image: int | None = None,
    vector: str | None = None,
    resolution: int = RESOLUTION,
    data: str | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Path:
    """Reports on the first run, with any others overlaid, and returns the page's path.

    `report.html` and `figures/` go into the folder `output`, by default the first run's.
    `image` is a test image's index, and `vector` the cross-sections' second vector.
    """
    require(runs, "Name a run with --workdir=RUN.")
    run = runs[0]
    folder = Path(output or run.path).expanduser()
    require(
        not folder.is_file() and folder.suffix != ".html",
        f"--output names the folder for report.html and figures/, not a file such as {folder}.",
    )
    if vector is not None:
        choose("vector", vector, frames.VECTOR_TITLES)
    named = _by_name(runs)
    histories = {name: each.metrics() for name, each in named.items()}
    (title, rows), *others = histories.items()
    replays = load_replays(run.path)
    notes = [*_run_notes(named), *_replay_notes(replays)]

    film = frames.film_from_replays(replays, rows, image, vector)
    try:
        film = film or frames.film_from_checkpoints(
            run, rows, data, image, vector, resolution, progress
        )
    except UserError as error:
        # The curves need no data, weights or user's code. Fail only if sections were asked for.
        if any(
            each is not None for each in (image, vector, data, run.named_method, run.named_model)
        ):
            raise
        notes.append(f"No cross-sections. {error}")
        progress(notes[-1])

    with paper_style():
        charts, slider = list(_curve_charts(rows, histories, replays)), None
        if film:
            palette = sections.Palette(film, run.data.class_names)
            charts.insert(1, sections.section_chart(film, palette))
            slider = page.slider(film, palette)
        pictures = [save_chart(chart, folder / "figures") for chart in charts]
    html = page.render_page(
        "run.html",
        title=title,
        description=_describe(run),
        verdict=collapse.verdict(rows),
        others={name: collapse.verdict(history) for name, history in others},
        notes=notes,
        slider=slider,
        charts=list(zip(charts, pictures, strict=True)),
    )
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "report.html", html)
    return folder / "report.html"


def _by_name(runs: Sequence[Run]) -> dict[str, Run]:
    """Named by as few of their last folders as tell them apart."""
    paths = {run.path.resolve(): run for run in runs}
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return {str(Path(*path.parts[-depth:])): run for path, run in paths.items()}


def _curve_charts(
    rows: Rows, histories: Mapping[str, Rows], replays: Sequence[Replay]
) -> Iterator[Chart]:
    if rows:
        yield curves.accuracy_chart(rows)
    if len(histories) > 1:
        yield curves.overlay_chart(histories)
    # Replays of one stretch differ only in their image and how often they measured.
    by_density = sorted(replays, key=lambda replay: len(replay.rows))
    stretches = {(replay.start_epoch, replay.end_epoch): replay for replay in by_density}
    yield from (curves.replay_chart(stretches[stretch]) for stretch in sorted(stretches))
    if any("gradient_length" in row for row in rows):
        yield curves.ray_chart(rows)
        yield curves.geometry_chart(rows)
    if any("attack_length" in row for row in rows):
        yield curves.perturbation_chart(rows)


def _describe(run: Run) -> str:
    settings = run.settings
    fork = f" Forked from another run at epoch {run.first_epoch}." if settings["fork"] else ""
    return (
        f"Method {settings['method_name']}, model {settings['model_name']}, data "
        f"{Path(settings['data']).name}, ε = {format_epsilon(settings['epsilon'])}, recipe "
        f"{settings['recipe']}, seed {settings['seed']}.{fork}"
    )


def _run_notes(named: dict[str, Run]) -> Iterator[str]:
    for name, run in named.items():
        subject, summary = "This run" if len(named) == 1 else name, run.summary()
        progress = f"epoch {summary['epoch'] or run.first_epoch} of {run.settings['epochs']}"
        if summary["status"] == "unfinished":
            yield f"{subject} is unfinished: it has reached {progress}."
        if summary["status"] == "stopped_on_collapse":
            yield f"{subject} was stopped on its collapse, at {progress}."
        if summary["selected_on"] == "test":
            yield (
                f"{subject} was monitored on test images, which also chose its best epoch, so "
                "that epoch's test accuracy is optimistic."
            )


def _replay_notes(replays: Sequence[Replay]) -> Iterator[str]:
    for start, end in sorted({(r.start_epoch, r.end_epoch) for r in replays if not r.exact}):
        yield (
            f"The replay from epoch {start} to {end} was not exact: it did not reach the "
            "original's weights, so it shows a similar run rather than this one."
        )
