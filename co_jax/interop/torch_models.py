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

WEIGHTS = Path(__file__).with_name("model.safetensors")
ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "gelu": nn.GELU}


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def stem_convolution(stem: str, inputs: int, outputs: int) -> nn.Conv2d:
    return conv(inputs, outputs, 7, 2) if stem == "large" else conv(inputs, outputs)


class PreActBlock(nn.Module):
    """An identity shortcut takes the raw input. A 1×1 shortcut takes what `shortcut` says."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: int,
        shortcut: str = "activated",
        activation: str = "relu",
    ) -> None:
        super().__init__()
        self.takes_raw = {"activated": False, "raw": True}[shortcut]
        self.act = ACTIVATIONS[activation]()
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
        y = self.act(self.bn1(x))
        shortcut = self.apply_shortcut(x if self.takes_raw else y) if self.reshapes else x
        return shortcut + self.conv2(self.act(self.bn2(self.conv1(y))))


class WideBlock(PreActBlock):
    """The same block, with the key that WideResNet checkpoints give its shortcut."""

    def add_shortcut(self, layer: nn.Module) -> None:
        self.convShortcut = layer

    def apply_shortcut(self, x: Tensor) -> Tensor:
        return self.convShortcut(x)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: str = "relu") -> None:
        super().__init__()
        self.act = ACTIVATIONS[activation]()
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs), nn.BatchNorm2d(outputs)
        self.shortcut = projection(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn1(self.conv1(x)))
        return self.act(self.shortcut(x) + self.bn2(self.conv2(y)))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: str = "relu") -> None:
        super().__init__()
        self.act, narrow = ACTIVATIONS[activation](), outputs // 4
        self.conv1, self.bn1 = conv(inputs, narrow, 1), nn.BatchNorm2d(narrow)
        self.conv2, self.bn2 = conv(narrow, narrow, 3, stride), nn.BatchNorm2d(narrow)
        self.conv3, self.bn3 = conv(narrow, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = projection(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self.bn2(self.conv2(self.act(self.bn1(self.conv1(x))))))
        return self.act(self.downsample(x) + self.bn3(self.conv3(y)))


def projection(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    if stride == 1 and inputs == outputs:
        return nn.Sequential()
    return nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


Block = Callable[[int, int, int], nn.Module]


def stage(block: Block, inputs: int, outputs: int, stride: int, count: int = 2) -> nn.Sequential:
    rest = (block(outputs, outputs, 1) for _ in range(count - 1))
    return nn.Sequential(block(inputs, outputs, stride), *rest)


class Classifier(nn.Module):
    """Normalises raw pixels, then calls `logits`."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, activation: str = "relu", stem: str = "small") -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))
        self.act = ACTIVATIONS[activation]()
        self.pool = nn.Identity() if stem == "small" else nn.MaxPool2d(3, 2, 1)

    def logits(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        return self.logits((images - self.mean) / self.std)


class FourStages(Classifier):
    """What the ResNets share."""

    def add_stages(self, block: Block, inputs: int, first: int, counts: Sequence[int]) -> None:
        self.layer1 = stage(block, inputs, first, 1, counts[0])
        self.layer2 = stage(block, first, 2 * first, 2, counts[1])
        self.layer3 = stage(block, 2 * first, 4 * first, 2, counts[2])
        self.layer4 = stage(block, 4 * first, 8 * first, 2, counts[3])

    def stages(self, x: Tensor) -> Tensor:
        return self.layer4(self.layer3(self.layer2(self.layer1(self.pool(x)))))


class PreActResNet18(FourStages):
    def __init__(
        self,
        image_shape: Sequence[int] = (32, 32, 3),
        num_classes: int = 10,
        width: int = 64,
        final_norm: bool = True,
        shortcut: str = "activated",
        stem: str = "small",
        activation: str = "relu",
    ) -> None:
        super().__init__(image_shape[2], activation, stem)
        self.conv1 = stem_convolution(stem, image_shape[2], width)
        block = partial(PreActBlock, shortcut=shortcut, activation=activation)
        self.add_stages(block, width, width, [2] * 4)
        self.linear = nn.Linear(8 * width, num_classes)
        self.bn = nn.BatchNorm2d(8 * width) if final_norm else None

    def logits(self, x: Tensor) -> Tensor:
        x = self.stages(self.conv1(x))
        return self.linear((x if self.bn is None else self.act(self.bn(x))).mean((2, 3)))


class ResNet18(FourStages):
    def __init__(
        self,
        image_shape: Sequence[int] = (32, 32, 3),
        num_classes: int = 10,
        width: int = 64,
        stem: str = "small",
        activation: str = "relu",
    ) -> None:
        super().__init__(image_shape[2], activation, stem)
        self.conv1 = stem_convolution(stem, image_shape[2], width)
        self.add_stages(partial(BasicBlock, activation=activation), width, width, [2] * 4)
        self.linear, self.bn1 = nn.Linear(8 * width, num_classes), nn.BatchNorm2d(width)

    def logits(self, x: Tensor) -> Tensor:
        return self.linear(self.stages(self.act(self.bn1(self.conv1(x)))).mean((2, 3)))


class ResNet50(FourStages):
    def __init__(
        self,
        image_shape: Sequence[int] = (224, 224, 3),
        num_classes: int = 10,
        width: int = 64,
        stem: str = "large",
        activation: str = "relu",
    ) -> None:
        super().__init__(image_shape[2], activation, stem)
        self.conv1, self.bn1 = stem_convolution(stem, image_shape[2], width), nn.BatchNorm2d(width)
        self.add_stages(partial(Bottleneck, activation=activation), width, 4 * width, [3, 4, 6, 3])
        self.fc = nn.Linear(32 * width, num_classes)

    def logits(self, x: Tensor) -> Tensor:
        return self.fc(self.stages(self.act(self.bn1(self.conv1(x)))).mean((2, 3)))


class WideResNet(Classifier):
    def __init__(
        self,
        image_shape: Sequence[int] = (32, 32, 3),
        num_classes: int = 10,
        depth: int = 28,
        width: int = 10,
        shortcut: str = "activated",
        stem: str = "small",
        activation: str = "relu",
    ) -> None:
        super().__init__(image_shape[2], activation, stem)
        block = partial(WideBlock, shortcut=shortcut, activation=activation)

        def group(inputs: int, outputs: int, stride: int) -> nn.ModuleDict:
            blocks = stage(block, inputs, outputs, stride, (depth - 4) // 6)
            return nn.ModuleDict({"layer": blocks})

        self.conv1 = stem_convolution(stem, image_shape[2], 16)
        self.block1 = group(16, 16 * width, 1)
        self.block2 = group(16 * width, 32 * width, 2)
        self.block3 = group(32 * width, 64 * width, 2)
        self.bn1 = nn.BatchNorm2d(64 * width)
        self.fc = nn.Linear(64 * width, num_classes)

    def logits(self, x: Tensor) -> Tensor:
        x = self.pool(self.conv1(x))
        for group in (self.block1, self.block2, self.block3):
            x = group["layer"](x)
        return self.fc(self.act(self.bn1(x)).mean((2, 3)))


class SmallBlock(PreActBlock):
    """The same block, whose shortcut averages where the other strides."""

    def add_shortcut(self, layer: nn.Module) -> None:
        super().add_shortcut(conv(self.conv1.in_channels, self.conv1.out_channels, 1))

    def apply_shortcut(self, x: Tensor) -> Tensor:
        return self.shortcut(nn.functional.avg_pool2d(x, 2))


class SmallResNet(Classifier):
    def __init__(
        self,
        image_shape: Sequence[int] = (32, 32, 3),
        num_classes: int = 10,
        width: int = 64,
        activation: str = "silu",
    ) -> None:
        super().__init__(image_shape[2], activation)
        block = partial(SmallBlock, activation=activation)
        self.conv1 = nn.Conv2d(image_shape[2], width, 4, stride=2, padding=1, bias=False)
        self.layer1 = stage(block, width, width, 1, 1)
        self.layer2 = stage(block, width, 2 * width, 2, 1)
        self.layer3 = stage(block, 2 * width, 4 * width, 2, 1)
        self.bn, self.linear = nn.BatchNorm2d(4 * width), nn.Linear(4 * width, num_classes)

    def logits(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.conv1(x))))
        return self.linear(self.act(self.bn(x)).mean((2, 3)))


class MnistCNN(Classifier):
    def __init__(
        self,
        image_shape: Sequence[int] = (28, 28, 1),
        num_classes: int = 10,
        activation: str = "relu",
    ) -> None:
        height, width, channels = image_shape
        super().__init__(channels, activation)
        self.conv1 = nn.Conv2d(channels, 16, 4, stride=2, padding=1)
        self.conv2 = nn.Conv2d(16, 32, 4, stride=2, padding=1)
        self.fc1 = nn.Linear(32 * (height // 4) * (width // 4), 100)
        self.fc2 = nn.Linear(100, num_classes)

    def logits(self, x: Tensor) -> Tensor:
        x = self.act(self.conv2(self.act(self.conv1(x))))
        return self.fc2(self.act(self.fc1(x.flatten(1))))


class EncoderBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, activation: str, eps: float) -> None:
        super().__init__()
        self.heads, self.act = heads, ACTIVATIONS[activation]()
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)})

    def forward(self, x: Tensor) -> Tensor:
        joint = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self.heads, -1))
        mixed = nn.functional.scaled_dot_product_attention(*joint.permute(2, 0, 3, 1, 4))
        x = x + self.attn["proj"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](self.act(self.mlp["fc1"](self.norm2(x))))


class ViT(Classifier):
    def __init__(
        self,
        image_shape: Sequence[int] = (32, 32, 3),
        num_classes: int = 10,
        width: int = 384,
        depth: int = 12,
        heads: int = 6,
        patch_size: int = 4,
        mlp_ratio: float = 4.0,
        activation: str = "gelu",
        norm_epsilon: float = 1e-6,
    ) -> None:
        super().__init__(image_shape[2])
        patches = (image_shape[0] // patch_size) * (image_shape[1] // patch_size)
        embedding = nn.Conv2d(image_shape[2], width, patch_size, patch_size)
        self.patch_embed = nn.ModuleDict({"proj": embedding})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + patches, width))
        sizes = width, heads, round(mlp_ratio * width), activation, norm_epsilon
        self.blocks = nn.Sequential(*(EncoderBlock(*sizes) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width, norm_epsilon), nn.Linear(width, num_classes)

    def logits(self, x: Tensor) -> Tensor:
        x = self.patch_embed["proj"](x).flatten(2).transpose(1, 2)
        x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], dim=1) + self.pos_embed
        return self.head(self.norm(self.blocks(x)[:, 0]))


# Each takes `image_shape` as (height, width, channels).
MODELS: dict[str, type] = {
    "preact_resnet18": PreActResNet18,
    "resnet18": ResNet18,
    "wide_resnet": WideResNet,
    "mnist_cnn": MnistCNN,
    "resnet50": ResNet50,
    "vit": ViT,
    "small_resnet": SmallResNet,
}


def load(weights: str | Path = WEIGHTS) -> nn.Module:
    """The model that `weights` describes, on the CPU and in eval mode."""
    with safe_open(weights, framework="pt") as file:
        settings = json.loads(file.metadata()["co_jax"])
        model = MODELS[settings.pop("model")](**settings)
        model.load_state_dict({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
    return model.eval()
