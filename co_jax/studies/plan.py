"""A study's runs: a configuration for each row and seed, and how they are saved."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from co_jax.errors import require
from co_jax.evaluation.inputs import OwnSearch, checked_settings
from co_jax.options.config import FREE_ON_RESUME, Config
from co_jax.options.resolve import own_code
from co_jax.options.user_searches import find_attacks, search_digests
from co_jax.radii import format_epsilon
from co_jax.runs.formats import without_added_fields
from co_jax.settings import to_plain
from co_jax.studies.choosing import choose_study, with_candidates
from co_jax.studies.configs import Make, Shared, case_config, case_overrides
from co_jax.studies.study import Case, Grid, Study, check_run_count
from co_jax.types import Measurement

SAVED = ("run", "settings", "examples", "code", "traces")  # of a planned run
JUDGED_BY = ("data", "image_size", "epsilon", "validation", "evaluation_step", "search_precision")


@dataclass(frozen=True)
class Protocol:
    """How all the runs of a study are evaluated."""

    checkpoints: Sequence[str]
    attacks: Sequence[str] | None
    replays: bool
    searches: Mapping[str, str]  # the digests of the user's own attacks
    split: str = "test"
    # These hold code, so a plan that was read from a folder lacks them.
    found_attacks: Sequence[str | OwnSearch] | None = field(default=None, compare=False)
    measurements: Sequence[str | Measurement] = field(default=(), compare=False)


@dataclass(frozen=True)
class PlannedRun:
    run: str  # its folder's name
    settings: Mapping[str, Any]  # its configuration in plain values, which is all that tables read
    examples: int | None  # None until the data is known
    code: Mapping[str, str]  # the digests of the user's own, as planned
    traces: Mapping[str, str]  # of that code, on its data
    protocol: Protocol
    # A plan that was read from a folder lacks these.
    planned: Config | None = field(default=None, compare=False)
    make: Make | None = field(default=None, compare=False)
    overrides: Sequence[str] = field(default=(), compare=False)  # for a dry run to list
    resized_like: str | None = field(default=None, compare=False)  # the address of another seed

    @property
    def config(self) -> Config:
        assert self.planned, "A saved plan gives results, and cannot train."
        return self.planned

    @property
    def sources(self) -> dict[str, Any]:
        """What was chosen by a name or a path, or else None."""
        weights, fork = self.settings["weights"], self.settings["fork"]
        return {
            "model": self.settings["model_name"],
            "data": self.settings["data"],
            "recipe": self.settings["recipe"],
            "weights": weights["file"] if weights and not fork else None,
            "fork": fork and f"{fork['run']}:{fork['epoch']}",
        }

    @property
    def key(self) -> str:
        """Equal for two that would do the same work."""
        protocol, precision = self.protocol, self.settings["search_precision"]
        work: list[Any] = [protocol.checkpoints, protocol.attacks, self.examples, protocol.replays]
        work += [self.settings["stop_on_collapse"], *[precision] * (precision != "auto")]
        work += [protocol.searches] if protocol.searches else []
        work += [protocol.split] * (protocol.split != "test")
        return f"{self.run}.{_digest(work)}"

    @property
    def trial(self) -> "PlannedRun":
        """The same run as a candidate: its first checkpoint is judged on all held-out images."""
        first = self.protocol.checkpoints[:1]
        protocol = replace(self.protocol, checkpoints=first, replays=False, split="validation")
        return replace(self, protocol=protocol, examples=None)


@dataclass(frozen=True)
class Plan:
    study: Study  # with only the chosen cases, and names in place of objects
    tasks: Sequence[Sequence[PlannedRun]]  # by case, then by seed
    selected_on: Sequence[str]
    changes: Sequence[str] = ()  # what the user changed in a built-in study
    # If any row is tuned, each row's grid. Until one wins, every candidate in those is a case.
    grids: Sequence[Grid] = ()

    @property
    def unique_tasks(self) -> list[PlannedRun]:
        """Seeds of one case stay together, as they share a compiled step."""
        return list({task.key: task for tasks in self.tasks for task in tasks}.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "study": dataclasses.asdict(self.study),
            "searches": self.tasks[0][0].protocol.searches,
            "runs": [[{n: getattr(task, n) for n in SAVED} for task in row] for row in self.tasks],
            "selected_on": self.selected_on,
            "changes": self.changes,
            **({"grids": self.grids} if self.grids else {}),
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Plan":
        saved = _migrated(saved) if "tasks" in saved else saved
        cases = [Case(**case) for case in saved["study"]["cases"]]
        study = Study(**saved["study"] | {"cases": cases})
        check_name(study.name)
        protocol = Protocol(study.checkpoints, study.attacks, study.replays, saved["searches"])
        tasks = [[PlannedRun(**run, protocol=protocol) for run in row] for row in saved["runs"]]
        return cls(study, tasks, saved["selected_on"], saved["changes"], saved.get("grids", ()))


def make_plan(
    study: str | Study | None = None,
    *,
    methods: Any = None,
    epsilons: Sequence[float | str] = (),
    vary: Sequence[str] = (),
    tune: Sequence[str] = (),
    seeds: Any = None,
    attacks: Any = None,
    examples: int | None = None,
    measurements: Sequence[str | Measurement] = (),
    name: str | None = None,
    title: str | None = None,
    **for_every_row: Any,
) -> Plan:
    """From the arguments of `co_jax.sweep`. It checks every configuration, and writes nothing."""
    study, shared = choose_study(study, methods, epsilons, vary, seeds, for_every_row)
    check_name(name := name or study.name)
    require(study.seeds, "The study has no seeds. Give it at least 1.")
    require(study.cases, "The study has no runs. Give at least one method and one radius.")
    study, grids = with_candidates(study, tune, shared) if tune else (study, [])
    found = find_attacks(study.attacks if attacks is None else attacks)
    study = replace(
        study,
        name=name,
        title=title or (name if study.title == study.name else study.title),
        seeds=list(dict.fromkeys(study.seeds)),
        attacks=checked_settings(0, found, 1, 0).attacks,
        examples=examples or study.examples,
    )
    check_run_count(len(study.cases) * len(study.seeds))
    protocol = Protocol(study.checkpoints, study.attacks, study.replays, search_digests(found))
    protocol = replace(protocol, found_attacks=found, measurements=measurements)
    tasks = [_planned_runs(study, case, shared, protocol) for case in study.cases]
    selected_on = {"test" if t.config.validation == 0 else "held-out training" for t, *_ in tasks}
    require(
        not tune or "test" not in selected_on,
        "`tune` chooses on held-out images, and validation=0 leaves none. Pass `validation=1000`.",
    )
    _check_comparable(tasks, grids)
    cases = [replace(c, method=str(c.method), model=c.model and str(c.model)) for c in study.cases]
    study = replace(study, cases=cases, model=study.model and str(study.model))
    return Plan(study, tasks, sorted(selected_on), grids=grids)


def _check_comparable(tasks: Sequence[Sequence[PlannedRun]], grids: Sequence[Grid]) -> None:
    """By what the candidates come to, as a recipe brings its own data and radius."""
    firsts = (seeds[0].settings for seeds in tasks)
    for candidates in ([next(firsts) for _ in grid] for grid in grids):
        for name in JUDGED_BY:
            require(
                len({each[name] for each in candidates}) == 1,
                f"The values of `tune` give more than one {name}, which changes how the candidates "
                "are judged. Give them all the same, or use `vary`.",
            )


def check_name(name: str) -> None:
    require(
        re.fullmatch(r"\w[\w-]{0,59}", name),
        f"A study cannot be called {name!r}. Give `name` up to 60 letters, digits, _ and -.",
    )


def identity(plain: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a configuration that decides a run's weights and metrics, given its data."""
    kept = {name: value for name, value in plain.items() if name not in FREE_ON_RESUME}
    for name in filter(kept.get, ("fork", "weights", "extra_data")):
        kept[name] = {k: v for k, v in kept[name].items() if f"{name}.{k}" not in FREE_ON_RESUME}
    return without_added_fields(kept)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _planned_runs(study: Study, case: Case, shared: Shared, protocol: Protocol) -> list[PlannedRun]:
    first, make = case_config(study, case, shared)
    code, overrides = own_code(first), case_overrides(study, case, shared)
    words = f"{first.method_name.rpartition('/')[2][-60:]}-eps{format_epsilon(first.epsilon)}"

    def planned(config: Config) -> PlannedRun:
        plain = to_plain(config)
        digest = _digest([identity(plain), config.data, *code.values()])
        name = re.sub(r"[^\w.-]", "_", f"{words}-seed{config.seed}-{digest}")
        return PlannedRun(name, plain, study.examples, code, {}, protocol, config, make, overrides)

    return [planned(replace(first, seed=seed)) for seed in study.seeds]


def _migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 4 saved only the settings that tables read, under other names."""

    def run(task: Mapping[str, Any]) -> dict[str, Any]:
        parent, _, epoch = (task.get("fork") or "").rpartition(":")
        same = ("recipe", "data", "epsilon", "epochs", "seed", "stop_on_collapse")
        plain = {name: task[name] for name in same} | {
            "method_name": task["method"],
            "model_name": task["model"],
            "norm": task.get("norm", "linf"),
            "search_precision": task.get("search_precision", "auto"),
            "weights": {"file": task["weights"]} if task.get("weights") else None,
            "fork": {"run": parent, "epoch": int(epoch)} if parent else None,
        }
        digests = {name: task.get(name, {}) for name in ("code", "traces")}
        return {"run": task["run"], "settings": plain, "examples": task["examples"], **digests}

    (first, *_), *_ = saved["tasks"]
    runs = [list(map(run, row)) for row in saved["tasks"]]
    return {**saved, "runs": runs, "searches": first.get("searches", {})}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
