"""`co_jax.sweep`."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from co_jax.api.arguments import NO_AUGMENTATION, front_door, given_data, listed, scratch_folder
from co_jax.errors import require, unknown
from co_jax.evaluation.inputs import OwnSearch
from co_jax.optimizers import OptaxOptimizer
from co_jax.options import user_code
from co_jax.options.user_searches import find_attacks
from co_jax.radii import parse_epsilon
from co_jax.studies import running
from co_jax.studies.choosing import Named, choose_study
from co_jax.studies.console import SweepConsole
from co_jax.studies.folder import Folder
from co_jax.studies.own import Names
from co_jax.studies.parallel import lanes_of, run_in_lanes
from co_jax.studies.plan import Choices, PlannedRun, make_plan
from co_jax.studies.study import Study, listed_seeds, within_limit
from co_jax.studies.sweeping import Sweep, carry_out
from co_jax.types import Measurement


@front_door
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
    title: str | None = None,
    devices_per_run: int = 1,
    overrides: Sequence[str] = (),
    edited_code: str | None = None,
    progress: bool = True,
    **choices: Any,
) -> Sweep:
    """Trains and evaluates a grid of runs. With a `workdir`, the same call again goes on.

    Args:
        study: A built-in study's name, a `co_jax.studies.Study`, or `file.py:study`. Without one,
            `methods`, `epsilons` and `vary` make a grid.
        methods: Names or methods. A mapping gives each its label in the table. With a study, the
            rows to keep, and any to add.
        epsilons: The radii; with a study, those to keep.
        vary: Settings with several values, as `["method.attack.step=0.5,1"]`. Each applies to the
            methods that have it. `model`, `data`, `recipe` and `weights` vary too.
        seeds: How many, from 0; or which. Rows times seeds may come to 2,000 runs at most.
        model: As for `train`.
        data: As for `train`.
        optimizer: Any Optax optimiser, in place of the recipe's.
        guard: Whether to guard every run. `overrides` sets its fields.
        measurements: As for `train`. Runs that are finished already do not get them.
        workdir: The folder or address for the runs, tables and figures. Without one, they last as
            long as this process.
        name: The study's name in that folder.
        title: It opens the tables' captions.
        devices_per_run: The machine's accelerators train side by side, so many to a run.
        overrides: Settings for every run, as `["batch_size=64"]`; or for one row, as
            `["Ours:awp=0.01"]`.
        edited_code: If your code has changed, `"retrain"` trains its rows anew and `"accept"` keeps
            their runs.
        progress: Whether to show each run's progress.
        **choices: `recipe`, `epochs`, `norm`, `epsilon_scale`, `examples` (test images), and
            `attacks` as for `evaluate`; `weights`, `image_size` and `fork` as for `train`.

    Returns:
        The results. A run that fails stops no other, and is listed in `failures`.
    """
    allowed = (
        "recipe",
        "epochs",
        "norm",
        "epsilon_scale",
        "examples",
        "attacks",
        "weights",
        "image_size",
        "fork",
    )
    for choice in choices.keys() - {*allowed}:
        raise unknown("argument", choice, allowed)
    if attacks := find_attacks(choices.get("attacks")):
        choices["attacks"] = list(map(_attack_name, attacks))
    data_name, dataset = given_data(data)
    is_plain = dataset and study is None and not choices.keys() & {"recipe", "fork"}
    overrides = [*(NO_AUGMENTATION if is_plain else ()), *_optimizer(optimizer), *listed(overrides)]
    require(isinstance(guard, bool), "`guard` is True or False. Set its fields with `overrides`.")
    size, names, lanes = choices.pop("image_size", None), Names(), lanes_of(devices_per_run)
    overrides = [*["guard=true"] * guard, *[f"image_size={size}"] * (size is not None), *overrides]
    radii = [parse_epsilon(e) if isinstance(e, str) else float(e) for e in listed(epsilons)]
    rows = None if methods is None else _labelled(methods, names)
    asked = Choices(
        epsilons=radii or None,
        seeds=None if seeds is None else listed_seeds(seeds),
        model=names.of_model(model),
        data=data_name,
        measurements=[
            each if isinstance(each, str) else user_code.lend(f"measurement{index}", each)
            for index, each in enumerate(listed(measurements))
        ],
        overrides=overrides,
        **choices,
    )
    chosen = choose_study(study, rows, listed(vary), asked, names, name=name, title=title)
    plan = make_plan(chosen.study, chosen.choices)
    folder = Folder.at(scratch_folder() if workdir is None else workdir)
    folder.check()
    load = (lambda _: dataset) if dataset else running.loader()

    def execute(tasks: list[PlannedRun]) -> None:
        console = SweepConsole(len(tasks)) if progress else running.SweepProgress()
        with contextlib.closing(console):
            run_in_lanes(folder, tasks, load, console, lanes)

    return carry_out(folder, plan, execute, load, edited_code, chosen)


def _labelled(methods: Sequence[Any] | Mapping[str, Any], names: Names) -> list[Named]:
    require(
        isinstance(methods, Mapping | list | tuple), "Give `methods` as a list, or a dict by label."
    )
    pairs = methods.items() if isinstance(methods, Mapping) else [(None, each) for each in methods]
    return [Named(names.of_method(each, label), label) for label, each in within_limit(pairs)]


def _attack_name(attack: str | OwnSearch) -> str:
    if isinstance(attack, str):
        return attack
    label = attack.name.removeprefix(user_code.LENT)
    return attack.name if label == attack.name else user_code.lend(label, attack.search)


def _optimizer(given: Any) -> list[str]:
    if given is None:
        return []
    found = user_code.find_optimizer(given)
    require(isinstance(found, OptaxOptimizer), "Set the recipe's optimiser with `overrides`.")
    assert isinstance(found, OptaxOptimizer)
    return [f"optimizer={user_code.lend(found.digest, found)}"]
