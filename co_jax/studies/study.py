"""A study as data: the cases to train, how to judge them, and what was published."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from co_jax._core.radii import parse_number
from co_jax.errors import require

PGD_ALONE = ("pgd_50_10",)
RADIUS = "Radius ε"  # as an axis, it puts all radii in one panel


@dataclass(frozen=True)
class Case:
    """One row of a table, trained once per seed."""

    method: str
    epsilon: float | None = None  # None: the recipe's
    settings: Mapping[str, str] = field(default_factory=dict)  # as --set takes them
    detail: str = ""  # the settings, as a table shows them
    x: float | None = None  # its place on the study's axis, unless that is the radius
    # Percentages as printed, such as "69.21±2.18", by checkpoint and then `clean` or `pgd_50_10`.
    published: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    published_collapse: bool | None = None
    label: str | None = None  # in place of the method's name


@dataclass(frozen=True, kw_only=True)
class Study:
    name: str
    title: str
    cases: Sequence[Case]
    recipe: str = "piecewise"
    overrides: Sequence[str] = ()
    seeds: Sequence[int] = (0,)
    checkpoints: Sequence[str] = ("best", "final")
    attacks: Sequence[str] | None = None  # None: the default worst-case evaluation
    findings: Sequence[str] = ()  # what was published in words
    notes: Sequence[str] = ()
    axis: str | None = None  # the label of what the cases vary, if it is a number
    curves: Sequence[str] = ("strong_attack_accuracy", "training_attack_accuracy")  # drawn by epoch
    ranked: bool = False  # by accuracy, and set against training time
    replays: bool = False  # zoom on each collapse, and write each run's own report


def grid(
    name: str,
    methods: Sequence[str],
    epsilons: Sequence[float],
    varied: Sequence[str] = (),
    recipe: str = "piecewise",
) -> Study:
    """Every combination of methods, radii and the values in each `field=a,b,c` of `varied`."""
    values = {}
    for text in varied:
        path, _, listed = (piece.strip() for piece in text.partition("="))
        require(path not in values, f"`vary` names {path} twice. Give all its values at once.")
        # Semicolons separate values that are lists themselves.
        items = [item.strip() for item in listed.split(";" if ";" in listed else ",")]
        require(all(items), f"{text!r} lacks a value. Write `vary=field=a,b,c`.")
        values[path] = list(dict.fromkeys(items))
    places = _places(values)
    radii: list[float | None] = [*dict.fromkeys(epsilons)] or [None]
    cases = []
    for method, epsilon, *chosen in itertools.product(
        dict.fromkeys(methods), radii, *values.values()
    ):
        settings = dict(zip(values, chosen, strict=True))
        detail = ", ".join(f"{path}={value}" for path, value in settings.items())
        cases.append(Case(method, epsilon, settings, detail, places[chosen[0]] if places else None))
    axis = next(iter(values)) if places else RADIUS if len(radii) > 1 else None
    return Study(name=name, title=name, cases=cases, recipe=recipe, axis=axis)


def _places(values: Mapping[str, Sequence[str]]) -> dict[str, float]:
    """The values as numbers, if just one field varies and it can be an axis."""
    try:
        (texts,) = values.values()
        return {text: parse_number(text) for text in texts}
    except ValueError:
        return {}
