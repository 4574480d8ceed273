"""Progress goes to stderr, so that stdout holds only results."""

import contextlib
import contextvars
import io
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from co_jax.errors import with_addresses

_SPELLING: contextvars.ContextVar[Callable[[str], str]]
_SPELLING = contextvars.ContextVar("spelling", default=str)


def say(message: str) -> None:
    """A line above any progress bar."""
    from tqdm import tqdm  # a command's --help does without it

    tqdm.write(with_addresses(_SPELLING.get()(message)), file=sys.stderr)


@contextlib.contextmanager
def spelled_by(spell: Callable[[str], str]) -> Iterator[None]:
    """Messages name arguments. A command turns those into its flags."""
    token = _SPELLING.set(spell)
    try:
        yield
    finally:
        _SPELLING.reset(token)


def is_watched() -> bool:
    """Whether stderr is a terminal or a notebook, rather than a log."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def bar_file() -> TextIO:
    """A log gets no bar, but a plain line now and then."""
    return sys.stderr if is_watched() else io.StringIO()
