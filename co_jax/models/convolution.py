"""Convolution as a primitive, so that each platform can compile it and its gradients its own way.

An image, a kernel and an output's cotangent meet in one number, sum(convolve(image, kernel) *
output), which is linear in each. The convolution and its two gradients are that number's three
derivatives, so each one's transposes are the other two, and any order of derivative stays within
this primitive. Accelerators get XLA's plain convolution; the CPU gets the forms in `cpu.py`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from co_jax.models import cpu
from co_jax.types import Array

_ROLES = ("image", "kernel", "output")


class _Spec(NamedTuple):
    result: str  # one of the roles; the operands are the other two, in order
    image_size: tuple[int, ...]
    kernel_size: tuple[int, ...]
    stride: int
    padding: int
    precision: str | None  # read when traced, since lowering happens outside the caller's context

    @property
    def operands(self) -> list[str]:
        return [role for role in _ROLES if role != self.result]


def convolve(image: Array, kernel: Array, stride: int, padding: int) -> Array:
    """`lax.conv_general_dilated` on NHWC and HWIO, with equal zero padding on all sides."""
    chex.assert_rank([image, kernel], 4)
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    spec = _Spec("output", image.shape[1:3], kernel.shape[:2], stride, padding, precision)
    # Inside shard_map, this makes each operand vary over the other's devices, so that gradients are
    # summed across them. XLA drops the zeros.
    zero = jnp.zeros_like(image, shape=()) + jnp.zeros_like(kernel, shape=())
    return _primitive.bind(image + zero, kernel + zero, spec=spec)


def convolution_flops(*shapes: Sequence[int], spec: _Spec) -> int:
    """Of the primitive's plain form, from the shapes of its two operands and its result."""
    shape_of = dict(zip([*spec.operands, spec.result], shapes, strict=True))
    return 2 * math.prod(shape_of["output"][:3]) * math.prod(shape_of["kernel"])


def _plain(a: Array, b: Array, *, spec: _Spec) -> Array:
    forward = partial(
        lax.conv_general_dilated,
        window_strides=(spec.stride,) * 2,
        padding=[(spec.padding,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    with jax.default_matmul_precision(spec.precision):
        if spec.result == "image":
            image = jnp.zeros_like(b, shape=(b.shape[0], *spec.image_size, a.shape[2]))
            return jax.linear_transpose(lambda image: forward(image, a), image)(b)[0]
        if spec.result == "kernel":
            kernel = jnp.zeros_like(b, shape=(*spec.kernel_size, a.shape[3], b.shape[3]))
            return jax.linear_transpose(lambda kernel: forward(a, kernel), kernel)(b)[0]
        return forward(a, b)


def _on_cpu(a: Array, b: Array, *, spec: _Spec) -> Array:
    forms: dict[str, Callable[..., Array]] = {
        "image": partial(cpu.image_gradient, size=spec.image_size),
        "kernel": partial(cpu.kernel_gradient, size=spec.kernel_size),
        "output": cpu.convolve,
    }
    # Half precision is no faster here, and too coarse for Winograd's transforms.
    dtype = jnp.promote_types(a.dtype, jnp.float32)
    result = forms[spec.result](a.astype(dtype), b.astype(dtype), spec.stride, spec.padding)
    return result.astype(a.dtype)


def _abstract(a: Any, b: Any, *, spec: _Spec) -> Any:
    return jax.make_jaxpr(partial(_plain, spec=spec))(a, b).out_avals[0]


def _transpose(which: int, cotangent: Array, other: Array, *, spec: _Spec) -> Array:
    known = {spec.result: cotangent, spec.operands[1 - which]: other}
    spec = spec._replace(result=spec.operands[which])
    return _primitive.bind(*(known[role] for role in spec.operands), spec=spec)


def _batch(operands: Sequence[Array], axes: Sequence[Any], *, spec: _Spec) -> tuple[Array, int]:
    """With one shared kernel, the mapped axis is only a larger batch."""
    if spec.result == "kernel" or axes[spec.operands.index("kernel")] is not None:
        return jax.vmap(partial(_plain, spec=spec), tuple(axes))(*operands), 0
    which = 1 - spec.operands.index("kernel")
    mapped = jnp.moveaxis(operands[which], axes[which], 0)
    merged = list(operands)
    merged[which] = lax.collapse(mapped, 0, 2)
    result = _primitive.bind(*merged, spec=spec)
    return result.reshape(*mapped.shape[:2], *result.shape[1:]), 0


_primitive = Primitive("co_jax_convolution")
_primitive.def_impl(_plain)
_primitive.def_abstract_eval(_abstract)
ad.defbilinear(
    _primitive,
    lambda cotangent, a, b, spec: _transpose(0, cotangent, b, spec=spec),
    lambda cotangent, a, b, spec: _transpose(1, cotangent, a, spec=spec),
)
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(_plain, multiple_results=False))
mlir.register_lowering(_primitive, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
