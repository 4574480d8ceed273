"""The versions of a run folder, and the fields of a configuration that each one added.

A new field must not rename what is on disk. So older runs read it at the value that they had in
effect, and at that value it is left out of the digests that name runs and evaluations.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

FORMAT_VERSION = 5
# A configuration's other fields are all added ones, and older runs had their defaults in effect.
FIRST_CONFIG_FIELDS = {
    *("recipe", "method_name", "method", "model_name", "model", "data", "epsilon", "epochs"),
    *("batch_size", "seed", "optimizer", "augmentation", "standardize", "label_smoothing"),
    *("average_decay", "validation", "monitor_examples", "measure", "evaluation_step", "precision"),
    *("deterministic", "checkpoint_every", "checkpoint_seconds", "stop_on_collapse", "patience"),
    "fork",
}
# By other classes, the fields that format 1 lacks.
ADDED_FIELDS: dict[str, dict[str, Any]] = {
    "Fork": {"accuracy": None},
    "Optimizer": {"clip_norm": None, "adam_rate": 0.01, "frozen": [], "rates": []},
    "OptaxOptimizer": {"frozen": [], "rates": []},
    "Augmentation": {"cutout": 0, "resized_crop": None, "cutmix": 0.0},
    "PreActResNet18": {"shortcut": "activated", "stem": "small", "activation": "relu"},
    "ResNet18": {"stem": "small", "activation": "relu"},
    "WideResNet": {"shortcut": "activated", "stem": "small", "activation": "relu"},
    "MnistCNN": {"activation": "relu"},
    "Atas": {"unit": None},
}
# Before that format, a class of one of these names was a user's.
ADDED_CLASSES = {
    **dict.fromkeys(["Trades", "Gat", "Atas", "FusedPrior", "UniversalPrior", "ConvergeSmooth"], 4),
    **{"Liet": 4, "Lap": 4, "ResNet50": 4, "ViT": 4, "SmallResNet": 5, "ExtraData": 5},
}
Fields = Mapping[str, Any]
Traces = dict[str, str]  # by part, its trace's digest; and as `tracer`, what traced them


def changed_traces(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Those under other libraries, or from before format 5, tell nothing. The source decides."""
    if saved.get("tracer") != now.get("tracer"):
        return []
    changed = [part for part in now if saved.get(part, now[part]) != now[part]]
    return ["model"] if "model" in changed else changed  # the others' traces hold the model's


def with_added_fields(config: Fields) -> dict[str, Any]:
    """A user's own part is left alone, as its classes may share a name with ours."""
    own = {kind: config[kind] for kind in ("method", "model") if is_named_as_own(config, kind)}
    return _change_nodes(config, lambda node, added: {**node, **added, **node}) | own


def with_own_namesakes(config: Fields, version: int) -> Fields:
    """Format 1 could save a part that was swapped in under the name of the one it replaced."""
    names = {
        f"{kind}_name": f"python:{part['type']}"
        for kind in ("method", "model")
        if isinstance(part := config.get(kind), dict) and not is_named_as_own(config, kind)
        if version < ADDED_CLASSES.get(str(part.get("type")), 0)
    }
    return {**config, **names}


def is_named_as_own(config: Fields, kind: str) -> bool:
    return kind in config and ":" in str(config.get(f"{kind}_name"))


def comparable(config: Fields) -> dict[str, Any]:
    """Equal for two configurations that differ only in the format that wrote them."""
    return with_added_fields(without_added_fields(config))


def without_added_fields(plain: Any) -> Any:
    """As format 1 would have written it, but for the added fields that were set."""
    return _change_nodes(
        plain, lambda node, added: {k: v for k, v in node.items() if (k, v) not in added.items()}
    )


@functools.cache
def _added_fields() -> dict[str, dict[str, Any]]:
    # Not above, as reading an evaluation needs no JAX.
    from co_jax import settings
    from co_jax.options.config import Config

    added = [name for name in settings.field_names(Config) if name not in FIRST_CONFIG_FIELDS]
    return ADDED_FIELDS | {
        "Config": {name: settings.to_plain(getattr(Config, name)) for name in added}
    }


def _change_nodes(plain: Any, change: Callable[[Fields, Fields], Fields]) -> Any:
    if not isinstance(plain, dict):
        return plain
    node = {name: _change_nodes(child, change) for name, child in plain.items()}
    return change(node, _added_fields().get(str(node.get("type")), {}))
