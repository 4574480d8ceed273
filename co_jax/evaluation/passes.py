"""The compiled parts of an evaluation, and the devices and batch widths that they run on.

The model's pass and a search's update compile apart, so the model compiles once for all gradient
attacks. The host drives the loop: it decides which images go on, and convolution gradients are
many times slower inside an XLA loop on the CPU.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from co_jax.attacks.search import Ball, Search, margin, objective_values
from co_jax.errors import UserError
from co_jax.images import is_nonzero, per_image, rows
from co_jax.losses import input_gradient, is_correct
from co_jax.types import Array, Classifier, PyTree

ROUNDING = float(np.finfo(np.float32).eps)  # of adding a perturbation to a pixel
CPU_BATCH_PIXELS = 100_000  # 32 CIFAR images; larger batches are no faster per image
ACCELERATOR_BATCH = 256


@dataclasses.dataclass(frozen=True)
class Devices:
    """All local devices, and the few batch widths that are ever compiled for them."""

    mesh: Mesh
    widths: tuple[int, ...]  # widest first

    @classmethod
    def local(cls, batch_size: int | None, pixels: int) -> "Devices":
        if batch_size is not None and batch_size < 1:
            raise UserError(f"The batch size is {batch_size}, but must be at least 1.")
        devices = jax.local_devices()
        on_cpu = devices[0].platform == "cpu"
        if batch_size is not None:
            share = math.ceil(batch_size / len(devices))
        elif on_cpu:
            share = 2 ** round(math.log2(np.clip(CPU_BATCH_PIXELS / pixels, 1, 128)))
        else:
            share = ACCELERATOR_BATCH
        # Narrower batches serve the last few images. An accelerator gains little from them.
        narrowest = 2 if on_cpu else 64
        shares = [share, *(part for part in (share // 4, share // 16) if part >= narrowest)]
        mesh = Mesh(np.array(devices), ("data",))
        return cls(mesh, tuple(part * len(devices) for part in shares))

    def width_for(self, count: int) -> int:
        return min((width for width in self.widths if width >= count), default=self.widths[0])

    def split(self, batch: PyTree) -> PyTree:
        return jax.device_put(batch, NamedSharding(self.mesh, PartitionSpec("data")))

    def replicate(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, NamedSharding(self.mesh, PartitionSpec()))


class Trials(NamedTuple):
    """A batch whose every row is one restart on one image."""

    images: Array
    labels: Array
    targets: Array
    indices: Array
    restarts: Array


class Verdicts(NamedTuple):
    """What the host needs to know about each point tried."""

    correct: Array
    margin: Array
    allowed: Array
    nan_logits: Array
    nan_gradient: Array
    zero_gradient: Array


class Probe(NamedTuple):
    logits: Array
    values: Array
    gradient: Array | None
    verdicts: Verdicts


@functools.partial(jax.jit, static_argnames="uses_gradient")
def probe(
    classifier: Classifier,
    points: Array,
    trials: Trials,
    objective: Array,
    epsilon: Array,
    uses_gradient: bool,
) -> Probe:
    """One pass of the model, with a check of the points that owes nothing to the attacks."""

    def values(logits: Array) -> Array:
        return objective_values(objective, logits, trials.labels, trials.targets)

    def logits_of(images: Array) -> Array:
        return classifier(images).astype(jnp.float32)

    gradient = None
    nan_gradient = zero_gradient = jnp.zeros(len(points), bool)
    with jax.default_matmul_precision("highest"):
        if uses_gradient:
            logits, gradient = input_gradient(logits_of, points, values)
            nan_gradient = jnp.any(rows(jnp.isnan(gradient)), axis=1)
            zero_gradient = ~is_nonzero(gradient)
            gradient = jnp.nan_to_num(gradient)
        else:
            logits = logits_of(points)
    near = jnp.abs(points - trials.images) <= epsilon + ROUNDING
    verdicts = Verdicts(
        correct=is_correct(logits, trials.labels),
        margin=margin(logits, trials.labels),
        allowed=jnp.all(rows(near & (points >= 0) & (points <= 1)), axis=1),
        nan_logits=jnp.any(jnp.isnan(logits), axis=1),
        nan_gradient=nan_gradient,
        zero_gradient=zero_gradient,
    )
    return Probe(logits, values(logits), gradient, verdicts)


def starts(search: Search, key: Array, trials: Trials, epsilon: Array) -> PyTree:
    def start(image: Array, index: Array, restart: Array) -> PyTree:
        own_key = jax.random.fold_in(jax.random.fold_in(key, index), restart)
        return search.start(own_key, Ball(image, epsilon))

    return jax.vmap(start)(trials.images, trials.indices, trials.restarts)


@functools.partial(jax.jit, static_argnames="search")
def restart(
    search: Search, key: Array, trials: Trials, epsilon: Array, states: PyTree, fresh: Array
) -> PyTree:
    """Starts the search anew in the `fresh` rows."""
    started = starts(search, key, trials, epsilon)
    return jax.tree.map(
        lambda new, old: jnp.where(per_image(fresh, new), new, old), started, states
    )


@functools.partial(jax.jit, static_argnames="search")
def advance(
    search: Search,
    states: PyTree,
    images: Array,
    epsilon: Array,
    steps: Array,
    values: Array,
    gradients: PyTree,
) -> PyTree:
    def update(state: PyTree, image: Array, step: Array, value: Array, gradient: Array) -> PyTree:
        return search.update(state, Ball(image, epsilon), step, value, gradient)

    return jax.vmap(update)(states, images, steps, values, gradients)
