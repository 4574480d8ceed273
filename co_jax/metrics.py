"""The rows of `metrics.jsonl`: their names, and what an accuracy on a sample shows."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Rows: TypeAlias = Sequence[Mapping[str, Any]]

CLEAR = 3  # standard errors
ACCURACIES = ("clean_accuracy", "fgsm_accuracy", "pgd_accuracy", "training_attack_accuracy")
STRONG = "strong_attack_accuracy"
USUAL_IMAGES, USUAL_CHANCE = 1000, 0.1
POSSIBLE_IMAGES = np.arange(100, 1001)  # any accuracy in whole percents fits the fewest
ROUNDING = 5.1e-5  # of an accuracy that was written to four places


class Estimate(NamedTuple):
    value: float
    error: float = 0.0  # its standard error

    @classmethod
    def on(cls, images: int, accuracy: float) -> "Estimate":
        """One more right and one more wrong image keep the error above zero at 0% and 100%."""
        share = (accuracy * images + 1) / (images + 2)
        return cls(accuracy, math.sqrt(share * (1 - share) / (images + 2)))

    def halved(self) -> "Estimate":
        return Estimate(self.value / 2, self.error / 2)

    def is_clearly_above(self, other: "Estimate") -> bool:
        return self.value - other.value > CLEAR * math.hypot(self.error, other.error)


def beats_chance(accuracy: float, chance: float, images: int) -> bool:
    """Whether it is clearly above `chance`, which is the largest class's share of the images."""
    return Estimate.on(images, accuracy).is_clearly_above(Estimate(chance))


def largest_share(labels: np.ndarray) -> float:
    return int(np.bincount(labels).max()) / len(labels)


def is_measured(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def robust_accuracy(row: Mapping[str, Any]) -> float | None:
    """Under the strongest attack that the row has."""
    return row.get(STRONG, row.get("pgd_accuracy"))


def with_robust_accuracy(rows: Rows) -> Rows:
    return [{**row, STRONG: robust_accuracy(row)} for row in rows]


def with_sample(
    rows: Rows, images: int | None = None, chance: float | None = None, least: float = USUAL_CHANCE
) -> list[dict[str, Any]]:
    """The rows, each with `monitored_images` and `chance`: its own, those given, or else inferred.

    Chance is inferred as `least`, or as more if a model that gave one answer scored more.
    """
    silent = [row for row in rows if "chance" not in row]
    assumed = {
        "monitored_images": images or _fewest_images(silent),
        "chance": max([least, *_constant_scores(silent)]) if chance is None else chance,
    }
    return [{**assumed, **row} for row in rows]


def _fewest_images(rows: Rows) -> int:
    """The smallest sample on which every accuracy is a whole number of images."""
    values = {row[name] for row in rows for name in ACCURACIES if is_measured(row.get(name))}
    counts = np.outer(POSSIBLE_IMAGES, list(values))
    fits = (np.abs(counts - counts.round()) <= ROUNDING * POSSIBLE_IMAGES[:, None]).all(axis=1)
    return int(POSSIBLE_IMAGES[fits.argmax()]) if fits.any() else USUAL_IMAGES


def _constant_scores(rows: Rows) -> list[float]:
    """No attack moves a constant predictor, and its score repeats.

    A good model can do the same at a tiny radius, so a high score needs both signs, and one near
    100% never counts.
    """
    scores = [row.get("clean_accuracy") for row in rows]
    unmoved = [
        score if is_measured(score) and score == row.get("pgd_accuracy") else None
        for row, score in zip(rows, scores, strict=True)
    ]
    return [
        score
        for score, previous in zip(unmoved, [None, *unmoved], strict=False)
        if score is not None and (score <= 0.5 or (score == previous and score < 0.95))
    ]


# A training step may give these.
SINCE_FORMAT_5 = ("abnormal_share", "participation_ratio")
OF_THE_STEP = ("train_loss", "train_accuracy", "perturbation_length", "pert_align", *SINCE_FORMAT_5)
_OF_THE_LOOP = {
    *("epoch", "step", "learning_rate", "weights_sha256", "accuracy_at_fork", "peak_memory_bytes"),
    *("training_seconds", "monitor_seconds", "measurement_seconds", "search_precision"),
    "training_flops",
    *ACCURACIES,
    *(STRONG, f"{STRONG}_error", "monitored_images", "chance", "repeated_in_float32"),
    *("deepfool_length", "deepfool_steps", "deepfool_converged", "distortion"),
    *("gradient_length", "gradient_alignment", "loss_gap", "diversity"),
    *("grip", "lowest_grip", "guard_strong_batches", "guard_cost", "guard_events"),
    *("attack_length", "attack_start_cosine", "attack_sign_cosine"),
}
_RAY = re.compile(r"(fgsm|df_inf_1)_ray_\d\.\d")


def is_reserved(name: str) -> bool:
    return name.removeprefix("averaged_") in _OF_THE_LOOP or bool(_RAY.fullmatch(name))


def own_names(rows: Rows) -> list[str]:
    """Of a method's own scalars and the user's measurements, in the order that they came."""
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if name not in OF_THE_STEP and not is_reserved(name)]


def own_groups(rows: Rows) -> dict[str, list[str]]:
    """Those names by what was returned: a scalar's is alone, and `name[member]` is under `name`."""
    groups: dict[str, list[str]] = {}
    for name in own_names(rows):
        groups.setdefault(name.partition("[")[0] if name.endswith("]") else name, []).append(name)
    return groups
