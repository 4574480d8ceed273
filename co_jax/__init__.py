"""Single-step adversarial training and catastrophic overfitting, in JAX."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from co_jax.evaluation.suite import evaluate

__version__ = "0.2.0.dev0"
__all__ = ["evaluate"]


def __getattr__(name: str) -> object:
    # JAX takes seconds to import, and a command's --help does not need it.
    if name == "evaluate":
        from co_jax.evaluation.suite import evaluate

        return evaluate
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
