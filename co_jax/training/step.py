"""The training step, as a pure function of the state, the data, the seed and the radius."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from co_jax import devices, hardware, settings
from co_jax.data.augmentation import cut_mix
from co_jax.data.batches import Examples, StreamedBatch, epoch_order
from co_jax.data.description import DataDescription
from co_jax.learner import Learner
from co_jax.network import DTYPES, Network, products_in
from co_jax.ops.images import per_image, to_unit_range
from co_jax.ops.keys import key_for
from co_jax.optimizers import Clock
from co_jax.options.config import Config
from co_jax.types import Array, Batch, Method, PyTree, Statistics, Task

# Runs that differ only in these share their compiled step. Any other field compiles anew.
NOT_COMPILED = (
    *("seed", "data", "fork", "guard", "audit", "measure", "stop_on_collapse"),
    *("checkpoint_every", "checkpoint_seconds", "search_precision", "extra_data", "extra_share"),
)
LEARNERS_SETTINGS = {*settings.field_names(Learner)} & {*settings.field_names(Config)}


class Data(NamedTuple):
    """What a step reads and does not change."""

    images: Examples | StreamedBatch
    extra: Examples | None = None  # in the batch's own order; see `ExtraStream`
    fields: Sequence[PyTree] = ()  # those of the method's that hold arrays


class TrainingState(NamedTuple):
    """All that a checkpoint holds."""

    step: Array  # batches finished
    variables: PyTree
    average: PyTree
    optimizer: PyTree
    method: PyTree
    totals: Statistics  # summed over the current epoch
    grips: PyTree = None  # for each batch of the epoch: its audit's, or NaN
    guard: PyTree = None

    def bare(self) -> "TrainingState":
        """What the method's step takes, which is the same with audits and without."""
        return self._replace(grips=None, guard=None)

    def without_totals(self) -> "TrainingState":
        return self._replace(totals=devices.replicate(dict.fromkeys(self.totals, np.float32(0))))

    def after(self, learner: Learner) -> "TrainingState":
        """One batch on, with what the learner has made of it."""
        learnt = {"variables": learner.variables, "average": learner.average}
        return self._replace(step=self.step + 1, optimizer=learner.optimizer_state, **learnt)


@dataclasses.dataclass(frozen=True)
class Program:
    """What is fixed at compilation. Runs that differ only in seed or radius share one."""

    config: Config
    network: Network
    image_shape: tuple[int, ...]
    train_examples: int
    num_classes: int

    @classmethod
    def of(cls, config: Config, data: DataDescription, train_examples: int) -> "Program":
        dtype = DTYPES[hardware.resolve_precision(config.precision)]
        blank: dict[str, Any] = {name: getattr(Config, name, "") for name in NOT_COMPILED}
        # A guard sets the radius itself.
        warmup = 0.0 if config.guard else config.epsilon_warmup
        optimizer = config.optimizer.for_model(config.model)
        return cls(
            dataclasses.replace(
                config, epsilon=0.0, epsilon_warmup=warmup, optimizer=optimizer, **blank
            ),
            data.network(config.model).with_fields(dtype=dtype),
            data.image_shape,
            train_examples,
            data.num_classes,
        )

    @property
    def method(self) -> Method:
        return self.config.bound_method

    def method_with(self, fields: Sequence[PyTree]) -> Method:
        """With its arrays as a program's arguments, which would else be compiled into it."""
        return settings.with_arrays(self.method, fields) if fields else self.method

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.train_examples // self.config.batch_size)

    @property
    def total_steps(self) -> int:
        return self.config.epochs * self.steps_per_epoch

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.config.batch_size, *self.image_shape

    def init(
        self, seed: Array, held_out: Examples, fields: Sequence[PyTree] = (), first: PyTree = None
    ) -> TrainingState:
        """The state before training, with no totals yet. `first` variables may lack a head."""
        step = jnp.zeros((), jnp.int32)
        variables = self.network.init(key_for(seed, 0, "weights"), self.image_shape)
        if first is not None:
            variables = first | {"params": variables["params"] | first["params"]}
        rule = self.config.optimizer.transformation(Clock(step, self.total_steps))
        count = len(held_out.labels)
        validation = held_out.batch(jnp.arange(count)) if count else None
        sizes = self.num_classes, self.config.augmentation.padding
        start = key_for(seed, 0, "method's state"), self.network.classifier(variables)
        task = Task(self.batch_shape, self.train_examples + count, validation, *sizes, *start)
        average = None if self.config.average_decay is None else variables
        method = self.method_with(fields).init(task)
        state = TrainingState(step, variables, average, rule.init(variables["params"]), method, {})
        # Weak types would make the second step compile again.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)

    def order(self, seed: Array, epoch: Array) -> Array:
        return epoch_order(seed, epoch, self.train_examples, self.config.batch_size)

    def rate(self, step: Array) -> Array:
        """The learning rate of the latest of `step` batches."""
        return self.config.optimizer.rate_at(Clock(step - 1, self.total_steps))

    def step(
        self, state: TrainingState, data: Data, order: Array, seed: Array, epsilon: Array
    ) -> TrainingState:
        """One batch, whose statistics are added to the epoch's."""
        learnt = self.learn(state._replace(totals={}), data, order, seed, epsilon)
        goes_on = state.step % self.steps_per_epoch > 0
        totals = {
            name: value + jnp.where(goes_on, state.totals[name], 0.0)
            for name, value in learnt.totals.items()
        }
        return learnt._replace(totals=totals)

    # Traced once, for the statistics' names, and then found again by `step`.
    @functools.partial(jax.jit, static_argnums=0, inline=True)
    def learn(
        self, state: TrainingState, data: Data, order: Array, seed: Array, epsilon: Array
    ) -> TrainingState:
        """Lets the method attack the next batch, and descend."""
        batch, epsilon = self.batch(state.step, data, order, seed), self.radius(state, epsilon)
        key = key_for(seed, state.step, "method")
        with self.products():
            learner, method_state, statistics = self.method_with(data.fields).step(
                key, self.learner(state, seed), state.method, batch, epsilon
            )
        totals = {name: jnp.float32(value) for name, value in statistics.items()}
        return state.after(learner)._replace(method=method_state, totals=totals)

    def batch(self, step: Array, data: Data, order: Array, seed: Array) -> Batch:
        """Gathered and augmented."""
        indices = devices.split_by_image(order[step % self.steps_per_epoch])
        real, count = data.images, len(indices)
        pixels = real.pixels[:count] if isinstance(real, StreamedBatch) else real.pixels[indices]
        taken = Examples(pixels, real.labels[indices], real.positions[indices])
        if data.extra:
            is_extra = jnp.asarray(data.extra.positions[:count] >= 0)
            taken = jax.tree.map(
                lambda a, b: jnp.where(per_image(is_extra, b), a[:count], b), data.extra, taken
            )
        pixels, labels, positions = devices.split_by_image(taken)
        pixels = self.config.augmentation(key_for(seed, step, "augmentation"), pixels)
        batch = Batch(to_unit_range(pixels), labels, positions)
        return devices.split_by_image(self.mixed(batch, key_for(seed, step, "cutmix")))

    def mixed(self, batch: Batch, key: Array) -> Batch:
        chance = self.config.augmentation.cutmix
        return cut_mix(key, batch, self.num_classes, chance) if chance else batch

    def blank_batch(self) -> Batch:
        """To trace a step with."""
        numbers = jnp.zeros(self.config.batch_size, jnp.int32)
        return self.mixed(Batch(jnp.zeros(self.batch_shape), numbers, numbers), jax.random.key(0))

    def radius(self, state: TrainingState, epsilon: Array) -> Array:
        if not self.config.epsilon_warmup:
            return epsilon
        return epsilon * jnp.minimum(
            (state.step + 1) / (self.config.epsilon_warmup * self.total_steps), 1
        )

    def products(self) -> contextlib.AbstractContextManager[None]:
        is_float32 = hardware.resolve_precision(self.config.precision) == "float32"
        return products_in("float32") if is_float32 else contextlib.nullcontext()

    def learner(self, state: TrainingState, seed: Array) -> Learner:
        return Learner(
            variables=state.variables,
            optimizer_state=state.optimizer,
            average=state.average,
            step=state.step,
            key=key_for(seed, state.step, "model"),
            part=jnp.float32(1),
            network=self.network,
            total_steps=self.total_steps,
            steps_per_epoch=self.steps_per_epoch,
            **{name: getattr(self.config, name) for name in LEARNERS_SETTINGS},
            view=self.config.augmentation.view(
                key_for(seed, state.step, "augmentation"), self.batch_shape
            ),
        )
