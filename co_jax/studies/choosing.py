"""From what the user asks of a sweep to its study: a grid, a built-in one, or their own."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from co_jax.errors import UserError, choose, require, unknown
from co_jax.options.user_code import is_users_own
from co_jax.radii import parse_number
from co_jax.settings import UnknownFieldError
from co_jax.studies.catalogue import STUDIES
from co_jax.studies.own import Names, as_plain, check_cases, find_study
from co_jax.studies.plan import Choices, case_config
from co_jax.studies.study import (
    CHOSEN_BY_NAME,
    RADIUS,
    Case,
    Study,
    check_run_count,
    described,
    within_limit,
)


class Named(NamedTuple):
    """A method, as `methods` gives it."""

    method: str
    label: str | None = None


class Chosen(NamedTuple):
    study: Study
    choices: Choices
    is_defined_elsewhere: bool  # so that changing it is a departure, which its tables must state
    for_rows: Sequence[str] = ()  # the settings that went to single rows


def choose_study(
    study: str | Study | None,
    methods: Sequence[Named] | None,
    vary: Sequence[str],
    choices: Choices,
    names: Names,
    **naming: str | None,
) -> Chosen:
    """`naming` is its `name` and `title`."""
    labels = [each.label for each in dict.fromkeys(methods or ()) if each.label is not None]
    labels += {each.method for each in methods or () if each.label is None}
    require(
        all(labels) and len({*labels}) == len(labels),
        "Give each method a label of its own, or none.",
    )
    for_rows = [text for text in choices.overrides if _row_of(text)[0]]
    choices = replace(choices, overrides=[x for x in choices.overrides if x not in for_rows])
    if study is None:
        require(methods, f"Give `methods`, or a `study` from: {', '.join(STUDIES)}.")
        found = _with_settings(_grid(methods or [], choices.epsilons or []), for_rows)
        choices = replace(choices, epsilons=None)
        found = _varied(found, vary, choices)
    else:
        require(not vary, "`vary` makes your own grid. Give it `methods` in place of `study`.")
        found, choices = _found(study, choices, names)
        if methods is not None:
            found, choices = _with_methods(found, methods, choices)
        found = _with_settings(found, for_rows)
    is_built_in = study in STUDIES if isinstance(study, str) else study in STUDIES.values()
    name = naming.get("name") or found.name
    title = naming.get("title") or (name if found.title == found.name else found.title)
    return Chosen(replace(found, name=name, title=title), choices, is_built_in, for_rows)


def _found(study: str | Study, choices: Choices, names: Names) -> tuple[Study, Choices]:
    require(isinstance(study, str | Study), f"A {type(study).__name__} is not a study or its name.")
    if isinstance(study, str) and not is_users_own(study):
        require(not study.endswith(".py"), f"Name the study in that file, as {study}:study.")
        require(
            choices.norm in (None, "linf") or choices.epsilon_scale,
            "A built-in study's radii are in L∞. With `norm`, give `epsilon_scale` too.",
        )
        return choose("study", study, STUDIES), choices
    if isinstance(study, str):
        choices = replace(choices, source=study)
        study = find_study(study)
    check_cases(study)
    has_radii = any(case.epsilon is not None for case in study.cases)
    if choices.epsilons and not has_radii:  # its rows take any radius
        study, choices = replace(study, epsilons=choices.epsilons), replace(choices, epsilons=None)
    return as_plain(study, names, replaces_data=choices.data is not None), choices


def _grid(methods: Sequence[Named], epsilons: Sequence[float]) -> Study:
    radii: list[float | None] = [*dict.fromkeys(epsilons)] or [None]
    pairs = within_limit(itertools.product(dict.fromkeys(methods), radii))
    cases = [Case(method, epsilon, label=label) for (method, label), epsilon in pairs]
    return Study(name="grid", title="grid", cases=cases, axis=RADIUS if len(radii) > 1 else None)


def _with_methods(
    study: Study, methods: Sequence[Named], choices: Choices
) -> tuple[Study, Choices]:
    """Those that it has choose its rows. Any other becomes a row wherever it has rows."""
    cases = list(study.cases)
    own = {name for case in cases for name in (case.method, case.label)}
    kept = [each.method for each in methods if each.method in own and each.label is None]
    places = {(case.epsilon, case.data): case for case in reversed(cases)}
    added = [each for each in dict.fromkeys(methods) if each.label or each.method not in own]
    check_run_count(len(added) * len(places))
    for method, label in added:
        require(
            label not in own - {None}, f"{study.name} has a row {label!r}. Choose another label."
        )
        for (epsilon, data), like in reversed(places.items()):
            alike = {"model": like.model, "recipe": like.recipe} if data else {}
            cases.append(Case(method, epsilon, label=label, data=data, **alike))
    wanted = [*kept, *(label or method for method, label in added)]
    return replace(study, cases=cases), replace(
        choices, methods=wanted if kept or not added else None
    )


def _row_of(text: str) -> tuple[str, str]:
    """`ROW:a.b=value` as the row, which may be empty, and the rest."""
    path, equals, value = text.partition("=")
    row, _, path = path.rpartition(":")
    return row.strip(), path + equals + value


def _check_row(study: Study, row: str) -> None:
    rows = dict.fromkeys(name for case in study.cases for name in (case.label, case.method) if name)
    if row and row not in rows:
        raise unknown("row", row, rows)


def _is_row(study: Study, case: Case, row: str) -> bool:
    """By what the table calls it; or by its method, if no row is called so."""
    is_called_so = any((each.label or each.method) == row for each in study.cases)
    return row in ("", (is_called_so and case.label) or case.method)


def _given(case: Case, values: Mapping[str, str], shown: bool = True) -> Case:
    own: dict[str, Any] = {name: values[name] for name in CHOSEN_BY_NAME if name in values}
    settings = {path: value for path, value in values.items() if path not in own}
    words = described({k: v for k, v in values.items() if shown and k not in ("data", "model")})
    detail = ", ".join(filter(None, [case.detail, words]))
    return replace(case, settings={**case.settings, **settings}, detail=detail, **own)


def _with_settings(study: Study, assignments: Sequence[str]) -> Study:
    for row, assignment in map(_row_of, assignments):
        _check_row(study, row)
        path, equals, value = (piece.strip() for piece in assignment.partition("="))
        require(equals, f"The setting {assignment!r} has no value. Write it as ROW:field=value.")
        require(
            all(c.label or path not in c.settings for c in study.cases if _is_row(study, c, row)),
            f"The rows of {row} set {path} themselves. Add a row, as `methods=Mine={row}`.",
        )
        cases = [
            # A label names the row as it is, and a published figure is no longer this row's.
            replace(
                _given(case, {path: value}, not case.label), published={}, published_collapse=None
            )
            if _is_row(study, case, row)
            else case
            for case in study.cases
        ]
        study = replace(study, cases=cases)
    return study


def _read_varied(varied: Sequence[str]) -> dict[tuple[str, str], list[str]]:
    """By row and path, the values of each `a.b=1,2,3`."""
    values = {}
    for row, text in map(_row_of, varied):
        path, _, listed = (piece.strip() for piece in text.partition("="))
        require(
            (row, path) not in values, f"`vary` names {path} twice. Give all its values at once."
        )
        # Semicolons separate values that are lists themselves.
        items = [item.strip() for item in listed.split(";" if ";" in listed else ",")]
        require(all(items), f"{text!r} lacks a value. Write `vary=field=a,b,c`.")
        values[row, path] = within_limit(dict.fromkeys(items))
    return values


def _varied(study: Study, vary: Sequence[str], choices: Choices) -> Study:
    """A row for each combination of the values whose fields its method and model have."""
    values, cases = _read_varied(vary), []
    used: set[tuple[str, str]] = set()
    refusals: dict[str, UserError] = {}
    places = _places(values)
    for row, _ in values:
        _check_row(study, row)
    for case in study.cases:
        # What is said of one row comes before what is said of all.
        rows = {path: row for row, path in sorted(values) if _is_row(study, case, row)}
        own = {path: each for (row, path), each in values.items() if rows.get(path) == row}
        own = {
            p: each
            for p, each in own.items()
            if p not in case.settings and not (p in CHOSEN_BY_NAME and getattr(case, p))
        }
        check_run_count(math.prod(map(len, own.values())))
        for combination in itertools.product(*own.values()):
            given = _applicable(
                study, case, dict(zip(own, combination, strict=True)), choices, refusals
            )
            x = next(map(places.get, given.values()), None)
            used |= {(rows[path], path) for path in given}
            if (made := replace(_given(case, given), x=x)) not in cases:
                cases.append(made)
                check_run_count(len(cases) * len(choices.seeds or study.seeds))
    for _, path in values.keys() - used:
        raise refusals.get(path) or UserError(f"The rows set {path} themselves. Do not `vary` it.")
    # Rows that lack the field have no place along it, and the radius then orders them all.
    is_axis = places and all(case.x is not None for case in cases)
    return replace(study, cases=cases, axis=next(iter(values))[1] if is_axis else study.axis)


def _applicable(
    study: Study,
    case: Case,
    given: dict[str, str],
    choices: Choices,
    refusals: dict[str, UserError],
) -> dict[str, str]:
    while given:
        try:
            varied = _given(case, given)
            case_config(replace(study, cases=[*study.cases, varied]), varied, choices)
        except UnknownFieldError as error:
            lacking = [path for path in given if f"{path}.".startswith(f"{error.path}.")]
            if not lacking:
                raise
            refusals |= dict.fromkeys(lacking, error)
            given = {path: value for path, value in given.items() if path not in lacking}
        else:
            break
    return given


def _places(values: Mapping[Any, Sequence[str]]) -> dict[str, float]:
    """The values as numbers, if just one field varies and it can be an axis."""
    try:
        (texts,) = values.values()
        return {text: parse_number(text) for text in texts}
    except ValueError:
        return {}
