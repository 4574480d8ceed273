"""Orbax checkpoints, one folder per step, each with the checksums of its files."""

import contextlib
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

from co_jax._core.buckets import CHECKSUMS, fetch
from co_jax._core.files import unused_name, write_atomically
from co_jax.errors import UserError, require
from co_jax.types import PyTree

UNFINISHED_SUFFIX = ".unfinished"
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
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path.relative_to(folder).as_posix() for path in paths if path != folder / CHECKSUMS]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checksums(folder: Path) -> str:
    """A line for each file, as `sha256sum` writes them."""
    return "".join(f"{_sha256(folder / name)}  {name}\n" for name in _files(folder))


def _listed(folder: Path) -> dict[str, str]:
    """The checkpoint's own files, with their checksums. Any other was put there by someone else."""
    lines = (folder / CHECKSUMS).read_text(errors="replace").splitlines()
    return {name: total for total, _, name in (line.partition("  ") for line in lines)}


def _is_whole(folder: Path) -> bool:
    present = _files(folder)
    listed = _listed(folder) if (folder / CHECKSUMS).is_file() else {}
    # Files that look like Orbax's but are not listed mean that the list was cut short.
    expected = {*listed, *(name for name in present if ORBAX_FILE.fullmatch(Path(name).name))}
    return bool(listed) and all(
        name in present and _sha256(folder / name) == listed.get(name) for name in expected
    )


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*/") if path.name.isdecimal())

    def save(self, step: int, tree: PyTree, notes: Mapping[str, Any]) -> None:
        """The folder gets its name only when it is whole."""
        arrays = traverse_util.unflatten_dict(_by_name(tree), sep="/")
        unfinished = self.folder / f"{step}{UNFINISHED_SUFFIX}"
        try:
            self.folder.mkdir(exist_ok=True)
            with self._orbax() as (checkpointer, folder):
                checkpointer.save(folder / unfinished.name, arrays, custom_metadata=dict(notes))
            write_atomically(unfinished / CHECKSUMS, _checksums(unfinished))
            unfinished.rename(self.folder / str(step))
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            self.remove_unfinished()
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else str(error).partition("\n")[0]
            raise UserError(
                f"Could not save a checkpoint in {self.folder} ({cause}). Earlier ones are whole. "
                "Free some space or mend the permissions, then run the same command again."
            ) from error

    def load(self, step: int) -> Checkpoint:
        """Orbax alone would restore a flipped bit without complaint."""
        path = self.folder / str(step)
        fetch(path)
        try:
            with self._orbax() as (checkpointer, folder):
                if not _is_whole(path):
                    raise UnusableCheckpointError(
                        f"The checkpoint {path} is damaged: its checksums differ."
                    )
                notes = checkpointer.metadata(folder / path.name).custom_metadata
                return Checkpoint(checkpointer.restore(folder / path.name), notes)
        finally:
            if not path.is_dir():  # a writer may have removed it at any point of the reading
                raise UnusableCheckpointError(
                    f"The checkpoint {path} is missing. Choose another, or restore it."
                ) from None

    def has_set_aside(self) -> bool:
        return any(self.folder.glob("*.damaged-*"))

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
        kept = unused_name(path, "kept")
        for name in set(_files(path)) - set(_listed(path)) if (path / CHECKSUMS).exists() else ():
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).rename(kept / name)

    def remove_unfinished(self) -> None:
        for path in self.folder.glob(f"*{UNFINISHED_SUFFIX}*"):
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
