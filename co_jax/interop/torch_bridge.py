"""A model that was trained in JAX, as a PyTorch module with gradients to its input.

    from model import load
    classifier = load()  # takes NCHW images in [0, 1]

The two files beside this one are its forward and backward passes, as StableHLO. JAX runs them, on
its own default device. This needs torch, safetensors, jax and flatbuffers, and nothing else.
"""

import os
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import numpy as np
import safetensors.numpy
import torch


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: torch.Tensor, model: "Bridged") -> torch.Tensor:
        context.model = model
        context.save_for_backward(images)
        return model.run("forward", images)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, at_logits: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.model.run("backward", *context.saved_tensors, at_logits), None


class Bridged(torch.nn.Module):
    """Always in evaluation mode. Its weights cannot be trained from PyTorch."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        saved = safetensors.numpy.load_file(folder / "model.safetensors")
        self.weights = jax.device_put([saved[name] for name in sorted(saved)])
        self.programs = {
            name: jax.jit(jax.export.deserialize(bytearray(path.read_bytes())).call)
            for name in ("forward", "backward")
            for path in [folder / f"{name}.stablehlo"]
        }
        # Attack libraries look for a parameter, to learn the device from.
        self.anchor = torch.nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return _Pass.apply(images, self)

    def run(self, name: str, *batches: torch.Tensor) -> torch.Tensor:
        """Padded to a power of two, as attacks shrink their batch and each size is compiled."""
        count = len(batches[0])
        width = 1 << max(count - 1, 0).bit_length()
        arrays = (each.detach().float().cpu().numpy() for each in batches)
        padded = (np.resize(each, (width, *each.shape[1:])) for each in arrays)
        found = np.array(self.programs[name](self.weights, *padded))[:count]
        return torch.from_numpy(found).to(batches[0])


def load() -> Bridged:
    return Bridged(Path(__file__).parent).eval()
