"""Runs a search over many images in a batch of fixed width, with no work on broken images.

Each row of the batch holds one trial: one restart on one image. A trial leaves its row when it
ends or its image is broken, and the next in the queue takes the row at once.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from co_jax.attacks.search import Objective, Search
from co_jax.errors import UserError
from co_jax.evaluation import passes
from co_jax.evaluation.ledger import MOST_RESTARTS, Ledger
from co_jax.evaluation.passes import Devices, Trials
from co_jax.types import Array, Classifier, PyTree


@dataclasses.dataclass(frozen=True)
class Subject:
    """The model and the images under attack."""

    classifier: Classifier
    images: np.ndarray
    labels: np.ndarray
    epsilon: Array
    devices: Devices
    ledger: Ledger

    def trials(self, indices: np.ndarray, restarts: np.ndarray) -> Trials:
        targets = self.ledger.rivals[indices, restarts]
        columns = self.images[indices], self.labels[indices], targets, indices, restarts
        return Trials(*self.devices.split(columns))

    def probe(
        self, points: Array, trials: Trials, objective: Objective, uses_gradient: bool
    ) -> passes.Probe:
        return passes.probe(
            self.classifier, points, trials, np.int32(objective), self.epsilon, uses_gradient
        )


class Pass(NamedTuple):
    """Progress, counted in single images through the model."""

    made: int
    in_flight: int  # made so far by trials that have yet to end


def clean_passes(subject: Subject, with_gradient: bool) -> Iterator[Pass]:
    """Classifies the images that the ledger has not seen, yielding after each batch."""
    ledger = subject.ledger
    unseen = np.flatnonzero(~ledger.seen).astype(np.int32)
    width = subject.devices.width_for(len(ledger.seen))
    for first in range(0, len(unseen), width):
        chosen = unseen[first : first + width]
        trials = subject.trials(np.resize(chosen, width), np.zeros(width, np.int32))
        found = subject.probe(trials.images, trials, Objective.CROSS_ENTROPY, with_gradient)
        logits, verdicts = take_rows((found.logits, found.verdicts), np.arange(len(chosen)))
        if first == 0:
            check_independence(subject, trials, logits[0], with_gradient)
        logits[np.arange(len(chosen)), subject.labels[chosen]] = np.nan  # sorts last
        rivals = np.argsort(-logits, axis=1, kind="stable")[:, :MOST_RESTARTS]
        ledger.rivals[chosen, : rivals.shape[1]] = rivals
        ledger.correct[chosen] = verdicts.correct
        ledger.nan_logits[chosen] = verdicts.nan_logits
        ledger.nan_gradient[chosen] = verdicts.correct & verdicts.nan_gradient
        ledger.zero_gradient[chosen] = verdicts.correct & verdicts.zero_gradient
        ledger.seen[chosen] = True
        yield Pass(len(chosen), 0)


def check_independence(
    subject: Subject, trials: Trials, first_logits: np.ndarray, with_gradient: bool
) -> None:
    """Refuses a classifier whose answer for one image changes with the rest of the batch."""
    points = np.array(trials.images)
    points[1:] = 1 - points[1:] / 2
    found = subject.probe(
        subject.devices.split(points), trials, Objective.CROSS_ENTROPY, with_gradient
    )
    before, after = np.nan_to_num([first_logits, np.asarray(found.logits)[0]], posinf=0, neginf=0)
    if np.abs(after - before).max() > 1e-3 * np.abs(before).max() + 1e-6:
        raise UserError(
            "An image's logits change with the other images in its batch. "
            "Evaluate the model in inference mode, with batch norm on its running statistics."
        )


def search_passes(
    subject: Subject,
    search: Search,
    key: Array,
    chosen: np.ndarray,
    broken: np.ndarray,
    survived: np.ndarray,
) -> Iterator[Pass]:
    """Attacks the `chosen` images, yielding after each pass of the model.

    Marks `broken[image]` when any point of any restart is wrong, and `survived[restart, image]`
    when a trial ends without one. It skips what they already hold, which is how it resumes.
    """
    devices, ledger = subject.devices, subject.ledger
    # All first restarts come before any second, as most images that ever break do so at once.
    waiting = np.argwhere(chosen & ~broken & ~survived[: search.restarts])
    if len(waiting) == 0:
        return
    queue = ((restart, index) for restart, index in waiting if not broken[index])

    width = devices.width_for(len(waiting))
    live = np.zeros(width, bool)
    indices = np.full(width, waiting[0, 1], np.int32)
    restarts, steps = np.zeros(width, np.int32), np.zeros(width, np.int32)
    trials = subject.trials(indices, restarts)
    states = blank_states(subject, search, key, trials)

    while True:
        free = np.flatnonzero(~live)
        if entering := list(itertools.islice(queue, len(free))):
            taken = free[: len(entering)]
            fresh = ~live
            restarts[taken], indices[taken] = np.transpose(entering)
            steps[taken], live[taken] = 0, True
            trials = subject.trials(indices.copy(), restarts.copy())
            states = passes.restart(search, key, trials, subject.epsilon, states, fresh)
            states = devices.split(states)
        if not live.any():
            return
        if (width := devices.width_for(int(live.sum()))) < len(live):
            kept = np.argsort(~live, kind="stable")[:width]
            live, indices, restarts, steps = live[kept], indices[kept], restarts[kept], steps[kept]
            trials, states = devices.split(take_rows((trials, states), kept))

        found = subject.probe(states.point, trials, search.objective, search.uses_gradient)
        # The steps go as a copy because the device may read them after the host has moved on.
        states = passes.advance(
            search,
            states,
            trials.images,
            subject.epsilon,
            steps.copy(),
            found.values,
            found.gradient,
        )
        verdicts = jax.device_get(found.verdicts)
        if not verdicts.allowed[live].all():
            raise RuntimeError(f"{search} left the ball or the pixel range.")

        made = int(live.sum())
        ledger.nan_logits[indices[live & verdicts.nan_logits]] = True
        ledger.nan_gradient[indices[live & verdicts.nan_gradient & verdicts.correct]] = True
        if search.uses_gradient:
            np.fmax.at(ledger.closest, indices[live], verdicts.margin[live])
        broken[indices[live & ~verdicts.correct]] = True
        ended = live & (steps == search.steps)
        survived[restarts[ended], indices[ended]] = verdicts.correct[ended]
        live &= ~ended & ~broken[indices]
        steps[live] += 1
        yield Pass(made, int(steps[live].sum()))


def blank_states(subject: Subject, search: Search, key: Array, trials: Trials) -> PyTree:
    shapes = jax.eval_shape(functools.partial(passes.starts, search), key, trials, subject.epsilon)
    return subject.devices.split(
        jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    )


def take_rows(batch: PyTree, kept: np.ndarray) -> PyTree:
    return jax.tree.map(lambda column: np.asarray(column)[kept], batch)
