"""A run that goes on from another's epoch, with another method, radius or seed."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from co_jax import devices, settings
from co_jax.data import Dataset
from co_jax.errors import require
from co_jax.guard.rule import USUAL_RAMP
from co_jax.metrics import STRONG
from co_jax.optimizers import Clock, Optimizer
from co_jax.options import resolve
from co_jax.options.config import Config, Fork
from co_jax.options.fingerprints import fingerprint
from co_jax.options.user_code import find_method, is_same_part, is_users_own
from co_jax.runs import checkpoints
from co_jax.runs.formats import changed_traces, comparable
from co_jax.runs.run import Run
from co_jax.storage.buckets import address_of
from co_jax.training.step import TrainingState
from co_jax.training.trainer import Trainer

# The weights, the optimiser's state and the step count mean nothing under other values of these.
INHERITED = (
    "model",
    "weights",
    "image_size",
    "batch_size",
    "validation",
    "standardize",
    "optimizer.kind",
    "optimizer.digest",
)


def fork_config(
    text: str,
    method: Any = None,
    *,
    model: Any = None,
    overrides: Sequence[str] = (),
    edited_code: str | None = None,
    **fields: Any,
) -> tuple[Config, Run]:
    """From `RUN:EPOCH` and what is to change, the fork's configuration, and its parent."""
    folder, _, checkpoint = text.rpartition(":")
    require(
        folder and "/" not in checkpoint,
        f"Write the fork {text!r} as RUN:EPOCH, such as `fork=runs/fgsm:12`.",
    )
    parent = Run.open(folder)
    saved = parent.settings
    keeps_method = method is None or _is_parents(method, saved)
    parent = Run.open(
        parent.path,
        method if keeps_method else None,
        model,
        optimizer=fields.pop("optimizer", None),
        edited_code=edited_code,
    )
    if keeps_method and parent.is_edited("method"):  # a fork is free to try the new version
        keeps_method, parent = False, dataclasses.replace(parent, named_method=None)
    parent = parent.snapshot()
    epoch = int(checkpoint) if checkpoint.isdecimal() else parent.epoch_of(checkpoint)
    first, last = parent.first_epoch, parent.epoch_of("final")
    require(first <= epoch <= last, f"{folder} has epochs {first} to {last}, not {epoch}.")

    if keeps_method:
        base, method = parent.config(), None
    else:
        assert method is not None
        kept = parent.kept_epochs()
        require(
            epoch in kept or not is_users_own(saved["method_name"]),
            f"Epoch {epoch} was not kept, and replaying it needs the parent's own method. "
            f"Fork from a kept epoch: {', '.join(map(str, kept))}.",
        )
        base = resolve.restore_config(
            saved, find_method(method), parent.network().module, parent.optimizer
        )
    weights = parent.weights_sha256_at(epoch * parent.steps_per_epoch)
    fork = Fork(address_of(parent.path.resolve()), epoch, weights)
    base = dataclasses.replace(base, fork=fork, stop_on_collapse=False)
    config = resolve.make_config(method, base, overrides=overrides, **fields)
    changes = settings.differences(comparable(saved), comparable(settings.to_plain(config)))
    refused = [text for path, text in changes.items() if path.startswith(INHERITED)]
    require(not refused, f"A fork cannot change {'; '.join(refused)}. Start a new run for that.")
    require(
        epoch < config.epochs,
        f"Nothing is left to train after epoch {epoch}. Fork earlier, or raise `epochs`.",
    )
    is_newly_guarded = config.guard and not saved["guard"] and config.guard.ramp == USUAL_RAMP
    has_met_radius = epoch and config.norm == saved["norm"] and config.epsilon <= saved["epsilon"]
    if is_newly_guarded and has_met_radius and "guard.ramp" not in map(settings.path_of, overrides):
        config = resolve.make_config(None, config, overrides=["guard.ramp=0"])
    rows = [row for row in parent.metrics() if row["epoch"] == epoch]
    if rows and (config.epsilon, config.norm) == (saved["epsilon"], saved["norm"]):
        fork = dataclasses.replace(fork, accuracy=rows[0].get(STRONG))
    return dataclasses.replace(config, fork=fork), parent


def _is_parents(method: Any, saved: Mapping[str, Any]) -> bool:
    if isinstance(method, str):
        return is_same_part(method, saved["method_name"])
    return resolve.needs_own_code(saved, "method") and settings.to_plain(method) == saved["method"]


def replaying(run: Run, dataset: Dataset) -> Trainer:
    """A trainer that repeats the run."""
    trainer = Trainer(run.config(), dataset)
    run.refuse_edits(changed_traces(run.traces, trainer.traces))
    return trainer


def state_at(run: Run, step: int, trainer: Trainer) -> TrainingState:
    """The run's state at any step, replayed by its own `trainer` from the checkpoint before."""
    for saved in reversed([kept for kept in run.checkpoints.steps() if kept <= step]):
        with contextlib.suppress(checkpoints.UnusableCheckpointError):
            state = trainer.restore(run.checkpoints.load(saved))
            return trainer.advance(devices.replicate(state), saved, step)
    require(
        run.settings["fork"] is None,
        f"{run.path} has no whole checkpoint up to step {step}. Start from a later epoch.",
    )
    return trainer.advance(trainer.initial_state(), 0, step)


def _had_given_up(run: Run, epoch: int) -> bool:
    return run.history().guard.gave_up and run.summary()["epoch"] == epoch


def forked_state(
    trainer: Trainer, parent: Run, dataset: Dataset, note: Callable[[str], None]
) -> TrainingState:
    """The parent's weights and optimiser, and its method's and guard's state if those stay."""
    config = trainer.config
    assert config.fork is not None
    parent.check_data(config.data, trainer.description.digest)
    step = config.fork.epoch * parent.steps_per_epoch
    try:
        old = trainer.arrays_in(parent.checkpoints.load(step))
    except checkpoints.UnusableCheckpointError:
        replayed = state_at(parent, step, replaying(parent, dataset))
        old = jax.device_get(replayed)._asdict()
    require(
        config.fork.weights_sha256 in (None, checkpoints.digest(old["variables"])),
        f"These devices do not repeat epoch {config.fork.epoch} of {parent.path} exactly. "
        f"Fork from a kept epoch: {', '.join(map(str, parent.kept_epochs()))}.",
    )
    if config.epochs != parent.settings["epochs"] and isinstance(config.optimizer, Optimizer):
        rate = config.optimizer.rate_at(Clock(step, trainer.program.total_steps))
        note(f"Changing `epochs` stretches every schedule: the learning rate is now {rate:.3g}.")
    if config.average_decay is not None and parent.settings["average_decay"] is None:
        old["average"] = old["variables"]
    plain, parents = comparable(settings.to_plain(config)), comparable(parent.settings)
    is_same = all(plain[name] == parents[name] for name in ("method", "epsilon", "norm"))
    is_same &= parent.code is None or parent.code.get("method") == fingerprint(config.method)
    names = ["step", "variables", "average", "optimizer", *(["method"] if is_same else [])]
    is_same &= all(plain[name] == parents[name] for name in ("guard", "average_decay"))
    if is_same and config.guard and not _had_given_up(parent, config.fork.epoch):
        names.append("guard")
    taken = checkpoints.fill({name: getattr(trainer.shapes, name) for name in names}, old)
    return trainer.initial_state(taken["variables"])._replace(**devices.replicate(taken))
