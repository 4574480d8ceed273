"""What a reader of any result must know about the run behind it."""

import shlex
from collections.abc import Iterator

from co_jax.options.resolve import KINDS, needs_own_code
from co_jax.runs.history import RESCUE
from co_jax.runs.run import Run


def verdict_on(run: Run) -> str:
    """With the run's own folder in the command that would rescue it."""
    verdict = run.summary()["verdict"]
    if not verdict.endswith(RESCUE):
        return verdict
    own = (kind for kind in KINDS if needs_own_code(run.settings, kind))
    flags = [f"--{kind}={run.settings[f'{kind}_name']}" for kind in own]
    command = shlex.join([*flags, f"--fork={run.address}:onset"])
    return verdict.replace("--fork=RUN:onset", command)


def notes_on(run: Run, subject: str = "The run", with_best: bool = True) -> Iterator[str]:
    """`with_best` says whether its best epoch is among what is shown."""
    summary = run.summary()
    reached = f"epoch {summary['epoch'] or run.first_epoch} of {run.settings['epochs']}"
    if summary["status"] == "unfinished":
        yield f"{subject} is unfinished: it has reached {reached}."
    if summary["status"] == "stopped_on_collapse":
        yield f"{subject} was stopped by `stop_on_collapse`, at {reached}."
    if summary["status"] == "stopped_by_guard":
        yield f"{subject} was stopped by its guard, at {reached}."
    if with_best and summary["selected_on"] == "test":
        yield f"{subject} chose its best epoch on test images, so that accuracy is optimistic."
    for epoch in run.edited_after_epochs:
        yield f"{subject} took up edited code of yours after epoch {epoch}."
    for kind in filter(run.is_edited, KINDS) if run.accepts_edits else ():
        yield f"{subject} was trained with other code than the {kind} that you named."
