"""The models that an evaluation takes: how to find one, and how to know it again."""

import hashlib
import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from co_jax.data import Dataset
from co_jax.data.classes import check_same_numbers
from co_jax.errors import UserError, require
from co_jax.evaluation.host_models import Hosted, PlainFunction, TorchModel, is_torch_module
from co_jax.interop import load_weights
from co_jax.interop.hub import HUB
from co_jax.interop.undecided import Undecided
from co_jax.models.nnx_model import NNXModel, is_nnx_module
from co_jax.network import Network, TrainedClassifier
from co_jax.options.fingerprints import digest_of, fingerprint
from co_jax.options.resolve import needs_own_code
from co_jax.options.user_code import import_attribute, is_users_own
from co_jax.runs.checkpoints import digest
from co_jax.runs.formats import Traces, without_added_fields
from co_jax.runs.run import Run
from co_jax.settings import to_plain
from co_jax.storage import buckets
from co_jax.terminal import say
from co_jax.traces import retrace_classifier
from co_jax.types import Classifier

Model = Classifier | Hosted


def make_room_for_torch(*models: Any) -> None:
    """JAX would claim three quarters of a GPU when it first computes. A name may be a module's."""
    if any(is_torch_module(each) or (isinstance(each, str) and ":" in each) for each in models):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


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
        callable(given) or isinstance(given, Hosted),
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
            "network": without_added_fields(to_plain(model.network)),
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
