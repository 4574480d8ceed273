"""`co_jax.zoom`, `diagnose`, `report` and `export`: what is done with a run that exists."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from co_jax import devices, interop
from co_jax.api.arguments import front_door, listed, opened
from co_jax.diagnosis.record import FILE, Diagnosis, save_diagnosis
from co_jax.errors import require
from co_jax.geometry.sections import RESOLUTION
from co_jax.geometry.series import Replay
from co_jax.options.user_code import find_measurement
from co_jax.progress import Progress
from co_jax.runs.card import CARD, results_of, write_card
from co_jax.runs.notes import notes_on
from co_jax.runs.replays import save_replay
from co_jax.runs.run import Run
from co_jax.storage.files import local_path
from co_jax.training import replay
from co_jax.training.console import Bar
from co_jax.types import Measurement

RunOrFolder = Run | str | Path
MOST_RESOLUTION = 1024


class Report(NamedTuple):
    path: Path
    text: str

    def __fspath__(self) -> str:
        return str(self.path)


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and value >= least


@front_door
def zoom(
    run: RunOrFolder,
    start: int | None = None,
    end: int | None = None,
    *,
    every: int | str = 1,
    examples: int = 128,
    frames: int = 25,
    image: int | None = None,
    vector: str | None = None,
    measurements: Sequence[str | Measurement] = (),
    data: Any = None,
    progress: bool = True,
    **own: Any,
) -> Replay:
    """Replays a stretch of a run batch by batch, by default its collapse, and saves what it finds.

    Args:
        run: The run, or its folder.
        start: Begin after this many epochs.
        end: End after this many.
        every: Measure every so many batches; or `"epoch"`, through the whole run.
        examples: The images for accuracies. Geometry uses a quarter of them.
        frames: The cross-sections to draw.
        image: The index of their test image.
        vector: Their second vector: `training`, `fgsm` or `df_inf_1`.
        measurements: As for `train`.
        data: The data, if it is not where the run found it.
        progress: Whether to show a bar.
        **own: With a folder, `method`, `model`, `optimizer` and `edited_code` as for `Run.open`.

    Returns:
        The replay: its `rows` of measurements, whether it was `exact`, and the `folder` that
        `report` draws it from.
    """
    require(
        every == "epoch" or _is_count(every, 1),
        f"`every` cannot be {every!r}. Give a number of batches, or epoch.",
    )
    require(
        _is_count(examples, 1) and _is_count(frames, 2),
        "Give at least 1 for `examples`, and 2 for `frames`.",
    )
    run, source = opened(run, data, **own)
    run = run.snapshot()
    start, end = replay.stretch(run, start, end, whole=every == "epoch")
    require(os.access(run.path, os.W_OK), f"{run.path} is not writable. Zoom on a copy of it.")
    dataset = run.dataset(source)
    with contextlib.closing(Bar() if progress else Progress()) as shown:
        shown.note(f"Replaying epochs {start} to {end} on {devices.describe()}.")
        found = replay.zoom(
            run,
            dataset,
            start,
            end,
            every=run.steps_per_epoch if every == "epoch" else int(every),
            examples=examples,
            frames=frames,
            image=image,
            vector=vector,
            measurements=listed(measurements),
            progress=shown,
        )
    return dataclasses.replace(found, folder=save_replay(run.path, found))


@front_door
def diagnose(
    run: RunOrFolder,
    before: str | int | None = None,
    after: str | int | None = None,
    *,
    examples: int = 500,
    measurements: Sequence[str | Measurement] = (),
    report: bool = True,
    data: Any = None,
    progress: bool = True,
    **own: Any,
) -> Diagnosis:
    """Says where and why a run lost its robustness, and saves that as `diagnosis.json`.

    Args:
        run: The run, or its folder.
        before: `best`, `final`, `averaged` or a kept epoch; by default the last collapse's onset.
        after: Likewise; by default the first kept epoch after that fall, or else the final one.
        examples: The most images to use. They are held-out ones, or else training images.
        measurements: As for `train`. They run on every kept checkpoint.
        report: Whether to draw the run's report anew, which opens with the diagnosis.
        data: The data, if it is not where the run found it.
        progress: Whether to say how far it is.
        **own: With a folder, `method`, `model` and `edited_code` as for `Run.open`.

    Returns:
        The `Diagnosis`.
    """
    from co_jax.diagnosis import checkpoints  # it imports SciPy's statistics

    require(_is_count(examples, 2), "Give at least 2 for `examples`.")
    own_measurements = [*map(find_measurement, listed(measurements))]
    run, source = opened(run, data, **own)
    pair = checkpoints.choose_pair(run.snapshot(), before, after)
    require(os.access(run.path, os.W_OK), f"{run.path} is not writable. Diagnose a copy of it.")
    dataset, note = run.dataset(source), (Bar() if progress else Progress()).note
    still = run.snapshot(*pair, choose=Run.kept_epochs if own_measurements else None)
    note(f"Comparing epochs {' and '.join(map(str, pair))} on {devices.describe()}.")
    found = checkpoints.diagnose(still, dataset, pair, examples, own_measurements, note)
    found = save_diagnosis(run.path, found)
    note(f"The diagnosis is in {run.address}/{FILE}.")
    if report:
        from co_jax.plots.report import write_report  # it imports Matplotlib

        write_report([dataclasses.replace(run, given_data=dataset)], progress=note)
        note(f"The report is {run.address}/report.html.")
    return found


@front_door
def report(
    run: RunOrFolder | Sequence[RunOrFolder],
    output: str | Path | None = None,
    *,
    image: int | None = None,
    vector: str | None = None,
    resolution: int | None = None,
    data: Any = None,
    progress: bool = True,
    **own: Any,
) -> Report:
    """Writes a run's figures as PNG, PDF and CSV, and `report.html`, which works offline.

    Args:
        run: A run or its folder; a list of them, to overlay the others on the first; or a sweep's
            folder, for its studies' tables and figures.
        output: The folder to write in; by default the first run's.
        image: The index of the test image to cut through.
        vector: The cross-sections' second vector: `training`, `fgsm` or `df_inf_1`.
        resolution: The points along each side of a cross-section; 128 unless given.
        data: The data, if it is not where the run found it.
        progress: Whether to say how far it is.
        **own: With a folder, `method`, `model`, `optimizer` and `edited_code` as for `Run.open`.

    Returns:
        Its `path`, and as `text` the run's verdict or the studies' tables.
    """
    from co_jax.plots.report import snapshot_for_report, write_report  # it imports Matplotlib
    from co_jax.studies.folder import Folder

    runs = [run] if isinstance(run, RunOrFolder) else list(run)
    require(runs, "Name a run with `workdir=RUN`.")
    if any(not isinstance(each, Run) and Folder.at(each).has_studies for each in runs):
        require(len(runs) == 1, "A sweep's folder cannot be overlaid. Give it alone.")
        for_a_run = {"image": image, "vector": vector, "resolution": resolution, "data": data}
        for name, value in (for_a_run | own).items():
            require(value is None, f"`{name}` is for one run. Name one in the sweep's runs/.")
        return _report_studies(Folder.at(str(runs[0])), output)
    resolution = RESOLUTION if resolution is None else resolution
    require(
        _is_count(resolution, 2) and resolution <= MOST_RESOLUTION,
        f"`resolution` must be from 2 to {MOST_RESOLUTION:,}, not {resolution}.",
    )
    first, source = opened(runs[0], data, **own)
    shown = [snapshot_for_report(first), *(opened(each)[0] for each in runs[1:])]
    note = (Bar() if progress else Progress()).note
    path = write_report(
        shown, output, image=image, vector=vector, resolution=resolution, data=source, progress=note
    )
    return Report(path, shown[0].summary()["verdict"])


def _report_studies(folder: Any, output: str | Path | None) -> Report:
    from co_jax.studies.report import layout, tables
    from co_jax.studies.report.folder_files import write_results
    from co_jax.studies.results import read_results

    page = write_results(folder, local_path(output) if output else None, redraw=True)
    sheets = (tables.make_sheet(read_results(folder, plan)) for plan in folder.plans())
    return Report(page, "\n".join(map(layout.to_text, sheets)))


@front_door
def export(
    run: RunOrFolder,
    output: str | Path,
    checkpoint: str | int = "best",
    *,
    progress: bool = True,
    **own: Any,
) -> list[Path]:
    """Writes a run's model for PyTorch: its weights, a module that loads them, and a model card.

    Args:
        run: The run, or its folder.
        output: The folder for `model.py`, `model.safetensors` and the card, `README.md`. Nothing in
            it is replaced but a card that no one has edited.
        checkpoint: `best`, `final`, `averaged` or a kept epoch.
        progress: Whether to say which epoch it was, and what a reader must know of the run.
        **own: With a folder, `model` and `edited_code` as for `Run.open`.

    Returns:
        The files that it wrote.
    """
    folder, run = local_path(output), opened(run, **own)[0].snapshot(checkpoint)
    classifier = run.classifier(checkpoint)
    paths = interop.export(classifier.network, classifier.variables, run.data.image_shape, folder)
    shown = Bar() if progress else Progress()
    for note in notes_on(run, with_best=checkpoint == "best"):
        shown.note(note)
    needs_jax = any(path.suffix == ".stablehlo" for path in paths)
    if card := write_card(run, checkpoint, folder, needs_jax):
        paths.append(card)
    else:
        shown.note(f"There is no new model card, as {folder / CARD} is yours. Move it to get one.")
    if not results_of(run, checkpoint):
        shown.note("The card has no accuracies. Evaluate this checkpoint, and export it again.")
    shown.note(f"Exported epoch {run.epoch_of(checkpoint)}. In PyTorch, call model.load().")
    return paths
