"""Paths, and writes that a kill or a full disk cannot leave half done."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from co_jax._core import buckets, leases
from co_jax._core.remote import PARTIAL_SUFFIX


def local_path(path: str | Path) -> Path:
    """For an address, the path of this process's copy."""
    return buckets.copy_of(str(path)) if buckets.is_address(path) else Path(path).expanduser()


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
    buckets.publish(path)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def delete(path: Path) -> None:
    path.unlink(missing_ok=True)
    buckets.publish(path)


@contextlib.contextmanager
def try_lock(lock_file: Path, leased_folder: Path) -> Iterator[bool]:
    """Whether this thread got it. It is freed when its holder dies, however that happens."""
    mirror = buckets.mirror_of(leased_folder)
    with contextlib.ExitStack() as stack:
        try:
            if mirror:
                stack.enter_context(leases.leased(mirror, leased_folder))
            else:
                stack.enter_context(filelock.FileLock(lock_file, blocking=False))
            is_held = True
        except (filelock.Timeout, leases.TakenError):
            is_held = False
        yield is_held
