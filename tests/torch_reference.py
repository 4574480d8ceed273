"""The models written independently in PyTorch, for the tests to compare with."""

from collections import OrderedDict
from functools import partial

import numpy as np
import torch
from flax import traverse_util
from torch import nn
from torch.nn.functional import relu


class PreActBlock(nn.Module):
    def __init__(self, inputs, outputs, stride, raw=False):
        super().__init__()
        self.raw = raw
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.shortcut = None
        if stride != 1 or inputs != outputs:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False))

    def forward(self, x):
        activated = relu(self.bn1(x))
        skip = x if self.shortcut is None else self.shortcut(x if self.raw else activated)
        return self.conv2(relu(self.bn2(self.conv1(activated)))) + skip


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.shortcut.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(outputs))

    def forward(self, x):
        return relu(self.bn2(self.conv2(relu(self.bn1(self.conv1(x))))) + self.shortcut(x))


def _stages(block, width):
    def stage(inputs, outputs, stride):
        return nn.Sequential(block(inputs, outputs, stride), block(outputs, outputs, 1))

    return {
        "layer1": stage(width, width, 1),
        "layer2": stage(width, 2 * width, 2),
        "layer3": stage(2 * width, 4 * width, 2),
        "layer4": stage(4 * width, 8 * width, 2),
    }


def _head(features, name="linear"):
    return {
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        name: nn.Linear(features, 10),
    }


def preact_resnet18(width=64, final_norm=True, shortcut="activated"):
    last = {"bn": nn.BatchNorm2d(8 * width), "relu": nn.ReLU()} if final_norm else {}
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, width, 3, 1, 1, bias=False),
            **_stages(partial(PreActBlock, raw=shortcut == "raw"), width),
            **last,
            **_head(8 * width),
        )
    )


def resnet18(width=64):
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, width, 3, 1, 1, bias=False),
            bn1=nn.BatchNorm2d(width),
            relu=nn.ReLU(),
            **_stages(BasicBlock, width),
            **_head(8 * width),
        )
    )


class WideBlock(nn.Module):
    def __init__(self, inputs, outputs, stride, raw=False):
        super().__init__()
        self.raw = raw
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.convShortcut = None
        if inputs != outputs:
            self.convShortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, x):
        activated = relu(self.bn1(x))
        skip = x if self.convShortcut is None else self.convShortcut(x if self.raw else activated)
        return self.conv2(relu(self.bn2(self.conv1(activated)))) + skip


def wide_resnet(depth=28, width=10, shortcut="activated"):
    def stage(inputs, outputs, stride):
        rest = [WideBlock(outputs, outputs, 1) for _ in range((depth - 4) // 6 - 1)]
        layer = nn.Sequential(WideBlock(inputs, outputs, stride, shortcut == "raw"), *rest)
        return nn.Sequential(OrderedDict(layer=layer))

    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, 16, 3, 1, 1, bias=False),
            block1=stage(16, 16 * width, 1),
            block2=stage(16 * width, 32 * width, 2),
            block3=stage(32 * width, 64 * width, 2),
            bn1=nn.BatchNorm2d(64 * width),
            relu=nn.ReLU(),
            **_head(64 * width, "fc"),
        )
    )


def mnist_cnn(channels=1, size=28):
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(channels, 16, 4, 2, 1),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(16, 32, 4, 2, 1),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            fc1=nn.Linear(32 * (size // 4) ** 2, 100),
            relu3=nn.ReLU(),
            fc2=nn.Linear(100, 10),
        )
    )


LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def state_dict(variables):
    """Flax variables under PyTorch's keys and in its layouts."""
    state = {}
    for (_, *path, leaf), value in traverse_util.flatten_dict(variables).items():
        array = np.array(value)
        array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
        state[".".join([*path, ""]).replace("_", ".") + LEAVES[leaf]] = torch.tensor(array)
    return state
