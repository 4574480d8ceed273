"""Image classifiers exported by co_jax. This file needs only `torch` and `safetensors`.

from model import load

classifier = load()  # in eval mode
logits = classifier(images)  # float32, NCHW, in [0, 1]; normalisation is inside
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import relu

WEIGHTS = Path(__file__).with_name("model.safetensors")


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class PreActBlock(nn.Module):
    """An identity shortcut takes the raw input. A 1×1 shortcut takes what `shortcut` says."""

    def __init__(self, inputs: int, outputs: int, stride: int, shortcut: str = "activated") -> None:
        super().__init__()
        self.takes_raw = {"activated": False, "raw": True}[shortcut]
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv(outputs, outputs)
        self.reshapes = stride != 1 or inputs != outputs
        if self.reshapes:
            self.add_shortcut(conv(inputs, outputs, 1, stride))

    def add_shortcut(self, layer: nn.Module) -> None:
        self.shortcut = nn.Sequential(layer)

    def apply_shortcut(self, x: Tensor) -> Tensor:
        return self.shortcut(x)

    def forward(self, x: Tensor) -> Tensor:
        y = relu(self.bn1(x))
        shortcut = self.apply_shortcut(x if self.takes_raw else y) if self.reshapes else x
        return shortcut + self.conv2(relu(self.bn2(self.conv1(y))))


class WideBlock(PreActBlock):
    """The same block, with the key that WideResNet checkpoints give its shortcut."""

    def add_shortcut(self, layer: nn.Module) -> None:
        self.convShortcut = layer

    def apply_shortcut(self, x: Tensor) -> Tensor:
        return self.convShortcut(x)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.shortcut.extend([conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return relu(self.shortcut(x) + self.bn2(self.conv2(relu(self.bn1(self.conv1(x))))))


Block = Callable[[int, int, int], nn.Module]


def stage(block: Block, inputs: int, outputs: int, stride: int, count: int = 2) -> nn.Sequential:
    rest = (block(outputs, outputs, 1) for _ in range(count - 1))
    return nn.Sequential(block(inputs, outputs, stride), *rest)


class Classifier(nn.Module):
    """Normalises raw pixels, then calls `logits`."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))

    def logits(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.logits((images - self.mean) / self.std)


class FourStages(Classifier):
    """What the two ResNet-18s share."""

    def __init__(self, block: Block, channels: int, num_classes: int, width: int) -> None:
        super().__init__(channels)
        self.conv1 = conv(channels, width)
        self.layer1 = stage(block, width, width, 1)
        self.layer2 = stage(block, width, 2 * width, 2)
        self.layer3 = stage(block, 2 * width, 4 * width, 2)
        self.layer4 = stage(block, 4 * width, 8 * width, 2)
        self.linear = nn.Linear(8 * width, num_classes)

    def stages(self, x: Tensor) -> Tensor:
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


class PreActResNet18(FourStages):
    def __init__(
        self,
        image_shape: Sequence[int] = (32, 32, 3),
        num_classes: int = 10,
        width: int = 64,
        final_norm: bool = True,
        shortcut: str = "activated",
    ) -> None:
        block = partial(PreActBlock, shortcut=shortcut)
        super().__init__(block, image_shape[2], num_classes, width)
        self.bn = nn.BatchNorm2d(8 * width) if final_norm else None

    def logits(self, x: Tensor) -> Tensor:
        x = self.stages(self.conv1(x))
        return self.linear((x if self.bn is None else relu(self.bn(x))).mean((2, 3)))


class ResNet18(FourStages):
    def __init__(
        self, image_shape: Sequence[int] = (32, 32, 3), num_classes: int = 10, width: int = 64
    ) -> None:
        super().__init__(BasicBlock, image_shape[2], num_classes, width)
        self.bn1 = nn.BatchNorm2d(width)

    def logits(self, x: Tensor) -> Tensor:
        return self.linear(self.stages(relu(self.bn1(self.conv1(x)))).mean((2, 3)))


class WideResNet(Classifier):
    def __init__(
        self,
        image_shape: Sequence[int] = (32, 32, 3),
        num_classes: int = 10,
        depth: int = 28,
        width: int = 10,
        shortcut: str = "activated",
    ) -> None:
        super().__init__(image_shape[2])
        block = partial(WideBlock, shortcut=shortcut)

        def group(inputs: int, outputs: int, stride: int) -> nn.ModuleDict:
            blocks = stage(block, inputs, outputs, stride, (depth - 4) // 6)
            return nn.ModuleDict({"layer": blocks})

        self.conv1 = conv(image_shape[2], 16)
        self.block1 = group(16, 16 * width, 1)
        self.block2 = group(16 * width, 32 * width, 2)
        self.block3 = group(32 * width, 64 * width, 2)
        self.bn1 = nn.BatchNorm2d(64 * width)
        self.fc = nn.Linear(64 * width, num_classes)

    def logits(self, x: Tensor) -> Tensor:
        x = self.conv1(x)
        for group in (self.block1, self.block2, self.block3):
            x = group["layer"](x)
        return self.fc(relu(self.bn1(x)).mean((2, 3)))


class MnistCNN(Classifier):
    def __init__(self, image_shape: Sequence[int] = (28, 28, 1), num_classes: int = 10) -> None:
        height, width, channels = image_shape
        super().__init__(channels)
        self.conv1 = nn.Conv2d(channels, 16, 4, stride=2, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 4, stride=2, padding=1)
        self.fc1 = nn.Linear(32 * (height // 4) * (width // 4), 100)
        self.fc2 = nn.Linear(100, num_classes)

    def logits(self, x: Tensor) -> Tensor:
        x = relu(self.conv2(relu(self.conv1(x))))
        return self.fc2(relu(self.fc1(x.flatten(1))))


# Each takes `image_shape` as (height, width, channels).
MODELS: dict[str, type] = {
    "preact_resnet18": PreActResNet18,
    "resnet18": ResNet18,
    "wide_resnet": WideResNet,
    "mnist_cnn": MnistCNN,
}


def load(weights: str | Path = WEIGHTS) -> nn.Module:
    """The model that `weights` describes, on the CPU and in eval mode."""
    with safe_open(weights, framework="pt") as file:
        settings = json.loads(file.metadata()["co_jax"])
        model = MODELS[settings.pop("model")](**settings)
        model.load_state_dict({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    return model.eval()
