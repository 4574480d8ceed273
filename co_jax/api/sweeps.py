"""`co_jax.sweep`."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from co_jax._core.radii import parse_epsilon
from co_jax.api.given import NO_AUGMENTATION, begin, given_data, listed, scratch_folder
from co_jax.errors import require, unknown
from co_jax.evaluation.inputs import OwnSearch
from co_jax.optimizers import OptaxOptimizer
from co_jax.options import parts
from co_jax.options.making import name_of
from co_jax.options.presets import METHODS
from co_jax.options.searches import find_attacks
from co_jax.studies import running
from co_jax.studies.catalogue import choose_study
from co_jax.studies.console import SweepConsole
from co_jax.studies.folder import Folder
from co_jax.studies.plan import Choices, PlannedRun, make_plan
from co_jax.studies.study import Study
from co_jax.studies.sweeping import Sweep, carry_out
from co_jax.types import Measurement


def sweep(
    study: str | Study | None = None,
    *,
    methods: Sequence[Any] | Mapping[str, Any] | None = None,
    epsilons: Sequence[float | str] | None = None,
    vary: Sequence[str] = (),
    seeds: int | Sequence[int] | None = None,
    model: Any = None,
    data: Any = None,
    optimizer: Any = None,
    guard: bool = False,
    measurements: Sequence[str | Measurement] = (),
    workdir: str | Path | None = None,
    name: str | None = None,
    overrides: Sequence[str] = (),
    edited_code: str | None = None,
    progress: bool = True,
    **choices: Any,
) -> Sweep:
    """Trains and evaluates a grid of runs. With a `workdir`, the same call again goes on.

    Args:
        study: A built-in study's name, or a `co_jax.studies.study.Study`. Without one, `methods`,
            `epsilons` and `vary` make a grid.
        methods: Names or methods. A mapping gives each its label in the table. With a study, the
            rows to keep.
        epsilons: The radii; with a study, those to keep.
        vary: Settings with several values, as `["method.attack.step=0.5,1"]`.
        seeds: How many, from 0; or which.
        model: As for `train`.
        data: As for `train`.
        optimizer: Any Optax optimiser, in place of the recipe's.
        guard: Whether to guard every run. `overrides` sets its fields.
        measurements: As for `train`. Runs that are finished already do not get them.
        workdir: The folder for the runs, tables and figures. Without one, they last as long as this
            process.
        name: The study's name in that folder.
        overrides: Settings for every run, as `["batch_size=64"]`.
        edited_code: If your code has changed, `"retrain"` trains its rows anew and `"accept"` keeps
            their runs.
        progress: Whether to show each run's progress.
        **choices: `recipe`, `epochs`, `norm`, `epsilon_scale`, `examples` (test images), and
            `attacks` as for `evaluate`.

    Returns:
        The results. A run that fails stops no other, and is listed in `failures`.
    """
    begin()
    allowed = ("recipe", "epochs", "norm", "epsilon_scale", "examples", "attacks")
    for choice in choices.keys() - {*allowed}:
        raise unknown("argument", choice, allowed)
    if attacks := find_attacks(choices.get("attacks")):
        choices["attacks"] = list(map(_attack_name, attacks))
    data_name, dataset = given_data(data)
    is_plain = dataset and study is None and "recipe" not in choices
    overrides = [*(NO_AUGMENTATION if is_plain else ()), *_optimizer(optimizer), *listed(overrides)]
    require(isinstance(guard, bool), "`guard` is True or False. Set its fields with `overrides`.")
    overrides = [*["guard=true"] * guard, *overrides]
    radii = [parse_epsilon(e) if isinstance(e, str) else float(e) for e in listed(epsilons)]
    labels = {} if methods is None else _labelled(methods)
    chosen = Choices(
        methods=None if methods is None else list(labels),
        epsilons=radii or None,
        seeds=range(seeds) if isinstance(seeds, int) else list(map(int, listed(seeds))),
        model=model if model is None else _named(model, parts.find_model(model)),
        data=data_name,
        measurements=[
            each if isinstance(each, str) else parts.lend(f"measurement{index}", each)
            for index, each in enumerate(listed(measurements))
        ],
        overrides=overrides,
        **choices,
    )
    found, chosen = choose_study(study, name, listed(vary), chosen)
    cases = [dataclasses.replace(c, label=labels.get(c.method) or c.label) for c in found.cases]
    found = dataclasses.replace(found, cases=cases)
    plan = make_plan(found, chosen)
    folder = Folder.at(scratch_folder() if workdir is None else workdir)
    folder.check()
    load = (lambda _: dataset) if dataset else running.loader()

    def execute(tasks: list[PlannedRun]) -> None:
        console = SweepConsole(len(tasks)) if progress else running.SweepProgress()
        with contextlib.closing(console):
            running.run_tasks(folder, tasks, load, console)

    return carry_out(folder, plan, execute, load, edited_code, (found, chosen) if study else None)


def _labelled(methods: Sequence[Any] | Mapping[str, Any]) -> dict[str, str | None]:
    """The labels, by the names that the plan will hold."""
    require(
        isinstance(methods, Mapping | list | tuple), "Give `methods` as a list, or a dict by label."
    )
    pairs = methods.items() if isinstance(methods, Mapping) else [(None, each) for each in methods]
    found = {_named(each, parts.find_method(each), label): label for label, each in pairs}
    require(
        len(found) == len(methods),
        "Two methods have one name. Label them, as in methods={'weak': a, 'strong': b}.",
    )
    return found


def _named(given: Any, part: Any, label: str | None = None) -> str:
    """A preset keeps its name, and with that its recipe's adjustments."""
    if isinstance(given, str):
        return given
    name = name_of(part)
    return name if METHODS.get(name) == part else parts.lend(label or name.rpartition(":")[2], part)


def _attack_name(attack: str | OwnSearch) -> str:
    if isinstance(attack, str):
        return attack
    label = attack.name.removeprefix(parts.LENT)
    return attack.name if label == attack.name else parts.lend(label, attack.search)


def _optimizer(given: Any) -> list[str]:
    if given is None:
        return []
    found = parts.find_optimizer(given)
    require(isinstance(found, OptaxOptimizer), "Set the recipe's optimiser with `overrides`.")
    assert isinstance(found, OptaxOptimizer)
    return [f"optimizer={parts.lend(found.digest, found)}"]
