"""The passes that a diagnosis makes. Three programs serve both checkpoints and every edit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft

from co_jax import devices, hardware
from co_jax.attacks import PGD
from co_jax.network import TrainedClassifier, products_in
from co_jax.norms import NormName
from co_jax.ops.images import joined
from co_jax.ops.losses import input_gradient, is_correct, log_odds
from co_jax.types import Array, Attack, Batch, PyTree

STEPS = 20  # of the PGD that robust accuracy is under
Filter = tuple[np.ndarray, np.ndarray]  # a matrix for the images' rows, and one for their columns
_jit = functools.partial(jax.jit, compiler_options=devices.kernels(True) | hardware.lightly())


class Verdicts(NamedTuple):
    """Whether each image is classified correctly."""

    clean: np.ndarray
    robust: np.ndarray


class Response(NamedTuple):
    """To the training attack, for each image."""

    delta: np.ndarray
    # By layer, [image, 3, channel]: the squared length of its clean output, and of that output's
    # change under the attack, and under noise.
    energies: dict[str, np.ndarray]


def low_pass(image_shape: tuple[int, ...], share: float) -> Filter:
    """Keeps the lowest `share` of the cosine transform's frequencies along each side."""

    def along(side: int) -> np.ndarray:
        kept = scipy.fft.dct(np.eye(side), axis=0, norm="ortho")[: max(round(share * side), 1)]
        return (kept.T @ kept).round(12).astype(np.float32)

    return along(image_shape[0]), along(image_shape[1])


def _behind(classifier: TrainedClassifier, blur: Filter, images: Array) -> Array:
    return classifier(jnp.einsum("ih,jw,nhwc->nijc", *blur, images, precision="highest"))


@_jit
def _judge(classifier: TrainedClassifier, blur: Filter, batch: Batch) -> tuple[Array, Array]:
    logits = _behind(classifier, blur, batch.images)
    return is_correct(logits, batch.labels), log_odds(logits, batch.labels)


@functools.partial(_jit, static_argnums=0)
def _ascend(
    pgd: PGD,
    epsilon: float,
    classifier: TrainedClassifier,
    blur: Filter,
    batch: Batch,
    delta: Array,
) -> tuple[Array, Array, Array]:
    """On the log-odds, whose gradient a saturated softmax does not round to zero."""
    model = functools.partial(_behind, classifier, blur)
    logits, gradient = input_gradient(
        model, batch.images + delta, lambda logits: log_odds(logits, batch.labels)
    )
    gradient = jnp.nan_to_num(gradient)
    further = pgd.advance(delta, gradient, batch.images, epsilon)
    return is_correct(logits, batch.labels), further, gradient


@functools.partial(_jit, static_argnums=(0, 1))
def _respond(
    attack: Attack, layers: tuple[str, ...], epsilon: float, model: TrainedClassifier, batch: Batch
) -> tuple[Array, dict[str, Array]]:
    attack_key, noise_key = jax.random.split(jax.random.key(batch.indices[0]))
    with products_in("float32"):
        delta = attack(attack_key, model, batch, epsilon).delta
    noise = delta * jax.random.rademacher(noise_key, delta.shape, delta.dtype)

    def outputs(shift: Array) -> dict[str, Array]:
        seen = model.intermediates(batch.images + shift)
        return {name: seen[name].reshape(len(shift), -1, seen[name].shape[-1]) for name in layers}

    def energies(each: Array) -> Array:
        parts = each[0], each[1] - each[0], each[2] - each[0]
        return jnp.stack([jnp.sum(jnp.float32(part) ** 2, axis=1) for part in parts], axis=1)

    seen = jax.lax.map(outputs, jnp.stack([jnp.zeros_like(delta), delta, noise]))
    return delta, jax.tree.map(energies, seen)


@dataclasses.dataclass(frozen=True)
class Probe:
    """Puts every model to the same images and random draws, so that all results are paired."""

    batch: Batch  # on the host
    epsilon: float
    norm: NormName
    attack: Attack  # the one that training used
    width: int  # the images in a pass

    @property
    def images(self) -> np.ndarray:
        return np.asarray(self.batch.images)

    @property
    def labels(self) -> np.ndarray:
        return np.asarray(self.batch.labels)

    def judge(self, model: TrainedClassifier, images: np.ndarray, share: float = 1.0) -> Any:
        """Whether each of these gets its place's label, and the log-odds against that label."""
        call = functools.partial(_judge, model, low_pass(images.shape[1:], share))
        return self._map(call, (Batch(images, *self.batch[1:]),))  # type: ignore[arg-type]

    def verdicts(self, model: TrainedClassifier, share: float = 1.0) -> Verdicts:
        """The attack sees the low-pass filter. An image that it breaks costs no more passes."""
        clean, ascend = self.judge(model, self.images, share)[0], self._ascent(model, share)
        robust, delta = clean.copy(), self._start.copy()
        for _ in range(STEPS + 1):
            if len(left := np.flatnonzero(robust)):
                robust[left], delta[left], _ = self._map(ascend, (self.batch, delta), left)
        return Verdicts(clean, robust)

    def gradients(self, model: TrainedClassifier) -> np.ndarray:
        return self._map(self._ascent(model, 1.0), (self.batch, np.zeros_like(self.images)))[2]

    def response(self, model: TrainedClassifier, layers: tuple[str, ...]) -> Response:
        call = functools.partial(_respond, self.attack, layers, self.epsilon, model)
        return Response(*self._map(call, (self.batch,)))

    @functools.cached_property
    def _start(self) -> np.ndarray:
        start = PGD(threat_norm=self.norm).start
        return np.asarray(jax.jit(start)(jax.random.key(0), self.images, self.epsilon))

    def _ascent(self, model: TrainedClassifier, share: float) -> Callable[..., Any]:
        blur = low_pass(self.images.shape[1:], share)
        return functools.partial(_ascend, PGD(threat_norm=self.norm), self.epsilon, model, blur)

    def _map(self, call: Callable[..., Any], given: PyTree, places: Any = slice(None)) -> Any:
        """Over those `places` of the arrays, in passes of one width."""
        places = np.arange(len(self.labels))[places]
        passes = np.resize(places, (-(-len(places) // self.width), self.width))
        queued = [call(*jax.tree.map(lambda x, at=at: x[at], given)) for at in passes]
        return joined(jax.device_get(queued), len(places))
