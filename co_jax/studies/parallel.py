"""Spreads a sweep over this machine's accelerators: a thread for each, and one run to a thread.

Threads share the data, the user's objects and the progress display, and no device is claimed twice.
"""

import collections
import contextvars
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from co_jax import devices
from co_jax.errors import require
from co_jax.signals import PASSED_ON, stop_requests
from co_jax.studies.folder import Folder
from co_jax.studies.plan import PlannedRun
from co_jax.studies.running import Load, SweepProgress, work_through


def lanes_of(devices_per_run: int) -> list[Sequence[jax.Device]]:
    local = jax.local_devices()
    require(
        isinstance(devices_per_run, int) and 0 < devices_per_run <= len(local),
        f"`devices_per_run` must be from 1 to the {len(local)} that this machine has.",
    )
    firsts = range(0, len(local) - devices_per_run + 1, devices_per_run)
    return [local[first : first + devices_per_run] for first in firsts]


def run_in_lanes(
    folder: Folder,
    tasks: Sequence[PlannedRun],
    load: Load,
    progress: SweepProgress,
    lanes: Sequence[Sequence[jax.Device]],
) -> None:
    """SIGTERM and Ctrl-C save every current run and raise KeyboardInterrupt."""
    waiting, lanes = collections.deque(tasks), lanes[: max(len(tasks), 1)]
    progress.spread(len(lanes))

    def work(lane: Sequence[jax.Device]) -> None:
        with devices.assigned(lane):
            work_through(folder, waiting, load, progress)

    if len(lanes) == 1:
        return work(lanes[0])
    with stop_requests() as stop, ThreadPoolExecutor(len(lanes)) as threads:

        def work_until_stopped(lane: Sequence[jax.Device]) -> None:
            PASSED_ON.set(stop)
            try:
                work(lane)
            except BaseException:
                stop.set()
                raise

        begun = [
            threads.submit(contextvars.copy_context().run, work_until_stopped, each)
            for each in lanes
        ]
        errors = [error for each in begun if (error := each.exception())]
    for error in sorted(errors, key=lambda error: isinstance(error, KeyboardInterrupt)):
        raise error
    return None
