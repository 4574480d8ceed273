"""A study's full tables, and the notes that go with them."""

import collections
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from co_jax.evaluation.names import ATTACKS, title_of
from co_jax.radii import format_epsilon, norm_suffix
from co_jax.studies.plan import count
from co_jax.studies.report.layout import MISSING, Sheet, Table
from co_jax.studies.report.printed import (
    SEVERAL_SETTINGS,
    WARNED,
    explain_tuning,
    explain_warnings,
    in_words,
    label_of,
    printed_tables,
)
from co_jax.studies.results import (
    Group,
    Results,
    RunResult,
    is_pgd_alone,
    mean_and_deviation,
)
from co_jax.studies.study import RADIUS, Case, described


def make_sheet(results: Results) -> Sheet:
    title = results.study.title + (" (changed; see the note)" if results.plan.changes else "")
    tables = [_table(title, list(_accuracy_rows(results)))]
    if results.study.axis and any(c.published_collapse is not None for c in results.study.cases):
        tables.append(_table("Largest value without a collapse", list(_limit_rows(results))))
    if results.trials:
        tables.append(_table("Candidates, on held-out images", list(_candidate_rows(results))))
    return Sheet(
        tables,
        list(_warnings(results)),
        [*_particulars(results), *_notes(results)],
        [*printed_tables(results)],
    )


def series(results: Results) -> dict[tuple[str, str], list[tuple[float, Group]]]:
    """The cases along the study's axis, by method and by what else they hold fixed."""
    found = collections.defaultdict(list)
    pairs = {(group.title, group.case.detail) for group in results.groups}
    # Settings that all methods share get a panel each. Others are lines of one panel.
    are_shared = len(pairs) == math.prod(len({*each}) for each in zip(*pairs, strict=True))
    for group in results.groups:
        if results.study.axis == RADIUS:
            key = group.title, group.case.detail
            found[key if are_shared else (", ".join(filter(None, key)), "")].append(
                (group.epsilon, group)
            )
        elif group.case.x is not None:
            found[group.title, f"ε = {format_epsilon(group.epsilon)}"].append((group.case.x, group))
    return {key: sorted(points, key=lambda point: point[0]) for key, points in found.items()}


def _table(title: str, rows: Sequence[dict[str, str]]) -> Table:
    """Leaves out the columns that are empty."""
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    return Table(title, header, [[row[name] for name in header] for row in rows])


def _spread(values: Sequence[float], digits: int = 2) -> str:
    mean, deviation = mean_and_deviation(values)
    shown = [f"{value:.{digits}f}" for value in (mean, deviation) if not math.isnan(value)]
    return " ± ".join(shown) or MISSING


def _accuracy_rows(results: Results) -> Iterator[dict[str, str]]:
    every = (figures for case in results.study.cases for figures in case.published.values())
    measures = dict.fromkeys(["clean", *(measure for figures in every for measure in figures)])
    for group in results.groups:
        case = group.case
        for index, checkpoint in enumerate(results.study.checkpoints):
            published = case.published.get(checkpoint, {})
            mark = WARNED * bool(group.warnings(checkpoint))
            is_rescaled = case.epsilon not in (None, group.epsilon)
            once = {
                "Training (s)": _spread(group.seconds(), 1) if results.study.ranked else "",
                "PFLOP": f"{statistics.fmean(pf):.3g}" if (pf := group.petaflops()) else "",
                "Guard's cost": _spread(costs) if (costs := group.guard_costs()) else "",
                "Outcome": _outcomes(group),
                "Paper: collapsed": {True: "yes", False: "no", None: ""}[case.published_collapse],
                "Runs": _states(group),
            }
            yield {
                "Method": group.title,
                "ε": format_epsilon(group.epsilon),
                "Setting": case.detail,
                "Model": checkpoint,
                **{
                    title_of(m): _spread(group.percentages(checkpoint, m)) + mark
                    for m in results.measures
                },
                "Unscaled ε": format_epsilon(case.epsilon or 0) if is_rescaled else "",
                **{
                    f"Paper: {title_of(m).replace('Clean', 'clean')}": published.get(m, "").replace(
                        "±", " ± "
                    )
                    for m in measures
                },
                **(dict.fromkeys(once, "") if index else once),
            }


def _outcomes(group: Group) -> str:
    """One word if the seeds agree. Otherwise it names those that were not plainly robust."""
    fates = {outcome.task.settings["seed"]: _fate(outcome) for outcome in group.judged}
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
    failed = [
        f"seed {each.task.settings['seed']} FAILED"
        for each in group.outcomes
        if each.state == "failed"
    ]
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


def _is_published(case: Case) -> bool:
    return bool(case.published) or case.published_collapse is not None


def _candidate_rows(results: Results) -> Iterator[dict[str, str]]:
    for group, tuning in ((each, each.tuning) for each in results.groups if each.tuning):
        for index, trial in enumerate(tuning.trials):
            found = tuning.result(index) if trial.state == "done" else None
            mark = WARNED * any(trial.warnings.values())
            yield {
                "Row": label_of(results, group),
                "Candidate": described(tuning.grid[index]),
                "Images": f"{found.examples:,}" if found else "",
                "Clean": f"{100 * found.accuracy['clean']:.2f}" if found else "",
                "Worst case": f"{100 * found.worst_case:.2f}{mark}" if found else trial.state,
                "Chosen": "yes" * (index == tuning.winner),
            }


def _warned_rows(results: Results) -> Iterator[str]:
    found = collections.defaultdict(list)
    for group in results.groups:
        for name in group.warnings():
            found[name].append(label_of(results, group))
    for name, rows in sorted(found.items()):
        is_every = len(rows) == len(results.groups) > 1
        yield f"Warning, {in_words(name)}: {'every row' if is_every else '; '.join(rows)}."


def _warnings(results: Results) -> Iterator[str]:
    """One of each kind, however many runs it concerns. The notes name those."""
    if results.plan.changes:
        yield (
            f"Scaled down or changed from the study as defined: {'; '.join(results.plan.changes)}."
            + " The paper's figures are for its own setting."
            * any(map(_is_published, results.study.cases))
        )
    outcomes = results.outcomes
    done = sum(outcome.state == "done" for outcome in outcomes)
    failed = sum(outcome.state == "failed" for outcome in outcomes)
    if done < len(outcomes):
        yield (
            f"Incomplete: {done} of {count(len(outcomes), 'run')} done"
            f"{f', and {failed} FAILED' * bool(failed)}. Means are over those that are done. The "
            "same sweep command does the rest, and tries failed runs again."
        )
    if warned := explain_warnings(results.groups):
        yield warned


def _particulars(results: Results) -> Iterator[str]:
    for outcome in [*results.trials, *results.outcomes]:
        if outcome.state == "failed":
            yield f"FAILED: {outcome.task.run}: {outcome.failure}"
        for epoch in outcome.edited_after_epochs:
            yield f"{outcome.task.run} took up edited code of yours after epoch {epoch}."
    yield from _warned_rows(results)


def _notes(results: Results) -> Iterator[str]:
    study, tasks = results.study, results.plan.unique_tasks

    def listed(name: str) -> str:
        every = ({**task.settings, **task.sources, "examples": task.examples} for task in tasks)
        return ", ".join(dict.fromkeys(Path(str(each[name])).name for each in every))

    over = "mean ± sample standard deviation over seeds" if len(study.seeds) > 1 else "only seed"
    yield (
        f"Accuracy in percent on {listed('examples')} test images: {over} {listed('seed')}. "
        f"Recipe {listed('recipe')}, data {listed('data')}, model {listed('model')}, "
        f"epochs {listed('epochs')}."
    )
    if tasks[0].sources["fork"]:
        yield f"Every run goes on from {listed('fork')}, and is timed and judged from there."
    if any(task.sources["weights"] for task in tasks):
        yield f"First weights: {listed('weights')}."
    if in_norm := norm_suffix(tasks[0].settings["norm"]):
        yield f"Radii are{in_norm}, in training and in evaluation."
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
    yield from filter(None, [explain_tuning(results, results.groups)])
    if any(map(results.is_one_of_several_settings, results.groups)):
        yield SEVERAL_SETTINGS
    if any(task.settings["stop_on_collapse"] for task in tasks):
        yield "Unguarded runs lost to a collapse are stopped early; their last model is final."
    if any(group.guard_costs() for group in results.groups):
        yield "A guard's cost is in passes through the network, over the unguarded method's."
    yield from study.notes
    yield from (f"The paper: {finding}" for finding in study.findings)
