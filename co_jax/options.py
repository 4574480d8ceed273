"""From the names and values that a user types, or that a run saved, to a Config."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn

from co_jax import settings
from co_jax.attacks import Start
from co_jax.config import Config, Fork, format_epsilon
from co_jax.data import NAMES
from co_jax.errors import choose, require
from co_jax.models import MODELS
from co_jax.parts import find_method, find_model, is_users_own
from co_jax.presets import METHODS, PENALTIES, PIECEWISE, RECIPES
from co_jax.types import Method, Penalty

# The only classes that a saved configuration can name, beside those of a part that the user names.
CLASSES: dict[str, type] = {"Fork": Fork} | {
    type(node).__name__: type(node)
    for tree in [*METHODS.values(), *PENALTIES.values(), *MODELS.values(), PIECEWISE]
    for node in settings.nodes(tree)
}
SET_BY_FLAG = {"recipe": "recipe", "method_name": "method", "model_name": "model", "fork": "fork"}


def data_source(text: str) -> str:
    """A name as it is; a path made absolute, so that other commands find it from anywhere."""
    is_name = text in NAMES or text.startswith("tfds:")
    path = Path(text).expanduser()
    return str(path.resolve()) if not is_name and text and path.exists() else text


def make_config(
    method: str | None,
    recipe: str | Config = "piecewise",
    *,
    model: str | None = None,
    overrides: Sequence[str] = (),
    **fields: Any,
) -> Config:
    """A recipe, or a configuration to start from, with a user's choices. None changes nothing."""
    config = recipe if isinstance(recipe, Config) else choose("recipe", recipe, RECIPES).config
    changes = {name: value for name, value in fields.items() if value is not None}
    if method is not None:
        found = find_method(method)
        if not choose("recipe", config.recipe, RECIPES).clips_start:
            found = settings.replace_everywhere(found, Start, clip=False)
        changes |= {"method_name": method, "method": found}
    if model is not None:
        changes |= {"model_name": model, "model": find_model(model)}
    config = dataclasses.replace(config, **changes)
    for assignment in overrides:
        field = settings.path_of(assignment)
        require(field not in SET_BY_FLAG, f"Set {field} with --{SET_BY_FLAG.get(field)}.")
    config = settings.assign(config, overrides, {Penalty: PENALTIES})
    return dataclasses.replace(config, data=data_source(config.data))


def restore_part(saved: Mapping[str, Any], kind: str, named: str | None) -> Any:
    """The saved `method` or `model`. A user's own is imported only if the command `named` it."""
    name = saved[f"{kind}_name"]
    if not is_users_own(name):
        require(named in (None, name), f"The run's {kind} is {name}. Leave --{kind} out.")
        return settings.from_plain(saved[kind], None, CLASSES)
    require(
        named is not None,
        f"This run uses its owner's {kind} {name!r}, and a run folder alone never loads code. "
        f"If you trust that code, pass it as --{kind}=module:attribute.",
    )
    assert named is not None
    template = find_method(named) if kind == "method" else find_model(named)
    expected = saved[kind][settings.TYPE_KEY]
    require(type(template).__name__ == expected, f"{named} is not the run's {kind}, {name!r}.")
    return settings.from_plain(saved[kind], template, CLASSES)


def restore_config(saved: Mapping[str, Any], method: Method, model: nn.Module) -> Config:
    template = dataclasses.replace(PIECEWISE, method=method, model=model)
    parts = {"method": settings.to_plain(method), "model": settings.to_plain(model)}
    return settings.from_plain({**saved, **parts}, template, CLASSES)


def default_workdir(config: Config) -> Path:
    data = Path(config.data).name.split(".")[0]
    words = [config.method_name.rpartition("/")[2], config.recipe, data]
    words += [f"eps{format_epsilon(config.epsilon)}", f"seed{config.seed}"]
    if config.fork:
        words = [Path(config.fork.run).name, f"fork{config.fork.epoch}", words[0], *words[3:]]
    return Path("runs", "-".join(words).replace("/", "_").replace(":", "_"))
