"""How an image of another size becomes a model's input."""

import dataclasses
import math
from fractions import Fraction
from typing import Literal

from PIL import Image

Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
PHOTO_SIZE = 128  # from here on, files are shown as ImageNet's are: without their edges
PHOTO_SHARE = 224 / 256
MOST_SCALED = 2**24  # pixels, before the centre is cut out


@dataclasses.dataclass(frozen=True)
class Resizing:
    """Scale, then cut out the centre."""

    crop_pct: float = 1.0  # the centre's share of the scaled side
    interpolation: Interpolation = "bilinear"
    keeps_aspect: bool = True
    # Libraries differ by a pixel: timm rounds the scaled side down, and Transformers the cut too.
    floors_side: bool = False
    floors_cut: bool = False

    @property
    def filter(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def scaled(self, side: int) -> int:
        exact = side / self.crop_pct
        return math.floor(exact + 1e-9) if self.floors_side else round(exact)

    def __call__(self, image: Image.Image, height: int, width: int) -> Image.Image:
        if image.size == (width, height):
            return image
        size = [self.scaled(width), self.scaled(height)]
        if self.keeps_aspect:
            scale = max(map(Fraction, size, image.size))
            image = _without_ends(image, max(MOST_SCALED / min(size), 2 * max(size)) / scale)
            size = [int(scale * side) for side in image.size]
        image = image.resize(size, self.filter)
        whole = math.floor if self.floors_cut else round
        left, top = whole((image.width - width) / 2), whole((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))

    def describe(self, height: int, width: int) -> str:
        verb = "scaled to cover" if self.keeps_aspect else "stretched to"
        size = self.scaled(width), self.scaled(height)
        is_cut = self.keeps_aspect or size != (width, height)
        cut = f" and cut to the central {width}×{height}" * is_cut
        return f"{verb} {size[0]}×{size[1]} ({self.interpolation}){cut}"


def _without_ends(image: Image.Image, length: float) -> Image.Image:
    """Of a thin strip, the centre alone is kept. All of it, enlarged, would take gigabytes."""
    left, top = (max(int(side - length) // 2, 0) for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top)) if left or top else image
