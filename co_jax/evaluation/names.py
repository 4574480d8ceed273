"""The attacks' names: which there are, their order and their titles. Nothing here needs JAX."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from co_jax.errors import UserError, require

# What runs unless attacks are named. A place in it is part of that attack's random draws.
ATTACKS = ("fgsm", "pgd_50_10", "apgd_ce", "apgd_t", "square")
AUTOATTACK = ("apgd_ce", "apgd_t", "fab_t", "square")
TITLES = {
    "clean": "Clean",
    "fgsm": "FGSM",
    "transfer": "Transfer",
    "apgd_ce": "APGD-CE",
    "apgd_t": "targeted APGD",
    "fab_t": "targeted FAB",
    "square": "Square",
    "autoattack": "AutoAttack",
    "worst_case": "Worst case",
}
_FIRST, _LAST = ("fgsm", "transfer"), (*AUTOATTACK, "autoattack")
MOST_STEPS, MOST_RESTARTS = 100_000, 1000


class PGDBudget(NamedTuple):
    """What a name such as `pgd_20_5` stands for."""

    loss: str  # pgd for the cross-entropy, and cw for the margin
    steps: int
    restarts: int

    def __str__(self) -> str:
        return "_".join(map(str, self if self.restarts > 1 else self[:2]))


def pgd_budget(name: str) -> PGDBudget | None:
    found = re.fullmatch(r"(pgd|cw)_([0-9]{1,9})(?:_([0-9]{1,9}))?", name)
    return found and PGDBudget(found[1], int(found[2]), int(found[3] or 1))


def is_own(name: str) -> bool:
    return ":" in name


def is_standalone(name: str) -> bool:
    """It attacks every image that is right when clean, so its figure compares with others'.

    The rest attack only what is left to them.
    """
    return name not in AUTOATTACK


def title_of(name: str) -> str:
    if pgd_budget(name):
        return name.upper().replace("_", "-")
    return TITLES.get(name, name.removeprefix("python:"))


def canonical(name: str) -> str:
    """However it was typed: `PGD-20`, ` pgd_20` and `pgd_20_1` are all `pgd_20`."""
    if is_own(name):
        return name.strip()
    plain = name.strip().lower().replace("-", "_")
    if budget := pgd_budget(plain):
        require(
            0 < budget.steps <= MOST_STEPS and 0 < budget.restarts <= MOST_RESTARTS,
            f"{name} must have 1 to {MOST_STEPS:,} steps and 1 to {MOST_RESTARTS:,} starts.",
        )
        return str(budget)
    if plain not in (*_FIRST, *_LAST):
        raise UserError(
            f"Unknown attack {name!r}. Choose from: fgsm, pgd_K, pgd_K_R (K steps from each of R "
            f"starts), cw_K, cw_K_R, {', '.join(_LAST)}, transfer, or your own as file.py:search."
        )
    return plain


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Each once, as they run. AutoAttack takes in those of its parts that are named too."""
    given = set(map(canonical, names))
    given -= {*AUTOATTACK} if "autoattack" in given else set()
    budget = sorted(filter(None, map(pgd_budget, given)), key=lambda w: (w.loss == "cw", *w[1:]))
    every = [*_FIRST, *map(str, budget), *sorted(filter(is_own, given)), *_LAST]
    return tuple(name for name in every if name in given)


def expanded(names: Iterable[str]) -> list[str]:
    return [part for name in names for part in (AUTOATTACK if name == "autoattack" else [name])]
