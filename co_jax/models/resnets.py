"""Residual networks for small images: a 3×3 stem, no max pooling, and a final average."""

from collections.abc import Iterator
from typing import Literal, TypeAlias, get_args

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from co_jax.errors import choose, require, require_positive
from co_jax.models.layers import BatchNorm, Conv, Dense, ReLU
from co_jax.types import Array

# What a 1×1 shortcut takes: the block's input after its first batch norm and ReLU, or before.
Shortcut: TypeAlias = Literal["activated", "raw"]
SHORTCUTS = dict.fromkeys(get_args(Shortcut))


class PreActBlock(nn.Module):
    """An identity shortcut takes the raw input. A 1×1 shortcut takes what `shortcut` says."""

    features: int
    stride: int
    shortcut: Shortcut = "activated"
    shortcut_name: str = "shortcut_0"

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y = ReLU()(BatchNorm(name="bn1")(x, train))
        if self.stride != 1 or x.shape[-1] != self.features:
            project = Conv(self.features, 1, self.stride, padding=0, name=self.shortcut_name)
            x = project(x if self.shortcut == "raw" else y)
        y = Conv(self.features, 3, self.stride, name="conv1")(y)
        y = ReLU()(BatchNorm(name="bn2")(y, train))
        return x + Conv(self.features, name="conv2")(y)


class BasicBlock(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y = Conv(self.features, 3, self.stride, name="conv1")(x)
        y = ReLU()(BatchNorm(name="bn1")(y, train))
        y = BatchNorm(name="bn2")(Conv(self.features, name="conv2")(y), train)
        if self.stride != 1 or x.shape[-1] != self.features:
            x = Conv(self.features, 1, self.stride, padding=0, name="shortcut_0")(x)
            x = BatchNorm(name="shortcut_1")(x, train)
        return ReLU()(x + y)


def _blocks(width: int, stages: int, per_stage: int) -> Iterator[tuple[int, int, int, int]]:
    """(stage, index, features, stride). Each later stage halves the size and doubles the width."""
    for stage in range(stages):
        for index in range(per_stage):
            yield stage + 1, index, width * 2**stage, 2 if stage > 0 and index == 0 else 1


class PreActResNet18(nn.Module):
    """He et al., arXiv 1603.05027. With the defaults it has 11,172,170 parameters."""

    num_classes: int = 10
    width: int = 64  # channels of the first stage
    final_norm: bool = True  # many older PyTorch checkpoints lack the last batch norm and ReLU
    shortcut: Shortcut = "activated"
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        require_positive(self, "width")
        choose("shortcut", self.shortcut, SHORTCUTS)
        super().__post_init__()

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        x = Conv(self.width, name="conv1")(images.astype(self.dtype))
        for stage, index, features, stride in _blocks(self.width, stages=4, per_stage=2):
            x = PreActBlock(features, stride, self.shortcut, name=f"layer{stage}_{index}")(x, train)
        if self.final_norm:
            x = ReLU()(BatchNorm(name="bn")(x, train))
        return Dense(self.num_classes, name="linear")(x.mean((1, 2)))


class ResNet18(nn.Module):
    """He et al., arXiv 1512.03385, in its usual CIFAR form."""

    num_classes: int = 10
    width: int = 64  # channels of the first stage
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        require_positive(self, "width")
        super().__post_init__()

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        x = Conv(self.width, name="conv1")(images.astype(self.dtype))
        x = ReLU()(BatchNorm(name="bn1")(x, train))
        for stage, index, features, stride in _blocks(self.width, stages=4, per_stage=2):
            x = BasicBlock(features, stride, name=f"layer{stage}_{index}")(x, train)
        return Dense(self.num_classes, name="linear")(x.mean((1, 2)))


class WideResNet(nn.Module):
    """Zagoruyko and Komodakis, arXiv 1605.07146, without dropout."""

    num_classes: int = 10
    depth: int = 28
    width: int = 10  # the widening factor
    shortcut: Shortcut = "activated"
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        require_positive(self, "width")
        choose("shortcut", self.shortcut, SHORTCUTS)
        require(
            self.depth >= 10 and self.depth % 6 == 4,
            f"A WideResNet's depth is one of 10, 16, 22, 28, ..., not {self.depth}.",
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        x = Conv(16, name="conv1")(images.astype(self.dtype))
        blocks = _blocks(16 * self.width, stages=3, per_stage=(self.depth - 4) // 6)
        for stage, index, features, stride in blocks:
            name = f"block{stage}_layer_{index}"
            x = PreActBlock(features, stride, self.shortcut, "convShortcut", name=name)(x, train)
        x = ReLU()(BatchNorm(name="bn1")(x, train))
        return Dense(self.num_classes, name="fc")(x.mean((1, 2)))
