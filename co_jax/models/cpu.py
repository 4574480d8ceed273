"""The convolution and its two gradients, in the forms that XLA's CPU backend runs fastest.

Only plain NHWC/HWIO convolutions reach XLA's fast kernels from inside a loop, so both gradients are
written as those. Wide 3×3 layers use Winograd's F(4×4, 3×3), which needs a quarter of the products
(Lavin and Gray, arXiv 1509.09308). A large batch goes through in chunks that fit the cache.
"""

import ctypes
import functools
import math
import platform
from collections.abc import Callable, Iterable, Sequence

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
_CHUNK_PIXELS = 8192  # of a batch at a time, so that its tiles or patches stay in the cache
_WINOGRAD_CHANNELS = 32  # with fewer, transforming the images costs more than it saves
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
        return _winograd(image, _transform(_KERNEL, kernel, kernel.shape[2:]))
    if image.shape[3] <= _FEW_CHANNELS:
        return _patches(image, kernel.shape[:2], stride, padding) @ lax.collapse(kernel, 0, 3)
    return _packed(image, kernel, [(padding, padding)] * 2, stride)


def image_gradient(
    kernel: Array, output: Array, stride: int, padding: int, size: Sequence[int]
) -> Array:
    if _suits_winograd(output.shape, kernel.shape, stride, padding):
        flipped = _transform(_KERNEL[:, ::-1], kernel, kernel.shape[2:])
        return _winograd(output, flipped.swapaxes(1, 2))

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
        products = _summed_by_chunk(_winograd_kernel_gradient, image, output)
        return _transform(_KERNEL.T, products, shape[2:]).reshape(shape)

    # One product with every patch. As a convolution it would need the batch and the channels
    # exchanged, and that transpose misses the cache at every number.
    def product(image: Array, output: Array) -> Array:
        patches = _patches(image, size, stride, padding)
        return lax.collapse(patches, 0, 3).T @ lax.collapse(output, 0, 3)

    return _summed_by_chunk(product, image, output).reshape(shape)


def _in_chunks(*batches: Array) -> list[Array]:
    """Each as (images, chunks, ...). The first axis stays the one that devices share out."""
    count, height, width, channels = batches[0].shape
    least = math.ceil(count * height * width / _CHUNK_PIXELS) if channels > _LANES else 1
    chunks = next((n for n in range(least, 4 * least) if count % n == 0), 1)
    return [each.reshape(-1, chunks, *each.shape[1:]) for each in batches]


def _summed_by_chunk(function: Callable[..., Array], *batches: Array) -> Array:
    chunked = _in_chunks(*batches)
    if chunked[0].shape[1] == 1:
        return function(*batches)

    def add(index: Array, total: Array) -> Array:
        return total + function(*(each[:, index] for each in chunked))

    zeros = jnp.zeros_like(jax.eval_shape(function, *batches))
    return lax.fori_loop(0, chunked[0].shape[1], add, zeros)


def _patches(image: Array, size: Sequence[int], stride: int, padding: int) -> Array:
    """At each pixel of the output, all that the kernel covers there."""
    rows, columns = (
        np.arange(-padding, pixels + padding - taps + 1, stride)[:, None] + np.arange(taps)
        for pixels, taps in zip(image.shape[1:3], size, strict=True)
    )
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    batch, height, width, channels = image.shape
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    pixels = lax.optimization_barrier(image).reshape(batch, -1, channels)
    patches = pixels.at[:, np.where(inside, rows * width + columns, 0)].get(
        mode="promise_in_bounds"
    )
    return lax.collapse(jnp.where(inside[..., None], patches, 0), 3)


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


# Winograd's three transforms. The kernel's acts on flattened 3×3 kernels, the others along a side.
_IMAGE, _OUTPUT = np.linalg.inv(_evaluation(6)).T, _evaluation(4).T
_KERNEL = np.kron(_evaluation(3), _evaluation(3))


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


def _combined(matrix: np.ndarray, parts: Iterable[Array], axis: int = 0) -> Array:
    """The matrix times the parts, term by term: most of its entries are 0 or ±1."""
    parts = list(parts)
    sums = [
        functools.reduce(jnp.add, (w * part for w, part in zip(row, parts, strict=True) if w))
        for row in matrix.round(9).tolist()
    ]
    return lax.optimization_barrier(jnp.stack(sums, axis))


def _tiles(image: Array) -> Array:
    """Every overlapping 6×6 tile, transformed: (36, tiles, channels)."""
    batch, height, width, channels = image.shape
    places = [divmod(index, 4) for index in range(6)]
    x = jnp.pad(image, [(0, 0), (1, 3), (1, 3), (0, 0)])
    x = x.reshape(batch, -1, 4, width // 4 + 1, 4, channels)
    x = _combined(_IMAGE, (x[:, :, :, i : i + width // 4, j] for i, j in places))
    x = _combined(_IMAGE, (x[:, :, i : i + height // 4, j] for i, j in places))
    return x.reshape(36, -1, channels)


def _winograd(image: Array, kernel: Array) -> Array:
    """With a kernel that has been transformed."""
    _, height, width, _ = image.shape

    def convolved(image: Array) -> Array:
        products = lax.optimization_barrier(_tiles(image) @ kernel)
        x = _combined(_OUTPUT, products.reshape(6, 6, -1).swapaxes(0, 1))
        x = x.reshape(4, 6, len(image), height // 4, width // 4, -1).transpose(1, 2, 3, 4, 0, 5)
        return _combined(_OUTPUT, x, axis=2).reshape(len(image), height, width, -1)

    (chunked,) = _in_chunks(image)
    if chunked.shape[1] == 1:
        return convolved(image)

    def fill(index: Array, output: Array) -> Array:
        return lax.dynamic_update_index_in_dim(output, convolved(chunked[:, index]), index, 1)

    empty = jnp.zeros_like(image, shape=(*chunked.shape[:4], kernel.shape[2]))
    return lax.collapse(lax.fori_loop(0, chunked.shape[1], fill, empty), 0, 2)


def _winograd_kernel_gradient(image: Array, output: Array) -> Array:
    _, height, width, channels = output.shape
    blocks = output.reshape(-1, height // 4, 4, width // 4, 4, channels).transpose(2, 4, 0, 1, 3, 5)
    blocks = _transform(np.kron(_OUTPUT, _OUTPUT).T, blocks, (-1, channels))
    return jnp.einsum("kti,kto->kio", _tiles(image), blocks)
