"""What an evaluation shows when it is done."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING

from absl import flags

from experiments import cli

if TYPE_CHECKING:
    from co_jax.evaluation.results import Evaluation


def show(
    given: flags.FlagValues,
    names: list[str],
    epoch: int | None,
    result: Evaluation,
    notes: list[str],
    outcome: str | None = None,
) -> None:
    notes = [cli.with_flags(given, note) for note in notes]
    if given.json:
        for name in names:
            subject = {"checkpoint": name, "epoch": epoch, "outcome": outcome}
            print(json.dumps({**subject, **result.summary(), "notes": notes}))
        for text in [*result.warnings.values(), *notes]:
            cli.say(text)
    else:
        title = " and ".join(names) + ("" if epoch is None else f" (epoch {epoch})")
        print(title, result, *(f"  Note: {note}" for note in notes), sep="\n")
    sys.stdout.flush()
