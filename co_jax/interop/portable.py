"""Any network as two StableHLO programs, for a model that has no PyTorch twin."""

from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from co_jax.network import Network
from co_jax.types import Array, PyTree

SOURCE = Path(__file__).with_name("torch_bridge.py")
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def portable_files(
    network: Network, variables: PyTree, image_shape: tuple[int, ...]
) -> dict[str, bytes]:
    """By name. The programs take the weights in the order of their keys, and NCHW images."""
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
        "model.py": SOURCE.read_bytes(),
        "model.safetensors": safetensors.numpy.save(weights),
        "forward.stablehlo": bytes(there.serialize()),
        "backward.stablehlo": bytes(back.serialize()),
    }
