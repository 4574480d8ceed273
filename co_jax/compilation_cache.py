"""JAX's cache of compiled programs on disk, kept whole and alike for all processes of a run."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache as jax_cache

from co_jax.host import cache_folder

TROUBLE = r"Error (reading|writing) persistent compilation cache(?: entry for '([\w.-]+)')?"


def folder() -> str | None:
    return jax.config.values["jax_compilation_cache_dir"]


def _options() -> dict[str, Any]:
    options: dict[str, Any] = {
        "jax_compilation_cache_dir": folder() or str(cache_folder() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    # XLA would keep a GPU's autotuning there too, in files that several processes cannot share.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        options["jax_persistent_cache_enable_xla_caches"] = "none"
    return options


def _set(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if jax.config.values[name] != value:
            jax.config.update(name, value)
            jax_cache.reset_cache()  # which JAX opens once, or finds that it has none


def enable() -> None:
    _set(_options())
    warnings.filterwarnings("always", TROUBLE)
    if not isinstance(warnings.showwarning, _Mender):
        warnings.showwarning = _Mender(warnings.showwarning)


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """For as long as it lasts."""
    before = {name: jax.config.values[name] for name in _options()}
    with warnings.catch_warnings():
        try:
            enable()
            yield
        finally:
            _set(before)


class _Mender:
    """JAX warns of an entry that a kill tore, and then leaves it, as it never overwrites one.

    The warning names the program alone, so all its entries go. That costs compilations, once.
    """

    def __init__(self, show: Any) -> None:
        self.show = show

    def __call__(self, message: Any, *rest: Any, **named: Any) -> None:
        trouble = re.match(TROUBLE, str(message))
        if not trouble:
            self.show(message, *rest, **named)
        elif trouble[1] == "reading" and trouble[2]:
            for entry in Path(folder() or "").glob(f"{trouble[2]}-*"):
                with contextlib.suppress(OSError):
                    entry.unlink()
