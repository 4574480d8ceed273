"""SIGTERM and Ctrl-C. Both mean: save, and stop."""

import contextlib
import contextvars
import select
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

STOPS = (signal.SIGTERM, signal.SIGINT)
# A request to stop that was made earlier, or in the main thread, as no other hears a signal.
PASSED_ON: contextvars.ContextVar[threading.Event | None]
PASSED_ON = contextvars.ContextVar("stop", default=None)


@contextlib.contextmanager
def handling(handler: Callable[[int, Any], Any], *numbers: int) -> Iterator[dict[int, Any]]:
    """Gives the handlers that it replaced. Only the main thread can handle signals."""
    previous = {number: signal.signal(number, handler) for number in numbers if _is_main()}
    try:
        yield previous
    finally:
        for number, each in previous.items():
            signal.signal(number, each)


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def remember_sigterm() -> None:
    """From now on it is a request, which training answers once it has begun."""
    PASSED_ON.set(requested := threading.Event())
    signal.signal(signal.SIGTERM, lambda number, frame: requested.set())


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Makes a signal a request, to be answered at the next batch. A second Ctrl-C is at once."""
    requested = PASSED_ON.get() or threading.Event()

    def handle(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    with handling(handle, *STOPS):
        yield requested


@contextlib.contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """Makes SIGTERM act as Ctrl-C, and gives a check for one that `stop_requests` has absorbed.

    Training finishes normally if a signal comes in its last moments. The wakeup socket hears of a
    signal whichever handler takes it.
    """
    reader, writer = socket.socketpair()

    def raise_if_signalled() -> None:
        heard = reader.recv(4096) if select.select([reader], [], [], 0)[0] else b""
        if set(STOPS) & set(heard) or ((passed_on := PASSED_ON.get()) and passed_on.is_set()):
            raise KeyboardInterrupt

    with reader, writer, contextlib.ExitStack() as stack:
        if _is_main():
            writer.setblocking(False)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        stack.enter_context(handling(signal.default_int_handler, signal.SIGTERM))
        yield raise_if_signalled
