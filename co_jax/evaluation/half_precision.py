"""Runs a half-precision PyTorch module in float32. It needs PyTorch, so import it late."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from co_jax.errors import require

CASTS = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.type)  # that need name no dtype
DEVICES = ("cpu", "cuda")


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


class NoAutocast(TorchFunctionMode):
    """Overrules a module's own `torch.autocast`, which an outer one cannot."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with contextlib.ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, DEVICES):
                stack.enter_context(torch.autocast(device, enabled=False))
            return func(*args, **kwargs or {})


def _is_half(value: Any) -> bool:
    """Under autocast, bfloat16 is the search's own type."""
    is_searching = any(map(torch.is_autocast_enabled, DEVICES))
    return value is torch.float16 or (value is torch.bfloat16 and not is_searching)


def _widened(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and _is_half(value) else value


def refuse_torchscript(module: torch.nn.Module) -> None:
    """For a module that was seen to compute in half precision."""
    require(
        not any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()),
        "The module's TorchScript is fixed in half precision, which would round the "
        "perturbation. Pass it as it was before, or trace it in float32.",
    )


@contextlib.contextmanager
def explained(module: torch.nn.Module, is_float32: bool) -> Iterator[None]:
    """TorchScript's constants and casts are out of reach, as are tensors outside the module."""
    try:
        yield
    except RuntimeError as error:
        if not any(name in str(error) for name in ("Half", "BFloat16", "float16")):
            raise
        refuse_torchscript(module)
        require(
            not is_float32,
            "The module is run in float32, so that the perturbation is not rounded, but part of it "
            f"stays in half precision ({str(error).splitlines()[0]}). Make tensors outside the "
            "module float32, and take out its own casts and autocast.",
        )
        raise
