"""The names that torchvision, timm and Transformers give the same layers, turned into ours."""

import re
from collections.abc import Callable

import numpy as np

from co_jax.interop.layout import Tensors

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


def is_transformers_vit(tensors: Tensors) -> bool:
    return "vit.embeddings.cls_token" in tensors


def in_our_names(tensors: Tensors, model: str) -> Tensors:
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
