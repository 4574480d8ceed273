"""Folders at fsspec addresses. Each process works on a copy of its own, in a temporary folder.

So all other code sees plain paths. `refresh` copies the files that a reader names, and `publish`
sends one. The copy is never the truth, as a cleaner may get at it: what is sent comes from memory,
and nothing is deleted there because it is missing here.
"""

import atexit
import collections
import contextlib
import fnmatch
import functools
import itertools
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import filelock

from co_jax.errors import ADDRESSES, UserError, require, with_addresses
from co_jax.storage.remote import Store, partial_of

CHECKSUMS = "SHA256SUMS"  # a checkpoint's last file: without it, there is no checkpoint
LEASE = ".lease"
COPY_PREFIX = "co_jax_bucket_"
THREADS = 16
Patterns = Sequence[Sequence[str]]  # as for `glob`, split at their slashes


class LostCopyError(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"The copy of {path} in the temporary folder was deleted or damaged. The address is "
            "unharmed. Set TMPDIR to a folder that nothing cleans, then run the same command again."
        )


class Hold(NamedTuple):
    """Of files that this process writes in the background. They are not refreshed meanwhile."""

    sizes: dict[Path, int]  # as they were copied
    unsent: dict[Path, bytes]


def is_address(path: str | Path) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.:-]+:/", str(path)))


def write_locally(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    partial = partial_of(path)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def size_of(file: Path) -> int | None:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return None


def require_sizes(sizes: Mapping[Path, int]) -> None:
    for file, size in sizes.items():
        if size_of(file) != size:
            raise LostCopyError(file)


class Mirror:
    """The copy of one file system."""

    def __init__(self, remote: Store) -> None:
        self.remote = remote
        # By folder and name, what the listing said of each file that was copied, and its size.
        self.copied: dict[Path, dict[str, tuple[str, int]]] = collections.defaultdict(dict)
        self.holds: dict[Path, Hold] = {}
        self.lock = threading.RLock()

    def hold_of(self, path: Path) -> Hold | None:
        return next(filter(None, map(self.holds.get, (path, *path.parents))), None)

    def refresh(self, folder: Path, patterns: Iterable[str]) -> dict[Path, int]:
        """Gives the files' sizes. A level at a time, so that rows are read before checkpoints."""
        sizes: dict[Path, int] = {}
        level: list[tuple[Path, Patterns]] = [(folder, [each.split("/") for each in patterns])]
        with self.lock, ThreadPoolExecutor(THREADS) as threads:
            while level:
                below = threads.map(lambda each: self._refresh_one(sizes, *each), level)
                level = [*itertools.chain(*below)]
        return sizes

    def _refresh_one(
        self, sizes: dict[Path, int], folder: Path, patterns: Patterns
    ) -> list[tuple[Path, Patterns]]:
        copied = self.copied[folder]
        here = [*_local_names(folder), *copied]
        files, folders = self.remote.listing(folder)
        below: list[tuple[Path, Patterns]] = []
        for name in {*files, *folders, *here}:
            path = folder / name
            rests = [rest for first, *rest in patterns if fnmatch.fnmatchcase(name, first)]
            if self.hold_of(path):
                continue
            if any(rests) and name not in files:
                below.append((path, [*filter(None, rests)]))
            if [] not in rests or path.is_dir():
                continue
            with contextlib.suppress(FileNotFoundError):  # it has just been deleted
                if name in files:
                    if copied.get(name) != (files[name], size_of(path)):
                        copied[name] = files[name], self._download(path)
                    sizes[path] = copied[name][1]
            if path not in sizes:
                copied.pop(name, None)
                path.unlink(missing_ok=True)
        if [CHECKSUMS] in patterns and folder / CHECKSUMS not in sizes:
            shutil.rmtree(folder, ignore_errors=True)  # the copy of what is no checkpoint there
        return below

    def _download(self, file: Path) -> int:
        content = self.remote.read(file)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_locally(file, content)
        return len(content)

    def fetch(self, checkpoint: Path, wanted: Callable[[Path], bool]) -> dict[Path, int]:
        """Gives its files' sizes. If it is no longer there, its copy goes too."""
        with self.lock, ThreadPoolExecutor(THREADS) as threads:
            try:
                self._download(checkpoint / CHECKSUMS)
                files = [*filter(wanted, self.remote.files_under(checkpoint))]
                sizes = dict(zip(files, [*threads.map(self._download, files)], strict=True))
                # A writer deletes this one first.
                sizes[checkpoint / CHECKSUMS] = self._download(checkpoint / CHECKSUMS)
            except FileNotFoundError:
                threads.shutdown()
                shutil.rmtree(checkpoint, ignore_errors=True)
                return {}
            for stale in {*filter(Path.is_file, checkpoint.rglob("*"))} - {*sizes}:
                stale.unlink(missing_ok=True)
            return sizes


_mirrors: dict[str, Mirror] = {}


def copy_of(address: str) -> Path:
    """Where this process keeps its copy. Nothing is read yet."""
    require(
        "://" in address and "::" not in address,
        f"Write the address {address} as text, in the form gs://BUCKET/FOLDER.",
    )
    remote, path = Store.at(address, _scratch())
    _mirrors.setdefault(remote.prefix, Mirror(remote))
    ADDRESSES[str(remote.root)] = remote.prefix
    return path


def mirror_of(path: Path) -> Mirror | None:
    return next((m for m in [*_mirrors.values()] if path.is_relative_to(m.remote.root)), None)


def address_of(path: Path) -> str:
    """How to name it to another process. A plain path stays as it is."""
    return with_addresses(str(path))


def refresh(folder: Path, *patterns: str) -> None:
    """Brings the copy of the files that match up to date. A plain path needs nothing."""
    if mirror := mirror_of(folder):
        mirror.refresh(folder, patterns)


def require_intact(path: Path) -> None:
    """After reading a held copy, and before acting on what seems to be missing from it."""
    if (mirror := mirror_of(path)) and (hold := mirror.hold_of(path)):
        require_sizes(hold.sizes)


def publish(file: Path, content: bytes) -> None:
    if mirror := mirror_of(file):
        mirror.copied[file.parent][file.name] = "", 0  # so that a refresh sees whether it arrived
        if hold := mirror.hold_of(file):
            hold.unsent[file] = content
        else:
            mirror.remote.replace(file, content)


def exists(file: Path) -> bool:
    """As of its last refresh, even if its copy has gone since."""
    mirror = mirror_of(file)
    return os.path.lexists(file) or bool(mirror and file.name in mirror.copied[file.parent])


def names_in(folder: Path) -> list[str]:
    if mirror := mirror_of(folder):
        return [*itertools.chain(*mirror.remote.listing(folder))]
    return _local_names(folder)


def _local_names(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


@functools.cache
def _scratch() -> Path:
    """It lasts as long as this process. Those of processes that were killed are cleared away."""
    for mark in Path(tempfile.gettempdir()).glob(f"{COPY_PREFIX}*/in_use"):
        with contextlib.suppress(OSError):  # a lock that is held raises one too
            if time.time() - mark.stat().st_mtime > 60:
                with filelock.FileLock(mark.with_suffix(".lock"), blocking=False):
                    shutil.rmtree(mark.parent)
    folder = Path(tempfile.mkdtemp(prefix=COPY_PREFIX)).resolve()
    lock = filelock.FileLock(folder / "in_use.lock", thread_local=False)
    lock.acquire()
    (folder / "in_use").touch()
    atexit.register(lock.release)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
