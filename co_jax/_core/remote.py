"""The few things that are asked of an fsspec file system, each tried again if it fails.

Files are named by their paths in the local copy.
"""

import contextlib
import dataclasses
import re
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from co_jax.errors import UserError, require

T = TypeVar("T")
PARTIAL_SUFFIX = ".partial"
PAUSES = (0.2, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds between the tries
OBJECT_STORES = ("gs", "gcs", "s3", "s3a")
PATIENCE = 30.0  # a client that took so long has been trying again itself


class UnreachableError(UserError):
    pass


def _is_object_store(address: str) -> bool:
    return address.partition(":")[0] in OBJECT_STORES


def _partial(name: str) -> str:
    folder, slash, last = name.rpartition("/")
    return f"{folder}{slash}.{last}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"


@dataclasses.dataclass(frozen=True)
class Store:
    system: Any
    prefix: str  # of addresses, such as gs://
    base: str  # of the system's own paths: a slash, or nothing
    root: Path  # of the copy
    check: Callable[[], None] = lambda: None  # may stop a change, before each try at it

    @classmethod
    def at(cls, address: str, scratch: Path) -> tuple["Store", Path]:
        import fsspec

        # A listing that one thread keeps could hide a file that another has just written.
        options = {"use_listings_cache": False} if _is_object_store(address) else {}
        try:
            system, name = fsspec.url_to_fs(address, **options)
        except (ImportError, ValueError, OSError) as error:
            cause = " ".join(str(error).split()).removesuffix(".")
            raise UserError(f"Cannot use the address {address}: {cause}.") from None
        inner, base = name.strip("/"), "/" * name.startswith("/")
        require(
            inner and not {"", ".", ".."} & {*inner.split("/")} and not re.search(r"[*?[]", inner),
            f"Name a folder in {address} plainly: with no *, ?, [, . or .. as in gs://BUCKET/FOLDER.",
        )
        typed = address.rstrip("/")
        prefix = (
            typed.removesuffix(inner) if typed.endswith(inner) else system.unstrip_protocol(base)
        )
        root = scratch / f"{prefix.partition(':')[0]}_{zlib.crc32(prefix.encode()):x}"
        return cls(system, prefix, base, root), root / inner

    def listing(self, folder: Path) -> tuple[dict[str, str], list[str]]:
        """Its files, each with a text that changes when the file does; and its folders."""
        name = self._name(folder)
        self.system.invalidate_cache()
        try:
            # Not `find`, which takes a folder that it cannot list for an empty one.
            entries = self._patiently(folder, lambda: self.system.ls(name, detail=True))
        except FileNotFoundError:
            return {}, []
        found = {PurePosixPath("/", entry["name"]): entry for entry in entries}
        itself = found.pop(PurePosixPath("/", name), {})
        require(
            itself.get("type") != "file" or not itself.get("size"),
            f"{folder} is a file. Name a folder.",
        )
        named = {path.name: entry for path, entry in found.items() if path.name != ".."}
        folders = [each for each, entry in named.items() if entry["type"] == "directory"]
        return {each: str(entry) for each, entry in named.items() if each not in folders}, folders

    def files_under(self, folder: Path) -> Iterator[Path]:
        files, folders = self.listing(folder)
        yield from (folder / name for name in files)
        for name in folders:
            yield from self.files_under(folder / name)

    def read(self, file: Path) -> bytes:
        return self._patiently(file, lambda: self.system.cat_file(self._name(file)))

    def download(self, file: Path) -> None:
        partial = file.with_name(_partial(file.name))
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._patiently(file, lambda: self.system.get_file(self._name(file), str(partial)))
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

    def upload(self, source: Path, file: Path) -> None:
        self._write(file, lambda name: self.system.put_file(str(source), name))

    def write(self, file: Path, content: bytes) -> None:
        self._write(file, lambda name: self.system.pipe_file(name, content))

    def create(self, file: Path, content: bytes) -> None:
        """Does nothing if the file is there."""
        with contextlib.suppress(FileExistsError):
            self._write(file, lambda name: self.system.pipe_file(name, content, mode="create"))

    def replace(self, file: Path, content: bytes) -> None:
        """Whole or not at all."""
        if _is_object_store(self.prefix):  # where every write is
            self.write(file, content)
            return
        partial = _partial(self._name(file))

        def send(name: str) -> None:
            self.system.pipe_file(partial, content)
            self.check()
            self.system.mv(partial, name)

        self._write(file, send)

    def delete(self, file: Path) -> None:
        self._delete(file, self.system.rm_file)

    def delete_folder(self, folder: Path) -> None:
        self._delete(folder, lambda name: self.system.rm(name, recursive=True))

    def _delete(self, path: Path, remove: Callable[[str], Any]) -> None:
        def attempt() -> None:
            self.check()
            remove(self._name(path))

        with contextlib.suppress(FileNotFoundError):
            self._patiently(path, attempt)

    def _name(self, path: Path) -> str:
        return self.base + path.relative_to(self.root).as_posix()

    def _write(self, file: Path, send: Callable[[str], Any]) -> None:
        def attempt() -> None:
            self.check()
            if not self.system.async_impl:  # object stores have no folders, and might make a bucket
                self.system.makedirs(self._name(file.parent), exist_ok=True)
            send(self._name(file))

        try:
            self._patiently(file, attempt)
        except FileNotFoundError:
            raise UnreachableError(f"Cannot write {file}. Check that its bucket exists.") from None

    def _patiently(self, path: Path, call: Callable[[], T]) -> T:
        began = time.monotonic()
        for pause in (*PAUSES, None):
            try:
                return call()
            except (FileNotFoundError, FileExistsError, UserError):
                raise
            except Exception as error:  # each system's client has errors of its own
                is_hopeless = isinstance(error, PermissionError | NotImplementedError)
                if pause is None or is_hopeless or time.monotonic() - began > PATIENCE:
                    cause = " ".join(str(error).split())[:200] or type(error).__name__
                    raise UnreachableError(
                        f"Cannot reach {path} ({cause}). Check the address, the network and your "
                        "credentials, then run the same command again."
                    ) from error
                time.sleep(pause)
        raise AssertionError
