"""The audit: how much of the damage that a strong attack does the training attack finds."""

import functools

import jax
import jax.numpy as jnp

from co_jax import devices
from co_jax.attacks import in_norm
from co_jax.guard.rule import NO_FINDING, STRONG_ATTACK, Finding
from co_jax.norms import NORMS, NormName
from co_jax.ops.images import inner, keep_in_range
from co_jax.ops.keys import derive, key_for
from co_jax.ops.losses import accuracy, as_classes, as_targets, is_correct, log_odds
from co_jax.training.step import Data, Program, TrainingState
from co_jax.types import Array, Attack, Batch, Classifier, Perturbation, Scalar

LEAST_DAMAGE = 0.02  # in log-odds; below it the ratio is rounding, as for a network with one answer
LEAST_REACH = 0.1
# Without a guard: 15 passes over these images, for each 200 of them that train at 4 passes or more.
WATCHED_IMAGES, TRAINED_PER_WATCHED = 32, 200


def reaches(found: Perturbation, images: Array, epsilon: Scalar, norm: NormName) -> Array:
    """For each image, the share of the best rise in the ball that the attack's gradient promises.

    A short or noisy step falls short on any model, and that is no sign of a collapse.
    """
    best = keep_in_range(epsilon * NORMS[norm].steepest(found.gradient), images)
    got, possible = (inner(found.gradient, delta) for delta in (found.delta, best))
    return jnp.clip(jnp.where(possible > 0, got / possible, 1.0), -1, 1)


def audit(
    key: Array,
    attack: Attack,
    classifier: Classifier,
    batch: Batch,
    epsilon: Scalar,
    strong: Array,
    norm: NormName = "linf",
) -> Finding:
    """Compares `attack` with one that gave the logits `strong`. On a linear model the grip is 1."""
    images, labels, _ = batch
    found = attack(key, classifier, batch, epsilon)
    # In the ball, so that both have the same room.
    found = found._replace(delta=NORMS[norm].project(found.delta, epsilon))
    clean, own = jax.lax.map(classifier, jnp.stack([images, images + found.delta]))
    # An attack that only makes for the nearest boundary helps an image that is wrong already.
    counted = is_correct(found.logits, labels) if getattr(attack, "ignores_labels", False) else None
    mean = functools.partial(jnp.mean, where=counted)
    at_clean, at_own, at_strong = (mean(log_odds(z, labels)) for z in (clean, own, strong))
    reach = jnp.maximum(mean(reaches(found, images, epsilon, norm)), LEAST_REACH)
    damage = at_strong - at_clean
    grip = (at_own - at_clean) / damage / reach
    answers, classes = jnp.argmax(clean, axis=1), as_classes(labels)
    chance = jnp.max(jnp.mean(as_targets(labels, clean.shape[1]), axis=0))
    values = (
        jnp.where(damage > LEAST_DAMAGE, grip, jnp.nan),
        accuracy(clean, labels),
        accuracy(strong, labels),
        chance,
        jnp.all(answers == answers[0]) & jnp.any(classes != classes[0]),
    )
    return Finding(*values)  # type: ignore[arg-type]


def watch_interval(program: Program) -> int:
    """Batches between the audits of an unguarded run. Even a short epoch has one."""
    images = min(WATCHED_IMAGES, program.config.batch_size)
    return min(
        -(-TRAINED_PER_WATCHED * images // program.config.batch_size), program.steps_per_epoch
    )


def watch(
    program: Program,
    state: TrainingState,
    data: Data,
    order: Array,
    seed: Array,
    epsilon: Array,
) -> Array:
    """The epoch's grips, with one more from the next batch's first images. Nothing is trained."""
    attack, key = program.method_with(data.fields).attack, key_for(seed, state.step, "audit")
    assert attack is not None and state.grips is not None
    whole = program.batch(state.step, data, order, seed)
    batch = devices.split_by_image(jax.tree.map(lambda values: values[:WATCHED_IMAGES], whole))
    classifier, epsilon = program.learner(state, seed).classifier, program.radius(state, epsilon)
    with program.products():
        found = in_norm(STRONG_ATTACK, program.config.norm)(
            derive(key, "strong"), classifier, batch, epsilon
        )
        strong = classifier(batch.images + found.delta)
        finding = audit(
            derive(key, "own"), attack, classifier, batch, epsilon, strong, program.config.norm
        )
    return state.grips.at[state.step % program.steps_per_epoch].set(finding.grip)


def strong_step(
    program: Program,
    strong_attack: Attack,
    state: TrainingState,
    data: Data,
    order: Array,
    seed: Array,
    epsilon: Array,
    is_audit: Array,
) -> tuple[TrainingState, Finding]:
    """Trains on one batch against the strong attack. The method and its state sit it out."""
    attack, key = program.method_with(data.fields).attack, key_for(seed, state.step, "audit")
    assert attack is not None
    batch, learner = program.batch(state.step, data, order, seed), program.learner(state, seed)
    with program.products():
        found = in_norm(strong_attack, program.config.norm)(
            derive(key, "strong"), learner.classifier, batch, epsilon
        )
        learnt, descent = learner.descend(batch.images + found.delta, batch.labels)
        finding = jax.lax.cond(
            is_audit,
            lambda: audit(
                derive(key, "own"),
                attack,
                learner.classifier,
                batch,
                epsilon,
                descent.logits,
                program.config.norm,
            ),
            lambda: NO_FINDING,
        )
    return state.after(learnt), finding
