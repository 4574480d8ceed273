"""A study as data: the cases to train, how to judge them, and what was published."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from co_jax.errors import require

MOST_RUNS = 2000  # of one sweep: its rows times its seeds
PGD_ALONE = ("pgd_50_10",)
RADIUS = "Radius ε"  # as an axis, it puts all radii in one panel
CHOSEN_BY_NAME = ("model", "data", "recipe", "weights")  # a case's own, beside its settings
Grid = list[dict[str, str]]  # for each candidate of a row, the values that it tries


@dataclass(frozen=True)
class Case:
    """One row of a table, trained once per seed. What it leaves as None is the study's.

    Attributes:
        method: A built-in name, `file.py:attribute`, or the method itself.
        epsilon: Its radius. Without one, it is trained at each of the study's.
        settings: By their paths, as `{"method.attack.step": 0.5, "epochs": 10}`.
        label: What tables call it, in place of the method's name.
        model: A built-in name, `file.py:attribute`, or the module itself.
        data: A name or a path.
        recipe: A recipe's name.
        weights: A file to start from.
        ours: Whether it is compared with the other rows. If no row says so, those labelled "Ours"
            are, or else those with a method of your own.
    """

    method: Any
    epsilon: float | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    detail: str = ""  # the settings, as a table shows them
    x: float | None = None  # its place on the study's axis, unless that is the radius
    # Percentages as printed, such as "69.21±2.18", by checkpoint and then by attack.
    published: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    published_collapse: bool | None = None
    label: str | None = None
    model: Any = None
    data: str | None = None
    recipe: str | None = None
    weights: str | None = None
    ours: bool = False


@dataclass(frozen=True, kw_only=True)
class Study:
    """Rows to train, and how to judge them. A sweep's own choices take the place of these.

    Attributes:
        cases: The rows.
        name: Of its files and its LaTeX labels.
        title: It opens each table's caption.
        epsilons: The radii. They become the table's columns.
        data: A name or a path. Several become columns too.
        recipe: The defaults for all else.
        model: As for a case.
        epochs: In place of the recipe's.
        overrides: Settings for every row, as `["batch_size=64"]`.
        seeds: How many, from 0; or which.
        checkpoints: Those to evaluate: `best`, `final` or `averaged`.
        attacks: Their names. By default, the usual worst-case evaluation.
        examples: The test images to evaluate on. By default, all.
    """

    cases: Sequence[Case]
    name: str = "study"
    title: str = ""
    epsilons: Sequence[float | str] = ()
    data: str | Sequence[str] = ()
    recipe: str = "piecewise"
    model: Any = None
    epochs: int | None = None
    overrides: Sequence[str] = ()
    seeds: Any = (0,)
    checkpoints: Sequence[str] = ("best", "final")
    attacks: Sequence[str] | None = None
    examples: int | None = None
    findings: Sequence[str] = ()  # what was published in words
    notes: Sequence[str] = ()
    axis: str | None = None  # the label of what the cases vary, if it is a number
    curves: Sequence[str] = ("strong_attack_accuracy", "training_attack_accuracy")  # drawn by epoch
    ranked: bool = False  # by accuracy, and set against training time
    replays: bool = False  # zoom on each collapse, and write each run's own report


def check_run_count(count: int) -> None:
    require(
        count <= MOST_RUNS,
        f"A sweep has at most {MOST_RUNS:,} runs, and this one asks for more. Give it fewer rows "
        "or `seeds`, or split it into sweeps with a `name` each.",
    )


def within_limit[T](values: Iterable[T]) -> list[T]:
    """Rows, seeds or radii. Too many are refused before the rest are made."""
    found = list(itertools.islice(values, MOST_RUNS + 1))
    check_run_count(len(found))
    return found


def listed_seeds(seeds: Any) -> list[int]:
    """From how many, or which."""
    if isinstance(seeds, Integral):
        seeds = range(seeds)
    require(isinstance(seeds, Iterable), f"`seeds` is a count or a list, not {seeds!r}.")
    return within_limit(map(int, [seeds] if isinstance(seeds, str) else seeds))


def described(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{path}={value}" for path, value in settings.items())
