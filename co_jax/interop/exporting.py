"""Writes a model as a folder that PyTorch can use with nothing of ours installed."""

import json
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from co_jax.errors import UserError
from co_jax.interop import layout
from co_jax.models import MODELS, ResNet50, ViT
from co_jax.network import Network
from co_jax.storage import buckets
from co_jax.storage.files import local_path, write_atomically
from co_jax.types import Array, PyTree

SOURCE = Path(__file__).with_name("torch_models.py")
BRIDGE = Path(__file__).with_name("torch_bridge.py")
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(
    network: Network, variables: PyTree, image_shape: tuple[int, ...], folder: str | Path
) -> list[Path]:
    """Writes `model.py` and `model.safetensors`, and returns their paths. Replaces nothing.

    A built-in model becomes a PyTorch one. Any other gets two files more, which JAX runs.

    Args:
        network: Any model behind its normalisation.
        variables: Its weights.
        image_shape: (height, width, channels).
        folder: Where the files go.
    """
    folder = local_path(folder)
    has_twin = type(network.module) in map(type, MODELS.values())
    made = (_twin_files if has_twin else portable_files)(network, variables, image_shape)
    files = {folder / name: content for name, content in made.items()}

    buckets.refresh(folder, *made)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{str(folder)!r} is a file. Export to a folder.")
    present = [path for path in files if buckets.exists(path)]
    for path in present:
        if not path.is_file() or path.read_bytes() != files[path]:
            raise UserError(f"{str(path)!r} exists and differs. Export to another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        if path not in present:
            write_atomically(path, content)
    return list(files)


def _twin_files(
    network: Network, variables: PyTree, image_shape: tuple[int, ...]
) -> dict[str, bytes]:
    settings: dict[str, object] = {"model": layout.model_name(network.module)}
    settings["image_shape"] = list(image_shape)
    settings |= layout.model_settings(network.module)
    if isinstance(module := network.module, ResNet50):  # the twins choose nothing themselves
        settings["stem"] = module.stem_for(image_shape)
    if isinstance(module, ViT):
        settings |= {"heads": module.head_count, "patch_size": module.patch_size_for(image_shape)}
    weights = safetensors.numpy.save(
        state_dict(network, variables, image_shape[-1]),
        metadata={layout.METADATA_KEY: json.dumps(settings)},
    )
    return {"model.py": SOURCE.read_bytes(), "model.safetensors": weights}


def state_dict(network: Network, variables: PyTree, channels: int) -> dict[str, np.ndarray]:
    """The variables and the normalisation, as the models of `torch_models` load them."""
    tensors = {
        layout.torch_key(path): np.transpose(np.asarray(value), layout.torch_axes(value.ndim))
        for path, value in flatten_dict(variables).items()
    }
    for key, values in ((layout.MEAN, network.mean), (layout.DEVIATION, network.deviation)):
        tensors[key] = np.broadcast_to(values, channels).reshape(channels, 1, 1)
    # safetensors writes memory as it lies, whatever the strides say.
    return {key: np.array(value, np.float32, order="C") for key, value in tensors.items()}


def portable_files(
    network: Network, variables: PyTree, image_shape: tuple[int, ...]
) -> dict[str, bytes]:
    """Two StableHLO programs, which take the weights in their keys' order, and NCHW images."""
    named, structure = jax.tree.flatten_with_path(variables)
    weights = {
        f"{index:05} {jax.tree_util.keystr(path, simple=True, separator='.')}": np.array(
            leaf, order="C"
        )
        for index, (path, leaf) in enumerate(named)
    }

    def forward(leaves: list[Array], images: Array) -> Array:
        classifier = network.classifier(jax.tree.unflatten(structure, leaves))
        # One image at a time, as a model's code may need to know its batch's size.
        return jax.vmap(lambda image: classifier(image[None])[0])(images.transpose(0, 2, 3, 1))

    def backward(leaves: list[Array], images: Array, at_logits: Array) -> Array:
        return jax.vjp(lambda each: forward(leaves, each), images)[1](at_logits)[0]

    height, width, channels = image_shape
    shape = jax.export.symbolic_shape(f"count, {channels}, {height}, {width}")
    arguments = [*weights.values()], jax.ShapeDtypeStruct(shape, np.float32)
    there = jax.export.export(jax.jit(forward), platforms=PLATFORMS)(*arguments)
    logits = jax.ShapeDtypeStruct(there.out_avals[0].shape, np.float32)
    back = jax.export.export(jax.jit(backward), platforms=PLATFORMS)(*arguments, logits)
    return {
        "model.py": BRIDGE.read_bytes(),
        "model.safetensors": safetensors.numpy.save(weights),
        "forward.stablehlo": bytes(there.serialize()),
        "backward.stablehlo": bytes(back.serialize()),
    }
