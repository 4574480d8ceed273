"""Models to and from PyTorch. Only reading a file of `torch.save` needs PyTorch itself."""

from co_jax.interop.exporting import export
from co_jax.interop.loading import load_weights

__all__ = ["export", "load_weights"]
