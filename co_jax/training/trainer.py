"""A configuration bound to its data and devices. It writes no files."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
import numpy as np

from co_jax import devices, hardware, settings
from co_jax.costs import Cost, flops
from co_jax.data import Dataset
from co_jax.data.batches import Selection, hold_out
from co_jax.data.description import DataDescription, recipes_normalisation
from co_jax.data.extra import ExtraData, open_extra_images
from co_jax.data.pictures import check_resizable
from co_jax.data.stream import ExtraStream, Stream
from co_jax.errors import UserError, require
from co_jax.evaluation.inputs import check_radii
from co_jax.freezing import check_patterns
from co_jax.guard import audit
from co_jax.guard.passes import attack_passes, method_passes
from co_jax.guard.rule import Guard
from co_jax.guard.training import Guardian, Journal, initial_guard_state, restored_parts
from co_jax.metrics import is_reserved
from co_jax.network import Network
from co_jax.optimizers import OptaxOptimizer
from co_jax.options.config import Config
from co_jax.options.resolve import beginning, check_norm, fitted, own_code
from co_jax.runs import checkpoints
from co_jax.runs.formats import Traces
from co_jax.runs.history import Row
from co_jax.runs.migrations import upgraded
from co_jax.training.step import Data, Program, TrainingState
from co_jax.training.step_traces import start_traces, step_traces
from co_jax.types import PyTree, Statistics


class Compiled(NamedTuple):
    init: Any
    order: Any
    step: Any
    rate: Any
    copy: Any
    watch: Any
    strong_step: Any


class StepLog(NamedTuple):
    """What a stretch of training leaves for the log."""

    totals: Statistics
    grips: Any
    journal: Journal | None


@functools.lru_cache(maxsize=16)
def compile_program(program: Program, mesh: jax.sharding.Mesh) -> Compiled:
    jit = functools.partial(devices.jit, deterministic=program.config.deterministic)
    # It runs once, and unrolling its random draws would take as long as compiling the step.
    lightly = devices.kernels(program.config.deterministic) | hardware.lightly()
    return Compiled(
        init=jax.jit(program.init, out_shardings=devices.everywhere(), compiler_options=lightly),
        order=jit(program.order),
        step=jit(program.step, donate_argnums=0),
        rate=jit(program.rate),
        copy=jit(lambda tree: jax.tree.map(jnp.copy, tree)),
        watch=jit(functools.partial(audit.watch, program)),
        strong_step=jit(
            functools.partial(audit.strong_step, program), static_argnums=0, donate_argnums=1
        ),
    )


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
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.method))
    require(
        size <= hardware.device_memory(),
        f"The method keeps {size / 2**30:,.0f} GiB, which is more than a device holds. Choose one "
        "that keeps nothing for each image, or a smaller `image_size`.",
    )


def check_steady(before: TrainingState, after: TrainingState) -> None:
    """A state that changes its shape would compile at every step, and could not be resumed."""
    first, later = (
        {(jax.tree_util.keystr(p, simple=True, separator="/"), x.shape) for p, x in leaves}
        for leaves in map(jax.tree.leaves_with_path, (before, after))
    )
    for name, _ in sorted(first ^ later):
        raise UserError(f"A step changes the shape of {name}. Give it its full shape at the start.")


def has_own_code(config: Config) -> bool:
    is_optax = isinstance(config.optimizer, OptaxOptimizer)
    return is_optax or not Network(config.model).is_built_in or bool(own_code(config))


class Trainer:
    """Building one checks the whole step, without compiling or running it."""

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.dataset = dataset = dataset.at_size(config.image_size)
        config, self._beginning = fitted(config, dataset)
        self.config, self.notes = config, self._beginning.notes if self._beginning else []
        if (weights := config.weights) and weights.mean and weights.deviation:
            self.description = DataDescription.of(dataset, (weights.mean, weights.deviation))
        else:
            usual = recipes_normalisation(dataset, config.standardize)
            self.description = DataDescription.of(dataset, usual)

        check_norm(config)
        check_radii([config.epsilon], config.norm, self.description.image_shape)

        train, held_out = hold_out(dataset, config.validation or 0)
        require(
            config.batch_size <= len(train.labels),
            f"A batch of {config.batch_size} is more than the {len(train.labels)} training "
            "images. Lower it with `overrides=['batch_size=N']`.",
        )
        self.program = Program.of(config, self.description, len(train.labels))
        self.compiled = compile_program(self.program, devices.mesh())
        self.rate = self.compiled.rate
        self._positions = train.positions, held_out.positions
        self._place(train, held_out)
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
        is_watched = config.audit and config.method.attack and not config.guard
        self.watch_interval = audit.watch_interval(self.program) if is_watched else None
        self.guardian = self._guardian(config.guard) if config.guard else None
        if is_watched or config.guard:
            self.shapes = jax.eval_shape(
                self._with_audits, self.shapes, restored_parts(self.shapes)
            )

    def _place(self, train: Selection, held_out: Selection) -> None:
        """Puts on the devices the monitor's images, and the training images if they fit."""
        config, dataset, crop = self.config, self.dataset, self.config.augmentation.resized_crop
        test = Selection.of(dataset.test_images, dataset.test_labels)
        watched = (
            held_out.pictures
            if config.validation
            else test.pictures.part(slice(config.monitor_examples))
        )
        require(
            hardware.fits_on_device(watched.nbytes),
            f"The {len(watched):,} images to monitor overfill a device. Pass `validation=1000`.",
        )
        held = held_out.examples()
        self.monitored = (
            held.first(config.monitor_examples)
            if config.validation
            else test.examples(config.monitor_examples)
        )
        self.held_out, self.stream = devices.replicate(held), None
        if crop:
            check_resizable(train.pictures.shape)
        is_large = not hardware.fits_on_device(train.pictures.nbytes)
        if crop or (is_large if config.stream is None else config.stream):
            self.stream = Stream(train, config.batch_size, config.seed, crop)
        self.data = Data(
            self.stream.abstract() if self.stream else devices.replicate(train.examples()),
            fields=devices.replicate(settings.split_arrays(self.program.method)[1]),
        )
        self.extra = None
        if config.extra_data and config.extra_share:
            self.extra = self._extra_stream(config.extra_data)
            self.data = self.data._replace(extra=self.extra.abstract())

    def _extra_stream(self, files: ExtraData) -> ExtraStream:
        config, program = self.config, self.program
        larger = dataclasses.replace(program, train_examples=program.train_examples + 1)
        states = (jax.eval_shape(p.init, np.uint32(0), self.held_out) for p in (program, larger))
        require(
            len({(*jax.tree.leaves(state.method),) for state in states}) == 1,
            f"{config.method_name} keeps a state for each training image, which extra images "
            "cannot have. Choose another `method`, or leave `extra_data` out.",
        )
        share, first = config.extra_share, len(self.dataset.train_labels)
        tables = [field for field in self.data.fields if not callable(field)]
        require(  # JAX would give each extra image the last row
            all(np.shape(table)[:1] != (first,) for table in jax.tree.leaves(tables)),
            f"{config.method_name} holds a table with a row for each training image, and none for "
            "the extra images. Add theirs after those, or leave `extra_data` out.",
        )
        images = open_extra_images(files, self.dataset, config.validation or 0)
        stream = ExtraStream(images, share, config.batch_size, config.seed, first)
        require(
            stream.count,
            f"extra_share={share:g} is less than one image of a batch of {config.batch_size}. "
            "Raise it.",
        )
        return stream

    def lowered(self, with_init: bool) -> Iterator[jax.stages.Lowered]:
        """The programs that training calls, the steps first: they are the slowest to compile."""
        compiled, whole = self.compiled, devices.abstract(self.shapes)
        state = whole.bare()
        yield from (step.lower(*arguments) for step, *arguments in reversed(self._steps()))
        if self.watch_interval:
            yield compiled.watch.lower(whole, *self._step_arguments())
        if with_init and not (self.config.weights or self.config.fork):
            yield compiled.init.lower(self.seed, self.held_out, self.data.fields, None)
        yield compiled.order.lower(self.seed, np.int32(0))
        yield compiled.rate.lower(state.step)
        yield from map(compiled.copy.lower, (state, state.totals))
        if self.config.guard:
            yield compiled.copy.lower(restored_parts(state))

    def copy(self, state: TrainingState) -> TrainingState:
        """One that later steps cannot overwrite. The audits' part is never used up."""
        return self.compiled.copy(state.bare())._replace(grips=state.grips, guard=state.guard)

    def initial_state(self, first: PyTree = None) -> TrainingState:
        """With the `first` variables, or those of the run's `weights`, or of its seed."""
        if self.config.weights and not self.config.fork:
            begun, self._beginning = self._beginning or beginning(self.config, self.dataset), None
            first = begun.variables
        given = self.seed, self.held_out, self.data.fields, devices.replicate(first)
        state = self.compiled.init(*given)._replace(totals=self.shapes.totals).without_totals()
        if self.shapes.grips is None:
            return state
        state = self._with_audits(
            state, self.guardian and self.compiled.copy(restored_parts(state))
        )
        return state._replace(grips=devices.replicate(state.grips))

    def arrays_in(self, checkpoint: checkpoints.Checkpoint) -> dict[str, Any]:
        return upgraded(checkpoint, self.shapes, *self._positions)

    def restore(self, checkpoint: checkpoints.Checkpoint) -> TrainingState:
        """Its state, on the host. One that was saved without audits has no grips yet."""
        arrays = {"grips": self._no_grips(), **self.arrays_in(checkpoint)}
        return checkpoints.fill(self.shapes, arrays)

    def advance(self, state: TrainingState, step: int, until: int) -> TrainingState:
        """Queues the batches from `step` to `until`. Only a guard waits. Uses `state` up."""
        if self.guardian:
            return self.guardian.advance(state, step, until)
        state, grips, interval = state.bare(), state.grips, self.watch_interval
        for current in range(step, until):
            if interval and (current % self.program.steps_per_epoch + 1) % interval == 0:
                watched = state._replace(grips=grips)
                grips = self._call(self.compiled.watch, watched, current, self.epsilon)
            state = self._call(self.compiled.step, state, current, self.epsilon)
        return state._replace(grips=grips)

    def step_log(self, state: TrainingState) -> StepLog:
        return StepLog(
            self.compiled.copy(state.totals), state.grips, state.guard and state.guard.journal
        )

    def grips(self, step_log: StepLog, first: int, last: int) -> dict[int, float]:
        """By step, those of the audits from `first` to `last`, within one epoch."""
        found = () if step_log.grips is None else self._between(step_log.grips, first, last)
        return {first + i + 1: float(grip) for i, grip in enumerate(found) if np.isfinite(grip)}

    def statistics(self, step_log: StepLog, first: int, last: int) -> Row:
        """The means of the batches from `first`, when the totals were zero, to `last`."""
        row: Row = {}
        own = last - first
        if self.guardian and step_log.journal:
            journal, grips = self._between((step_log.journal, step_log.grips), first, last)
            row = self.guardian.statistics(journal, grips, first)
            own, _, _ = journal.counts()
        if step_log.grips is not None:
            found = self.grips(step_log, first, last).values()
            row |= {"grip": statistics.fmean(found) if found else math.nan}
            row |= {"lowest_grip": min(found, default=math.nan)}
        return {
            name: float(sum_) / own if own else math.nan for name, sum_ in step_log.totals.items()
        } | row

    def flops(self, step_log: StepLog, means: Row) -> int:
        """Of the epoch that left this log, whose `statistics` are `means`."""
        own, total = self.program.steps_per_epoch, 0.0
        if step_log.journal:
            own, strong, audits = step_log.journal.counts()
            total += strong * self.costs[1].given([audits / max(strong, 1)])
        shares = getattr(self.config.method, "branch_shares", lambda _: ())(means)
        return round(total + (own * self.costs[0].given(shares) if own else 0))

    @functools.cached_property
    def costs(self) -> list[Cost]:
        """Of the method's step, and then the guard's. JAX has kept their traces."""
        return [flops(step.trace(*arguments).jaxpr) for step, *arguments in self._steps()]

    def _steps(self) -> list[tuple[Any, ...]]:
        """The programs that train, each with its arguments' shapes."""
        state, (*arguments, epsilon) = devices.abstract(self.shapes).bare(), self._step_arguments()
        if not (guard := self.config.guard):
            return [(self.compiled.step, state, *arguments, epsilon)]
        given = state, *arguments, np.float32(0)
        return [
            (self.compiled.step, *given),
            (self.compiled.strong_step, guard.attack, *given, np.True_),
        ]

    def _between(self, by_batch: PyTree, first: int, last: int) -> PyTree:
        start = first % self.program.steps_per_epoch
        return jax.tree.map(lambda each: np.asarray(each)[start : start + last - first], by_batch)

    def _no_grips(self) -> np.ndarray:
        return np.full(self.program.steps_per_epoch, np.nan, np.float32)

    def _with_audits(self, state: TrainingState, sound: PyTree) -> TrainingState:
        guard = self.guardian and initial_guard_state(sound, self.program.steps_per_epoch)
        return state._replace(grips=self._no_grips(), guard=guard)

    def _guardian(self, guard: Guard) -> Guardian:
        program, config = self.program, self.config
        require(
            config.method.attack, f"{config.method_name} has no attack to guard. Leave `guard` out."
        )
        strong_step = functools.partial(self.compiled.strong_step, guard.attack)
        return Guardian(
            guard,
            program,
            config.epsilon,
            config.epsilon_warmup,
            own_passes=method_passes(program, self.shapes),
            attack_passes=attack_passes(program, self.shapes),
            own_step=functools.partial(self._call, self.compiled.step),
            strong_step=functools.partial(self._call, strong_step),
            copy=self.compiled.copy,
        )

    def _call(self, compiled: Any, state: TrainingState, step: int, *rest: Any) -> Any:
        order = self._order(step // self.program.steps_per_epoch)
        images = self.stream.at(step, order) if self.stream else self.data.images
        extra = self.extra.at(step) if self.extra else None
        data = self.data._replace(images=images, extra=extra)
        return compiled(state, data, order, self.seed, *rest)

    def _order(self, epoch: int) -> jax.Array:
        if self._latest_order is None or self._latest_order[0] != epoch:
            self._latest_order = epoch, self.compiled.order(self.seed, np.int32(epoch))
        return self._latest_order[1]

    def _step_arguments(self) -> tuple[Any, ...]:
        order = jax.eval_shape(self.compiled.order, self.seed, np.int32(0))
        return self.data, devices.abstract(order), self.seed, self.epsilon

    def _state_shapes(self) -> TrainingState:
        program, classes = self.program, self.description.num_classes
        # Each trace comes before the use of anything that JAX has kept of that code.
        is_own = has_own_code(self.config)
        self.traces: Traces = start_traces(program, self.held_out) if is_own else {}
        state = jax.eval_shape(self.compiled.init, self.seed, self.held_out, self.data.fields, None)
        images = jax.ShapeDtypeStruct((2, *program.image_shape), jnp.float32)
        classifier = program.network.classifier(state.variables)
        logits = jax.eval_shape(lambda model, x: model(x), classifier, images)
        require(
            logits.shape == (2, classes),
            f"The model gives logits of shape {logits.shape[1:]} for data with {classes} classes. "
            "Give it a `num_classes` field, which is set from the data.",
        )
        optimizer = self.config.optimizer
        check_patterns(optimizer.frozen, optimizer.rates, state.variables["params"])
        program.network.check_trainable(state.variables, program.image_shape)
        self.traces |= step_traces(program, state) if is_own else {}
        after = jax.eval_shape(program.learn, devices.abstract(state), *self._step_arguments())
        check_method_output(after)
        check_steady(state, after._replace(totals={}))
        return after
