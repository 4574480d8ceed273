"""Linen modules, called as `module(images, train=...)` on normalised NHWC input.

A variable's path, with dots for slashes and underscores, is its usual PyTorch key.
"""

import flax.linen as nn

from co_jax.models.cpu import CPU_XLA_FLAGS, keep_freed_memory
from co_jax.models.mnist_cnn import MnistCNN
from co_jax.models.resnets import PreActResNet18, ResNet18, ResNet50, SmallResNet, WideResNet
from co_jax.models.vit import ViT

MODELS: dict[str, nn.Module] = {
    "preact_resnet18": PreActResNet18(),
    "resnet18": ResNet18(),
    "wide_resnet": WideResNet(),
    "mnist_cnn": MnistCNN(),
    "resnet50": ResNet50(),
    "vit": ViT(),
    "small_resnet": SmallResNet(),
}

__all__ = [
    "CPU_XLA_FLAGS",
    "MODELS",
    "MnistCNN",
    "PreActResNet18",
    "ResNet18",
    "ResNet50",
    "SmallResNet",
    "ViT",
    "WideResNet",
    "keep_freed_memory",
]
