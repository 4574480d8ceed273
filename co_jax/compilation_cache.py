"""JAX's cache of compiled programs on disk, kept whole and alike for all processes of a run."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax

from co_jax.host import cache_folder

TROUBLE = r"Error (reading|writing) persistent compilation cache(?: entry for '([\w.-]+)')?"


def folder() -> str | None:
    return jax.config.values["jax_compilation_cache_dir"]


def enable() -> None:
    if folder() is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # XLA would keep a GPU's autotuning there too, in files that several processes cannot share.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    warnings.filterwarnings("always", TROUBLE)
    if not isinstance(warnings.showwarning, _Mender):
        warnings.showwarning = _Mender(warnings.showwarning)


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
