"""Models that JAX cannot trace. The host calls them between the pool's own programs."""

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from co_jax.errors import UserError, require
from co_jax.hardware import Precision

PullBack = Callable[[np.ndarray], np.ndarray]  # from a gradient at the logits to one at the images


UNTRACEABLE = "JAX cannot trace the classifier, and so cannot differentiate it"


def without_gradient(cause: str) -> UserError:
    return UserError(f"{cause}. Square needs no gradient: pass `attacks=square`.")


class ExternalModel(abc.ABC):
    on_accelerator = False

    @abc.abstractmethod
    def logits(self, images: np.ndarray, precision: Precision = "float32") -> Any:
        """Of NHWC images."""

    @abc.abstractmethod
    def linearised(self, images: np.ndarray, precision: Precision) -> tuple[np.ndarray, PullBack]:
        """The logits, and the way back from them."""


class PlainFunction(ExternalModel):
    """One that is written in NumPy, or asks a server."""

    def __init__(self, function: Callable[[np.ndarray], Any]) -> None:
        self.function = function

    def logits(self, images: np.ndarray, precision: Precision = "float32") -> Any:
        return np.asarray(self.function(np.array(images)), np.float32)

    def linearised(self, images: np.ndarray, precision: Precision) -> tuple[np.ndarray, PullBack]:
        raise without_gradient(UNTRACEABLE)


def is_torch_module(value: Any) -> bool:
    """Without importing PyTorch: whoever has a module has done that."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


class TorchModel(ExternalModel):
    """A PyTorch module that takes NCHW images in [0, 1]. It stays on its device, and as it is."""

    def __init__(self, module: Any) -> None:
        import torch

        from co_jax.evaluation import half_precision

        tensors = [t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point()]
        # Half precision would round the perturbation, and lose small gradients.
        self.is_widened = any(each.dtype.itemsize < 4 for each in tensors)
        self.module = half_precision.float32_copy(module) if self.is_widened else module
        first = next(iter(tensors), torch.zeros(()))
        self.device, self.dtype = first.device, torch.float32 if self.is_widened else first.dtype
        self.on_accelerator = self.device.type != "cpu"
        self.channels_last: bool | None = False if self.on_accelerator else None  # None: not tried

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """A frozen or exported module has no mode to set."""
        modes = {each: each.training for each in self.module.modules() if hasattr(each, "training")}
        with contextlib.suppress(NotImplementedError):
            if modes:
                self.module.eval()
        try:
            yield
        finally:
            for each, mode in modes.items():
                each.training = mode

    def logits(self, images: np.ndarray, precision: Precision = "float32") -> Any:
        import torch

        with torch.no_grad():
            return self._forward(self._tensor(images), precision).cpu().numpy()

    def linearised(self, images: np.ndarray, precision: Precision) -> tuple[np.ndarray, PullBack]:
        import torch

        from co_jax.evaluation import half_precision

        # The caller may have turned gradients off.
        with torch.inference_mode(False), torch.enable_grad():
            inputs = self._tensor(images).requires_grad_()
            logits = self._forward(inputs.clone(), precision)  # some normalise in place

        def pull_back(weights: np.ndarray) -> np.ndarray:
            gradient = None
            if logits.requires_grad:
                explained = half_precision.explained(self.module, precision == "float32")
                with self._products_in(precision), explained:
                    # From a scalar, as PyTorch takes seconds to import its check of other shapes.
                    with torch.inference_mode(False), torch.enable_grad():
                        total = (logits * torch.tensor(weights, device=logits.device)).sum()
                    (gradient,) = torch.autograd.grad(total, inputs, allow_unused=True)
            if gradient is None:
                raise without_gradient("The module's logits have no gradient to its input")
            return gradient.permute(0, 2, 3, 1).float().cpu().numpy()

        return logits.detach().cpu().numpy(), pull_back

    def _tensor(self, images: np.ndarray) -> Any:
        import torch

        require(images.ndim == 4, "A PyTorch module needs images with four axes.")
        if self.channels_last is None:
            self._choose_layout(images)
        view = images.transpose(0, 3, 1, 2)
        laid_out = images.copy().transpose(0, 3, 1, 2) if self.channels_last else view.copy()
        return torch.from_numpy(laid_out).to(self.device, self.dtype)

    def _choose_layout(self, images: np.ndarray) -> None:
        """A CPU convolves faster with the channels last in memory. But `view` can fail on that."""
        self.channels_last = False
        usual, is_same = self.logits(images), False
        self.channels_last = True
        with contextlib.suppress(Exception):  # a fault that is not the layout's will show again
            logits, pull_back = self.linearised(images, "float32")
            pull_back(np.ones_like(logits))
            is_same = logits.shape == usual.shape and np.allclose(logits, usual, 1e-4, 1e-4)
        self.channels_last = is_same

    def _forward(self, inputs: Any, precision: Precision) -> Any:
        import torch

        from co_jax.evaluation import half_precision

        is_float32 = precision == "float32"
        lowered = torch.autocast(self.device.type, torch.bfloat16, enabled=not is_float32)
        widened = half_precision.NoHalfCasts() if self.is_widened else contextlib.nullcontext()
        exact = half_precision.NoAutocast() if is_float32 else contextlib.nullcontext()
        explained = half_precision.explained(self.module, is_float32)
        with self._products_in(precision), lowered, widened, exact, explained:
            logits = self.module(inputs)
        require(
            isinstance(logits, torch.Tensor),
            f"The module returns a {type(logits).__name__}. Wrap it to return the logits alone.",
        )
        if is_float32 and logits.dtype.itemsize < 4:  # as if it was traced under autocast
            half_precision.refuse_torchscript(self.module)
        return logits.float()

    @contextlib.contextmanager
    def _products_in(self, precision: Precision) -> Iterator[None]:
        """On a GPU, PyTorch's float32 is TF32 unless it is told otherwise."""
        import torch

        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        owners: tuple[Any, ...] = cudnn.conv, cudnn.rnn, matmul  # type: ignore[attr-defined]
        with contextlib.ExitStack() as stack:
            for owner in owners if precision == "float32" else ():
                stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
                owner.fp32_precision = "ieee"
            yield
