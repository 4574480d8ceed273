"""Optimisers and their schedules. A schedule spans the run, however many epochs it has."""

import itertools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax.numpy as jnp
import optax

from co_jax.errors import require, require_fraction, require_positive
from co_jax.types import Array, Scalar


class Clock(NamedTuple):
    """Where an update stands in the run."""

    step: Array | int  # batches finished before this one
    total_steps: int
    part: Scalar = 1.0  # the share of this batch's updates that are done after this one


@dataclass(frozen=True)
class Schedule:
    """Multiples of the learning rate (`factors`) at fractions of the run (`at`)."""

    at: tuple[float, ...] = (0.0,)
    factors: tuple[float, ...] = (1.0,)
    between: Literal["constant", "linear", "cosine"] = "constant"
    stairs: int | None = None  # if set, the rate changes only this many times, evenly spaced

    def __post_init__(self) -> None:
        require(self.stairs is None or self.stairs > 1, "stairs must be at least 2, or none.")
        rising = all(a < b for a, b in itertools.pairwise(self.at))
        require(
            len(self.at) == len(self.factors) and rising and self.at[0] == 0 and self.at[-1] <= 1,
            "A schedule's `at` must rise from 0 to at most 1, with one of `factors` for each.",
        )

    def read(self, values: tuple[float, ...], clock: Clock) -> Array:
        """The curve through `values`, one for each of `at`."""
        if self.between == "constant":
            # Whole steps, so that rounding never moves a drop by one.
            firsts = jnp.array([round(share * clock.total_steps) for share in self.at])
            return jnp.array(values)[jnp.sum(clock.step >= firsts) - 1]
        if self.stairs is None:
            position = (clock.step + clock.part) / clock.total_steps
        else:
            position = clock.step * self.stairs // clock.total_steps / (self.stairs - 1)
        knots = jnp.arange(len(self.at), dtype=jnp.float32)
        knot = jnp.interp(position, jnp.array(self.at), knots)
        if self.between == "cosine":
            knot = jnp.floor(knot) + (1 - jnp.cos(jnp.pi * (knot % 1))) / 2
        return jnp.interp(knot, knots, jnp.array(values))


@dataclass(frozen=True)
class Optimizer:
    """SGD, Adam or AdamW as in PyTorch. Weight decay applies to every parameter."""

    kind: Literal["sgd", "adam", "adamw"] = "sgd"
    learning_rate: float = 0.1
    schedule: Schedule = Schedule()
    momentum: float = 0.9  # Adam's β₁
    lowest_momentum: float | None = None  # if set, momentum falls to this where the rate peaks
    weight_decay: float = 5e-4
    clip_norm: float | None = None  # the longest that all gradients together may be, before decay

    def __post_init__(self) -> None:
        require_positive(self, "learning_rate", "clip_norm")
        require_fraction(self, "momentum", "lowest_momentum")

    def rate_at(self, clock: Clock) -> Array:
        return self.learning_rate * self.schedule.read(self.schedule.factors, clock)

    def momentum_at(self, clock: Clock) -> Scalar:
        if self.lowest_momentum is None:
            return self.momentum
        factors = self.schedule.factors
        values = [self.lowest_momentum if f == max(factors) else self.momentum for f in factors]
        return self.schedule.read(tuple(values), clock)

    def transformation(self, clock: Clock) -> optax.GradientTransformation:
        """The rate comes from the clock, not from the state, so a resume cannot restart it."""
        rate, momentum = self.rate_at(clock), self.momentum_at(clock)
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        if self.kind == "adamw":
            return optax.chain(clip, optax.adamw(rate, momentum, weight_decay=self.weight_decay))
        rule = optax.sgd(rate, momentum) if self.kind == "sgd" else optax.adam(rate, momentum)
        # Nested, so that the rule keeps its place in a checkpoint.
        return optax.chain(optax.chain(clip, optax.add_decayed_weights(self.weight_decay)), rule)


@dataclass(frozen=True)
class OptaxOptimizer:
    """Any Optax optimiser. It brings its own schedule, which counts updates in its state."""

    digest: str  # of what it was made from, which is all that a run can save of it
    rule: optax.GradientTransformation | None = field(default=None, metadata={"setting": False})

    def rate_at(self, clock: Clock) -> Array:
        """Optax does not tell."""
        return jnp.float32(jnp.nan)

    def transformation(self, clock: Clock) -> optax.GradientTransformation:
        require(
            self.rule is not None,
            "This run was trained with an Optax optimiser, which its folder cannot hold. From "
            "Python, pass the same one again as `optimizer`.",
        )
        assert self.rule is not None
        return self.rule
