"""Tiny training runs, in this process."""

import os
import signal

from co_jax.progress import Progress
from co_jax.runs.run import Run
from co_jax.training import train
from co_jax.training.monitor import Monitor
from co_jax.training.pipeline import Pipeline
from tests import tiny

MODEL = "tests.tiny:Tiny"


class Watcher(Progress):
    """Keeps the notes, and sends this process SIGTERM once `stop_at` batches are done."""

    def __init__(self, stop_at=None):
        self.stop_at, self.notes = stop_at, []

    def advanced(self, step):
        if self.stop_at is not None and step >= self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def note(self, message):
        self.notes.append(message)


def trained(path, config=None, progress=None, **options):
    train(config or tiny.config(), path, progress, dataset=tiny.dataset(), **options)
    return Run.open(path, model=MODEL)


def monitored(trainer, state):
    rows = []
    with Pipeline() as pipeline:
        Monitor(trainer).queue(pipeline, state, rows.append)
        pipeline.read()
    return rows[0]


def script_pgd(monkeypatch, accuracies):
    """Makes the monitor report these PGD accuracies by epoch, and 60% for the others."""
    others = dict.fromkeys(["clean_accuracy", "fgsm_accuracy", "training_attack_accuracy"], 0.6)
    others |= {"monitored_images": 1000, "chance": 0.1}

    def queue(self, pipeline, state, reader, cancelled):
        def read(step, seconds):
            reader(others | {"pgd_accuracy": accuracies[step // 4 - 1]})

        pipeline.add(lambda: state.step, read)
        return True

    monkeypatch.setattr(Monitor, "queue", queue)


def results(run):
    """The metrics, less the times."""
    return [{k: v for k, v in row.items() if "seconds" not in k} for row in run.metrics()]


def keep_only(run, *steps):
    assert set(steps) <= set(run.checkpoints.steps())
    run.checkpoints.remove(set(run.checkpoints.steps()) - set(steps))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
