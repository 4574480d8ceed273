"""Attacks: pure, jittable maps from (key, classifier, batch, epsilon) to a perturbation."""

from co_jax.attacks.linearized import DeepFoolStep
from co_jax.attacks.pgd import PGD
from co_jax.attacks.rescaled import Magnified, Shortened
from co_jax.attacks.single_step import (
    MultiGrad,
    NoiseAblation,
    RandomLengthStep,
    SignStep,
    TwoStartStep,
    ZeroGrad,
)
from co_jax.attacks.starts import CORNER, NO_NOISE, UNIFORM, Start
from co_jax.attacks.threat import in_norm

FGSM = SignStep(project=False)
RS_FGSM = SignStep(UNIFORM)
RS_FGSM_WO_PROJ = SignStep(UNIFORM, project=False)
N_FGSM = SignStep(Start(radius=2.0), project=False)
DF_INF_1 = DeepFoolStep()

__all__ = [
    "CORNER",
    "DF_INF_1",
    "FGSM",
    "NO_NOISE",
    "N_FGSM",
    "PGD",
    "RS_FGSM",
    "RS_FGSM_WO_PROJ",
    "UNIFORM",
    "DeepFoolStep",
    "Magnified",
    "MultiGrad",
    "NoiseAblation",
    "RandomLengthStep",
    "Shortened",
    "SignStep",
    "Start",
    "TwoStartStep",
    "ZeroGrad",
    "in_norm",
]
