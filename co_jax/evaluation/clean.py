"""The float32 pass over the clean images, which comes before any attack."""

from collections.abc import Iterator

import jax
import numpy as np

from co_jax.evaluation.driver import Look, Subject
from co_jax.evaluation.inputs import count_classes
from co_jax.evaluation.ledger import USUAL_RESTARTS
from co_jax.evaluation.passes import Verdicts
from co_jax.evaluation.searches.search import Objective
from co_jax.evaluation.soundness import check_classifier
from co_jax.ops.images import joined
from co_jax.types import Array

CHECK_WIDTH = 4  # where batches hold one image, whose dependence on others would not show


def clean_looks(subject: Subject, images: np.ndarray, with_gradient: bool) -> Iterator[Look]:
    """Classifies the images that the ledger has not seen, yielding after each look at them."""
    batching, unseen = subject.batching, np.flatnonzero(~subject.ledger.seen).astype(np.int32)
    width = batching.width_for(len(images))

    stride = width * batching.passes_per_look
    for first in range(0, len(unseen), stride):
        chosen = unseen[first : first + stride]
        batches = [np.resize(chosen[at : at + width], width) for at in range(0, len(chosen), width)]
        queued = [_classify(subject, rows, images[rows], with_gradient) for rows in batches]
        found = jax.device_get(queued)
        if first == 0:
            _check(subject, images, batches[0], found[0][0], with_gradient)
        logits, verdicts = joined(found, len(chosen))
        _write_down(subject, chosen, logits, verdicts)
        yield Look(len(chosen), 0)


def _classify(
    subject: Subject, rows: np.ndarray, points: np.ndarray, with_gradient: bool
) -> tuple[Array, Verdicts]:
    trials = subject.trials(rows, points)
    found = subject.probe(trials.images, trials, Objective.CROSS_ENTROPY, with_gradient)
    return found.logits, found.verdicts


def _check(
    subject: Subject, images: np.ndarray, rows: np.ndarray, logits: np.ndarray, with_gradient: bool
) -> None:
    """At the width of the batch `rows`, which is compiled already, unless that is one."""
    is_widened = len(rows) == 1 and _takes_a_wider_batch(subject, images.shape[1:])
    if is_widened:
        rows = np.arange(CHECK_WIDTH, dtype=np.int32) % len(images)

    def logits_of(points: np.ndarray) -> np.ndarray:
        return np.asarray(_classify(subject, rows, points, with_gradient and not is_widened)[0])

    check_classifier(logits_of, images[rows], logits_of(images[rows]) if is_widened else logits)


def _takes_a_wider_batch(subject: Subject, image_shape: tuple[int, ...]) -> bool:
    try:
        count_classes(subject.classifier, np.zeros((CHECK_WIDTH, *image_shape), np.float32))
    except (
        AssertionError,
        RuntimeError,
        TypeError,
        ValueError,
    ):  # it was written for one image at a time
        return False
    return True


def _write_down(
    subject: Subject, chosen: np.ndarray, logits: np.ndarray, verdicts: Verdicts
) -> None:
    ledger = subject.ledger
    logits[np.arange(len(chosen)), subject.labels[chosen]] = np.nan  # sorts last
    rivals = np.argsort(-logits, axis=1, kind="stable")[:, :USUAL_RESTARTS]
    ledger.rivals[chosen, : rivals.shape[1]] = rivals
    ledger.correct[chosen] = ~verdicts.wrong
    ledger.nan_logits[chosen] = verdicts.nan_logits
    ledger.nan_gradient[chosen] = ~verdicts.wrong & verdicts.nan_gradient
    ledger.zero_gradient[chosen] = ~verdicts.wrong & verdicts.zero_gradient
    ledger.seen[chosen] = True
