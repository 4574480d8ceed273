"""What a sweep came to."""

import dataclasses
import html
from pathlib import Path

from co_jax.plots import notebook
from co_jax.radii import format_epsilon
from co_jax.studies.plan import count
from co_jax.studies.report import figures, layout, tables
from co_jax.studies.results import Results
from co_jax.studies.study import CHOSEN_BY_NAME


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
        every = [*self.results.trials, *self.results.outcomes]
        return {each.task.run: each.error for each in every if each.state == "failed"}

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


class DryRun(Sweep):
    """It prints as the list of its runs."""

    @property
    def summary(self) -> str:
        tasks = self.results.plan.unique_tasks
        models, data = (
            " and ".join(dict.fromkeys(task.sources[name] for task in tasks))
            for name in ("model", "data")
        )
        trials = self.results.trials
        first = f"{count(len(trials), 'candidate')}, and then " * bool(trials)
        return f"{first}{count(len(tasks), 'run')} with {models} on {data}."

    def __repr__(self) -> str:
        planned = {task.key: place for place, task in enumerate(self.results.plan.unique_tasks)}
        decided = sorted(self.results.decided, key=lambda outcome: planned[outcome.task.key])
        outcomes = [*self.results.trials, *decided]
        varied = [n for n in CHOSEN_BY_NAME if len({o.task.sources[n] for o in outcomes}) > 1]
        lines = []
        for task, state in ((outcome.task, outcome.state) for outcome in outcomes):
            config, path = task.config, self.report.parent / "runs" / task.run
            words = [config.method_name, f"epsilon={format_epsilon(config.epsilon)}"]
            words += [f"seed={config.seed}", f"epochs={config.epochs}", *task.overrides]
            words += [f"{name}={task.sources[name]}" for name in varied]
            words += ["(candidate)"] * (task.protocol.split != "test")
            lines.append(f"{state:10}  {' '.join(words)}  {path}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
