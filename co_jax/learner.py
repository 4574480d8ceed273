"""The model, its optimiser and their state: what a method trains."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from flax import struct

from co_jax.errors import require
from co_jax.freezing import still_batch_norm, where_frozen
from co_jax.network import Network
from co_jax.ops.images import direction
from co_jax.ops.losses import accuracy, cross_entropy
from co_jax.optimizers import Clock, OptaxOptimizer, Optimizer
from co_jax.types import Array, PyTree, Scalar, Statistics, View

# From the classifier and the descent pass's logits to a term of the loss, and anything else.
ExtraLoss = Callable[["LiveClassifier", Array], tuple[Scalar, PyTree]]
Loss = Callable[[Array], Array]  # from logits to each image's loss


def shifted(weight: Array, heading: Array, size: Scalar) -> Array:
    """A kernel, moved along `heading` by `size` times its length. Biases and scales stay."""
    if weight.ndim < 2:
        return weight
    return weight + size * jnp.linalg.vector_norm(weight) * direction(heading[None])[0]


class Descent(NamedTuple):
    """What one update saw.

    Attributes:
        statistics: `train_loss`, `train_accuracy` and any `penalty`, to return from `step`.
        input_gradient: Of the summed loss. The backward pass gives it almost free.
        extra: The second value of `extra_loss`.
        logits: At the images, before the update.
    """

    statistics: Statistics
    input_gradient: Array
    extra: PyTree
    logits: Array


@struct.dataclass(eq=False)  # so that it has a hash, as JAX's loops ask of a function
class LiveClassifier:
    """The model within a training step. Call it on NHWC images in [0, 1] for their logits.

    In `extra_loss`, all that it gives carries the gradient to the weights.

    Attributes:
        variables: The model's `params`, and other collections such as `batch_stats`.
    """

    variables: PyTree
    key: Array | None  # None in evaluation mode
    network: Network = struct.field(pytree_node=False)
    frozen: tuple[str, ...] = struct.field(pytree_node=False, default=())

    def __call__(self, images: Array) -> Array:
        return self._through(self.network.apply, images)[0]

    def intermediates(self, images: Array) -> dict[str, Array]:
        """Each layer's output, by its path, in the precision of training.

        Args:
            images: NHWC, in [0, 1].
        """
        return self._through(self.network.intermediates, images)

    def _through(self, call: Callable[..., PyTree], images: Array) -> PyTree:
        with still_batch_norm(self.frozen):
            return call(self.variables, images, train=self.key is not None, key=self.key)


class Learner(struct.PyTreeNode):
    """What a method is given to train: the model, its optimiser and their state.

    Attributes:
        variables: The model's.
        step: The batches that are finished.
        view: How this batch was cropped and flipped, or None if it was not.
    """

    variables: PyTree
    optimizer_state: PyTree
    average: PyTree  # of `variables`, or None
    step: Array
    key: Array  # for the model's own dropout, if it has any
    part: Scalar  # see Clock

    network: Network = struct.field(pytree_node=False)
    optimizer: Optimizer | OptaxOptimizer = struct.field(pytree_node=False)
    total_steps: int = struct.field(pytree_node=False)
    steps_per_epoch: int = struct.field(pytree_node=False)
    label_smoothing: float = struct.field(pytree_node=False, default=0.0)
    average_decay: float | None = struct.field(pytree_node=False, default=None)
    awp: float = struct.field(pytree_node=False, default=0.0)
    awp_start: float = struct.field(pytree_node=False, default=0.0)
    view: View | None = None

    @property
    def epoch(self) -> Array:
        """The epochs that are finished."""
        return self.step // self.steps_per_epoch

    @property
    def epochs(self) -> int:
        return self.total_steps // self.steps_per_epoch

    def has_reached(self, share: float) -> Array:
        """In whole steps, so that rounding never moves the moment by one."""
        return self.step >= round(share * self.total_steps)

    @property
    def progress(self) -> Array:
        """The fraction of the run that is done."""
        return self.step / self.total_steps

    @property
    def classifier(self) -> LiveClassifier:
        """The model on each batch's own statistics. The running ones are left alone."""
        return LiveClassifier(self.variables, self.key, self.network, self.optimizer.frozen)

    @property
    def as_evaluated(self) -> LiveClassifier:
        """The model on its running statistics, with dropout off."""
        return LiveClassifier(self.variables, None, self.network)

    def with_params(self, params: PyTree) -> "Learner":
        return self.replace(variables={**self.variables, "params": params})

    def descend(
        self,
        images: Array,
        labels: Array,
        extra_loss: ExtraLoss | None = None,
        label_smoothing: float | None = None,
        loss: Loss | None = None,
    ) -> tuple["Learner", Descent]:
        """One update on the mean cross-entropy at `images`, plus `extra_loss`.

        Only this pass over `images` updates the running statistics. With the run's `awp`, the
        update is computed again at worse weights; what is returned was seen at these.

        Args:
            images: The attacked images.
            labels: Their classes, or for each a row of the classes' shares.
            extra_loss: A function of `(classifier, logits)` that returns a pair: one number to add
                to the loss, and anything that you want back as `extra`. See `LiveClassifier`.
            label_smoothing: In place of the run's.
            loss: From the logits to each image's loss, in place of the cross-entropy.

        Returns:
            The updated learner, and a `Descent`.
        """
        chex.assert_equal_shape_prefix([images, labels], 1)
        smoothing = self.label_smoothing if label_smoothing is None else label_smoothing

        def objective(params: PyTree, inputs: Array) -> tuple[Array, PyTree]:
            if frozen := self.optimizer.frozen:
                params = where_frozen(frozen, jax.lax.stop_gradient(params), params)
            classifier = self.with_params(params).classifier
            logits, collections = classifier._through(self.network.apply, inputs)
            fit = jnp.mean(loss(logits) if loss else cross_entropy(logits, labels, smoothing))
            statistics = {"train_loss": fit, "train_accuracy": accuracy(logits, labels)}
            if extra_loss is None:
                return fit, (statistics, collections, (None, logits))
            pair = extra_loss(classifier, logits)
            require(
                isinstance(pair, tuple | list) and len(pair) == 2 and jnp.ndim(pair[0]) == 0,
                "extra_loss must return one number for the batch and a second value, such as "
                "(losses.mean(), None).",
            )
            penalty, extra = pair
            return fit + penalty, (statistics | {"penalty": penalty}, collections, (extra, logits))

        gradient_of = jax.grad(objective, argnums=(0, 1), has_aux=True)
        params = self.variables["params"]
        (gradients, input_gradient), (statistics, collections, seen) = gradient_of(params, images)
        descent = Descent(statistics, len(images) * input_gradient, *seen)
        if self.awp:
            size = self.awp * self.has_reached(self.awp_start)
            params = jax.tree.map(lambda *pair: shifted(*pair, size), params, gradients)  # type: ignore[call-arg]
            (gradients, _), (_, collections, _) = gradient_of(params, images)
        return self._update(gradients, params, collections, statistics["train_loss"]), descent

    def _update(self, gradients: PyTree, at: PyTree, collections: PyTree, loss: Array) -> "Learner":
        """The update that the optimiser would make to the weights `at`, made to the learner's."""
        params = self.variables["params"]
        rule = self.optimizer.transformation(Clock(self.step, self.total_steps, self.part))
        update = optax.with_extra_args_support(rule).update  # some optimisers watch the loss
        updates, optimizer_state = update(gradients, self.optimizer_state, at, value=loss)
        frozen = self.optimizer.frozen  # decay, or a fork's momentum, would still move them
        params = where_frozen(frozen, params, optax.apply_updates(params, updates))
        variables = {**collections, "params": params}
        average = self.average
        if self.average_decay is not None:
            moved = optax.incremental_update(variables, average, 1 - self.average_decay)
            # A count, such as of the batches seen, has no mean.
            average = jax.tree.map(lambda a, v: a if a.dtype == v.dtype else v, moved, variables)
            average["params"] = where_frozen(frozen, params, average["params"])
        return self.replace(variables=variables, optimizer_state=optimizer_state, average=average)
