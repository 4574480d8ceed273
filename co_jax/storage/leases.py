"""One writer for a folder in a bucket, which has no locks and cannot tell that a machine is gone.

A writer creates the next numbered file in `.lease/`, which only one can, and rewrites it every few
seconds. The highest number holds the folder. A newcomer takes over from one that has fallen silent,
and a writer that was only asleep finds that out before its next request. One that was under way
can at worst spoil a checkpoint, which its checksums then show.
"""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from co_jax.errors import UserError
from co_jax.storage.buckets import LEASE, Mirror
from co_jax.storage.remote import UnreachableError

BEAT_SECONDS = 5.0
SILENT_BEATS = 4  # after which a writer is taken to be gone


class TakenError(UserError):
    pass


class Lease:
    def __init__(self, mirror: Mirror, folder: Path) -> None:
        self.remote, self.folder, self.place = mirror.remote, folder, folder / LEASE
        self.token, self.number = uuid.uuid4().hex, 0
        self.is_lost = False

    def take(self) -> None:
        earlier = self._numbers()
        self.number = max(earlier, default=0) + 1
        is_free = not earlier or self._falls_silent(self.place / str(max(earlier)))
        if is_free:
            self.remote.create(self._file, self._note(time.time()))
        if not (is_free and self.token.encode() in self._read(self._file) and self._is_highest()):
            raise TakenError(
                f"Another process is writing to {self.folder}. Wait for it, or name another "
                "`workdir`."
            )
        for number in earlier:
            self.remote.delete(self.place / str(number))

    def check(self) -> None:
        """Asks the bucket."""
        self.is_lost = self.is_lost or not self._is_highest()
        if self.is_lost:
            raise TakenError(
                f"Another process took {self.folder} over while this one could not be heard. It "
                "goes on with the run, so nothing more was written from here."
            )

    def beat_until(self, ended: threading.Event) -> None:
        with contextlib.suppress(TakenError):
            while not ended.wait(BEAT_SECONDS):
                with contextlib.suppress(UnreachableError):
                    self.check()
                    self.remote.write(self._file, self._note(time.time()))

    def release(self) -> None:
        with contextlib.suppress(UserError):  # it then runs out by itself
            self.check()
            self.remote.write(self._file, self._note(0))
        self.is_lost = True  # for an upload that was left behind

    @property
    def _file(self) -> Path:
        return self.place / str(self.number)

    def _note(self, heard_at: float) -> bytes:
        return json.dumps({"writer": self.token, "heard_at": heard_at}).encode()

    def _numbers(self) -> list[int]:
        return [int(name) for name in self.remote.listing(self.place)[0] if name.isdecimal()]

    def _is_highest(self) -> bool:
        return max(self._numbers(), default=0) == self.number

    def _read(self, file: Path) -> bytes:
        try:
            return self.remote.read(file)
        except FileNotFoundError:
            return b""

    def _falls_silent(self, file: Path) -> bool:
        first, began = self._read(file), time.time()
        heard_at = _heard_at(first, began)
        # Its clock may be off, so even an old note is watched for two beats.
        beats = min(max(SILENT_BEATS - (began - heard_at) / BEAT_SECONDS, 2), SILENT_BEATS)
        until = time.monotonic() + beats * BEAT_SECONDS
        while heard_at and time.monotonic() < until:
            time.sleep(BEAT_SECONDS / 5)
            if (latest := self._read(file)) != first:
                return _heard_at(latest, began) == 0
        return True


def _heard_at(note: bytes, otherwise: float) -> float:
    try:
        return float(json.loads(note)["heard_at"])
    except (ValueError, KeyError, TypeError):  # it was read while it was being written
        return otherwise


_held: dict[tuple[Path, int], Lease] = {}


@contextlib.contextmanager
def leased(mirror: Mirror, folder: Path) -> Iterator[Lease]:
    """Raises TakenError if another writer is alive. A thread may take its own again."""
    key = folder, threading.get_ident()
    if key in _held:
        yield _held[key]
        return
    lease, ended = Lease(mirror, folder), threading.Event()
    lease.take()
    heart = threading.Thread(target=lease.beat_until, args=[ended], daemon=True)
    heart.start()
    _held[key] = lease
    try:
        yield lease
    finally:
        del _held[key]
        ended.set()
        heart.join()
        lease.release()
