"""Optimisers and their schedules. A schedule spans the run, however many epochs it has."""

import contextlib
import itertools
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from co_jax.errors import UserError, require, require_fraction, require_positive
from co_jax.freezing import read_rates, with_rates
from co_jax.models.nnx_model import NNXModel, ParamTree
from co_jax.traces import trace_digest
from co_jax.types import Array, PyTree, Scalar

NEWTON_SCHULZ_STEPS, MUON_ADAM_BETAS = 4, (0.9, 0.95)
# By their state, optimisers that would train without complaint, and give a wrong model.
UNUSABLE = {
    optax.contrib.ScheduleFreeState: "Schedule-free optimisers cannot be used: their trained "
    "weights are not the parameters. Pass a usual one, with `average_decay=0.999`.",
    optax.contrib.SAMState: "Optax's SAM cannot be used: every other update leaves the parameters "
    "perturbed. Pass the optimiser inside it, with `awp=0.01`.",
    optax.contrib.DifferentiallyPrivateAggregateState: "DP-SGD cannot be used: it needs each "
    "image's own gradient. Pass another `optimizer`.",
}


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
    """SGD, Adam or AdamW as in PyTorch, which decay every parameter; or `muon`."""

    kind: Literal["sgd", "adam", "adamw", "muon"] = "sgd"
    learning_rate: float = 0.1
    schedule: Schedule = Schedule()
    momentum: float = 0.9  # Adam's β₁
    lowest_momentum: float | None = None  # if set, momentum falls to this where the rate peaks
    weight_decay: float = 5e-4
    clip_norm: float | None = None  # the longest that all gradients together may be, before decay
    adam_rate: float = 0.01  # under Muon, the learning rate of the parameters that it leaves
    frozen: tuple[str, ...] = ()  # patterns of the parameters that a learner never moves
    rates: tuple[str, ...] = ()  # each PATTERN:FACTOR multiplies those parameters' learning rate

    def __post_init__(self) -> None:
        read_rates(self.rates)
        require_positive(self, "learning_rate", "clip_norm", "adam_rate")
        require_fraction(self, "momentum", "lowest_momentum")

    def rate_at(self, clock: Clock) -> Array:
        return self.learning_rate * self.schedule.read(self.schedule.factors, clock)

    def momentum_at(self, clock: Clock) -> Scalar:
        if self.lowest_momentum is None:
            return self.momentum
        factors = self.schedule.factors
        values = [self.lowest_momentum if f == max(factors) else self.momentum for f in factors]
        return self.schedule.read(tuple(values), clock)

    def for_model(self, module: nn.Module) -> "Optimizer":
        return self

    def transformation(self, clock: Clock) -> optax.GradientTransformation:
        """The rate comes from the clock, not from the state, so a resume cannot restart it."""
        rate, momentum = self.rate_at(clock), self.momentum_at(clock)
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        if self.kind == "muon":
            adam_rate = rate * self.adam_rate / self.learning_rate
            adam = optax.adamw(adam_rate, *MUON_ADAM_BETAS, weight_decay=self.weight_decay)
            rules = {"muon": muon(rate, momentum, self.rates), "adam": with_rates(self.rates, adam)}
            return optax.chain(clip, optax.partition(rules, _muon_or_adam))
        if self.kind == "adamw":
            adamw = optax.adamw(rate, momentum, weight_decay=self.weight_decay)
            return optax.chain(clip, with_rates(self.rates, adamw))
        rule = optax.sgd(rate, momentum) if self.kind == "sgd" else optax.adam(rate, momentum)
        rule = with_rates(self.rates, rule)
        # Nested, so that the rule keeps its place in a checkpoint.
        return optax.chain(optax.chain(clip, optax.add_decayed_weights(self.weight_decay)), rule)


def muon(
    rate: Scalar, momentum: Scalar, rates: tuple[str, ...] = ()
) -> optax.GradientTransformation:
    """Jordan et al.'s Muon for convolution kernels, each taken as outputs × the rest.

    In place of weight decay, each is first scaled to length √outputs. That is about the length of
    its orthogonal update, so `rate` is the share by which it moves, at any width.
    """

    def axes(kernels: PyTree) -> PyTree:
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers((0, 1, 2), 3), kernels)

    def rescaling(update: Array, kernel: Array | None) -> Array:
        assert kernel is not None
        length = jnp.linalg.vector_norm(kernel)
        return update + kernel * jnp.where(length > 0, kernel.shape[-1] ** 0.5 / length - 1, 0)

    return optax.chain(
        optax.contrib.scale_by_muon(
            ns_steps=NEWTON_SCHULZ_STEPS, beta=momentum, weight_dimension_numbers=axes
        ),
        with_rates(rates, optax.scale_by_learning_rate(rate)),
        optax.stateless_with_tree_map(rescaling),
    )


def _muon_or_adam(params: PyTree) -> PyTree:
    """Muon suits hidden layers, so a kernel that reads the image's few channels is left to Adam."""
    labels = jax.tree.map(lambda x: "muon" if x.ndim == 4 and x.shape[2] > 4 else "adam", params)
    require(
        "muon" in jax.tree.leaves(labels),
        "optimizer.kind=muon moves hidden convolutions, and this model has none. Choose another "
        "kind, or pass optax.contrib.muon as `optimizer`.",
    )
    return labels


@dataclass(frozen=True)
class OptaxOptimizer:
    """Any Optax optimiser. It brings its own schedule, which counts updates in its state."""

    digest: str  # of what it was made from, which is all that a run can save of it
    rule: optax.GradientTransformation | None = field(default=None, metadata={"setting": False})
    tree: ParamTree | None = field(default=None, metadata={"setting": False})
    frozen: tuple[str, ...] = ()  # these two as for `Optimizer`
    rates: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        read_rates(self.rates)

    def rate_at(self, clock: Clock) -> Array:
        """Optax does not tell."""
        return jnp.float32(jnp.nan)

    def for_model(self, module: nn.Module) -> "OptaxOptimizer":
        """Shows it an NNX module's own tree, in the form that its masks and labels are for."""
        if not isinstance(module, NNXModel):
            return self
        forms = {"boxed": (False, False), "pure": (True, False), "anonymous": (False, True)}
        bound = {n: replace(self, tree=ParamTree(module.graph, *each)) for n, each in forms.items()}
        boxed, pure = (bound[name]._update_digest(module) for name in ("boxed", "pure"))
        # A mask that reads the end of a path finds its names in only one of the two.
        suits_pure = boxed in (None, pure) or boxed == bound["anonymous"]._update_digest(module)
        return bound["pure" if pure and suits_pure else "boxed"]

    def _update_digest(self, module: NNXModel) -> str | None:
        def update(params: PyTree, gradients: PyTree, loss: Array) -> PyTree:
            rule = self.transformation(Clock(0, 1))
            return rule.update(gradients, rule.init(params), params, value=loss)[0]

        with contextlib.suppress(UserError):
            return trace_digest(update, module.graph.params, module.graph.params, jnp.float32(0))
        return None

    def transformation(self, clock: Clock) -> optax.GradientTransformationExtraArgs:
        """The user's own, with a state that holds no random keys, which cannot be saved."""
        require(
            self.rule is not None,
            "This run was trained with an Optax optimiser, which its folder cannot hold. Pass "
            "the same one again as `optimizer`.",
        )
        rule = optax.with_extra_args_support(self.rule)
        shown, by_name = (self.tree.state, self.tree.by_name) if self.tree else (_same, _same)

        @_explained()
        def init(params: PyTree) -> PyTree:
            state = rule.init(shown(params))
            _check_state(state)
            return jax.tree.map(_without_key, state)

        @_explained()
        def update(gradients: PyTree, state: PyTree, params: PyTree, **extra: Any) -> PyTree:
            state = jax.tree.map(_as_in, state, jax.eval_shape(rule.init, shown(params)))
            updates, state = rule.update(shown(gradients), state, shown(params), **extra)
            return by_name(updates), jax.tree.map(_without_key, state)

        return with_rates(self.rates, optax.GradientTransformationExtraArgs(init, update))


def _check_state(state: PyTree) -> None:
    for part in jax.tree.leaves(state, is_leaf=lambda node: type(node) in UNUSABLE):
        require(type(part) not in UNUSABLE, UNUSABLE.get(type(part), ""))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        raise UserError(
            f"The `optimizer` cannot train this model ({cause}). It is given the gradients, the "
            "parameters and the loss as `value`. So line searches, Sophia and Lookahead cannot be "
            "used, and masks must have the parameters' tree."
        ) from error


def _same(tree: PyTree) -> PyTree:
    return tree


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def _without_key(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _as_in(leaf: Any, original: jax.ShapeDtypeStruct) -> Any:
    return jax.random.wrap_key_data(leaf) if _is_key(original) else leaf
