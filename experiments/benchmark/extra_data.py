"""What extra images cost a step, and training on more of them than memory may hold. For workers."""

import dataclasses
import os
import resource
import statistics
import sys
import time
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.lib import format as npy

from co_jax.data import Dataset
from co_jax.data.extra import find_extra_data
from co_jax.options.config import Config
from co_jax.training.trainer import Trainer
from experiments.benchmark.jobs import peak_resident_bytes
from experiments.benchmark.ours import configure  # noqa: F401
from experiments.benchmark.rounds import in_turn

CAP_BYTES = 2 * 2**30  # a million CIFAR images take 2.9 GiB
PIECE = 10_000  # images
TURN_SECONDS, FEWEST_STEPS = 0.5, 4
IS_LINUX = sys.platform == "linux"  # elsewhere nothing is capped, or dropped from the cache


def write_noise(file: Path, count: int, dataset: Dataset) -> int:
    """In the field's layout, a piece at a time. Returns the file's size."""
    shape, random = dataset.test_images.shape[1:], np.random.default_rng(1)
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)}
    with zipfile.ZipFile(file, "w") as archive:
        with archive.open("label.npy", "w") as member:
            npy.write_array(member, np.arange(count) % dataset.num_classes)
        with archive.open("image.npy", "w", force_zip64=True) as member:
            npy.write_array_header_1_0(member, header)
            for first in range(0, count, PIECE):
                member.write(random.bytes(min(PIECE, count - first) * int(np.prod(shape))))
    return file.stat().st_size


def drop_from_cache(file: Path) -> None:
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class _Side:
    def __init__(self, config: Config, dataset: Dataset, file: Path | None) -> None:
        extra = find_extra_data(file) if file else None
        self.trainer = Trainer(dataclasses.replace(config, extra_data=extra), dataset)
        self.state, self.step = self.trainer.initial_state(), 0

    def turn(self, steps: int) -> np.ndarray:
        """A step's seconds: by the clock, and of this process's CPU time."""
        began = np.array([time.perf_counter(), time.process_time()])
        self.state = self.trainer.advance(self.state, self.step, self.step + steps)
        jax.block_until_ready(self.state)
        self.step += steps
        return (np.array([time.perf_counter(), time.process_time()]) - began) / steps


def race(config: Config, dataset: Dataset, file: Path, rounds: int) -> dict[str, Any]:
    """Steps with and without the file, in turn. A ratio is the median of the rounds' own."""
    plain, extra = _Side(config, dataset, None), _Side(config, dataset, file)
    for side in (plain, extra):
        side.turn(2)
    steps = max(FEWEST_STEPS, round(TURN_SECONDS / plain.turn(2)[0]))
    found = {}
    for place in ("cached", "on disk")[: 1 + IS_LINUX]:
        turns: dict[_Side, list[np.ndarray]] = {plain: [], extra: []}
        for index in range(rounds):
            if place == "on disk":
                drop_from_cache(file)
            for side in in_turn([plain, extra], index):
                turns[side].append(side.turn(steps))
        without, with_extra = np.array(turns[plain]), np.array(turns[extra])
        ratios = with_extra / without
        found[place] = {
            "seconds_without": statistics.median(without[:, 0]),
            "seconds": statistics.median(with_extra[:, 0]),
            "ratios": ratios[:, 0].tolist(),
            "ratio": statistics.median(ratios[:, 0]),
            "cpu_ratio": statistics.median(ratios[:, 1]),
        }
    return {"steps": steps, "places": found, "reading_seconds": _reading_seconds(extra)}


def _reading_seconds(side: _Side, batches: int = 200) -> float:
    """For a batch, with no training: no step that has extra images can be faster."""
    stream, began = side.trainer.extra, time.perf_counter()
    assert stream
    for step in range(side.step, side.step + batches):
        jax.block_until_ready(stream.at(step))
    return (time.perf_counter() - began) / batches


def capped(config: Config, dataset: Dataset, file: Path) -> dict[str, Any]:
    """Checks every image and trains, in a process that may allocate only `CAP_BYTES`."""
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    _Side(config, dataset, file).turn(FEWEST_STEPS)
    try:
        fits = bool(np.empty(file.stat().st_size, np.uint8).size)
    except MemoryError:
        fits = False
    return {"cap_bytes": CAP_BYTES, "peak_bytes": peak_resident_bytes(), "file_fits": fits}


def keep_two_cores() -> None:
    """Before JAX starts its threads, whose stacks count toward the cap."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
