"""A configuration bound to its data and devices. It touches no files."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np

from co_jax import devices
from co_jax._core import hardware
from co_jax._core.rows import is_reserved
from co_jax.data import Dataset
from co_jax.data.batches import Examples, default_validation, hold_out
from co_jax.data.description import DataDescription
from co_jax.errors import UserError, require
from co_jax.network import DTYPES
from co_jax.options.config import Config
from co_jax.training.step import Program, TrainingState


class Compiled(NamedTuple):
    init: Any
    order: Any
    step: Any
    rate: Any
    copy: Any


@functools.lru_cache(maxsize=4)
def compile_program(program: Program) -> Compiled:
    jit = functools.partial(devices.jit, deterministic=program.deterministic)
    return Compiled(
        init=jit(program.init),
        order=jit(program.order),
        step=jit(program.step, donate_argnums=0),
        rate=jit(program.rate),
        copy=jit(lambda tree: jax.tree.map(jnp.copy, tree)),
    )


def validation_count(config: Config, dataset: Dataset) -> int:
    if config.validation is None:
        return default_validation(len(dataset.train_labels))
    return config.validation


def check_method_output(state: TrainingState) -> None:
    """Refuses now what would otherwise fail, or corrupt the metrics, after an epoch."""
    for name, total in state.totals.items():
        require(
            total.shape == () and not is_reserved(name),
            f"The method's statistic {name!r} must be a scalar, and not named as a built-in one.",
        )
    for leaf in jax.tree.leaves(state.method):
        require(
            leaf.size and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key),
            "A method's state cannot hold empty arrays or random keys. Each step gets a new key.",
        )


class Trainer:
    """Building one checks the whole step, without compiling or running it."""

    def __init__(self, config: Config, dataset: Dataset) -> None:
        validation = validation_count(config, dataset)
        self.config = dataclasses.replace(config, validation=validation)
        self.description = DataDescription.of(dataset, config.standardize)

        train, held_out = hold_out(dataset, validation)
        test = Examples(dataset.test_images, dataset.test_labels)
        self.monitored = (held_out if validation else test).first(config.monitor_examples)
        require(
            config.batch_size <= len(train.labels),
            f"A batch of {config.batch_size} is more than the {len(train.labels)} training "
            "images. Lower it with `overrides=['batch_size=N']`.",
        )
        dtype = DTYPES[hardware.resolve_precision(config.precision)]
        self.program = Program(
            network=self.description.network(config.model).with_fields(dtype=dtype),
            method=config.method,
            optimizer=config.optimizer,
            augmentation=config.augmentation,
            image_shape=self.description.image_shape,
            train_examples=len(train.labels),
            batch_size=config.batch_size,
            epochs=config.epochs,
            epsilon_warmup=config.epsilon_warmup,
            label_smoothing=config.label_smoothing,
            average_decay=config.average_decay,
            true_float32=dtype == jnp.float32,
            deterministic=config.deterministic,
        )
        self.compiled = compile_program(self.program)
        self.rate, self.copy = self.compiled.rate, self.compiled.copy
        self.data, self.held_out = devices.replicate((train, held_out))
        self.seed = devices.replicate(np.uint32(config.seed))
        self.epsilon = devices.replicate(np.float32(config.epsilon))
        self._latest_order: tuple[int, jax.Array] | None = None
        try:
            self.shapes = self._state_shapes()
        except flax.errors.InvalidRngError:
            raise UserError(
                "The model draws random numbers when it is evaluated. Give its __call__ a `train` "
                "argument, and turn dropout off when that is false."
            ) from None

    def lowered(self, with_init: bool) -> Iterator[jax.stages.Lowered]:
        """The programs that training calls, the slowest to compile first."""
        compiled, state = self.compiled, devices.abstract(self.shapes)
        yield compiled.step.lower(state, *self._step_arguments())
        if with_init:
            yield compiled.init.lower(self.seed, self.held_out)
        yield compiled.order.lower(self.seed, np.int32(0))
        yield compiled.rate.lower(state.step)
        yield from map(compiled.copy.lower, (state, state.totals))

    def initial_state(self) -> TrainingState:
        state = self.compiled.init(self.seed, self.held_out)
        totals = dict.fromkeys(self.shapes.totals, np.float32(0))
        return state._replace(totals=devices.replicate(totals))

    def advance(self, state: TrainingState, step: int, until: int) -> TrainingState:
        """Queues the batches from `step` to `until` without waiting for them. Uses `state` up."""
        for current in range(step, until):
            order = self._order(current // self.program.steps_per_epoch)
            state = self.compiled.step(state, self.data, order, self.seed, self.epsilon)
        return state

    def _order(self, epoch: int) -> jax.Array:
        if self._latest_order is None or self._latest_order[0] != epoch:
            self._latest_order = epoch, self.compiled.order(self.seed, np.int32(epoch))
        return self._latest_order[1]

    def _step_arguments(self) -> tuple[Any, ...]:
        order = jax.eval_shape(self.compiled.order, self.seed, np.int32(0))
        return self.data, devices.abstract(order), self.seed, self.epsilon

    def _state_shapes(self) -> TrainingState:
        program, classes = self.program, self.description.num_classes
        state = jax.eval_shape(self.compiled.init, self.seed, self.held_out)
        images = jax.ShapeDtypeStruct((2, *program.image_shape), jnp.float32)
        classifier = program.network.classifier(state.variables)
        logits = jax.eval_shape(lambda model, x: model(x), classifier, images)
        require(
            logits.shape == (2, classes),
            f"The model gives logits of shape {logits.shape[1:]} for data with {classes} classes. "
            "Give it a `num_classes` field, which is set from the data.",
        )
        state = jax.eval_shape(program.learn, devices.abstract(state), *self._step_arguments())
        check_method_output(state)
        return state
