"""How a built-in model's variables are named, shaped and laid out in PyTorch's libraries."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import numpy as np

from co_jax.errors import UserError
from co_jax.models import MODELS

Tensors = dict[str, np.ndarray]

METADATA_KEY = "co_jax"  # of a safetensors header; its value is the model's settings as JSON
MEAN, DEVIATION = "mean", "std"  # the buffers of an exported model

_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
Rule = tuple[str, str | Callable[[re.Match[str]], str]]

TRANSFORMERS_RESNET: list[Rule] = [
    (r"^resnet\.embedder\.embedder\.convolution", "conv1"),
    (r"^resnet\.embedder\.embedder\.normalization", "bn1"),
    (r"^resnet\.encoder\.stages\.(\d+)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda found: f"conv{int(found[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda found: f"bn{int(found[1]) + 1}"),
    (r"shortcut\.convolution", "shortcut.0"),
    (r"shortcut\.normalization", "shortcut.1"),
    (r"^classifier\.1\.", "fc."),
]
TRANSFORMERS_VIT: list[Rule] = [
    (r"^vit\.embeddings\.cls_token", "cls_token"),
    (r"^vit\.embeddings\.position_embeddings", "pos_embed"),
    (r"^vit\.embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^vit\.encoder\.layer\.", "blocks."),
    (r"attention\.attention\.", "attn."),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"^vit\.layernorm\.", "norm."),
    (r"^classifier\.", "head."),
]
TORCHVISION_VIT: list[Rule] = [
    (r"^class_token", "cls_token"),
    (r"^encoder\.pos_embedding", "pos_embed"),
    (r"^conv_proj", "patch_embed.proj"),
    (r"^encoder\.layers\.encoder_layer_", "blocks."),
    (r"self_attention\.in_proj_", "attn.qkv."),
    (r"self_attention\.out_proj", "attn.proj"),
    (r"\.ln_(\d)", r".norm\1"),
    (r"mlp\.(0|linear_1)\.", "mlp.fc1."),
    (r"mlp\.(3|linear_2)\.", "mlp.fc2."),
    (r"^encoder\.ln\.", "norm."),
    (r"^heads\.head\.", "head."),
]
RULES: dict[str, list[Rule]] = {
    "resnet18": [*TRANSFORMERS_RESNET, (r"\.downsample\.", ".shortcut."), (r"^fc\.", "linear.")],
    "resnet50": [*TRANSFORMERS_RESNET, (r"\.shortcut\.", ".downsample."), (r"^linear\.", "fc.")],
    "vit": [*TRANSFORMERS_VIT, *TORCHVISION_VIT],
}
# The names of a network's first and last layers, ours among them.
FIRST_KERNEL = (
    r"conv1|\d+|conv_proj|patch_embed\.proj|vit\.embeddings\.patch_embeddings\.projection"
    r"|resnet\.embedder\.embedder\.convolution"
)
LAST_KERNEL = r"\w+|classifier\.1|heads\.head"
TRANSFORMERS_EPSILON = 1e-12  # of its ViT's layer norms
MNIST_LAYERS = ("conv1", "conv2", "fc1", "fc2")
HEADS = {"wide_resnet": "fc", "resnet50": "fc", "vit": "head", "mnist_cnn": "fc2"}


def model_name(module: nn.Module) -> str:
    for name, built_in in MODELS.items():
        if type(module) is type(built_in):  # a subclass may compute something else
            return name
    raise UserError(
        f"{type(module).__name__} is your own model, and has no PyTorch twin here. "
        f"Weights can be read for: {', '.join(MODELS)}."
    )


def model_settings(module: nn.Module) -> dict[str, Any]:
    """The fields that its PyTorch twin has too."""
    names = [field.name for field in dataclasses.fields(module)]
    return {
        name: getattr(module, name) for name in names if name not in ("dtype", "name", "parent")
    }


def torch_key(path: tuple[str, ...]) -> str:
    """("params", "layer2_0", "conv1", "kernel") is "layer2.0.conv1.weight"."""
    _, *modules, leaf = path
    layers = (module.replace("_", ".").replace("patch.embed", "patch_embed") for module in modules)
    return ".".join([*layers, _LEAVES.get(leaf, leaf)])


def torch_axes(rank: int) -> tuple[int, ...]:
    """The transposition from ours to PyTorch's: HWIO to OIHW, and IO to OI."""
    return {4: (3, 2, 0, 1), 2: (1, 0)}.get(rank, tuple(range(rank)))


def is_transformers_vit(tensors: Tensors) -> bool:
    return "vit.embeddings.cls_token" in tensors


def in_our_names(tensors: Tensors, model: str) -> Tensors:
    """From the names that torchvision, timm and Transformers give the same layers."""

    def renamed(key: str) -> str:
        for pattern, replacement in RULES.get(model, ()):
            key = re.sub(pattern, replacement, key)
        return key

    ours = {renamed(key): value for key, value in tensors.items()}
    if len(ours) < len(tensors):  # it holds two namings at once, and is refused as it stands
        return tensors
    for query in [key for key in ours if ".attn.query." in key]:
        parts = [query.replace("query", name) for name in ("query", "key", "value")]
        if len({ours[key].shape if key in ours else None for key in parts}) == 1:
            ours[query.replace("query", "qkv")] = np.concatenate([ours.pop(key) for key in parts])
    return ours


def head_of(model: str) -> str:
    """The name of its last layer."""
    return HEADS.get(model, "linear")


def sequential_layers(tensors: Tensors, layers: tuple[str, ...]) -> dict[str, str]:
    """What the file calls each layer. `torch.nn.Sequential` numbers them, ReLUs included."""
    prefixes = {key.partition(".")[0] for key in tensors}
    numbers = sorted(filter(str.isdecimal, prefixes), key=int)
    return dict(zip(layers, numbers if len(numbers) == len(layers) else layers, strict=True))


def fields_in(tensors: Tensors, model: str) -> dict[str, Any]:
    """The model's fields, as far as the shapes of a state dict show them."""

    def size(key: str) -> int:
        return tensors[key].size if key in tensors else 0

    def side(key: str) -> int:
        return tensors[key].shape[-1] if size(key) and tensors[key].ndim else 0

    def count(prefix: str) -> int:
        return len(
            {key.removeprefix(prefix).split(".")[0] for key in tensors if key.startswith(prefix)}
        )

    head = head_of(model)
    found: dict[str, Any] = {"width": size("layer1.0.bn1.bias")}
    if model == "mnist_cnn":
        head = sequential_layers(tensors, MNIST_LAYERS)[head]
    elif model == "wide_resnet":
        blocks = count("block1.layer.")
        found = {"width": size("bn1.bias") // 64, "depth": blocks and 6 * blocks + 4}
    elif model == "vit":
        found = {"width": size("norm.bias"), "depth": count("blocks.")}
        found["patch_size"] = side("patch_embed.proj.weight")
        found["mlp_ratio"] = size("blocks.0.mlp.fc1.bias") / max(size("norm.bias"), 1)
    # Pooling has no weights, so a `pooled` stem must be stated.
    found["stem"] = {7: "large", 3: "small"}.get(side("conv1.weight"))
    found["num_classes"] = size(f"{head}.bias")
    shown = {field: value for field, value in found.items() if value}
    return shown | {"final_norm": any(key.startswith("bn.") for key in tensors)}
