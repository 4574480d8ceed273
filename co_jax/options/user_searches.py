"""Finds the user's own searches among the attacks of an evaluation."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from co_jax import settings
from co_jax.errors import require
from co_jax.evaluation.inputs import OwnSearch
from co_jax.evaluation.names import MOST_RESTARTS, MOST_STEPS, is_own
from co_jax.evaluation.searches import Objective
from co_jax.options.fingerprints import fingerprint
from co_jax.options.user_code import OBJECT_PREFIX, checked_hashable, instance_of

MEMBERS = ("steps", "restarts", "objective", "uses_gradient", "start", "update")


def find_attacks(given: Any) -> list[str | OwnSearch] | None:
    """From a list or a comma list of names, `file.py:search`es and searches."""
    if given is None:
        return None
    listed = [given] if settings.is_node(given) else given
    found: list[str | OwnSearch] = []
    for each in given.split(",") if isinstance(given, str) else listed:
        if isinstance(each, OwnSearch) or (isinstance(each, str) and not is_own(each)):
            found.append(each)
            continue
        search = _checked(each.strip() if isinstance(each, str) else each)
        name = each.strip() if isinstance(each, str) else OBJECT_PREFIX + type(search).__name__
        taken = {own.name: own.search for own in found if isinstance(own, OwnSearch)}
        is_free = taken.get(name, search) == search
        found.append(OwnSearch(name if is_free else f"{name}{len(taken) + 1}", search))
    return found


def _checked(given: Any) -> Any:
    search = instance_of(given)
    called = given if isinstance(given, str) else f"A {type(search).__name__}"
    require(
        settings.is_node(search) and all(hasattr(search, member) for member in MEMBERS),
        f"{called} is not a search: a frozen dataclass with {', '.join(MEMBERS)}. "
        "examples/my_search.py is one.",
    )
    require(
        isinstance(search.objective, Objective)
        and 0 <= search.steps <= MOST_STEPS
        and 0 < search.restarts <= MOST_RESTARTS,
        f"{called} needs an Objective, up to {MOST_STEPS:,} steps and 1 to {MOST_RESTARTS:,} "
        "restarts.",
    )
    return checked_hashable(given, search)


def search_digests(attacks: Sequence[str | OwnSearch] | None) -> dict[str, str]:
    """Of each own search's fields and code, so that an edit never reuses a result."""
    texts = {
        each.name: json.dumps([settings.to_plain(each.search), fingerprint(each.search)])
        for each in attacks or ()
        if isinstance(each, OwnSearch)
    }
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}
