"""How a model is told whether it is training."""

import inspect
from typing import Any

# By the argument's name, its value in training.
MODES = {
    **dict.fromkeys(["train", "training", "is_training"], True),
    **dict.fromkeys(["deterministic", "use_running_average"], False),
}


def mode_arguments(module: Any, train: bool) -> dict[str, Any]:
    """Those that its `__call__` has. A model with none computes alike in both modes."""
    taken = inspect.signature(module.__call__).parameters
    return {name: train == in_training for name, in_training in MODES.items() if name in taken}
