"""A study's tables and notes, and their forms for a terminal and Markdown."""

import collections
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from co_jax._core.radii import format_epsilon
from co_jax.evaluation.names import ATTACKS, title_of
from co_jax.studies.plan import count
from co_jax.studies.results import (
    Group,
    Results,
    RunResult,
    is_pgd_alone,
    mean_and_deviation,
)
from co_jax.studies.study import RADIUS

MISSING = "–"


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class Sheet(NamedTuple):
    """All that is said of a study in words and numbers."""

    tables: Sequence[Table]
    warnings: Sequence[str]  # to be read before the numbers
    notes: Sequence[str]


def make_sheet(results: Results) -> Sheet:
    title = results.study.title + (" (changed; see the note)" if results.plan.changes else "")
    tables = [_table(title, list(_accuracy_rows(results)))]
    if results.study.axis and any(c.published_collapse is not None for c in results.study.cases):
        tables.append(_table("Largest value without a collapse", list(_limit_rows(results))))
    return Sheet(tables, list(_warnings(results)), list(_notes(results)))


def series(results: Results) -> dict[tuple[str, str], list[tuple[float, Group]]]:
    """The cases along the study's axis, by method and by what else they hold fixed."""
    found = collections.defaultdict(list)
    for group in results.groups:
        if results.study.axis == RADIUS:
            found[group.method, group.case.detail].append((group.epsilon, group))
        elif group.case.x is not None:
            found[group.method, f"ε = {format_epsilon(group.epsilon)}"].append(
                (group.case.x, group)
            )
    return {key: sorted(points, key=lambda point: point[0]) for key, points in found.items()}


def to_text(sheet: Sheet) -> str:
    blocks = []
    for table in sheet.tables:
        blocks.append(f"{table.title}\n{_laid_out(table, 'simple', one_line)}")
    notes = (
        textwrap.fill(note, 100, subsequent_indent="  ", break_long_words=False)
        for note in [*sheet.warnings, *sheet.notes]
    )
    return "\n\n".join([*blocks, "\n".join(notes)]) + "\n"


def to_markdown(sheet: Sheet) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word is no markup.
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))

    blocks: list[str] = []
    for table in sheet.tables:
        heading = f"{'###' if blocks else '##'} {escape(table.title)}"
        blocks += [heading, _laid_out(table, "github", escape)]
    notes = [f"- **{escape(text)}**" for text in sheet.warnings]
    notes += [f"- {escape(text)}" for text in sheet.notes]
    return "\n\n".join([*blocks, "\n".join(notes)]) + "\n"


def _laid_out(table: Table, style: str, escape: Callable[[str], str]) -> str:
    header, *rows = ([escape(cell) for cell in row] for row in [table.header, *table.rows])
    return tabulate(rows, header, style, disable_numparse=True)


def one_line(text: str) -> str:
    return " ".join(text.split())


def _table(title: str, rows: Sequence[dict[str, str]]) -> Table:
    """Leaves out the columns that are empty."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] for name in header] for row in rows])


def _spread(values: Sequence[float], digits: int = 2) -> str:
    mean, deviation = mean_and_deviation(values)
    shown = [f"{value:.{digits}f}" for value in (mean, deviation) if not math.isnan(value)]
    return " ± ".join(shown) or MISSING


def _accuracy_rows(results: Results) -> Iterator[dict[str, str]]:
    for group in results.groups:
        case = group.case
        for index, checkpoint in enumerate(results.study.checkpoints):
            published = case.published.get(checkpoint, {})
            is_rescaled = case.epsilon not in (None, group.epsilon)
            once = {
                "Training (s)": _spread(group.seconds(), 1) if results.study.ranked else "",
                "Guard's cost": _spread(costs) if (costs := group.guard_costs()) else "",
                "Outcome": _outcomes(group),
                "Paper: collapsed": {True: "yes", False: "no", None: ""}[case.published_collapse],
                "Runs": _states(group),
            }
            yield {
                "Method": group.method,
                "ε": format_epsilon(group.epsilon),
                "Setting": case.detail,
                "Model": checkpoint,
                **{
                    title_of(m): _spread(group.percentages(checkpoint, m)) for m in results.measures
                },
                "Unscaled ε": format_epsilon(case.epsilon or 0) if is_rescaled else "",
                "Paper: clean": published.get("clean", "").replace("±", " ± "),
                "Paper: PGD-50-10": published.get("pgd_50_10", "").replace("±", " ± "),
                **(dict.fromkeys(once, "") if index else once),
            }


def _outcomes(group: Group) -> str:
    """One word if the seeds agree. Otherwise it names those that were not plainly robust."""
    fates = {outcome.task.seed: _fate(outcome) for outcome in group.judged}
    if len(set(fates.values())) < 2:
        return next(iter(fates.values()), MISSING)
    listed = [f"seed {seed} {fate}" for seed, fate in fates.items() if fate != "robust"]
    return ", ".join(listed + ["others robust"] * (len(listed) < len(fates)))


def _fate(outcome: RunResult) -> str:
    assert outcome.fate and outcome.summary
    episodes = outcome.summary["episodes"]
    if outcome.summary["status"] == "stopped_by_guard":
        return f"stopped by the guard in epoch {outcome.summary['epoch']}"
    if outcome.fate == "collapsed":
        return f"collapsed in epoch {outcome.collapse_epoch}"
    if outcome.fate == "robust" and episodes:
        return f"robust after a collapse in epoch {episodes[-1]['collapse_epoch']}"
    return outcome.fate.replace("_", " ")


def _states(group: Group) -> str:
    failed = [f"seed {each.task.seed} FAILED" for each in group.outcomes if each.state == "failed"]
    return ", ".join([f"{len(group.done)} of {len(group.outcomes)}", *failed])


def _limit_rows(results: Results) -> Iterator[dict[str, str]]:
    is_radius = results.study.axis == RADIUS
    for (method, fixed), points in series(results).items():
        ours, paper = [], []
        for _, group in points:
            case, collapsed = group.case, any(each.is_overfit for each in group.outcomes)
            is_known = collapsed or len(group.judged) == len(group.outcomes)
            label = format_epsilon(group.epsilon) if is_radius else case.detail
            # A model with no robustness to lose speaks neither for a collapse nor against one.
            if collapsed or not is_known or _is_robust(group):
                ours.append((label, collapsed if is_known else None))
            label = format_epsilon(case.epsilon or 0) if is_radius else case.detail
            paper.append((label, case.published_collapse))
        yield {
            "Method": method,
            "At": fixed,
            "Ours": _limit(ours) or "not known yet",
            "Paper, on these rows": _limit(paper) or MISSING,
        }


def _is_robust(group: Group) -> bool:
    return all(outcome.fate == "robust" for outcome in group.judged)


def _limit(points: Sequence[tuple[str, bool | None]]) -> str | None:
    """The last value before the first collapse; None if that hangs on one that is not known."""
    last = "none"
    for label, collapsed in points:
        if collapsed is not False:
            return last if collapsed else None
        last = label
    return f"{last} or more" if points else last


def _warnings(results: Results) -> Iterator[str]:
    if results.plan.changes:
        yield (
            f"Scaled down or changed from the study as defined: {'; '.join(results.plan.changes)}."
            + " The paper's figures are for its own setting." * bool(results.study.findings)
        )
    outcomes = results.outcomes
    done = sum(outcome.state == "done" for outcome in outcomes)
    if done < len(outcomes):
        yield (
            f"Incomplete: {done} of {count(len(outcomes), 'run')} done. Means are over those "
            "alone. The same sweep command does the rest, and tries failed runs again."
        )
    for outcome in outcomes:
        if outcome.state == "failed":
            yield f"FAILED: {outcome.task.run}: {outcome.error}"
    for outcome in outcomes:
        for epoch in outcome.edited_after_epochs:
            yield f"{outcome.task.run} took up edited code of yours after epoch {epoch}."
    for outcome in outcomes:
        signs = {sign for each in outcome.evaluations.values() for sign in each.warnings}
        if signs:
            listed = ", ".join(sorted(signs)).replace("_", " ")
            yield f"The evaluation of {outcome.task.run} warns of: {listed}."


def _notes(results: Results) -> Iterator[str]:
    study, tasks = results.study, results.plan.unique_tasks

    def listed(name: str) -> str:
        return ", ".join(dict.fromkeys(Path(str(getattr(task, name))).name for task in tasks))

    over = "mean ± sample standard deviation over seeds" if len(study.seeds) > 1 else "only seed"
    yield (
        f"Accuracy in percent on {listed('examples')} test images: {over} {listed('seed')}. "
        f"Recipe {study.recipe}, data {listed('data')}, model {listed('model')}, "
        f"epochs {listed('epochs')}."
    )
    if tasks[0].norm == "l2":
        yield "Radii are in L2, in training and in evaluation."
    if "best" in study.checkpoints:
        is_optimistic = "test" in results.plan.selected_on
        yield (
            f"The best epoch is chosen by the monitor on {' or '.join(results.plan.selected_on)} "
            "images"
            + (", as in the paper, so its accuracy is optimistic." if is_optimistic else ".")
        )
    if is_pgd_alone(study.attacks):
        yield "The attack is PGD-50-10 alone, as in the paper. It can overstate robustness."
    else:
        names = ", ".join(title_of(name) for name in study.attacks or ATTACKS)
        is_single = "worst_case" not in results.measures
        yield (
            f"The attack is {names} alone."
            if is_single
            else f"The worst case counts the images that withstand all of: {names}."
        )
    if any(task.stop_on_collapse for task in tasks):
        yield "Unguarded runs lost to a collapse are stopped early; their last model is final."
    if any(group.guard_costs() for group in results.groups):
        yield "A guard's cost is in passes through the network, over the unguarded method's."
    yield from study.notes
    yield from (f"The paper: {finding}" for finding in study.findings)
