"""Which attacks run, in what order, and on which images."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from co_jax.attacks.apgd import APGD
from co_jax.attacks.search import Objective, Search, SignSteps
from co_jax.attacks.square import Square
from co_jax.evaluation import inputs
from co_jax.evaluation.ledger import Ledger
from co_jax.evaluation.passes import Devices
from co_jax.evaluation.pool import Pass, Subject, clean_passes, search_passes
from co_jax.evaluation.results import ATTACKS, STANDALONE, Evaluation
from co_jax.types import Classifier, as_pytree

MOST_TARGETS = 9
SQUARE_SAMPLE = 128
GRADIENT_COST = 2  # in forward passes
ROW = {name: row for row, name in enumerate(ATTACKS)}


class Progress(NamedTuple):
    """Work is counted in forward passes of one image."""

    stage: str  # "clean" or an attack's name
    work_done: int  # since this call began
    work_left: Callable[[], int]  # if no more images break


def evaluate(
    classifier: Classifier,
    images: ArrayLike,
    labels: ArrayLike,
    epsilon: float,
    *,
    attacks: Sequence[str] | None = None,
    pgd_step: float = 0.25,
    batch_size: int | None = None,
    seed: int = 0,
    ledger: Ledger | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Evaluation:
    """Measures the accuracy of any JAX classifier within an L∞ ball.

        result = co_jax.evaluate(lambda x: model.apply(variables, x), images, labels, 8 / 255)
        print(result)

    Args:
        classifier: Maps a batch of images to logits. Normalisation belongs inside it.
        images: NHWC, in [0, 1].
        labels: One integer per image.
        epsilon: The radius, in the images' units.
        attacks: Any of fgsm, pgd_50_10, apgd_ce, apgd_t and square. By default all, with Square
            on a sample of the survivors, and on the rest only if that breaks any.
        pgd_step: PGD-50-10's step, in multiples of epsilon.
        batch_size: Images per pass, over all local devices. It changes no random draw.
        seed: With an image's position, the attack and the restart, it fixes every draw.
        ledger: Filled in as the work goes on. Pass it again, with the same arguments, to resume.
        on_progress: Called after each pass of the model.
    """
    settings = inputs.checked_settings(epsilon, attacks, pgd_step, seed)
    pixels = inputs.checked_images(images)
    devices = Devices.local(batch_size, pixels[0].size)
    classifier = devices.replicate(as_pytree(classifier))
    classes = inputs.count_classes(classifier, pixels[np.zeros(devices.widths[-1], int)])
    subject = Subject(
        classifier=classifier,
        images=pixels,
        labels=inputs.checked_labels(labels, len(pixels), classes),
        epsilon=devices.replicate(np.float32(settings.epsilon)),
        devices=devices,
        ledger=ledger or Ledger.blank(len(pixels)),
    )
    suite = Suite(subject, settings, searches(settings, classes))
    for progress in suite.run():
        if on_progress:
            on_progress(progress)
    return suite.result()


def searches(settings: inputs.Settings, classes: int) -> dict[str, Search]:
    every: dict[str, Search] = {
        "fgsm": SignSteps(steps=1, restarts=1, step=1.0, random_start=False),
        "pgd_50_10": SignSteps(steps=50, restarts=10, step=settings.pgd_step),
        "apgd_ce": APGD(),
        "apgd_t": APGD(Objective.TARGETED_RATIO, restarts=min(classes - 1, MOST_TARGETS)),
        "square": Square(),
    }
    return {name: every[name] for name in settings.attacks or ATTACKS}


def cost(search: Search) -> int:
    return GRADIENT_COST if search.uses_gradient else 1


@dataclasses.dataclass(frozen=True)
class Suite:
    subject: Subject
    settings: inputs.Settings
    searches: dict[str, Search]

    @property
    def ledger(self) -> Ledger:
        return self.subject.ledger

    def survivors(self, attacks: int) -> np.ndarray:
        """The images that the clean pass and the first so many attacks have not found wrong."""
        ledger = self.ledger
        return (ledger.correct | ~ledger.seen) & ~ledger.broken[:attacks].any(axis=0)

    def chosen(self, name: str) -> np.ndarray:
        """The images for an attack, on what is known so far."""
        left = self.survivors(0 if name in STANDALONE else ROW[name])
        is_sampled = name == "square" and self.settings.attacks is None
        if is_sampled and not self.ledger.broken[ROW[name]].any():
            return square_sample(left, self.ledger.closest, self.settings.seed)
        return left

    def stages(self) -> Iterator[tuple[str, int, Iterator[Pass]]]:
        """Each stage's name, its cost per image and pass, and its passes."""
        ledger = self.ledger
        with_gradient = any(search.uses_gradient for search in self.searches.values())
        yield "clean", GRADIENT_COST, clean_passes(self.subject, with_gradient)
        for name, search in self.searches.items():
            row = ROW[name]
            key = jax.random.fold_in(jax.random.key(np.uint32(self.settings.seed)), row)
            # Square's second round finds work only if its sample held an image that broke.
            for _ in range(2 if name == "square" else 1):
                books = self.chosen(name), ledger.broken[row], ledger.survived[row]
                yield name, cost(search), search_passes(self.subject, search, key, *books)

    def run(self) -> Iterator[Progress]:
        done = 0
        for name, price, passes in self.stages():
            for made, in_flight in passes:
                done += price * made
                yield Progress(name, done, functools.partial(self.work_left, price * in_flight))

    def work_left(self, in_flight: int) -> int:
        ledger = self.ledger
        work = GRADIENT_COST * np.sum(~ledger.seen)
        for name, search in self.searches.items():
            unbroken = self.chosen(name) & ~ledger.broken[ROW[name]]
            trials = np.sum(unbroken & ~ledger.survived[ROW[name], : search.restarts])
            work += trials * (search.steps + 1) * cost(search)
        return int(work) - in_flight

    def result(self) -> Evaluation:
        ledger = self.ledger
        robust = self.survivors(len(ATTACKS))
        counts = {"clean": int(ledger.correct.sum())}
        sample = None
        for name in self.searches:
            chosen = self.chosen(name)
            if (robust & ~chosen).any():
                sample = int(chosen.sum())
            else:
                counts[name] = int(np.sum(chosen & ~ledger.broken[ROW[name]]))
        return Evaluation(
            epsilon=self.settings.epsilon,
            pgd_step=self.settings.pgd_step,
            seed=self.settings.seed,
            counts=counts | {"worst_case": int(robust.sum())},
            robust=robust,
            square_sample=sample,
            broken_by_square=int(ledger.broken[ROW["square"]].sum()),
            zero_gradients=int(ledger.zero_gradient.sum()),
            nan_gradients=int(ledger.nan_gradient.sum()),
            nan_logits=int(ledger.nan_logits.sum()),
        )


def square_sample(survivors: np.ndarray, closest: np.ndarray, seed: int) -> np.ndarray:
    """Half are the survivors that came closest to breaking; the rest are drawn at random."""
    ranked = np.argsort(-closest, kind="stable")
    ranked = ranked[survivors[ranked]]
    half = SQUARE_SAMPLE // 2
    drawn = np.random.default_rng(seed).permutation(np.sort(ranked[half:]))[:half]
    sample = np.zeros_like(survivors)
    sample[ranked[:half]] = sample[drawn] = True
    return sample
