"""Processes that compute when asked, so that each side has its own threads, heap and peak memory.

The parent never touches a device. Nothing here imports JAX or PyTorch.
"""

import contextlib
import importlib
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, Self

from co_jax.errors import UserError

STDERR = 2


class WorkerError(RuntimeError):
    """One line on what went wrong in a worker. Its traceback, if it left one, is a note."""


class Reply(NamedTuple):
    value: Any
    seconds: float


class Worker:
    """Calls the functions of `module` or, after `become`, the methods of an object."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        self._connection, theirs = Pipe()
        program = f"from {__name__} import serve; serve({module!r}, {theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                env={**os.environ, **environment},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=STDERR,
                start_new_session=True,  # Ctrl-C reaches only the parent, which ends its workers
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with torch.compile's own workers
        self._process.wait()
        self._connection.close()

    def send(self, name: str, *arguments: Any, become: bool = False) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` tells of a worker that has died
            self._connection.send((name, arguments, become))

    def has_replied(self, within_seconds: float) -> bool:
        return self._connection.poll(within_seconds)

    def receive(self) -> Reply:
        try:
            reply = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"its process ended with status {self._process.wait()}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def call(self, name: str, *arguments: Any, become: bool = False) -> Any:
        self.send(name, *arguments, become=become)
        return self.receive().value


def serve(module: str, descriptor: int) -> None:
    connection = Connection(descriptor)
    subject: Any = importlib.import_module(module)
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        while True:
            name, arguments, become = connection.recv()
            began = time.perf_counter()
            try:
                value = getattr(subject, name)(*arguments)
            except Exception as error:
                connection.send(_portable(error))
                continue
            if become:
                subject, value = value, None
            connection.send(Reply(value, time.perf_counter() - began))


def _portable(error: Exception) -> Exception:
    """Libraries' own exceptions need not survive pickling."""
    if isinstance(error, UserError):
        return UserError(str(error))
    portable = WorkerError(f"{type(error).__name__}: {error}".strip().splitlines()[0])
    portable.add_note("".join(traceback.format_exception(error)))
    return portable
