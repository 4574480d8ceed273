"""Runs a half-precision PyTorch module in float32. It needs PyTorch, so import it late."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from co_jax.errors import require

CASTS = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.type)  # that need name no dtype


def float32_copy(module: torch.nn.Module) -> torch.nn.Module:
    with _Float32Copies():
        return copy.deepcopy(module).float()


class _Float32Copies(TorchFunctionMode):
    """For plain attributes, which `float()` misses, and `deepcopy` refuses if they have a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__deepcopy__:
            return func(*args, **kwargs or {})
        copied = args[0].detach().clone()
        return copied.float() if copied.is_floating_point() else copied


class NoHalfCasts(TorchFunctionMode):
    """Code that asks for half precision, as to match its weights, gets float32."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: _widened(value) for name, value in (kwargs or {}).items()}
        result = func(*map(_widened, args), **named)
        if func in CASTS and _is_half(getattr(result, "dtype", None)):
            return args[0].to(result.device, torch.float32)
        return result


def _is_half(value: Any) -> bool:
    """Under autocast, bfloat16 is the search's own type."""
    is_searching = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
    return value is torch.float16 or (value is torch.bfloat16 and not is_searching)


def _widened(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and _is_half(value) else value


@contextlib.contextmanager
def explained(module: torch.nn.Module) -> Iterator[None]:
    """TorchScript's constants and casts are out of reach."""
    try:
        yield
    except RuntimeError as error:
        require(
            not any(isinstance(each, torch.jit.ScriptModule) for each in module.modules())
            or not any(name in str(error) for name in ("Half", "BFloat16")),
            "The module's TorchScript is fixed in half precision, which would round the "
            "perturbation. Pass it as it was before, or trace it in float32.",
        )
        raise
