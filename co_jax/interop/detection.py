"""Decides what a state dict leaves open: the input's normalisation and the shortcuts' wiring.

Batch-norm statistics rule answers out first, then clean accuracy does. What is left is asked.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from co_jax.data.batches import channel_statistics
from co_jax.data.dataset import Dataset
from co_jax.errors import require
from co_jax.interop.weight_files import Undecided
from co_jax.metrics import CLEAR, beats_chance, largest_share
from co_jax.models import MnistCNN
from co_jax.network import Network, TrainedClassifier
from co_jax.ops.images import joined
from co_jax.ops.losses import cross_entropy, is_correct
from co_jax.types import Array, PyTree


class Normalisation(NamedTuple):
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return (images - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)


NORM_EPSILON = 1e-5
MOST_PIXELS = 2**18  # 256 CIFAR images
RAW_PIXELS = "raw pixels"
SHORTCUTS = {"activated shortcuts": "activated", "raw shortcuts": "raw"}
IMAGENET = "ImageNet's standardisation"
CIFAR_MEAN = (0.4914, 0.4822, 0.4465)
USUAL = {
    "pixels in [-1, 1]": Normalisation((0.5,), (0.5,)),
    "MNIST's standardisation": Normalisation((0.1307,), (0.3081,)),
    "CIFAR-10's standardisation": Normalisation(CIFAR_MEAN, (0.2471, 0.2435, 0.2616)),
    "CIFAR-10's narrow standardisation": Normalisation(CIFAR_MEAN, (0.2023, 0.1994, 0.2010)),
    IMAGENET: Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
SAME = 0.005  # two normalisations that differ by less are one, rounded differently
WORST_FIT = 0.5  # statistics that no answer fits better than this say nothing
RULED_OUT = 2.0  # times the best answer's misfit, error rate or loss
FAR = 0.1  # a gap in accuracy that rules an answer out too
SMALL_LOSS = 0.02  # a lower one is no better evidence
RESNET_IMAGES, SMALL_MODEL_IMAGES = 512, 10_000  # on which accuracies are compared
BATCH = 64


def _blocks(variables: PyTree) -> list[str]:
    """The residual blocks' names, such as `layer2_0` or `block1_layer_10`, in running order."""
    names = [name for name, layers in variables["params"].items() if "conv2" in layers]
    return sorted(names, key=lambda name: (name.partition("_")[0], int(name.rpartition("_")[2])))


def first_norm(variables: PyTree, module: object) -> tuple[np.ndarray, PyTree]:
    """The first kernel, and the statistics that were taken of its output."""
    stats = variables["batch_stats"]
    held = stats[_blocks(variables)[0]]["bn1"] if hasattr(module, "shortcut") else stats["bn1"]
    return np.asarray(variables["params"]["conv1"]["kernel"]), held


def input_misfit(
    kernel: np.ndarray, held: PyTree, pixels: np.ndarray, normalisation: Normalisation
) -> float:
    """How far the first batch norm's statistics lie from those of these images, so normalised.

    That layer sees the first convolution's output, so the wiring has no part in it. The result is
    the median over channels of the gap in mean, in deviations, and in the deviation's logarithm.
    """
    held_mean, held_spread = np.asarray(held["mean"]), _spread(held["var"])
    if not held_mean.any():  # it has never seen a batch
        return math.inf
    edge, stride = (len(kernel) // 2,) * 2, 1 if len(kernel) == 3 else 4  # a sample will do
    filters = kernel.transpose(2, 0, 1, 3).reshape(-1, kernel.shape[-1])

    def misfit(images: np.ndarray) -> float:
        padded = np.pad(normalisation(images), ((0, 0), edge, edge, (0, 0)))
        windows = sliding_window_view(padded, kernel.shape[:2], axis=(1, 2))
        patches = windows[:, ::stride, ::stride].reshape(-1, len(filters))
        mean = patches.mean(axis=0, dtype=np.float64) @ filters
        spread = _spread(np.sum(filters * (np.cov(patches, rowvar=False) @ filters), axis=0))
        gaps = np.hypot((mean - held_mean) / held_spread, np.log(spread / held_spread))
        return float(np.median(gaps))

    images = pixels[: max(MOST_PIXELS // math.prod(pixels.shape[1:3]), 16)] / np.float32(255)
    return min(misfit(images), misfit(_shifted(images)))


def _spread(variance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(variance, 0) + NORM_EPSILON)


def _shifted(images: np.ndarray) -> np.ndarray:
    """As training's usual random crop leaves them: with a black border, which widens the spread."""
    count, height, width, _ = images.shape
    padded = np.pad(images, ((0, 0), (4, 4), (4, 4), (0, 0)))
    corners = np.random.default_rng(0).integers(0, 9, (count, 2))
    return np.stack(
        [each[y : y + height, x : x + width] for each, (y, x) in zip(padded, corners, strict=True)]
    )


def shortcut_misfits(variables: PyTree, image_shape: tuple[int, ...]) -> dict[str, float]:
    """By wiring, the relative error with which it predicts the means after the 1×1 shortcuts.

    A block's output is a sum of two linear maps, so its mean, which the next batch norm holds,
    follows from the means of their inputs. Those are held too, or follow from a batch norm's scale
    and bias. So this needs no images.
    """
    params, stats, names = variables["params"], variables["batch_stats"], _blocks(variables)
    following = [*(stats[name]["bn1"] for name in names[1:]), stats.get("bn1")]
    errors, total = {"activated": 0.0, "raw": 0.0}, 0.0
    for name, after in zip(names, following, strict=True):
        block = params[name]
        if (shortcut := block.get("shortcut_0", block.get("convShortcut"))) is None:
            continue
        halvings = int(name.partition("_")[0][-1]) - 1
        sides = [math.ceil(side / 2**halvings) for side in image_shape[:2]]
        # At the map's edge, a tap that is off the centre reads padding.
        down, across = ([1 - 1 / side, 1, 1 - 1 / side] for side in sides)
        taps = np.outer(down, across)
        weight = 1 / _spread(after["var"])
        branch = np.einsum("yx,yxio,i->o", taps, block["conv2"]["kernel"], _active(block["bn2"]))
        wanted = np.asarray(after["mean"])
        total += np.sum((wanted * weight) ** 2)
        for wiring, mean in (
            ("activated", _active(block["bn1"])),
            ("raw", stats[name]["bn1"]["mean"]),
        ):
            rest = wanted - np.asarray(mean) @ np.asarray(shortcut["kernel"])[0, 0]
            errors[wiring] += _unexplained(rest * weight, branch * weight)
    return {
        wiring: math.sqrt(error / total) if total else math.inf for wiring, error in errors.items()
    }


def _active(norm: PyTree) -> np.ndarray:
    """Each channel's mean after this batch norm and a ReLU, if its values are Gaussian."""
    bias, scale = np.asarray(norm["bias"]), np.abs(np.asarray(norm["scale"])) + 1e-12
    unit = NormalDist()
    return scale * [z * unit.cdf(z) + unit.pdf(z) for z in (bias / scale).tolist()]


def _unexplained(values: np.ndarray, by: np.ndarray) -> float:
    """The squared error of the best multiple of `by`, since activations are not quite Gaussian."""
    factor = values @ by / max(by @ by, 1e-30)
    return float(np.sum((values - factor * by) ** 2))


@dataclasses.dataclass(frozen=True)
class Question:
    subject: str  # "normalisation" or "shortcut"
    answers: dict[str, Any]  # those not yet ruled out, by their names; the default comes first
    evidence: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        return len(self.answers) > 1

    def narrowed(self, names: Collection[str], evidence: str) -> "Question":
        answers = {name: value for name, value in self.answers.items() if name in names}
        return Question(self.subject, answers, (*self.evidence, evidence))


def answer_open_questions(
    classifier: TrainedClassifier,
    image_shape: tuple[int, ...],
    stated: Collection[str],
    data: Dataset | None,
    fallback: Network | None = None,
    has_labels: bool = True,
) -> tuple[TrainedClassifier, list[str]]:
    """The classifier with all that is not `stated` decided, and a note on each decision.

    Weights that are to be trained further have a `fallback`, whose normalisation serves if nothing
    speaks for another. They are never refused, and no test image has a say. `has_labels` says that
    the data's labels are the model's.
    """
    variables, questions, module = classifier.variables, [], classifier.network.module
    stem = getattr(module, "stem", "small")
    has_statistics = "batch_stats" in variables
    if data is not None:
        require(
            data.test_images.shape[1:] == tuple(image_shape),
            f"The data's images have shape {data.test_images.shape[1:]}, not {image_shape}.",
        )
        most = SMALL_MODEL_IMAGES if isinstance(module, MnistCNN) else RESNET_IMAGES
        pixels, labels = _sample(data, most, with_test_images=not fallback)
    if "normalisation" not in stated:
        question = Question("normalisation", _normalisations(image_shape[-1], data))
        if fallback:
            question = _defaulting(question, fallback, module)
        # A pre-activation network pools before its first batch norm, and that is not linear.
        is_linear = stem == "small" or not hasattr(module, "shortcut")
        if has_statistics and data is not None and is_linear:
            answers, first = question.answers.items(), first_norm(variables, module)
            misfits = {name: input_misfit(*first, pixels, each) for name, each in answers}
            question = _by_statistics(question, misfits)
        questions.append(question)
    if "shortcut" not in stated and hasattr(classifier.network.module, "shortcut"):
        question = Question("shortcut", SHORTCUTS)
        if (stem, module.activation) == ("small", "relu"):
            by_wiring = shortcut_misfits(variables, image_shape)
            question = _by_statistics(question, {n: by_wiring[w] for n, w in SHORTCUTS.items()})
        questions.append(question)

    if data is not None and has_labels and any(question.is_open for question in questions):
        scores = _scores(classifier, questions, pixels, labels)
        questions = [
            _by_accuracy(question, scores, labels, has_statistics) if question.is_open else question
            for question in questions
        ]
        for question in questions:
            if question.is_open and not fallback:
                raise _undecided(question)
    chosen = {question.subject: next(iter(question.answers.values())) for question in questions}
    network = _with_answers(classifier.network, chosen)
    return network.classifier(variables), [_note(each, bool(fallback)) for each in questions]


def _defaulting(question: Question, fallback: Network, module: Any) -> Question:
    """Puts the likeliest answer first: ImageNet's for a model of its classes, else the recipe's."""
    name, answer = "the recipe's normalisation", Normalisation(fallback.mean, fallback.deviation)
    if module.num_classes == 1000 and IMAGENET in question.answers:
        name, answer = IMAGENET, USUAL[IMAGENET]
    name = next((n for n, each in question.answers.items() if _are_same(each, answer)), name)
    return Question(question.subject, {name: answer} | question.answers)


def _sample(data: Dataset, count: int, with_test_images: bool) -> tuple[np.ndarray, np.ndarray]:
    """Scattered, as a file may be sorted by class. Training images make up for few test images."""
    random = np.random.default_rng(0)
    test = random.permutation(len(data.test_labels))[: count * with_test_images]
    train = random.permutation(len(data.train_labels))[: count - len(test)]
    return (
        np.concatenate([data.test_images[test], data.train_images[train]]),
        np.concatenate([data.test_labels[test], data.train_labels[train]]),
    )


def _normalisations(channels: int, data: Dataset | None) -> dict[str, Normalisation]:
    found = {RAW_PIXELS: Normalisation((0.0,), (1.0,))}
    usual = {name: each for name, each in USUAL.items() if len(each.mean) in (1, channels)}
    if channels > 1:
        del usual["MNIST's standardisation"]
    if data is None:
        return found | usual
    if len(data.train_images):
        own = Normalisation(*channel_statistics(data.train_images))
        candidates = {"the training images' standardisation": own} | usual
    else:  # the test images only approach the training images' figures, so known ones come first
        own = Normalisation(*channel_statistics(data.test_images))
        candidates = usual | {"the test images' standardisation": own}
    for name, candidate in candidates.items():
        if not any(_are_same(candidate, other) for other in found.values()):
            found[name] = candidate
    return found


def _are_same(first: Normalisation, second: Normalisation) -> bool:
    return all(np.allclose(a, b, rtol=0, atol=SAME) for a, b in zip(first, second, strict=True))


def _with_answers(network: Network, answers: Mapping[str, Any]) -> Network:
    if "shortcut" in answers:
        network = network.with_fields(shortcut=answers["shortcut"])
    return Network(network.module, *answers.get("normalisation", (network.mean, network.deviation)))


def _by_statistics(question: Question, misfits: Mapping[str, float]) -> Question:
    best, second, *_ = sorted(misfits, key=misfits.__getitem__)
    if not misfits[best] < WORST_FIT:
        return question
    return question.narrowed(
        [name for name, misfit in misfits.items() if misfit <= RULED_OUT * misfits[best]],
        f"the misfit of its batch-norm statistics is {misfits[best]:.2f} with {best} "
        f"and {misfits[second]:.2f} with {second}",
    )


class Score(NamedTuple):
    right: np.ndarray  # by image
    loss: float


@jax.jit
def _judge(classifier: TrainedClassifier, inputs: Array, labels: Array) -> tuple[Array, Array]:
    logits = classifier(inputs)
    return is_correct(logits, labels), cross_entropy(logits, labels)


def _scores(
    classifier: TrainedClassifier,
    questions: Sequence[Question],
    pixels: np.ndarray,
    labels: np.ndarray,
) -> dict[tuple[str, ...], Score]:
    """Under each combination of the answers that are left."""
    batches = np.resize(np.arange(len(labels)), (math.ceil(len(labels) / BATCH), BATCH))
    scores = {}
    for names in itertools.product(*(question.answers for question in questions)):
        answers = {q.subject: q.answers[name] for q, name in zip(questions, names, strict=True)}
        network = _with_answers(classifier.network, answers)
        # Normalised outside the network, so that it compiles once for each wiring.
        bare = Network(network.module).classifier(classifier.variables)
        normalise = Normalisation(network.mean, network.deviation)
        found = [_judge(bare, normalise(pixels[i] / np.float32(255)), labels[i]) for i in batches]
        right, losses = joined(jax.device_get(found), len(labels))
        scores[names] = Score(right, float(losses.mean()))
    return scores


def _by_accuracy(
    question: Question,
    scores: Mapping[tuple[str, ...], Score],
    labels: np.ndarray,
    has_statistics: bool,
) -> Question:
    ranked: dict[str, Score] = {}  # each answer at its best, the most accurate first
    for names in sorted(scores, key=lambda names: -scores[names].right.sum()):
        (name,) = question.answers.keys() & names
        ranked.setdefault(name, scores[names])
    best, *_ = ranked.values()
    has_learned = beats_chance(best.right.mean(), largest_share(labels), len(labels))
    left = [name for name, score in ranked.items() if not (has_learned and _is_worse(score, best))]
    # Without batch norm, the input's scale moves a network's confidence far more than its answers.
    # It is read as it stands, unless that leaves it much less sure of the truth than it could be.
    if not has_statistics and RAW_PIXELS in left:
        lowest = max(min(ranked[name].loss for name in left), SMALL_LOSS)
        if not has_learned or ranked[RAW_PIXELS].loss <= RULED_OUT * lowest:
            left = [RAW_PIXELS]
    first, second, *_ = sorted(ranked, key=lambda name: name not in left)
    figures = (
        f"{ranked[name].right.mean():.1%} (loss {ranked[name].loss:.2f}) with {name}"
        for name in (first, second)
    )
    evidence = f"its clean accuracy on {len(labels):,} images is {' and '.join(figures)}"
    return question.narrowed(left, evidence)


def _is_worse(score: Score, best: Score) -> bool:
    """By far, as a robust model gains a little accuracy from more contrast than it was trained on.

    And beyond noise, by McNemar's test: only the images on which the two differ are evidence.
    """
    gained, lost = np.sum(best.right & ~score.right), np.sum(score.right & ~best.right)
    error, least_error = 1 - score.right.mean(), 1 - best.right.mean()
    is_far = error > min(RULED_OUT * least_error, least_error + FAR)
    return bool(is_far and gained - lost > CLEAR * math.sqrt(gained + lost))


def _note(question: Question, is_for_training: bool) -> str:
    opening, answer = f"The file leaves its {question.subject} open", next(iter(question.answers))
    if question.is_open and is_for_training:
        cure = "model.shortcut" if question.subject == "shortcut" else "weights.mean and .deviation"
        return f"{opening}, and training goes on with {answer}. If that is wrong, set {cure}."
    if question.is_open:
        return (
            f"{opening}, so {answer} were assumed. If that is wrong, this is another function. "
            f"Pass data=DATASET to have it checked, or stated=[{question.subject!r}]."
        )
    return f"{opening}. It was read with {answer}: {'; '.join(question.evidence)}."


def _undecided(question: Question) -> Undecided:
    def spelt(name: str, answer: Any) -> str:
        if not name.endswith("standardisation"):
            return name
        mean, deviation = (",".join(f"{value:g}" for value in values) for values in answer)
        return f"mean {mean} with deviation {deviation}"

    names = [spelt(*each) for each in question.answers.items()]
    rivals = " from ".join(names) if len(names) == 2 else f"{len(names)} usual ones apart"
    return Undecided(
        question.subject,
        f"It leaves its {question.subject} open, and the evidence cannot tell {rivals}: "
        f"{question.evidence[-1]}.",
    )
