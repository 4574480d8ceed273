"""What each run of a study has come to. It is read from the runs' own folders, and runs no code."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, Literal

from co_jax.collapse import Detector, Outcome
from co_jax.errors import UserError
from co_jax.evaluation.names import ATTACKS, expanded, in_order, is_standalone
from co_jax.evaluation.results import Evaluation
from co_jax.metrics import Estimate, robust_accuracy, with_sample
from co_jax.options.presets import AFTER_AUTHORS, METHOD_TITLES, METHODS
from co_jax.options.user_code import OBJECT_PREFIX
from co_jax.runs.evaluations import SavedEvaluation, load_evaluations
from co_jax.runs.formats import changed_traces
from co_jax.runs.history import Row, Summary
from co_jax.runs.run import CONFIG, Run
from co_jax.settings import TYPE_KEY
from co_jax.studies.folder import Folder
from co_jax.studies.plan import Plan, PlannedRun
from co_jax.studies.study import CHOSEN_BY_NAME, PGD_ALONE, RADIUS, Case, Grid, Study

DATA_TITLES = {
    "mnist": "MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "svhn": "SVHN",
    "tiny_imagenet": "Tiny-ImageNet",
}
Stage = Literal["waiting", "unfinished", "failed", "done"]
BROKEN: Final = "broken_by_evaluation"


@dataclass
class RunResult:
    task: PlannedRun
    state: Stage = "waiting"
    error: str | None = None
    traceback: Path | None = None  # of the error, within the sweep's folder
    metrics: Sequence[Row] = ()
    summary: Summary | None = None  # once it is trained
    evaluations: dict[str, Evaluation] = field(default_factory=dict)  # by checkpoint
    made_by: str | None = None  # the version of co_jax, and digests of the user's own code
    edited_after_epochs: Sequence[int] = ()
    devices: str | None = None  # that it began on
    method_classes: tuple[str, ...] = ()  # of the method and its parts

    @property
    def failure(self) -> str:
        where = f" (traceback in the sweep's {self.traceback})" if self.traceback else ""
        return f"{self.error}{where}"

    @property
    def fate(self) -> Outcome | Literal["broken_by_evaluation"] | None:
        """The monitor's outcome, unless an evaluation refutes it."""
        if any(BROKEN in names for names in self.warnings.values()):
            return BROKEN
        return self.summary["outcome"] if self.summary else None

    @property
    def verdict(self) -> str:
        if self.fate == BROKEN:
            worst = min(each.worst_case for each in self.evaluations.values())
            return f"Broken by evaluation: it leaves {worst:.1%}, which the monitor did not see."
        return self.summary["verdict"] if self.summary else ""

    @functools.cached_property
    def warnings(self) -> dict[str, list[str]]:
        """By checkpoint, the names of what a reader of its accuracies must know."""
        edited = ["edited_code"] * bool(self.edited_after_epochs)
        return {
            checkpoint: [*[BROKEN] * self._is_broken(result), *result.warnings, *edited]
            for checkpoint, result in self.evaluations.items()
        }

    def _is_broken(self, result: Evaluation) -> bool:
        """Robust to the monitor, yet down to chance, or clearly under half of its figure."""
        if not self.summary or self.summary["outcome"] != "robust":
            return False
        last = with_sample(self.metrics)[-1]
        half = Estimate.on(last["monitored_images"], robust_accuracy(last) or 0).halved()
        worst = Estimate.on(result.examples, result.worst_case)
        return worst.value <= last["chance"] or half.is_clearly_above(worst)

    @property
    def is_overfit(self) -> bool:
        """It collapsed, or knew only its own attack from the start, which papers call the same."""
        is_only_own = self.fate == "never_robust" and Detector(self.metrics).is_lost(patience=0)
        return self.fate == "collapsed" or is_only_own

    @property
    def collapse_epoch(self) -> int | None:
        return self.summary["collapse_epoch"] if self.summary else None


@dataclass(frozen=True)
class Tuning:
    """A row's candidates, each trained with the first seed and judged on the held-out images."""

    grid: Grid
    trials: Sequence[RunResult]

    @property
    def winner(self) -> int | None:
        """The first with the highest worst case, once all are done or have failed."""
        if any(trial.state not in ("done", "failed") for trial in self.trials):
            return None
        done = (index for index, trial in enumerate(self.trials) if trial.state == "done")
        return max(done, key=lambda index: self.result(index).worst_case, default=None)

    def result(self, index: int) -> Evaluation:
        return next(iter(self.trials[index].evaluations.values()))


@dataclass(frozen=True)
class Group:
    """The seeds of one case."""

    case: Case
    outcomes: Sequence[RunResult]
    setting: str = ""  # what tells its row from others of its method, where data sets are columns
    tuning: Tuning | None = None

    @property
    def data(self) -> str:
        return self.outcomes[0].task.settings["data"]

    @property
    def model(self) -> str:
        return self.outcomes[0].task.sources["model"].removeprefix(OBJECT_PREFIX)

    @property
    def epsilon(self) -> float:
        return self.outcomes[0].task.settings["epsilon"]

    @property
    def name(self) -> str:
        return self.case.label or self.case.method.removeprefix(OBJECT_PREFIX)

    @property
    def title(self) -> str:
        """As a paper would print it."""
        title = self.case.label or METHOD_TITLES.get(self.name, self.name)
        return (
            f"{title} (after {AFTER_AUTHORS[self.name]})" if self.name in AFTER_AUTHORS else title
        )

    def has_method_of(self, other: "Group") -> bool:
        """But for its settings. Presets are known by name, and the user's own by their classes."""
        names = {self.case.method, other.case.method}
        ours, theirs = ({each.method_classes for each in g.trained} - {()} for g in (self, other))
        return len(names) == 1 or (bool(ours & theirs) and not names <= METHODS.keys())

    def warnings(self, checkpoint: str | None = None) -> list[str]:
        """Of any seed; and of any checkpoint, unless one is named."""
        asked = [checkpoint] if checkpoint else self.outcomes[0].task.protocol.checkpoints
        return sorted({name for run in self.done for each in asked for name in run.warnings[each]})

    @property
    def trained(self) -> list[RunResult]:
        return [outcome for outcome in self.outcomes if outcome.summary]

    @property
    def judged(self) -> list[RunResult]:
        return [outcome for outcome in self.outcomes if outcome.fate]

    @property
    def done(self) -> list[RunResult]:
        return [outcome for outcome in self.outcomes if outcome.state == "done"]

    def percentages(self, checkpoint: str, measure: str) -> list[float]:
        return list(self.by_seed(checkpoint, measure).values())

    def by_seed(self, checkpoint: str, measure: str) -> dict[int, float]:
        found = {
            each.task.settings["seed"]: each.evaluations[checkpoint].accuracy for each in self.done
        }
        return {seed: 100 * each[measure] for seed, each in found.items() if measure in each}

    def mebibytes(self) -> list[float]:
        peaks = (each.summary["peak_memory_bytes"] for each in self.done if each.summary)
        return [peak / 2**20 for peak in peaks if peak]

    def guard_costs(self) -> list[float]:
        guards = (each.summary["guard"] for each in self.done if each.summary)
        return [guard["cost"] for guard in guards if guard and guard["cost"] is not None]

    def petaflops(self) -> list[float]:
        counts = (each.summary.get("training_flops") for each in self.done if each.summary)
        return [flops / 1e15 for flops in counts if flops]

    def seconds(self) -> list[float]:
        return [each.summary["training_seconds"] for each in self.done if each.summary]


@dataclass(frozen=True)
class Results:
    plan: Plan
    groups: Sequence[Group]

    @property
    def study(self) -> Study:
        return self.plan.study

    @property
    def outcomes(self) -> list[RunResult]:
        every = (outcome for group in self.groups for outcome in group.outcomes)
        return list({outcome.task.key: outcome for outcome in every}.values())

    @property
    def trials(self) -> list[RunResult]:
        every = (trial for g in self.groups if g.tuning for trial in g.tuning.trials)
        return list({trial.task.key: trial for trial in every}.values())

    @property
    def decided(self) -> list[RunResult]:
        """The outcomes of all rows but those that wait for a winner."""
        groups = [g for g in self.groups if not g.tuning or g.tuning.winner is not None]
        return replace(self, groups=groups).outcomes

    @property
    def measures(self) -> list[str]:
        """Each figure that is an attack's own, and their worst case. The last is the lowest."""
        attacks = self.study.attacks
        own = [*filter(is_standalone, attacks or PGD_ALONE)]
        return ["clean", *own, *([] if attacks and [*attacks] == own[:1] else ["worst_case"])]

    @property
    def every_measure(self) -> list[str]:
        """Also the attacks that follow others. The last of those leaves the worst case."""
        names = list(in_order(self.study.attacks or ATTACKS))
        if len(names) == 1:
            return ["clean", *names]
        return ["clean", *(names if is_standalone(names[-1]) else names[:-1]), "worst_case"]

    def is_one_of_several_settings(self, group: Group) -> bool:
        """Then to mark it as the best would choose a setting on the test images."""
        return any(
            (other.epsilon, other.data) == (group.epsilon, group.data)
            and group.has_method_of(other)
            for other in self.groups
            if other is not group
        )

    @property
    def is_ranked(self) -> bool:
        return self.study.ranked and not any(map(self.is_one_of_several_settings, self.groups))

    def data_title(self, data: str) -> str:
        name = _shortened(data, {group.data for group in self.groups})
        return DATA_TITLES.get(name, name)

    def model_title(self, model: str) -> str:
        return _shortened(model, {group.model for group in self.groups})

    def rows(self) -> Iterator[dict[str, Any]]:
        """A row per run and checkpoint. A run that is not done has its rows, with no accuracies."""
        for group in self.groups:
            for outcome in group.outcomes:
                yield from (self._row(group, outcome, name) for name in self.study.checkpoints)

    def _row(self, group: Group, outcome: RunResult, checkpoint: str) -> dict[str, Any]:
        task = outcome.task
        summary: Mapping[str, Any] = outcome.summary or {}
        guard = summary.get("guard")
        accuracy = outcome.evaluations[checkpoint].accuracy if outcome.state == "done" else {}
        return {
            "study": self.study.name,
            "method": group.name,
            "epsilon": task.settings["epsilon"],
            "norm": task.settings["norm"],
            "seed": task.settings["seed"],
            "checkpoint": checkpoint,
            **{measure: accuracy.get(measure) for measure in [*self.measures, *self.every_measure]},
            **group.case.settings,
            "epoch": summary.get("best_epoch" if checkpoint == "best" else "epoch"),
            "outcome": outcome.fate,
            "collapse_epoch": outcome.collapse_epoch,
            "warnings": " ".join(outcome.warnings.get(checkpoint, ())),
            "training_seconds": summary.get("training_seconds"),
            "training_flops": summary.get("training_flops"),
            "peak_memory_bytes": summary.get("peak_memory_bytes"),
            **({f"guard_{k}": guard[k] for k in ("interventions", "cost")} if guard else {}),
            **{name: task.sources[name] for name in CHOSEN_BY_NAME},
            "examples": task.examples,
            "status": outcome.state,
            "error": outcome.error,
            "run": f"runs/{task.run}",
            "code": outcome.made_by,
        }


def read_results(folder: Folder, plan: Plan) -> Results:
    """Its plan has one case for each row: of a tuned row, the winner."""
    cases = zip(plan.study.cases, plan.tasks, strict=True)
    grids = plan.grids or [[{}]] * len(plan.tasks)
    groups = [_read_row(folder, [*itertools.islice(cases, len(grid))], grid) for grid in grids]
    study = replace(plan.study, cases=[group.case for group in groups])
    tasks = [[outcome.task for outcome in group.outcomes] for group in groups]
    plan = replace(plan, study=study, tasks=tasks, grids=())
    if plan.study.axis != RADIUS and all(group.case.x is None for group in groups):
        plan = replace(plan, study=replace(plan.study, axis=None))  # no chosen row lies on it
    results = Results(plan, groups)
    groups[:] = [_set_apart(results, group) for group in groups]
    if results.is_ranked:
        score = (plan.study.checkpoints[0], results.measures[-1])
        groups.sort(key=lambda g: (g.epsilon, -statistics.fmean(g.percentages(*score) or [-1])))
    return results


def _read_row(
    folder: Folder, candidates: Sequence[tuple[Case, Sequence[PlannedRun]]], grid: Grid
) -> Group:
    if not any(grid):
        ((case, tasks),) = candidates
        return Group(case, [read_outcome(folder, task) for task in tasks])
    tuning = Tuning(grid, [read_outcome(folder, tasks[0].trial) for _, tasks in candidates])
    case, tasks = candidates[tuning.winner or 0]
    case = replace(case, detail=", ".join(filter(None, [case.detail, "tuned"])))
    if tuning.winner is None:  # another study may have tested the first, which must not show
        case = replace(case, settings={k: v for k, v in case.settings.items() if k not in grid[0]})
        return Group(case, [*map(RunResult, tasks)], tuning=tuning)
    return Group(case, [read_outcome(folder, task) for task in tasks], tuning=tuning)


def _shortened(path: str, every: set[str]) -> str:
    """Its last part, unless another ends alike."""
    is_unique = sum(Path(each).name == Path(path).name for each in every) == 1
    return Path(path).name if is_unique else path


def _set_apart(results: Results, group: Group) -> Group:
    """Adds its model and its data to its detail, where other rows have others."""
    groups = results.groups
    has_models = len({(g.data, g.model) for g in groups}) > len({g.data for g in groups})
    setting = ", ".join(
        filter(None, [group.case.detail, results.model_title(group.model) * has_models])
    )
    data = results.data_title(group.data) * any(g.data != group.data for g in groups)
    case = replace(group.case, detail=", ".join(filter(None, [setting, data])))
    if not case.label and any(g.case.label == group.title for g in groups):
        case = replace(case, label=group.name)  # another row has taken its title
    return replace(group, case=case, setting=setting)


def read_outcome(folder: Folder, task: PlannedRun) -> RunResult:
    outcome = RunResult(task)
    if (folder.runs / task.run / CONFIG).exists():
        try:
            _read_run(Run.open(folder.runs / task.run).snapshot(), outcome)
        except UserError as error:  # one damaged run must not hide the others
            outcome.state, outcome.error = "failed", str(error)
    if outcome.state != "done" and folder.failure(task).exists():
        outcome.error, _, traceback = folder.failure(task).read_text("utf-8").partition("\n")
        outcome.state = "failed"
        outcome.traceback = folder.failure(task).relative_to(folder.path) if traceback else None
    return outcome


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """The sample standard deviation. Either is NaN if there are too few values."""
    return (
        statistics.fmean(values) if values else math.nan,
        statistics.stdev(values) if len(values) > 1 else math.nan,
    )


def is_pgd_alone(attacks: Sequence[str] | None) -> bool:
    return tuple(attacks or ()) == PGD_ALONE


def has_code_of(run: Run, task: PlannedRun) -> bool:
    return (run.code or {}) == task.code and not changed_traces(run.traces, task.traces)


def _read_run(run: Run, outcome: RunResult) -> None:
    task = outcome.task
    outcome.state, outcome.metrics = "unfinished", run.history().rows
    own = (f"{kind} {digest}" for kind, digest in (run.code or {}).items())
    outcome.made_by = ", ".join([f"co_jax {run.environment.get('co_jax')}", *own])
    outcome.method_classes = tuple(_classes(run.settings["method"]))
    outcome.devices = run.environment.get("devices")
    outcome.edited_after_epochs = run.edited_after_epochs
    summary = run.history().summary(
        run.settings | {"stop_on_collapse": task.settings["stop_on_collapse"]}
    )
    if summary["status"] == "unfinished":
        return
    outcome.summary = summary
    if (task.code or task.traces) and not has_code_of(
        run, task
    ):  # the sweep has yet to record this code in it
        return
    for checkpoint in task.protocol.checkpoints:
        for saved in load_evaluations(run.path, checkpoint, task.protocol.split):
            if _answers(saved, task, run):
                outcome.evaluations.setdefault(checkpoint, saved.result)
    is_replayed = not summary["episodes"] or any(run.path.glob("zoom/*/replay.json"))
    is_shown = not task.protocol.replays or (is_replayed and (run.path / "report.html").exists())
    if len(outcome.evaluations) == len(task.protocol.checkpoints) and is_shown:
        outcome.state = "done"


def _classes(plain: Any) -> Iterator[str]:
    if isinstance(plain, Mapping):
        yield plain[TYPE_KEY]
        for child in plain.values():
            yield from _classes(child)


def _answers(saved: SavedEvaluation, task: PlannedRun, run: Run) -> bool:
    """Whether a saved evaluation is the one that the task asks for, and not one made by hand."""
    result, wanted = saved.result, {*(task.protocol.attacks or ATTACKS)}
    made = {*result.attacks, *(["square"] if result.square_sample is not None else [])}
    # One attack finds the same with or without others; a worst case does not.
    is_single = len(wanted) == 1 and all(map(is_standalone, wanted))
    same_attacks = wanted <= made if is_single else made == {*wanted, *expanded(wanted)}
    examples = task.examples if task.protocol.split == "test" else run.settings["validation"]
    asked = (task.settings["epsilon"], run.settings["evaluation_step"], 0, examples)
    return (
        same_attacks
        and task.protocol.searches.items() <= saved.searches.items()
        and not changed_traces(saved.traces, task.traces)
        and (result.norm, result.lost_at_smaller_radii) == (task.settings["norm"], None)
        and task.settings["search_precision"] in ("auto", result.search_precision)
        and (result.epsilon, result.pgd_step, result.seed, result.examples) == asked
    )
