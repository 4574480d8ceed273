"""Reads pickled arrays without running anything that the pickle names.

Even NumPy's constructors are withheld, since they allocate any size and can make objects out of
raw bytes. Stand-ins take their place, and only ever view bytes that the file holds as numbers.
"""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from co_jax.data.dataset import check_size
from co_jax.errors import UserError


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.value = np.dtype(code)
        if self.value.kind not in "uif":
            raise pickle.UnpicklingError(f"it holds an array of {self.value}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.value = self.value.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: Any) -> None:
        self.value = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, is_fortran, data = state
        self.value = _view(data, dtype, shape, "F" if is_fortran else "C")


def _view(data: Any, dtype: _Dtype, shape: tuple[int, ...] = (), order: Any = "C") -> np.ndarray:
    data = _to_bytes(data) if isinstance(data, str) else data  # Python 2 wrote bytes as text
    return np.frombuffer(data, dtype.value).reshape(shape, order=order)


def _to_bytes(text: str, *_: Any) -> bytes:
    return text.encode("latin1")


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _view(data, dtype),
    "numpy.core.numeric._frombuffer": lambda *arguments: _view(*arguments),
    "_codecs.encode": lambda text, _: _to_bytes(text),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("._core.", ".core.")
        if path not in _STAND_INS:
            raise pickle.UnpicklingError(f"it asks for {path!r}")
        return _STAND_INS[path]


def read_pickled_arrays(name: str, content: bytes) -> dict[str, np.ndarray]:
    """A pickled dictionary, with its keys as text and its values as arrays."""
    try:
        _check_lengths(content)
        entries = _Unpickler(io.BytesIO(content), encoding="latin1").load()
        return {
            key.decode() if isinstance(key, bytes) else key: _as_array(value)
            for key, value in entries.items()
        }
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = " ".join(str(error).split())
        raise UserError(
            f"{name} is not a whole pickle of plain arrays ({cause}). Download it again."
        ) from None


def _check_lengths(content: bytes) -> None:
    """Unpickling allocates what a length or an index claims. A dry pass holds them to the file."""
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
            raise pickle.UnpicklingError("an index lies outside it")


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, _Array):
        return value.value
    if isinstance(value, list | tuple):
        # Shared references let a few bytes stand for an array of any size.
        if any(isinstance(item, list | tuple) for item in value):
            raise pickle.UnpicklingError("it holds nested lists")
        check_size(len(value) * max((np.asarray(item).nbytes for item in value), default=0))
    return np.asarray(value)
