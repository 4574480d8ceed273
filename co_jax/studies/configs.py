"""The configuration of one row of a study."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from co_jax import settings
from co_jax.errors import UserError, require
from co_jax.options.config import Config
from co_jax.options.presets import METHODS
from co_jax.options.resolve import make_config
from co_jax.radii import format_epsilon, known_diameter
from co_jax.runs.run import Run
from co_jax.studies.study import CHOSEN_BY_NAME, Case, Study
from co_jax.training.forks import fork_config

SET_BY_FLAG = {"epsilon": "`epsilons` or `epsilon_scale`", "seed": "`seeds`", "norm": "`norm`"}
Shared = Mapping[str, Any]  # for every row: arguments of `co_jax.train`, and `epsilon_scale`
Make = Callable[[], tuple[Config, Run | None]]  # gives a configuration, and a fork's parent


@dataclasses.dataclass(frozen=True)
class Named:
    """A method or model that was given as an object, and what its runs call it."""

    name: str
    part: Any = dataclasses.field(compare=False)  # a study has one part of each name
    find: Callable[[], "Named"] | None = None  # in its study's file, as a job does

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return (self.find, ()) if self.find else (Named, (self.name, self.part))


def case_config(study: Study, case: Case, shared: Shared) -> tuple[Config, Make]:
    """With a way to make it again, in any process."""
    require(
        shared.get("norm") in (None, "linf") or case.epsilon is not None,
        "Give `epsilons` with `norm`: the recipe's radius is one in L∞.",
    )
    own = {name: value for name in CHOSEN_BY_NAME if (value := getattr(case, name)) is not None}
    for name in filter(shared.__contains__, own):
        raise UserError(f"The rows of {study.name} set {name} themselves. Leave `{name}` out.")
    fields = {"model": study.model, "epochs": study.epochs, **shared, **own}
    fields |= {"epsilon": case.epsilon, "overrides": ()}
    scale = fields.pop("epsilon_scale", 1)
    if fields.get("fork"):
        require("recipe" not in fields, "A fork keeps its parent's recipe. Leave `recipe` out.")
    else:
        fields["recipe"] = fields.get("recipe") or study.recipe
        _made(case.method, **fields)  # a fault here is not the method's
    fields["overrides"] = case_overrides(study, case, shared)
    try:
        config, _ = _made(case.method, **fields)
    except UserError as error:
        error.args = (f"With {case.label or case.method}: {error}",)
        raise
    require(
        config.average_decay is not None or "averaged" not in study.checkpoints,
        "The checkpoint `averaged` needs a setting such as average_decay=0.999 in every row.",
    )
    require(
        0 < scale < math.inf and config.epsilon * scale < known_diameter(config.norm),
        f"`epsilon_scale={scale:g}` must be above 0, and keep the radius "
        f"{format_epsilon(config.epsilon)} below 1.",
    )
    fields["epsilon"] = config.epsilon * scale
    if config.fork:  # the parent's `best` and `final` may move on
        fields["fork"] = f"{config.fork.run}:{config.fork.epoch}"
    make = functools.partial(_made, case.method, **fields)
    return config if scale == 1 else make()[0], make


def case_overrides(study: Study, case: Case, shared: Shared) -> list[str]:
    """The study's, then the user's, then the row's."""
    given = list(shared.get("overrides", ()))
    paths = list(map(settings.path_of, given))
    # An argument or a row takes the place of the study's own value.
    replaced = [n for n in ("data", "epochs") if shared.get(n) or getattr(case, n, None)]
    kept = [each for each in study.overrides if settings.path_of(each) not in replaced]
    for path in [*map(settings.path_of, kept), *paths, *case.settings]:
        require(path not in SET_BY_FLAG, f"Set {path} with {SET_BY_FLAG.get(path)}.")
    require(
        not (shared.get("epochs") and "epochs" in case.settings),
        f"The rows of {study.name} set epochs themselves. Leave `epochs` out.",
    )
    for path in {*paths} & {*case.settings, *["data"] * bool(case.data)}:
        raise UserError(
            f"The rows of {study.name} set {path} themselves. Leave it out of `overrides`."
        )
    has_guard = case.settings.get("guard", "").lower() == "true"
    is_baseline = any("guard" in each.settings for each in study.cases) and not has_guard
    if is_baseline or METHODS.get(str(case.method)) == METHODS["standard"]:
        given = [each for each in given if settings.path_of(each).partition(".")[0] != "guard"]
    return [*kept, *given, *(f"{path}={value}" for path, value in case.settings.items())]


def _made(
    method: str | Named, model: str | Named | None, fork: str | None = None, **fields: Any
) -> tuple[Config, Run | None]:
    fields |= {"method_name": str(method), "model": _part(model)}
    if fork:
        return fork_config(fork, _part(method), **fields)
    config = make_config(_part(method), **fields)
    return dataclasses.replace(config, model_name=str(model or config.model_name)), None


def _part(given: str | Named | None) -> Any:
    return given.part if isinstance(given, Named) else given
