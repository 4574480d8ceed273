"""Our side of each comparison, through the code that users run. It all runs in workers."""

import math
import platform
import timeit
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

import co_jax
from co_jax import devices, interop
from co_jax.attacks import PGD, deepfool
from co_jax.data import Dataset
from co_jax.errors import require
from co_jax.evaluation.progress import Status
from co_jax.host import usable_cores
from co_jax.methods.penalties import weight_at
from co_jax.network import Network
from co_jax.ops.images import length
from co_jax.ops.losses import is_correct
from co_jax.optimizers import MUON_ADAM_BETAS, NEWTON_SCHULZ_STEPS, Optimizer
from co_jax.options.config import Config
from co_jax.training.trainer import Trainer
from co_jax.types import Batch, Classifier, PyTree
from experiments.benchmark.jobs import StepJob, peak_resident_bytes


def configure() -> None:
    devices.configure()


def describe_machine() -> dict[str, Any]:
    device, cpuinfo = jax.devices()[0], Path("/proc/cpuinfo")
    name = device.device_kind
    if device.platform == "cpu":
        found = cpuinfo.read_text().partition("model name\t: ")[2] if cpuinfo.exists() else ""
        name = found.partition("\n")[0] or platform.machine()
    count = jax.device_count()
    return {"platform": device.platform, "device": name, "devices": count, "cores": usable_cores()}


def matrix_product_rate(dtype: str) -> float:
    """FLOP/s over all devices: the best of ten large square products."""
    size, chain = (2048, 1) if jax.default_backend() == "cpu" else (8192, 8)
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)
    precision = "highest" if dtype == "float32" else None
    product = jax.jit(lambda a: jnp.matmul(a, a, precision=precision))
    times = timeit.repeat(
        lambda: jax.block_until_ready([product(matrix) for _ in range(chain)]), number=1, repeat=11
    )
    return jax.local_device_count() * chain * 2 * size**3 / min(times[1:])


def forward_flops(network: Network, variables: PyTree, image_shape: tuple[int, ...]) -> int:
    """Of one image's dense layers and convolutions, the latter counted as direct ones."""

    def outputs(variables: PyTree) -> PyTree:
        image = jnp.zeros((1, *image_shape))
        return network.module.apply(variables, image, train=False, capture_intermediates=True)[1]

    seen = flatten_dict(jax.eval_shape(outputs, variables)["intermediates"])
    return sum(
        2 * kernel.size * math.prod(seen[(*path[:-1], "__call__")][0].shape[:-1])
        for path, kernel in flatten_dict(variables["params"]).items()
        if path[-1] == "kernel"
    )


def step_job(config: Config) -> StepJob:
    """The settings that the PyTorch twin needs to do the same work."""
    method: Any = config.method
    attack, penalty, optimizer = method.attack, method.penalty, config.optimizer
    is_pgd = isinstance(attack, PGD)
    assert isinstance(optimizer, Optimizer)
    return StepJob(
        batch_size=config.batch_size,
        padding=config.augmentation.padding,
        flip=config.augmentation.flip,
        epsilon=config.epsilon,
        random_start=attack.start.radius > 0,
        attack_steps=attack.steps if is_pgd else 1,
        step=attack.step,
        project=is_pgd or attack.project,
        alignment_weight=float(weight_at(penalty.weight, config.epsilon)) if penalty else 0.0,
        learning_rate=optimizer.learning_rate,
        momentum=optimizer.momentum,
        weight_decay=optimizer.weight_decay,
        optimizer=optimizer.kind,
        adam_rate=optimizer.adam_rate,
        adam_betas=MUON_ADAM_BETAS,
        newton_schulz_steps=NEWTON_SCHULZ_STEPS,
        clip_start=attack.start.clip,
        label_smoothing=config.label_smoothing,
    )


class Contender:
    flops = 0  # of one call's work, once it has run

    def work(self) -> int:
        return self.flops

    def peak_bytes(self) -> int:
        on_device = jax.local_devices()[0].memory_stats()
        return on_device["peak_bytes_in_use"] if on_device else peak_resident_bytes()


class Steps(Contender):
    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.trainer = Trainer(config, dataset)
        self.state, self.step = self.trainer.initial_state(), 0
        self.job, program = step_job(config), self.trainer.program
        forward = forward_flops(program.network, self.state.variables, program.image_shape)
        self.flops = forward * config.batch_size * self.job.passes

    def brief_rivals(self, folder: Path) -> StepJob:
        """Exports the weights as they are now, and returns the settings."""
        program = self.trainer.program
        interop.export(program.network, self.state.variables, program.image_shape, folder)
        return self.job

    def run(self, count: int) -> dict[str, float]:
        self.state = self.trainer.advance(self.state, self.step, self.step + count)
        self.step += count
        jax.block_until_ready(self.state)
        return {}


class AttackedModel(NamedTuple):
    """A model, test images that it gets right, and a radius at which about half survive."""

    network: Network
    variables: PyTree
    images: np.ndarray
    labels: np.ndarray
    epsilon: float


def half_robust(config: Config, dataset: Dataset, examples: int, folder: Path) -> AttackedModel:
    """Trains a model and exports it, then bisects on the radius with one PGD-50."""
    trainer = Trainer(config, dataset)
    state = trainer.advance(trainer.initial_state(), 0, trainer.program.total_steps)
    variables = jax.device_get(state.variables)
    classifier = trainer.program.network.classifier(state.variables)
    interop.export(classifier.network, variables, trainer.program.image_shape, folder)

    images = dataset.test_images[: 8 * examples].astype(np.float32) / 255
    labels = dataset.test_labels[: 8 * examples]
    right = jax.jit(lambda model, x, y: is_correct(model(x), y))(classifier, images, labels)
    chosen = np.flatnonzero(right)[:examples]
    require(len(chosen) > 1, "Brief training got too few test images right. Try --data=digits.")
    images, labels = images[chosen], labels[chosen]

    survives = jax.jit(PGD(steps=50).is_survived)
    batch = Batch(*map(jnp.asarray, (images, labels, chosen)))
    low, high = 0.001, 0.9
    for _ in range(9):
        epsilon = math.sqrt(low * high)
        share = np.mean(survives(jax.random.key(0), classifier, batch, epsilon))
        low, high = (epsilon, high) if share > 0.5 else (low, epsilon)
    return AttackedModel(classifier.network, variables, images, labels, float(f"{low:.3g}"))


class Evaluation(Contender):
    def __init__(self, subject: AttackedModel) -> None:
        self.subject = subject
        self.classifier = subject.network.classifier(devices.replicate(subject.variables))
        self.forward = forward_flops(subject.network, subject.variables, subject.images.shape[1:])

    def once(self) -> dict[str, float]:
        raise NotImplementedError

    def run(self, count: int) -> dict[str, float]:
        return [self.once() for _ in range(count)][-1]


class Pgd(Evaluation):
    attack = "pgd_50_10"

    def once(self) -> dict[str, float]:
        def count(progress: Status) -> None:
            self.flops = self.forward * progress.work_done

        _, _, images, labels, epsilon = self.subject
        result = co_jax.evaluate(
            self.classifier, images, labels, epsilon, attacks=[self.attack], on_progress=count
        )
        return {"robust": result.counts[self.attack]}


class AutoAttack(Pgd):
    attack = "autoattack"


@jax.jit
def _deepfool(classifier: Classifier, images: Any, labels: Any) -> tuple[Any, Any]:
    crossing = deepfool.DeepFool()(classifier, images, labels)
    return jnp.mean(length(crossing.delta)), jnp.sum(crossing.steps + 1)


class DeepFool(Evaluation):
    def once(self) -> dict[str, float]:
        mean, gradients = _deepfool(self.classifier, self.subject.images, self.subject.labels)
        self.flops = 2 * self.forward * int(gradients)
        return {"mean_length": float(mean)}
