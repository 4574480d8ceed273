"""What the shapes of a state dict say about the model's fields."""

from typing import Any

from co_jax.interop.layout import Tensors

MNIST_LAYERS = ("conv1", "conv2", "fc1", "fc2")
HEADS = {"wide_resnet": "fc", "resnet50": "fc", "vit": "head", "mnist_cnn": "fc2"}


def head_of(model: str) -> str:
    """The name of its last layer."""
    return HEADS.get(model, "linear")


def sequential_layers(tensors: Tensors, layers: tuple[str, ...]) -> dict[str, str]:
    """What the file calls each layer. `torch.nn.Sequential` numbers them, ReLUs included."""
    prefixes = {key.partition(".")[0] for key in tensors}
    numbers = sorted(filter(str.isdecimal, prefixes), key=int)
    return dict(zip(layers, numbers if len(numbers) == len(layers) else layers, strict=True))


def fields_in(tensors: Tensors, model: str) -> dict[str, Any]:
    """Only those that it shows."""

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
