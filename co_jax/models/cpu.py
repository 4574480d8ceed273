"""The convolution and its two gradients, in the forms that XLA's CPU backend runs fastest.

Only plain NHWC/HWIO convolutions reach XLA's fast kernels from inside a loop, so both gradients are
written as those. Wide 3×3 layers use Winograd's F(4×4, 3×3), which needs a quarter of the products
(Lavin and Gray, arXiv 1509.09308).
"""

import ctypes
import functools
import platform
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from co_jax.types import Array

CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # "dot" lets YNNPACK run Winograd's chain of products piece by piece, in cache. It gets no
    # convolutions, as it runs a narrow one on a single core.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_DOT,LIBRARY_FUSION_TYPE_REDUCE",
}
CPU_XLA_FLAGS = tuple(
    f"--{name}={value}".replace("LIBRARY_FUSION_TYPE_", "").lower()
    for name, value in CPU_OPTIONS.items()
)

_LANES = 16  # floats in the widest vector register
_FEW_CHANNELS = 4  # as in an image
_WINOGRAD_CHANNELS = 64  # with fewer, transforming the images costs more than it saves
_WINOGRAD_PIXELS = 512  # with fewer in the batch, so does transforming the kernel


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, in the whole process. Call it before JAX first computes.

    XLA allocates a step's scratch memory anew on each call, and by default glibc maps fresh pages
    for it, each of which faults. The process then keeps the most memory that it has needed.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    trim_threshold, most_mapped_blocks, never = -1, -4, -1  # from malloc.h and mallopt(3)
    mallopt(most_mapped_blocks, 0)
    mallopt(trim_threshold, never)
    # Only the main thread's arena can hold large blocks, so that thread must ask for them.
    # One arena for all threads would do too, but the compiler leaves it slow for good.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def convolve(image: Array, kernel: Array, stride: int, padding: int) -> Array:
    if _suits_winograd(image.shape, kernel.shape, stride, padding):
        products = _tiles(image) @ _transform(_KERNEL, kernel, kernel.shape[2:])
        return _untile(products, image.shape)
    if image.shape[3] <= _FEW_CHANNELS:
        return _patches(image, kernel.shape[:2], stride, padding) @ lax.collapse(kernel, 0, 3)
    return _packed(image, kernel, [(padding, padding)] * 2, stride)


def image_gradient(
    kernel: Array, output: Array, stride: int, padding: int, size: Sequence[int]
) -> Array:
    if _suits_winograd(output.shape, kernel.shape, stride, padding):
        flipped = _transform(_KERNEL[:, ::-1], kernel, kernel.shape[2:])
        return _untile(jnp.einsum("kto,kio->kti", _tiles(output), flipped), output.shape)

    # The pixels of one phase (row and column modulo the stride) meet only every stride-th tap, so
    # each phase is a gradient at stride 1, and no product is spent on inserted zeros.
    channels = kernel.shape[2]
    crop = padding % stride if channels <= _LANES else 0
    cells = [-(-(length + crop) // stride) for length in size]
    if channels <= _LANES:  # one phase alone would not fill the registers: stack them as channels
        taps = [-(-length // stride) for length in kernel.shape[:2]]
        extra = [(0, -length % stride) for length in kernel.shape[:2]]
        split = jnp.pad(kernel, [*extra, (0, 0), (0, 0)])
        split = split.reshape(taps[0], stride, taps[1], stride * channels, -1).swapaxes(1, 2)
        stacked = split.reshape(*taps, stride * stride * channels, -1)
        phases = _unstrided_gradient(stacked, output, [padding // stride] * 2, cells)
    else:
        shifts = [divmod(offset + padding, stride) for offset in range(stride)]
        parts = [
            _unstrided_gradient(kernel[row::stride, column::stride], output, (top, left), cells)
            for top, row in shifts
            for left, column in shifts
        ]
        phases = jnp.concatenate(parts, axis=-1)
    image = phases.reshape(-1, *cells, stride, stride * channels).swapaxes(2, 3)
    image = image.reshape(-1, cells[0] * stride, cells[1] * stride, channels)
    return image[:, crop : crop + size[0], crop : crop + size[1]]


def kernel_gradient(
    image: Array, output: Array, stride: int, padding: int, size: Sequence[int]
) -> Array:
    shape = (*size, image.shape[3], output.shape[3])
    if _suits_winograd(image.shape, shape, stride, padding):
        _, height, width, channels = output.shape
        blocks = output.reshape(-1, height // 4, 4, width // 4, 4, channels)
        blocks = _transform(_OUTPUT.T, blocks.transpose(2, 4, 0, 1, 3, 5), (-1, channels))
        products = jnp.einsum("kti,kto->kio", _tiles(image), blocks)
        return _transform(_KERNEL.T, products, shape[2:]).reshape(shape)

    # One product with every patch. As a convolution it would need the batch and the channels
    # exchanged, and that transpose misses the cache at every number.
    patches = _patches(image, size, stride, padding)
    return (lax.collapse(patches, 0, 3).T @ lax.collapse(output, 0, 3)).reshape(shape)


def _patches(image: Array, size: Sequence[int], stride: int, padding: int) -> Array:
    """At each pixel of the output, all that the kernel covers there."""
    rows, columns = (
        np.arange(-padding, pixels + padding - taps + 1, stride)[:, None] + np.arange(taps)
        for pixels, taps in zip(image.shape[1:3], size, strict=True)
    )
    patches, inside = _pixels_at(image, rows[:, None, :, None], columns[None, :, None, :])
    return lax.collapse(jnp.where(inside[..., None], patches, 0), 3)


def _pixels_at(image: Array, rows: np.ndarray, columns: np.ndarray) -> tuple[Array, np.ndarray]:
    """Every image's pixels at a grid of places, and which of those places lie inside it."""
    batch, height, width, channels = image.shape
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    indices = np.where(inside, rows * width + columns, 0)
    pixels = lax.optimization_barrier(image).reshape(batch, -1, channels)
    return pixels.at[:, indices].get(mode="promise_in_bounds"), inside


def _unstrided_gradient(
    kernel: Array, output: Array, padding: Sequence[int], size: Sequence[int]
) -> Array:
    if kernel.size == 0:
        return jnp.zeros((output.shape[0], *size, kernel.shape[2]), output.dtype)
    pads = [
        (kernel.shape[axis] - 1 - before, size[axis] - output.shape[axis + 1] + before)
        for axis, before in enumerate(padding)
    ]
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    if kernel.shape[2] <= _FEW_CHANNELS:
        return _tap_by_tap(output, flipped, pads, size)
    return _packed(output, flipped, pads, stride=1)


def _tap_by_tap(
    image: Array, kernel: Array, pads: Sequence[tuple[int, int]], size: Sequence[int]
) -> Array:
    """For very few output channels: one product for all taps, whose shifted parts are summed."""
    products = jnp.einsum("nhwi,rcio->nhwrco", image, kernel)
    zero, (top, _), (left, _) = jnp.zeros((), products.dtype), *pads

    def shifted(row: int, column: int) -> Array:
        befores = top - row, left - column
        edges = [(b, n - m - b, 0) for b, n, m in zip(befores, size, image.shape[1:3], strict=True)]
        return lax.pad(products[:, :, :, row, column], zero, [(0, 0, 0), *edges, (0, 0, 0)])

    return functools.reduce(jnp.add, (shifted(*tap) for tap in np.ndindex(kernel.shape[:2])))


def _packed(image: Array, kernel: Array, pads: Sequence[tuple[int, int]], stride: int) -> Array:
    """Computes neighbouring pixels of a narrow output as one wide pixel, to fill the registers."""
    _, taps, _, channels = kernel.shape
    width = (image.shape[2] + sum(pads[1]) - taps) // stride + 1
    group = 1
    while taps > 1 and group < 8 and group * channels <= _LANES and width % (2 * group) == 0:
        group *= 2
    shifted = [
        jnp.pad(kernel, [(0, 0), (i * stride, (group - 1 - i) * stride), (0, 0), (0, 0)])
        for i in range(group)
    ]
    output = _fenced(image, jnp.concatenate(shifted, axis=-1), pads, (stride, stride * group))
    return output.reshape(*output.shape[:2], width, channels)


def _fenced(
    image: Array,
    kernel: Array,
    pads: Sequence[tuple[int, int]],
    strides: tuple[int, int] = (1, 1),
) -> Array:
    """The barriers stop XLA from folding flips and transposes back into the convolution."""
    image, kernel = lax.optimization_barrier((image, kernel))
    layout = ("NHWC", "HWIO", "NHWC")
    output = lax.conv_general_dilated(image, kernel, strides, pads, dimension_numbers=layout)
    return lax.optimization_barrier(output)


def _evaluation(terms: int) -> np.ndarray:
    """Evaluates a polynomial at five points and infinity. 1/2 and -2 round better than ±2 do."""
    return np.vstack([np.vander([0, 1, -1, 0.5, -2], terms, increasing=True), np.eye(terms)[-1]])


# Winograd's three transforms, acting on flattened 6×6 tiles, 3×3 kernels and 6×6 products.
_IMAGE, _KERNEL, _OUTPUT = (
    np.kron(matrix, matrix)
    for matrix in (np.linalg.inv(_evaluation(6)).T, _evaluation(3), _evaluation(4).T)
)


def _suits_winograd(image: Sequence[int], kernel: Sequence[int], stride: int, padding: int) -> bool:
    batch, height, width, _ = image
    return (
        (*kernel[:2], stride, padding) == (3, 3, 1, 1)
        and height % 4 == width % 4 == 0
        and min(kernel[2:]) >= _WINOGRAD_CHANNELS
        and batch * height * width >= _WINOGRAD_PIXELS
    )


def _transform(matrix: np.ndarray, x: Array, shape: Sequence[int]) -> Array:
    rows, columns = matrix.shape
    return (jnp.asarray(matrix, x.dtype) @ x.reshape(columns, -1)).reshape(rows, *shape)


def _tiles(image: Array) -> Array:
    """Every overlapping 6×6 tile, transformed: (36, tiles, channels)."""
    _, height, width, channels = image.shape
    rows, columns = (np.arange(-1, 5)[:, None] + np.arange(0, n, 4) for n in (height, width))
    tiles, inside = _pixels_at(image, rows[:, None, :, None], columns[None, :, None, :])
    tiles = tiles.reshape(len(image), 36, -1, channels).swapaxes(0, 1)
    return _transform(_IMAGE, jnp.where(inside.reshape(36, 1, -1, 1), tiles, 0), (-1, channels))


def _untile(products: Array, shape: Sequence[int]) -> Array:
    batch, height, width, _ = shape
    blocks = _transform(_OUTPUT, products, (-1,)).reshape(4, 4, batch, height // 4, width // 4, -1)
    image = blocks.transpose(2, 3, 0, 4, 1, 5).reshape(batch, height, width, -1)
    return lax.optimization_barrier(image)
