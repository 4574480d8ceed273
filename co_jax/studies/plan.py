"""From a study and the user's choices to the runs that it needs. Nothing here writes."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from co_jax import settings
from co_jax.errors import UserError, require, unknown
from co_jax.evaluation.inputs import checked_settings
from co_jax.options import resolve
from co_jax.options.config import FREE_ON_RESUME, Config
from co_jax.options.presets import METHODS
from co_jax.options.user_searches import find_attacks, search_digests
from co_jax.radii import format_epsilon, known_diameter
from co_jax.runs.formats import without_added_fields
from co_jax.runs.run import Run
from co_jax.studies.study import CHOSEN_BY_NAME, Case, Study, check_run_count
from co_jax.training.forks import fork_config

SET_BY_FLAG = {"epsilon": "`epsilons` or `epsilon_scale`", "seed": "`seeds`", "norm": "`norm`"}


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user changes in a study. None changes nothing."""

    methods: Sequence[str] | None = None  # keeps only the rows of these methods or labels
    epsilons: Sequence[float] | None = None  # likewise, before scaling
    epsilon_scale: float | None = None
    recipe: str | None = None
    data: str | None = None
    model: str | None = None
    weights: str | None = None
    fork: str | None = None
    epochs: int | None = None
    norm: str | None = None
    seeds: Sequence[int] | None = None
    examples: int | None = None
    attacks: Sequence[str] | None = None
    measurements: Sequence[str] = ()
    overrides: Sequence[str] = ()
    source: str | None = None  # the user's own study, as file.py:attribute


@dataclass(frozen=True, kw_only=True)
class PlannedRun:
    """One run and what to do with it, in plain values, so that it can be saved or sent away."""

    run: str  # its folder's name
    method: str
    recipe: str
    model: str
    data: str
    epsilon: float
    epochs: int
    seed: int
    overrides: Sequence[str]
    stop_on_collapse: bool
    checkpoints: Sequence[str]
    attacks: Sequence[str] | None
    examples: int | None  # None until the data is known
    replays: bool
    search_precision: str = "auto"
    measurements: Sequence[str] = ()
    code: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the user's own, as planned
    searches: Mapping[str, str] = dataclasses.field(default_factory=dict)  # likewise
    traces: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of both, on its data
    norm: str = "linf"
    weights: str | None = None
    fork: str | None = None  # RUN:EPOCH, with the epoch as a number
    source: str | None = None  # the study that lends its objects to this run

    def config(self) -> Config:
        return self.with_parent()[0]

    def with_parent(self) -> tuple[Config, Run | None]:
        names = ("model", "weights", "data", "epsilon", "norm", "epochs", "seed", "overrides")
        return _made(self.method, self.recipe, self.fork, {n: getattr(self, n) for n in names})

    @property
    def key(self) -> str:
        """Equal for two tasks that would do the same work."""
        work: list[Any] = [
            self.checkpoints,
            self.attacks,
            self.examples,
            self.replays,
            self.stop_on_collapse,
        ]
        work += [] if self.search_precision == "auto" else [self.search_precision]
        work += [self.searches] if self.searches else []
        return f"{self.run}.{_digest(work)}"


@dataclass(frozen=True)
class Plan:
    study: Study  # with only the chosen cases
    tasks: Sequence[Sequence[PlannedRun]]  # by case, then by seed
    selected_on: Sequence[str]
    changes: Sequence[str] = ()  # the user's departures from a built-in study

    @property
    def unique_tasks(self) -> list[PlannedRun]:
        """Seeds of one case stay together, as they share a compiled step."""
        return list({task.key: task for tasks in self.tasks for task in tasks}.values())

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Plan":
        cases = [Case(**case) for case in saved["study"]["cases"]]
        study = Study(**saved["study"] | {"cases": cases})
        check_name(study.name)
        tasks = [[PlannedRun(**task) for task in each] for each in saved["tasks"]]
        return cls(study, tasks, saved["selected_on"], saved["changes"])


def make_plan(study: Study, choices: Choices) -> Plan:
    """Checks every configuration."""
    check_name(study.name)
    attacks = find_attacks(study.attacks if choices.attacks is None else choices.attacks)
    require(study.seeds, "The study has no seeds. Give it at least 1.")
    study = dataclasses.replace(
        study,
        cases=_chosen_cases(study, choices),
        seeds=list(dict.fromkeys(choices.seeds or study.seeds)),
        recipe=choices.recipe or study.recipe,
        attacks=checked_settings(0, attacks, 1, 0).attacks,
    )
    check_run_count(len(study.cases) * len(study.seeds))
    tasks, selected_on = [], set()
    for case in study.cases:
        overrides = _overrides(study, case, choices)
        config = case_config(study, case, choices)
        selected_on.add("test" if config.validation == 0 else "held-out training")
        seeded = (dataclasses.replace(config, seed=seed) for seed in study.seeds)
        tasks.append([_task(study, each, overrides, choices) for each in seeded])
    return Plan(study, tasks, sorted(selected_on))


def check_name(name: str) -> None:
    require(
        re.fullmatch(r"\w[\w-]{0,59}", name),
        f"A study cannot be called {name!r}. Give `name` up to 60 letters, digits, _ and -.",
    )


def identity(plain: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a configuration that decides a run's weights and metrics, given its data."""
    kept = {name: value for name, value in plain.items() if name not in FREE_ON_RESUME}
    for name in filter(kept.get, ("fork", "weights")):
        kept[name] = {k: v for k, v in kept[name].items() if f"{name}.{k}" not in FREE_ON_RESUME}
    return without_added_fields(kept)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _chosen_cases(study: Study, choices: Choices) -> list[Case]:
    cases = list(study.cases)
    if choices.methods is not None:
        cases = [case for case in cases if {case.method, case.label} & {*choices.methods}]
    if choices.epsilons is not None:
        offered = dict.fromkeys(format_epsilon(case.epsilon or 0) for case in cases)
        wanted = {format_epsilon(epsilon) for epsilon in choices.epsilons}
        for epsilon in wanted - set(offered):
            error = unknown(f"radius of {study.name}", epsilon, offered)
            raise UserError(f"{error} For other radii, use `epsilon_scale`.")
        cases = [case for case in cases if format_epsilon(case.epsilon or 0) in wanted]
    require(cases, "The study has no runs. Give at least one method and one radius.")
    return cases


def _overrides(study: Study, case: Case, choices: Choices) -> list[str]:
    chosen = [settings.path_of(assignment) for assignment in choices.overrides]
    # A choice or a row takes the place of the study's own value.
    replaced = [n for n in ("data", "epochs") if getattr(choices, n) or getattr(case, n, None)]
    shared = [each for each in study.overrides if settings.path_of(each) not in replaced]
    for path in [*map(settings.path_of, shared), *chosen, *case.settings]:
        require(path not in SET_BY_FLAG, f"Set {path} with {SET_BY_FLAG.get(path)}.")
    require(
        not (choices.epochs and "epochs" in case.settings),
        f"The rows of {study.name} set epochs themselves. Leave `epochs` out.",
    )
    for path in set(chosen) & {*case.settings, *["data"] * bool(case.data)}:
        raise UserError(
            f"The rows of {study.name} set {path} themselves. Leave it out of `overrides`."
        )
    own = [f"{path}={value}" for path, value in case.settings.items()]
    given = list(choices.overrides)
    has_guard = case.settings.get("guard", "").lower() == "true"
    is_baseline = any("guard" in each.settings for each in study.cases) and not has_guard
    if (
        is_baseline or METHODS.get(case.method) == METHODS["standard"]
    ):  # other rows take the guard's
        given = [each for each in given if settings.path_of(each).partition(".")[0] != "guard"]
    return [*shared, *given, *own]


def _made(
    method: str, recipe: str, fork: str | None, fields: dict[str, Any]
) -> tuple[Config, Run | None]:
    if fork:
        return fork_config(fork, method, **fields)
    return resolve.make_config(method, recipe, **fields), None


def case_config(study: Study, case: Case, choices: Choices) -> Config:
    require(
        choices.norm in (None, "linf") or case.epsilon is not None,
        "Give `epsilons` with `norm`: the recipe's radius is one in L∞.",
    )
    for name in CHOSEN_BY_NAME:
        require(
            None in (getattr(case, name), getattr(choices, name)),
            f"The rows of {study.name} set {name} themselves. Leave `{name}` out.",
        )
    recipe = case.recipe or choices.recipe
    require(not (recipe and choices.fork), "A fork keeps its parent's recipe. Leave `recipe` out.")
    fields = {name: getattr(case, name) or getattr(choices, name) for name in ("data", "weights")}
    fields["model"] = case.model or choices.model or study.model
    fields |= {"epochs": choices.epochs or study.epochs, "norm": choices.norm}
    fields |= {"epsilon": case.epsilon}
    given = case.method, recipe or study.recipe, choices.fork
    if not choices.fork:
        _made(*given, fields)  # a fault here is not the method's
    overrides = _overrides(study, case, choices)
    try:
        config, _ = _made(*given, fields | {"overrides": overrides})
    except UserError as error:
        error.args = (f"With {case.label or case.method}: {error}",)
        raise
    require(
        config.average_decay is not None or "averaged" not in study.checkpoints,
        "The checkpoint `averaged` needs a setting such as average_decay=0.999 in every row.",
    )
    scale = 1 if choices.epsilon_scale is None else choices.epsilon_scale
    require(
        0 < scale < math.inf and config.epsilon * scale < known_diameter(config.norm),
        f"`epsilon_scale={scale:g}` must be above 0, and keep the radius "
        f"{format_epsilon(config.epsilon)} below 1.",
    )
    return dataclasses.replace(config, epsilon=config.epsilon * scale)


def _task(study: Study, config: Config, overrides: Sequence[str], choices: Choices) -> PlannedRun:
    words = f"{config.method_name.rpartition('/')[2][-60:]}-eps{format_epsilon(config.epsilon)}"
    code = resolve.own_code(config)
    digest = _digest([identity(settings.to_plain(config)), config.data, *code.values()])
    return PlannedRun(
        run=re.sub(r"[^\w.-]", "_", f"{words}-seed{config.seed}-{digest}"),
        method=config.method_name,
        recipe=config.recipe,
        model=config.model_name,
        data=config.data,
        epsilon=config.epsilon,
        epochs=config.epochs,
        seed=config.seed,
        overrides=overrides,
        stop_on_collapse=config.stop_on_collapse,
        checkpoints=study.checkpoints,
        attacks=study.attacks,
        examples=choices.examples or study.examples,
        measurements=choices.measurements,
        replays=study.replays,
        search_precision=config.search_precision,
        code=code,
        searches=search_digests(find_attacks(study.attacks)),
        norm=config.norm,
        weights=config.weights.file if config.weights and not config.fork else None,
        fork=f"{config.fork.run}:{config.fork.epoch}" if config.fork else None,
        source=choices.source,
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]
