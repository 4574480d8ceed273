"""Images that Pillow decodes and resizes only when they are asked for."""

import dataclasses
import functools
import hashlib
import io
import math
import numbers
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import ExifTags, Image

from co_jax._core.cores import usable_cores
from co_jax.errors import UserError, require

T = TypeVar("T")
# Pillow knows more, but it reads some of those by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, TypeError, EOFError),
    *(struct.error, Image.DecompressionBombError),
)
TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
LARGEST_SIZE = 4096
PHOTO_SIZE = 128  # from here on, files are shown as ImageNet's are: without their edges
PHOTO_MARGIN = 256 / 224
CROP_ASPECT = 4 / 3
MOST_THREADS = 32


def check_image_size(size: Any) -> None:
    require(
        size is None or (isinstance(size, numbers.Integral) and 0 < int(size) <= LARGEST_SIZE),
        f"`image_size` is a whole number from 1 to {LARGEST_SIZE}, not {size!r}.",
    )


@functools.cache
def readable_formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def open_picture(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content), formats=readable_formats())


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes it upright. `exif_transpose` also rewrites the tags, and fails on odd ones."""
    return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def as_seen(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, on white where it is transparent, and in 8-bit grey or RGB."""
    image.load()  # a TIFF turns itself as it loads
    if (turn := turn_of(image)) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these to white
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() >= 2**16:
            raise ValueError("its pixels have no fixed white")
        return Image.fromarray(np.rint(levels / 257).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def centre(image: Image.Image, height: int, width: int, margin: float) -> Image.Image:
    """Scaled to cover `margin` times the size, and cut to it, as torchvision would."""
    if image.size == (width, height):
        return image
    scale = max(
        Fraction(round(a * margin), b) for a, b in zip((width, height), image.size, strict=True)
    )
    image = image.resize([int(scale * side) for side in image.size], Image.Resampling.BILINEAR)
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def random_box(
    random: np.random.Generator, size: tuple[int, int], least_area: float
) -> tuple[int, int, int, int]:
    """Szegedy et al.'s crop: of any share of the area from `least_area` up, and nearly square."""
    full_width, full_height = size
    for _ in range(10):
        area, tilt = random.uniform(least_area, 1), random.uniform(-1, 1)
        pixels, aspect = area * full_width * full_height, CROP_ASPECT**tilt
        width, height = round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))
        if 0 < width <= full_width and 0 < height <= full_height:
            left = int(random.integers(full_width - width + 1))
            top = int(random.integers(full_height - height + 1))
            return left, top, left + width, top + height
    width, height = (min(side, round(CROP_ASPECT * min(size))) for side in size)
    left, top = (full_width - width) // 2, (full_height - height) // 2
    return left, top, left + width, top + height


def thread_count() -> int:
    return min(usable_cores(), MOST_THREADS)


def in_threads(work: Callable[[range], T], count: int) -> Iterator[T]:
    """The results for stretches of `range(count)`, in order. Pillow frees the interpreter."""
    length = min(max(count // thread_count(), 1), 256)
    stretches = (range(first, min(first + length, count)) for first in range(0, count, length))
    threads = ThreadPoolExecutor(thread_count())
    try:
        yield from threads.map(work, stretches)
    finally:
        threads.shutdown(cancel_futures=True)  # Ctrl-C does not wait for the rest


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFiles:
    folder: Path
    names: np.ndarray  # of bytes, which take a fifth of the memory of paths
    digest: str  # of their contents

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Image.Image:
        path = self.folder / self.names[index].decode(errors="surrogateescape")
        try:
            return as_seen(open_picture(path.read_bytes()))
        except DECODING_ERRORS as error:
            raise UserError(
                f"{path} can no longer be read ({error}). Restore it, and run the command again."
            ) from None


@dataclasses.dataclass(frozen=True, eq=False)
class Pictures:
    """Stands in for a uint8 NHWC array. An index decodes those images, and `np.asarray` all."""

    originals: ImageFiles | np.ndarray
    places: np.ndarray  # of these among the originals
    image_shape: tuple[int, ...]

    dtype = np.dtype(np.uint8)
    ndim = 4

    @classmethod
    def of(cls, images: "np.ndarray | Pictures", size: int | None = None) -> "Pictures":
        """The same images, as squares of side `size` if that is given."""
        if not isinstance(images, Pictures):
            images = cls(images, np.arange(len(images)), images.shape[1:])
        channels = images.image_shape[-1]
        return dataclasses.replace(images, image_shape=(size, size, channels)) if size else images

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.image_shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    @property
    def digest(self) -> str:
        originals = self.originals
        if isinstance(originals, ImageFiles):
            return originals.digest
        return hashlib.sha256(np.ascontiguousarray(originals).data).hexdigest()

    @property
    def is_plain(self) -> bool:
        originals = self.originals
        return isinstance(originals, np.ndarray) and originals.shape[1:] == self.image_shape

    def __len__(self) -> int:
        return len(self.places)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, chosen: Any) -> np.ndarray:
        if self.is_plain:
            return self.originals[self.places[chosen]]  # type: ignore[return-value]
        indices = np.arange(len(self))[chosen]
        pixels = np.empty((indices.size, *self.image_shape), np.uint8)

        def fill(stretch: range) -> None:
            for row in stretch:
                pixels[row] = self.read(indices.flat[row])

        list(in_threads(fill, indices.size))
        return pixels.reshape(*indices.shape, *self.image_shape)

    def part(self, chosen: Any) -> "Pictures":
        """Some of them, still undecoded."""
        return dataclasses.replace(self, places=self.places[chosen])

    def detached(self) -> "Pictures":
        """The same, without the other originals: small enough to send to another process."""
        originals = self.originals
        if isinstance(originals, ImageFiles):
            originals = ImageFiles(originals.folder.absolute(), originals.names[self.places], "")
        else:
            originals = originals[self.places]
        return Pictures(originals, np.arange(len(self)), self.image_shape)

    def read(self, index: int) -> np.ndarray:
        originals, (height, width, _) = self.originals, self.image_shape
        if self.is_plain:
            return self[index]
        is_photo = isinstance(originals, ImageFiles) and height >= PHOTO_SIZE
        margin = PHOTO_MARGIN if is_photo else 1.0
        return self._as_pixels(centre(self._original(index), height, width, margin))

    def read_cropped(
        self, index: int, random: np.random.Generator, least_area: float
    ) -> np.ndarray:
        image, (height, width, _) = self._original(index), self.image_shape
        box = random_box(random, image.size, least_area)
        return self._as_pixels(image.resize((width, height), Image.Resampling.BILINEAR, box))

    def _original(self, index: int) -> Image.Image:
        original = self.originals[self.places[index]]
        if not isinstance(original, np.ndarray):
            return original
        return Image.fromarray(original[..., 0] if original.shape[-1] == 1 else original)

    def _as_pixels(self, image: Image.Image) -> np.ndarray:
        """A grey image among coloured ones fills every channel."""
        return np.broadcast_to(np.atleast_3d(np.asarray(image)), self.image_shape)


def check_resizable(image_shape: tuple[int, ...]) -> None:
    require(
        image_shape[-1] in (1, 3),
        f"Only grey and RGB images can be resized, and these have {image_shape[-1]} channels. "
        "Leave `image_size` and the resized crop out.",
    )
