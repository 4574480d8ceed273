"""The works that can be timed, and a user's choice among them."""

import dataclasses
import importlib.util
from collections.abc import Sequence
from typing import NamedTuple

from co_jax.errors import choose, require
from co_jax.models import MODELS
from co_jax.options.resolve import make_config


class Comparison(NamedTuple):
    title: str
    contender: str  # the class's name on both sides
    peer: str
    cpu_warm_ups: int  # after the first call; the heap grows over the first few
    cpu_rounds: int


COMPARISONS = {
    "rs_fgsm_wo_proj": Comparison("rs_fgsm_wo_proj step", "Steps", "torch", 3, 9),
    "pgd": Comparison("PGD-10 step", "Steps", "torch", 1, 3),
    "grad_align": Comparison("GradAlign step", "Steps", "torch", 2, 3),
    "pgd_50_10": Comparison("PGD-50-10", "Pgd", "torchattacks", 1, 3),
    "deepfool": Comparison("DF²", "DeepFool", "foolbox", 2, 7),
    "autoattack": Comparison("AutoAttack", "AutoAttack", "pyautoattack", 0, 1),
}
USUAL_WORKS = tuple(work for work in COMPARISONS if work != "autoattack")  # it takes minutes
TRAININGS = {"sprint": "sprint", "sprint_small": "sprint_small", "train_mnist": "mnist"}  # recipes
RACED_JOBS = (*TRAININGS, "evaluate")  # each beside a PyTorch script
WHOLE_JOBS = (*RACED_JOBS, "tools")
WORKS = (*COMPARISONS, "overheads", "scaling", "methods", "streaming", "extra_data", *WHOLE_JOBS)
# Of a training. Wong et al.'s recipe runs beside `sprint` alone.
SIDES = {
    "co_jax": "co_jax",
    "float32": "PyTorch, float32",
    "bfloat16": "PyTorch, bfloat16",
    "compiled": "PyTorch, bfloat16, compiled",
    "wong_float32": "Wong et al. in PyTorch, float32",
    "wong_bfloat16": "Wong et al. in PyTorch, bfloat16",
}
USUAL_SIDES = tuple(side for side in SIDES if side != "compiled")  # it compiles for minutes
INSTALL = {
    "torch": "pip install torch",
    "torchattacks": "pip install --no-deps torchattacks",
    "foolbox": "pip install foolbox",
    "pyautoattack": "pip install pyautoattack",
}


@dataclasses.dataclass(frozen=True)
class Request:
    """The user's choices. None leaves a size to the device."""

    works: Sequence[str] = USUAL_WORKS
    data: str | None = None
    mnist_data: str | None = None
    model: str = "preact_resnet18"
    overrides: Sequence[str] = ()
    batch_size: int | None = None
    rounds: int | None = None
    examples: int | None = None
    epochs: int | None = None
    train_examples: int | None = None
    alone: bool = False
    sides: Sequence[str] | None = None
    batches: int | None = None
    seconds: float | None = None
    warm: bool = True

    def sides_of(self, work: str) -> list[str]:
        given = self.sides or USUAL_SIDES
        return [s for s in SIDES if s in given and (work == "sprint" or not s.startswith("wong"))]

    def __post_init__(self) -> None:
        for work in self.works or [""]:
            choose("work", work, dict.fromkeys(WORKS))
        require(
            self.epochs is None or set(self.works) & set(WHOLE_JOBS),
            f"--epochs goes with a --work of {', '.join(WHOLE_JOBS)}.",
        )
        require(
            self.mnist_data is None or {"train_mnist", "tools"} & set(self.works),
            "--mnist_data goes with a --work of train_mnist or tools. Others take --data.",
        )
        for side in [] if self.sides is None else self.sides or [""]:
            choose("side", side, SIDES)
        trainings = [work for work in self.works if work in TRAININGS]
        for flag in ("sides", "seconds"):
            require(
                getattr(self, flag) is None or trainings,
                f"--{flag} goes with a --work of {', '.join(TRAININGS)}.",
            )
        require(
            all(map(self.sides_of, trainings)) and (self.batches is None or "sprint" in trainings),
            "Wong et al.'s sides, and --batches, go with --work=sprint alone.",
        )
        require(not (self.alone and self.sides), "Give --alone or --sides, not both.")
        choose("model", self.model, MODELS)
        for assignment in self.overrides:
            require(
                assignment.startswith("model."),
                f"--set={assignment} would not reach PyTorch. Only model.* can be set here.",
            )
        make_config(None, model=self.model, overrides=self.overrides)


def require_peers(works: Sequence[str]) -> list[str]:
    peers = [COMPARISONS[work].peer for work in works if work in COMPARISONS]
    needs_torch = peers or set(works) & {*RACED_JOBS, "streaming"}
    peers = list(dict.fromkeys(["torch", *peers])) if needs_torch else []
    missing = [peer for peer in peers if importlib.util.find_spec(peer) is None]
    require(
        not missing,
        f"The comparison needs {' and '.join(missing)}: run "
        f"`{' && '.join(INSTALL[peer] for peer in missing)}`, or pass --alone to time only co_jax.",
    )
    return peers
