"""From the names and values that a user types, or that a run saved, to a Config."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn

from co_jax import settings
from co_jax.attacks import Start, in_norm
from co_jax.data import NAMES, Dataset
from co_jax.data.batches import default_validation
from co_jax.data.description import recipes_normalisation
from co_jax.data.extra import ExtraData, find_extra_data
from co_jax.errors import UserError, choose, require, unknown
from co_jax.guard import Guard
from co_jax.interop.finetuning import Beginning, begin_from
from co_jax.interop.hub import HUB, weights_path
from co_jax.models import MODELS
from co_jax.models.nnx_model import NNXModel
from co_jax.network import Network
from co_jax.norms import NORMS
from co_jax.options.classes import CLASSES
from co_jax.options.config import Config, Pretrained
from co_jax.options.fingerprints import fingerprint
from co_jax.options.presets import METHODS, PENALTIES, PIECEWISE, RECIPES
from co_jax.options.user_code import (
    as_linen,
    find_method,
    find_model,
    find_optimizer,
    import_attribute,
    is_users_own,
)
from co_jax.radii import format_epsilon
from co_jax.settings import as_key
from co_jax.types import Method, Penalty

KINDS = ("method", "model")
SET_BY_FLAG = {"recipe": "recipe", "method_name": "method", "model_name": "model", "fork": "fork"}


def data_source(text: str) -> str:
    """A name as it is; a path made absolute, so that other commands find it from anywhere."""
    is_name = text in NAMES or text.startswith("tfds:")
    path = Path(text).expanduser()
    return str(path.resolve()) if not is_name and text and path.exists() else text


def pretrained(source: str | Path) -> Pretrained:
    path = weights_path(source)
    # Not resolved: the hub's files are links to others that have no suffix.
    name = str(source) if str(source).startswith(HUB) else str(path.absolute())
    return Pretrained(name, _file_digest(path, path.stat().st_mtime_ns, path.stat().st_size))


@functools.cache
def _file_digest(path: Path, *state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def make_config(
    method: str | Method | None,
    recipe: str | Config = "piecewise",
    *,
    model: Any = None,
    optimizer: Any = None,
    overrides: Sequence[str] = (),
    **fields: Any,
) -> Config:
    """A recipe, or a configuration to start from, with your choices. None changes nothing.

    Args:
        method: A built-in name, `file.py:attribute`, or the method itself.
        recipe: A recipe's name, or a configuration.
        model: A built-in name, `file.py:attribute`, a Linen module or an NNX module.
        optimizer: Any Optax optimiser, or its `file.py:attribute`.
        overrides: Settings by their paths, as `["method.attack.step=0.5"]`.
        **fields: Settings at the top, such as `epochs`, `epsilon`, `norm`, `seed` or `guard`.
            `weights` is a file to start from, and `extra_data` one or more of extra images.
    """
    called = fields.pop("method_name", None)  # a study names its objects
    allowed = [name for name in settings.field_names(Config) if name not in SET_BY_FLAG]
    for name in fields.keys() - {*allowed}:
        raise unknown("setting", name, allowed)
    overrides = [overrides] if isinstance(overrides, str) else overrides
    config = recipe if isinstance(recipe, Config) else choose("recipe", recipe, RECIPES).config
    config = truly_named(config)
    changes = {name: value for name, value in fields.items() if value is not None}
    if isinstance(changes.get("weights"), str | Path):
        changes["weights"] = pretrained(changes["weights"])
    for assignment in (each for each in overrides if settings.path_of(each) == "extra_data"):
        changes["extra_data"] = assignment.partition("=")[2].strip()  # as a study's row sets it
    overrides = [each for each in overrides if settings.path_of(each) != "extra_data"]
    if not isinstance(extra := changes.get("extra_data"), ExtraData | None):
        changes["extra_data"] = None if str(extra) == "none" else find_extra_data(extra)
    if isinstance(changes.get("guard"), bool):
        overrides = [f"guard={changes.pop('guard')}", *overrides]
    require(
        changes.get("norm", config.norm) == config.norm or "epsilon" in changes,
        f"Give `epsilon` with `norm`: {format_epsilon(config.epsilon)} is a radius in "
        f"{NORMS[config.norm].title}.",
    )
    if method is not None:
        found = find_method(method)
        if not choose("recipe", config.recipe, RECIPES).clips_start:
            found = settings.replace_everywhere(found, Start, clip=False)
        name = method if isinstance(method, str) else called or name_of(found)
        changes |= {"method_name": name, "method": found}
        overrides = [*_adjustments(name, recipe, overrides, changes), *overrides]
    if model is not None:
        module = find_model(model)
        stem = getattr(RECIPES[config.recipe].config.model, "stem", "small")
        if isinstance(model, str) and model in MODELS and getattr(module, "stem", None) == "small":
            module = module.clone(stem=stem)  # a recipe for large images keeps its stem
        name = model if isinstance(model, str) else name_of(module)
        changes |= {"model_name": name, "model": module}
    if optimizer is not None:
        changes["optimizer"] = find_optimizer(optimizer)
    config = dataclasses.replace(config, **changes)
    for assignment in overrides:
        field = settings.path_of(assignment)
        require(field not in SET_BY_FLAG, f"Set {field} with `{SET_BY_FLAG.get(field)}`.")
        require(field != "norm", "Set norm with `norm`.")
        require(
            field.partition(".")[0] != "weights"
            or (config.weights and field in ("weights.mean", "weights.deviation")),
            "Name the first weights with `weights`. Then weights.mean and .deviation can be set.",
        )
        require(not field.startswith("extra_data."), "Name the extra images with `extra_data`.")
        has_guard = config.guard or "guard" in map(settings.path_of, overrides)
        if field.startswith("guard.") and not has_guard:
            raise settings.UnknownFieldError(f"Pass `guard=True` to set {field}.", field)
    guards = {"true": config.guard or Guard(), "false": None}
    named: Any = {Penalty: PENALTIES, Guard: guards}
    config = settings.assign(config, overrides, named)
    is_share_set = "extra_share" in (*changes, *map(settings.path_of, overrides))
    require(
        config.extra_data or "extra_data" in changes or not is_share_set,
        "extra_share is the share of extra images. Name their files with `extra_data`.",
    )
    check_norm(config)
    return _as_named(dataclasses.replace(config, data=data_source(config.data)))


def check_norm(config: Config) -> None:
    try:
        bound = config.bound_method
    except UserError as error:
        raise UserError(f"{config.method_name} cannot train in {config.norm}. {error}") from None
    require(
        config.norm == "linf" or as_key(in_norm(bound.attack, config.norm)) == as_key(bound.attack),
        f"Make the attack of {config.method_name} one of its fields, so that it can be put in "
        f"{NORMS[config.norm].title}.",
    )
    stated = {getattr(part, "threat_norm", "linf") for part in settings.nodes(config.method)}
    for other in stated - {"linf", config.norm}:
        raise UserError(
            f"The method has a part in {choose('norm', other, NORMS).title}, and the run is in "
            f"{NORMS[config.norm].title}. Pass `norm={other}`."
        )


def _adjustments(
    method: str, recipe: str | Config, overrides: Sequence[str], fields: Mapping[str, Any]
) -> Iterator[str]:
    """Those that the user has not set. A fork takes only the method's, and keeps the rest."""
    name = recipe.recipe if isinstance(recipe, Config) else recipe
    chosen = (
        *(f"{settings.path_of(each)}." for each in overrides),
        *(f"{f}." for f in fields if f != "method"),
    )
    for adjustment in RECIPES[name].adjustments.get(method, ()):
        path = settings.path_of(adjustment)
        applies = isinstance(recipe, str) or path.startswith("method.")
        if applies and not f"{path}.".startswith(chosen):
            yield adjustment


def _as_named(config: Config) -> Config:
    return dataclasses.replace(config, named=(config.method, config.model))


def truly_named(config: Config) -> Config:
    """Names anew a method or model that was swapped in, as by `dataclasses.replace`."""
    parts = zip(KINDS, (config.method, config.model), config.named or (None, None), strict=True)
    names: dict[str, Any] = {
        f"{kind}_name": name_of(part)
        for kind, part, named in parts
        if as_key(part) != as_key(named)
    }
    return _as_named(dataclasses.replace(config, **names))


def name_of(part: Any) -> str:
    """A preset's name, or the first class that is not built in, or else `custom`."""
    if fingerprint(part):
        kinds = [type(node) for node in settings.nodes(part)]
        kinds = [part.graph.kind] if isinstance(part, NNXModel) else kinds
        kind = next((each for each in kinds if each not in CLASSES.values()), kinds[0])
        return f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(part, nn.Module):
        return next((name for name, each in MODELS.items() if type(each) is type(part)), "custom")
    for name, method in METHODS.items():
        if part in (method, settings.replace_everywhere(method, Start, clip=False)):
            return name
    return "custom"


def own_code(config: Config) -> dict[str, str]:
    """The digest of the user's own code in the method and in the model, if they have any."""
    return {kind: code for kind in KINDS if (code := fingerprint(getattr(config, kind)))}


def needs_own_code(saved: Mapping[str, Any], kind: str) -> bool:
    is_built_in = set(settings.class_names(saved[kind])) <= CLASSES.keys()
    return is_users_own(saved[f"{kind}_name"]) or not is_built_in


def restore_part(saved: Mapping[str, Any], kind: str, named: Any) -> Any:
    """The saved `method` or `model`. A user's own is `named` by `module:attribute`, or passed."""
    name = saved[f"{kind}_name"]
    if not needs_own_code(saved, kind):
        require(named in (None, name), f"The run's {kind} is {name}. Leave `{kind}` out.")
        return settings.from_plain(saved[kind], None, CLASSES)
    wanted = [each for each in settings.class_names(saved[kind]) if each not in CLASSES]
    name = name if is_users_own(name) else wanted[0]
    require(
        named is not None,
        f"This run uses its owner's {kind} {name!r}, and a run folder alone never loads code. "
        f"If you trust that code, pass it as `{kind}=module:attribute`; Python takes the "
        "object too.",
    )
    given = import_attribute(named) if isinstance(named, str) and is_users_own(named) else named
    given = as_linen(given)
    own = {type(node).__name__: node for node in settings.nodes(given)}
    own |= {given.__name__: given} if isinstance(given, type) else {}
    require(own and set(wanted) <= own.keys(), f"{named} is not the run's {kind}, {name!r}.")
    return settings.from_plain(
        saved[kind], given if settings.is_node(given) else None, CLASSES | own
    )


def restore_config(
    saved: Mapping[str, Any], method: Method, model: nn.Module, optimizer: Any = None
) -> Config:
    """`optimizer` is the user's own, if the run had one. Without it, the result cannot train."""
    template = dataclasses.replace(PIECEWISE, method=method, model=model)
    if optimizer is not None:
        template = dataclasses.replace(template, optimizer=find_optimizer(optimizer))
        by_layer = {name: saved["optimizer"][name] for name in ("frozen", "rates")}  # set later
        is_same = settings.to_plain(template.optimizer) | by_layer == saved["optimizer"]
        require(
            is_same, "That `optimizer` is not the run's. Pass the one that it was trained with."
        )
    parts = {"method": settings.to_plain(method), "model": settings.to_plain(model)}
    return _as_named(settings.from_plain({**saved, **parts}, template, CLASSES))


def validation_count(config: Config, dataset: Dataset) -> int:
    if config.validation is None:
        return default_validation(len(dataset.train_labels))
    return config.validation


def beginning(config: Config, dataset: Dataset) -> Beginning:
    """Reads the file that the run starts from."""
    weights = config.weights
    assert weights is not None
    require(
        pretrained(weights.file).sha256 == weights.sha256,
        f"{weights.file} is no longer the file that the run started from. Restore it.",
    )
    usual = Network(config.model, *recipes_normalisation(dataset, config.standardize))
    if weights.is_fitted or weights.mean is None or weights.deviation is None:
        return begin_from(weights.file, Network(config.model), dataset, usual)
    network = Network(config.model, weights.mean, weights.deviation)
    return begin_from(weights.file, network, dataset, usual, ("normalisation",))


def fitted(config: Config, dataset: Dataset) -> tuple[Config, Beginning | None]:
    """The configuration that a run saves, and its first weights if they had to be read for that."""
    config = dataclasses.replace(config, validation=validation_count(config, dataset))
    if config.weights is None or config.weights.is_fitted:
        return config, None
    begun = beginning(config, dataset)
    found = begun.network
    model = found.with_fields(num_classes=config.model.num_classes).module
    weights = dataclasses.replace(
        config.weights, mean=found.mean, deviation=found.deviation, is_fitted=True
    )
    changed = dataclasses.replace(config, model=model, weights=weights)
    return dataclasses.replace(changed, named=(config.method, model)), begun
