"""The tables that a paper prints: methods as rows, and radii or data sets as columns."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from co_jax._core.radii import format_epsilon
from co_jax.evaluation.names import ATTACKS, is_standalone, title_of
from co_jax.options.parts import is_users_own
from co_jax.studies.plan import count
from co_jax.studies.report.layout import MISSING, Table
from co_jax.studies.results import Group, Results, mean_and_deviation

MOST_COLUMNS = 12  # of accuracies; further radii go in another table
CONFIDENCE = 0.95
INCOMPLETE = "†"
Place = tuple[str, float]  # the data and the radius
Line = dict[Place, Group]  # a row's


class Cell(NamedTuple):
    text: str
    score: float | None = None  # as shown, and higher is better; None if it does not compete


class Column(NamedTuple):
    heading: str
    name: str


def paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of Student's interval for it, which is NaN for one value."""
    from scipy.special import stdtrit

    mean, deviation = mean_and_deviation(differences)
    quantile = stdtrit(max(len(differences) - 1, 1), (1 + CONFIDENCE) / 2)
    return mean, float(quantile * deviation / math.sqrt(max(len(differences), 1)))


def printed_tables(results: Results) -> Iterator[Table]:
    lines: dict[tuple[str, str], Line] = {}
    labels = {group.case.label for group in results.groups}
    for group in results.groups:
        name = group.method if group.title in labels else group.title
        lines.setdefault((name, group.setting), {})[group.data, group.epsilon] = group
    found = dict.fromkeys(place for line in lines.values() for place in line)
    sources = [data for data, _ in found]
    places = sorted(found, key=lambda place: (sources.index(place[0]), place[1]))
    width = max(MOST_COLUMNS // len(results.every_measure), 2)
    parts = [places[first : first + width] for first in range(0, len(places), width)]
    for checkpoint in results.study.checkpoints:
        for number, part in enumerate(parts, 1):
            shown = {name: line for name, line in lines.items() if line.keys() & part}
            label = f"{results.study.name}-{checkpoint}" + f"-{number}" * (len(parts) > 1)
            headings = {place: _heading(results, place) for place in part}
            yield _main_table(results, checkpoint, shown, headings)._replace(label=label)
            if compared := _comparison(results, checkpoint, shown, headings):
                yield compared._replace(label=f"{label}-differences")


def _heading(results: Results, place: Place) -> str:
    data = [results.data_title(place[0])] * (len({group.data for group in results.groups}) > 1)
    return ", ".join([*data, f"ε = {format_epsilon(place[1])}"])


def _main_table(
    results: Results,
    checkpoint: str,
    lines: dict[tuple[str, str], Line],
    headings: dict[Place, str],
) -> Table:
    columns, readers = [], []
    for _, its_places in itertools.groupby(headings, key=lambda place: place[0]):
        places = list(its_places)
        for place, measure in itertools.product(places, results.every_measure):
            follows = not is_standalone(measure) and results.every_measure.index(measure) > 1
            name = "+ " * follows + title_of(measure)
            columns.append(Column(headings[place], name))
            readers.append(_accuracy(place, checkpoint, measure))
        columns += [Column("Training", "Time (s)"), Column("Training", "Memory (MiB)")]
        readers += [_cost(places, Group.seconds), _cost(places, Group.mebibytes)]
    cells = [[read(line) for read in readers] for line in lines.values()]
    table = _assembled(list(lines), columns, cells)
    bold = {
        (row, table.names + index)
        for index, column in enumerate(zip(*cells, strict=True))
        if len({cell.score for cell in column} - {None}) > 1
        for row, cell in enumerate(column)
        if cell.score == max(each.score for each in column if each.score is not None)
    }
    title = f"Methods side by side, {checkpoint} model"
    return table._replace(title=title, bold=bold, caption=_caption(results, checkpoint, table))


def _assembled(
    names: Sequence[tuple[str, str]], columns: Sequence[Column], cells: Sequence[Sequence[Cell]]
) -> Table:
    kept = 2 if any(setting for _, setting in names) else 1
    headings = [""] * kept + [column.heading for column in columns]
    return Table(
        "",
        ["Method", "Setting"][:kept] + [column.name for column in columns],
        [
            [*name[:kept], *(cell.text for cell in row)]
            for name, row in zip(names, cells, strict=True)
        ],
        [(title, len(list(same))) for title, same in itertools.groupby(headings)],
        names=kept,
    )


def _accuracy(place: Place, checkpoint: str, measure: str) -> Callable[[Line], Cell]:
    def cell(line: Line) -> Cell:
        values = line[place].percentages(checkpoint, measure) if place in line else []
        if not values:
            return Cell(MISSING)
        shown = [f"{value:.1f}" for value in mean_and_deviation(values) if not math.isnan(value)]
        if len(values) < len(line[place].outcomes):
            return Cell(" ± ".join(shown) + INCOMPLETE)
        return Cell(" ± ".join(shown), float(shown[0]))

    return cell


def _cost(places: Sequence[Place], of: Callable[[Group], list[float]]) -> Callable[[Line], Cell]:
    def cell(line: Line) -> Cell:
        groups = [line[place] for place in places if place in line]
        values = [value for group in groups for value in of(group)]
        if not values:
            return Cell(MISSING)
        mean = statistics.fmean(values)
        text = f"{mean:,.0f}" if mean >= 100 else f"{mean:.1f}"
        # A run that was stopped early is not a cheap one.
        if any(
            each.summary and each.summary["status"] != "finished" for g in groups for each in g.done
        ):
            return Cell(text + INCOMPLETE)
        return Cell(text, -float(text.replace(",", "")))

    return cell


def _caption(results: Results, checkpoint: str, table: Table) -> str:
    study, tasks = results.study, results.plan.unique_tasks
    examples = " or ".join(
        dict.fromkeys(f"{task.examples:,}" if task.examples else "all" for task in tasks)
    )
    data = ", ".join(dict.fromkeys(results.data_title(task.data) for task in tasks))
    models = ", ".join(dict.fromkeys(results.model_title(group.model) for group in results.groups))
    attacks = ", ".join(map(title_of, study.attacks or ATTACKS))
    norm = "L2" if tasks[0].norm == "l2" else "L∞"
    over = f"mean ± standard deviation over {count(len(study.seeds), 'seed')}"
    devices = " and ".join(dict.fromkeys(filter(None, (each.devices for each in results.outcomes))))
    chosen = f"chosen on {' or '.join(results.plan.selected_on)} images"
    sentences = [
        study.title.rstrip(".") if study.title != study.name else "",
        f"Accuracy (%) under {norm} attacks on {examples} test images of {data}, with {models}: "
        f"{over if len(study.seeds) > 1 else 'one seed'}",
        {
            "best": f"The epoch is the best, {chosen}",
            "averaged": "The weights are the final average",
        }.get(checkpoint, "The epoch is the last"),
        "+ counts what the attacks to its left broke too"
        * any("+ " in name for name in table.header),
        f"The worst case is over {attacks}" * ("worst_case" in results.every_measure),
        f"Time is without compilation and monitoring{', from the fork on' * bool(tasks[0].fork)}, "
        f"and memory is a step's peak{f', on {devices}' if devices else ''}",
        f"{INCOMPLETE} marks runs that are missing or were stopped early"
        * any(INCOMPLETE in text for row in table.rows for text in row[table.names :]),
        f"Changed from the study as defined: {'; '.join(results.plan.changes)}"
        * bool(results.plan.changes),
    ]
    return ". ".join(filter(None, sentences)) + "."


def _own_names(lines: dict[tuple[str, str], Line]) -> list[tuple[str, str]]:
    signs: list[Callable[[Group], bool]] = [
        lambda group: group.case.ours,
        lambda group: group.name.casefold().startswith("ours"),
        lambda group: is_users_own(group.case.method),
    ]
    found = ([n for n, line in lines.items() if any(map(sign, line.values()))] for sign in signs)
    return next(filter(None, found), [])


def _comparison(
    results: Results,
    checkpoint: str,
    lines: dict[tuple[str, str], Line],
    headings: dict[Place, str],
) -> Table | None:
    own = _own_names(lines)
    pairs = [(ours, other) for ours in own for other in lines if other not in own]
    if not pairs:
        return None
    measures = ["clean", results.measures[-1]]
    columns = [
        Column(headings[place], title_of(measure))
        for place, measure in itertools.product(headings, measures)
    ]
    cells = [
        [
            _difference(lines[ours].get(place), lines[other].get(place), checkpoint, measure)
            for place, measure in itertools.product(headings, measures)
        ]
        for ours, other in pairs
    ]
    names = [(" − ".join(", ".join(filter(None, name)) for name in pair), "") for pair in pairs]
    caption = (
        f"Differences in accuracy of the {checkpoint} model, in points: the mean over the seeds "
        f"that both rows finished, and Student's {CONFIDENCE:.0%} interval for those pairs, if "
        "there are two or more. It covers the seeds alone, and each comparison by itself."
    )
    title = f"Against each baseline, {checkpoint} model"
    return _assembled(names, columns, cells)._replace(title=title, caption=caption)


def _difference(ours: Group | None, other: Group | None, checkpoint: str, measure: str) -> Cell:
    first, second = (group.by_seed(checkpoint, measure) if group else {} for group in (ours, other))
    differences = [first[seed] - second[seed] for seed in first if seed in second]
    if not differences:
        return Cell(MISSING)
    mean, half = paired_interval(differences)
    interval = "" if math.isnan(half) else f" [{mean - half:+z.1f}, {mean + half:+z.1f}]"
    return Cell(f"{mean:+z.1f}{interval}".replace("-", "−"))
