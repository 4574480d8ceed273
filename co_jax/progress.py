"""How long work tells its caller where it stands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from co_jax.guard.log import Event
    from co_jax.runs.history import Row
    from co_jax.training.trainer import Trainer


class Progress:
    """Ignores everything. Override what you want to show."""

    def prepared(self, trainer: Trainer) -> None:
        """The data is loaded and the step checked. Nothing is compiled yet."""

    def started(self, step: int, last_step: int) -> None: ...

    def advanced(self, step: int) -> None: ...

    def audited(self, grips: Mapping[int, float]) -> None:
        """The latest audits of an unguarded run, by step."""

    def guarded(self, events: Sequence[Event]) -> None:
        """What the guard has just done."""

    def measured(self, rows: Sequence[Row]) -> None:
        """All rows so far, the newest last."""

    def note(self, message: str) -> None: ...

    def close(self) -> None: ...
