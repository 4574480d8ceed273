"""A batch of trials, their queue and their records, all on the device.

Each row holds one trial: one restart on one image. After every few passes the pool is settled: a
trial that has ended, or whose image is broken, gives its row to the next in the queue.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from co_jax.attacks.search import Ball, Search
from co_jax.evaluation.batching import Batching
from co_jax.evaluation.passes import Probe, Trials, Verdicts
from co_jax.images import per_image
from co_jax.types import Array, PyTree


class Targets(NamedTuple):
    """Every image under attack."""

    images: Array
    labels: Array
    rivals: Array  # [image, restart]


class Findings(NamedTuple):
    """What each row has met since the pool was last settled."""

    wrong: Array
    margin: Array  # the highest
    nan_logits: Array
    nan_gradient: Array
    strayed: Array  # out of the ball or the pixel range


class Rows(NamedTuple):
    trials: Trials
    live: Array
    steps: Array  # points tried
    states: PyTree  # the search's
    findings: Findings
    # A fast search's point of highest margin, which a float32 pass is to judge.
    closest: Array | None


class Records(NamedTuple):
    waiting: Array  # [restart, image]
    survived: Array  # [restart, image]
    findings: Findings  # by image
    passes: Array  # of single images, by the trials that have left since the host last looked


def _where(mask: Array, new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(per_image(mask, b), a, b), new, old)


def _no_findings(count: int) -> Findings:
    no = jnp.zeros(count, bool)
    return Findings(no, jnp.full(count, -jnp.inf, jnp.float32), no, no, no)


def _trials(targets: Targets, indices: Array, restarts: Array) -> Trials:
    images, labels, rivals = targets
    return Trials(images[indices], labels[indices], rivals[indices, restarts], indices, restarts)


def _starts(search: Search, key: Array, trials: Trials, epsilon: Array) -> PyTree:
    def start(image: Array, index: Array, restart: Array) -> PyTree:
        own_key = jax.random.fold_in(jax.random.fold_in(key, index), restart)
        return search.start(own_key, Ball(image, epsilon))

    return jax.vmap(start)(trials.images, trials.indices, trials.restarts)


def shapes(
    search: Search, key: Array, targets: Targets, epsilon: Array, width: int, is_fast: bool
) -> tuple[Rows, Records]:
    """The shapes of a pool. Zeros in all of them make an empty one."""

    def pool(key: Array, targets: Targets, epsilon: Array) -> tuple[Rows, Records]:
        zeros, count = jnp.zeros(width, jnp.int32), len(targets.labels)
        trials = _trials(targets, zeros, zeros)
        states, closest = _starts(search, key, trials, epsilon), trials.images if is_fast else None
        none = jnp.zeros((search.restarts, count), bool)
        rows = Rows(trials, zeros > 0, zeros, states, _no_findings(width), closest)
        return rows, Records(none, none, _no_findings(count), jnp.int32(0))

    return jax.eval_shape(pool, key, targets, epsilon)


@functools.partial(jax.jit, static_argnames=("search", "batching"), donate_argnames="rows")
def advance(search: Search, batching: Batching, rows: Rows, found: Probe, epsilon: Array) -> Rows:
    """Notes what a pass found at each row's point, and moves on to the next point."""
    seen, verdicts, closest = rows.findings, found.verdicts, rows.closest
    margin = jnp.where(verdicts.nan_logits, jnp.inf, verdicts.margin)
    counts = rows.live & (rows.steps <= search.steps) & ~seen.wrong
    noted = Findings(
        wrong=~verdicts.correct,
        margin=jnp.fmax(seen.margin, margin),
        nan_logits=verdicts.nan_logits,
        nan_gradient=seen.nan_gradient | (verdicts.nan_gradient & verdicts.correct),
        strayed=seen.strayed | ~verdicts.allowed,
    )
    if closest is not None:  # a fast pass gives no verdict
        noted = noted._replace(wrong=seen.wrong, nan_logits=seen.nan_logits)
        closest = _where(counts & (margin >= seen.margin), rows.states.point, closest)

    def update(state: PyTree, image: Array, step: Array, value: Array, gradient: Array) -> PyTree:
        return search.update(state, Ball(image, epsilon), step, value, gradient)

    moved = rows._replace(
        steps=rows.steps + counts,
        states=jax.vmap(update)(
            rows.states, rows.trials.images, rows.steps, found.values, found.gradient
        ),
        findings=_where(counts, noted, seen),
        closest=closest,
    )
    return jax.lax.with_sharding_constraint(moved, batching.by_image)


def _judged(rows: Rows, verdicts: Verdicts) -> Rows:
    """With a float32 pass's verdicts on the closest points."""
    exact = {"margin": verdicts.margin, "nan_logits": verdicts.nan_logits}
    return rows._replace(findings=rows.findings._replace(wrong=~verdicts.correct, **exact))


@functools.partial(
    jax.jit, static_argnames=("search", "batching"), donate_argnames=("rows", "records")
)
def settle(
    search: Search,
    batching: Batching,
    rows: Rows,
    records: Records,
    verdicts: Verdicts | None,
    targets: Targets,
    key: Array,
    epsilon: Array,
) -> tuple[Rows, Records]:
    """Records the findings, frees the rows that are done, and fills them from the queue."""
    rows, records = _record(search, rows if verdicts is None else _judged(rows, verdicts), records)
    queue = records.waiting & ~records.findings.wrong
    fill = functools.partial(_fill, search, targets, key, epsilon)
    if batching.on_accelerator:  # where a branch would wait for the host
        rows, queue = fill(rows, queue)
    else:
        has_room = jnp.any(~rows.live) & jnp.any(queue)
        rows, queue = jax.lax.cond(has_room, fill, lambda *same: same, rows, queue)
    return jax.lax.with_sharding_constraint(
        (rows, records._replace(waiting=queue)), (batching.by_image, batching.everywhere)
    )


def _record(search: Search, rows: Rows, records: Records) -> tuple[Rows, Records]:
    indices, restarts, blank = (
        rows.trials.indices,
        rows.trials.restarts,
        _no_findings(len(rows.live)),
    )
    new = _where(rows.live, rows.findings, blank)
    findings = jax.tree.map(lambda old, each: old.at[indices].max(each), records.findings, new)
    ended = rows.live & (rows.steps > search.steps)
    live = rows.live & ~ended & ~findings.wrong[indices]
    records = records._replace(
        survived=records.survived.at[restarts, indices].max(ended & ~new.wrong),
        findings=findings,
        passes=records.passes + jnp.sum(jnp.where(rows.live & ~live, rows.steps, 0)),
    )
    return rows._replace(live=live, findings=blank), records


def _fill(
    search: Search, targets: Targets, key: Array, epsilon: Array, rows: Rows, queue: Array
) -> tuple[Rows, Array]:
    """All first restarts come before any second, as most images that ever break do so at once."""
    ranks, turns = jnp.cumsum(queue), jnp.cumsum(~rows.live)
    fresh = ~rows.live & (turns <= ranks[-1])
    places = jnp.searchsorted(ranks, turns, method="scan_unrolled")
    restarts, indices = jnp.divmod(jnp.where(fresh, places, 0).astype(jnp.int32), queue.shape[1])
    trials = _trials(targets, indices, restarts)
    started = (trials, fresh, jnp.zeros_like(rows.steps), _starts(search, key, trials, epsilon))
    rows = Rows(*_where(fresh, started, rows[:4]), rows.findings, rows.closest)
    return rows, queue & (ranks > turns[-1]).reshape(queue.shape)
