"""A transfer attack: PGD on another model, whose last point the model under attack sees once."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from co_jax.evaluation import pool
from co_jax.evaluation.driver import Look, Subject
from co_jax.evaluation.ledger import Book
from co_jax.evaluation.passes import REPEATABLE, Probe, Trials
from co_jax.evaluation.searches.search import Radius, Search
from co_jax.hardware import Precision
from co_jax.types import Array, PyTree

_start = jax.jit(pool.starts, compiler_options=REPEATABLE, static_argnums=0)


@functools.partial(jax.jit, compiler_options=REPEATABLE, static_argnums=0)
def _advance(
    search: Search, states: PyTree, trials: Trials, found: Probe, radius: Radius
) -> PyTree:
    return pool.updated(
        search, states, trials, np.zeros(len(trials.labels), np.int32), found, radius
    )


def transfer_looks(
    subject: Subject,
    source: Subject,
    search: Search,
    precision: Precision,
    key: Array,
    chosen: np.ndarray,
    book: Book,
) -> Iterator[Look]:
    """Unlike a search in the pool, it does not stop when the source is fooled."""
    waiting = np.flatnonzero(book.waiting(chosen, 1)[0]).astype(np.int32)
    width, images = source.batching.width_for(len(waiting)), np.asarray(subject.images)
    for first in range(0, len(waiting), width):
        rows = np.resize(waiting[first : first + width], width)
        trials = subject.trials(rows, images[rows])
        states = _start(search, key, trials, subject.radius)
        for _ in range(search.steps):
            found = source.probe(states.point, trials, search.objective, True, precision)
            states = _advance(search, states, trials, found, subject.radius)
        points, verdicts = jax.device_get(
            (states.point, subject.probe(states.point, trials).verdicts)
        )
        if not verdicts.allowed.all():
            raise RuntimeError(f"{search} left the ball or the pixel range.")
        book.broken[rows], book.survived[0, rows] = verdicts.wrong, ~verdicts.wrong
        book.margins[rows] = verdicts.margin
        subject.ledger.nan_logits[rows] |= verdicts.nan_logits
        subject.ledger.keep(rows[verdicts.wrong], points[verdicts.wrong])
        yield Look(min(width, len(waiting) - first) * (search.steps + 1), 0)
