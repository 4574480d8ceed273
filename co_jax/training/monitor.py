"""Accuracies and geometry during training. Measuring draws its own keys and changes no state."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from co_jax import devices, geometry, hardware, settings
from co_jax.data.batches import Examples
from co_jax.evaluation.suite import Sample
from co_jax.hardware import Precision
from co_jax.metrics import ACCURACIES, Estimate, largest_share
from co_jax.network import products_in
from co_jax.norms import NormName
from co_jax.ops.images import joined
from co_jax.ops.keys import key_for
from co_jax.runs.history import Row
from co_jax.training import robustness, user_measurements
from co_jax.training.pipeline import Pipeline
from co_jax.training.step import TrainingState
from co_jax.training.trainer import Trainer
from co_jax.types import Array, Attack, Classifier, Measurement, PyTree, Statistics

Call = tuple[Any, ...]  # a compiled function, and its arguments
Judged = tuple[list[Statistics], robustness.Tried | None]  # PGD-10's by batch, and the strong ones


def measure_sample(
    norm: NormName,
    attack: Attack | None,
    size: int,
    precision: Precision,
    classifier: Classifier,
    examples: Examples,
    seed: Array,
    epsilon: Array,
) -> Statistics:
    batch, key = examples.batch(jnp.arange(size)), key_for(seed, 0, "geometry")
    with products_in("float32"):
        return geometry.measure(key, classifier, batch, epsilon, attack, precision, norm)


def robust_estimate(survived: np.ndarray, tried: robustness.Tried) -> Estimate:
    """PGD-10's accuracy, times the share of a sample of its survivors that withstood more."""
    sampled, pgd = int(np.sum(tried.chosen & survived)), int(survived.sum()) / len(survived)
    if not sampled:
        return Estimate.on(len(survived), pgd)
    share = Estimate.on(sampled, 1 - int(np.sum(tried.broken & survived)) / sampled)
    robust = Estimate.on(len(survived), pgd * share.value)
    untried = 1 - sampled / survived.sum()
    return Estimate(robust.value, math.hypot(robust.error, pgd * share.error * math.sqrt(untried)))


@functools.cache
def _compiled(function: Callable[..., Any], deterministic: bool, static: int, mesh: Any) -> Any:
    options = devices.kernels(deterministic)
    options |= {} if hardware.is_accelerator() else hardware.lightly()  # a CPU runs it as fast
    return jax.jit(
        function,
        out_shardings=devices.everywhere(),
        compiler_options=options,
        static_argnums=tuple(range(static)),
    )


@functools.cache
def _with_fields(function: Callable[..., Any]) -> Callable[..., Any]:
    """It takes the arrays of its attack, which is static, as an argument."""

    def call(norm: Any, attack: Any, size: int, precision: Any, fields: Any, *rest: Any) -> Any:
        return function(norm, settings.with_arrays(attack, fields), size, precision, *rest)

    call.__name__ = function.__name__
    return call


def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _lower(function: Any, *arguments: Any) -> jax.stages.Lowered:
    return function.lower(*arguments)


class Monitor:
    """Uses the same images and noise every time, so that a change in a curve is the model's.

    It measures the geometry on the first `sample` images, which may be 0. The strong attack follows
    PGD-10 unless it is `quick`.
    """

    def __init__(
        self,
        trainer: Trainer,
        examples: int | None = None,
        sample: int | None = None,
        quick: bool = False,
        measurements: Sequence[Measurement] = (),
    ) -> None:
        config = trainer.config
        self.trainer, self.quick = trainer, quick
        attack, fields = settings.split_arrays(trainer.program.method.attack)
        self.attack, self.fields = attack, devices.replicate(fields)
        self.precision = hardware.resolve_precision(config.search_precision)
        self.examples = devices.replicate(trainer.monitored.first(examples))
        self.count = len(self.examples.labels)
        self.chance = largest_share(np.asarray(trainer.monitored.labels[:examples]))
        usual = geometry.sample_size(self.count) if config.measure else 0
        self.sample = min(usual if sample is None else sample, self.count)
        batches = math.ceil(self.count / max(config.batch_size, 100))
        self.batch_size = math.ceil(self.count / batches)
        self.firsts = range(0, self.count, self.batch_size)
        self.measurements = tuple(measurements)
        # Traced anew for each run, as a notebook may have changed what they read.
        own = self.measurements, min(user_measurements.SAMPLE, self.count), [*trainer.shapes.totals]
        measure_own = functools.partial(user_measurements.measure_own, *own, config.norm)
        self._measure_own = devices.jit(measure_own, config.deterministic)
        if measurements:  # a fault in one must show before any training
            _lower(*self._own(devices.abstract(trainer.shapes.variables)))

    def lowered(self) -> Iterator[jax.stages.Lowered]:
        """The programs that `queue` calls."""
        variables = devices.abstract(self.trainer.shapes.variables)
        if self.sample:
            yield _lower(*self._geometry(variables))
        if self.measurements:
            yield _lower(*self._own(variables))
        batch = _lower(*self._batch(variables, self.precision, 0))
        yield batch
        batches = [devices.abstract(batch.out_info)] * len(self.firsts)
        if not self.quick:
            yield _lower(*self._strong(variables, self.precision, batches))
        if self.precision != "float32":
            yield _lower(*self._recheck(variables, batches))

    def queue(
        self,
        pipeline: Pipeline,
        state: TrainingState,
        reader: Callable[[Row], None],
        cancelled: Callable[[], bool] = bool,
    ) -> bool:
        """Queues every measurement of a state, which must outlive the call of `reader`.

        It returns False, and no row is read, if `cancelled` says so between two batches.
        """
        row: Row = {"search_precision": self.precision, "monitor_seconds": 0.0}
        row |= {"monitored_images": self.count, "chance": self.chance}
        for prefix, variables in {"": state.variables, "averaged_": state.average}.items():
            if variables is not None and not self._queue_attacks(
                pipeline, variables, row, prefix, cancelled
            ):
                return False

        def read(values: Statistics, seconds: float) -> None:
            measured = {name: float(value) for name, value in values.items()}
            reader(row | measured | {"measurement_seconds": seconds})

        def measure() -> Statistics:
            built_in = _run(*self._geometry(state.variables)) if self.sample else {}
            return built_in | (_run(*self._own(state.variables)) if self.measurements else {})

        pipeline.add(measure, read)
        return True

    def _queue_attacks(
        self,
        pipeline: Pipeline,
        variables: PyTree,
        row: Row,
        prefix: str,
        cancelled: Callable[[], bool],
    ) -> bool:
        batches: list[robustness.Attacked] = []

        def queue_batch() -> Array:
            batches.append(_run(*self._batch(variables, self.precision, self.firsts[len(batches)])))
            return batches[-1].margins

        def queue_survivors() -> PyTree:
            is_fast = self.precision != "float32"
            rechecked = _run(*self._recheck(variables, batches)) if is_fast else None
            return self._findings(variables, self.precision, batches), rechecked

        def add_time(_: PyTree, seconds: float) -> None:
            row["monitor_seconds"] += seconds

        def read(results: PyTree, seconds: float) -> None:
            began = time.monotonic()
            (right, tried), is_repeated = self._settled(variables, *results)
            add_time(results, seconds + time.monotonic() - began)
            for name in ACCURACIES:
                row[prefix + name] = int(right[name].sum()) / self.count if name in right else None
            if tried:
                robust = robust_estimate(right["pgd_accuracy"], tried)
                (
                    row[f"{prefix}strong_attack_accuracy"],
                    row[f"{prefix}strong_attack_accuracy_error"],
                ) = robust
            if self.precision != "float32":
                row[f"{prefix}repeated_in_float32"] = is_repeated

        for _ in self.firsts:
            if cancelled():
                return False
            pipeline.add(queue_batch, add_time)
        pipeline.add(queue_survivors, read)
        return True

    def _findings(
        self, variables: PyTree, precision: Precision, batches: list[robustness.Attacked]
    ) -> Judged:
        tried = None if self.quick else _run(*self._strong(variables, precision, batches))
        return [batch.right for batch in batches], tried

    def _settled(
        self, variables: PyTree, findings: Judged, rechecked: robustness.Recheck | None
    ) -> tuple[tuple[PyTree, robustness.Tried | None], bool]:
        """What stands, and whether a fast search had to be repeated in float32."""
        right, tried = joined(findings[0], self.count), findings[1]
        if rechecked is None:
            return (right, tried), False
        near, drawn, broken = map(np.asarray, rechecked)
        right["pgd_accuracy"] &= ~broken
        if not Sample(near, drawn).breaks_beyond_chance(broken):
            return (right, tried), False
        exact = [_run(*self._batch(variables, "float32", first)) for first in self.firsts]
        parts, tried = jax.device_get(self._findings(variables, "float32", exact))
        again = joined(parts, self.count)
        again["pgd_accuracy"] &= right["pgd_accuracy"]
        return (again, tried), True

    def _batch(self, variables: PyTree, precision: Precision, first: int) -> Call:
        call = self._call(robustness.attack_batch, self.batch_size, precision, variables)
        return *call, np.int32(first)

    def _geometry(self, variables: PyTree) -> Call:
        return self._call(measure_sample, self.sample, self.precision, variables)

    def _own(self, variables: PyTree) -> Call:
        trainer = self.trainer
        subject = trainer.program.network.classifier(variables), self.examples
        return self._measure_own, *subject, trainer.seed, trainer.epsilon

    def _in_norm(self, function: Any, static: int) -> Call:
        """The norm is the first argument, and `static` more are static too."""
        config = self.trainer.config
        return _compiled(function, config.deterministic, 1 + static, devices.mesh()), config.norm

    def _call(self, function: Any, size: int, precision: Precision, variables: PyTree) -> Call:
        trainer = self.trainer
        compiled = self._in_norm(_with_fields(function), static=3)
        subject = self.fields, trainer.program.network.classifier(variables), self.examples
        return *compiled, self.attack, size, precision, *subject, trainer.seed, trainer.epsilon

    def _strong(
        self, variables: PyTree, precision: Precision, batches: list[robustness.Attacked]
    ) -> Call:
        trainer = self.trainer
        compiled = self._in_norm(robustness.attack_survivors, static=1)
        subject = trainer.program.network.classifier(variables), self.examples
        return *compiled, precision, *subject, trainer.seed, trainer.epsilon, batches

    def _recheck(self, variables: PyTree, batches: list[robustness.Attacked]) -> Call:
        trainer = self.trainer
        compiled = self._in_norm(robustness.recheck, static=0)
        classifier = trainer.program.network.classifier(variables)
        return *compiled, classifier, self.examples, trainer.epsilon, batches
