"""From an attack's name to its search."""

import zlib

from co_jax.evaluation.inputs import Settings
from co_jax.evaluation.names import ATTACKS, expanded, walks_of
from co_jax.evaluation.searches.apgd import APGD
from co_jax.evaluation.searches.fab import FAB
from co_jax.evaluation.searches.search import Objective, Search, SignSearch
from co_jax.evaluation.searches.square import Square
from co_jax.evaluation.searches.square_l2 import SquareL2

MOST_TARGETS = 9
TRANSFER_STEPS = 50
LOSSES = {"pgd": Objective.CROSS_ENTROPY, "cw": Objective.MARGIN}


def searches(settings: Settings, classes: int) -> dict[str, Search]:
    """In the order that they run."""
    targets = min(classes - 1, MOST_TARGETS)
    fixed: dict[str, Search] = {
        "fgsm": SignSearch(steps=1, restarts=1, step=1.0, random_start=False),
        "transfer": SignSearch(TRANSFER_STEPS, 1, settings.pgd_step, objective=Objective.LOG_ODDS),
        "apgd_ce": APGD(),
        "apgd_t": APGD(Objective.TARGETED_RATIO, restarts=targets),
        "fab_t": FAB(restarts=targets),
        "square": SquareL2() if settings.norm == "l2" else Square(),
        **settings.own,
    }

    def search(name: str) -> Search:
        if walks := walks_of(name):
            loss = LOSSES[walks.loss]
            return SignSearch(walks.steps, walks.restarts, settings.pgd_step, objective=loss)
        return fixed[name]

    return {name: search(name) for name in expanded(settings.names)}


def stream_of(name: str) -> int:
    """Of random draws. It does not depend on the other attacks, nor on where a user's file is."""
    return ATTACKS.index(name) if name in ATTACKS else zlib.crc32(name.rpartition(":")[2].encode())
