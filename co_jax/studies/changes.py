"""How a plan differs from a built-in study. An argument that restates it changes nothing."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from co_jax import settings
from co_jax.data import Dataset
from co_jax.data.sources import is_copy_of
from co_jax.evaluation.names import ATTACKS
from co_jax.options.presets import RECIPES
from co_jax.options.resolve import validation_count
from co_jax.studies.catalogue import STUDIES
from co_jax.studies.choosing import find_study, split_row
from co_jax.studies.plan import Plan, PlannedRun, count, make_plan


def list_changes(arguments: Mapping[str, Any], plan: Plan, dataset: Dataset) -> Iterator[str]:
    """Each one in words. `plan` is what `make_plan` made of `arguments`, and runs on `dataset`."""
    study, task, seeds = find_study(arguments["study"]), plan.tasks[0][0], plan.study.seeds
    if study not in STUDIES.values():
        return
    usual, config = RECIPES[study.recipe].config, task.config
    if config.recipe != usual.recipe:
        yield f"recipe {config.recipe}"
    if config.data != usual.data and not is_copy_of(usual.data, dataset):
        yield f"data {Path(config.data).name} in place of the published {usual.data}"
    if config.model_name != usual.model_name:
        yield f"model {config.model_name}"
    if weights := task.sources["weights"]:
        yield f"first weights {Path(weights).name}"
    if fork := task.sources["fork"]:
        yield f"forked from {Path(fork).name}"
    if config.norm != usual.norm:
        yield f"norm {config.norm}"
    if config.epochs != usual.epochs:
        yield count(config.epochs, "epoch")
    if len(seeds) != len(study.seeds):
        yield f"{count(len(seeds), 'seed')} in place of {len(study.seeds)}"
    elif set(seeds) != set(study.seeds):
        yield "other seeds"
    if (scale := arguments.get("epsilon_scale")) not in (None, 1):
        yield f"radii times {scale:g}"
    if task.examples is not None and task.examples < len(dataset.test_labels):
        yield count(task.examples, "test image")
    if set(plan.study.attacks or ATTACKS) != set(study.attacks or ATTACKS):
        yield f"attacks {', '.join(plan.study.attacks or ATTACKS)}"
    kept = {(case.label or case.method, case.epsilon) for case in plan.study.cases}
    if any((case.method, case.epsilon) not in kept for case in study.cases):
        yield "only some rows"
    if arguments.get("optimizer"):
        yield "another optimiser"
    if plan.grids:
        yield "tuned settings"
    overrides = arguments.get("overrides", ())
    changed = _changed_paths(arguments, plan, dataset) if overrides else ()
    for override in overrides:
        field = f"{settings.path_of(override)}."
        if split_row(override)[0] or any(f"{path}.".startswith(field) for path in changed):
            yield override


def _changed_paths(arguments: Mapping[str, Any], plan: Plan, dataset: Dataset) -> set[str]:
    """The fields that `overrides` changes in any row, if they bear on its results."""

    def resolved(task: PlannedRun) -> dict[str, Any]:
        return {**task.settings, "validation": validation_count(task.config, dataset)}

    without = make_plan(**{**arguments, "overrides": (), "seeds": plan.study.seeds[:1]})
    return {
        path
        for (old,), (new, *_) in zip(without.tasks, plan.tasks, strict=True)
        for path in settings.differences(resolved(old), resolved(new))
        if path != "checkpoint_seconds" and (path != "patience" or new.config.stop_on_collapse)
    }
