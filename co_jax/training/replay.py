"""Replays a stretch of a run, measuring batch by batch, and checks that it is the same run."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from co_jax import devices, geometry
from co_jax.collapse import Episode
from co_jax.data import Dataset
from co_jax.errors import require
from co_jax.geometry.series import Replay, choose_vector
from co_jax.options.user_code import find_measurement
from co_jax.progress import Progress
from co_jax.runs.checkpoints import digest
from co_jax.runs.history import Row
from co_jax.runs.run import Run
from co_jax.training.forks import replaying, state_at
from co_jax.training.monitor import Monitor
from co_jax.training.pipeline import Pipeline
from co_jax.training.step import TrainingState
from co_jax.types import Measurement

NOT_KEPT = ("monitor_seconds", "measurement_seconds")


def steepest_fall(rows: Sequence[Row], episode: Episode) -> int:
    """The epoch in which PGD-10's accuracy, which a replay measures, fell most.

    Where gradients are masked, that comes well after the strong attack's fall.
    """
    falls = {
        row["epoch"]: previous["pgd_accuracy"] - row["pgd_accuracy"]
        for previous, row in itertools.pairwise(rows)
        if episode.onset_epoch < row["epoch"] < (episode.recovery_epoch or math.inf)
    }
    return max(falls, key=falls.__getitem__, default=episode.collapse_epoch)


def stretch(run: Run, start: int | None, end: int | None, whole: bool = False) -> tuple[int, int]:
    """By default the `whole` run, or the last collapse from its onset through most of its fall."""
    first, last = run.first_epoch, run.epoch_of("final")
    if whole:
        start, end = first if start is None else start, last if end is None else end
    elif start is None and end is None:
        detector = run.history().detector
        episodes = detector.episodes
        require(
            episodes,
            f"{run.path} has no collapse. Name a stretch with `start` and `end`, "
            f"from {first} to {last}.",
        )
        start = episodes[-1].onset_epoch
        steepest = steepest_fall(run.metrics(), episodes[-1])
        end = min(max(detector.end_of_fall(episodes[-1]), steepest), last)
    elif start is None:
        start = (end or 0) - 1
    end = start + 1 if end is None else end
    require(
        first <= start < end <= last,
        f"Cannot replay epochs {start} to {end}. Give `start` below `end`, from {first} to {last}.",
    )
    return start, end


def zoom(
    run: Run,
    dataset: Dataset,
    start: int,
    end: int,
    *,
    every: int = 1,
    examples: int = 128,
    frames: int = 25,
    image: int | None = None,
    vector: str | None = None,
    measurements: Sequence[str | Measurement] = (),
    progress: Progress | None = None,
) -> Replay:
    """Replays from after epoch `start` to after epoch `end`. It writes nothing."""
    progress, config = progress or Progress(), run.config()
    vector, second_vector = choose_vector(vector, lambda: config.bound_method.attack, config.norm)
    count, dataset = len(dataset.test_labels), run.shown(dataset)
    require(0 <= (image or 0) < count, f"`image` must be from 0 to {count - 1}, not {image}.")

    trainer = replaying(run, dataset)
    own = list(map(find_measurement, measurements))
    monitor = Monitor(trainer, examples, max(1, examples // 4), quick=True, measurements=own)
    first, last = start * run.steps_per_epoch, end * run.steps_per_epoch
    # Epochs' ends are always visited: that is where the original's weights are known.
    steps = sorted({*range(first, last, every), *range(first, last + 1, run.steps_per_epoch)})
    frame_steps = {steps[round(place)] for place in np.linspace(0, len(steps) - 1, frames)}
    rows: list[Row] = []
    classifiers, exact = {}, True
    logged = {row["step"]: row["weights_sha256"] for row in run.metrics()}

    def read(previous: int, step: int, state: TrainingState, measured: Row) -> None:
        nonlocal exact
        row = {"step": step, "epoch": step / run.steps_per_epoch}
        row |= {name: value for name, value in measured.items() if name not in NOT_KEPT}
        if step > previous:
            row |= trainer.statistics(jax.device_get(trainer.step_log(state)), previous, step)
        rows.append(row)
        if step in logged:
            exact &= digest(state.variables) == logged[step]
        if step in frame_steps:
            classifiers[step] = trainer.program.network.classifier(jax.device_get(state.variables))
        progress.advanced(step - first)

    devices.compile_side_by_side(trainer.lowered(with_init=False), monitor.lowered())
    state = state_at(run, first, trainer)
    progress.started(0, last - first)
    with Pipeline() as pipeline:
        for previous, step in itertools.pairwise([first, *steps]):
            state = trainer.advance(state.without_totals(), previous, step)
            still = trainer.copy(state)._replace(average=None)
            queued = len(pipeline)
            monitor.queue(pipeline, still, functools.partial(read, previous, step, still))
            pipeline.read(leave=len(pipeline) - queued)
        pipeline.read()

    progress.note(f"Drawing {len(classifiers)} cross-sections.")
    ends = [classifiers[first], classifiers[last]]
    choice, tests = "", (dataset.test_images, dataset.test_labels)
    if image is None:
        # The report's "before" is the most robust frame, as a replay may begin untrained.
        framed = [row for row in rows if row["step"] in classifiers]
        best = max(framed[:-1], key=lambda row: row["pgd_accuracy"])["step"]
        pair = classifiers[best], classifiers[last]
        image, choice = geometry.choose_image(pair, *tests, config.epsilon, second_vector)
    subject = dataset.test_images[image], dataset.test_labels[image], config.epsilon, second_vector
    series = geometry.section_series(classifiers.values(), ends, *subject)
    sections = dict(zip(classifiers, series, strict=True))
    return Replay(start, end, every, exact, image, rows, sections, vector, choice)
