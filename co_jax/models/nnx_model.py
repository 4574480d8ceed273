"""An NNX module behind Linen's interface, so that one loop trains both kinds."""

import dataclasses
import hashlib
import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from co_jax.models.calls import call_arguments
from co_jax.ops.keys import derive
from co_jax.types import Array, PyTree


def is_nnx_module(value: object) -> bool:
    """NNX is imported only by those who use it."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Module)


class Graph:
    """A module's structure and its variables as it was given. The module is never changed."""

    def __init__(self, module: Any) -> None:
        from flax import nnx

        self.kind = type(module)
        self.definition, *self.states = nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, ...)
        self.states = jax.tree.map(lambda leaf: leaf, self.states)  # variables of its own
        self.made_of = tuple(
            (type(each), _options(each))
            for _, each in nnx.iter_graph(module)
            if isinstance(each, nnx.Module)
        )

    @property
    def params(self) -> dict[str, Array]:
        """By name, in the order of the module's own state."""
        return _by_name(self.states[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.definition == other.definition

    def __hash__(self) -> int:
        return hash(self.kind)

    def build(self, params: PyTree, others: PyTree, key: Array | None = None) -> Any:
        """A new module with these variables. With `key`, its random streams start from that."""
        from flax import nnx

        initial, keys, counts, rest = jax.tree.map(lambda leaf: leaf, self.states)
        if key is not None:
            leaves, shape = jax.tree.flatten(keys)
            drawn = zip(jax.random.split(key, len(leaves)), leaves, strict=True)
            keys = jax.tree.unflatten(
                shape, [jax.random.split(new, old.shape) for new, old in drawn]
            )
        counts = jax.tree.map(jnp.zeros_like, counts)  # however often the given one was called
        return nnx.merge(
            self.definition, _filled(initial, params), keys, counts, _filled(rest, others)
        )


class NNXModel(nn.Module):
    graph: Graph
    start: str  # a digest of the weights that it was given with, which training starts from

    @classmethod
    def of(cls, module: Any) -> "NNXModel":
        graph, total = Graph(module), hashlib.sha256()
        for leaf in jax.tree.leaves([graph.states[0], graph.states[-1]]):
            total.update(np.asarray(leaf).tobytes())
        return cls(graph, total.hexdigest()[:16])

    @nn.compact
    def __call__(self, images: Array, train: bool, is_still: Any = None) -> Array:
        """`is_still` tells by its path whether a batch norm stays in evaluation mode."""
        from flax import nnx

        params = {
            name: self.variable("params", name, lambda value=value: value).value
            for name, value in self.graph.params.items()
        }
        others = {
            name: self.variable("batch_stats", name, lambda value=value: value)
            for name, value in _by_name(self.graph.states[-1]).items()
        }
        key = self.make_rng("dropout") if train and self.has_rng("dropout") else None
        module = self.graph.build(params, {name: each.value for name, each in others.items()}, key)
        module = _in_mode(module, train)
        for path, layer in nnx.iter_graph(module) if is_still else ():
            if isinstance(layer, nnx.BatchNorm) and is_still(path):
                _hold_still(layer)
        outputs = self._watch(module) if self.is_mutable_collection("intermediates") else {}
        logits = _call(module, images, train, key)
        for name, output in outputs.items():  # as Linen's `capture_intermediates` leaves them
            self.put_variable("intermediates", name, {"__call__": (output,)})
        if train and self.is_mutable_collection("batch_stats"):
            after = _by_name(nnx.split(module, nnx.Param, nnx.RngState, nnx.Intermediate, ...)[-1])
            for name in others.keys() & after.keys():
                others[name].value = after[name]
        return logits

    @nn.nowrap
    def restored(self, variables: PyTree) -> Any:
        module = self.graph.build(variables["params"], variables.get("batch_stats", {}))
        return _in_mode(module, train=False)

    @nn.nowrap
    def _watch(self, module: Any) -> dict[str, Any]:
        """By path, each layer's output, once the module has been called."""
        from flax import nnx

        outputs: dict[str, Any] = {}

        def watched(kind: type, name: str) -> Callable[..., Any]:
            def call(layer: Any, *inputs: Any, **named: Any) -> Any:
                outputs[name] = kind.__call__(layer, *inputs, **named)
                return outputs[name]

            return call

        for path, layer in list(nnx.iter_graph(module)):
            if path and isinstance(layer, nnx.Module) and callable(layer):
                _replace_call(layer, watched(type(layer), "/".join(map(str, path))))
        return outputs


@dataclasses.dataclass(frozen=True)
class ParamTree:
    """Turns parameters by name into the `nnx.State` that Optax would be given, and back.

    Its leaves are `nnx.Param`s, as from `nnx.state`; or if `is_pure` arrays, as in `nnx.Optimizer`.
    """

    graph: Graph
    is_pure: bool
    is_anonymous: bool = False  # with no names or kinds, to tell if an optimiser reads those

    def state(self, by_name: dict[str, Array]) -> PyTree:
        from flax import nnx

        paths, variables = zip(
            *nnx.to_flat_state(_filled(self.graph.states[0], by_name)), strict=True
        )
        if self.is_anonymous:
            paths = [[f"{place:09}" for _ in path] for place, path in enumerate(paths)]
            variables = [nnx.Param(_value_of(each)) for each in variables]
        values = map(_value_of, variables) if self.is_pure else variables
        return nnx.from_flat_state(dict(zip(map(tuple, paths), values, strict=True)))

    def by_name(self, state: PyTree) -> dict[str, Array]:
        return dict(zip(self.graph.params, jax.tree.leaves(state), strict=True))


def _value_of(variable: Any) -> PyTree:
    return jax.tree.leaves(variable, is_leaf=lambda node: node is not variable)[0]


def _in_mode(module: Any, train: bool) -> Any:
    """As Flax's guides do, and for the names that `train` and `eval` do not know."""
    from flax import nnx

    for _, layer in nnx.iter_graph(module):
        for name in ("training", "is_training"):
            if isinstance(layer, nnx.Module) and isinstance(vars(layer).get(name), bool):
                setattr(layer, name, train)
    module.train() if train else module.eval()
    return module


def _hold_still(layer: Any) -> None:
    """Also where the model passes it the mode as an argument."""
    kind = type(layer)

    def call(still: Any, x: Array, *_: Any, **named: Any) -> Array:
        return kind.__call__(still, x, **named | {"use_running_average": True})

    _replace_call(layer, call)


def _replace_call(layer: Any, call: Callable[..., Any]) -> None:
    kind: Any = type(layer)
    object.__setattr__(layer, "__class__", type(kind)(kind.__name__, (kind,), {"__call__": call}))


def _call(module: Any, images: Array, train: bool, key: Array | None) -> Array:
    call = call_arguments(module, images, train, None if key is None else derive(key, "argument"))
    return module(*call.args, **call.kwargs)


def _name(path: tuple[Any, ...]) -> str:
    """A variable's path ends in its value's attribute, and a plain array's does not."""
    parts = (getattr(part, "key", getattr(part, "idx", None) or None) for part in path)
    return ".".join(str(part) for part in parts if part is not None)


def _by_name(state: PyTree) -> dict[str, Array]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def _filled(state: PyTree, values: dict[str, Array]) -> PyTree:
    return jax.tree.map_with_path(lambda path, _: values[_name(path)], state)


def _options(module: Any) -> tuple[tuple[str, Any], ...]:
    """Its plain attributes and functions. A library's defaults come and go with its versions."""
    defaults = inspect.signature(type(module).__init__).parameters
    is_library = type(module).__module__.startswith("flax.")

    def is_chosen(name: str, value: Any) -> bool:
        if name in defaults:
            return not is_library or defaults[name].default != value
        return not is_library or callable(value)

    return tuple(
        (name, _without_modules(value))
        for name, value in sorted((str(key), each) for key, each in vars(module).items())
        if name[0] != "_" and name not in ("deterministic", "use_running_average")
        if _is_option(value) and is_chosen(name, value)
    )


def _is_option(value: Any) -> bool:
    is_function = callable(value) and not is_nnx_module(value) and hasattr(value, "__name__")
    return is_function or isinstance(value, int | float | str | tuple | list | dict | partial)


def _without_modules(value: Any) -> Any:
    if isinstance(value, dict | tuple | list):
        items = value.items() if isinstance(value, dict) else value
        return tuple(_without_modules(each) for each in items if _is_option(each))
    return value
