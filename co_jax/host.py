"""The host's cores, memory, cache folder and Slurm GPUs. It needs no JAX."""

import math
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def host_memory() -> float:
    """In bytes."""
    is_known = hasattr(os, "sysconf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if is_known else math.inf


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "co_jax"


def tasks_on_this_host(environment: Mapping[str, str]) -> int:
    """From Slurm's list by host, such as `2(x3),1`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    counts = [int(tasks) for tasks, hosts in groups for _ in range(int(hosts or 1))]
    return counts[min(int(environment.get("SLURM_NODEID", 0)), len(counts) - 1)]


def gpus_of_this_task(environment: Mapping[str, str]) -> list[int] | None:
    """Among those that it sees. JAX alone takes one, however many the task was given.

    None leaves the choice to JAX, or to the user.
    """
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    count = len(visible.split(",")) if visible else int(environment.get("SLURM_GPUS_ON_NODE", 0))
    if not count or "SLURM_LOCALID" not in environment or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    tasks = tasks_on_this_host(environment)
    if "SLURM_GPUS_PER_TASK" in environment or count < tasks:  # it sees only its own
        return list(range(count))
    first = int(environment["SLURM_LOCALID"]) * (count // tasks)
    return list(range(first, first + count // tasks))
