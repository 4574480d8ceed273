"""What a network's batch-norm statistics remember of its input and its wiring."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from co_jax.types import PyTree

NORM_EPSILON = 1e-5
MOST_PIXELS = 2**18  # 256 CIFAR images


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return (images - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)


def _blocks(variables: PyTree) -> list[str]:
    """The residual blocks' names, such as `layer2_0` or `block1_layer_10`, in running order."""
    names = [name for name, layers in variables["params"].items() if "conv2" in layers]
    return sorted(names, key=lambda name: (name.partition("_")[0], int(name.rpartition("_")[2])))


def first_norm(variables: PyTree, module: object) -> tuple[np.ndarray, PyTree]:
    """The first kernel, and the statistics that were taken of its output."""
    stats = variables["batch_stats"]
    held = stats[_blocks(variables)[0]]["bn1"] if hasattr(module, "shortcut") else stats["bn1"]
    return np.asarray(variables["params"]["conv1"]["kernel"]), held


def input_misfit(
    kernel: np.ndarray, held: PyTree, pixels: np.ndarray, normalisation: Normalisation
) -> float:
    """How far the first batch norm's statistics lie from those of these images, so normalised.

    That layer sees the first convolution's output, so the wiring has no part in it. The result is
    the median over channels of the gap in mean, in deviations, and in the deviation's logarithm.
    """
    held_mean, held_spread = np.asarray(held["mean"]), _spread(held["var"])
    if not held_mean.any():  # it has never seen a batch
        return math.inf
    edge, stride = (len(kernel) // 2,) * 2, 1 if len(kernel) == 3 else 4  # a sample will do
    filters = kernel.transpose(2, 0, 1, 3).reshape(-1, kernel.shape[-1])

    def misfit(images: np.ndarray) -> float:
        padded = np.pad(normalisation(images), ((0, 0), edge, edge, (0, 0)))
        windows = sliding_window_view(padded, kernel.shape[:2], axis=(1, 2))
        patches = windows[:, ::stride, ::stride].reshape(-1, len(filters))
        mean = patches.mean(axis=0, dtype=np.float64) @ filters
        spread = _spread(np.sum(filters * (np.cov(patches, rowvar=False) @ filters), axis=0))
        gaps = np.hypot((mean - held_mean) / held_spread, np.log(spread / held_spread))
        return float(np.median(gaps))

    images = pixels[: max(MOST_PIXELS // math.prod(pixels.shape[1:3]), 16)] / np.float32(255)
    return min(misfit(images), misfit(_shifted(images)))


def _spread(variance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(variance, 0) + NORM_EPSILON)


def _shifted(images: np.ndarray) -> np.ndarray:
    """As training's usual random crop leaves them: with a black border, which widens the spread."""
    count, height, width, _ = images.shape
    padded = np.pad(images, ((0, 0), (4, 4), (4, 4), (0, 0)))
    corners = np.random.default_rng(0).integers(0, 9, (count, 2))
    return np.stack(
        [each[y : y + height, x : x + width] for each, (y, x) in zip(padded, corners, strict=True)]
    )


def shortcut_misfits(variables: PyTree, image_shape: tuple[int, ...]) -> dict[str, float]:
    """By wiring, the relative error with which it predicts the means after the 1×1 shortcuts.

    A block's output is a sum of two linear maps, so its mean, which the next batch norm holds,
    follows from the means of their inputs. Those are held too, or follow from a batch norm's scale
    and bias. So this needs no images.
    """
    params, stats, names = variables["params"], variables["batch_stats"], _blocks(variables)
    following = [*(stats[name]["bn1"] for name in names[1:]), stats.get("bn1")]
    errors, total = {"activated": 0.0, "raw": 0.0}, 0.0
    for name, after in zip(names, following, strict=True):
        block = params[name]
        if (shortcut := block.get("shortcut_0", block.get("convShortcut"))) is None:
            continue
        halvings = int(name.partition("_")[0][-1]) - 1
        sides = [math.ceil(side / 2**halvings) for side in image_shape[:2]]
        # At the map's edge, a tap that is off the centre reads padding.
        down, across = ([1 - 1 / side, 1, 1 - 1 / side] for side in sides)
        taps = np.outer(down, across)
        weight = 1 / _spread(after["var"])
        branch = np.einsum("yx,yxio,i->o", taps, block["conv2"]["kernel"], _active(block["bn2"]))
        wanted = np.asarray(after["mean"])
        total += np.sum((wanted * weight) ** 2)
        for wiring, mean in (
            ("activated", _active(block["bn1"])),
            ("raw", stats[name]["bn1"]["mean"]),
        ):
            rest = wanted - np.asarray(mean) @ np.asarray(shortcut["kernel"])[0, 0]
            errors[wiring] += _unexplained(rest * weight, branch * weight)
    return {
        wiring: math.sqrt(error / total) if total else math.inf for wiring, error in errors.items()
    }


def _active(norm: PyTree) -> np.ndarray:
    """Each channel's mean after this batch norm and a ReLU, if its values are Gaussian."""
    bias, scale = np.asarray(norm["bias"]), np.abs(np.asarray(norm["scale"])) + 1e-12
    unit = NormalDist()
    return scale * [z * unit.cdf(z) + unit.pdf(z) for z in (bias / scale).tolist()]


def _unexplained(values: np.ndarray, by: np.ndarray) -> float:
    """The squared error of the best multiple of `by`, since activations are not quite Gaussian."""
    factor = values @ by / max(by @ by, 1e-30)
    return float(np.sum((values - factor * by) ** 2))
