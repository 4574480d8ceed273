"""Sends a run's folder to its bucket, in a thread that neither training nor the writer waits for.

The order keeps the bucket whole at every moment. A checkpoint counts once its checksums are there,
rows follow their checkpoints, and old checkpoints go last.
"""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from co_jax._core import buckets, leases
from co_jax._core.buckets import CHECKSUMS, Mirror, is_checkpoint
from co_jax._core.remote import PARTIAL_SUFFIX, UnreachableError
from co_jax.errors import UserError
from co_jax.runs.run import CONFIG, METRICS, SUMMARY

LAST_TRIES = 2  # once the run has ended; each of a try's requests is itself repeated
LAST = {METRICS: 1, SUMMARY: 2}
Stamp = tuple[int, int]  # a file's size and time


class _Offer(NamedTuple):
    """One state of the folder."""

    files: dict[Path, tuple[Stamp, bytes]]  # those that have changed
    checkpoints: list[Path]  # all
    links: tempfile.TemporaryDirectory[str]  # to the new ones' files, which the writer may delete


def _stamp(file: Path) -> Stamp:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _plain_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir() if folder.exists() else ():
        if path.is_dir() and not is_checkpoint(path):
            yield from _plain_files(path)
        elif path.is_file() and not path.name.endswith((".lock", PARTIAL_SUFFIX)):
            yield path


class Uploader:
    def __init__(
        self, mirror: Mirror, folder: Path, lease: leases.Lease, tell: Callable[[str], None]
    ) -> None:
        self.mirror, self.folder = mirror, folder
        self.remote = dataclasses.replace(mirror.remote, check=lease.check)
        self.lease, self.tell = lease, tell
        self._sent = {file: _stamp(file) for file in _plain_files(folder)}
        self._changed = threading.Condition()
        self._waiting: _Offer | None = None
        self._is_closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="co_jax uploader", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._error:
            raise self._error
        if self.lease.is_lost:
            self.lease.check()

    def offer(self) -> None:
        """Call it between writes. It takes the place of an earlier state that is still waiting."""
        changed = (
            file for file in _plain_files(self.folder) if self._sent.get(file) != _stamp(file)
        )
        files = {file: (_stamp(file), file.read_bytes()) for file in changed}
        every = filter(is_checkpoint, self.folder.glob("checkpoints/*/"))
        checkpoints = sorted(every, key=lambda path: int(path.name))
        links = tempfile.TemporaryDirectory(dir=self.remote.root.parent)
        for path in checkpoints:
            if self._is_new(path, path):
                shutil.copytree(path, Path(links.name, path.name), copy_function=os.link)
        with self._changed:
            dropped, self._waiting = self._waiting, _Offer(files, checkpoints, links)
            self._changed.notify_all()
        if dropped:
            dropped.links.cleanup()

    def close(self) -> None:
        """Waits until all that was offered is there."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(leases.BEAT_SECONDS)
        if self._thread.is_alive():
            self.tell(f"Waiting for the last upload to {self.folder}.")
        self._thread.join()
        if isinstance(self._error, UnreachableError):
            kept = self.folder.rename(Path(tempfile.mkdtemp(prefix="co_jax_unsent_"), "run"))
            raise UserError(
                f"{self._error} It goes on from the last upload. What came later is kept in {kept}."
            )
        self.check()

    def _is_new(self, checkpoint: Path, source: Path) -> bool:
        seal = source / CHECKSUMS
        return seal.exists() and seal.read_bytes() != self.mirror.sealed.get(checkpoint)

    def _work(self) -> None:
        offer, is_failing, last_tries = None, False, LAST_TRIES
        try:
            while offer := self._take(offer):
                try:
                    self._send(offer)
                except UnreachableError as error:
                    last_tries -= self._is_closed
                    if not last_tries:
                        raise
                    if not is_failing:
                        cause = str(error).partition(". Check")[0]
                        self.tell(f"{cause}. Training goes on, and the upload is tried again.")
                    is_failing = True
                else:
                    offer.links.cleanup()
                    offer, is_failing = None, False
        except BaseException as error:
            self._error = error

    def _take(self, failed: _Offer | None) -> _Offer | None:
        with self._changed:
            patience = leases.BEAT_SECONDS if failed else None
            self._changed.wait_for(lambda: self._waiting or self._is_closed, patience)
            offer, self._waiting = self._waiting or failed, None
        if failed and offer is not failed:
            failed.links.cleanup()
        return offer

    def _send(self, offer: _Offer) -> None:
        place = self.folder / "checkpoints"
        there = [place / name for name in self.remote.listing(place)[1] if name.isdecimal()]
        self._send_files(offer, offer.files.keys() & {self.folder / CONFIG})
        for checkpoint in offer.checkpoints:
            if self._is_new(checkpoint, source := Path(offer.links.name, checkpoint.name)):
                if checkpoint in there:  # cut short, or of steps that have been trained again
                    self._remove(checkpoint)
                self._send_checkpoint(checkpoint, source)
        self._send_files(offer, sorted(offer.files, key=lambda file: LAST.get(file.name, 0)))
        for checkpoint in sorted({*there} - {*offer.checkpoints}):
            self._remove(checkpoint)

    def _send_files(self, offer: _Offer, files: Iterable[Path]) -> None:
        for file in files:
            stamp, content = offer.files[file]
            if self._sent.get(file) != stamp:
                self.remote.replace(file, content)
                self._sent[file], self.mirror.seen[file] = stamp, ""

    def _send_checkpoint(self, checkpoint: Path, source: Path) -> None:
        for file in source.rglob("*"):
            if file.is_file() and file != source / CHECKSUMS:
                self.remote.upload(file, checkpoint / file.relative_to(source))
        seal = (source / CHECKSUMS).read_bytes()
        self.remote.replace(checkpoint / CHECKSUMS, seal)
        self.mirror.sealed[checkpoint] = seal

    def _remove(self, checkpoint: Path) -> None:
        self.mirror.sealed.pop(checkpoint, None)
        self.remote.delete(checkpoint / CHECKSUMS)
        self.remote.delete_folder(checkpoint)


@contextlib.contextmanager
def uploading(folder: Path, tell: Callable[[str], None]) -> Iterator[Uploader | None]:
    """Takes a folder in a bucket for this writer, and brings its copy up to date."""
    mirror = buckets.mirror_of(folder)
    if mirror is None:
        yield None
        return
    with leases.leased(mirror, folder) as lease:
        mirror.forget(folder)  # an earlier call may have left what it never sent
        mirror.refresh(folder)
        for name in buckets.names_in(folder):
            if name.endswith(PARTIAL_SUFFIX):  # left by a kill
                mirror.remote.delete(folder / name)
        uploader = Uploader(mirror, folder, lease, tell)
        with buckets.written_ahead(mirror, folder), contextlib.closing(uploader):
            yield uploader
