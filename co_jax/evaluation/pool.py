"""A batch of trials, their queue and their records, all on the device.

Each row holds one trial: one restart on one image. After every few passes the pool is settled: a
trial that has ended, or whose image is broken, gives its row to the next in the queue. Settling
knows nothing of the search, and so compiles once for all of them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from co_jax.evaluation.batching import Batching
from co_jax.evaluation.passes import REPEATABLE, Probe, Trials, Verdicts
from co_jax.evaluation.searches.search import Radius, Search, leaves_ball
from co_jax.ops.images import per_image
from co_jax.types import Array, PyTree


class Targets(NamedTuple):
    """Every image under attack."""

    images: Array
    labels: Array
    rivals: Array  # [image, restart]


class Findings(NamedTuple):
    wrong: Array
    margin: Array  # the highest
    nan_logits: Array
    nan_gradient: Array
    strayed: Array  # out of the ball or the pixel range


class Slots(NamedTuple):
    trials: Trials
    live: Array
    steps: Array  # points tried
    findings: Findings  # since the pool was last settled


class Searching(NamedTuple):
    """The rows' part that belongs to the search."""

    states: PyTree
    closest: Array  # to breaking the image, since the pool was last settled


class Records(NamedTuple):
    waiting: Array  # [restart, image]
    survived: Array  # [restart, image]
    findings: Findings  # by image
    passes: Array  # of single images, by the trials that have left since the host last looked


def empty(waiting: np.ndarray, image_shape: tuple[int, ...], width: int) -> tuple[Slots, Records]:
    """On the host, a pool with no trial in its rows yet."""
    zeros: PyTree = np.zeros(width, np.int32)
    trials = Trials._make([np.zeros((width, *image_shape), np.float32), *[zeros] * 4])
    records = (waiting, np.zeros_like(waiting), _no_findings(waiting.shape[1]), np.int32(0))
    # Each array gets memory of its own, as it will be donated.
    pool = Slots(trials, zeros > 0, zeros, _no_findings(width)), Records._make(records)
    return jax.tree.map(np.array, pool)


def unstarted(search: Search, key: Array, rows: Slots, radius: Radius) -> Searching:
    shapes = jax.eval_shape(functools.partial(starts, search), key, rows.trials, radius)
    searching = Searching(shapes, rows.trials.images)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), searching)


def _no_findings(count: int) -> Findings:
    no, lowest = np.zeros(count, bool), np.full(count, -np.inf, np.float32)
    return Findings._make([no, lowest, no, no, no])


def _where(mask: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(per_image(mask, b), a, b), new, old)


def _if_any(
    batching: Batching, mask: Array, update: Callable[[PyTree], PyTree], old: PyTree
) -> PyTree:
    """Skips an `update` that would change nothing, unless a branch would wait for the host."""
    if batching.on_accelerator:
        return update(old)
    return jax.lax.cond(jnp.any(mask), update, lambda same: same, old)


def starts(search: Search, key: Array, trials: Trials, radius: Radius) -> PyTree:
    def start(image: Array, index: Array, restart: Array) -> PyTree:
        own_key = jax.random.fold_in(jax.random.fold_in(key, index), restart)
        return search.start(own_key, radius.around(image))

    return jax.vmap(start)(trials.images, trials.indices, trials.restarts)


def updated(
    search: Search, states: PyTree, trials: Trials, steps: ArrayLike, found: Probe, radius: Radius
) -> PyTree:
    def update(state: PyTree, image: Array, step: Any, value: Array, gradient: PyTree) -> PyTree:
        return search.update(state, radius.around(image), step, value, gradient)

    return jax.vmap(update)(states, trials.images, steps, found.values, found.gradient)


@functools.partial(
    jax.jit, compiler_options=REPEATABLE, static_argnums=(0, 1), donate_argnames="searching"
)
def start(
    search: Search,
    batching: Batching,
    rows: Slots,
    searching: Searching,
    key: Array,
    radius: Radius,
) -> Searching:
    """Starts the search in the rows that have just been filled."""
    fresh = rows.live & (rows.steps == 0)

    def started(states: PyTree) -> PyTree:
        return _where(fresh, starts(search, key, rows.trials, radius), states)

    states = _if_any(batching, fresh, started, searching.states)
    return jax.lax.with_sharding_constraint(searching._replace(states=states), batching.by_image)


@functools.partial(
    jax.jit,
    compiler_options=REPEATABLE,
    static_argnums=(0, 1, 2),
    donate_argnames=("rows", "searching"),
)
def advance(
    search: Search,
    batching: Batching,
    is_fast: bool,
    rows: Slots,
    searching: Searching,
    found: Probe,
    radius: Radius,
) -> tuple[Slots, Searching]:
    """Notes what a pass found at each row's point, and moves on to the next point."""
    seen, verdicts, (states, closest) = rows.findings, found.verdicts, searching
    margin = jnp.where(verdicts.nan_logits, jnp.inf, verdicts.margin)
    counts = rows.live & (rows.steps <= search.steps) & ~seen.wrong
    is_legal = verdicts.in_range if leaves_ball(search) else verdicts.allowed
    # A point outside the ball says nothing of the image.
    matters = counts & (verdicts.allowed | ~is_legal)
    noted = Findings(
        wrong=verdicts.wrong,
        margin=jnp.fmax(seen.margin, margin),
        nan_logits=verdicts.nan_logits,
        nan_gradient=seen.nan_gradient | (verdicts.nan_gradient & ~verdicts.wrong),
        strayed=seen.strayed | ~is_legal,
    )
    if is_fast:  # a fast pass gives no verdict
        noted = noted._replace(wrong=seen.wrong, nan_logits=seen.nan_logits)
    closest = _where(matters & ~(margin < seen.margin), states.point, closest)
    states = updated(search, states, rows.trials, rows.steps, found, radius)
    rows = rows._replace(steps=rows.steps + counts, findings=_where(matters, noted, seen))
    return jax.lax.with_sharding_constraint((rows, Searching(states, closest)), batching.by_image)


@jax.jit
def judged(rows: Slots, verdicts: Verdicts) -> Slots:
    """With a float32 pass's verdicts on the closest points."""
    exact = {"wrong": verdicts.wrong, "margin": verdicts.margin, "nan_logits": verdicts.nan_logits}
    was_tried = verdicts.allowed  # or the point is left from the row's last trial
    return rows._replace(findings=_where(was_tried, rows.findings._replace(**exact), rows.findings))


@jax.jit
def caught(rows: Slots, searching: Searching, kept: Array) -> tuple[Array, Array]:
    """Before a settling: each row's image if it is broken and `kept`, or -1; and their points."""
    indices = rows.trials.indices
    is_caught = rows.live & rows.findings.wrong & (indices < kept)
    return jnp.where(is_caught, indices, -1), jnp.copy(searching.closest)


@functools.partial(jax.jit, static_argnums=0, donate_argnames=("rows", "records"))
def settle(
    batching: Batching, rows: Slots, records: Records, targets: Targets, last_step: Array
) -> tuple[Slots, Records]:
    """Records the findings, frees the rows that are done, and fills them from the queue."""
    rows, records = _record(rows, records, last_step)
    queue = records.waiting & ~records.findings.wrong
    fill = functools.partial(_fill, targets)
    rows, queue = _if_any(batching, ~rows.live & jnp.any(queue), fill, (rows, queue))
    return jax.lax.with_sharding_constraint(
        (rows, records._replace(waiting=queue)), (batching.by_image, batching.everywhere)
    )


def _record(rows: Slots, records: Records, last_step: Array) -> tuple[Slots, Records]:
    indices, blank = rows.trials.indices, _no_findings(len(rows.live))
    new = _where(rows.live, rows.findings, blank)
    findings = jax.tree.map(lambda old, each: old.at[indices].max(each), records.findings, new)
    ended = rows.live & (rows.steps > last_step)
    live = rows.live & ~ended & ~findings.wrong[indices]
    records = records._replace(
        survived=records.survived.at[rows.trials.restarts, indices].max(ended & ~new.wrong),
        findings=findings,
        passes=records.passes + jnp.sum(jnp.where(rows.live & ~live, rows.steps, 0)),
    )
    return rows._replace(live=live, findings=blank), records


def _fill(targets: Targets, pool: tuple[Slots, Array]) -> tuple[Slots, Array]:
    """All first restarts come before any second, as most images that ever break do so at once."""
    (images, labels, rivals), (rows, queue) = targets, pool
    ranks, turns = jnp.cumsum(queue), jnp.cumsum(~rows.live)
    fresh = ~rows.live & (turns <= ranks[-1])
    places = jnp.where(fresh, jnp.searchsorted(ranks, turns), 0).astype(jnp.int32)
    restarts, indices = jnp.divmod(places, len(labels))
    trials = Trials(images[indices], labels[indices], rivals[indices, restarts], indices, restarts)
    filled = _where(fresh, Slots(trials, fresh, jnp.zeros_like(rows.steps), rows.findings), rows)
    return filled, queue & (ranks > turns[-1]).reshape(queue.shape)
