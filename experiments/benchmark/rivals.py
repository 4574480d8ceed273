"""The PyTorch side, as fast as we know how to write it. It never imports JAX."""

import copy
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from co_jax.host import usable_cores
from experiments.benchmark.jobs import Rival, StepJob, peak_resident_bytes


def configure(rival: Rival) -> None:
    """Settings of the whole process. TF32 stays as PyTorch sets it, which is what users have."""
    torch.set_flush_denormal(True)  # as XLA does; denormals are slow
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(usable_cores())
    torch.backends.cudnn.benchmark = not rival.deterministic
    if rival.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def import_models(path: Path) -> Any:
    """By its path, since `co_jax.interop` would bring JAX into this process."""
    spec = importlib.util.spec_from_file_location("co_jax_exported", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_exported(folder: Path, device: str) -> Any:
    return import_models(folder / "model.py").load().to(device, memory_format=torch.channels_last)


def compiled(rival: Rival, function: Any) -> Any:
    if not rival.compiled:
        return function
    return torch.compile(function, mode="reduce-overhead", dynamic=False)


def begin_iteration(rival: Rival) -> None:
    """Lets the CUDA graphs overwrite all that they have returned so far."""
    if rival.compiled:
        torch.compiler.cudagraph_mark_step_begin()


def view_of(model: nn.Module, trainable: bool) -> nn.Module:
    """The same weights and statistics. Frozen weights spare a compiled attack their gradients."""
    shared: dict[int, Tensor] = {
        id(weight): weight if trainable else nn.Parameter(weight.detach(), requires_grad=False)
        for weight in model.parameters()
    }
    return copy.deepcopy(model, shared | {id(buffer): buffer for buffer in model.buffers()})


def without_running_statistics(model: nn.Module, trainable: bool) -> nn.Module:
    view = view_of(model, trainable)
    for layer in view.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.track_running_stats = False
    return view


def logits_of(model: nn.Module, images: Tensor, mixed: bool) -> Tensor:
    """If `mixed`, they are computed in bfloat16."""
    with torch.autocast(images.device.type, torch.bfloat16, enabled=mixed):
        return model(images).float()


def probe(
    model: nn.Module, images: Tensor, labels: Tensor, mixed: bool, create_graph: bool = False
) -> tuple[Tensor, Tensor]:
    """The logits, and the loss's gradient to the input alone."""
    images = images.detach().requires_grad_()
    logits = logits_of(model, images, mixed)
    loss = cross_entropy(logits, labels, reduction="sum")
    return logits.detach(), torch.autograd.grad(loss, images, create_graph=create_graph)[0]


def uniform_noise(images: Tensor, epsilon: float) -> Tensor:
    return torch.empty_like(images).uniform_(-epsilon, epsilon)


def ball(images: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The least and the most that each pixel may become."""
    return (images - epsilon).clamp_(min=0), (images + epsilon).clamp_(max=1)


class Muon(torch.optim.Optimizer):
    """For convolution kernels, as ours. PyTorch's own takes only matrices, and rescales none."""

    COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Jordan et al.'s

    def __init__(self, kernels: list[nn.Parameter], job: StepJob, dtype: torch.dtype) -> None:
        super().__init__(kernels, {"lr": job.learning_rate, "count": 0})
        self.job, self.dtype = job, dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,), beta = self.param_groups, self.job.momentum
        count = group["count"] = group["count"] + 1
        # Nesterov's blend, with the bias of both terms corrected. Its length does not matter.
        share = beta / (1 - beta) * (1 - beta**count) / (1 - beta ** (count + 1))
        for kernel in group["params"]:
            state = self.state[kernel]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(kernel)
            mean = state["momentum_buffer"].lerp_(kernel.grad, 1 - beta)
            heading = kernel.grad.add(mean, alpha=share).permute(0, 2, 3, 1)  # as in memory
            update = self.orthogonal(heading.flatten(1)).reshape(heading.shape).permute(0, 3, 1, 2)
            kernel.mul_(len(kernel) ** 0.5 / kernel.norm()).sub_(update, alpha=group["lr"])

    def orthogonal(self, matrix: Tensor) -> Tensor:
        if matrix.shape[0] > matrix.shape[1]:
            return self.orthogonal(matrix.T).T
        (a, b, c), x = self.COEFFICIENTS, (matrix / (matrix.norm() + 1e-8)).to(self.dtype)
        for _ in range(self.job.newton_schulz_steps):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x


def make_optimizers(
    weights: list[nn.Parameter], job: StepJob, mixed: bool
) -> list[torch.optim.Optimizer]:
    rate, shared = job.learning_rate, dict[str, Any](weight_decay=job.weight_decay, fused=True)
    if job.optimizer == "sgd":
        return [torch.optim.SGD(weights, rate, job.momentum, **shared)]
    if job.optimizer == "adam":
        return [torch.optim.Adam(weights, rate, (job.momentum, 0.999), **shared)]
    hidden = dict.fromkeys(each for each in weights if each.ndim == 4 and each.shape[1] > 4)
    others = [each for each in weights if each not in hidden]
    return [
        Muon(list(hidden), job, torch.bfloat16 if mixed else torch.float32),
        torch.optim.AdamW(others, job.adam_rate, job.adam_betas, **shared),
    ]


def as_images(pixels: Tensor) -> Tensor:
    """From uint8 NHWC to channels-last NCHW in [0, 1]."""
    return pixels.permute(0, 3, 1, 2) / 255


def crop_and_flip(pixels: Tensor, corners: Tensor, mirrored: Tensor, padding: int) -> Tensor:
    """As `as_images`, after one gather."""
    count, height, width, _ = pixels.shape
    image, rows, columns = (torch.arange(n, device=pixels.device) for n in (count, height, width))
    rows = corners[0] + rows
    columns = corners[1] + torch.where(mirrored, columns.flip(0), columns)
    padded = pad(pixels, (0, 0, *[padding] * 4))
    return as_images(padded[image[:, None, None], rows[:, :, None], columns[:, None]])


class Contender:
    def __init__(self, rival: Rival, model: Path | nn.Module) -> None:
        """`model` is on the rival's device, or is an exported folder."""
        self.rival, self.device = rival, rival.device
        self.model = load_exported(model, self.device) if isinstance(model, Path) else model

    def peak_bytes(self) -> int:
        on_gpu = self.device == "cuda"
        return torch.cuda.max_memory_allocated() if on_gpu else peak_resident_bytes()


class Steps(Contender):
    """The training step of `rs_fgsm_wo_proj`, `pgd` or `grad_align`."""

    def __init__(
        self,
        rival: Rival,
        model: Path | nn.Module,
        job: StepJob,
        pixels: np.ndarray,
        labels: np.ndarray,
    ) -> None:
        super().__init__(rival, model)
        self.job, self.epsilon = job, job.epsilon
        self.pixels = torch.tensor(pixels, device=self.device)
        self.labels = torch.tensor(labels, device=self.device).long()
        self.order = self.labels[:0]
        self.totals = torch.zeros(2, device=self.device)  # of the batches' losses and accuracies
        self.weights = list(self.model.parameters())
        self.optimizers = make_optimizers(self.weights, job, rival.bfloat16)
        self.descended = compiled(rival, self.model.train())
        self.attacked = compiled(rival, without_running_statistics(self.model, trainable=False))
        self.crop_and_flip = compiled(rival, crop_and_flip)
        # Never compiled: torch.compile has no double backward.
        self.penalised = without_running_statistics(self.model, trainable=True)

    def run(self, count: int) -> dict[str, float]:
        for _ in range(count):
            self.advance()
        self.totals.tolist()  # waits for the device
        return {}

    def scale(self, rate: float, epsilon: float) -> None:
        """Sets the learning rates and the radius to these multiples of the job's."""
        self.epsilon = epsilon * self.job.epsilon
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate * optimizer.defaults["lr"]

    def advance(self) -> None:
        begin_iteration(self.rival)
        self.step(*self.batch())

    def shuffled(self) -> Tensor:
        """An epoch's indices. The last batch is filled by wrapping round, so no shape changes."""
        order = torch.randperm(len(self.labels), device=self.device)
        filled = len(order) + -len(order) % self.job.batch_size
        return order[torch.arange(filled, device=self.device) % len(order)]

    def batch(self) -> tuple[Tensor, Tensor]:
        size, padding, device = self.job.batch_size, self.job.padding, self.device
        if not len(self.order):
            self.order = self.shuffled()
        chosen, self.order = self.order[:size], self.order[size:]
        pixels, labels = self.pixels.index_select(0, chosen), self.labels[chosen]
        if not padding and not self.job.flip:
            return as_images(pixels), labels
        corners = torch.randint(2 * padding + 1, (2, size, 1), device=device)
        mirrored = torch.rand(size, 1, device=device) < (0.5 if self.job.flip else 0)
        return self.crop_and_flip(pixels, corners, mirrored, padding), labels

    def attack(
        self, images: Tensor, gradient_at: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The points that the training attack finds, and its last gradient."""
        job, points = self.job, images
        if job.random_start:
            points = images + self.noise(images)
            points = points.clamp_(0, 1) if job.clip_start else points
        bounds: tuple[Any, Any] = ball(images, self.epsilon) if job.project else (0, 1)
        for _ in range(job.attack_steps):
            gradient = gradient_at(points)
            points = points.add(gradient.sign(), alpha=job.step * self.epsilon).clamp_(*bounds)
        return points, gradient

    def step(self, images: Tensor, labels: Tensor) -> None:
        mixed = self.rival.bfloat16
        points, gradient = self.attack(images, lambda x: probe(self.attacked, x, labels, mixed)[1])
        weight = self.job.alignment_weight
        if weight:
            gradient = gradient.flatten(1).clone()  # out of the CUDA graphs' memory
        logits = logits_of(self.descended, points, mixed)
        loss = objective = cross_entropy(logits, labels, label_smoothing=self.job.label_smoothing)
        if weight:
            noisy = images + self.noise(images)
            _, nearby = probe(self.penalised, noisy, labels, mixed, create_graph=True)
            cosines = torch.cosine_similarity(gradient, nearby.flatten(1), eps=1e-12)
            objective = loss + weight * (1 - cosines.mean())
        objective.backward(inputs=self.weights)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()  # now, as the next iteration's graphs overwrite the gradients
        self.totals += torch.stack([loss.detach(), (logits.argmax(1) == labels).float().mean()])

    def noise(self, images: Tensor) -> Tensor:
        return uniform_noise(images, self.epsilon)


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


class AutoAttack(Pgd):
    def build_attack(self) -> Any:
        """With PyTorch's default settings, as it is run for papers."""
        import pyautoattack

        torch.set_flush_denormal(False)
        torch.backends.cudnn.benchmark = False
        self.model.to(memory_format=torch.contiguous_format).requires_grad_()  # type: ignore[call-overload]
        self.images = self.images.clone(memory_format=torch.contiguous_format)
        suite = pyautoattack.AutoAttack(self.model, eps=self.epsilon, seed=0, device=self.device)
        return lambda images, labels: suite.run_standard_evaluation(images, labels)[0]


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
