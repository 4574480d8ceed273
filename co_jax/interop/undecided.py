"""The error that asks the user for what a weight file leaves open."""

from co_jax.errors import UserError

# By subject, the arguments of `load_weights` that answer. A command names its flags instead.
CURES = {
    "checkpoint": "Choose one with checkpoint=NAME.",
    "normalisation": (
        "Give the Network its mean and deviation, or pass stated=['normalisation'] for raw pixels."
    ),
    "shortcut": "Give the model shortcut='raw', or pass stated=['shortcut'] for 'activated'.",
}


class Undecided(UserError):
    def __init__(self, subject: str, cause: str) -> None:
        super().__init__(subject, cause)
        self.subject, self.cause = subject, cause

    def __str__(self) -> str:
        return f"{self.cause} {CURES[self.subject]}"
