"""The whole vocabulary.

Images are float32, NHWC and in [0, 1], so a radius always means pixels. Attacks, penalties and
methods are frozen dataclasses whose fields are their configuration. Epsilon is always traced.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import jax

if TYPE_CHECKING:
    from co_jax.learner import Learner

Array: TypeAlias = jax.Array
Scalar: TypeAlias = jax.Array | float
PyTree: TypeAlias = Any
Statistics: TypeAlias = dict[str, Array]

# Images to logits. Normalisation lives inside. Any JAX function will do.
Classifier: TypeAlias = Callable[[Array], Array]


class Batch(NamedTuple):
    """Float32 NHWC images in [0, 1], their labels, and their positions in the data set."""

    images: Array
    labels: Array  # class numbers; under CutMix, for each image a row of the classes' shares
    # In the whole training set, also where some are held out, with any extra images after it; or
    # in the test set.
    indices: Array


class View(NamedTuple):
    """For each image of a batch, the rows and columns of the padded image that its crop took."""

    rows: Array
    columns: Array

    def read(self, frames: Array) -> Array:
        """Crops and flips arrays of the padded images' shape, as the images were."""
        return jax.vmap(lambda frame, rows, columns: frame[rows[:, None], columns])(frames, *self)

    def write(self, frames: Array, values: Array) -> Array:
        """`frames`, with `values` in the places that `read` takes."""

        def put(frame: Array, value: Array, rows: Array, columns: Array) -> Array:
            return frame.at[rows[:, None], columns].set(value, unique_indices=True)

        return jax.vmap(put)(frames, values, *self)


class Perturbation(NamedTuple):
    """What an attack found, with the pass that it made, for penalties and measurements to reuse."""

    delta: Array  # the adversarial image is images + delta
    start: Array
    logits: Array  # at images + start
    gradient: Array  # of the summed loss, at images + start


class Attack(Protocol):
    """Pure and jittable. It need not stay in the ball."""

    def __call__(
        self, key: Array, classifier: Classifier, batch: Batch, epsilon: Scalar
    ) -> Perturbation: ...


class Penalty(Protocol):
    """A term added to the loss. `classifier` and `logits` carry the gradient to the weights."""

    def init(self) -> PyTree: ...

    def __call__(
        self,
        key: Array,
        state: PyTree,
        classifier: Classifier,
        batch: Batch,
        found: Perturbation,
        logits: Array,  # at images + found.delta
        epsilon: Scalar,
    ) -> tuple[Array, PyTree]: ...


class Task(NamedTuple):
    """What a method may need to know to build its state.

    `key` is for its own first weights. `classifier` is the model as the run starts, in evaluation
    mode; like any tree of arrays, it may be kept as state.
    """

    batch_shape: tuple[int, ...]
    train_examples: int  # with those held out, so that `Batch.indices` finds a row for each
    held_out: Batch | None  # validation images; never test images
    num_classes: int = 0
    padding: int = 0  # that augmentation adds on each side before it crops
    key: Any = None
    classifier: Any = None


class Method(Protocol):
    """One training step on one batch. Its state is checkpointed with the weights."""

    @property
    def attack(self) -> Attack | None:
        """The attack that it trains against, which the collapse detector compares with PGD."""

    def init(self, task: Task) -> PyTree: ...

    def step(
        self, key: Array, learner: Learner, state: PyTree, batch: Batch, epsilon: Scalar
    ) -> tuple[Learner, PyTree, Statistics]: ...


# From (key, classifier, batch, epsilon) to named scalars. It is pure and jittable.
Measurement: TypeAlias = Callable[[Array, Any, Batch, Scalar], Statistics]


def as_pytree(classifier: Classifier) -> Classifier:
    """Makes any classifier an argument that `jax.jit` takes; weights in a pytree stay traced.

    Args:
        classifier: A function from images to logits.
    """
    is_plain_function = jax.tree_util.all_leaves([classifier])
    return jax.tree_util.Partial(classifier) if is_plain_function else classifier
