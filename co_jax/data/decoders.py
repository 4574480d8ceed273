"""Processes that decode a stream's images. They import no JAX, nor the user's script.

Threads will not do: a fifth of an image's time holds the interpreter, which the training needs.
"""

import functools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Executor
from pathlib import Path

import loky
import numpy as np

from co_jax.data.pictures import Pictures, thread_count
from co_jax.errors import UserError
from co_jax.signals import STOPS

Seeds = Sequence[Sequence[int]]
IDLE_SECONDS = 300  # longer than a monitor's pause between epochs
_pool_lock = threading.Lock()


def decode(pictures: Pictures, seeds: Seeds, crop: float | None) -> np.ndarray:
    """Every one of them, each cropped as its seed says."""
    if crop is None:
        return np.stack([pictures.read(index) for index in range(len(pictures))])
    randoms = enumerate(map(np.random.default_rng, seeds))
    return np.stack([pictures.read_cropped(index, random, crop) for index, random in randoms])


def decode_elsewhere(pictures: Pictures, seeds: Seeds, crop: float | None) -> np.ndarray:
    """`decode`, in another process if that helps."""
    is_copying = crop is None and pictures.is_plain
    if is_copying or thread_count() == 1 or multiprocessing.current_process().daemon:
        return decode(pictures, seeds, crop)
    with _pool_lock:
        pool = _pool()
    try:
        if sys.platform != "linux":
            return pool.submit(decode, pictures.detached(), seeds, crop).result()
        # Through a pipe, the pixels would take both processes a turn for every 64 KiB. A file
        # without a name is gone with its process, however that ends.
        with tempfile.TemporaryFile() as file:
            place = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"), os.fstat(file.fileno())
            pool.submit(_decode_into, *place, pictures.detached(), seeds, crop).result()
            return np.fromfile(file, np.uint8).reshape(pictures.shape)
    except BrokenExecutor:  # a worker was killed
        with _pool_lock:
            if _pool() is pool:
                _pool.cache_clear()
    except (UserError, OSError):
        pass  # raised again below, unless the disk is full or a worker lacks Pillow's settings
    return decode(pictures, seeds, crop)


def _decode_into(
    path: Path, status: os.stat_result, pictures: Pictures, seeds: Seeds, crop: float | None
) -> None:
    with path.open("r+b") as file:  # ext4 would send a truncated file to the disk
        if not os.path.samestat(status, os.fstat(file.fileno())):
            raise FileNotFoundError(path)  # the parent gave up, and the number is another file's
        decode(pictures, seeds, crop).tofile(file)


@functools.cache
def _pool() -> Executor:
    """One for all the runs of this process."""
    options = {"timeout": IDLE_SECONDS, "initializer": _follow, "initargs": (os.getpid(),)}
    return loky.ProcessPoolExecutor(thread_count(), **options)


def _follow(parent: int) -> None:
    """A worker ends with its parent, and not before: that one still needs it, to stop in order."""
    for number in (*STOPS, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
