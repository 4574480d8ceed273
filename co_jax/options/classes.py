"""The only classes that a saved configuration can name, beside those of the user's own parts.

Run folders hold these names for good. To rename or drop one, add a migration (`runs/formats.py`).
"""

from co_jax import attacks, methods, models
from co_jax.data.augmentation import Augmentation
from co_jax.data.extra import ExtraData
from co_jax.guard import Guard
from co_jax.optimizers import OptaxOptimizer, Optimizer, Schedule
from co_jax.options.config import Config, Fork, Pretrained

CLASSES: dict[str, type] = {
    "Config": Config,
    "Fork": Fork,
    "Pretrained": Pretrained,
    "ExtraData": ExtraData,
    "Guard": Guard,
    "Optimizer": Optimizer,
    "OptaxOptimizer": OptaxOptimizer,
    "Schedule": Schedule,
    "Augmentation": Augmentation,
    "Start": attacks.Start,
    "SignStep": attacks.SignStep,
    "TwoStartStep": attacks.TwoStartStep,
    "NoiseAblation": attacks.NoiseAblation,
    "ZeroGrad": attacks.ZeroGrad,
    "RandomLengthStep": attacks.RandomLengthStep,
    "MultiGrad": attacks.MultiGrad,
    "DeepFoolStep": attacks.DeepFoolStep,
    "Magnified": attacks.Magnified,
    "Shortened": attacks.Shortened,
    "PGD": attacks.PGD,
    "Adversarial": methods.Adversarial,
    "ScheduledDropout": methods.ScheduledDropout,
    "SwitchToPGD": methods.SwitchToPGD,
    "Free": methods.Free,
    "MomentumPrior": methods.MomentumPrior,
    "NuclearNorm": methods.NuclearNorm,
    "Sora": methods.Sora,
    "Trades": methods.Trades,
    "Gat": methods.Gat,
    "Atas": methods.Atas,
    "FusedPrior": methods.FusedPrior,
    "UniversalPrior": methods.UniversalPrior,
    "ConvergeSmooth": methods.ConvergeSmooth,
    "Liet": methods.Liet,
    "Lap": methods.Lap,
    "GradAlign": methods.GradAlign,
    "Elle": methods.Elle,
    "AdaptiveElle": methods.AdaptiveElle,
    "Aaer": methods.Aaer,
    "PreActResNet18": models.PreActResNet18,
    "ResNet18": models.ResNet18,
    "WideResNet": models.WideResNet,
    "ResNet50": models.ResNet50,
    "SmallResNet": models.SmallResNet,
    "ViT": models.ViT,
    "MnistCNN": models.MnistCNN,
}
