"""Accuracies under attack, for the PyTorch scripts. It never imports JAX."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from experiments.benchmark.jobs import Rival
from experiments.benchmark.rivals import (
    ball,
    begin_iteration,
    compiled,
    logits_of,
    probe,
    uniform_noise,
)

CPU_BATCH_PIXELS = 2**18  # keeps a layer's activations near the caches
GPU_BATCH = 1024


def batch_size(rival: Rival, images: Tensor) -> int:
    most = GPU_BATCH if rival.device == "cuda" else max(CPU_BATCH_PIXELS // images[0].numel(), 1)
    return min(most, len(images))


class Judge:
    """Attacks a frozen model in batches. Its verdicts say, per image, whether it stayed right."""

    def __init__(
        self, rival: Rival, model: nn.Module, epsilon: float, widths: Sequence[int], mixed: bool
    ) -> None:
        self.rival, self.model, self.epsilon = rival, compiled(rival, model), epsilon
        self.widths, self.mixed = sorted(widths), mixed
        # A new shape makes cuDNN tune and torch.compile compile, so batches are padded to `widths`.
        self.keeps_shapes = rival.device == "cuda" or rival.compiled

    def in_batches(
        self, verdicts: Callable[[Tensor, Tensor], Tensor], images: Tensor, labels: Tensor
    ) -> Tensor:
        parts = []
        for places in torch.arange(len(labels), device=labels.device).split(self.widths[-1]):
            count = len(places)
            if self.keeps_shapes:
                width = next(width for width in self.widths if width >= count)
                places = torch.cat([places, places[:1].expand(width - count)])
            parts.append(verdicts(pick(images, places), labels[places])[:count])
        return torch.cat(parts)

    def is_right(self, points: Tensor, labels: Tensor) -> Tensor:
        begin_iteration(self.rival)
        with torch.no_grad():
            return logits_of(self.model, points, self.mixed).argmax(1) == labels

    def look(self, points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Verdicts and the gradient's signs: new tensors, which outlive a CUDA graph's own."""
        begin_iteration(self.rival)
        logits, gradient = probe(self.model, points, labels, self.mixed)
        return logits.argmax(1) == labels, gradient.sign()

    def clean_and_fgsm(self, images: Tensor, labels: Tensor) -> Tensor:
        """A column for each, as the pass for FGSM's gradient also judges the clean images."""
        clean, heading = self.look(images, labels)
        points = images.add(heading, alpha=self.epsilon).clamp_(0, 1)
        return torch.stack([clean, self.is_right(points, labels)], dim=1)

    def walk(self, steps: int, step: float, images: Tensor, labels: Tensor) -> Tensor:
        """One PGD from a uniform start. An image is broken if any point on the way is wrong."""
        low, high = ball(images, self.epsilon)
        points = (images + uniform_noise(images, self.epsilon)).clamp_(0, 1)
        survived = torch.zeros_like(labels, dtype=torch.bool)
        places, unbroken = torch.arange(len(labels), device=labels.device), ~survived
        for _ in range(steps):
            right, heading = self.look(points, labels)
            points = points.add(heading, alpha=step * self.epsilon).clamp_(low, high)
            unbroken &= right
            if not self.keeps_shapes and not unbroken.all():  # a CPU can look without waiting
                if not unbroken.any():
                    return survived
                points, low, high = (pick(each, unbroken) for each in (points, low, high))
                places, labels, unbroken = places[unbroken], labels[unbroken], unbroken[unbroken]
        survived[places] = unbroken & self.is_right(points, labels)
        return survived

    def pgd_survivors(
        self, images: Tensor, labels: Tensor, clean: Tensor, steps: int, restarts: int, step: float
    ) -> Tensor:
        """Each restart attacks only what is left of the images that are right when `clean`."""
        left, walk = clean.clone(), functools.partial(self.walk, steps, step)
        for _ in range(restarts):
            places = left.nonzero()[:, 0]
            if not len(places):
                break
            left[places] = self.in_batches(walk, pick(images, places), labels[places])
        return left


def pick(images: Tensor, which: Tensor) -> Tensor:
    return images[which].contiguous(memory_format=torch.channels_last)
