"""Diagnoses a run: chooses its two checkpoints and its images, and asks the questions."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from co_jax import devices, hardware
from co_jax.data import Dataset
from co_jax.data.batches import Examples, hold_out
from co_jax.diagnosis.probes import Probe
from co_jax.diagnosis.questions import Comparison
from co_jax.diagnosis.record import Diagnosis, Table
from co_jax.errors import require
from co_jax.geometry.series import choose_vector
from co_jax.runs.run import Run
from co_jax.training.user_measurements import SAMPLE, measure_own
from co_jax.types import Batch, Measurement

CPU_WIDTH = 16  # narrow, as the last steps of an attack have few images left


def choose_pair(run: Run, before: str | int | None, after: str | int | None) -> list[str | int]:
    """By default the last collapse's onset, and the first kept epoch with most of its fall over.

    The closer the two are, the better one's layers fit the other's.
    """
    kept, history = run.kept_epochs(), run.history()
    pgd = {row["epoch"]: row["pgd_accuracy"] for row in history.rows}
    for episode in history.detector.episodes[-1:]:
        during = [epoch for epoch in kept if episode.covers(epoch)]
        if episode.onset_epoch in kept and during:
            lowest = min(pgd[epoch] for epoch in during)
            low = lowest + max(pgd.get(episode.onset_epoch, 0) - lowest, 0) / 5
            before = episode.onset_epoch if before is None else before
            after = next(e for e in during if pgd[e] <= low) if after is None else after
    choices = f"It has kept the epochs {', '.join(map(str, kept)) or '(none yet)'}."
    require(
        before is not None,
        f"{run.address} has no collapse to diagnose. Name two checkpoints with `before` and "
        f"`after`. {choices}",
    )
    pair = [before or 0, "final" if after is None else after]
    require(
        len({(run.epoch_of(each), run.is_averaged(each)) for each in pair}) == 2,
        f"`before` and `after` are the same checkpoint. {choices}",
    )
    return pair


def diagnose(
    run: Run,
    dataset: Dataset,
    pair: Sequence[str | int],
    count: int,
    measurements: Sequence[Measurement],
    note: Callable[[str], None],
) -> Diagnosis:
    """On the held-out images, or on training images if there are none. It writes nothing."""
    settings, held = run.settings, run.settings["validation"]
    drawn = held or min(count, len(dataset.train_labels) - 1)
    examples = hold_out(dataset, drawn)[1].examples(count)
    rows = _measured(run, examples, measurements) if measurements else []
    models, count = [run.classifier(each) for each in pair], len(examples.labels)
    is_wide = hardware.is_accelerator()  # a response holds three passes' outputs
    width = hardware.widest_batch(models[1], run.data.image_shape) // 4 if is_wide else CPU_WIDTH
    batch = Batch(np.asarray(examples.pixels) / np.float32(255), *examples[1:])  # type: ignore[arg-type]
    attack = choose_vector(None, run.attack, settings["norm"])[1]
    probe = Probe(batch, settings["epsilon"], settings["norm"], attack, min(max(width, 1), count))
    comparison = Comparison(probe, models, run.data.class_names)
    fall, findings = comparison.ask(note)
    before, after = map(run.epoch_of, pair)
    names = [f"epoch {run.epoch_of(x)}" + " (averaged)" * run.is_averaged(x) for x in pair]
    sample = f"{count:,} {'held-out' if held else 'training'} images"
    overview = f"From {names[0]} to {names[1]}, on {sample}, {fall}"
    return Diagnosis(before, after, overview, findings, comparison.tables, rows)


def _measured(run: Run, examples: Examples, measurements: Sequence[Measurement]) -> Table:
    """At every kept checkpoint, with the key and the sample that training would give them."""
    settings, sample = run.settings, examples.first(SAMPLE)
    own = functools.partial(measure_own, measurements, len(sample.labels), (), settings["norm"])
    measure = jax.jit(own, compiler_options=devices.kernels(settings["deterministic"]))
    given = sample, np.uint32(settings["seed"]), np.float32(settings["epsilon"])
    return [
        {"epoch": epoch, "step": epoch * run.steps_per_epoch}
        | {name: float(value) for name, value in measure(run.classifier(epoch), *given).items()}
        for epoch in run.kept_epochs()
    ]
