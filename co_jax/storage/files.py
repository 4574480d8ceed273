"""Paths, and writes that a kill or a full disk cannot leave half done."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from co_jax.storage import buckets, leases


def local_path(path: str | Path) -> Path:
    """For an address, the path of this process's copy. `file://PATH` is PATH, and has its lock."""
    path = re.sub("^(file|local)://(?=.)", "", str(path))
    return buckets.copy_of(path) if buckets.is_address(path) else Path(path).expanduser()


def unused_name(path: Path, label: str) -> Path:
    """`NAME.LABEL-1`, or the next number that is free, with the suffix last."""
    taken = buckets.names_in(path.parent)
    names = (path.with_stem(f"{path.stem}.{label}-{count}") for count in itertools.count(1))
    return next(name for name in names if name.name not in taken and not os.path.lexists(name))


def write_atomically(path: Path, content: str | bytes) -> None:
    content = content.encode() if isinstance(content, str) else content
    buckets.write_locally(path, content)
    buckets.publish(path, content)


def append(path: Path, before: bytes, more: bytes) -> bytes:
    """Gives all that was written, which also restores a file that has since been cut short."""
    content = before + more
    if (buckets.size_of(path) or 0) < len(before):
        buckets.write_locally(path, before)
    with path.open("ab") as file:
        file.write(more)
        file.flush()
        os.fsync(file.fileno())
    buckets.publish(path, content)
    return content


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def delete(path: Path) -> None:
    path.unlink(missing_ok=True)
    if (mirror := buckets.mirror_of(path)) and mirror.copied[path.parent].pop(path.name, None):
        mirror.remote.delete(path)


def move(file: Path, target: Path) -> None:
    if mirror := buckets.mirror_of(file):
        mirror.remote.move(file, target)
        mirror.copied[file.parent].pop(file.name, None)
    file.rename(target)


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
