"""The monitor's attacks, as pure functions. They search in any precision, and judge in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from co_jax import devices, hardware
from co_jax.attacks import FGSM, PGD, in_norm
from co_jax.data.batches import Examples
from co_jax.evaluation.searches.apgd import APGD, Ascent
from co_jax.evaluation.searches.search import Ball
from co_jax.hardware import Precision
from co_jax.network import in_precision, products_in
from co_jax.norms import NormName
from co_jax.ops.images import joined, per_image
from co_jax.ops.keys import derive, key_for
from co_jax.ops.losses import input_gradient, is_correct, log_odds, loss_gradient, margin
from co_jax.types import Array, Attack, Batch, Classifier, Statistics

PGD_10 = PGD(steps=10, step=0.25)
RECHECKED = 16  # survivors of a fast PGD-10 that are attacked again in float32
STRONG = APGD(steps=50)
STRONG_SAMPLE = 64  # of PGD-10's survivors
CPU_CHUNK = 32  # the fewest images in a pass, where broken ones are spared
BEYOND_ROUNDING = 1e-3  # a lead that no other float32 pass can reverse


class Walk(NamedTuple):
    """FGSM's perturbation, and the one of PGD's that came closest to breaking the image."""

    fgsm: Array
    closest: Array
    margin: Array


class Attacked(NamedTuple):
    right: Statistics  # by image, under each accuracy's name
    margins: Array  # PGD's highest, on the images that survive
    starts: Array


class Recheck(NamedTuple):
    """Masks over the images."""

    near: Array
    drawn: Array
    broken: Array


class Tried(NamedTuple):
    """Masks over the images."""

    chosen: Array
    broken: Array


def lead_of(logits: Array, labels: Array) -> Array:
    """Positive where an image is wrong."""
    return jnp.where(jnp.isnan(logits).any(axis=1), jnp.inf, margin(logits, labels))


def _leads_and_gradients(
    classifier: Classifier, points: Array, labels: Array, wanted: Array | None
) -> tuple[Array, Array]:
    """Given which images are `wanted`, it leaves most of the others at -inf and zero."""
    if wanted is None:
        logits, gradient = loss_gradient(classifier, points, labels)
        return lead_of(logits, labels), gradient
    order, size = jnp.argsort(~wanted), -(-len(points) // (len(points) // CPU_CHUNK))

    def add_chunk(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen = jax.lax.dynamic_slice_in_dim(order, index * size, size)
        new = _leads_and_gradients(classifier, points[chosen], labels[chosen], None)
        return jax.tree.map(lambda old, part: old.at[chosen].set(part), found, new)

    nothing = jnp.full(len(points), -jnp.inf, jnp.float32), jnp.zeros_like(points)
    return jax.lax.fori_loop(0, -(-wanted.sum() // size), add_chunk, nothing)


def walk(
    norm: NormName,
    classifier: Classifier,
    batch: Batch,
    start: Array,
    epsilon: Array,
    spares_broken: bool = False,
) -> Walk:
    """One loop, and so one copy of the network: its first pass is FGSM's, and the rest PGD's."""
    images, pgd, fgsm = batch.images, in_norm(PGD_10, norm), PGD(1, 1.0, threat_norm=norm)

    def advance(index: Array, carry: tuple[Array, Walk]) -> tuple[Array, Walk]:
        delta, found = carry
        wanted = found.margin < BEYOND_ROUNDING if spares_broken else None
        lead, gradient = _leads_and_gradients(classifier, images + delta, batch.labels, wanted)
        is_first = index == 0
        is_closer = ~is_first & (lead >= found.margin)
        found = Walk(
            jnp.where(is_first, fgsm.advance(delta, gradient, images, epsilon), found.fgsm),
            jnp.where(per_image(is_closer, delta), delta, found.closest),
            jnp.where(is_closer, lead, found.margin),
        )
        return jnp.where(is_first, start, pgd.advance(delta, gradient, images, epsilon)), found

    zeros = jnp.zeros_like(images)
    nothing = Walk(zeros, zeros, jnp.full(len(images), -jnp.inf, jnp.float32))
    return jax.lax.fori_loop(0, PGD_10.steps + 2, advance, (zeros, nothing))[1]


def attack_batch(
    norm: NormName,
    attack: Attack | None,
    size: int,
    precision: Precision,
    classifier: Classifier,
    examples: Examples,
    seed: Array,
    epsilon: Array,
    first: Array,
) -> Attacked:
    """`size` images from `first` on. Places past the end wrap round."""
    places = (first + jnp.arange(size)) % len(examples.labels)
    batch, key = devices.split_by_image(examples.batch(places)), key_for(seed, first, "monitor")
    fast = in_precision(classifier, precision)
    start = in_norm(PGD_10, norm).start(key, batch.images, epsilon)
    # One CPU pays for each image, and only in float32 is a broken one sure to stay so.
    on_one_cpu = not hardware.is_accelerator() and devices.mesh().size == 1
    spares_broken = on_one_cpu and precision == "float32" and size >= 2 * CPU_CHUNK
    with products_in(precision):
        found = walk(norm, fast, batch, start, epsilon, spares_broken)
        deltas = [jnp.zeros_like(start), found.fgsm, found.closest]
        if attack not in (None, in_norm(FGSM, norm)):
            assert attack is not None
            deltas.append(attack(derive(key, "attack"), fast, batch, epsilon).delta)
    clean, fgsm, pgd, *own = jax.lax.map(
        lambda delta: is_correct(classifier(batch.images + delta), batch.labels), jnp.stack(deltas)
    )
    right = {"clean_accuracy": clean, "fgsm_accuracy": fgsm, "pgd_accuracy": clean & pgd}
    if attack is not None:
        right["training_attack_accuracy"] = own[0] if own else fgsm
    return Attacked(right, found.margin, start)


def recheck(
    norm: NormName,
    classifier: Classifier,
    examples: Examples,
    epsilon: Array,
    batches: Sequence[Attacked],
) -> Recheck:
    """PGD-10 in float32, from the same starts, on the nearest misses and other survivors."""
    count = len(examples.labels)
    attacked = joined(batches, count)
    survived, nobody = attacked.right["pgd_accuracy"], jnp.zeros(count, bool)
    nearest = jnp.argsort(jnp.where(survived, -attacked.margins, jnp.inf))[: RECHECKED // 2]
    near = nobody.at[nearest].set(True) & survived
    # The images are in no order, so the first of the others are as good as a draw.
    others = survived & ~near
    drawn = others & (jnp.cumsum(others) <= RECHECKED // 2)
    chosen = jnp.argsort(~(near | drawn))[:RECHECKED]
    with products_in("float32"):
        found = walk(norm, classifier, examples.batch(chosen), attacked.starts[chosen], epsilon)
    return Recheck(near, drawn, nobody.at[chosen].set(found.margin > 0) & survived)


def climb(
    norm: NormName, key: Array, classifier: Classifier, batch: Batch, epsilon: Array
) -> tuple[Array, Array]:
    """The strong attack's points that came closest to breaking the images, and how close."""
    ball = Ball(batch.images, jnp.full(len(batch.images), epsilon), norm)
    update = jax.vmap(STRONG.update, (0, 0, None, 0, 0))

    def advance(step: Array, carry: tuple[Ascent, Array, Array]) -> tuple[Ascent, Array, Array]:
        state, closest, highest = carry
        logits, gradient = input_gradient(
            classifier, state.point, lambda logits: log_odds(logits, batch.labels)
        )
        lead, value = lead_of(logits, batch.labels), log_odds(logits, batch.labels)
        closest = jnp.where(per_image(lead >= highest, closest), state.point, closest)
        state = update(state, ball, step, value, jnp.nan_to_num(gradient))
        return state, closest, jnp.maximum(lead, highest)

    start = jax.vmap(STRONG.start)(jax.random.split(key, len(batch.images)), ball)
    carry = start, start.point, start.best_value
    return jax.lax.fori_loop(0, STRONG.steps + 1, advance, carry)[1:]


def attack_survivors(
    norm: NormName,
    precision: Precision,
    classifier: Classifier,
    examples: Examples,
    seed: Array,
    epsilon: Array,
    batches: Sequence[Attacked],
) -> Tried:
    """The strong attack, on a sample of PGD-10's survivors.

    They are evenly spaced from the nearest miss to the safest image. Where PGD-10 is nearly enough,
    only near misses break, and so their share is far less noisy than in a random sample.
    """
    count = len(examples.labels)
    attacked, size = joined(batches, count), min(STRONG_SAMPLE, count)
    survived, nobody = attacked.right["pgd_accuracy"], jnp.zeros(count, bool)
    ranked = jnp.argsort(jnp.where(survived, -attacked.margins, jnp.inf))
    chosen = ranked[(2 * jnp.arange(size) + 1) * survived.sum() // (2 * size)]
    batch, key = devices.split_by_image(examples.batch(chosen)), key_for(seed, 0, "strong attack")
    with products_in(precision):
        closest, lead = climb(norm, key, in_precision(classifier, precision), batch, epsilon)
    if precision != "float32":
        lead = lead_of(classifier(closest), batch.labels)
    masks = nobody.at[chosen].set(True), nobody.at[chosen].max(lead > 0)
    return Tried(*(mask & survived for mask in masks))
