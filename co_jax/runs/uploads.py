"""Sends a run's folder to its bucket, in a thread that neither training nor the writer waits for.

It follows the writer's orders, and infers none from the copy. Their order keeps the bucket whole at
every moment. A checkpoint counts once its checksums are there, rows follow their checkpoints, and
old checkpoints go last.
"""

import contextlib
import dataclasses
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from co_jax.errors import UserError
from co_jax.runs import events
from co_jax.runs.checkpoints import IN_TRANSIT, Checkpoints, listed_in
from co_jax.runs.recovery import Recovered, leftovers
from co_jax.runs.run import CONFIG, METRICS, READ_FILES, SUMMARY
from co_jax.storage import buckets, leases
from co_jax.storage.buckets import CHECKSUMS, Hold, LostCopyError, Mirror
from co_jax.storage.files import unused_name
from co_jax.storage.remote import UnreachableError

LAST_TRIES = 2  # once the run has ended; each of a try's requests is itself repeated
ORDER = {CONFIG: -1, METRICS: 1, SUMMARY: 2}
HELD = (CONFIG, METRICS, SUMMARY, "checkpoints", events.FOLDER)


class Uploader:
    def __init__(
        self, mirror: Mirror, folder: Path, lease: leases.Lease, note: Callable[[str], None]
    ) -> None:
        self.folder, self.checkpoints = folder, Checkpoints(folder / "checkpoints")
        self.remote = dataclasses.replace(mirror.remote, check=lease.check)
        self.lease, self.note, self._written = lease, note, mirror.holds[folder / CONFIG].unsent
        # What is yet to be done, in this order. A later offer adds to it, or takes its place.
        self._first: dict[Path, bytes] = {}
        self._new: set[int] = set()
        self._files: dict[Path, bytes] = {}
        self._retired: set[int] = set()
        self._begun: set[int] = set()  # checkpoints that the thread has turned to
        self._changed = threading.Condition()
        self._is_offered = self._is_closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="co_jax uploader", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._error:
            raise self._error
        if self.lease.is_lost:
            self.lease.check()

    def begin(self, recovered: Recovered) -> None:
        """Does there what the recovery did here. A new run is sent with its first checkpoint."""
        place = self.checkpoints.folder
        for partial in leftovers(self.folder, buckets.names_in(self.folder)):
            self.remote.delete(partial)
        for name in filter(str.isdecimal, self.remote.listing(place)[1]):
            files = self.remote.listing(place / name)[0]
            if (IN_TRANSIT in files or leftovers(place / name, files)) and CHECKSUMS not in files:
                self._clear(place / name)
        for step in recovered.cut_short:
            self._retire(place / str(step))
        for step, target in recovered.set_aside.items():
            self._move(place / str(step), target)
        self._first = self._take_written()
        if recovered.checkpoint:
            self.offer(set(), set())

    def offer(self, saved: set[int], retired: set[int]) -> None:
        """Call it between writes. It removes the retired checkpoints, here and there."""
        with self._changed:
            self._new |= saved
            self._files |= self._take_written()
            never_sent = (retired & self._new) - self._begun
            self._new -= retired
            self._retired |= retired - never_sent
            self._is_offered = True
            self._changed.notify_all()
        self.checkpoints.remove(never_sent)

    def close(self) -> None:
        """Waits until all that was offered is there."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(leases.BEAT_SECONDS)
        if self._thread.is_alive():
            self.note(f"Waiting for the last upload to {self.folder}.")
        self._thread.join()
        if isinstance(self._error, UnreachableError):
            kept = self.folder.rename(Path(tempfile.mkdtemp(prefix="co_jax_unsent_"), "run"))
            raise UserError(
                f"{self._error} It goes on from the last upload. What came later is kept in {kept}."
            )
        self.check()

    def _take_written(self) -> dict[Path, bytes]:
        return {file: self._written.pop(file) for file in [*self._written]}

    def _work(self) -> None:
        is_failing, last_tries = False, LAST_TRIES
        try:
            while self._wait(is_failing):
                try:
                    self._send()
                    is_failing = False
                except UnreachableError as error:
                    last_tries -= self._is_closed
                    if not last_tries:
                        raise
                    if not is_failing:
                        cause = str(error).partition(". Check")[0]
                        self.note(f"{cause}. Training goes on, and the upload is tried again.")
                    is_failing = True
        except BaseException as error:
            self._error = error

    def _wait(self, is_failing: bool) -> bool:
        with self._changed:
            patience = leases.BEAT_SECONDS if is_failing else None
            self._changed.wait_for(lambda: self._is_offered or self._is_closed, patience)
            return self._is_offered or is_failing

    def _send(self) -> None:
        with self._changed:
            new, files, retired = sorted(self._new), {**self._files}, sorted(self._retired)
            self._begun, self._is_offered = self._begun | self._new, False
        self.checkpoints.remove(retired)
        self._send_files(self._first, {**self._first})
        for step in new:
            self._send_checkpoint(step)
            with self._changed:
                self._new.discard(step)
        self._send_files(self._files, files)
        for step in retired:
            self._retire(self.checkpoints.folder / str(step))
            with self._changed:
                self._retired.discard(step)

    def _send_files(self, waiting: dict[Path, bytes], files: dict[Path, bytes]) -> None:
        for file in sorted(files, key=lambda file: ORDER.get(file.name, 0)):
            self.remote.replace(file, files[file])
            with self._changed:
                if waiting[file] is files[file]:
                    del waiting[file]

    def _send_checkpoint(self, step: int) -> None:
        self._clear(folder := self.checkpoints.folder / str(step))
        try:
            checksums = (folder / CHECKSUMS).read_bytes()
            self.remote.replace(folder / IN_TRANSIT, checksums)
            for name in listed_in(checksums):
                self.remote.write(folder / name, (folder / name).read_bytes())
        except (FileNotFoundError, IsADirectoryError):
            raise LostCopyError(folder) from None
        if not self.checkpoints.reads_back(step):  # afterwards, so what was sent was whole too
            raise LostCopyError(folder)
        self.remote.replace(folder / CHECKSUMS, checksums)
        self.remote.delete(folder / IN_TRANSIT)

    def _retire(self, folder: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.remote.replace(folder / IN_TRANSIT, self.remote.read(folder / CHECKSUMS))
        self._clear(folder)

    def _clear(self, folder: Path) -> None:
        """Deletes the files that are listed as in transit. Any others go to `STEP.kept-N`."""
        files = {*self.remote.files_under(folder)}
        own = leftovers(folder, (file.name for file in files))
        if folder / IN_TRANSIT in files:
            listed = listed_in(self.remote.read(folder / IN_TRANSIT))
            own += [folder / name for name in (CHECKSUMS, *listed, IN_TRANSIT)]
        for file in filter(files.__contains__, own):
            self.remote.delete(file)
        if files - {*own}:
            self._move(folder, unused_name(folder, "kept"))
        elif files:
            self.remote.prune(folder)

    def _move(self, folder: Path, target: Path) -> None:
        for file in sorted(self.remote.files_under(folder), key=lambda f: f.name == CHECKSUMS):
            self.remote.move(file, target / file.relative_to(folder))
        self.remote.prune(folder)


@contextlib.contextmanager
def uploading(folder: Path, note: Callable[[str], None]) -> Iterator[Uploader | None]:
    """Takes a folder in a bucket for this writer, and brings its copy up to date."""
    mirror = buckets.mirror_of(folder)
    if mirror is None:
        yield None
        return
    held = [folder / name for name in HELD]
    with leases.leased(mirror, folder) as lease:
        with mirror.lock:
            sizes = mirror.refresh(folder, (CONFIG, METRICS, SUMMARY, f"checkpoints/*/{CHECKSUMS}"))
            mirror.holds.update(dict.fromkeys(held, Hold(sizes, {})))
        try:
            with contextlib.closing(Uploader(mirror, folder, lease, note)) as uploader:
                yield uploader
        finally:
            for path in held:
                del mirror.holds[path]
        mirror.refresh(folder, READ_FILES)  # what is read next is what the bucket has
