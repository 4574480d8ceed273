"""The float32 pass over the clean images, which comes before any attack."""

from collections.abc import Iterator

import jax
import numpy as np

from co_jax.attacks.search import Objective
from co_jax.errors import UserError
from co_jax.evaluation.driver import Look, Subject
from co_jax.evaluation.ledger import MOST_RESTARTS
from co_jax.evaluation.passes import Trials, Verdicts
from co_jax.images import joined
from co_jax.types import Array


def clean_looks(subject: Subject, images: np.ndarray, with_gradient: bool) -> Iterator[Look]:
    """Classifies the images that the ledger has not seen, yielding after each look at them."""
    batching, unseen = subject.batching, np.flatnonzero(~subject.ledger.seen).astype(np.int32)
    width = batching.width_for(len(images))

    def classify(chosen: np.ndarray, points: np.ndarray | None = None) -> tuple[Array, Verdicts]:
        indices, zeros = np.resize(chosen, width), np.zeros(width, np.int32)
        points = images[indices] if points is None else points
        trials = batching.split(
            Trials._make([points, subject.labels[indices], zeros, indices, zeros])
        )
        found = subject.probe(trials.images, trials, Objective.CROSS_ENTROPY, with_gradient)
        return found.logits, found.verdicts

    stride = width * batching.passes_per_look
    for first in range(0, len(unseen), stride):
        chosen = unseen[first : first + stride]
        queued = [classify(chosen[start : start + width]) for start in range(0, len(chosen), width)]
        if first == 0:
            neighbours = 1 - images[np.resize(chosen, width)] / 2
            neighbours[0] = images[chosen[0]]
            queued.append(classify(chosen[:1], neighbours))
        found = jax.device_get(queued)
        if first == 0:
            _check_independence(found[0][0][0], found.pop()[0][0])
        logits, verdicts = joined(found, len(chosen))
        _write_down(subject, chosen, logits, verdicts)
        yield Look(len(chosen), 0)


def _write_down(
    subject: Subject, chosen: np.ndarray, logits: np.ndarray, verdicts: Verdicts
) -> None:
    ledger = subject.ledger
    logits[np.arange(len(chosen)), subject.labels[chosen]] = np.nan  # sorts last
    rivals = np.argsort(-logits, axis=1, kind="stable")[:, :MOST_RESTARTS]
    ledger.rivals[chosen, : rivals.shape[1]] = rivals
    ledger.correct[chosen] = ~verdicts.wrong
    ledger.nan_logits[chosen] = verdicts.nan_logits
    ledger.nan_gradient[chosen] = ~verdicts.wrong & verdicts.nan_gradient
    ledger.zero_gradient[chosen] = ~verdicts.wrong & verdicts.zero_gradient
    ledger.seen[chosen] = True


def _check_independence(logits: np.ndarray, among_others: np.ndarray) -> None:
    """Refuses a classifier whose answer for one image changes with the rest of the batch."""
    before, after = np.nan_to_num([logits, among_others], posinf=0, neginf=0)
    if np.abs(after - before).max() > 1e-3 * np.abs(before).max() + 1e-6:
        raise UserError(
            "An image's logits change with the other images in its batch. "
            "Evaluate the model in inference mode, with batch norm on its running statistics."
        )
