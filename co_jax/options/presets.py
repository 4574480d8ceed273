"""Each published method and recipe, as a short composition. docs/methods.md gives the sources."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from co_jax.attacks import (
    CORNER,
    DF_INF_1,
    FGSM,
    N_FGSM,
    PGD,
    RS_FGSM,
    RS_FGSM_WO_PROJ,
    UNIFORM,
    DeepFoolStep,
    Magnified,
    MultiGrad,
    NoiseAblation,
    Shortened,
    SignStep,
    Start,
    TwoStartStep,
    ZeroGrad,
)
from co_jax.data.augmentation import Augmentation
from co_jax.methods import (
    Aaer,
    AdaptiveElle,
    Adversarial,
    Atas,
    ConvergeSmooth,
    Elle,
    Free,
    FusedPrior,
    Gat,
    GradAlign,
    Lap,
    Liet,
    MomentumPrior,
    NuclearNorm,
    ScheduledDropout,
    Sora,
    SwitchToPGD,
    Trades,
    UniversalPrior,
)
from co_jax.models import MODELS, PreActResNet18, SmallResNet
from co_jax.optimizers import Optimizer, Schedule
from co_jax.options.config import Config
from co_jax.types import Method, Penalty

WONG_RS_FGSM = SignStep(UNIFORM, step=1.25)
UNCLIPPED_FGSM = SignStep(project=False, clip=False)

METHODS: dict[str, Method] = {
    # Kang and Moosavi-Dezfooli
    "standard": Adversarial(None),
    "fgsm": Adversarial(FGSM),
    "rs_fgsm": Adversarial(RS_FGSM),
    "rs_fgsm_wo_proj": Adversarial(RS_FGSM_WO_PROJ),
    "boundary_rs_fgsm": Adversarial(SignStep(CORNER, step=1.5)),
    "boundary_rs_fgsm_wo_proj": Adversarial(SignStep(CORNER, project=False)),
    "r_fgsm": Adversarial(SignStep(Start("corner", radius=0.5), step=0.5)),
    "magnified_rs_fgsm": Adversarial(Magnified(RS_FGSM)),
    "diff_rs_fgsm": Adversarial(TwoStartStep(UNIFORM)),
    "df_inf_1": Adversarial(DF_INF_1),
    "rs_df_inf_1": Adversarial(DeepFoolStep(UNIFORM)),
    "pgd": Adversarial(PGD(steps=10, step=0.2)),
    "noise_ablation": Adversarial(NoiseAblation(UNIFORM, noise_in_sum=False)),
    # The remedies that they discuss
    "grad_align": Adversarial(FGSM, GradAlign(reuse_gradient=True)),
    "dropout_schedule": ScheduledDropout(FGSM),
    "switch_to_pgd": SwitchToPGD(WONG_RS_FGSM),
    "step_size_search": Adversarial(Shortened(WONG_RS_FGSM)),
    # Others
    "free": Free(),
    "n_fgsm": Adversarial(N_FGSM),
    "zero_grad": Adversarial(ZeroGrad(UNIFORM, step=2.0)),
    "multi_grad": Adversarial(MultiGrad(step=2.0)),
    "elle": Adversarial(UNCLIPPED_FGSM, Elle()),
    "elle_a": Adversarial(UNCLIPPED_FGSM, AdaptiveElle()),
    "rs_aaer": Adversarial(WONG_RS_FGSM, Aaer()),
    "n_aaer": Adversarial(N_FGSM, Aaer(loss_weight=(1.5, 8.5), logit_weight=(0.15, 1.5))),
    "fgsm_mep": MomentumPrior(),
    "nuat": NuclearNorm(),
    "sora": Sora(),
    "trades": Trades(),
    "gat": Gat(),
    "atas": Atas(),
    "fgsm_pco": FusedPrior(),
    "fgsm_uap": UniversalPrior(),
    "fgsm_cuap": UniversalPrior(by_class=True),
    "converge_smooth": ConvergeSmooth(),
    "liet": Liet(),
    "lap": Lap(),
}

# As papers print them.
METHOD_TITLES = {
    **{name: name.upper().replace("_", "-") for name in METHODS},
    **{"standard": "Standard", "free": "Free", "nuat": "NuAT", "r_fgsm": "R+FGSM"},
    **{"rs_fgsm_wo_proj": "RS-FGSM-wo-Proj", "boundary_rs_fgsm": "Boundary-RS-FGSM"},
    **{"boundary_rs_fgsm_wo_proj": "Boundary-RS-FGSM-wo-Proj", "diff_rs_fgsm": "Diff-RS-FGSM"},
    **{"magnified_rs_fgsm": "Magnified-RS-FGSM", "df_inf_1": "DF∞-1", "rs_df_inf_1": "RS-DF∞-1"},
    **{"grad_align": "GradAlign", "zero_grad": "ZeroGrad", "multi_grad": "MultiGrad"},
    **{"noise_ablation": "Noise ablation", "dropout_schedule": "Dropout schedule"},
    **{"switch_to_pgd": "Switch to PGD", "step_size_search": "Step-size search"},
    "converge_smooth": "ConvergeSmooth",
}

# Methods with no authors' code to follow; tables say so.
AFTER_AUTHORS = {"dropout_schedule": "Vivek and Babu", "switch_to_pgd": "Li et al."}

PENALTIES: dict[str, Penalty] = {
    "grad_align": GradAlign(),
    "elle": Elle(),
    "elle_a": AdaptiveElle(),
    "aaer": Aaer(),
}


class Recipe(NamedTuple):
    config: Config
    clips_start: bool = True  # False leaves every method's random start outside [0, 1]
    # By method, the settings without which it learns nothing under this recipe.
    adjustments: Mapping[str, Sequence[str]] = {}


PIECEWISE = Config(
    recipe="piecewise",
    method_name="standard",
    method=METHODS["standard"],
    model_name="preact_resnet18",
    model=MODELS["preact_resnet18"],
    data="cifar10",
    epsilon=8 / 255,
    epochs=200,
    batch_size=256,
    optimizer=Optimizer(schedule=Schedule((0.0, 0.5, 0.75), (1.0, 0.1, 0.01))),
    augmentation=Augmentation(padding=4, flip=True),
    standardize=True,
)

TRIANGLE = Schedule((0.0, 0.5, 1.0), (0.0, 1.0, 0.0), "linear")
EARLY_PEAK = replace(TRIANGLE, at=(0.0, 0.4, 1.0))
CYCLIC = replace(
    PIECEWISE,
    recipe="cyclic",
    epochs=30,
    batch_size=128,
    optimizer=Optimizer("sgd", 0.2, TRIANGLE),
)

# After Lin, Yu and Liu's AAER. It flips SVHN's digits, which N-FGSM and we do not.
SVHN = replace(
    CYCLIC,
    recipe="svhn",
    data="svhn",
    epochs=15,
    optimizer=Optimizer("sgd", 0.05, EARLY_PEAK, lowest_momentum=0.8),
    augmentation=Augmentation(padding=4),
    epsilon_warmup=5 / 15,
)
TINY_IMAGENET = replace(
    CYCLIC,
    recipe="tiny_imagenet",
    data="tiny_imagenet",
    optimizer=Optimizer("sgd", 0.2, TRIANGLE, lowest_momentum=0.8),
    augmentation=Augmentation(padding=8, flip=True),
)
IMAGENET100 = replace(
    TINY_IMAGENET,
    recipe="imagenet100",
    model=PreActResNet18(stem="pooled"),
    data="imagenet100",
    image_size=224,
    augmentation=Augmentation(flip=True, resized_crop=0.08),
)

ONE_CYCLE = Schedule((0.0, 29 / 99, 1.0), (0.04, 1.0, 4e-6), "cosine", stairs=100)
AVERAGED = replace(
    PIECEWISE,
    recipe="averaged",
    model_name="resnet18",
    model=MODELS["resnet18"],
    epochs=100,
    batch_size=128,
    optimizer=Optimizer("sgd", 0.1, ONE_CYCLE, momentum=0.95, lowest_momentum=0.85),
    standardize=False,
    label_smoothing=0.4,
    average_decay=0.9995,
)

SPRINT = replace(
    PIECEWISE,
    recipe="sprint",
    model_name="small_resnet",
    model=SmallResNet(),
    epochs=12,
    optimizer=Optimizer("muon", 0.05, replace(TRIANGLE, at=(0.0, 0.05, 1.0)), weight_decay=0.0),
    augmentation=Augmentation(padding=2, flip=True),
    epsilon_warmup=0.3,
    monitor_examples=500,  # 1,000 would take a sixth of so short a run
)
# With ReLU, FGSM collapses at 16/255.
SPRINT_SMALL = replace(
    SPRINT,
    recipe="sprint_small",
    model=SmallResNet(width=48, activation="relu"),
    epochs=6,
    epsilon_warmup=0.0,
)

MNIST_ADAM = Optimizer("adam", 0.005, EARLY_PEAK, weight_decay=0.0)
MNIST = replace(
    PIECEWISE,
    recipe="mnist",
    model_name="mnist_cnn",
    model=MODELS["mnist_cnn"],
    data="mnist",
    epsilon=0.3,
    epochs=10,
    batch_size=100,
    optimizer=MNIST_ADAM,
    augmentation=Augmentation(),
    standardize=False,
)

DEMO = replace(
    MNIST,
    recipe="demo",
    data="digits",
    epsilon=0.18,
    epochs=60,
    batch_size=32,
    optimizer=replace(MNIST_ADAM, learning_rate=0.008),
)

# At these radii a strong attack from the first batch, or GradAlign's λ for 16/255, leaves the small
# network giving one answer for good.
WARM_UP, MILD_ALIGNMENT = ["epsilon_warmup=0.2"], {"grad_align": ["method.penalty.weight=0.2"]}
MNIST_ADJUSTMENTS = dict.fromkeys(["pgd", "n_fgsm", "n_aaer"], WARM_UP) | MILD_ALIGNMENT

RECIPES: dict[str, Recipe] = {
    "piecewise": Recipe(PIECEWISE),
    "cyclic": Recipe(CYCLIC),
    "sprint": Recipe(SPRINT),
    "sprint_small": Recipe(SPRINT_SMALL),
    "averaged": Recipe(AVERAGED),
    "svhn": Recipe(SVHN),
    "tiny_imagenet": Recipe(TINY_IMAGENET),
    "imagenet100": Recipe(IMAGENET100),
    "mnist": Recipe(MNIST, clips_start=False, adjustments=MNIST_ADJUSTMENTS),
    "demo": Recipe(DEMO, adjustments=MILD_ALIGNMENT),
}
