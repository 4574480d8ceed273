"""The tables that a paper prints: methods as rows, and radii or data sets as columns."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from co_jax.evaluation.names import ATTACKS, is_standalone, title_of
from co_jax.norms import NORMS
from co_jax.options.user_code import is_users_own
from co_jax.radii import format_epsilon
from co_jax.studies.plan import count
from co_jax.studies.report.layout import MISSING, Table
from co_jax.studies.results import Group, Results, Tuning, mean_and_deviation

MOST_COLUMNS = 12  # of accuracies; further radii go in another table
CONFIDENCE = 0.95
FEWEST_PAIRS = 3  # with two, the interval is 13 times as wide as their gap
INCOMPLETE, WARNED = "†", "‡"
SEVERAL_SETTINGS = (
    "Among settings of one method, none is marked or ranked by accuracy, as that would choose on "
    "the test images."
)
Place = tuple[str, float]  # the data and the radius
Line = dict[Place, Group]  # a row's


class Cell(NamedTuple):
    text: str
    score: float | None = None  # as shown, and higher is better; None if it does not compete
    may_be_marked: bool = True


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
    for group in results.groups:
        lines.setdefault((group.title, group.setting), {})[group.data, group.epsilon] = group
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
            readers.append(_accuracy(results, place, checkpoint, measure))
        columns += [Column("Training", "Time (s)"), Column("Training", "Memory (MiB)")]
        readers += [_cost(places, Group.seconds), _cost(places, Group.mebibytes)]
    cells = [[read(line) for read in readers] for line in lines.values()]
    table = _assembled(list(lines), columns, cells)
    bold = {
        (row, table.names + index)
        for index, column in enumerate(zip(*cells, strict=True))
        for row in _best_rows(column)
    }
    title = f"Methods side by side, {checkpoint} model"
    caption, groups = _caption(results, checkpoint, table), _groups(lines, headings)
    caption += f" {SEVERAL_SETTINGS}" * any(map(results.is_one_of_several_settings, groups))
    caption += _cautions(results, checkpoint, groups, table)
    return table._replace(title=title, bold=bold, caption=caption)


def _groups(lines: dict[tuple[str, str], Line], places: Collection[Place]) -> list[Group]:
    return [line[place] for line in lines.values() for place in places if place in line]


def _best_rows(column: Sequence[Cell]) -> list[int]:
    """None if the best may not be marked, as the mark would pass to a worse one."""
    scores = {cell.score for cell in column if cell.score is not None}
    best = [row for row, cell in enumerate(column) if len(scores) > 1 and cell.score == max(scores)]
    return best if all(column[row].may_be_marked for row in best) else []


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


def _accuracy(
    results: Results, place: Place, checkpoint: str, measure: str
) -> Callable[[Line], Cell]:
    def cell(line: Line) -> Cell:
        values = line[place].percentages(checkpoint, measure) if place in line else []
        if not values:
            return Cell(MISSING)
        shown = [f"{value:.1f}" for value in mean_and_deviation(values) if not math.isnan(value)]
        marks = _marks([line[place]], checkpoint)
        score = None if INCOMPLETE in marks else float(shown[0])
        may_be_marked = not (marks or results.is_one_of_several_settings(line[place]))
        return Cell(" ± ".join(shown) + marks, score, may_be_marked)

    return cell


def _marks(groups: Sequence[Group], checkpoint: str) -> str:
    is_incomplete = any(len(group.done) < len(group.outcomes) for group in groups)
    return INCOMPLETE * is_incomplete + WARNED * any(g.warnings(checkpoint) for g in groups)


def in_words(name: str) -> str:
    return name.replace("_", " ").replace("pgd", "PGD").replace("nan ", "NaN ")


def explain_warnings(groups: Sequence[Group], checkpoint: str | None = None) -> str:
    """Empty if there are none."""
    names = {name for group in groups for name in group.warnings(checkpoint)}
    listed = ", ".join(map(in_words, sorted(names)))
    return listed and f"{WARNED} marks accuracies that come with a warning: {listed}."


def explain_tuning(results: Results, groups: Sequence[Group]) -> str:
    """What each tuned row chose, and from what. Empty if there is none."""

    def choices(tuning: Tuning) -> Iterator[str]:
        for path in dict.fromkeys(path for given in tuning.grid for path in given):
            tried = ", ".join(dict.fromkeys(each[path] for each in tuning.grid if path in each))
            chosen = "open" if tuning.winner is None else tuning.grid[tuning.winner].get(path)
            yield f"{path} = {chosen} (of {tried})"

    rows = "; ".join(
        f"{label_of(results, g)}: {', '.join(choices(g.tuning))}" for g in groups if g.tuning
    )
    return rows and (
        f"Tuned by the worst case of seed {results.study.seeds[0]}'s {results.study.checkpoints[0]}"
        f" model on held-out training images, and only the choice was tested. {rows}."
    )


def label_of(results: Results, group: Group, with_radius: bool = True) -> str:
    radii_differ = with_radius and len({each.epsilon for each in results.groups}) > 1
    radius = f"ε = {format_epsilon(group.epsilon)}" if radii_differ else ""
    return ", ".join(filter(None, [group.title, group.case.detail, radius]))


def _cautions(results: Results, checkpoint: str, groups: Sequence[Group], table: Table) -> str:
    """The end of a caption, as a table goes into a paper without the study's warnings."""
    sentences = [
        explain_tuning(results, groups),
        f"{INCOMPLETE} marks runs that are missing or were stopped early."
        * any(INCOMPLETE in text for row in table.rows for text in row[table.names :]),
        explain_warnings(groups, checkpoint),
        f"Changed from the study as defined: {'; '.join(results.plan.changes)}."
        * bool(results.plan.changes),
    ]
    return "".join(f" {sentence}" for sentence in sentences if sentence)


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
    data = ", ".join(dict.fromkeys(results.data_title(task.settings["data"]) for task in tasks))
    models = ", ".join(dict.fromkeys(results.model_title(group.model) for group in results.groups))
    attacks = ", ".join(map(title_of, study.attacks or ATTACKS))
    norm = NORMS[tasks[0].settings["norm"]].title
    over = f"mean ± standard deviation over {count(len(study.seeds), 'seed')}"
    devices = " and ".join(dict.fromkeys(filter(None, (each.devices for each in results.outcomes))))
    chosen = f"chosen on {' or '.join(results.plan.selected_on)} images"
    is_fork = bool(tasks[0].sources["fork"])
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
        f"Time is without compilation and monitoring{', from the fork on' * is_fork}, "
        f"and memory is a step's peak{f', on {devices}' if devices else ''}",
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
        f"there are {FEWEST_PAIRS} or more and they differ. It covers the seeds alone, and each "
        "comparison by itself."
    )
    table = _assembled(names, columns, cells)
    caption += _cautions(results, checkpoint, _groups(lines, headings), table)
    return table._replace(title=f"Against each baseline, {checkpoint} model", caption=caption)


def _difference(ours: Group | None, other: Group | None, checkpoint: str, measure: str) -> Cell:
    if ours is None or other is None:
        return Cell(MISSING)
    first, second = (group.by_seed(checkpoint, measure) for group in (ours, other))
    differences = [first[seed] - second[seed] for seed in first if seed in second]
    if not differences:
        return Cell(MISSING)
    mean, half = paired_interval(differences)
    text = f"{mean:+z.1f}"
    # Seeds that agree to the digit shown do so by luck, on few images, and prove no certainty.
    if len(differences) >= FEWEST_PAIRS and half > 0.05:
        text += f" [{max(mean - half, -100):+z.1f}, {min(mean + half, 100):+z.1f}]"
    return Cell(text.replace("-", "−") + _marks([ours, other], checkpoint))
