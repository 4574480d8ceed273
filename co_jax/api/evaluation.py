"""`co_jax.evaluate`."""

import contextlib
from typing import Any

import flax.linen as nn
import jax
from jax.typing import ArrayLike

from co_jax import devices
from co_jax.api.given import given_radius
from co_jax.errors import require, unknown
from co_jax.evaluation import inputs, suite
from co_jax.evaluation.console import progress_bar
from co_jax.evaluation.results import Evaluation
from co_jax.models.nnx_model import NNXModel, is_nnx_module
from co_jax.network import Network
from co_jax.runs.evaluations import evaluate_checkpoint
from co_jax.runs.run import Run
from co_jax.types import Classifier

OPTIONS = ("attacks", "pgd_step", "batch_size", "seed", "search_precision", "on_progress")


def evaluate(
    classifier: Classifier | Run,
    images: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    epsilon: float | str | None = None,
    *,
    checkpoint: str | int = "best",
    progress: bool = True,
    **options: Any,
) -> Evaluation:
    """Measures the accuracy that is left within an L∞ ball around each image.

    Args:
        classifier: Any JAX function from images to logits, with its normalisation inside; an NNX
            module; or a `Run`.
        images: NHWC, in [0, 1]. Without them a run takes its test images, and saves the result.
        labels: One integer per image.
        epsilon: The radius, in the images' units. By default a run's own.
        checkpoint: Of a run: `best`, `final`, `averaged` or a kept epoch.
        progress: Whether to show a bar.
        **options: `attacks` is any of `fgsm`, `pgd_50_10`, `apgd_ce`, `apgd_t` and `square`; by
            default all. `pgd_step` is in multiples of epsilon. `batch_size` is the images per pass.
            `seed` fixes every draw. `search_precision` is `auto`, `float32` or `bfloat16`. On a
            run's test images, `examples` takes only the first so many.

    Returns:
        The accuracies, their worst case, and any warnings.
    """
    devices.configure()
    radius = given_radius(epsilon)
    allowed = [*OPTIONS, *(["examples"] if images is None else ["ledger"])]
    for name in options.keys() - {*allowed}:
        raise unknown("argument", name, allowed)
    with contextlib.ExitStack() as stack:
        if progress and "on_progress" not in options:
            options["on_progress"] = stack.enter_context(progress_bar("evaluation"))
        if isinstance(classifier, Run):
            if images is None and labels is None:
                return evaluate_checkpoint(classifier, checkpoint, epsilon=radius, **options).result
            radius = classifier.settings["epsilon"] if radius is None else radius
            classifier = classifier.classifier(checkpoint)
        require(
            not (images is None or labels is None or radius is None),
            "Give `images`, `labels` and `epsilon`. Only a Run brings its own.",
        )
        assert images is not None and labels is not None and radius is not None
        return suite.evaluate(_as_function(classifier, images), images, labels, radius, **options)


def _as_function(given: Any, images: ArrayLike) -> Classifier:
    if is_nnx_module(given):
        network, shape = Network(NNXModel.of(given)), inputs.checked_images(images).shape[1:]
        return network.classifier(network.init(jax.random.key(0), shape))
    require(
        not isinstance(given, nn.Module) or given.scope is not None,
        "A Linen module holds no weights. Pass lambda images: model.apply(variables, images).",
    )
    require(
        callable(given),
        f"A {type(given).__name__} is not a classifier. Pass a function from images to logits, an "
        "NNX module, or a co_jax.Run.",
    )
    return given
