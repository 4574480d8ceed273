"""The PyTorch side, as fast as we know how to write it. It never imports JAX."""

import copy
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from co_jax.benchmark.jobs import Rival, StepJob, usable_cores
from co_jax.benchmark.workers import peak_resident_bytes


def configure(rival: Rival) -> None:
    """Settings of the whole process."""
    torch.set_flush_denormal(True)  # as XLA does; denormals are slow
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(usable_cores())
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = not rival.deterministic
    if rival.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def load_exported(folder: Path, device: str) -> Any:
    """By the folder's own `model.py`, since `co_jax.interop` would bring JAX into this process."""
    spec = importlib.util.spec_from_file_location("co_jax_exported", folder / "model.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.load().to(device, memory_format=torch.channels_last)


def without_running_statistics(model: nn.Module, trainable: bool) -> nn.Module:
    """A view of the same weights. Frozen ones spare a compiled attack their gradients."""
    shared = {
        id(weight): weight if trainable else nn.Parameter(weight.detach(), requires_grad=False)
        for weight in model.parameters()
    }
    view = copy.deepcopy(model, shared)
    for layer in view.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.track_running_stats = False
    return view


def crop_and_flip(pixels: Tensor, corners: Tensor, mirrored: Tensor, padding: int) -> Tensor:
    """From uint8 NHWC to channels-last NCHW in [0, 1], in one gather."""
    count, height, width, _ = pixels.shape
    image, rows, columns = (torch.arange(n, device=pixels.device) for n in (count, height, width))
    rows = corners[0] + rows
    columns = corners[1] + torch.where(mirrored, columns.flip(0), columns)
    padded = pad(pixels, (0, 0, *[padding] * 4))
    return (
        padded[image[:, None, None], rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2) / 255
    )


class Contender:
    def __init__(self, rival: Rival, folder: Path) -> None:
        self.device = rival.device
        self.model = load_exported(folder, self.device)

    def peak_bytes(self) -> int:
        on_gpu = self.device == "cuda"
        return torch.cuda.max_memory_allocated() if on_gpu else peak_resident_bytes()


class Steps(Contender):
    """The training step of `rs_fgsm_wo_proj`, `pgd` or `grad_align`."""

    def __init__(
        self, rival: Rival, folder: Path, job: StepJob, pixels: np.ndarray, labels: np.ndarray
    ) -> None:
        super().__init__(rival, folder)
        self.job = job
        self.pixels = torch.tensor(pixels, device=self.device)
        self.labels = torch.tensor(labels, device=self.device).long()
        self.order = self.labels[:0]
        self.totals = torch.zeros(2, device=self.device)
        self.optimizer = torch.optim.SGD(
            self.model.parameters(),
            job.learning_rate,
            job.momentum,
            weight_decay=job.weight_decay,
            fused=True,
        )
        build: Any = torch.compile if rival.compiled else lambda function: function
        self.descended = build(self.model.train())
        self.attacked = build(without_running_statistics(self.model, trainable=False))
        self.crop_and_flip = build(crop_and_flip)
        # Never compiled: torch.compile has no double backward.
        self.penalised = without_running_statistics(self.model, trainable=True)

    def run(self, count: int) -> dict[str, float]:
        for _ in range(count):
            self.step(*self.batch())
        self.totals.tolist()  # waits for the device
        return {}

    def batch(self) -> tuple[Tensor, Tensor]:
        size, padding, device = self.job.batch_size, self.job.padding, self.device
        if len(self.order) < size:
            self.order = torch.randperm(len(self.labels), device=device)
        chosen, self.order = self.order[:size], self.order[size:]
        corners = torch.randint(2 * padding + 1, (2, size, 1), device=device)
        mirrored = torch.rand(size, 1, device=device) < (0.5 if self.job.flip else 0)
        images = self.crop_and_flip(self.pixels[chosen], corners, mirrored, padding)
        return images, self.labels[chosen]

    def step(self, images: Tensor, labels: Tensor) -> None:
        job = self.job
        start = (images + self.noise(images)).clamp(0, 1) if job.random_start else images
        low, high = torch.zeros_like(images), torch.ones_like(images)
        if job.project:
            low, high = (images - job.epsilon).clamp(min=0), (images + job.epsilon).clamp(max=1)
        points = start
        for _ in range(job.attack_steps):
            gradient = self.input_gradient(self.attacked, points, labels)
            points = points.add(gradient.sign(), alpha=job.step * job.epsilon).clamp(low, high)

        logits = self.logits(self.descended, points)
        loss = objective = cross_entropy(logits, labels)
        if job.alignment_weight:
            noisy = images + self.noise(images)
            nearby = self.input_gradient(self.penalised, noisy, labels, create_graph=True)
            cosines = torch.cosine_similarity(gradient.flatten(1), nearby.flatten(1), eps=1e-12)
            objective = loss + job.alignment_weight * (1 - cosines.mean())
        self.optimizer.zero_grad()
        objective.backward(inputs=list(self.model.parameters()))
        self.optimizer.step()
        self.totals += torch.stack([loss.detach(), (logits.argmax(1) == labels).float().mean()])

    def noise(self, images: Tensor) -> Tensor:
        return torch.empty_like(images).uniform_(-self.job.epsilon, self.job.epsilon)

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            return model(images).float()

    def input_gradient(
        self, model: nn.Module, images: Tensor, labels: Tensor, create_graph: bool = False
    ) -> Tensor:
        images = images.detach().requires_grad_()
        loss = cross_entropy(self.logits(model, images), labels, reduction="sum")
        return torch.autograd.grad(loss, images, create_graph=create_graph)[0]


class Evaluation(Contender):
    """All images in one batch, against frozen weights."""

    def __init__(
        self, rival: Rival, folder: Path, images: np.ndarray, labels: np.ndarray, epsilon: float
    ) -> None:
        super().__init__(rival, folder)
        self.model.requires_grad_(False)
        self.images = torch.tensor(images, device=self.device).permute(0, 3, 1, 2)
        self.labels = torch.tensor(labels, device=self.device).long()
        self.epsilon = epsilon
        self.attack = self.build_attack()

    def build_attack(self) -> Any:
        raise NotImplementedError

    def once(self) -> dict[str, float]:
        raise NotImplementedError

    def run(self, count: int) -> dict[str, float]:
        return [self.once() for _ in range(count)][-1]


class Pgd(Evaluation):
    def build_attack(self) -> Any:
        from torchattacks import PGD, MultiAttack

        return MultiAttack([PGD(self.model, self.epsilon, self.epsilon / 4, 50) for _ in range(10)])

    def once(self) -> dict[str, float]:
        torch.manual_seed(0)  # the same survivors each time, so no new batch size to tune for
        found = self.attack(self.images, self.labels)
        return {"robust": int((self.model(found).argmax(1) == self.labels).sum())}


class DeepFool(Evaluation):
    def build_attack(self) -> Any:
        import foolbox

        # Ours does not clip to [0, 1].
        model = foolbox.PyTorchModel(self.model, bounds=(-1e6, 1e6), device=self.device)
        attack = foolbox.attacks.L2DeepFoolAttack(steps=50, candidates=2, overshoot=0.02)
        return lambda images, labels: attack.run(model, images, labels)

    def once(self) -> dict[str, float]:
        delta = self.attack(self.images, self.labels) - self.images
        return {"mean_length": float(delta.flatten(1).norm(dim=1).mean())}
