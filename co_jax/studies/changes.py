"""How a plan differs from its study. A flag that restates the study changes nothing."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from co_jax import settings
from co_jax.data import Dataset
from co_jax.data.sources import is_copy_of
from co_jax.evaluation.names import ATTACKS
from co_jax.options.presets import RECIPES
from co_jax.options.resolve import validation_count
from co_jax.studies.plan import Choices, Plan, PlannedRun, count
from co_jax.studies.study import Study


def departures(study: Study, choices: Choices, plan: Plan, dataset: Dataset) -> Iterator[str]:
    """Each one in words. `plan` is made of `study` and `choices`, and runs on `dataset`."""
    own, task, seeds = RECIPES[study.recipe].config, plan.tasks[0][0], plan.study.seeds
    if task.recipe != own.recipe:
        yield f"recipe {task.recipe}"
    if task.data != own.data and not is_copy_of(own.data, dataset):
        yield f"data {Path(task.data).name} in place of the published {own.data}"
    if task.model != own.model_name:
        yield f"model {task.model}"
    if task.weights:
        yield f"first weights {Path(task.weights).name}"
    if task.fork:
        yield f"forked from {Path(task.fork).name}"
    if task.norm != own.norm:
        yield f"norm {task.norm}"
    if task.epochs != own.epochs:
        yield count(task.epochs, "epoch")
    if len(seeds) != len(study.seeds):
        yield f"{count(len(seeds), 'seed')} in place of {len(study.seeds)}"
    elif set(seeds) != set(study.seeds):
        yield "other seeds"
    if choices.epsilon_scale not in (None, 1):
        yield f"radii times {choices.epsilon_scale:g}"
    if task.examples is not None and task.examples < len(dataset.test_labels):
        yield count(task.examples, "test image")
    if set(task.attacks or ATTACKS) != set(study.attacks or ATTACKS):
        yield f"attacks {', '.join(task.attacks or ATTACKS)}"
    if len(plan.study.cases) < len(study.cases):
        yield "only some rows"
    changed = {
        path for tasks in plan.tasks for path in _changed_paths(study, choices, tasks[0], dataset)
    }
    for override in choices.overrides:
        field = settings.path_of(override)
        if any(f"{path}.".startswith(f"{field}.") for path in changed):
            yield override


def _changed_paths(study: Study, choices: Choices, task: PlannedRun, dataset: Dataset) -> set[str]:
    """The fields that --set changes in a task, if they bear on its results."""

    def resolved(overrides: Sequence[str]) -> dict[str, Any]:
        config = dataclasses.replace(task, overrides=overrides).config()
        return settings.to_plain(config) | {"validation": validation_count(config, dataset)}

    rest = [each for each in task.overrides if each not in choices.overrides]
    paths = settings.differences(resolved([*study.overrides, *rest]), resolved(task.overrides))
    return {*paths} - {"checkpoint_seconds", *([] if task.stop_on_collapse else ["patience"])}
