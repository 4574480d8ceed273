"""The host's part in a search: it queues passes, and looks at the pool once in so many.

It queues them one by one because an XLA loop would compile the model anew for each search.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from co_jax.errors import UserError
from co_jax.evaluation import passes, pool
from co_jax.evaluation.batching import Batching
from co_jax.evaluation.host_models import Hosted
from co_jax.evaluation.ledger import Book, Ledger
from co_jax.evaluation.passes import Trials
from co_jax.evaluation.searches.search import Objective, Radius, Search, cycle_of
from co_jax.hardware import Precision
from co_jax.types import Array, Classifier, PyTree

# The most passes from one settling to the next. A broken image keeps its row until then, but each
# costs a fast search a float32 pass, and a CPU a third of a small model's pass.
LONG_PERIOD, SHORT_PERIOD = 101, 3


@dataclasses.dataclass(frozen=True)
class Subject:
    """The model and the images under attack. The first three are on the devices."""

    classifier: Classifier | Hosted
    images: Array
    radius: Radius
    labels: np.ndarray
    batching: Batching
    ledger: Ledger

    def trials(self, indices: np.ndarray, images: np.ndarray) -> Trials:
        """A first, untargeted one on each."""
        zeros = np.zeros_like(indices)
        return self.batching.split(
            Trials._make([images, self.labels[indices], zeros, indices, zeros])
        )

    def probe(
        self,
        points: Array,
        trials: Trials,
        objective: Objective = Objective.MARGIN,
        uses_gradient: bool = False,
        precision: Precision = "float32",
    ) -> passes.Probe:
        settings = np.int32(objective), self.radius, uses_gradient, precision
        return passes.probe(self.classifier, points, trials, *settings)


class Look(NamedTuple):
    """Progress since the last look, counted in single images through the model."""

    made: int
    in_flight: int  # made so far by trials that have yet to end


def period_of(search: Search, longest: int) -> int:
    """Periods of equal length, so that a trial's last is nearly full.

    They are whole cycles, so that every row needs the same kind of pass.
    """
    cycle = len(cycle_of(search))
    cycles = math.ceil((search.steps + 1) / cycle)
    return cycle * math.ceil(cycles / math.ceil(cycles / math.ceil(longest / cycle)))


def search_looks(
    subject: Subject,
    search: Search,
    precision: Precision,
    key: Array,
    chosen: np.ndarray,
    book: Book,
) -> Iterator[Look]:
    """Attacks the `chosen` images and fills in the `book`, yielding after each look at the pool.

    It skips the trials that the book already holds, which is how it resumes.
    """
    waiting = book.waiting(chosen, search.restarts)
    if not waiting.any():
        return
    batching, is_fast = subject.batching, precision != "float32"
    period = period_of(search, LONG_PERIOD if is_fast or batching.on_accelerator else SHORT_PERIOD)
    periods_per_trial = math.ceil((search.steps + 1) / period)
    given = subject.labels, subject.ledger.rivals.copy(), key, np.int32(search.steps)
    labels, rivals, key, last_step, kept = batching.replicate(
        (*given, np.int32(subject.ledger.kept))
    )
    targets, radius = pool.Targets(subject.images, labels, rivals), subject.radius

    advance = functools.partial(pool.advance, search, batching, is_fast)

    left, in_flight = int(waiting.sum()), 0
    width = batching.width_for(left)
    rows, records = pool.empty(waiting, subject.images.shape[1:], width)
    rows, searching = batching.split((rows, pool.unstarted(search, key, rows, radius)))
    rows, records = pool.settle(batching, rows, batching.replicate(records), targets, last_step)
    while left:
        periods_left, catches = math.ceil(left / width) * periods_per_trial, []
        for _ in range(min(math.ceil(batching.passes_per_look / period), periods_left)):
            searching = pool.start(search, batching, rows, searching, key, radius)
            for asked in itertools.islice(itertools.cycle(cycle_of(search)), period):
                found = subject.probe(searching.states.point, rows.trials, *asked, precision)
                rows, searching = advance(rows, searching, found, radius)
            if is_fast:  # only this float32 pass decides whether an image is broken
                rows = pool.judged(rows, subject.probe(searching.closest, rows.trials).verdicts)
            catches.append(pool.caught(rows, searching, kept))
            rows, records = pool.settle(batching, rows, records, targets, last_step)

        indices, points = zip(*catches, strict=True)
        seen, live, steps, indices = jax.device_get((records, rows.live, rows.steps, indices))
        _write_down(search, seen, book, subject.ledger, zip(indices, points, strict=True))
        before, in_flight = in_flight, int(steps[live].sum())
        left, made = int(seen.waiting.sum() + live.sum()), int(seen.passes) + in_flight - before
        del seen  # on a CPU it shares the records' memory, which could then not be donated
        records = records._replace(passes=batching.replicate(np.int32(0)))
        # Where every trial ends within a period, a narrower batch would not repay its compilation.
        if left and periods_per_trial > 1 and batching.width_holding(left) < width:
            width = batching.width_holding(left)
            staying = np.argsort(~live, kind="stable")[:width]
            rows, searching = batching.split(take_rows((rows, searching), staying))
        yield Look(made, in_flight)


def _write_down(
    search: Search,
    records: pool.Records,
    book: Book,
    ledger: Ledger,
    catches: Iterable[tuple[np.ndarray, Array]],
) -> None:
    found = records.findings
    if np.any(found.strayed):
        raise UserError(
            f"{search} left the ball or the pixel range. Use `ball.clip` on its points."
        )
    for indices, points in catches:
        if (indices >= 0).any():  # only then are the points fetched
            ledger.keep(indices[indices >= 0], np.asarray(points)[indices >= 0])
    book.broken[:] |= found.wrong
    book.survived[:] |= records.survived
    np.fmax(book.margins, found.margin, out=book.margins)
    ledger.nan_logits[:] |= found.nan_logits
    ledger.nan_gradient[:] |= found.nan_gradient


def take_rows(batch: PyTree, kept: np.ndarray) -> PyTree:
    return jax.tree.map(lambda column: column[kept], jax.device_get(batch))
