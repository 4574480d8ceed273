"""What one training step does. `co_jax.options.presets` names the published compositions."""

from co_jax.methods.adversarial import Adversarial
from co_jax.methods.dropout import ScheduledDropout
from co_jax.methods.free import Free
from co_jax.methods.nuclear import NuclearNorm
from co_jax.methods.penalties import Aaer, AdaptiveElle, Elle, GradAlign, Stateless
from co_jax.methods.priors import MomentumPrior
from co_jax.methods.sora import Sora
from co_jax.methods.switching import SwitchToPGD

__all__ = [
    "Aaer",
    "AdaptiveElle",
    "Adversarial",
    "Elle",
    "Free",
    "GradAlign",
    "MomentumPrior",
    "NuclearNorm",
    "ScheduledDropout",
    "Sora",
    "Stateless",
    "SwitchToPGD",
]
