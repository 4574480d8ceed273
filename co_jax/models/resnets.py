"""Residual networks: a stem, stages of blocks, and a final average."""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias, get_args

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from co_jax.errors import choose, require, require_positive
from co_jax.models.layers import (
    ActivationName,
    BatchNorm,
    Conv,
    Dense,
    activation,
    average_pool,
    max_pool,
)
from co_jax.types import Array

# What a 1×1 shortcut takes: the block's input after its first batch norm and ReLU, or before.
Shortcut: TypeAlias = Literal["activated", "raw"]
SHORTCUTS = dict.fromkeys(get_args(Shortcut))
# A 3×3 convolution; the same and max pooling; or ImageNet's 7×7 of stride 2 and max pooling.
Stem: TypeAlias = Literal["small", "pooled", "large"]
LARGE_SIDE = 128  # from here on, the small stem is all but unaffordable


def _check(model: nn.Module, *stems: str) -> None:
    require_positive(model, "width")
    choose("stem", model.stem, dict.fromkeys([*get_args(Stem), *stems]))
    choose("shortcut", getattr(model, "shortcut", "raw"), SHORTCUTS)
    activation(model.activation)


def _first_convolution(stem: str, features: int) -> Conv:
    return Conv(features, *((7, 2, 3) if stem == "large" else (3, 1, 1)), name="conv1")


def _pooled(stem: str, x: Array) -> Array:
    return x if stem == "small" else max_pool(x)


class PreActBlock(nn.Module):
    """An identity shortcut takes the raw input. A 1×1 shortcut takes what `shortcut` says."""

    features: int
    stride: int
    shortcut: Shortcut = "activated"
    shortcut_name: str = "shortcut_0"
    activation: ActivationName = "relu"

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        act = activation(self.activation)
        y = act()(BatchNorm(name="bn1")(x, train))
        if self.stride != 1 or x.shape[-1] != self.features:
            project = Conv(self.features, 1, self.stride, padding=0, name=self.shortcut_name)
            x = project(x if self.shortcut == "raw" else y)
        y = Conv(self.features, 3, self.stride, name="conv1")(y)
        y = act()(BatchNorm(name="bn2")(y, train))
        return x + Conv(self.features, name="conv2")(y)


class BasicBlock(nn.Module):
    features: int
    stride: int
    activation: ActivationName = "relu"

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        act = activation(self.activation)
        y = Conv(self.features, 3, self.stride, name="conv1")(x)
        y = act()(BatchNorm(name="bn1")(y, train))
        y = BatchNorm(name="bn2")(Conv(self.features, name="conv2")(y), train)
        if self.stride != 1 or x.shape[-1] != self.features:
            x = Conv(self.features, 1, self.stride, padding=0, name="shortcut_0")(x)
            x = BatchNorm(name="shortcut_1")(x, train)
        return act()(x + y)


class Bottleneck(nn.Module):
    """It gives four times `features`. The stride is in its 3×3 convolution, as in torchvision."""

    features: int
    stride: int
    activation: ActivationName = "relu"

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        act, wide = activation(self.activation), 4 * self.features
        y = Conv(self.features, 1, padding=0, name="conv1")(x)
        y = Conv(self.features, 3, self.stride, name="conv2")(
            act()(BatchNorm(name="bn1")(y, train))
        )
        y = Conv(wide, 1, padding=0, name="conv3")(act()(BatchNorm(name="bn2")(y, train)))
        if self.stride != 1 or x.shape[-1] != wide:
            x = Conv(wide, 1, self.stride, padding=0, name="downsample_0")(x)
            x = BatchNorm(name="downsample_1")(x, train)
        return act()(x + BatchNorm(name="bn3")(y, train))


def _blocks(width: int, counts: Sequence[int]) -> Iterator[tuple[int, int, int, int]]:
    """(stage, index, features, stride). Each later stage halves the size and doubles the width."""
    for stage, count in enumerate(counts):
        for index in range(count):
            yield stage + 1, index, width * 2**stage, 2 if stage > 0 and index == 0 else 1


class PreActResNet18(nn.Module):
    """He et al., arXiv 1603.05027. With the defaults it has 11,172,170 parameters."""

    num_classes: int = 10
    width: int = 64  # channels of the first stage
    final_norm: bool = True  # many older PyTorch checkpoints lack the last batch norm and ReLU
    shortcut: Shortcut = "activated"
    dtype: DTypeLike = jnp.float32
    stem: Stem = "small"
    activation: ActivationName = "relu"

    def __post_init__(self) -> None:
        _check(self)
        super().__post_init__()

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        x = _pooled(self.stem, _first_convolution(self.stem, self.width)(images.astype(self.dtype)))
        for stage, index, features, stride in _blocks(self.width, [2] * 4):
            wiring = features, stride, self.shortcut, "shortcut_0", self.activation
            x = PreActBlock(*wiring, name=f"layer{stage}_{index}")(x, train)
        if self.final_norm:
            x = activation(self.activation)()(BatchNorm(name="bn")(x, train))
        return Dense(self.num_classes, name="linear")(x.mean((1, 2)))


class ResNet18(nn.Module):
    """He et al., arXiv 1512.03385, by default in its usual CIFAR form."""

    num_classes: int = 10
    width: int = 64  # channels of the first stage
    dtype: DTypeLike = jnp.float32
    stem: Stem = "small"
    activation: ActivationName = "relu"

    def __post_init__(self) -> None:
        _check(self)
        super().__post_init__()

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        x = _first_convolution(self.stem, self.width)(images.astype(self.dtype))
        x = _pooled(self.stem, activation(self.activation)()(BatchNorm(name="bn1")(x, train)))
        for stage, index, features, stride in _blocks(self.width, [2] * 4):
            x = BasicBlock(features, stride, self.activation, name=f"layer{stage}_{index}")(
                x, train
            )
        return Dense(self.num_classes, name="linear")(x.mean((1, 2)))


class ResNet50(nn.Module):
    """He et al., arXiv 1512.03385, as torchvision and timm have it."""

    num_classes: int = 10
    width: int = 64  # channels of the stem
    stem: Literal["auto"] | Stem = "auto"  # large or small, as suits the images
    activation: ActivationName = "relu"
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        _check(self, "auto")
        super().__post_init__()

    def stem_for(self, image_shape: Sequence[int]) -> str:
        suitable = "large" if min(image_shape[:2]) >= LARGE_SIDE else "small"
        return suitable if self.stem == "auto" else self.stem

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        stem = self.stem_for(images.shape[1:])
        x = _first_convolution(stem, self.width)(images.astype(self.dtype))
        x = _pooled(stem, activation(self.activation)()(BatchNorm(name="bn1")(x, train)))
        for stage, index, features, stride in _blocks(self.width, [3, 4, 6, 3]):
            x = Bottleneck(features, stride, self.activation, name=f"layer{stage}_{index}")(
                x, train
            )
        return Dense(self.num_classes, name="fc")(x.mean((1, 2)))


class WideResNet(nn.Module):
    """Zagoruyko and Komodakis, arXiv 1605.07146, without dropout."""

    num_classes: int = 10
    depth: int = 28
    width: int = 10  # the widening factor
    shortcut: Shortcut = "activated"
    dtype: DTypeLike = jnp.float32
    stem: Stem = "small"
    activation: ActivationName = "relu"

    def __post_init__(self) -> None:
        _check(self)
        require(
            self.depth >= 10 and self.depth % 6 == 4,
            f"A WideResNet's depth is one of 10, 16, 22, 28, ..., not {self.depth}.",
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        x = _pooled(self.stem, _first_convolution(self.stem, 16)(images.astype(self.dtype)))
        for stage, index, features, stride in _blocks(16 * self.width, [(self.depth - 4) // 6] * 3):
            wiring = features, stride, self.shortcut, "convShortcut", self.activation
            x = PreActBlock(*wiring, name=f"block{stage}_layer_{index}")(x, train)
        x = activation(self.activation)()(BatchNorm(name="bn1")(x, train))
        return Dense(self.num_classes, name="fc")(x.mean((1, 2)))


class SmallBlock(nn.Module):
    """A pre-activation block. One that halves the size averages 2×2 before its 1×1 shortcut."""

    features: int
    stride: int
    activation: ActivationName

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        act = activation(self.activation)
        y = act()(BatchNorm(name="bn1")(x, train))
        if self.stride > 1:
            x = Conv(self.features, 1, padding=0, name="shortcut_0")(average_pool(y))
        y = Conv(self.features, 3, self.stride, name="conv1")(y)
        y = act()(BatchNorm(name="bn2")(y, train))
        return x + Conv(self.features, name="conv2")(y)


class SmallResNet(nn.Module):
    """Three blocks behind a 4×4 stem of stride 2, so nothing runs at the image's full size."""

    num_classes: int = 10
    width: int = 64  # channels of the stem
    activation: ActivationName = "silu"
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        require_positive(self, "width")
        activation(self.activation)
        super().__post_init__()

    @nn.compact
    def __call__(self, images: Array, train: bool) -> Array:
        require(
            not any(side % 8 for side in images.shape[1:3]),
            "small_resnet halves an image three times, so each side must be a multiple of 8. "
            "Pass `image_size=32`.",
        )
        x = Conv(self.width, 4, 2, name="conv1")(images.astype(self.dtype))
        for stage, index, features, stride in _blocks(self.width, [1] * 3):
            x = SmallBlock(features, stride, self.activation, name=f"layer{stage}_{index}")(
                x, train
            )
        x = activation(self.activation)()(BatchNorm(name="bn")(x, train))
        return Dense(self.num_classes, name="linear")(x.mean((1, 2)))
