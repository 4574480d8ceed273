"""A run's figures and `report.html`."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from co_jax.diagnosis.charts import diagnosis_charts
from co_jax.diagnosis.record import load_diagnosis
from co_jax.errors import UserError, choose, require
from co_jax.geometry.sections import RESOLUTION
from co_jax.geometry.series import VECTORS, Replay
from co_jax.guard.chart import grip_chart
from co_jax.guard.log import describe_event, with_lengths
from co_jax.metrics import Rows, own_names
from co_jax.plots import curves, page, sections
from co_jax.plots.adversarial import Pair, pairs_chart
from co_jax.plots.style import Chart, chart_files, chart_paths, paper_style
from co_jax.plots.surfaces import surface_chart
from co_jax.radii import describe_radius
from co_jax.runs import figure_data
from co_jax.runs.evaluations import load_evaluations
from co_jax.runs.figure_data import adversarial_pairs
from co_jax.runs.notes import notes_on
from co_jax.runs.replays import load_replays
from co_jax.runs.run import Run, Snapshot
from co_jax.storage.files import local_path
from co_jax.storage.outputs import Outputs

FIGURES = (
    "accuracy",
    "cross_sections",
    "loss_surface",
    "grip",
    "rays",
    "geometry",
    "perturbation",
)  # of a usual run


def snapshot_for_report(run: Run) -> Snapshot:
    """With the checkpoints that its cross-sections may need, if those can be read."""
    try:
        # With the final one, so that it starts again if that has gone since the rows were read.
        return run.snapshot("final", choose=lambda still: figure_data.choose_epochs(still)[1])
    except UserError:  # drawing the sections meets it again, and says so
        return run.snapshot()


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

    Args:
        runs: The runs.
        output: The folder for `report.html` and `figures/`; by default the first run's.
        image: The index of the test image to cut through.
        vector: The cross-sections' second vector: `training`, `fgsm` or `df_inf_1`.
        resolution: The points along each side of a cross-section.
        data: The data's name or path, if it has moved.
        progress: Is given lines that say how far it is.
    """
    require(runs, "Name a run with `workdir=RUN`.")
    run = snapshot_for_report(runs[0])
    folder = local_path(output or run.path)
    require(
        not folder.is_file() and folder.suffix != ".html",
        f"`output` names the folder for report.html and figures/, not a file such as {folder}.",
    )
    if vector is not None:
        choose("vector", vector, VECTORS)
    outputs = Outputs(renames=folder.resolve() == run.path.resolve())
    usual = (path for name in FIGURES for path in chart_paths(name, folder / "figures"))
    outputs.check([folder / "report.html", *usual])
    named = _by_name([run, *(each.snapshot() for each in runs[1:])])
    histories = {name: each.history().rows for name, each in named.items()}
    title, rows = next(iter(histories.items()))
    verdicts = {name: each.summary()["verdict"] for name, each in named.items()}
    replays, diagnosis = load_replays(run.path), load_diagnosis(run.path)
    subjects = {name if len(named) > 1 else "This run": each for name, each in named.items()}
    notes = [note for subject, each in subjects.items() for note in notes_on(each, subject)]
    notes += [note for subject, each in subjects.items() for note in _warnings(each, subject)]
    notes += _replay_notes(replays)

    film = figure_data.film_from_replays(replays, rows, image, vector)
    pairs: tuple[list[Pair], str] | None = None
    surfaces, dataset = {}, functools.cache(lambda: run.dataset(data))
    draw = functools.partial(chart_files, folder=folder / "figures")
    with paper_style():
        charts, slider = list(_curve_charts(rows, histories, replays)), None
        charts[1:1] = diagnosis_charts(diagnosis, rows) if diagnosis else []
        # The curves are drawn while the rest compiles and computes, which frees the interpreter.
        with ThreadPoolExecutor(max_workers=1) as painter:
            of_curves = painter.map(draw, charts)
            try:
                film = film or figure_data.film_from_checkpoints(
                    run, dataset, image, vector, resolution, progress
                )
                surfaces = figure_data.loss_surfaces(run, dataset(), film.image)
                pairs = adversarial_pairs(run, dataset())
            except UserError as error:
                # The curves need no data, weights or user's code. Fail only if sections were asked.
                asked = image, vector, data, run.named_method, run.named_model
                if film is None and any(each is not None for each in asked):
                    raise
                notes.append(f"No {'loss surface' if film else 'cross-sections'}. {error}")
                progress(notes[-1])
            done = {chart.name: each for chart, each in zip(charts, of_curves, strict=True)}
        if film:
            palette = sections.Palette(film, run.data.class_names)
            charts.insert(1, sections.section_chart(film, palette))
            charts[2:2] = [surface_chart(surfaces, film.image)] if surfaces else []
            slider = page.slider(film, palette)
        if pairs:
            charts.append(pairs_chart(*pairs))
        drawn = [done.get(chart.name) or draw(chart) for chart in charts]
    html = page.render_page(
        "run.html",
        title=title,
        description=_describe(run),
        verdict=verdicts.pop(title),
        others=verdicts,
        notes=notes,
        diagnosis=diagnosis,
        slider=slider,
        interventions=_interventions(run),
        charts=[
            (chart, next(iter(each.values()))) for chart, each in zip(charts, drawn, strict=True)
        ],
    )
    files = {path: content for each in drawn for path, content in each.items()}
    outputs.write(files | {folder / "report.html": html.encode()})
    return folder / "report.html"


def _by_name(runs: Sequence[Run]) -> dict[str, Run]:
    """Named by as few of their last folders as tell them apart."""
    paths: dict[Path, Run] = {}
    for run in runs:
        paths.setdefault(run.path.resolve(), run)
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
    if any(row.get("grip") is not None for row in rows):
        yield grip_chart(rows)
    # Replays of one stretch differ only in their image and how often they measured.
    by_density = sorted(replays, key=lambda replay: len(replay.rows))
    stretches = {(replay.start_epoch, replay.end_epoch): replay for replay in by_density}
    yield from (curves.replay_chart(stretches[stretch]) for stretch in sorted(stretches))
    if any("gradient_length" in row for row in rows):
        yield curves.ray_chart(rows)
        yield curves.geometry_chart(rows)
    if any("attack_length" in row for row in rows):
        yield curves.perturbation_chart(rows)
    yield from curves.own_charts(rows)
    if any(own_names(replay.rows) for replay in replays):
        yield curves.own_replay_chart(replays)


def _interventions(run: Run) -> list[tuple[int, int, str, int | None]]:
    """Each one's step, epoch, description and strong batches."""
    guard, steps = run.summary()["guard"], run.steps_per_epoch
    last = (run.summary()["epoch"] or 0) * steps
    return [
        (event["step"], math.ceil(event["step"] / steps), describe_event(event), batches)
        for event, batches in with_lengths(guard["events"] if guard else [], last)
    ]


def _describe(run: Run) -> str:
    settings = run.settings
    radius = describe_radius(settings["epsilon"], settings["norm"])
    guarded = " with a guard" * bool(settings["guard"])
    fork = f" Forked from another run at epoch {run.first_epoch}." if settings["fork"] else ""
    return (
        f"Method {settings['method_name']}{guarded}, model {settings['model_name']}, data "
        f"{Path(settings['data']).name}, {radius}, recipe "
        f"{settings['recipe']}, seed {settings['seed']}.{fork}"
    )


def _warnings(run: Run, subject: str) -> Iterator[str]:
    """The verdict is the monitor's, so what an evaluation found against it stands beside it."""
    own = run.settings["epsilon"], run.settings["norm"]
    for saved in load_evaluations(run.path):
        epoch, result = saved.origin.epoch, saved.result
        if (result.epsilon, result.norm) == own and result.warnings:
            yield (
                f"{subject} was evaluated at epoch {epoch}, with a worst case of "
                f"{result.worst_case:.1%}. {' '.join(result.warnings.values())}"
            )
            return


def _replay_notes(replays: Sequence[Replay]) -> Iterator[str]:
    for start, end in sorted({(r.start_epoch, r.end_epoch) for r in replays if not r.exact}):
        yield (
            f"The replay from epoch {start} to {end} was not exact: it did not reach the "
            "original's weights, so it shows a similar run rather than this one."
        )
