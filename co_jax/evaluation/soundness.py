"""Refuses a classifier that is not one fixed function from an image to its logits."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from co_jax.errors import UserError

Pass = Callable[[np.ndarray], np.ndarray]  # from a batch to its outputs, on the host


def check_classifier(outputs_of: Pass, images: np.ndarray, outputs: np.ndarray) -> None:
    """`outputs` are those of `images`. A sound classifier costs one more pass of their width."""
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


def _inconstancy(outputs_of: Pass, images: np.ndarray, outputs: np.ndarray) -> UserError:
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
