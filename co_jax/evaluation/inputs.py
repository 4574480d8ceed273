"""Refuses, with the reason, what would make an evaluation fail late or mean nothing."""

import dataclasses
import math
import numbers
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from co_jax._core.hardware import PRECISIONS
from co_jax.errors import UserError, choose, unknown
from co_jax.evaluation.results import ATTACKS
from co_jax.evaluation.steps import check_pgd_step
from co_jax.types import Classifier


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a result, given the model and the images."""

    epsilon: float
    attacks: tuple[str, ...] | None  # None: all of them, with Square on a sample first
    pgd_step: float
    seed: int


def checked_settings(
    epsilon: float, attacks: Sequence[str] | None, pgd_step: float, seed: int
) -> Settings:
    if not 0 <= epsilon < 1:
        hint = f" Did you mean {epsilon:g}/255?" if 1 <= epsilon < 255 else ""
        raise UserError(f"Epsilon is {epsilon:g}, but must be at least 0 and below 1.{hint}")
    if not 0 < pgd_step < math.inf:
        raise UserError(f"PGD's step is {pgd_step:g}, but must be a positive multiple of epsilon.")
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
        raise UserError(f"The seed is {seed}, but must be a whole number from 0 to 2**32 - 1.")
    if attacks is not None:
        names = attacks.split(",") if isinstance(attacks, str) else list(attacks)
        for name in names or [""]:
            if name not in ATTACKS:
                raise unknown("attack", name, ATTACKS)
        attacks = tuple(name for name in ATTACKS if name in names)
    if attacks is None or "pgd_50_10" in attacks:
        check_pgd_step(pgd_step, epsilon)
    return Settings(float(epsilon), attacks, float(pgd_step), int(seed))


def checked_precision(search_precision: str) -> str:
    return choose("search precision", search_precision, {name: name for name in PRECISIONS})


def checked_images(images: ArrayLike) -> np.ndarray:
    pixels = np.asarray(images, np.float32)
    if not 2 <= pixels.ndim <= 4 or pixels.size == 0:
        raise UserError(
            f"The images have shape {pixels.shape}. Pass at least one, "
            "as (count, height, width, channels)."
        )
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3) and min(pixels.shape[2:]) > 4:
        raise UserError(
            f"The images have shape {pixels.shape}, which looks channels-first. Square needs to "
            "know the layout: pass images.transpose(0, 2, 3, 1), and undo that in the classifier."
        )
    low, high = pixels.min(), pixels.max()
    if np.isnan(low):
        raise UserError("The images hold NaN. Pass pixels in [0, 1].")
    if low < 0 or high > 1:
        cure = "Divide by 255" if low >= 0 and high > 16 else "Normalise inside the classifier"
        raise UserError(
            f"The images run from {low:.8g} to {high:.8g}, but epsilon and the attacks' clipping "
            f"assume pixels in [0, 1]. {cure}."
        )
    if 0 < high < 1.5 / 255:
        raise UserError(
            f"The brightest pixel is {high:.3g}, so the images look divided by 255 twice. "
            "Multiply them by 255."
        )
    return pixels


def count_classes(classifier: Classifier, images: np.ndarray) -> int:
    batch = jax.ShapeDtypeStruct(images.shape, images.dtype)
    logits = jax.eval_shape(lambda model, inputs: model(inputs), classifier, batch)
    shape = getattr(logits, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != len(images) or shape[1] < 2:
        found = f"a {type(logits).__name__}" if shape is None else f"shape {shape}"
        raise UserError(
            f"The classifier returned {found} for {len(images)} images. "
            "It must return logits of shape (images, classes), with two or more classes."
        )
    return int(shape[1])


def checked_labels(labels: ArrayLike, count: int, classes: int) -> np.ndarray:
    values = np.asarray(labels)
    if values.shape != (count,) or values.dtype.kind not in "iub":
        raise UserError(
            f"The labels are {values.dtype} of shape {values.shape}. "
            f"Pass one integer per image, of shape ({count},)."
        )
    if values.min() < 0 or values.max() >= classes:
        raise UserError(
            f"The labels run from {values.min()} to {values.max()}, "
            f"but the classifier's classes are 0 to {classes - 1}."
        )
    return values.astype(np.int32)
