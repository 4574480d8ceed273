"""Which attacks run, in what order, and on which images."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from co_jax.evaluation import inputs
from co_jax.evaluation.driver import (
    PassCount,
    Victim,
    as_source,
    precision_for,
    prepared,
    run_clean,
    run_search,
    run_transfer,
)
from co_jax.evaluation.external_models import ExternalModel, TorchModel
from co_jax.evaluation.ledger import RECHECK, SEARCH, Ledger, Outcomes
from co_jax.evaluation.names import ATTACKS, AUTOATTACK, expanded, is_standalone, pgd_budget
from co_jax.evaluation.progress import Status
from co_jax.evaluation.results import Evaluation
from co_jax.evaluation.searches.apgd import APGD
from co_jax.evaluation.searches.fab import FAB
from co_jax.evaluation.searches.search import Objective, Radius, Search, SignSearch, cycle_of
from co_jax.evaluation.searches.square import SQUARES
from co_jax.hardware import Precision
from co_jax.metrics import largest_share
from co_jax.types import Classifier

SQUARE_SAMPLE = 128
RECHECK_SAMPLE, SQUARE_RECHECK_SAMPLE = 64, 16  # a fast search's survivors, to try in float32
GRADIENT_COST = 2  # in forward passes
MOST_TARGETS = 9
TRANSFER_STEPS = 50
LOSSES = {"pgd": Objective.CROSS_ENTROPY, "cw": Objective.MARGIN}
# Two searches that differ only by rounding part on about this share of all images, or on fewer.
CHANCE = 0.0025


def evaluate(
    classifier: Classifier | ExternalModel,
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
    transfer_from: Classifier | ExternalModel | None = None,
    lost: np.ndarray | None = None,
    ledger: Ledger | None = None,
    on_progress: Callable[[Status], None] | None = None,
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
        victim = Victim(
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
            else as_source(transfer_from, victim, pixels, classes, batch_size)
        )
        suite = Suite(victim, source, settings, precision, searches(settings, classes), lost)
        for progress in suite.run(run_clean(victim, pixels, with_gradient)):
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
    outcomes: Outcomes


@dataclasses.dataclass(frozen=True)
class Suite:
    victim: Victim
    source: Victim | None  # of a transfer attack
    settings: inputs.Settings
    precision: Precision
    searches: dict[str, Search]
    lost: np.ndarray | None

    @property
    def ledger(self) -> Ledger:
        return self.victim.ledger

    def outcomes(self, phase: int, name: str) -> Outcomes:
        return self.ledger.outcomes(phase, name, self.searches[name].restarts)

    def broken_by(self, name: str) -> np.ndarray:
        return self.outcomes(SEARCH, name).broken | self.outcomes(RECHECK, name).broken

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
            closest = np.max([self.outcomes(SEARCH, each).margins for each in self.before(name)], 0)
            yield sample(left, closest, SQUARE_SAMPLE, self.settings.seed).chosen
            if not self.broken_by(name).any():
                return
        yield left

    def rounds(self) -> Iterator[Round]:
        """Each is decided on what is known when it is asked for."""
        for name in self.searches:
            first, again = (self.outcomes(phase, name) for phase in (SEARCH, RECHECK))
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

    def stages(
        self, clean: Iterator[PassCount]
    ) -> Iterator[tuple[str, float, Iterator[PassCount]]]:
        """Each stage's name, its cost per image and pass, and its work."""
        yield "clean", GRADIENT_COST, clean
        seed = jax.random.key(np.uint32(self.settings.seed))
        for name, precision, chosen, outcomes in self.rounds():
            search, key = self.searches[name], jax.random.fold_in(seed, stream_of(name))
            work = search, precision, key, chosen, outcomes
            if self.source and name == "transfer":
                yield name, cost(search), run_transfer(self.victim, self.source, *work)
            else:
                yield name, cost(search), run_search(self.victim, *work)

    def run(self, clean: Iterator[PassCount]) -> Iterator[Status]:
        done = 0
        for name, price, counts in self.stages(clean):
            for made, in_flight in counts:
                done += round(price * made)
                left = functools.partial(self.work_left, round(price * in_flight))
                yield Status(name, done, left)

    def work_left(self, in_flight: int) -> int:
        # A later round on the same outcomes takes in the earlier one.
        latest = {(each.attack, each.precision): each for each in self.rounds()}
        work = GRADIENT_COST * np.sum(~self.ledger.seen)
        for name, _, chosen, outcomes in latest.values():
            search = self.searches[name]
            work += (
                outcomes.waiting(chosen, search.restarts).sum() * (search.steps + 1) * cost(search)
            )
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
            again = self.outcomes(RECHECK, name)
            if tried := int(np.sum(again.broken | again.survived.any(axis=0))):
                rechecks[name] = {"tried": tried, "broken": int(again.broken.sum())}
        if "autoattack" in self.settings.names:
            counts["autoattack"] = counts[AUTOATTACK[-1]]
        answers = np.where(ledger.correct, self.victim.labels, ledger.rivals[:, 0])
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
            chance=largest_share(self.victim.labels),
            classes_answered=len(np.unique(answers)),
            norm=self.settings.norm,
            lost_at_smaller_radii=None
            if self.lost is None
            else int(np.sum(self.lost & ledger.correct)),
            found=ledger.found(self.victim.images.shape[1:])
            if ledger.kept >= len(robust)
            else None,
        )


def searches(settings: inputs.Settings, classes: int) -> dict[str, Search]:
    """In the order that they run."""
    targets = min(classes - 1, MOST_TARGETS)
    fixed: dict[str, Search] = {
        "fgsm": SignSearch(steps=1, restarts=1, step=1.0, random_start=False),
        "transfer": SignSearch(TRANSFER_STEPS, 1, settings.pgd_step, objective=Objective.LOG_ODDS),
        "apgd_ce": APGD(),
        "apgd_t": APGD(Objective.TARGETED_RATIO, restarts=targets),
        "fab_t": FAB(restarts=targets),
        **settings.own,
    }

    def search(name: str) -> Search:
        if budget := pgd_budget(name):
            loss = LOSSES[budget.loss]
            return SignSearch(budget.steps, budget.restarts, settings.pgd_step, objective=loss)
        return SQUARES[settings.norm] if name == "square" else fixed[name]

    return {name: search(name) for name in expanded(settings.names)}


def stream_of(name: str) -> int:
    """Of random draws. It does not depend on the other attacks, nor on where a user's file is."""
    return ATTACKS.index(name) if name in ATTACKS else zlib.crc32(name.rpartition(":")[2].encode())


class Sample(NamedTuple):
    """Two masks over the images: survivors on which a costly search is tried first."""

    near: np.ndarray  # the survivors that came closest to breaking
    drawn: np.ndarray  # as many others, at random

    @property
    def chosen(self) -> np.ndarray:
        return self.near | self.drawn

    def breaks_beyond_chance(self, broken: np.ndarray) -> bool:
        """Rounding explains a few near misses. It does not explain an image drawn at random."""
        few = min(max(CHANCE * len(broken), 2), 0.75 * self.near.sum())
        return bool((broken & self.drawn).any() or (broken & self.near).sum() > few)


def sample(survivors: np.ndarray, margins: np.ndarray, size: int, seed: int) -> Sample:
    ranked = np.argsort(-margins, kind="stable")
    ranked, half = ranked[survivors[ranked]], size // 2
    near, drawn = np.zeros_like(survivors), np.zeros_like(survivors)
    near[ranked[:half]] = True
    drawn[np.random.default_rng(seed).permutation(np.sort(ranked[half:]))[:half]] = True
    return Sample(near, drawn)
