"""From a sweep's arguments to its study: a grid, a built-in one, or the user's."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from co_jax.errors import UserError, choose, require, unknown
from co_jax.options import user_code
from co_jax.options.presets import METHODS
from co_jax.options.resolve import name_of
from co_jax.radii import format_epsilon, parse_epsilon, parse_number
from co_jax.settings import UnknownFieldError, as_key
from co_jax.studies.catalogue import STUDIES
from co_jax.studies.configs import Named, Shared, case_config
from co_jax.studies.study import (
    CHOSEN_BY_NAME,
    RADIUS,
    Case,
    Grid,
    Study,
    check_run_count,
    described,
    listed_seeds,
    within_limit,
)

CHECKPOINTS = ("best", "final", "averaged")
GRID = Study(name="grid", title="grid", cases=())
Taken = dict[str, Any]  # the objects of one study, by their names


def find_study(given: str | Study | None) -> Study:
    """One from `file.py:attribute` is called after the two, unless it has a name."""
    if given is None or isinstance(given, Study):
        return given or GRID
    require(isinstance(given, str), f"A {type(given).__name__} is not a study or its name.")
    if not user_code.is_users_own(given):
        require(not given.endswith(".py"), f"Name the study in that file, as {given}:study.")
        return choose("study", given, STUDIES)
    study = user_code.import_attribute(given)
    require(isinstance(study, Study), f"{given} is not a co_jax.studies.Study.")
    module, _, attribute = given.rpartition(":")
    stem = Path(module).name.removesuffix(".py").rpartition(".")[2]
    stem += f"_{attribute}" * (attribute != "study")
    stem = "".join(each if each.isalnum() else "_" for each in stem)[:60]
    return replace(study, name=stem) if study.name == Study.name else study


def choose_study(
    given: str | Study | None,
    methods: Any,
    epsilons: Sequence[float | str],
    vary: Sequence[str],
    seeds: Any,
    shared: Shared,
) -> tuple[Study, Shared]:
    """The study with the rows and seeds that were asked for, and what is left for every row."""
    taken: Taken = {}
    rows, radii = _read_methods(methods, taken), list(map(_radius, epsilons))
    for_rows = [text for text in shared.get("overrides", ()) if split_row(text)[0]]
    for_all = [text for text in shared.get("overrides", ()) if text not in for_rows]
    shared = {**shared, "overrides": for_all, "model": _named_model(shared.get("model"), taken)}
    shared = {name: value for name, value in shared.items() if value is not None}
    study = find_study(given)
    study = replace(study, seeds=listed_seeds(0 if seeds is None else seeds) or study.seeds)
    if given is None:
        require(rows, f"Give `methods`, or a `study` from: {', '.join(STUDIES)}.")
        return _varied(_with_settings(_grid(study, rows, radii), for_rows), vary, shared), shared
    require(not vary, "`vary` makes your own grid. Give it `methods` in place of `study`.")
    if isinstance(given, str) and given in STUDIES:
        require(
            shared.get("norm", "linf") == "linf" or shared.get("epsilon_scale"),
            "A built-in study's radii are in L∞. With `norm`, give `epsilon_scale` too.",
        )
    else:
        require(
            isinstance(study.cases, list | tuple) and all(isinstance(c, Case) for c in study.cases),
            "A study's cases are a list of co_jax.studies.Case.",
        )
        if radii and all(case.epsilon is None for case in study.cases):  # its rows take any radius
            study, radii = replace(study, epsilons=radii), []
        study = _expanded(study, taken, replaces_data="data" in shared)
        study = _found_in(given, study) if isinstance(given, str) else study
    offered = {name for case in study.cases for name in _names(case)}
    added = [row for row in rows if row.label or str(row.method) not in offered]
    study = _with_settings(_with_rows(study, added), for_rows)
    if methods is not None and (added != rows or not rows):  # some name rows that it has
        wanted = set(map(_row_name, rows))
        study = replace(study, cases=[case for case in study.cases if wanted & {*_names(case)}])
    return _at_radii(study, radii) if radii else study, shared


def _read_methods(methods: Any, taken: Taken) -> list[Case]:
    require(
        isinstance(methods, Mapping | list | tuple | None),
        "Give `methods` as a list, or a dict by label.",
    )
    pairs = methods.items() if isinstance(methods, Mapping) else map(_split_label, methods or ())
    named = [(_named_method(each, label, taken), label) for label, each in within_limit(pairs)]
    rows = [Case(method, label=label) for method, label in dict.fromkeys(named)]
    require(
        all(row.label != "" for row in rows) and len({*map(_row_name, rows)}) == len(rows),
        "Give each method a label of its own, or none.",
    )
    return rows


def _split_label(method: Any) -> tuple[str | None, Any]:
    """`LABEL=METHOD` as the two. A path may hold an equals sign too."""
    if not isinstance(method, str):
        return None, method
    label, equals, rest = method.rpartition("=")
    is_path = Path(method.rpartition(":")[0]).is_file()
    return (label.strip(), rest.strip()) if equals and not is_path else (None, method.strip())


def _row_name(case: Case) -> str:
    return case.label or str(case.method)


def _names(case: Case) -> list[str]:
    """Those that choose it."""
    return [_row_name(case), str(case.method)]


def _named_method(given: Any, label: str | None, taken: Taken) -> str | Named:
    """A preset keeps its name, and with that its recipe's adjustments."""
    if isinstance(given, str):
        return given
    method = user_code.find_method(given)
    return name if METHODS.get(name := name_of(method)) == method else _named(method, label, taken)


def _named_model(given: Any, taken: Taken) -> str | Named | None:
    if isinstance(given, str | None):
        return given
    return _named(user_code.find_model(given), None, taken)


def _named(part: Any, label: str | None, taken: Taken) -> Named:
    """After its label or its class, with a number if another object has that name."""
    first = user_code.OBJECT_PREFIX + (label or name_of(part).rpartition(":")[2])
    names = itertools.chain([first], (f"{first}-{count}" for count in itertools.count(2)))
    free = (name for name in names if as_key(taken.setdefault(name, part)) == as_key(part))
    return Named(next(free), part)


def _found_in(source: str, study: Study) -> Study:
    """Lets a job take its objects from the file, as a pickled function loses its source."""

    def found(given: Any) -> Any:
        if not isinstance(given, Named):
            return given
        return replace(given, find=functools.partial(_object_in, source, given.name))

    cases = [replace(c, method=found(c.method), model=found(c.model)) for c in study.cases]
    return replace(study, cases=cases, model=found(study.model))


def _object_in(source: str, name: str) -> Named:
    taken: Taken = {}
    _expanded(find_study(source), taken, replaces_data=True)
    require(name in taken, f"{source} no longer has {name}. Run the sweep's command again.")
    return Named(name, taken[name])


def _grid(study: Study, rows: Sequence[Case], epsilons: Sequence[float]) -> Study:
    radii = list(dict.fromkeys(epsilons))
    cases = within_limit(each for row in rows for each in _crossed(row, radii, []))
    return replace(study, cases=cases, axis=RADIUS if len(radii) > 1 else None)


def _with_rows(study: Study, rows: Sequence[Case]) -> Study:
    """Each joins it wherever it has rows."""
    cases, names = list(study.cases), {name for case in study.cases for name in _names(case)}
    places = {(case.epsilon, case.data): case for case in reversed(cases)}
    check_run_count(len(rows) * len(places))
    for row in rows:
        require(
            row.label not in names, f"{study.name} has a row {row.label!r}. Choose another label."
        )
        for (epsilon, data), like in reversed(places.items()):
            alike = {"model": like.model, "recipe": like.recipe} if data else {}
            cases.append(replace(row, epsilon=epsilon, data=data, **alike))
    return replace(study, cases=cases)


def _at_radii(study: Study, radii: Sequence[float]) -> Study:
    offered = [format_epsilon(case.epsilon or 0) for case in study.cases]
    wanted = set(map(format_epsilon, radii))
    for epsilon in wanted - {*offered}:
        error = unknown(f"radius of {study.name}", epsilon, dict.fromkeys(offered))
        raise UserError(f"{error} For other radii, use `epsilon_scale`.")
    pairs = zip(study.cases, offered, strict=True)
    return replace(study, cases=[case for case, epsilon in pairs if epsilon in wanted])


def _expanded(study: Study, taken: Taken, replaces_data: bool) -> Study:
    """With a case for each radius and data set."""
    checkpoints = _listed(study.checkpoints)
    for checkpoint in {*checkpoints} - {*CHECKPOINTS} if checkpoints else [None]:
        raise unknown("checkpoint", checkpoint, CHECKPOINTS)
    data = [] if replaces_data else list(map(_as_path, _listed(study.data)))
    radii = list(map(_radius, _listed(study.epsilons)))
    cases = within_limit(
        each for case in study.cases for each in _crossed(_checked_case(case, taken), radii, data)
    )
    has_radii = len({case.epsilon for case in cases}) > 1 and len(radii) > 1
    return replace(
        study,
        cases=_told_apart(cases),
        title=study.title or study.name,
        epsilons=(),
        data=(),
        model=_named_model(study.model, taken),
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


def as_text(value: Any) -> str:
    """As it would be typed on the command line."""
    if isinstance(value, tuple | list):
        return ",".join(map(as_text, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _detail(case: Case) -> str:
    named = {name: getattr(case, name) for name in ("recipe", "weights") if getattr(case, name)}
    return described(named | dict(case.settings))


def _checked_case(case: Case, taken: Taken) -> Case:
    require(isinstance(case.settings, Mapping), 'Give a case\'s settings as {"a.b": value}.')
    require(isinstance(case.label, str | None), "A case's label is text.")
    settings = {path: as_text(value) for path, value in case.settings.items()}
    return replace(
        case,
        method=_named_method(case.method, case.label, taken),
        epsilon=None if case.epsilon is None else _radius(case.epsilon),
        settings=settings,
        detail=case.detail or ("" if case.label else _detail(replace(case, settings=settings))),
        model=_named_model(case.model, taken),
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
        return _row_name(case), case.detail, case.epsilon, case.data, case.model

    cases = [case for index, case in enumerate(cases) if case not in cases[:index]]
    counts = collections.Counter(map(cell, cases))
    cases = [replace(c, detail=_detail(c)) if counts[cell(c)] > 1 else c for c in cases]
    for (name, *_), count in collections.Counter(map(cell, cases)).items():
        require(count == 1, f"Two rows are called {name!r}. Give each a label of its own.")
    return cases


def split_row(text: str) -> tuple[str, str]:
    """`ROW:a.b=value` as the row, which may be empty, and the rest."""
    path, equals, value = text.partition("=")
    row, _, path = path.rpartition(":")
    return row.strip(), path + equals + value


def _check_row(study: Study, row: str) -> None:
    rows = dict.fromkeys(name for case in study.cases for name in _names(case))
    if row and row not in rows:
        raise unknown("row", row, rows)


def _is_row(study: Study, case: Case, row: str) -> bool:
    """By what the table calls it; or by its method, if no row is called so."""
    is_called_so = any(_row_name(each) == row for each in study.cases)
    return row in ("", (is_called_so and case.label) or str(case.method))


def _given(case: Case, values: Mapping[str, str], shown: bool = True) -> Case:
    own: dict[str, Any] = {name: values[name] for name in CHOSEN_BY_NAME if name in values}
    settings = {path: value for path, value in values.items() if path not in own}
    words = described({k: v for k, v in values.items() if shown and k not in ("data", "model")})
    detail = ", ".join(filter(None, [case.detail, words]))
    return replace(case, settings={**case.settings, **settings}, detail=detail, **own)


def _with_settings(study: Study, assignments: Sequence[str]) -> Study:
    for row, assignment in map(split_row, assignments):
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


def _read_varied(varied: Sequence[str], flag: str) -> dict[tuple[str, str], list[str]]:
    """By row and path, the values of each `a.b=1,2,3`."""
    values = {}
    for row, text in map(split_row, varied):
        path, _, listed = (piece.strip() for piece in text.partition("="))
        require(
            (row, path) not in values, f"`{flag}` names {path} twice. Give all its values at once."
        )
        # Semicolons separate values that are lists themselves.
        items = [item.strip() for item in listed.split(";" if ";" in listed else ",")]
        require(all(items), f"{text!r} lacks a value. Write `{flag}=field=a,b,c`.")
        values[row, path] = within_limit(dict.fromkeys(items))
    return values


def _varied(study: Study, vary: Sequence[str], shared: Shared) -> Study:
    values = _read_varied(vary, "vary")
    places, cases = _places(values), []
    for case, grid in zip(study.cases, _grids(study, values, shared, "vary"), strict=True):
        for given in grid:
            x = next(map(places.get, given.values()), None)
            if (made := replace(_given(case, given), x=x)) not in cases:
                cases.append(made)
    # Rows that lack the field have no place along it, and the radius then orders them all.
    is_axis = places and all(case.x is not None for case in cases)
    return replace(study, cases=cases, axis=next(iter(values))[1] if is_axis else study.axis)


def with_candidates(study: Study, tune: Sequence[str], shared: Shared) -> tuple[Study, list[Grid]]:
    """With a case for each candidate of each row; and by row, what its candidates set."""
    grids = _grids(study, _read_varied(tune, "tune"), shared, "tune")
    unpublished: dict[str, Any] = {"published": {}, "published_collapse": None}
    cases = [
        replace(_given(case, given, shown=False), **unpublished) if given else case
        for case, grid in zip(study.cases, grids, strict=True)
        for given in grid
    ]
    return replace(study, cases=cases), grids


def _grids(
    study: Study, values: Mapping[tuple[str, str], list[str]], shared: Shared, flag: str
) -> list[Grid]:
    """For each row, every combination of the values whose fields its method and model have."""
    grids: list[Grid] = []
    used: set[tuple[str, str]] = set()
    refusals: dict[str, UserError] = {}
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
        grids.append([])
        for combination in itertools.product(*own.values()):
            given = _applicable(
                study, case, dict(zip(own, combination, strict=True)), shared, refusals
            )
            used |= {(rows[path], path) for path in given}
            if given not in grids[-1]:
                grids[-1].append(given)
                check_run_count(sum(map(len, grids)) * len(study.seeds))
    for _, path in values.keys() - used:
        raise refusals.get(path) or UserError(
            f"The rows set {path} themselves. Do not `{flag}` it."
        )
    return grids


def _applicable(
    study: Study,
    case: Case,
    given: dict[str, str],
    shared: Shared,
    refusals: dict[str, UserError],
) -> dict[str, str]:
    while given:
        try:
            varied = _given(case, given)
            case_config(replace(study, cases=[*study.cases, varied]), varied, shared)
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
