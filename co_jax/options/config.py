"""Everything that defines a run."""

import numbers
from dataclasses import dataclass, field
from typing import Literal

import flax.linen as nn

from co_jax import settings
from co_jax.attacks import in_norm
from co_jax.data.augmentation import Augmentation
from co_jax.data.extra import ExtraData
from co_jax.data.pictures import check_image_size
from co_jax.errors import choose, require, require_fraction, require_positive
from co_jax.guard import Guard
from co_jax.hardware import PRECISIONS
from co_jax.norms import NORMS, NormName
from co_jax.optimizers import OptaxOptimizer, Optimizer
from co_jax.radii import check_epsilon, known_diameter
from co_jax.types import Method

# A resumed run may set these anew. The data, the first weights and a fork's parent may have moved,
# so their digests are compared instead; the others do not change the weights.
FREE_ON_RESUME = (
    "data",
    "stream",
    "weights.file",
    "extra_data.files",
    "fork.run",
    "fork.accuracy",
    "checkpoint_seconds",
    "stop_on_collapse",
    "patience",
    "search_precision",
    "audit",
)
LABELS = ("method_name", "model_name")  # a part is known by its fields and its code, not by these


@dataclass(frozen=True)
class Fork:
    run: str
    epoch: int
    weights_sha256: str | None  # the parent's, at that epoch
    accuracy: float | None = None  # its robust accuracy then, if the radius is the same


@dataclass(frozen=True)
class Pretrained:
    """The weights that a run starts from."""

    file: str
    sha256: str
    # The input's normalisation. Unless they are set, the file and the data decide.
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] | None = None
    is_fitted: bool = False  # whether those two and the model's sizes have been read from it

    def __post_init__(self) -> None:
        require(
            (self.mean is None) == (self.deviation is None) and all(self.deviation or ()),
            "Set weights.mean and weights.deviation together, the latter above 0.",
        )


@dataclass(frozen=True, kw_only=True)
class Config:
    recipe: str
    method_name: str
    method: Method = field(compare=False)
    model_name: str
    model: nn.Module
    weights: Pretrained | None = None
    data: str
    image_size: int | None = None  # None: the data's own
    stream: bool | None = None  # None: if the data does not fit on a device
    extra_data: ExtraData | None = None
    extra_share: float = 0.7  # of each batch, if there is extra data
    epsilon: float
    norm: NormName = "linf"
    epochs: int
    batch_size: int
    seed: int = 0
    optimizer: Optimizer | OptaxOptimizer
    augmentation: Augmentation = Augmentation()
    standardize: bool = False  # by the training images' channel means and deviations
    epsilon_warmup: float = 0.0  # the share of the run over which training's radius grows from 0
    guard: Guard | None = None
    awp: float = 0.0  # adversarial weight perturbation: how far, as a share of each kernel's length
    awp_start: float = 0.0  # the share of the run that goes without it
    label_smoothing: float = 0.0
    average_decay: float | None = None  # if set, keeps a running average of the weights
    validation: int | None = None  # None: 1,000, or a fifth of a smaller training set
    monitor_examples: int | None = None  # None: all validation images, or all test images
    measure: bool = True  # log the geometry each epoch
    audit: bool = True  # log the training attack's grip; a guard always does
    evaluation_step: float = 0.25  # PGD-50-10's step, as a multiple of ε
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    search_precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of monitor and evaluation
    deterministic: bool = True
    checkpoint_every: int = 10  # epochs between the checkpoints that are kept for good
    checkpoint_seconds: float = 60.0  # between saves within an epoch
    stop_on_collapse: bool = False
    patience: int = 3  # epochs without recovery before stop_on_collapse ends the run
    fork: Fork | None = None
    # The method and the model that the two names were given to, to notice one swapped in by hand.
    named: tuple[Method, nn.Module] | None = field(
        default=None, compare=False, repr=False, metadata={"setting": False}
    )
    method_key: object = field(default=None, init=False, repr=False)  # compared in its place

    @property
    def bound_method(self) -> Method:
        """The method in the run's norm, which is the one that trains."""
        return in_norm(self.method, self.norm)

    def __post_init__(self) -> None:
        object.__setattr__(self, "method_key", settings.as_key(self.method))
        for name in ("epochs", "batch_size", "seed"):
            value = getattr(self, name)
            require(
                isinstance(value, numbers.Integral), f"{name} is a whole number, not {value!r}."
            )
        choose("norm", self.norm, NORMS)
        check_epsilon(self.epsilon, known_diameter(self.norm))
        require_positive(
            self, "epochs", "batch_size", "monitor_examples", "evaluation_step", "checkpoint_every"
        )
        require_fraction(self, "epsilon_warmup", "label_smoothing", "average_decay")
        require_fraction(self, "awp", "awp_start", "extra_share")
        check_image_size(self.image_size)
        require(
            not (self.stream is False and self.augmentation.resized_crop),
            "A resized crop is cut on the host, so it always streams. Leave `stream` out.",
        )
        for name in ("precision", "search_precision"):
            choose(name.replace("_", " "), getattr(self, name), dict.fromkeys(PRECISIONS))
        require(
            self.guard is None or isinstance(self.guard, Guard),
            f"`guard` is True, False or a co_jax.guard.Guard, not {self.guard!r}.",
        )
        require(0 <= self.seed < 2**32, f"seed must be from 0 to {2**32 - 1}, not {self.seed}.")
        require((self.validation or 0) >= 0, "validation must be a count of images, 0 or more.")
