"""Images that Pillow decodes and resizes only when they are asked for."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import math
import numbers
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from co_jax.data.resizing import PHOTO_SHARE, PHOTO_SIZE, Resizing
from co_jax.errors import UserError, require
from co_jax.host import usable_cores

# Pillow knows more, but it reads some of those by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, TypeError, EOFError, LookupError, RuntimeError),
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
LARGEST_SIZE = 1024  # of `image_size`
MOST_PIXELS, LONGEST_SIDE = 128_000_000, 65_535  # of a file; the latter is JPEG's limit too
PNG_MAGIC, JPEG_MAGIC = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
TIFF_MAGICS, TIFF_XMP, TIFF_BYTES = (b"II", b"MM"), 700, 7
CROP_ASPECT = 4 / 3
MOST_THREADS = 32


def check_image_size(size: Any) -> None:
    is_whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    require(
        size is None or (is_whole and 0 < size <= LARGEST_SIZE),
        f"`image_size` is a whole number from 1 to {LARGEST_SIZE}, not {size!r}.",
    )


@functools.cache
def readable_formats() -> list[str]:
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def open_picture(content: bytes) -> Image.Image:
    try:
        return _opened(content)
    except DECODING_ERRORS:  # Pillow also refuses a file for metadata that is damaged, or huge
        return _opened(_without_metadata(content))


def _opened(content: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=readable_formats())
    if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
        raise Image.DecompressionBombError(f"it has {image.width:,}×{image.height:,} pixels")
    if image.format == "PNG":
        image.load()  # metadata may follow the pixels
    return image


def _without_metadata(content: bytes) -> bytes:
    if content.startswith(PNG_MAGIC):
        return _bare_png(content)
    if content.startswith(JPEG_MAGIC):
        return _bare_jpeg(content)
    if content.startswith(TIFF_MAGICS):
        with contextlib.suppress(struct.error):  # Pillow says better what is wrong
            return _with_xmp_as_bytes(content)
    is_avif = content[4:8] == b"ftyp"  # whose reader skips an item of an unknown kind
    return content.replace(b"Exif", b"none", 1) if is_avif else content


def _bare_jpeg(jpeg: bytes) -> bytes:
    """A segment is a marker, its length and its data. APP0 and APP14 say what the colours are."""
    kept, start = [JPEG_MAGIC], len(JPEG_MAGIC)
    while b"\xff\xc0" <= (marker := jpeg[start : start + 2]) != b"\xff\xda":  # until the pixels
        end = start + 2 + int.from_bytes(jpeg[start + 2 : start + 4])
        if not b"\xff\xe1" <= marker <= b"\xff\xed":
            kept.append(jpeg[start:end])
        start = end
    return b"".join([*kept, jpeg[start:]])


def _bare_png(png: bytes) -> bytes:
    """A chunk is its data's length, its kind, the data and a checksum."""
    kept, start = [PNG_MAGIC], len(PNG_MAGIC)
    while (kind := png[start + 4 : start + 8]).isalpha():
        end = start + 12 + int.from_bytes(png[start : start + 4])
        if kind in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"):
            kept.append(png[start:end])
        start = end
    return b"".join(kept)


def _with_xmp_as_bytes(tiff: bytes) -> bytes:
    """Pillow takes no other type. A directory is a count, and entries of a tag, a type and more."""
    order = "<" if tiff.startswith(b"II") else ">"
    is_big = struct.unpack_from(f"{order}H", tiff, 2) == (43,)
    pointer, counter, length = ("8xQ", "Q", 20) if is_big else ("4xI", "H", 12)
    (directory,) = struct.unpack_from(order + pointer, tiff)
    (count,) = struct.unpack_from(order + counter, tiff, min(directory, len(tiff)))
    first, mended = directory + struct.calcsize(counter), bytearray(tiff)
    for entry in range(first, min(first + count * length, len(tiff)), length):
        if struct.unpack_from(f"{order}H", tiff, entry) == (TIFF_XMP,):
            struct.pack_into(f"{order}H", mended, entry + 2, TIFF_BYTES)
    return bytes(mended)


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes it upright. `exif_transpose` also rewrites the tags, and fails on odd ones."""
    try:
        return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except DECODING_ERRORS:  # a viewer shows it as it is stored
        return None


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


def in_threads[T](work: Callable[[range], T], count: int) -> Iterator[T]:
    """The results for stretches of `range(count)`, in order. Pillow frees the interpreter."""
    length = min(max(count // thread_count(), 1), 256)
    stretches = (range(first, min(first + length, count)) for first in range(0, count, length))
    threads = ThreadPoolExecutor(thread_count())
    try:
        yield from threads.map(work, stretches)
    finally:
        threads.shutdown(cancel_futures=True)  # Ctrl-C does not wait for the rest


class Contents(NamedTuple):
    """What the survey saw in a split's files."""

    digest: str  # of their contents, in order
    darkest: int
    brightest: int
    repeats: int  # of test images, how many are training images


@dataclasses.dataclass(frozen=True, eq=False)
class ImageFiles:
    folder: Path
    names: np.ndarray  # of bytes, which take a fifth of the memory of paths
    contents: Contents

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
    own_resizing: Resizing | None = None  # a pretrained model's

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
    def resizing(self) -> Resizing:
        is_photo = isinstance(self.originals, ImageFiles) and self.image_shape[0] >= PHOTO_SIZE
        return self.own_resizing or Resizing(PHOTO_SHARE if is_photo else 1.0)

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
            return originals.contents.digest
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
            originals = ImageFiles(
                originals.folder.absolute(), originals.names[self.places], originals.contents
            )
        else:
            originals = originals[self.places]
        return dataclasses.replace(self, originals=originals, places=np.arange(len(self)))

    def read(self, index: int) -> np.ndarray:
        if self.is_plain:
            return self[index]
        return self._as_pixels(self.resizing(self._original(index), *self.image_shape[:2]))

    def read_cropped(
        self, index: int, random: np.random.Generator, least_area: float
    ) -> np.ndarray:
        image, (height, width, _) = self._original(index), self.image_shape
        box = random_box(random, image.size, least_area)
        return self._as_pixels(image.resize((width, height), self.resizing.filter, box))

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
