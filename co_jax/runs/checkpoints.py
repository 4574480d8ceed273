"""Orbax checkpoints, one folder per step, each with the checksums of its files.

Only the files that a checkpoint lists are its own. No other is ever deleted.
"""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from co_jax.errors import UserError, require
from co_jax.runs.formats import FORMAT_VERSION
from co_jax.storage import buckets
from co_jax.storage.buckets import CHECKSUMS
from co_jax.storage.files import unused_name
from co_jax.types import PyTree

UNFINISHED_SUFFIX = ".unfinished"
UNFINISHED = re.compile(r"\d+\.unfinished(\.orbax-checkpoint-tmp.*)?")
IN_TRANSIT = f".{CHECKSUMS}{UNFINISHED_SUFFIX}"  # in a bucket, lists files that are coming or going
DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EPERM, errno.EROFS)
ORBAX_FILE = re.compile(r"_[A-Z_]*METADATA|manifest\.ocdbt|[0-9a-f]{32}")
_ONE_AT_A_TIME = threading.Lock()  # Orbax numbers its operations for the whole process


class UnusableCheckpointError(UserError):
    pass


class Checkpoint(NamedTuple):
    arrays: dict[str, Any]  # nested dictionaries of NumPy arrays, tied to no device
    notes: dict[str, Any]


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _by_name(tree: PyTree) -> dict[str, np.ndarray]:
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def digest(tree: PyTree) -> str:
    """SHA-256 of the leaves' names, types, shapes and bytes."""
    total = hashlib.sha256()
    for name, array in sorted(_by_name(tree).items()):
        total.update(f"{name} {array.dtype} {array.shape}".encode())
        total.update(array.reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def fill(template: PyTree, arrays: Mapping[str, Any]) -> PyTree:
    """The saved arrays in the structure of `template`."""
    saved = _by_name(arrays)

    def find(path: tuple[Any, ...], wanted: Any) -> np.ndarray:
        name = _name(path)
        require(
            name in saved and saved[name].shape == wanted.shape,
            f"The checkpoint has no {name} of shape {wanted.shape}. "
            "Use the method and model code that wrote it.",
        )
        return saved[name]

    return jax.tree.map_with_path(find, template)


def _files(folder: Path) -> list[str]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() or path.is_symlink())
    return [path.relative_to(folder).as_posix() for path in paths if path != folder / CHECKSUMS]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksums(folder: Path) -> str:
    """A line for each file, as `sha256sum` writes them."""
    return "".join(f"{_sha256(folder / name)}  {name}\n" for name in _files(folder))


def listed_in(checksums: bytes) -> dict[str, str]:
    """A checkpoint's own files, with their checksums."""
    lines = checksums.decode(errors="replace").splitlines()
    return {name: total for total, _, name in (line.partition("  ") for line in lines)}


def _listed(folder: Path) -> dict[str, str]:
    return listed_in((folder / CHECKSUMS).read_bytes()) if (folder / CHECKSUMS).is_file() else {}


def _is_checkpoint(folder: Path) -> bool:
    """Whole or damaged. A folder that merely has a number for its name is someone else's."""
    return bool(re.fullmatch("0|[1-9][0-9]*", folder.name)) and (
        (folder / CHECKSUMS).exists()
        or ((folder / "_CHECKPOINT_METADATA").exists() and not (folder / IN_TRANSIT).exists())
    )


def _is_whole(folder: Path) -> bool:
    present, listed = _files(folder), _listed(folder)
    # Files that look like Orbax's but are not listed mean that the list was cut short.
    expected = {*listed, *(name for name in present if ORBAX_FILE.fullmatch(Path(name).name))}
    return bool(listed) and all(
        name in present and _sha256(folder / name) == listed.get(name) for name in expected
    )


def _fetch(folder: Path) -> dict[Path, int]:
    """Copies it from its bucket, if it has one, and gives its files' sizes."""

    def is_wanted(file: Path) -> bool:
        is_listed = file.relative_to(folder).as_posix() in _listed(folder)
        return is_listed or bool(ORBAX_FILE.fullmatch(file.name))

    mirror = buckets.mirror_of(folder)
    return mirror.fetch(folder, is_wanted) if mirror else {}


def _failure(folder: Path, error: Exception) -> UserError:
    # TensorStore reports the system's errors as a ValueError.
    found = re.search(r"os_error_code='(\d+)'", str(error))
    code = int(found[1]) if found else getattr(error, "errno", None)
    if code == errno.ENOENT and buckets.mirror_of(folder):
        return buckets.LostCopyError(folder)
    cause = os.strerror(code) if code else str(error).partition("\n")[0]
    cure = " Free some space or mend the permissions, then run the same command again."
    return UserError(
        f"Could not save a checkpoint in {folder} ({cause}). Earlier ones are whole."
        + cure * (code in DISK_ERRORS)
    )


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*/") if _is_checkpoint(path))

    def save(self, step: int, tree: PyTree, notes: Mapping[str, Any]) -> None:
        """The folder gets its name only when it is whole."""
        named, notes = _by_name(tree), {**notes, "format_version": FORMAT_VERSION}
        # Orbax refuses arrays with no elements.
        if empty := {name: [a.shape, a.dtype.name] for name, a in named.items() if not a.size}:
            notes["empty_arrays"] = empty
        full = {name: array for name, array in named.items() if array.size}
        path, unfinished = self.folder / str(step), self.folder / f"{step}{UNFINISHED_SUFFIX}"
        try:
            self.folder.mkdir(exist_ok=True)
            with self._orbax() as (checkpointer, folder):
                arrays = traverse_util.unflatten_dict(full, sep="/")
                checkpointer.save(folder / unfinished.name, arrays, custom_metadata=notes)
            buckets.write_locally(unfinished / CHECKSUMS, _checksums(unfinished).encode())
            if os.path.lexists(path):
                path.rename(unused_name(path, "kept"))
            unfinished.rename(path)
        except (OSError, ValueError) as error:
            self.remove_unfinished()
            raise _failure(self.folder, error) from error

    def load(self, step: int) -> Checkpoint:
        """Orbax alone would restore a flipped bit without complaint."""
        path, fetched = self.folder / str(step), {}
        try:
            if not _is_whole(path) and not ((fetched := _fetch(path)) and _is_whole(path)):
                raise UnusableCheckpointError(
                    f"The checkpoint {path} is damaged: its checksums differ."
                )
            return self._restore(step)
        finally:
            buckets.require_sizes(fetched)  # damage to a copy is none to the checkpoint
            if not path.is_dir():  # a writer may have removed it at any point of the reading
                raise UnusableCheckpointError(
                    f"The checkpoint {path} is missing. Choose another, or restore it."
                ) from None

    def reads_back(self, step: int) -> bool:
        """Its checksums alone would miss a file that was damaged before they were taken."""
        try:
            return bool(self._restore(step).notes) and _is_whole(self.folder / str(step))
        except Exception:  # Orbax has many
            return False

    def _restore(self, step: int) -> Checkpoint:
        with self._orbax() as (checkpointer, folder):
            notes = checkpointer.metadata(folder / str(step)).custom_metadata
            arrays = traverse_util.flatten_dict(checkpointer.restore(folder / str(step)), sep="/")
        for name, (shape, dtype) in notes.pop("empty_arrays", {}).items():
            arrays[name] = np.zeros(shape, dtype)
        return Checkpoint(traverse_util.unflatten_dict(arrays, sep="/"), notes)

    def has_set_aside(self) -> bool:
        return any(".damaged-" in name for name in buckets.names_in(self.folder))

    def set_aside(self, step: int) -> Path:
        path = self.folder / str(step)
        return path.rename(unused_name(path, "damaged"))

    def remove(self, steps: Iterable[int]) -> None:
        for step in steps:
            # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
            with contextlib.suppress(FileNotFoundError):
                path = self.folder / str(step)
                self._rescue_strays(path)
                shutil.rmtree(path.rename(f"{path}{UNFINISHED_SUFFIX}"))

    def _rescue_strays(self, path: Path) -> None:
        """What someone else put in a checkpoint outlives it, in `STEP.kept-N`."""
        strays = {*_files(path)} - {*_listed(path), IN_TRANSIT}
        kept = unused_name(path, "kept") if strays else path
        for name in strays:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).rename(kept / name)

    def remove_unfinished(self) -> None:
        for path in self.folder.glob("*/"):
            if UNFINISHED.fullmatch(path.name):
                shutil.rmtree(path)

    @contextlib.contextmanager
    def _orbax(self) -> Iterator[tuple[Any, Path]]:
        """A checkpointer for this process alone, and a plainly named link to the folder.

        Orbax misreads relative paths, square brackets and backslashes.
        """
        import orbax.checkpoint as ocp

        this = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=this, active_processes={this})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone, use_compression=False)
        checkpointer = ocp.Checkpointer(handler, multiprocessing_options=alone)
        with (
            _ONE_AT_A_TIME,
            tempfile.TemporaryDirectory() as scratch,
            contextlib.closing(checkpointer),
        ):
            link = Path(scratch, "checkpoints")
            link.symlink_to(self.folder.resolve(), target_is_directory=True)
            yield checkpointer, link
