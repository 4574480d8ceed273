"""Which attacks run, in what order, and on which images."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from co_jax._core import hardware
from co_jax._core.evidence import largest_share
from co_jax._core.hardware import Precision
from co_jax.evaluation import inputs
from co_jax.evaluation.batching import Batching
from co_jax.evaluation.clean import clean_looks
from co_jax.evaluation.driver import Look, Subject, search_looks
from co_jax.evaluation.ledger import RECHECK, SEARCH, Book, Ledger
from co_jax.evaluation.results import ATTACKS, PGD_STEPS, STANDALONE, Evaluation
from co_jax.evaluation.samples import sample
from co_jax.evaluation.searches.apgd import APGD
from co_jax.evaluation.searches.search import Objective, Search, SignSearch
from co_jax.evaluation.searches.square import Square
from co_jax.types import Classifier, as_pytree

MOST_TARGETS = 9
SQUARE_SAMPLE = 128
RECHECK_SAMPLE, SQUARE_RECHECK_SAMPLE = 64, 16  # a fast search's survivors, to try in float32
GRADIENT_COST = 2  # in forward passes
ROW = {name: row for row, name in enumerate(ATTACKS)}


class Headway(NamedTuple):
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
    search_precision: str = "auto",
    ledger: Ledger | None = None,
    on_progress: Callable[[Headway], None] | None = None,
) -> Evaluation:
    """Measures the accuracy of any JAX classifier within an L∞ ball.

    Args:
        classifier: Maps a batch of images to logits, each image by itself and without randomness.
            Normalisation belongs inside it.
        images: NHWC, in [0, 1].
        labels: One integer per image.
        epsilon: The radius, in the images' units.
        attacks: Any of fgsm, pgd_50_10, apgd_ce, apgd_t and square. By default all, with Square
            on a sample of the survivors, and on the rest only if that breaks any.
        pgd_step: PGD-50-10's step, in multiples of epsilon.
        batch_size: Images per pass, over all local devices. It changes no random draw.
        seed: With an image's position, the attack and the restart, it fixes every draw.
        search_precision: What the attacks search in: float32, bfloat16, or auto, which is bfloat16
            on a GPU or TPU. Every verdict is a true float32 pass, whichever it is.
        ledger: Filled in as the work goes on. Pass it again, with the same arguments, to resume.
        on_progress: Called after every few passes of the model.
    """
    settings = inputs.checked_settings(epsilon, attacks, pgd_step, seed)
    precision = hardware.resolve_precision(inputs.checked_precision(search_precision))
    pixels, classifier = inputs.checked_images(images), as_pytree(classifier)
    with_gradient = settings.attacks != ("square",)
    batching = Batching.local(batch_size, classifier, pixels.shape[1:], with_gradient)
    classes = inputs.count_classes(classifier, pixels[np.zeros(batching.widths[-1], int)])
    subject = Subject(
        labels=inputs.checked_labels(labels, len(pixels), classes),
        classifier=batching.replicate(classifier),
        images=batching.replicate(pixels),
        epsilon=batching.replicate(np.float32(settings.epsilon)),
        batching=batching,
        ledger=ledger or Ledger.blank(len(pixels)),
    )
    suite = Suite(subject, settings, precision, searches(settings, classes))
    for progress in suite.run(clean_looks(subject, pixels, with_gradient)):
        if on_progress:
            on_progress(progress)
    return suite.result()


def searches(settings: inputs.Settings, classes: int) -> dict[str, Search]:
    every: dict[str, Search] = {
        "fgsm": SignSearch(steps=1, restarts=1, step=1.0, random_start=False),
        "pgd_50_10": SignSearch(steps=PGD_STEPS, restarts=10, step=settings.pgd_step),
        "apgd_ce": APGD(),
        "apgd_t": APGD(Objective.TARGETED_RATIO, restarts=min(classes - 1, MOST_TARGETS)),
        "square": Square(),
    }
    return {name: every[name] for name in settings.attacks or ATTACKS}


def cost(search: Search) -> int:
    return GRADIENT_COST if search.uses_gradient else 1


class Round(NamedTuple):
    """One search over some of the images."""

    attack: str
    precision: Precision
    chosen: np.ndarray
    book: Book


@dataclasses.dataclass(frozen=True)
class Suite:
    subject: Subject
    settings: inputs.Settings
    precision: Precision
    searches: dict[str, Search]

    @property
    def ledger(self) -> Ledger:
        return self.subject.ledger

    def broken_by(self, name: str) -> np.ndarray:
        return self.ledger.broken[SEARCH, ROW[name]] | self.ledger.broken[RECHECK, ROW[name]]

    def survivors(self, attacks: int) -> np.ndarray:
        """The images that the clean pass and the first so many attacks have not found wrong."""
        ledger = self.ledger
        return (ledger.correct | ~ledger.seen) & ~ledger.broken[:, :attacks].any(axis=(0, 1))

    def choices(self, name: str) -> Iterator[np.ndarray]:
        """The images for an attack. Square goes past its sample only if that held one to break."""
        left = self.survivors(0 if name in STANDALONE else ROW[name])
        if name == "square" and self.settings.attacks is None:
            closest = self.ledger.margins[SEARCH, : ROW[name]].max(axis=0)
            yield sample(left, closest, SQUARE_SAMPLE, self.settings.seed).chosen
            if not self.broken_by(name).any():
                return
        yield left

    def rounds(self) -> Iterator[Round]:
        """Each is decided on what is known when it is asked for."""
        for name in self.searches:
            first, again = (self.ledger.book(phase, ROW[name]) for phase in (SEARCH, RECHECK))
            # FGSM is so short that checking a fast one would cost as much as an exact one.
            precision = "float32" if name == "fgsm" else self.precision
            for chosen in self.choices(name):
                yield Round(name, precision, chosen, first)
                if precision == "float32":
                    continue
                size = SQUARE_RECHECK_SAMPLE if name == "square" else RECHECK_SAMPLE
                few = sample(chosen & ~first.broken, first.margins, size, self.settings.seed)
                yield Round(name, "float32", few.chosen, again)
                if few.breaks_beyond_chance(again.broken):
                    yield Round(name, "float32", chosen & ~first.broken, again)

    def stages(self, clean: Iterator[Look]) -> Iterator[tuple[str, int, Iterator[Look]]]:
        """Each stage's name, its cost per image and pass, and its looks."""
        yield "clean", GRADIENT_COST, clean
        seed = jax.random.key(np.uint32(self.settings.seed))
        for name, precision, chosen, book in self.rounds():
            search, key = self.searches[name], jax.random.fold_in(seed, ROW[name])
            yield (
                name,
                cost(search),
                search_looks(self.subject, search, precision, key, chosen, book),
            )

    def run(self, clean: Iterator[Look]) -> Iterator[Headway]:
        done = 0
        for name, price, looks in self.stages(clean):
            for made, in_flight in looks:
                done += price * made
                yield Headway(name, done, functools.partial(self.work_left, price * in_flight))

    def work_left(self, in_flight: int) -> int:
        # A later round on the same book takes in the earlier one.
        latest = {(each.attack, each.precision): each for each in self.rounds()}
        work = GRADIENT_COST * np.sum(~self.ledger.seen)
        for name, _, chosen, book in latest.values():
            search = self.searches[name]
            work += book.waiting(chosen, search.restarts).sum() * (search.steps + 1) * cost(search)
        return max(int(work) - in_flight, 0)

    def result(self) -> Evaluation:
        ledger = self.ledger
        robust = self.survivors(len(ATTACKS))
        counts = {"clean": int(ledger.correct.sum())}
        square_sample, rechecks = None, {}
        for name in self.searches:
            *_, chosen = self.choices(name)
            if (robust & ~chosen).any():
                square_sample = int(chosen.sum())
            else:
                counts[name] = int(np.sum(chosen & ~self.broken_by(name)))
            again = ledger.book(RECHECK, ROW[name])
            if tried := int(np.sum(again.broken | again.survived.any(axis=0))):
                rechecks[name] = {"tried": tried, "broken": int(again.broken.sum())}
        answers = np.where(ledger.correct, self.subject.labels, ledger.rivals[:, 0])
        return Evaluation(
            epsilon=self.settings.epsilon,
            pgd_step=self.settings.pgd_step,
            seed=self.settings.seed,
            counts=counts | {"worst_case": int(robust.sum())},
            robust=robust,
            square_sample=square_sample,
            broken_by_square=int(self.broken_by("square").sum()),
            zero_gradients=int(ledger.zero_gradient.sum()),
            nan_gradients=int(ledger.nan_gradient.sum()),
            nan_logits=int(ledger.nan_logits.sum()),
            search_precision=self.precision,
            rechecks=rechecks,
            chance=largest_share(self.subject.labels),
            classes_answered=len(np.unique(answers)),
        )
