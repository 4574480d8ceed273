"""Which attacks run, in what order, and on which images."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from co_jax.evaluation import inputs
from co_jax.evaluation.catalogue import searches, stream_of
from co_jax.evaluation.clean import clean_looks
from co_jax.evaluation.driver import Look, Subject, search_looks
from co_jax.evaluation.host_models import Hosted, TorchModel
from co_jax.evaluation.ledger import RECHECK, SEARCH, Book, Ledger
from co_jax.evaluation.names import AUTOATTACK, is_standalone
from co_jax.evaluation.preparing import as_source, precision_for, prepared
from co_jax.evaluation.results import Evaluation
from co_jax.evaluation.samples import sample
from co_jax.evaluation.searches.search import Radius, Search, cycle_of
from co_jax.evaluation.transfer import transfer_looks
from co_jax.hardware import Precision
from co_jax.metrics import largest_share
from co_jax.types import Classifier

SQUARE_SAMPLE = 128
RECHECK_SAMPLE, SQUARE_RECHECK_SAMPLE = 64, 16  # a fast search's survivors, to try in float32
GRADIENT_COST = 2  # in forward passes


class Headway(NamedTuple):
    """Work is counted in forward passes of one image."""

    stage: str  # "clean" or an attack's name
    work_done: int  # since this call began
    work_left: Callable[[], int]  # if no more images break


def evaluate(
    classifier: Classifier | Hosted,
    images: ArrayLike,
    labels: ArrayLike,
    epsilon: float,
    *,
    norm: str = "linf",
    attacks: Sequence[str | inputs.OwnSearch] | None = None,
    pgd_step: float = 0.25,
    batch_size: int | None = None,
    seed: int = 0,
    search_precision: str = "auto",
    transfer_from: Classifier | Hosted | None = None,
    lost: np.ndarray | None = None,
    ledger: Ledger | None = None,
    on_progress: Callable[[Headway], None] | None = None,
) -> Evaluation:
    """Measures the accuracy of a classifier within a ball. `co_jax.evaluate` has the arguments.

    The images that are `lost` count as broken, and are not attacked. The `ledger` is filled in as
    the work goes on: pass it again, with the same arguments, to resume.
    """
    transfers = transfer_from is not None
    settings = inputs.checked_settings(epsilon, attacks, pgd_step, seed, norm, transfers)
    precision = precision_for(classifier, inputs.checked_precision(search_precision))
    pixels = inputs.checked_images(images)
    inputs.check_radii([epsilon], norm, pixels.shape[1:])
    inputs.check_searches(settings.own, norm, pixels.shape[1:])
    with_gradient = any(
        name != "transfer" and s.uses_gradient for name, s in searches(settings, 2).items()
    )
    with contextlib.ExitStack() as stack:
        for model in (classifier, transfer_from):
            if isinstance(model, TorchModel):
                stack.enter_context(model.evaluating())
        model, batching, classes = prepared(classifier, pixels, batch_size, with_gradient)
        subject = Subject(
            labels=inputs.checked_labels(labels, len(pixels), classes),
            classifier=model,
            images=batching.replicate(pixels),
            radius=batching.replicate(Radius(np.float32(epsilon), settings.norm)),  # type: ignore[arg-type]
            batching=batching,
            ledger=ledger or Ledger.blank(len(pixels)),
        )
        source = (
            None
            if transfer_from is None
            else as_source(transfer_from, subject, pixels, classes, batch_size)
        )
        suite = Suite(subject, source, settings, precision, searches(settings, classes), lost)
        for progress in suite.run(clean_looks(subject, pixels, with_gradient)):
            if on_progress:
                on_progress(progress)
    return suite.result()


def cost(search: Search) -> float:
    return statistics.fmean(GRADIENT_COST if each.uses_gradient else 1 for each in cycle_of(search))


class Round(NamedTuple):
    """One search over some of the images."""

    attack: str
    precision: Precision
    chosen: np.ndarray
    book: Book


@dataclasses.dataclass(frozen=True)
class Suite:
    subject: Subject
    source: Subject | None  # of a transfer attack
    settings: inputs.Settings
    precision: Precision
    searches: dict[str, Search]
    lost: np.ndarray | None

    @property
    def ledger(self) -> Ledger:
        return self.subject.ledger

    def book(self, phase: int, name: str) -> Book:
        return self.ledger.book(phase, name, self.searches[name].restarts)

    def broken_by(self, name: str) -> np.ndarray:
        return self.book(SEARCH, name).broken | self.book(RECHECK, name).broken

    def survivors(self, attacks: Iterable[str]) -> np.ndarray:
        """The images that the clean pass and these attacks have not found wrong."""
        gone = [*map(self.broken_by, attacks), *([] if self.lost is None else [self.lost])]
        return (self.ledger.correct | ~self.ledger.seen) & ~np.any(gone, axis=0)

    def before(self, name: str) -> list[str]:
        """The attacks whose survivors it takes. AutoAttack's figure owes nothing to any other."""
        earlier = list(itertools.takewhile(name.__ne__, self.searches))
        if "autoattack" in self.settings.names:
            earlier = [each for each in earlier if each in AUTOATTACK]
        return [] if is_standalone(name) else earlier

    def choices(self, name: str) -> Iterator[np.ndarray]:
        """The images for an attack. Square goes past its sample only if that held one to break."""
        left = self.survivors(self.before(name))
        if name == "square" and self.settings.attacks is None:
            closest = np.max([self.book(SEARCH, each).margins for each in self.before(name)], 0)
            yield sample(left, closest, SQUARE_SAMPLE, self.settings.seed).chosen
            if not self.broken_by(name).any():
                return
        yield left

    def rounds(self) -> Iterator[Round]:
        """Each is decided on what is known when it is asked for."""
        for name in self.searches:
            first, again = (self.book(phase, name) for phase in (SEARCH, RECHECK))
            # FGSM is so short that checking a fast one would cost as much as an exact one.
            precision = "float32" if name == "fgsm" else self.precision
            for chosen in self.choices(name):
                yield Round(name, precision, chosen, first)
                # A transfer attack's rounding is the source's, and just another source.
                if precision == "float32" or name == "transfer":
                    continue
                size = SQUARE_RECHECK_SAMPLE if name == "square" else RECHECK_SAMPLE
                few = sample(chosen & ~first.broken, first.margins, size, self.settings.seed)
                yield Round(name, "float32", few.chosen, again)
                if few.breaks_beyond_chance(again.broken):
                    yield Round(name, "float32", chosen & ~first.broken, again)

    def stages(self, clean: Iterator[Look]) -> Iterator[tuple[str, float, Iterator[Look]]]:
        """Each stage's name, its cost per image and pass, and its looks."""
        yield "clean", GRADIENT_COST, clean
        seed = jax.random.key(np.uint32(self.settings.seed))
        for name, precision, chosen, book in self.rounds():
            search, key = self.searches[name], jax.random.fold_in(seed, stream_of(name))
            work = search, precision, key, chosen, book
            if self.source and name == "transfer":
                yield name, cost(search), transfer_looks(self.subject, self.source, *work)
            else:
                yield name, cost(search), search_looks(self.subject, *work)

    def run(self, clean: Iterator[Look]) -> Iterator[Headway]:
        done = 0
        for name, price, looks in self.stages(clean):
            for made, in_flight in looks:
                done += round(price * made)
                left = functools.partial(self.work_left, round(price * in_flight))
                yield Headway(name, done, left)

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
        robust = self.survivors(self.searches)
        counts = {"clean": int(ledger.correct.sum())}
        square_sample, rechecks = None, {}
        for name in self.searches:
            *_, chosen = self.choices(name)
            if (robust & ~chosen).any():
                square_sample = int(chosen.sum())
            else:
                counts[name] = int(np.sum(chosen & ~self.broken_by(name)))
            again = self.book(RECHECK, name)
            if tried := int(np.sum(again.broken | again.survived.any(axis=0))):
                rechecks[name] = {"tried": tried, "broken": int(again.broken.sum())}
        if "autoattack" in self.settings.names:
            counts["autoattack"] = counts[AUTOATTACK[-1]]
        answers = np.where(ledger.correct, self.subject.labels, ledger.rivals[:, 0])
        return Evaluation(
            epsilon=self.settings.epsilon,
            pgd_step=self.settings.pgd_step,
            seed=self.settings.seed,
            counts=counts | {"worst_case": int(robust.sum())},
            robust=robust,
            square_sample=square_sample,
            broken_by_square=int(self.broken_by("square").sum())
            if "square" in self.searches
            else 0,
            zero_gradients=int(ledger.zero_gradient.sum()),
            nan_gradients=int(ledger.nan_gradient.sum()),
            nan_logits=int(ledger.nan_logits.sum()),
            search_precision=self.precision,
            rechecks=rechecks,
            chance=largest_share(self.subject.labels),
            classes_answered=len(np.unique(answers)),
            norm=self.settings.norm,
            lost_at_smaller_radii=None
            if self.lost is None
            else int(np.sum(self.lost & ledger.correct)),
            found=ledger.found(self.subject.images.shape[1:])
            if ledger.kept >= len(robust)
            else None,
        )
