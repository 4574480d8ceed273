"""The versions of a run folder, and the fields of a configuration that each one added.

A new field must not rename what is on disk. So older runs read it at the value that they had in
effect, and at that value it is left out of the digests that name runs and evaluations.
"""

from collections.abc import Callable, Mapping
from typing import Any

FORMAT_VERSION = 2
# By class, the fields that format 1 lacks.
ADDED_FIELDS: dict[str, dict[str, Any]] = {
    "Config": {"search_precision": "auto"},
}
Fields = Mapping[str, Any]


def with_added_fields(plain: Any) -> Any:
    return _change_nodes(plain, lambda node, added: {**added, **node})


def without_added_fields(plain: Any) -> Any:
    """As format 1 would have written it, but for the added fields that were set."""
    return _change_nodes(
        plain, lambda node, added: {k: v for k, v in node.items() if (k, v) not in added.items()}
    )


def _change_nodes(plain: Any, change: Callable[[Fields, Fields], Fields]) -> Any:
    if not isinstance(plain, dict):
        return plain
    node = {name: _change_nodes(child, change) for name, child in plain.items()}
    return change(node, ADDED_FIELDS.get(str(node.get("type")), {}))
