"""Refuses a step that was written in pixels, as papers write it, where a multiple of ε is meant."""

from co_jax import settings
from co_jax.attacks import PGD, SignStep
from co_jax.errors import require
from co_jax.radii import format_epsilon
from co_jax.types import Method

# In multiples of ε. Random starts lie across the ball, which is 2ε wide. The shortest published
# search, 50 steps of ε/30, covers a little more than this.
LEAST_REACH, PGD_STEPS = 1.6, 50
# A short training attack may be an experiment, but no one means a step below a tenth of ε.
LEAST_TRAINING_STEP = 0.1


def check_pgd_step(step: float, epsilon: float, name: str = "pgd_step", steps: int = 0) -> None:
    """A search of few `steps` may be meant to be weak, so it is held to the usual one's step."""
    steps = max(steps, PGD_STEPS)
    require(epsilon == 0 or steps * step >= LEAST_REACH, _too_short(name, step, steps, epsilon))


def check_steps(method: Method, evaluation_step: float, epsilon: float) -> None:
    """For a run that is about to train. A saved run opens whatever its steps are."""
    check_pgd_step(evaluation_step, epsilon, "evaluation_step")
    for attack in settings.nodes(method):
        if isinstance(attack, PGD | SignStep):
            steps = attack.steps if isinstance(attack, PGD) else 1
            require(
                epsilon == 0
                or not 0 < attack.step < LEAST_TRAINING_STEP
                or steps * attack.step >= 1,
                _too_short("the training attack's step", attack.step, steps, epsilon),
            )


def _too_short(name: str, step: float, steps: int, epsilon: float) -> str:
    moves = "one step" if steps == 1 else f"{steps} steps"
    return (
        f"At {step:.3g} ε each, {moves} cannot cross the ball: {name} is a multiple of ε, not a "
        f"number of pixels. For steps of {format_epsilon(step)} at ε = {format_epsilon(epsilon)}, "
        f"set it to {step / (epsilon or 1):.3g}."
    )
