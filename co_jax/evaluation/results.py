"""What an evaluation found, and how to read it. Nothing here needs JAX."""

import dataclasses
from typing import Any, NamedTuple, TypedDict

import numpy as np

from co_jax.errors import require
from co_jax.evaluation.names import AUTOATTACK, is_standalone, pgd_budget, title_of
from co_jax.metrics import beats_chance
from co_jax.radii import describe_radius

NOTICEABLE = 0.005  # of the images; a smaller gap between two attacks may be luck
FAR_POINTS, FAR_SHARE = 0.05, 0.2  # PGD is "far above" if the gap passes both
# To say that a model learned nothing takes this many images, or this many of other classes than
# the one that it always answers.
FEWEST_IMAGES, FEWEST_MISTAKES = 20, 5


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% Wilson score interval, which stays sensible at 0% and 100%."""
    from scipy.stats import binomtest  # it takes half a second, and most readers never need it

    low, high = binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def images(count: int) -> str:
    return f"{count:,} image{'' if count == 1 else 's'}"


class Found(NamedTuple):
    """The points that broke the model: at most one for each image that it gets right when clean.

    Attributes:
        images: Float32, in the ball and in [0, 1]. Each is misclassified.
        indices: Which of the evaluated images each one was made from, in rising order.
    """

    images: np.ndarray
    indices: np.ndarray


class EvaluationSummary(TypedDict):
    epsilon: float
    norm: str
    examples: int
    accuracy: dict[str, float]
    chance: float | None
    interval: list[float]
    cumulative: list[str]
    square_sample: int | None
    lost_at_smaller_radii: int | None
    pgd_step: float
    seed: int
    search_precision: str
    rechecks: dict[str, dict[str, int]]
    warnings: dict[str, str]


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluation:
    """What the attacks left. It prints as a table, and in a notebook has a figure too.

    Attributes:
        counts: The images that are right: `clean`, after each attack, and in the `worst_case`.
        robust: For each image, whether nothing broke it.
        notes: What a reader must know of the model and the data, such as that a run is unfinished.
    """

    epsilon: float
    pgd_step: float
    seed: int
    counts: dict[str, int]  # images still right: when clean, after each attack, and at worst
    robust: np.ndarray = dataclasses.field(repr=False)  # per image: whether nothing broke it
    # Set, in place of counts["square"], if Square tried only this many survivors and broke none.
    square_sample: int | None
    broken_by_square: int
    zero_gradients: int
    nan_gradients: int
    nan_logits: int
    search_precision: str = "float32"
    # By attack: how many of a fast search's survivors float32 `tried`, and how many are `broken`.
    rechecks: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    # A saved result may lack these two.
    chance: float | None = None  # the largest class's share of the images
    classes_answered: int | None = None  # how many different ones, on the clean images
    norm: str = "linf"
    lost_at_smaller_radii: int | None = None  # in a curve, past its first radius
    found: Found | None = dataclasses.field(default=None, repr=False)  # if all were kept
    notes: tuple[str, ...] = ()

    @property
    def adversarial(self) -> Found:
        """The `images` that broke the model, and their `indices`."""
        require(
            self.found, "A saved evaluation has its images only if you pass `keep_images=True`."
        )
        assert self.found is not None
        return self.found

    @property
    def examples(self) -> int:
        return len(self.robust)

    @property
    def accuracy(self) -> dict[str, float]:
        """`counts`, as shares of the images."""
        return {name: count / self.examples for name, count in self.counts.items()}

    @property
    def worst_case(self) -> float:
        """The share of the images that nothing broke, which is the figure to report."""
        return self.accuracy["worst_case"]

    @property
    def interval(self) -> tuple[float, float]:
        """The worst case's 95% Wilson interval."""
        return wilson_interval(self.counts["worst_case"], self.examples)

    @property
    def attacks(self) -> list[str]:
        return [name for name in self.counts if name not in ("clean", "worst_case")]

    @property
    def cumulative(self) -> list[str]:
        """The attacks whose accuracy also counts the images that earlier attacks broke."""
        if self.lost_at_smaller_radii is not None:
            return self.attacks
        if "autoattack" in self.counts:
            return list(AUTOATTACK[1:])
        return [name for name in self.attacks[1:] if not is_standalone(name)]

    @property
    def strongest_pgd(self) -> str | None:
        """Of those that ran, the PGD that left the fewest images."""
        budget = (name for name in self.attacks if pgd_budget(name))
        return min(budget, key=self.counts.__getitem__, default=None)

    def _sign_of_no_learning(self) -> str | None:
        right, count, chance = self.counts["clean"], self.examples, self.chance
        if self.classes_answered == 1 and count - right >= FEWEST_MISTAKES:
            return f"it gives one class for all {images(count)}"
        if chance is None or chance == 1 or count < FEWEST_IMAGES:
            return None
        # On few images a good model may not beat chance either, so a good one must be ruled out.
        is_poor = wilson_interval(right, count)[1] < (1 + chance) / 2
        if is_poor and not beats_chance(right / count, chance, count):
            return (
                f"on {images(count)}, its clean {right / count:.1%} is not clearly above the "
                f"{chance:.1%} of always answering the largest class"
            )
        return None

    @property
    def warnings(self) -> dict[str, str]:
        """Signs of masked gradients or of a faulty model, each under a stable name."""
        accuracy, found = self.accuracy, {}
        if sign := self._sign_of_no_learning():
            found["learned_nothing"] = (
                f"The model seems to have learned nothing: {sign}. "
                "An accuracy at chance is not robustness."
            )
        strongest, fgsm, worst = self.strongest_pgd, accuracy.get("fgsm"), self.worst_case
        pgd, title = accuracy.get(strongest or ""), title_of(strongest or "")
        if pgd is not None and pgd - accuracy.get("transfer", 1) > NOTICEABLE:
            found["transfer_beats_white_box"] = (
                f"Transfer beats white-box: another model's images leave {accuracy['transfer']:.1%}"
                f", and {title} {pgd:.1%}. The gradients mislead the search."
            )
        if pgd is not None and fgsm is not None and pgd - fgsm > NOTICEABLE:
            found["one_step_beats_many"] = (
                f"One step beats many: FGSM leaves {fgsm:.1%} and {title} {pgd:.1%}. "
                "The gradients mislead the longer search."
            )
        many_steps_ran = set(self.attacks) - {"fgsm", "transfer", "square"}
        if many_steps_ran and self.broken_by_square > NOTICEABLE * self.examples:
            found["black_box_beats_white_box"] = (
                "Black-box beats white-box: Square, which uses no gradients, broke "
                f"{images(self.broken_by_square)} that the gradient attacks could not."
            )
        if self.zero_gradients:
            found["zero_gradients"] = (
                f"Gradients are zero at {images(self.zero_gradients)} that the model gets right. "
                "FGSM and PGD have nothing to follow there."
            )
        if pgd is not None and pgd - worst > max(FAR_POINTS, FAR_SHARE * pgd):
            found["pgd_far_above_worst_case"] = (
                f"PGD is far above the worst case: {pgd:.1%} against {worst:.1%}. "
                "Do not report the PGD figure as this model's robustness."
            )
        if self.nan_gradients:
            found["nan_gradients"] = (
                f"Gradients held NaN on {images(self.nan_gradients)}. The attacks took NaN as "
                "zero, so these accuracies may be too high."
            )
        if self.nan_logits:
            found["nan_logits"] = (
                f"Logits held NaN on or near {images(self.nan_logits)}. That counts as wrong."
            )
        return found

    def __str__(self) -> str:
        low, high = self.interval
        headline = (
            f"Worst case {self.worst_case:.2%} (95% interval {low:.2%} to {high:.2%}) "
            f"on {images(self.examples)} at {describe_radius(self.epsilon, self.norm)}"
        )
        for name in filter(self.counts.__contains__, ["pgd_50_10", "autoattack"]):
            headline += f"; {title_of(name)} {self.accuracy[name]:.2%}"
        lines, width = [headline], max([14, *map(len, self.attacks)])
        for name in ("clean", *self.attacks):
            above = "AutoAttack's parts" if "autoattack" in self.counts else "all attacks"
            note = f"with {above} above" * (name in self.cumulative and not is_standalone(name))
            note = f"steps of {self.pgd_step:.3g} ε" if pgd_budget(name) else note
            figures = f"{self.accuracy[name]:8.2%} {self.counts[name]:7,}"
            lines.append(f"  {title_of(name):{width}}{figures}  {note}".rstrip())
        if self.square_sample is not None:
            lines.append(
                f"  Square broke none of a sample of {self.square_sample:,} of the "
                f"{self.counts['worst_case']:,} survivors, and did not try the rest."
            )
        if self.lost_at_smaller_radii is not None:
            lost = images(self.lost_at_smaller_radii)
            lines.append(f"  Every attack's figure counts the {lost} broken at smaller radii.")
        if self.search_precision != "float32":
            lines.append(f"  Searched in {self.search_precision} and judged in float32.")
        if self.rechecks:
            found = (
                f"{each['broken']:,} of {each['tried']:,} for {title_of(name)}"
                for name, each in self.rechecks.items()
            )
            lines.append(f"  Of survivors attacked again in float32, it broke {', '.join(found)}.")
        if "apgd_t" not in self.counts:
            lines.append("  Without targeted APGD, this worst case may be well above the truth.")
        lines += [f"  Warning: {text}" for text in self.warnings.values()]
        return "\n".join([*lines, *(f"  Note: {text}" for text in self.notes)])

    def _repr_html_(self) -> str:
        from co_jax.plots import notebook  # it imports Matplotlib and JAX

        headline, *lines = str(self).splitlines()
        accuracies = {title_of(name): share for name, share in self.accuracy.items()}
        table = [["Attack", "Accuracy", "Images right"]]
        table += [
            [title_of(k), f"{v:.2%}", f"{self.counts[k]:,}"] for k, v in self.accuracy.items()
        ]
        notes = lines[1 + len(self.attacks) :]
        return notebook.display(
            headline, [table], notes, lambda: notebook.accuracy_bars(accuracies)
        )

    def summary(self) -> EvaluationSummary:
        """The findings as plain JSON."""
        return {
            "epsilon": self.epsilon,
            "norm": self.norm,
            "examples": self.examples,
            "accuracy": self.accuracy,
            "chance": self.chance,
            "interval": list(self.interval),
            "cumulative": self.cumulative,
            "square_sample": self.square_sample,
            "lost_at_smaller_radii": self.lost_at_smaller_radii,
            "pgd_step": self.pgd_step,
            "seed": self.seed,
            "search_precision": self.search_precision,
            "rechecks": self.rechecks,
            "warnings": self.warnings,
        }

    def to_json(self) -> dict[str, Any]:
        fields = {k: v for k, v in vars(self).items() if k not in ("found", "notes")}
        return fields | {"robust": "".join("01"[flag] for flag in self.robust.tolist())}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Evaluation":
        robust: Any = np.array([flag == "1" for flag in fields["robust"]])
        return cls(**fields | {"robust": robust})
