"""Paths, and writes that a kill or a full disk cannot leave half done."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

from co_jax.errors import require

PARTIAL_SUFFIX = ".partial"


def local_path(path: str | Path) -> Path:
    """`Path` alone would make a folder `gs:` of an address, on a disk that may vanish."""
    require(
        not re.match(r"[A-Za-z][\w+.-]+:/", str(path)),
        f"{path} is an address, and only paths can be used. Mount it, or name a local folder.",
    )
    return Path(path).expanduser()


def unused_name(path: Path, label: str) -> Path:
    """`NAME.LABEL-1`, or the next number that is free, with the suffix last."""
    names = (path.with_stem(f"{path.stem}.{label}-{count}") for count in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")
