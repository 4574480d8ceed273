"""The few things that are asked of an fsspec file system, each tried again if it fails.

Files are named by their paths in the local copy, which is never read or written here.
"""

import contextlib
import dataclasses
import os
import re
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from co_jax.errors import UserError, import_extra, require

PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]+\.partial")  # a file on its way to the name in the group
PAUSES = (0.2, 0.5, 1.0, 2.0, 4.0, 8.0)  # seconds between the tries
OBJECT_STORES = ("gs", "gcs", "s3", "s3a")
GOOGLE = ("gs://", "gcs://")
ZONAL_BUCKETS = "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"  # gcsfs's own switch
PATIENCE = 30.0  # a client that took so long has been trying again itself


class UnreachableError(UserError):
    pass


def _is_object_store(address: str) -> bool:
    return address.partition(":")[0] in OBJECT_STORES


def _is_refusal(error: Exception) -> bool:
    """Asking again will not help. gcsfs raises a plain OSError for 403, and its own for 401."""
    return (
        isinstance(error, PermissionError | NotImplementedError)
        or str(error).startswith("Forbidden")
        or getattr(error, "code", None) == 401
    )


def _connect(address: str) -> tuple[Any, str]:
    """The file system, and its name for the address."""
    import fsspec

    # A listing that one thread keeps could hide a file that another has just written.
    options = {"use_listings_cache": False} if _is_object_store(address) else {}
    if address.startswith(GOOGLE) and ZONAL_BUCKETS not in os.environ:
        import gcsfs

        protocol, _, name = address.partition("://")
        if fsspec.get_filesystem_class(protocol) is gcsfs.GCSFileSystem:
            # That class starts with gRPC, which clusters block. Its base needs only HTTPS.
            return gcsfs.core.GCSFileSystem(**options), name.lstrip("/")
    return fsspec.url_to_fs(address, **options)


def partial_of(file: Path) -> Path:
    return file.with_name(f".{file.name}.{uuid.uuid4().hex[:8]}.partial")


@dataclasses.dataclass(frozen=True)
class Store:
    system: Any
    prefix: str  # of addresses, such as gs://
    base: str  # of the system's own paths: a slash, or nothing
    root: Path  # of the copy
    check: Callable[[], None] = lambda: None  # may stop a change, before each try at it

    @classmethod
    def at(cls, address: str, scratch: Path) -> tuple["Store", Path]:
        if address.startswith(GOOGLE):
            import_extra("gcsfs", "buckets")
        try:
            system, name = _connect(address)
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
        partial = self._name(partial_of(file))

        def send(name: str) -> None:
            self.system.pipe_file(partial, content)
            self.check()
            self.system.mv(partial, name)

        self._write(file, send)

    def move(self, file: Path, target: Path) -> None:
        if _is_object_store(self.prefix):  # whose `mv` takes names for patterns
            self._write(target, lambda name: self.system.cp_file(self._name(file), name))
            self.delete(file)
        else:
            self._write(target, lambda name: self.system.mv(self._name(file), name))

    def delete(self, file: Path) -> None:
        def attempt() -> None:
            self.check()
            self.system.rm_file(self._name(file))

        with contextlib.suppress(FileNotFoundError):
            self._patiently(file, attempt)

    def prune(self, folder: Path) -> None:
        """Deletes the empty folders in it, and then itself if it is empty."""
        if _is_object_store(self.prefix):
            return
        for name in self.listing(folder)[1]:
            self.prune(folder / name)
        if not any(self.listing(folder)):  # Arrow's `rmdir` would not ask
            with contextlib.suppress(OSError):
                self.system.rmdir(self._name(folder))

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

    def _patiently[T](self, path: Path, call: Callable[[], T]) -> T:
        began = time.monotonic()
        for pause in (*PAUSES, None):
            try:
                return call()
            except (FileNotFoundError, FileExistsError, UserError):
                raise
            except Exception as error:  # each system's client has errors of its own
                if pause is None or _is_refusal(error) or time.monotonic() - began > PATIENCE:
                    cause = " ".join(str(error).split())[:200] or type(error).__name__
                    raise UnreachableError(
                        f"Cannot reach {path} ({cause}). Check the address, the network and your "
                        "credentials, then run the same command again."
                    ) from error
                time.sleep(pause)
        raise AssertionError
