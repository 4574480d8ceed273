"""Whether to work as suits an accelerator or a CPU, and the precision and batch that follow."""

import math
import os
from typing import Literal, TypeAlias

import jax
import numpy as np

from co_jax.types import Array, Classifier, PyTree, as_pytree

Precision: TypeAlias = Literal["float32", "bfloat16"]
PRECISIONS = ("auto", "float32", "bfloat16")
ACCELERATOR_PATH = "CO_JAX_ACCELERATOR_PATH"  # set it to 1, and a CPU works as an accelerator would

WIDEST_BATCH = 1024  # by then a pass is far longer than its launches
MEMORY_SHARE = 1 / 4  # of a device, for what a batch's backward pass must remember
UNKNOWN_MEMORY = 16 * 2**30
MOST_RESIDENT_BYTES = 8 * 2**30


def is_accelerator() -> bool:
    return jax.default_backend() != "cpu" or os.environ.get(ACCELERATOR_PATH) == "1"


def lightly() -> dict[str, int]:
    """Compiler options that save a CPU a third or more of its compiling, unless flags say else."""
    name = "xla_backend_optimization_level"
    return {} if name in os.environ.get("XLA_FLAGS", "") else {name: 1}


def resolve_precision(precision: str) -> Precision:
    """`auto` is the faster one on this device."""
    is_fast = is_accelerator() if precision == "auto" else precision == "bfloat16"
    return "bfloat16" if is_fast else "float32"


def device_memory() -> int:
    """In bytes. A CPU counts as a fixed size, so that all hosts of a run decide alike."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", UNKNOWN_MEMORY)


def fits_on_device(data_bytes: int) -> bool:
    """With room left to train. The host holds a copy too, while it places them."""
    return data_bytes <= min(MEMORY_SHARE * device_memory(), MOST_RESIDENT_BYTES)


def widest_batch(classifier: Classifier, image_shape: tuple[int, ...]) -> int:
    """How many images' gradients one accelerator should take at once. Nothing is compiled."""

    def pull_back(model: Classifier, images: Array) -> PyTree:
        return images, jax.vjp(model, images)[1]

    def remembered_bytes(count: int) -> int:
        images = jax.ShapeDtypeStruct((count, *image_shape), np.float32)
        leaves = jax.tree.leaves(jax.eval_shape(pull_back, as_pytree(classifier), images))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves)

    fitting = MEMORY_SHARE * device_memory() / (remembered_bytes(3) - remembered_bytes(2))
    return 2 ** math.floor(math.log2(np.clip(fitting, 1, WIDEST_BATCH)))
