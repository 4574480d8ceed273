"""The host's part: it readies a model, and queues the passes of the clean images and each attack.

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

from co_jax import devices, hardware
from co_jax.errors import UserError, require
from co_jax.evaluation import inputs, passes, pool
from co_jax.evaluation.batching import Batching
from co_jax.evaluation.external_models import ExternalModel
from co_jax.evaluation.inputs import check_classifier, count_classes
from co_jax.evaluation.ledger import USUAL_RESTARTS, Ledger, Outcomes
from co_jax.evaluation.passes import REPEATABLE, Probe, Trials, Verdicts
from co_jax.evaluation.searches.search import Objective, Radius, Search, cycle_of
from co_jax.hardware import Precision
from co_jax.ops.images import joined
from co_jax.types import Array, Classifier, PyTree

# The most passes from one settling to the next. A broken image keeps its row until then, but each
# costs a fast search a float32 pass, and a CPU a third of a small model's pass.
LONG_PERIOD, SHORT_PERIOD = 101, 3
CHECK_WIDTH = 4  # where batches hold one image, whose dependence on others would not show
_start = jax.jit(pool.starts, compiler_options=REPEATABLE, static_argnums=0)


@dataclasses.dataclass(frozen=True)
class Victim:
    """The model and the images under attack. The first three are on the devices."""

    classifier: Classifier | ExternalModel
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
        live: Array | None = None,
    ) -> passes.Probe:
        settings = np.int32(objective), self.radius, uses_gradient, precision, live
        return passes.probe(self.classifier, points, trials, *settings)


class PassCount(NamedTuple):
    """Work since the host last read the pool, counted in single images through the model."""

    made: int
    in_flight: int  # made so far by trials that have yet to end


def period_of(search: Search, longest: int) -> int:
    """Periods of equal length, so that a trial's last is nearly full.

    They are whole cycles, so that every row needs the same kind of pass.
    """
    cycle = len(cycle_of(search))
    cycles = math.ceil((search.steps + 1) / cycle)
    return cycle * math.ceil(cycles / math.ceil(cycles / math.ceil(longest / cycle)))


def run_search(
    victim: Victim,
    search: Search,
    precision: Precision,
    key: Array,
    chosen: np.ndarray,
    outcomes: Outcomes,
) -> Iterator[PassCount]:
    """Attacks the `chosen` images and fills in the `outcomes`, yielding whenever it has done so.

    It skips the trials that the outcomes already hold, which is how it resumes.
    """
    waiting = outcomes.waiting(chosen, search.restarts)
    if not waiting.any():
        return
    batching, is_fast = victim.batching, precision != "float32"
    period = period_of(search, LONG_PERIOD if is_fast or batching.on_accelerator else SHORT_PERIOD)
    periods_per_trial = math.ceil((search.steps + 1) / period)
    given = victim.labels, victim.ledger.rivals.copy(), key, np.int32(search.steps)
    labels, rivals, key, last_step, kept = batching.replicate(
        (*given, np.int32(victim.ledger.kept))
    )
    targets, radius = pool.Targets(victim.images, labels, rivals), victim.radius

    advance = functools.partial(pool.advance, search, batching, is_fast)

    left, in_flight, may_start = int(waiting.sum()), 0, True
    width = batching.width_for(left)
    rows, records = pool.empty(waiting, victim.images.shape[1:], width)
    rows, searching = batching.split((rows, pool.unstarted(search, key, rows, radius)))
    rows, records = pool.settle(batching, rows, batching.replicate(records), targets, last_step)
    while left:
        periods_left, catches = math.ceil(left / width) * periods_per_trial, []
        for _ in range(min(math.ceil(batching.passes_per_sync / period), periods_left)):
            if may_start:  # a narrowed batch seldom does, and is spared the slowest compilation
                searching = pool.start(search, batching, rows, searching, key, radius)
            for asked in itertools.islice(itertools.cycle(cycle_of(search)), period):
                proposed = searching.states.point
                found = victim.probe(proposed, rows.trials, *asked, precision, rows.live)
                rows, searching = advance(rows, searching, found, radius)
            if is_fast:  # only this float32 pass decides whether an image is broken
                rows = pool.judged(rows, victim.probe(searching.closest, rows.trials).verdicts)
            catches.append(pool.caught(rows, searching, kept))
            rows, records = pool.settle(batching, rows, records, targets, last_step)

        indices, points = zip(*catches, strict=True)
        seen, live, steps, indices = jax.device_get((records, rows.live, rows.steps, indices))
        _record_search(search, seen, outcomes, victim.ledger, zip(indices, points, strict=True))
        before, in_flight = in_flight, int(steps[live].sum())
        left, made = int(seen.waiting.sum() + live.sum()), int(seen.passes) + in_flight - before
        may_start = bool(seen.waiting.any() or (live & (steps == 0)).any())
        del seen  # on a CPU it shares the records' memory, which could then not be donated
        records = records._replace(passes=batching.replicate(np.int32(0)))
        # Where every trial ends within a period, a narrower batch would not repay its compilation.
        if left and periods_per_trial > 1 and batching.width_holding(left) < width:
            width = batching.width_holding(left)
            staying = np.argsort(~live, kind="stable")[:width]
            rows, searching = batching.split(take_rows((rows, searching), staying))
        yield PassCount(made, in_flight)


def _record_search(
    search: Search,
    records: pool.Records,
    outcomes: Outcomes,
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
    outcomes.broken[:] |= found.wrong
    outcomes.survived[:] |= records.survived
    np.fmax(outcomes.margins, found.margin, out=outcomes.margins)
    ledger.nan_logits[:] |= found.nan_logits
    ledger.nan_gradient[:] |= found.nan_gradient


def take_rows(batch: PyTree, kept: np.ndarray) -> PyTree:
    return jax.tree.map(lambda column: column[kept], jax.device_get(batch))


def precision_for(classifier: Classifier | ExternalModel, wanted: str) -> Precision:
    """`auto` is the faster one on the device that the model is on."""
    if wanted == "auto" and isinstance(classifier, ExternalModel):
        return "bfloat16" if classifier.on_accelerator else "float32"
    return hardware.resolve_precision(wanted)


def prepared(
    given: Classifier | ExternalModel,
    pixels: np.ndarray,
    batch_size: int | None,
    with_gradient: bool,
) -> tuple[Classifier | ExternalModel, Batching, int]:
    """The model, checked and on its devices; how to batch for it; and its number of classes."""
    # A small batch size may be the only one that the model takes.
    count = batch_size if batch_size and 0 < batch_size < 8 else 2 * len(devices.local())
    few = pixels[np.zeros(count, int)]
    model = inputs.callable_model(given, few)
    classes = count_classes(model, few)
    if with_gradient:
        inputs.check_gradient(model, few)
    batching = Batching.local(batch_size, model, pixels.shape[1:], with_gradient)
    return (
        model if isinstance(model, ExternalModel) else batching.replicate(model),
        batching,
        classes,
    )


def as_source(
    given: Classifier | ExternalModel,
    victim: Victim,
    pixels: np.ndarray,
    classes: int,
    batch_size: int | None,
) -> Victim:
    """The other model of a transfer attack, before the same images."""
    try:
        model, its_batching, its_classes = prepared(given, pixels, batch_size, True)
    except UserError as error:
        cause = str(error).partition(" Square needs")[0]
        raise UserError(f"Cannot use `transfer_from`. {cause}") from None
    require(
        its_classes == classes,
        f"`transfer_from` has {its_classes} classes, and the model {classes}. Name another.",
    )
    if not isinstance(model, ExternalModel):
        model = victim.batching.replicate(model)
    widths = victim.batching.widths  # of which it may be too large for the widest
    fitting = tuple(width for width in widths if width <= its_batching.widths[0]) or widths[-1:]
    batching = dataclasses.replace(victim.batching, widths=fitting)
    return dataclasses.replace(victim, classifier=model, batching=batching)


def run_clean(victim: Victim, images: np.ndarray, with_gradient: bool) -> Iterator[PassCount]:
    """Classifies the images that the ledger has not seen, yielding after each few batches."""
    batching, unseen = victim.batching, np.flatnonzero(~victim.ledger.seen).astype(np.int32)
    width = batching.width_for(len(images))

    stride = width * batching.passes_per_sync
    for first in range(0, len(unseen), stride):
        chosen = unseen[first : first + stride]
        batches = [np.resize(chosen[at : at + width], width) for at in range(0, len(chosen), width)]
        queued = [_classify(victim, rows, images[rows], with_gradient) for rows in batches]
        found = jax.device_get(queued)
        if first == 0:
            _check_classifier(victim, images, batches[0], found[0][0], with_gradient)
        logits, verdicts = joined(found, len(chosen))
        _record_clean(victim, chosen, logits, verdicts)
        yield PassCount(len(chosen), 0)


def _classify(
    victim: Victim, rows: np.ndarray, points: np.ndarray, with_gradient: bool
) -> tuple[Array, Verdicts]:
    trials = victim.trials(rows, points)
    found = victim.probe(trials.images, trials, Objective.CROSS_ENTROPY, with_gradient)
    return found.logits, found.verdicts


def _check_classifier(
    victim: Victim, images: np.ndarray, rows: np.ndarray, logits: np.ndarray, with_gradient: bool
) -> None:
    """At the width of the batch `rows`, which is compiled already, unless that is one."""
    is_widened = len(rows) == 1 and _takes_a_wider_batch(victim, images.shape[1:])
    if is_widened:
        rows = np.arange(CHECK_WIDTH, dtype=np.int32) % len(images)

    def logits_of(points: np.ndarray) -> np.ndarray:
        return np.asarray(_classify(victim, rows, points, with_gradient and not is_widened)[0])

    check_classifier(logits_of, images[rows], logits_of(images[rows]) if is_widened else logits)


def _takes_a_wider_batch(victim: Victim, image_shape: tuple[int, ...]) -> bool:
    try:
        count_classes(victim.classifier, np.zeros((CHECK_WIDTH, *image_shape), np.float32))
    except (
        AssertionError,
        RuntimeError,
        TypeError,
        ValueError,
    ):  # it was written for one image at a time
        return False
    return True


def _record_clean(
    victim: Victim, chosen: np.ndarray, logits: np.ndarray, verdicts: Verdicts
) -> None:
    ledger = victim.ledger
    logits[np.arange(len(chosen)), victim.labels[chosen]] = np.nan  # sorts last
    rivals = np.argsort(-logits, axis=1, kind="stable")[:, :USUAL_RESTARTS]
    ledger.rivals[chosen, : rivals.shape[1]] = rivals
    ledger.correct[chosen] = ~verdicts.wrong
    ledger.nan_logits[chosen] = verdicts.nan_logits
    ledger.nan_gradient[chosen] = ~verdicts.wrong & verdicts.nan_gradient
    ledger.zero_gradient[chosen] = ~verdicts.wrong & verdicts.zero_gradient
    ledger.seen[chosen] = True


@functools.partial(jax.jit, compiler_options=REPEATABLE, static_argnums=0)
def _advance(
    search: Search, states: PyTree, trials: Trials, found: Probe, radius: Radius
) -> PyTree:
    return pool.updated(
        search, states, trials, np.zeros(len(trials.labels), np.int32), found, radius
    )


def run_transfer(
    victim: Victim,
    source: Victim,
    search: Search,
    precision: Precision,
    key: Array,
    chosen: np.ndarray,
    outcomes: Outcomes,
) -> Iterator[PassCount]:
    """PGD on the `source`, whose last point the model under attack sees once.

    Unlike a search in the pool, it does not stop when the source is fooled.
    """
    waiting = np.flatnonzero(outcomes.waiting(chosen, 1)[0]).astype(np.int32)
    width, images = source.batching.width_for(len(waiting)), np.asarray(victim.images)
    for first in range(0, len(waiting), width):
        rows = np.resize(waiting[first : first + width], width)
        trials = victim.trials(rows, images[rows])
        states = _start(search, key, trials, victim.radius)
        for _ in range(search.steps):
            found = source.probe(states.point, trials, search.objective, True, precision)
            states = _advance(search, states, trials, found, victim.radius)
        points, verdicts = jax.device_get(
            (states.point, victim.probe(states.point, trials).verdicts)
        )
        if not verdicts.allowed.all():
            raise RuntimeError(f"{search} left the ball or the pixel range.")
        outcomes.broken[rows], outcomes.survived[0, rows] = verdicts.wrong, ~verdicts.wrong
        outcomes.margins[rows] = verdicts.margin
        victim.ledger.nan_logits[rows] |= verdicts.nan_logits
        victim.ledger.keep(rows[verdicts.wrong], points[verdicts.wrong])
        yield PassCount(min(width, len(waiting) - first) * (search.steps + 1), 0)
