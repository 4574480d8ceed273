"""What one training step does. `co_jax.options.presets` names the published compositions."""

from co_jax.methods.adversarial import Adversarial
from co_jax.methods.distances import Gat, NuclearNorm, Trades
from co_jax.methods.dropout import ScheduledDropout
from co_jax.methods.free import Free
from co_jax.methods.layerwise import Lap
from co_jax.methods.penalties import Aaer, AdaptiveElle, Elle, GradAlign, Stateless
from co_jax.methods.priors import Atas, FusedPrior, MomentumPrior
from co_jax.methods.smoothing import ConvergeSmooth
from co_jax.methods.sora import Sora
from co_jax.methods.switching import SwitchToPGD
from co_jax.methods.universal import Liet, UniversalPrior

__all__ = [
    "Aaer",
    "AdaptiveElle",
    "Adversarial",
    "Atas",
    "ConvergeSmooth",
    "Elle",
    "Free",
    "FusedPrior",
    "Gat",
    "GradAlign",
    "Lap",
    "Liet",
    "MomentumPrior",
    "NuclearNorm",
    "ScheduledDropout",
    "Sora",
    "Stateless",
    "SwitchToPGD",
    "Trades",
    "UniversalPrior",
]
