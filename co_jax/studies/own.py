"""A study that the user wrote, turned into the plain values that a plan can save."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from co_jax.errors import require, unknown
from co_jax.options import user_code
from co_jax.options.presets import METHODS
from co_jax.options.resolve import name_of
from co_jax.radii import parse_epsilon
from co_jax.studies.study import RADIUS, Case, Study, described, listed_seeds, within_limit

CHECKPOINTS = ("best", "final", "averaged")


class Names:
    """Lends objects to the plan, each under a name of its own."""

    def __init__(self) -> None:
        self._lent: dict[str, Any] = {}

    def of_method(self, given: Any, label: str | None = None) -> str:
        """A preset keeps its name, and with that its recipe's adjustments."""
        if isinstance(given, str):
            return given
        method = user_code.find_method(given)
        return name if METHODS.get(name := name_of(method)) == method else self._lend(method, label)

    def of_model(self, given: Any) -> Any:
        return (
            given
            if isinstance(given, str | None)
            else self._lend(user_code.find_model(given), None)
        )

    def _lend(self, part: Any, label: str | None) -> str:
        first = label or name_of(part).rpartition(":")[2]
        names = itertools.chain([first], (f"{first}-{count}" for count in itertools.count(2)))
        return user_code.lend(
            next(n for n in names if self._lent.setdefault(n, part) == part), part
        )


def find_study(name: str) -> Study:
    """From `file.py:attribute`. Unless it has a name, it is called after the two."""
    study = user_code.import_attribute(name)
    require(isinstance(study, Study), f"{name} is not a co_jax.studies.Study.")
    module, _, attribute = name.rpartition(":")
    stem = Path(module).name.removesuffix(".py").rpartition(".")[2]
    stem += f"_{attribute}" * (attribute != "study")
    stem = "".join(each if each.isalnum() else "_" for each in stem)[:60]
    return replace(study, name=stem) if study.name == Study.name else study


def check_cases(study: Study) -> None:
    require(
        isinstance(study.cases, list | tuple) and all(isinstance(c, Case) for c in study.cases),
        "A study's cases are a list of co_jax.studies.Case.",
    )


def as_plain(study: Study, names: Names, replaces_data: bool = False) -> Study:
    """With a case for each radius and data set, and names in place of objects."""
    checkpoints = _listed(study.checkpoints)
    for checkpoint in {*checkpoints} - {*CHECKPOINTS} if checkpoints else [None]:
        raise unknown("checkpoint", checkpoint, CHECKPOINTS)
    data = [] if replaces_data else list(map(_as_path, _listed(study.data)))
    radii = list(map(_radius, _listed(study.epsilons)))
    cases = within_limit(
        each for case in study.cases for each in _crossed(_plain(case, names), radii, data)
    )
    has_radii = len({case.epsilon for case in cases}) > 1 and len(radii) > 1
    return replace(
        study,
        cases=_told_apart(cases),
        title=study.title or study.name,
        epsilons=(),
        data=(),
        model=names.of_model(study.model),
        overrides=_listed(study.overrides),
        seeds=listed_seeds(study.seeds),
        checkpoints=checkpoints,
        attacks=None if study.attacks is None else _listed(study.attacks),
        notes=_listed(study.notes),
        axis=study.axis or (RADIUS if has_radii else None),
    )


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, str | Path | int | float) else list(values or ())


def _radius(epsilon: float | str) -> float:
    return parse_epsilon(epsilon) if isinstance(epsilon, str) else float(epsilon)


def _as_path(given: Any) -> str:
    require(
        isinstance(given, str | Path),
        "A study names its data and weights by name or path. Save arrays as an .npz, or pass them "
        "to co_jax.sweep as `data`.",
    )
    return str(given)


def _as_text(value: Any) -> str:
    """As it would be typed on the command line."""
    if isinstance(value, tuple | list):
        return ",".join(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _own_choices(case: Case) -> str:
    named = {name: getattr(case, name) for name in ("recipe", "weights") if getattr(case, name)}
    return described(named | dict(case.settings))


def _plain(case: Case, names: Names) -> Case:
    require(isinstance(case.settings, Mapping), 'Give a case\'s settings as {"a.b": value}.')
    require(isinstance(case.label, str | None), "A case's label is text.")
    settings = {path: _as_text(value) for path, value in case.settings.items()}
    return replace(
        case,
        method=names.of_method(case.method, case.label),
        epsilon=None if case.epsilon is None else _radius(case.epsilon),
        settings=settings,
        detail=case.detail
        or ("" if case.label else _own_choices(replace(case, settings=settings))),
        model=names.of_model(case.model),
        data=None if case.data is None else _as_path(case.data),
        weights=None if case.weights is None else _as_path(case.weights),
    )


def _crossed(case: Case, radii: list[float], data: list[str]) -> Iterator[Case]:
    every_data = [case.data] if case.data or not data else data
    every_radius = radii if case.epsilon is None and radii else [case.epsilon]
    for source, epsilon in itertools.product(every_data, every_radius):
        yield replace(case, data=source, epsilon=epsilon)


def _told_apart(cases: list[Case]) -> list[Case]:
    """Two that would share a cell of the table show what they differ in."""

    def cell(case: Case) -> tuple[Any, ...]:
        return case.label or case.method, case.detail, case.epsilon, case.data, case.model

    cases = [case for index, case in enumerate(cases) if case not in cases[:index]]
    counts = collections.Counter(map(cell, cases))

    cases = [replace(c, detail=_own_choices(c)) if counts[cell(c)] > 1 else c for c in cases]
    for (name, *_), count in collections.Counter(map(cell, cases)).items():
        require(count == 1, f"Two rows are called {name!r}. Give each a label of its own.")
    return cases
