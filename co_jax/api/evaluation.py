"""`co_jax.evaluate`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from co_jax.api.arguments import front_door, given_radius, without_torch
from co_jax.data.dataset import channels_last
from co_jax.errors import require, unknown
from co_jax.evaluation import inputs, suite
from co_jax.evaluation.console import progress_bar
from co_jax.evaluation.curve import Curve, over_radii
from co_jax.evaluation.host_models import is_torch_module
from co_jax.evaluation.results import Evaluation
from co_jax.options.user_searches import find_attacks
from co_jax.runs.evaluations import evaluate_checkpoint, threat_of
from co_jax.runs.models import as_model, find_source, make_room_for_torch
from co_jax.runs.run import Run

OPTIONS = (
    *("attacks", "pgd_step", "batch_size", "seed", "search_precision", "on_progress"),
    *("transfer_from", "keep_images"),
)
AtRadius = Callable[..., Evaluation]  # takes `epsilon` and `lost`


@front_door
def evaluate(
    classifier: Any,
    images: Any = None,
    labels: Any = None,
    epsilon: float | str | Sequence[float | str] | None = None,
    *,
    norm: str | None = None,
    checkpoint: str | int = "best",
    progress: bool = True,
    **options: Any,
) -> Any:
    """Measures the accuracy that is left within a ball around each image.

    Args:
        classifier: Any JAX function from images to logits, with its normalisation inside; an NNX
            module; a PyTorch module; or a `Run`.
        images: NHWC, in [0, 1]; for a PyTorch module, NCHW will do. Without them a run takes its
            test images, and saves the result.
        labels: One integer per image.
        epsilon: The radius, in the images' units, or a list of them. By default a run's own.
        norm: `linf` or `l2`. By default a run's own, or else `linf`.
        checkpoint: Of a run: `best`, `final`, `averaged` or a kept epoch.
        progress: Whether to show a bar.
        **options: `attacks` lists names, such as `autoattack` and `pgd_20`, and searches of your
            own. `pgd_step` is in multiples of epsilon. `transfer_from` is another model, a run or
            its folder. `batch_size` is the images per pass. `seed` fixes every draw.
            `search_precision` is `auto`, `float32` or `bfloat16`. On a run's test images,
            `examples` takes only the first so many, and `keep_images` saves the adversarial ones.

    Returns:
        An `Evaluation`: the accuracies, their worst case, any warnings, and the `adversarial`
        images in the layout of `images`. For a list of radii, a `Curve` of them.
    """
    make_room_for_torch(classifier, options.get("transfer_from"))
    allowed = [*OPTIONS, *(["examples"] if images is None else ["ledger"])]
    for name in options.keys() - {*allowed}:
        raise unknown("argument", name, allowed)
    options["attacks"] = find_attacks(options.get("attacks"))
    given: Any = epsilon.split(",") if isinstance(epsilon, str) and "," in epsilon else epsilon
    is_curve = np.ndim(given) > 0
    radii: Any = [given_radius(each) for each in (given if is_curve else [given])]
    require(not (is_curve and "ledger" in options), "A `ledger` is for one radius.")
    if isinstance(classifier, Run):
        threats = [threat_of(classifier, each, norm) for each in radii]
        radii, norm = [radius for radius, _ in threats], norm or classifier.settings["norm"]
    options["norm"] = norm or "linf"
    with contextlib.ExitStack() as stack:
        if progress and "on_progress" not in options:
            options["on_progress"] = stack.enter_context(progress_bar("evaluation"))
        if isinstance(classifier, Run) and images is None and labels is None:
            at_radius = _on_test_images(classifier.snapshot(checkpoint), checkpoint, options)
        else:
            require(
                not (images is None or labels is None or None in radii),
                "Give `images`, `labels` and `epsilon`. Only a Run brings its own.",
            )
            is_run = isinstance(classifier, Run)
            model = classifier.classifier(checkpoint) if is_run else classifier
            at_radius = _on_images(model, images, labels, options)
        shape = classifier.data.image_shape if images is None else np.shape(images)[1:]
        inputs.check_radii(radii, options["norm"], shape)  # the last too, before the first begins
        found = list(over_radii(radii, lambda each, lost: at_radius(epsilon=each, lost=lost)))
    return Curve(found) if is_curve else found[0]


def _on_test_images(run: Run, checkpoint: str | int, options: dict[str, Any]) -> AtRadius:
    dataset = run.dataset()
    if (source := options.get("transfer_from")) is not None:
        shape, module = run.data.image_shape, run.network().module
        options["transfer_from"] = find_source(source, shape, module, dataset)
    saved = functools.partial(evaluate_checkpoint, run, checkpoint, dataset=dataset, **options)
    return lambda **radius: saved(**radius).result


def _on_images(given: Any, images: Any, labels: Any, options: dict[str, Any]) -> AtRadius:
    images, labels = (np.asarray(without_torch(each)) for each in (images, labels))
    is_turned = is_torch_module(given) and images.ndim == 4
    pixels = channels_last("given", images) if is_turned else images
    is_turned = pixels is not images
    shape = inputs.checked_images(pixels).shape[1:]
    model = as_model(given, shape)
    options.pop("keep_images", None)  # they are, as nothing is written
    if (source := options.get("transfer_from")) is not None:
        module = getattr(getattr(model, "network", None), "module", None)
        options["transfer_from"] = find_source(source, shape, module)

    def at_radius(**radius: Any) -> Evaluation:
        result = suite.evaluate(model, pixels, labels, **radius, **options)
        if not (is_turned and result.found):
            return result
        turned = result.found._replace(images=np.moveaxis(result.found.images, -1, 1).copy())
        return dataclasses.replace(result, found=turned)

    return at_radius
