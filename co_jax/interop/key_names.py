"""Takes off a state dict's keys what wrappers put on them, and finds a normalisation among them."""

import itertools
import re

import numpy as np

from co_jax.errors import require
from co_jax.interop import layout
from co_jax.interop.layout import Tensors

PARALLEL = re.compile(r"^(module\.|_orig_mod\.)+")  # left by DataParallel and torch.compile
MEANS, DEVIATIONS = (layout.MEAN, "mu"), (layout.DEVIATION, "sigma")
NEVER_RUN = "sub_block1."  # a block that TRADES's WideResNet stores and does not call


def plain_keys(tensors: Tensors) -> tuple[Tensors, dict[str, np.ndarray]]:
    """The network's tensors under their own keys; and the input's mean and deviation, if held."""
    plain = {PARALLEL.sub("", key): value for key, value in tensors.items()}
    require(
        len(plain) == len(tensors),
        "It holds a key both with and without `module.`. Save one model.",
    )
    plain = _without_shared_prefix(plain)
    normalisation = {key: plain.pop(key) for key in _normalisation_keys(plain)}
    plain = _without_shared_prefix(plain)
    return {key: x for key, x in plain.items() if not key.startswith(NEVER_RUN)}, normalisation


def _without_shared_prefix(tensors: Tensors) -> Tensors:
    """A network has several layers, so a name that begins every key is a wrapper's."""
    parts = [key.partition(".") for key in tensors]
    if len({first for first, _, _ in parts}) != 1 or not any("." in rest for _, _, rest in parts):
        return tensors
    return _without_shared_prefix({key.partition(".")[2]: x for key, x in tensors.items()})


def _normalisation_keys(tensors: Tensors) -> tuple[str, ...]:
    """Buffers of the model itself, or of a layer that has no others and is not a later number."""
    layers = {key.partition(".")[0] for key in tensors}
    owners = [f"{name}." for name in sorted(layers) if name == "0" or not name.isdecimal()]
    for owner, mean, deviation in itertools.product(["", *owners], MEANS, DEVIATIONS):
        pair = owner + mean, owner + deviation
        owned = {key for key in tensors if key.startswith(owner)}
        if set(pair) == owned or (not owner and set(pair) <= owned):
            return pair
    return ()


def sequential_layers(tensors: Tensors, layers: tuple[str, ...]) -> dict[str, str]:
    """What the file calls each layer. `torch.nn.Sequential` numbers them, ReLUs included."""
    prefixes = {key.partition(".")[0] for key in tensors}
    numbers = sorted(filter(str.isdecimal, prefixes), key=int)
    return dict(zip(layers, numbers if len(numbers) == len(layers) else layers, strict=True))
