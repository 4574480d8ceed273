"""How far an evaluation has come, and the bar that shows it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tqdm import tqdm

from co_jax import devices
from co_jax.terminal import is_watched, say

NOTICE_SECONDS = 20  # enough work to estimate the rest from
LONG_SECONDS = 3600


class Status(NamedTuple):
    """What `on_progress` is told. Work is counted in forward passes of one image."""

    stage: str  # "clean" or an attack's name
    work_done: int  # since this call began
    work_left: Callable[[], int]  # if no more images break


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[Status], None]]:
    """A bar with the time left, at most. A log file gets a plain line twice a minute."""
    interval = 0.5 if is_watched() else 30
    bar: tqdm | None = None
    started = drawn = 0.0
    first_work, noticed = 0, False

    def show(progress: Status) -> None:
        nonlocal bar, started, drawn, first_work, noticed
        now = time.monotonic()
        if bar is None:  # the clock starts after the first pass, which is mostly compilation
            devices.announce()
            started, drawn, first_work = now, now, progress.work_done
            bar = tqdm(
                desc=title,
                total=1,
                bar_format="{desc} {bar:20}",
                leave=False,
                disable=not is_watched(),
            )
        is_first_estimate = not noticed and now - started > NOTICE_SECONDS
        if now - drawn < interval and not is_first_estimate:
            return
        left = progress.work_left()
        seconds = left * (now - started) / max(progress.work_done - first_work, 1)
        if is_first_estimate and seconds > LONG_SECONDS:
            say(
                f"This may take up to {seconds / 3600:,.1f} hours. For a quick look, pass fewer "
                "`examples`, or `attacks=fgsm,pgd_50_10`."
            )
        noticed, drawn = noticed or is_first_estimate, now
        bar.n = progress.work_done / max(progress.work_done + left, 1)
        tell = say if bar.disable else bar.set_description_str
        tell(f"{title}: {progress.stage}, up to {tqdm.format_interval(seconds)} left")

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()
