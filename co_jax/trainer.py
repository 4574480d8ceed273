"""A configuration bound to its data and devices. It touches no files."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from co_jax import devices
from co_jax.config import Config
from co_jax.data import Dataset
from co_jax.data.batches import Examples, default_validation, hold_out
from co_jax.data.description import DataDescription
from co_jax.errors import require
from co_jax.program import Program, State

RESERVED_STATISTICS = ("epoch", "step", "learning_rate")


class Compiled(NamedTuple):
    init: Any
    order: Any
    step: Any


@functools.lru_cache(maxsize=4)
def compile_program(program: Program) -> Compiled:
    jit = functools.partial(devices.jit, deterministic=program.deterministic)
    return Compiled(jit(program.init), jit(program.order), jit(program.step, donate_argnums=0))


def compute_dtype(precision: str) -> Any:
    if precision == "auto":
        precision = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return {"float32": jnp.float32, "bfloat16": jnp.bfloat16}[precision]


def validation_count(config: Config, dataset: Dataset) -> int:
    if config.validation is None:
        return default_validation(len(dataset.train_labels))
    return config.validation


def check_method_output(state: State) -> None:
    """Refuses now what would otherwise fail, or corrupt the metrics, after an epoch."""
    for name, total in state.totals.items():
        require(
            total.shape == () and name not in RESERVED_STATISTICS,
            f"The method's statistic {name!r} must be a scalar, and not named "
            f"{', '.join(RESERVED_STATISTICS)}.",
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

        train, self.held_out = hold_out(dataset, validation)
        test = Examples(dataset.test_images, dataset.test_labels)
        self.monitored = (self.held_out if validation else test).first(config.monitor_examples)
        require(
            config.batch_size <= len(train.labels),
            f"A batch of {config.batch_size} is more than the {len(train.labels)} training "
            "images. Lower it with --set=batch_size=N.",
        )
        dtype = compute_dtype(config.precision)
        self.program = Program(
            network=self.description.network(config.model).with_fields(dtype=dtype),
            method=config.method,
            optimizer=config.optimizer,
            augmentation=config.augmentation,
            image_shape=self.description.image_shape,
            train_examples=len(train.labels),
            batch_size=config.batch_size,
            epochs=config.epochs,
            label_smoothing=config.label_smoothing,
            average_decay=config.average_decay,
            true_float32=dtype == jnp.float32,
            deterministic=config.deterministic,
        )
        self.compiled = compile_program(self.program)
        self.data = devices.replicate(train)
        self.seed = devices.replicate(np.uint32(config.seed))
        self.epsilon = devices.replicate(np.float32(config.epsilon))
        self._latest_order: tuple[int, jax.Array] | None = None
        self.shapes = self._state_shapes()

    def initial_state(self) -> State:
        state = self.compiled.init(self.seed, devices.replicate(self.held_out))
        totals = dict.fromkeys(self.shapes.totals, np.float32(0))
        return state._replace(totals=devices.replicate(totals))

    def advance(self, state: State, step: int, until: int) -> State:
        """Queues the batches from `step` to `until` without waiting for them. Uses `state` up."""
        for current in range(step, until):
            order = self._order(current // self.program.steps_per_epoch)
            state = self.compiled.step(state, self.data, order, self.seed, self.epsilon)
        return state

    def epoch_means(self, state: State) -> dict[str, float]:
        """The method's statistics, averaged over the current epoch so far."""
        batches = (int(state.step) - 1) % self.program.steps_per_epoch + 1
        return {name: float(total) / batches for name, total in state.totals.items()}

    def _order(self, epoch: int) -> jax.Array:
        if self._latest_order is None or self._latest_order[0] != epoch:
            self._latest_order = epoch, self.compiled.order(self.seed, np.int32(epoch))
        return self._latest_order[1]

    def _state_shapes(self) -> State:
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
        order = jax.eval_shape(program.order, self.seed, 0)
        state = jax.eval_shape(program.step, state, self.data, order, self.seed, self.epsilon)
        check_method_output(state)
        return state
