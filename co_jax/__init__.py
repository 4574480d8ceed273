"""Single-step adversarial training and catastrophic overfitting, in JAX."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from co_jax.api.evaluation import evaluate
    from co_jax.api.runs import diagnose, export, report, zoom
    from co_jax.api.sweeps import sweep
    from co_jax.api.training import train
    from co_jax.runs.run import Run

__version__ = "0.3.0.dev0"
__all__ = ["Run", "diagnose", "evaluate", "export", "report", "sweep", "train", "zoom"]
_HOMES = {
    "Run": "runs.run",
    "evaluate": "api.evaluation",
    **dict.fromkeys(["diagnose", "export", "report", "zoom"], "api.runs"),
    "sweep": "api.sweeps",
    "train": "api.training",
}


def __getattr__(name: str) -> object:
    # JAX takes seconds to import, and a command's --help does not need it.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name == "devices":  # for `co_jax.devices.configure()`, which comes before any other call
        return importlib.import_module(f"{__name__}.devices")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
