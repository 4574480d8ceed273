"""Writes reports and figures, and replaces only files that this product wrote.

Each folder that it writes in has a record of the files' digests. So a file of the user's is known
for theirs, and so is one of ours that they have edited.
"""

import glob
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import filelock

from co_jax.errors import UserError, require
from co_jax.storage import buckets
from co_jax.storage.files import delete, move, unused_name, write_atomically, write_json
from co_jax.terminal import say

RECORD = ".co_jax_outputs.json"


@dataclass(frozen=True)
class Outputs:
    """A file of the user's that is in the way is refused.

    With `renames` it is moved aside instead, which suits a run's or a sweep's own folder.
    """

    renames: bool = False

    def check(self, paths: Iterable[Path], argument: str = "output") -> None:
        """`argument` is the one that chose these paths."""
        paths = _refreshed(paths)
        foreign = [] if self.renames else [str(path) for path in paths if _is_foreign(path)]
        require(
            not foreign,
            f"This would replace what co_jax did not write, or you have edited: "
            f"{', '.join(foreign[:3])}. Move that away, or name another `{argument}`.",
        )

    def write(self, files: Mapping[Path, bytes]) -> None:
        """All of them or, if one is refused, none."""
        self.check(files)
        for folder in dict.fromkeys(path.parent for path in files):
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / f"{RECORD}.lock"):
                self._write({path: files[path] for path in files if path.parent == folder}, folder)

    def _write(self, files: Mapping[Path, bytes], folder: Path) -> None:
        for path in filter(_is_foreign, files):
            self.check([path])
            move(path, kept := unused_name(path, "kept"))
            say(f"{path} was not written by this version, or was edited. It is now {kept}.")
        # The old digest stays beside the new, so a kill leaves a file that is known either way.
        known = {
            path.name: [_digest(content), *([_digest(path.read_bytes())] if path.exists() else [])]
            for path, content in files.items()
        }
        write_json(folder / RECORD, _record(folder) | known)
        for path, content in files.items():
            write_atomically(path, content)


def _refreshed(paths: Iterable[Path]) -> list[Path]:
    """In a bucket, copies those that are there, and their records."""
    paths = list(paths)
    for folder in {path.parent for path in paths}:
        names = (glob.escape(path.name) for path in paths if path.parent == folder)
        buckets.refresh(folder, RECORD, *names)
    return paths


def withdraw(paths: Iterable[Path]) -> None:
    """Deletes those that are as this product wrote them."""
    for path in filter(is_ours, _refreshed(paths)):
        delete(path)


def is_ours(path: Path) -> bool:
    return path.is_file() and _digest(path.read_bytes()) in _record(path.parent).get(path.name, ())


def _is_foreign(path: Path) -> bool:
    return buckets.exists(path) and not is_ours(path)


def _record(folder: Path) -> dict[str, list[str]]:
    file = folder / RECORD
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (ValueError, TypeError):
        raise UserError(f"{file} is damaged. Delete it, and try again.") from None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
