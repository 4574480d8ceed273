"""Refuses, with the reason, what would make an evaluation fail late or mean nothing."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from co_jax.attacks import PGD, SignStep
from co_jax.errors import UserError, choose, require
from co_jax.evaluation.external_models import (
    UNTRACEABLE,
    ExternalModel,
    PlainFunction,
    without_gradient,
)
from co_jax.evaluation.names import ATTACKS, expanded, in_order, pgd_budget, title_of
from co_jax.evaluation.searches.fab import FAB
from co_jax.evaluation.searches.search import Ball, Search, cycle_of
from co_jax.evaluation.searches.square import SQUARES
from co_jax.hardware import PRECISIONS
from co_jax.network import TrainedClassifier
from co_jax.norms import NORMS, NormName
from co_jax.radii import check_epsilon, format_epsilon, known_diameter
from co_jax.settings import nodes
from co_jax.traces import retrace, retrace_classifier
from co_jax.types import Classifier, Method, as_pytree

# In multiples of ε. Random starts lie across the ball, which is 2ε wide. The shortest published
# search, 50 steps of ε/30, covers a little more than this.
LEAST_REACH, PGD_STEPS = 1.6, 50
# A short training attack may be an experiment, but no one means a step below a tenth of ε.
LEAST_TRAINING_STEP = 0.1
Outputs = Callable[[np.ndarray], np.ndarray]  # from a batch to its outputs, on the host


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a result, given the models and the images."""

    epsilon: float
    attacks: tuple[str, ...] | None  # None: the default ones, with Square on a sample first
    pgd_step: float
    seed: int
    norm: NormName = "linf"
    own: Mapping[str, Search] = dataclasses.field(default_factory=dict)
    transfers: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return in_order([*(self.attacks or ATTACKS), *["transfer"] * self.transfers])


class OwnSearch(NamedTuple):
    name: str  # with a colon
    search: Search


def checked_settings(
    epsilon: float,
    attacks: Any,
    pgd_step: float,
    seed: int,
    norm: str = "linf",
    transfers: bool = False,
) -> Settings:
    """`attacks` are names and `OwnSearch`es."""
    choose("norm", norm, NORMS)
    check_epsilon(epsilon, known_diameter(norm))
    if not 0 < pgd_step < math.inf:
        raise UserError(f"PGD's step is {pgd_step:g}, but must be a positive multiple of epsilon.")
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
        raise UserError(f"The seed is {seed}, but must be a whole number from 0 to 2**32 - 1.")
    own = {}
    if attacks is not None:
        given = (attacks.split(",") if isinstance(attacks, str) else list(attacks)) or [""]
        own = dict(each for each in given if isinstance(each, OwnSearch))
        attacks = in_order(each if isinstance(each, str) else each.name for each in given)
        require(
            transfers or "transfer" not in attacks, "The attack transfer needs `transfer_from`."
        )
    plain: Any = float(epsilon), attacks, float(pgd_step), int(seed), norm
    settings = Settings(*plain, own=own, transfers=transfers)  # type: ignore[misc]
    for budget in filter(None, map(pgd_budget, settings.names)):
        check_pgd_step(pgd_step, epsilon, steps=budget.steps)
    for name, norms in {"fab_t": FAB.norms, "square": SQUARES}.items():
        require(
            norm in norms or name not in expanded(settings.names),
            f"{title_of(name)} has no {NORMS[norm].title} form. Name other `attacks`.",
        )
    return settings


def check_radii(radii: Iterable[float], norm: str, image_shape: Sequence[int]) -> None:
    for radius in radii:
        check_epsilon(radius, choose("norm", norm, NORMS).diameter(math.prod(image_shape)))


def check_searches(
    own: Mapping[str, Search], norm: Any, image_shape: Sequence[int]
) -> dict[str, str]:
    """Traces the user's own, whose turn may be hours away, and returns those digests."""
    digests = {}
    for name, search in own.items():

        def states(search: Search = search) -> tuple[Any, Any]:
            ball, value = Ball(jnp.zeros(image_shape), jnp.float32(0), norm), jnp.float32(0)
            first = state = search.start(jax.random.key(0), ball)
            for each in cycle_of(search):
                gradient = ball.centre if each.uses_gradient else None
                state = search.update(state, ball, jnp.int32(0), value, gradient)
            return first, state

        digests[name] = retrace((search, norm, tuple(image_shape)), states)
        first, later = jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), jax.eval_shape(states))
        require(
            first == later and getattr(first, "point", None) == (tuple(image_shape), np.float32),
            f"The states of {name} must be NamedTuples of the same shapes and types, with a "
            "float32 `point` of the image's shape.",
        )
    return digests


def checked_precision(search_precision: str) -> str:
    return choose("search precision", search_precision, {name: name for name in PRECISIONS})


def checked_images(images: ArrayLike) -> np.ndarray:
    pixels = np.asarray(images, np.float32)
    if not 2 <= pixels.ndim <= 4 or pixels.size == 0:
        raise UserError(
            f"The images have shape {pixels.shape}. Pass at least one, "
            "as (count, height, width, channels)."
        )
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3) and min(pixels.shape[2:]) > 4:
        raise UserError(
            f"The images have shape {pixels.shape}, which looks channels-first. Square needs to "
            "know the layout: pass images.transpose(0, 2, 3, 1), and undo that in the classifier."
        )
    low, high = pixels.min(), pixels.max()
    if np.isnan(low):
        raise UserError("The images hold NaN. Pass pixels in [0, 1].")
    if low < 0 or high > 1:
        cure = "Divide by 255" if low >= 0 and high > 16 else "Normalise inside the classifier"
        raise UserError(
            f"The images run from {low:.8g} to {high:.8g}, but epsilon and the attacks' clipping "
            f"assume pixels in [0, 1]. {cure}."
        )
    if 0 < high < 1.5 / 255:
        raise UserError(
            f"The brightest pixel is {high:.3g}, so the images look divided by 255 twice. "
            "Multiply them by 255."
        )
    return pixels


def _outputs(classifier: Classifier, images: np.ndarray) -> Any:
    batch = jax.ShapeDtypeStruct(images.shape, images.dtype)
    return jax.eval_shape(_call, classifier, batch)


def _call(classifier: Classifier, images: Any) -> Any:
    return classifier(images)


def _any_gradient(classifier: Classifier, images: Any) -> Any:
    return jax.grad(lambda each: classifier(each).astype(float).sum())(images)


def callable_model(
    given: Classifier | ExternalModel, images: np.ndarray
) -> Classifier | ExternalModel:
    """As an argument of `jax.jit` if JAX can trace it, and otherwise for the host to call."""
    if isinstance(given, ExternalModel):
        return given
    try:
        if not (isinstance(given, TrainedClassifier) and given.network.is_built_in):
            retrace_classifier(given, images.shape[1:], len(images))
        _outputs(as_pytree(given), images)
    except (jax.errors.JAXTypeError, TypeError, AttributeError) as error:
        plain = PlainFunction(given)  # type: ignore[arg-type]
        try:
            plain.logits(images)
        except Exception:
            raise error from None  # tracing is not what it fails at
        return plain
    return as_pytree(given)


def check_gradient(classifier: Classifier | ExternalModel, images: np.ndarray) -> None:
    if isinstance(classifier, PlainFunction):
        raise without_gradient(UNTRACEABLE)
    if isinstance(classifier, ExternalModel):  # its first pass says so
        return
    try:
        jax.eval_shape(_any_gradient, classifier, images)
    except (NotImplementedError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].removesuffix(".")
        raise without_gradient(f"JAX cannot differentiate the classifier ({cause})") from None


def count_classes(classifier: Classifier | ExternalModel, images: np.ndarray) -> int:
    is_external = isinstance(classifier, ExternalModel)
    logits = classifier.logits(images) if is_external else _outputs(classifier, images)  # type: ignore[union-attr,arg-type]
    shape = getattr(logits, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != len(images) or shape[1] < 2:
        found = f"a {type(logits).__name__}" if shape is None else f"shape {shape}"
        raise UserError(
            f"The classifier returned {found} for {len(images)} images. "
            "It must return logits of shape (images, classes), with two or more classes."
        )
    return int(shape[1])


def checked_labels(labels: ArrayLike, count: int, classes: int) -> np.ndarray:
    values = np.asarray(labels)
    if values.shape != (count,) or values.dtype.kind not in "iub":
        raise UserError(
            f"The labels are {values.dtype} of shape {values.shape}. "
            f"Pass one integer per image, of shape ({count},)."
        )
    if values.min() < 0 or values.max() >= classes:
        raise UserError(
            f"The labels run from {values.min()} to {values.max()}, "
            f"but the classifier's classes are 0 to {classes - 1}."
        )
    return values.astype(np.int32)


def check_pgd_step(step: float, epsilon: float, name: str = "pgd_step", steps: int = 0) -> None:
    """Refuses a step in pixels, as papers write it, where a multiple of ε is meant.

    A search of few `steps` may be meant to be weak, so it is held to the usual one's step.
    """
    steps = max(steps, PGD_STEPS)
    require(epsilon == 0 or steps * step >= LEAST_REACH, _too_short(name, step, steps, epsilon))


def check_steps(method: Method, evaluation_step: float, epsilon: float) -> None:
    """For a run that is about to train. A saved run opens whatever its steps are."""
    check_pgd_step(evaluation_step, epsilon, "evaluation_step")
    for attack in nodes(method):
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


def check_classifier(outputs_of: Outputs, images: np.ndarray, outputs: np.ndarray) -> None:
    """Refuses what is not one fixed function of each image. `outputs` are those of `images`."""
    kept = len(images) // 2
    if kept:
        # Half of the images again, in other rows and among other neighbours.
        again = outputs_of(np.concatenate([1 - images[kept:] / 2, images[:kept]]))
        if _differ(outputs[:kept], again[-kept:]):
            raise _inconstancy(outputs_of, images, outputs)
        outputs = np.concatenate([outputs, again])
    if _look_like_probabilities(outputs):
        # Logits can lie in [0, 1] by chance, but not for inputs far outside the pixel range.
        far = outputs_of(100 * np.random.default_rng(0).standard_normal(images.shape, np.float32))
        outputs = np.concatenate([outputs, far])
        if _look_like_probabilities(outputs) and np.nanmax(np.abs(outputs - outputs[0])) > 0:
            raise UserError(
                "The classifier returns probabilities, whose gradients vanish where it is "
                "confident. Return the logits from before its softmax or sigmoid."
            )


def _inconstancy(outputs_of: Outputs, images: np.ndarray, outputs: np.ndarray) -> UserError:
    """Batch statistics do not depend on the order of the rows. Noise does."""
    if _differ(outputs, np.roll(outputs_of(np.roll(images, 1, axis=0)), -1, axis=0)):
        return UserError(
            "The classifier is random: the same image gets other logits in another row of the "
            "batch. Evaluate it in inference mode, with dropout and any other noise off."
        )
    return UserError(
        "An image's logits change with the other images in its batch. "
        "Evaluate the model in inference mode, with batch norm on its running statistics."
    )


def _differ(first: np.ndarray, second: np.ndarray) -> bool:
    """By more than rounding, which can depend on the row."""
    both = np.nan_to_num(np.array([first, second], np.float64), posinf=0, neginf=0)
    # A class that is masked out, by -inf or by -1e9 or so, says nothing of the others' size.
    usual = np.abs(both[(both != 0) & (both > -1e8)])
    scale = np.abs(both).max(axis=0) + (np.median(usual) if usual.size else 0)
    tolerance = 5e-2 if _are_half_precision(both) else 1e-3
    return bool((np.abs(both[0] - both[1]) > tolerance * scale + 1e-5).any())


def _are_half_precision(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return any((values.astype(half) == values).all() for half in (jnp.bfloat16, np.float16))


def _look_like_probabilities(outputs: np.ndarray) -> bool:
    rows = outputs[~np.isnan(outputs).any(axis=1)]
    if not rows.size or rows.min() < 0 or rows.max() > 1 + 1e-5:
        return False
    return bool(np.allclose(rows.sum(axis=1), 1) or ((rows > 0) & (rows < 1)).any())
