"""Lets the host queue more work on the device before it reads the results of earlier work."""

import collections
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import jax

from co_jax.types import PyTree

Reader = Callable[[PyTree, float], None]  # is given the results on the host, and the work's seconds


class Pipeline:
    """A context. Readers run in order, in the caller's thread, and only within `read`."""

    def __init__(self) -> None:
        self._pending: collections.deque[tuple[Future[tuple[PyTree, float]], Reader]]
        self._pending = collections.deque()
        # A thread notes when each piece ends, as the caller is then busy queueing the next.
        self._watcher = ThreadPoolExecutor(max_workers=1)
        self._ended = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._watcher.shutdown(cancel_futures=True)

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, queue: Callable[[], PyTree], reader: Reader) -> None:
        """`queue` puts work on the device, and returns its results without waiting for them."""
        began = time.monotonic()
        self._pending.append((self._watcher.submit(self._watch, queue(), began), reader))

    def read(self, leave: int = 0) -> None:
        """Waits for all but the latest `leave` pieces, and calls their readers."""
        while len(self._pending) > leave:
            results, reader = self._pending.popleft()
            reader(*results.result())

    def _watch(self, results: PyTree, began: float) -> tuple[PyTree, float]:
        on_host = jax.device_get(results)
        began, self._ended = max(began, self._ended), time.monotonic()
        return on_host, self._ended - began
