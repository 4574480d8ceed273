"""Folders at fsspec addresses. Each process works on a copy of its own, in a temporary folder.

So all other code sees plain paths. `refresh` brings the copy up to date, and `publish` sends a
file. A run's checkpoints are only empty folders in the copy until `fetch` asks for one.
"""

import atexit
import contextlib
import functools
import itertools
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from co_jax._core.remote import PARTIAL_SUFFIX, Store
from co_jax.errors import ADDRESSES, require, with_addresses

CHECKSUMS = "SHA256SUMS"  # a checkpoint's last file: without it, there is no checkpoint
LEASE = ".lease"
COPY_PREFIX = "co_jax_bucket_"
THREADS = 16
Wanted = Callable[[str], bool]


def is_address(path: str | Path) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.:-]+:/", str(path)))


def is_checkpoint(folder: Path) -> bool:
    is_named_so = folder.name.isdecimal() and folder.parent.name == "checkpoints"
    return is_named_so and (folder.parents[1] / "config.json").exists()


class Mirror:
    """The copy of one file system."""

    def __init__(self, remote: Store) -> None:
        self.remote = remote
        self.seen: dict[Path, str] = {}  # what the listing said of each file that the copy has
        self.sealed: dict[Path, bytes] = {}  # the checksums of checkpoints that both sides hold
        self.ahead: set[Path] = set()  # folders that this process writes in the background
        self.lock = threading.RLock()

    def refresh(self, folder: Path, wanted: Wanted | None = None) -> None:
        """A level at a time, so that a run's rows are read before its checkpoints are listed."""
        with self.lock, ThreadPoolExecutor(THREADS) as threads:
            level = self._refresh_one(folder, wanted)
            while level:
                level = [*itertools.chain(*threads.map(self._refresh_one, level))]

    def _refresh_one(self, folder: Path, wanted: Wanted | None = None) -> list[Path]:
        if self.ahead & {folder, *folder.parents}:
            return []
        files, folders = self.remote.listing(folder)
        if is_checkpoint(folder):
            self._note_checkpoint(folder, files.get(CHECKSUMS))
            return []

        def counts(name: str) -> bool:
            is_working_file = name == LEASE or name.endswith((PARTIAL_SUFFIX, ".lock"))
            return not is_working_file and (wanted is None or wanted(name))

        for name in filter(counts, files):
            if self.seen.get(folder / name) != files[name]:
                with contextlib.suppress(FileNotFoundError):  # it has just been deleted
                    self.remote.download(folder / name)
                    self.seen[folder / name] = files[name]
        here = [path for path in folder.iterdir() if counts(path.name)] if folder.is_dir() else []
        for path in here:
            if path.name not in files and path.is_file() and self.seen.pop(path, None) is not None:
                path.unlink()
        return [*{folder / name for name in filter(counts, folders)} | {*filter(Path.is_dir, here)}]

    def _note_checkpoint(self, folder: Path, state: str | None) -> None:
        if state is None or self.seen.get(folder) != state or not folder.exists():
            shutil.rmtree(folder, ignore_errors=True)
            self.sealed.pop(folder, None)
            if state is not None:
                folder.mkdir(parents=True)
                self.seen[folder] = state

    def forget(self, folder: Path) -> None:
        with self.lock:
            shutil.rmtree(folder, ignore_errors=True)
            for known in (self.seen, self.sealed):
                for path in [path for path in [*known] if path.is_relative_to(folder)]:
                    del known[path]

    def fetch(self, checkpoint: Path) -> None:
        with self.lock:
            if not checkpoint.is_dir() or any(checkpoint.iterdir()):
                return
            try:
                with ThreadPoolExecutor(THREADS) as threads:
                    list(threads.map(self.remote.download, self.remote.files_under(checkpoint)))
                self.remote.download(checkpoint / CHECKSUMS)  # a writer deletes this one first
                self.sealed[checkpoint] = (checkpoint / CHECKSUMS).read_bytes()
            except FileNotFoundError:
                shutil.rmtree(checkpoint)
                self.refresh(checkpoint.parents[1])
            except BaseException:  # half of it would look like damage
                shutil.rmtree(checkpoint)
                checkpoint.mkdir()
                raise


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


def refresh(folder: Path, wanted: Wanted | None = None) -> None:
    """`wanted` chooses among the folder's own entries. A plain path needs nothing."""
    if mirror := mirror_of(folder):
        mirror.refresh(folder, wanted)


def fetch(checkpoint: Path) -> None:
    if mirror := mirror_of(checkpoint):
        mirror.fetch(checkpoint)


def publish(file: Path) -> None:
    """Sends the file, or deletes it there if it is gone here."""
    mirror = mirror_of(file)
    if mirror is None or mirror.ahead & {*file.parents}:
        return
    if file.exists():
        mirror.seen[file] = ""  # so that a refresh takes it back if it never arrives
        mirror.remote.replace(file, file.read_bytes())
    elif mirror.seen.pop(file, None) is not None:
        mirror.remote.delete(file)


def names_in(folder: Path) -> list[str]:
    if mirror := mirror_of(folder):
        return [*itertools.chain(*mirror.remote.listing(folder))]
    return [path.name for path in folder.iterdir()] if folder.exists() else []


@contextlib.contextmanager
def written_ahead(mirror: Mirror, folder: Path) -> Iterator[None]:
    """While this lasts, the copy is the truth: it is neither refreshed nor sent file by file."""
    with mirror.lock:
        mirror.ahead.add(folder)
    try:
        yield
    finally:
        mirror.ahead.discard(folder)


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
