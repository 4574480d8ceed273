"""A sweep from its study to its results, whoever carries out the runs."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from co_jax.plots import notebook
from co_jax.studies import running
from co_jax.studies.changes import departures
from co_jax.studies.choosing import Chosen
from co_jax.studies.folder import Folder
from co_jax.studies.plan import Plan, PlannedRun, count
from co_jax.studies.report import figures, layout, tables
from co_jax.studies.report.folder_files import write_results
from co_jax.studies.results import Results, read_results
from co_jax.terminal import say


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """What a sweep came to. It prints as its table.

    Attributes:
        report: The path of `report.html`, beside which are the tables, figures and runs.
    """

    results: Results
    report: Path

    def rows(self) -> list[dict[str, object]]:
        """The rows of `results.csv`, one for each run and checkpoint."""
        return list(self.results.rows())

    @property
    def failures(self) -> dict[str, str | None]:
        """By the run's name, why it failed."""
        failed = (each for each in self.results.outcomes if each.state == "failed")
        return {each.task.run: each.error for each in failed}

    def __repr__(self) -> str:
        return layout.to_text(tables.make_sheet(self.results))

    def _repr_html_(self) -> str:
        sheet = tables.make_sheet(self.results)
        chart = figures.sweep_chart if self.results.study.axis else figures.accuracy_chart
        return notebook.display(
            sheet.tables[0].title,
            [[table.flat_header, *table.rows] for table in [*sheet.tables, *sheet.printed]],
            [*sheet.warnings, *sheet.notes],
            (lambda: chart(self.results).figure)
            if any(g.done for g in self.results.groups)
            else None,
        )


def carry_out(
    folder: Folder,
    plan: Plan,
    execute: Callable[[list[PlannedRun]], None],
    load: running.Load,
    edited_code: str | None,
    chosen: Chosen,
) -> Sweep:
    """Checks what is left to do, has `execute` do it, and writes the tables."""
    plan = running.bind(folder, plan, load, edited_code)
    if chosen.is_defined_elsewhere:
        changes = departures(chosen.study, chosen.choices, plan, load(plan.tasks[0][0].data))
        plan = dataclasses.replace(plan, changes=[*changes, *chosen.for_rows])
    tasks = running.pending(folder, plan)
    running.check(tasks, load)
    say(f"{plan.study.title}: {count(len(plan.unique_tasks), 'run')}, {len(tasks)} to do.")
    folder.save(plan)
    execute(tasks)
    report = write_results(folder, tell=say)
    return Sweep(read_results(folder, plan), report)
