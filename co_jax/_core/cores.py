"""The processor cores. It needs no JAX, so the benchmark's rivals use it too."""

import os
import sys


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
