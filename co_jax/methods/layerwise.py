"""LAP: shifts the weights along with the images, the early layers most (Lin et al. 2024)."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from co_jax.attacks import UNIFORM, SignStep
from co_jax.errors import require_positive
from co_jax.learner import Learner, shifted
from co_jax.methods.adversarial import size_statistics
from co_jax.methods.penalties import Weight, weight_at
from co_jax.ops.keys import derive
from co_jax.types import Array, Batch, PyTree, Scalar, Statistics, Task


def kernel_places(learner: Learner, images: Array) -> PyTree:
    """For each kernel its place from 1, in the order that the network uses them; else 0."""
    leaves, structure = jax.tree.flatten(learner.variables["params"])

    def forward(*values: Array) -> Array:
        return learner.with_params(jax.tree.unflatten(structure, values)).as_evaluated(images)

    traced = jax.make_jaxpr(forward)(*leaves).jaxpr
    kernels = {id(each) for each in traced.invars if each.aval.ndim > 1}  # type: ignore[attr-defined]
    uses = (id(each) for equation in traced.eqns for each in equation.invars)
    places = {
        used: place
        for place, used in enumerate(dict.fromkeys(filter(kernels.__contains__, uses)), 1)
    }
    return jax.tree.unflatten(structure, [places.get(id(each), 0) for each in traced.invars])


@dataclass(frozen=True)
class Lap:
    """Kernel l of L gains β (1 - (ln l / ln L)^γ) ‖w‖ s / ‖s‖, and the usual update follows.

    s is the update that the optimiser would make at the attack's start. The shift stays.
    """

    attack: SignStep = SignStep(UNIFORM, step=1.25)
    strength: Weight = (0.002, 0.05)  # β
    fading: float = 0.3  # γ
    ascends: bool = False  # shift against s, and so up the loss, as AWP does

    def __post_init__(self) -> None:
        require_positive(self, "fading")

    def init(self, task: Task) -> None:
        return None

    def step(
        self, key: Array, learner: Learner, state: None, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, None, Statistics]:
        images, labels, _ = batch
        attack, params = self.attack, learner.variables["params"]
        origin, point = attack.starts(derive(key, "attack"), images, epsilon)
        plain = learner.replace(awp=0.0)
        trial, seen = plain.descend(images + point, labels, None, attack.label_smoothing)
        heading = attack.heading(derive(key, "heading"), seen.input_gradient)
        delta = attack.advance(origin, heading, images, epsilon)

        places = kernel_places(learner, images)
        last = max(*jax.tree.leaves(places), 2)
        strength = weight_at(self.strength, epsilon) * (-1 if self.ascends else 1)
        sizes = jax.tree.map(
            lambda place: place and strength * (1 - math.log(place, last) ** self.fading), places
        )
        update = jax.tree.map(jnp.subtract, trial.variables["params"], params)
        learner = learner.with_params(jax.tree.map(shifted, params, update, sizes))
        learner, descent = learner.descend(images + delta, labels)
        return learner, None, descent.statistics | size_statistics(delta)
