"""How a model is called: its mode and its randomness go by the names that Flax's guides use."""

import inspect
from typing import Any

import jax

from co_jax.errors import require
from co_jax.types import Array

# By the argument's name, its value in training.
MODES = {
    **dict.fromkeys(["train", "training", "is_training", "is_train", "update_stats"], True),
    **dict.fromkeys(["deterministic", "use_running_average", "eval", "inference"], False),
}
KEYS = ("key", "rng", "dropout_key", "dropout_rng")
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def modes(train: bool) -> dict[str, bool]:
    return {name: train == in_training for name, in_training in MODES.items()}


def mode_arguments(kind: type) -> set[str]:
    return MODES.keys() & inspect.signature(kind.__call__).parameters.keys()


def call_arguments(
    module: Any, images: Array, train: bool, key: Array | None
) -> inspect.BoundArguments:
    """What its `__call__` asks for. They go by position where they can, as `nn.remat` needs."""
    signature = inspect.signature(module.__call__)
    given: dict[str, Any] = {}
    for name, parameter in [*signature.parameters.items()][1:]:
        is_needed = parameter.default is parameter.empty and parameter.kind not in VARIADIC
        if name in MODES:
            given[name] = modes(train)[name]
        elif name == "decode":
            given[name] = False
        elif name in (*KEYS, "rngs") and (is_needed or key is not None):
            given[name] = _randomness(name, jax.random.key(0) if key is None else key)
        else:
            require(
                not is_needed,
                f"{type(module).__name__} is called with the images, its mode and a random key, so "
                f"its argument `{name}` needs a default.",
            )
    return signature.bind(images, **given)


def _randomness(name: str, key: Array) -> Any:
    if name != "rngs":
        return key
    from flax import nnx

    return nnx.Rngs(key)
