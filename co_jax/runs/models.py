"""The models that an evaluation takes: how to find one, and how to know it again."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from co_jax import settings
from co_jax.data import Dataset
from co_jax.data.batches import channel_statistics
from co_jax.data.classes import by_outputs, check_same_numbers
from co_jax.errors import UserError, require
from co_jax.evaluation.external_models import (
    ExternalModel,
    PlainFunction,
    TorchModel,
    is_torch_module,
)
from co_jax.evaluation.inputs import count_classes
from co_jax.interop import load_weights
from co_jax.interop.hub import HUB
from co_jax.interop.weight_files import Undecided
from co_jax.models.nnx_model import NNXModel, is_nnx_module
from co_jax.network import Network, TrainedClassifier
from co_jax.options.fingerprints import digest_of, fingerprint
from co_jax.options.resolve import needs_own_code
from co_jax.options.user_code import import_attribute, is_users_own
from co_jax.runs.checkpoints import digest
from co_jax.runs.formats import Traces, without_added_fields
from co_jax.runs.run import Run
from co_jax.storage import buckets
from co_jax.terminal import say
from co_jax.traces import retrace_classifier
from co_jax.types import Classifier

Model = Classifier | ExternalModel
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
# By what a weight file can leave open, the arguments of `evaluate` that answer.
CURES = {
    "checkpoint": "Choose one with `checkpoint=NAME`.",
    "normalisation": (
        "Pass `standardize=True`, or `mean` and `deviation` (`mean=0` `deviation=1` for raw "
        "pixels)."
    ),
    "shortcut": (
        "Pass `overrides=['model.shortcut=activated']` or `overrides=['model.shortcut=raw']`."
    ),
}


@contextlib.contextmanager
def room_for_torch(*models: Any) -> Iterator[None]:
    """JAX would claim three quarters of a GPU when it first computes. A name may be a module's."""
    shares = any(is_torch_module(m) or (isinstance(m, str) and ":" in m) for m in models)
    with contextlib.ExitStack() as stack:
        if shares and PREALLOCATE not in os.environ:
            os.environ[PREALLOCATE] = "false"
            stack.callback(os.environ.pop, PREALLOCATE, None)
        yield


def as_model(given: Any, image_shape: tuple[int, ...]) -> Model:
    """From a function, an NNX module or a PyTorch module."""
    if is_torch_module(given):
        return TorchModel(given)
    if is_nnx_module(given):
        network = Network(NNXModel.of(given))
        return network.classifier(network.init(jax.random.key(0), image_shape))
    require(
        not isinstance(given, nn.Module) or given.scope is not None,
        "A Linen module holds no weights. Pass lambda images: model.apply(variables, images).",
    )
    require(
        callable(given) or isinstance(given, ExternalModel),
        f"A {type(given).__name__} is not a classifier. Pass a function from images to logits, an "
        "NNX or PyTorch module, or a co_jax.Run.",
    )
    return given


def find_torch_model(name: str) -> TorchModel:
    """`file.py:attribute` is the module, or what builds it from no arguments."""
    require(
        is_users_own(name), f"Write {name!r} as file.py:attribute. Weights alone go in `weights`."
    )
    found = import_attribute(name)
    if callable(found) and not is_torch_module(found):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise UserError(f"Cannot build {name} ({error}). Name an instance.") from None
        found = found()
    require(
        is_torch_module(found),
        f"{name} is not a torch.nn.Module, nor a function of no arguments that returns one.",
    )
    return TorchModel(found)


@dataclasses.dataclass(frozen=True)
class _Settings:
    """What `overrides` reach."""

    model: Any


@dataclasses.dataclass(frozen=True)
class WeightFile:
    """A state dict of a built-in model, with what the user states of it."""

    path: str | Path
    model: Any
    checkpoint: str | None = None
    standardize: bool | None = None
    mean: Sequence[float] = ()
    deviation: Sequence[float] = ()
    overrides: Sequence[str] = ()

    def __post_init__(self) -> None:
        require(bool(self.mean) == bool(self.deviation), "Give `mean` and `deviation` together.")
        require(not (self.standardize and self.mean), "Give either `standardize` or `mean`.")
        require(
            all(each > 0 for each in self.deviation),
            "`deviation` must be positive, as images are divided by it.",
        )
        require(
            all(each <= 1 for each in (*self.mean, *self.deviation)),
            "`mean` and `deviation` apply to pixels in [0, 1]. Divide them by 255.",
        )

    def network(self, dataset: Dataset) -> Network:
        module = settings.assign(_Settings(self.model), self.overrides).model
        if self.standardize:
            require(
                len(dataset.train_images),
                "`standardize` needs training images, and the data has none. "
                "Pass `mean` and `deviation`.",
            )
            return Network(module, *channel_statistics(dataset.train_images))
        if not self.mean:
            return Network(module)
        channels = dataset.test_images.shape[-1]
        require(
            {len(self.mean), len(self.deviation)} <= {1, channels},
            f"Give `mean` and `deviation` one number each, or one per channel ({channels}).",
        )
        return Network(module, tuple(self.mean), tuple(self.deviation))

    def load(self, dataset: Dataset) -> tuple[TrainedClassifier, list[str]]:
        """The classifier, and notes on its normalisation and on what the file and data decided."""
        network, notes = self.network(dataset), list[str]()
        stated = [settings.path_of(each).removeprefix("model.") for each in self.overrides]
        if self.standardize is not None or self.mean:
            stated.append("normalisation")
        if len(dataset.train_labels):  # test images alone may lack some classes
            network = network.with_fields(num_classes=dataset.num_classes)
            stated.append("num_classes")
        try:
            classifier = load_weights(
                self.path,
                network,
                dataset.test_images.shape[1:],
                data=dataset,
                checkpoint=self.checkpoint,
                stated=stated,
                on_note=notes.append,
            )
        except Undecided as error:
            raise UserError(f"{error.cause} {CURES[error.subject]}") from None
        return classifier, [_normalisation_note(classifier.network), *notes]


def _normalisation_note(network: Network) -> str:
    if not any(network.mean) and set(network.deviation) == {1}:
        return "The model was given raw pixels."
    mean, deviation = (
        ",".join(f"{value:.4g}" for value in values) for values in (network.mean, network.deviation)
    )
    return f"The input was normalised by mean {mean} and deviation {deviation}."


def labelled_for(
    model: Model, dataset: Dataset, class_names: Sequence[str], batch_size: int | None
) -> tuple[Dataset, list[str]]:
    """With its classes numbered as the model's outputs are, and notes on how."""
    few = min(max(batch_size or 8, 1), 8)  # it may take no more at once
    traced = jax.jit(lambda classifier, images: classifier(images))
    call = model.logits if isinstance(model, TorchModel) else functools.partial(traced, model)

    def logits_of(pixels: np.ndarray) -> np.ndarray:
        batches = np.split(pixels / np.float32(255), range(few, len(pixels), few))
        return np.concatenate([*map(call, batches)])

    with model.evaluating() if isinstance(model, TorchModel) else contextlib.nullcontext():
        count = count_classes(model, dataset.test_images[[0] * few] / np.float32(255))
        return by_outputs(dataset, count, logits_of, class_names)


def find_source(
    given: Any, image_shape: tuple[int, ...], module: Any = None, data: Dataset | None = None
) -> Model:
    """The other model of a transfer attack.

    It is a model, a run, `RUN`, `RUN:CHECKPOINT`, a PyTorch `file.py:model`, or a weight file. The
    last, and a run of the user's own model, are taken to be of the kind `module`.
    """
    checkpoint = "best"
    if isinstance(given, str | Path):
        path, (folder, _, suffix) = Path(given).expanduser(), str(given).rpartition(":")
        if buckets.is_address(given):
            address, checkpoint = (str(given), checkpoint) if "/" in suffix else (folder, suffix)
            path, folder = Run.open(address).path, ""
        if path.is_file() or str(given).startswith(HUB):
            require(module, f"Name the built-in `model` that {path} holds the weights of.")
            try:
                return load_weights(given, Network(module), image_shape, data=data, on_note=say)
            except Undecided as error:
                raise UserError(
                    f"{error.cause} Name a PyTorch file.py:model that loads it."
                ) from None
        if folder and not path.exists():
            if folder.endswith(".py") or not ("/" in folder or Path(folder).is_dir()):
                return find_torch_model(str(given))
            path, checkpoint = Path(folder), suffix
        is_own = needs_own_code(Run.open(path).settings, "model")
        given = Run.open(path, model=module if is_own else None)
    if not isinstance(given, Run):
        return as_model(given, image_shape)
    require(
        given.data.image_shape == image_shape,
        f"{given.path} takes images of shape {given.data.image_shape}, and these have "
        f"{image_shape}. Name another `transfer_from`.",
    )
    if data is not None:
        check_same_numbers(data.class_names, given.data.class_names, str(given.path))
    return given.classifier(checkpoint)


def identity_of(model: Model, images: np.ndarray) -> dict[str, Any]:
    """Plain values that change whenever its logits may.

    Only a network of ours can be read whole. Any other is also known by its logits on `images`.
    """
    if isinstance(model, TrainedClassifier):
        code = fingerprint(model.network.module)
        return {
            "network": without_added_fields(settings.to_plain(model.network)),
            "weights_sha256": digest(model.variables),
            **({"code": code} if code else {}),
        }
    if not isinstance(model, TorchModel):
        return {"code": digest_of(model), "logits": _rounded(PlainFunction(model).logits(images))}  # type: ignore[arg-type]
    with model.evaluating():
        logits = model.logits(images)
    parts, state = model.module.modules(), model.module.state_dict().items()
    files = {getattr(inspect.getmodule(type(part)), "__file__", None) for part in parts}
    sources = sorted(hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files if file)
    tensors = {k: v.cpu().double().numpy() for k, v in state if hasattr(v, "double")}
    return {
        "weights_sha256": digest(tensors),
        "code": digest_of(sources),
        "logits": _rounded(logits),
    }


def traces_of(models: Mapping[str, Model | None], image_shape: tuple[int, ...]) -> Traces:
    """Of those that are the user's own Flax modules."""
    return {
        name: retrace_classifier(model, image_shape)
        for name, model in models.items()
        if isinstance(model, TrainedClassifier) and not model.network.is_built_in
    }


def _rounded(logits: np.ndarray) -> str:
    """Coarsely, so that another device will usually agree. If not, the work is done again."""
    return digest(np.round(logits, 2) + 0.0)
