"""Counts a method's passes through the network, forward and backward, without running it."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from co_jax import costs
from co_jax.learner import Learner
from co_jax.network import Network
from co_jax.types import Array, Batch, PyTree

if TYPE_CHECKING:  # importing that package imports this module
    from co_jax.training.step import Program, TrainingState


@jax.jit
def one_pass(logits: Array) -> Array:
    """Stays a named call in a traced program, and so does its gradient."""
    return 2 * logits


@dataclasses.dataclass(frozen=True)
class _MarkedNetwork(Network):
    def apply(
        self, variables: PyTree, images: Array, *, train: bool, key: Array | None = None
    ) -> tuple[Array, PyTree]:
        logits, updated = super().apply(variables, images, train=train, key=key)
        return one_pass(logits), updated

    def intermediates(
        self, variables: PyTree, images: Array, *, train: bool, key: Array | None = None
    ) -> dict[str, Array]:
        """Each depends on one marked value for each image, and so does its gradient."""
        outputs = super().intermediates(variables, images, train=train, key=key)
        total = sum(x.sum() for x in outputs.values())
        mark = one_pass(jnp.full((len(images), 1), total)).sum()
        return {name: x + mark.astype(x.dtype) for name, x in outputs.items()}


def method_passes(program: "Program", shapes: "TrainingState") -> float:
    """For each image: FGSM's step has two forward and two backward, so 4.

    A branch counts as its cheapest side, and a loop of unknown length as one round.
    """

    def step(key: Array, learner: Learner, state: PyTree, batch: Batch, epsilon: Array) -> PyTree:
        return program.method.step(key, learner, state, batch, epsilon)

    return _passes(step, program, shapes)


def attack_passes(program: "Program", shapes: "TrainingState") -> float:
    def attack(key: Array, learner: Learner, _: PyTree, batch: Batch, epsilon: Array) -> PyTree:
        assert program.method.attack is not None
        return program.method.attack(key, learner.classifier, batch, epsilon)

    return _passes(attack, program, shapes)


def _passes(work: Callable[..., PyTree], program: "Program", shapes: "TrainingState") -> float:
    network, size = program.network, program.config.batch_size
    marked = _MarkedNetwork(network.module, network.mean, network.deviation)

    def traced(state: "TrainingState", epsilon: Array) -> PyTree:
        learner = program.learner(state, jnp.uint32(0)).replace(network=marked)
        return work(learner.key, learner, state.method, program.blank_batch(), epsilon)

    return costs.count(jax.make_jaxpr(traced)(shapes, 0.0), _images_passed).least / size


def _images_passed(equation: Any) -> int:
    is_pass = equation.params.get("name") == "one_pass"
    return sum(math.prod(value.aval.shape[:-1]) for value in equation.outvars[:1]) * is_pass
