"""DeepFool (Moosavi-Dezfooli, Fawzi and Frossard, 2016): the way to the nearest boundary.

With f a rival's logit less that of the first prediction, and w the input gradient of f, a step is

    (|f| / ‖w‖₂ + 1e-4) w / ‖w‖₂  in L2,        (|f| / ‖w‖₁ + 1e-9) sign w  in L∞.

The image tried next is x + (1 + overshoot) × the sum of the steps, unclipped.
"""

import dataclasses
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from co_jax import hardware
from co_jax.errors import UserError, choose
from co_jax.norms import NORMS
from co_jax.ops.images import inner, per_image
from co_jax.types import Array, Classifier

CPU_CHUNK = 32
PASSES_PER_LOOK = 4  # a GPU asks the host whether a loop goes on, unless its length is fixed


class Crossing(NamedTuple):
    """Where each image's search ended."""

    delta: Array  # overshoot included
    steps: Array
    converged: Array  # whether the prediction changed
    already_wrong: Array  # then delta is zero, and no step was taken


class _Search(NamedTuple):
    crossing: Crossing
    classes: Array  # the first prediction, then its rivals
    finished: Array


def _chunk_size(classifier: Classifier, images: Array) -> int:
    """An eighth of the images: one that never converges keeps a whole chunk busy."""
    if not hardware.is_accelerator():
        return CPU_CHUNK
    wanted = max(len(images) // 8, 16)
    if wanted <= CPU_CHUNK:  # which fits wherever a CPU's does
        return wanted
    return min(wanted, hardware.widest_batch(classifier, images.shape[1:]))


@dataclasses.dataclass(frozen=True)
class DeepFool:
    """Steps each image until its own prediction changes. The defaults are the paper's DF².

    The classifier must treat images independently, as a network on running statistics does.
    """

    norm: str = "l2"
    rivals: int = 1  # the runners-up at the start; each step heads for the nearest of them
    steps: int = 50
    overshoot: float = 0.02
    chunk_size: int | None = None  # images in each pass, if not what suits the device

    def __post_init__(self) -> None:
        choose("norm", self.norm, NORMS)
        if min(self.rivals, self.steps, 1 if self.chunk_size is None else self.chunk_size) < 1:
            raise UserError("DeepFool's rivals, steps and chunk_size must each be at least 1.")

    def __call__(
        self, classifier: Classifier, images: Array, labels: Array | None = None
    ) -> Crossing:
        """With `labels`, images that are already wrong are flagged and left where they are."""
        images = jnp.asarray(images)
        count = len(images)
        if labels is not None:
            labels = jnp.asarray(labels)
            chex.assert_shape(labels, (count,))
        ranked, chunk_size = self.rivals + 1, self.chunk_size or _chunk_size(classifier, images)
        if ranked > 2:
            ranked = min(ranked, jax.eval_shape(lambda: classifier(images)).shape[-1])

        def advance_a_chunk(search: _Search) -> _Search:
            # Finished images give up their place, so a few slow ones cost only a small batch.
            turn = jnp.where(search.finished, self.steps + 1, search.crossing.steps)
            chosen = jnp.argsort(turn)[:chunk_size]
            chunk = jax.tree.map(lambda x: x[chosen], (search, images, labels))
            advanced = self._advance(classifier, *chunk)
            return jax.tree.map(
                lambda old, new: old.at[chosen].set(new, unique_indices=True), search, advanced
            )

        no = jnp.zeros(count, bool)
        start = _Search(
            Crossing(jnp.zeros_like(images), jnp.zeros(count, jnp.int32), no, no),
            classes=jnp.zeros((count, ranked), jnp.int32),
            finished=no,
        )
        passes = PASSES_PER_LOOK if hardware.is_accelerator() else 1
        return jax.lax.while_loop(
            lambda search: ~jnp.all(search.finished),
            lambda search: jax.lax.fori_loop(0, passes, lambda _, s: advance_a_chunk(s), search),
            start,
        ).crossing

    def _advance(
        self, classifier: Classifier, search: _Search, images: Array, labels: Array | None
    ) -> _Search:
        """One pass both judges the last step and finds the next."""
        delta, steps, converged, already_wrong = search.crossing
        logits, pull_back = jax.vjp(classifier, images + delta)
        ranking = jax.lax.top_k(logits, search.classes.shape[1])[1]
        classes = jnp.where((steps == 0)[:, None], ranking, search.classes)
        is_nan = jnp.any(jnp.isnan(logits), axis=1)
        if labels is not None:
            already_wrong |= (steps == 0) & ((classes[:, 0] != labels) | is_nan)
        converged |= ~search.finished & ~is_nan & (ranking[:, 0] != classes[:, 0])
        finished = search.finished | converged | already_wrong | is_nan | (steps == self.steps)

        selectors = jax.nn.one_hot(classes.T, logits.shape[1], dtype=logits.dtype)
        margins = selectors[1:] - selectors[0]  # rival, image, class
        leads = jnp.sum(margins * logits, axis=2, where=margins != 0)  # 0 × -inf is NaN
        distances, moves = jax.vmap(lambda lead, margin: self._step(lead, pull_back(margin)[0]))(
            leads, margins
        )
        move = moves[jnp.argmin(distances, axis=0), jnp.arange(len(images))]
        delta = jnp.where(per_image(finished, delta), delta, delta + (1 + self.overshoot) * move)
        steps = jnp.where(finished, steps, steps + 1)
        return _Search(Crossing(delta, steps, converged, already_wrong), classes, finished)

    def _step(self, margin: Array, gradient: Array) -> tuple[Array, Array]:
        """The distance to one rival's linearised boundary, and the step there if there is one."""
        steepest, nudge = NORMS[self.norm].steepest, NORMS[self.norm].deepfool_nudge
        unit = steepest(gradient)
        distance = jnp.abs(margin) / inner(gradient, unit)
        exists = jnp.isfinite(distance)
        move = jnp.where(per_image(exists, unit), per_image(distance + nudge, unit) * unit, 0)
        return jnp.where(exists, distance, jnp.inf), move
