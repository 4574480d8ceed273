"""Makes a model ready to be attacked: checked, on its devices, and with its batch widths."""

import dataclasses

import numpy as np

from co_jax import devices, hardware
from co_jax.errors import UserError, require
from co_jax.evaluation import inputs
from co_jax.evaluation.batching import Batching
from co_jax.evaluation.driver import Subject
from co_jax.evaluation.host_models import Hosted
from co_jax.hardware import Precision
from co_jax.types import Classifier


def precision_for(classifier: Classifier | Hosted, wanted: str) -> Precision:
    """`auto` is the faster one on the device that the model is on."""
    if wanted == "auto" and isinstance(classifier, Hosted):
        return "bfloat16" if classifier.on_accelerator else "float32"
    return hardware.resolve_precision(wanted)


def prepared(
    given: Classifier | Hosted, pixels: np.ndarray, batch_size: int | None, with_gradient: bool
) -> tuple[Classifier | Hosted, Batching, int]:
    """The model, checked and on its devices; how to batch for it; and its number of classes."""
    # A small batch size may be the only one that the model takes.
    count = batch_size if batch_size and 0 < batch_size < 8 else 2 * len(devices.local())
    few = pixels[np.zeros(count, int)]
    model = inputs.callable_model(given, few)
    classes = inputs.count_classes(model, few)
    if with_gradient:
        inputs.check_gradient(model, few)
    batching = Batching.local(batch_size, model, pixels.shape[1:], with_gradient)
    return model if isinstance(model, Hosted) else batching.replicate(model), batching, classes


def as_source(
    given: Classifier | Hosted,
    subject: Subject,
    pixels: np.ndarray,
    classes: int,
    batch_size: int | None,
) -> Subject:
    """The other model of a transfer attack, before the same images."""
    try:
        model, its_batching, its_classes = prepared(given, pixels, batch_size, True)
    except UserError as error:
        cause = str(error).partition(" Square needs")[0]
        raise UserError(f"Cannot use `transfer_from`. {cause}") from None
    require(
        its_classes == classes,
        f"`transfer_from` has {its_classes} classes, and the model {classes}. Name another.",
    )
    if not isinstance(model, Hosted):
        model = subject.batching.replicate(model)
    widths = subject.batching.widths  # of which it may be too large for the widest
    fitting = tuple(width for width in widths if width <= its_batching.widths[0]) or widths[-1:]
    batching = dataclasses.replace(subject.batching, widths=fitting)
    return dataclasses.replace(subject, classifier=model, batching=batching)
