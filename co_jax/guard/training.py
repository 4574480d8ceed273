"""Guarded training: the host picks each batch's program, and waits for the device only at audits.

All that it knows is in the training state, so a resume, a replay and a fork repeat it. Going back
restores the weights, while the count of batches goes on, and with it the data and the schedule.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from co_jax import devices
from co_jax.guard.log import Event
from co_jax.guard.rule import NO_FINDING, Action, Finding, Guard, Memory, decide, radius_share
from co_jax.runs.history import Row
from co_jax.training.step import Program, TrainingState
from co_jax.types import PyTree

RESTORED = ("variables", "average", "optimizer", "method")
TOLD = (Action.STEPPED_IN, Action.STEPPED_OUT, Action.WENT_BACK, Action.GAVE_UP)


class Journal(NamedTuple):
    """An entry for each batch of the current epoch."""

    actions: np.ndarray
    sound_steps: np.ndarray
    one_answer: np.ndarray

    def counts(self) -> tuple[int, int, int]:
        """The method's own steps, those against the strong attack, and the audits among those."""
        kinds = Action.OWN, Action.STRONG, Action.SKIPPED
        own, unaudited, skipped = (int(np.sum(self.actions == each)) for each in kinds)
        strong = len(self.actions) - own - skipped
        return own, strong, strong - unaudited


class GuardState(NamedTuple):
    memory: Memory
    journal: Journal
    sound: dict[str, PyTree]  # the parts of the state that going back restores


def _as_arrays(memory: Memory) -> Memory:
    """In the types that a device holds, so that a checkpoint rounds nothing."""
    types = {int: np.int32, float: np.float32, bool: np.bool_}
    return Memory(*(types[type(kind)](each) for kind, each in zip(Memory(), memory, strict=True)))


def _as_numbers(values: PyTree) -> PyTree:
    return jax.tree.map(lambda value: value.item(), jax.device_get(values))


def restored_parts(state: TrainingState) -> dict[str, PyTree]:
    return {name: getattr(state, name) for name in RESTORED}


def initial_guard_state(sound: dict[str, PyTree], steps_per_epoch: int) -> GuardState:
    journal = Journal(*(np.zeros(steps_per_epoch, kind) for kind in (np.int8, np.int32, bool)))
    return GuardState(_as_arrays(Memory()), journal, sound)


@dataclass(frozen=True)
class Guardian:
    """A guard, bound to a run's compiled programs. They take the state, its step and the radius."""

    guard: Guard
    program: Program
    radius: float
    warmup: float  # the run's own, which holds where it is slower than the guard's ramp
    own_passes: float  # of the method's step
    attack_passes: float
    own_step: Callable[[TrainingState, int, np.float32], TrainingState]
    strong_step: Callable[[TrainingState, int, np.float32, np.bool_], tuple[TrainingState, Finding]]
    copy: Callable[[PyTree], PyTree]

    def advance(self, state: TrainingState, first: int, until: int) -> TrainingState:
        """Trains the batches from `first` to `until`. Uses `state` up."""
        program, sound = self.program, state.guard.sound
        memory = _as_numbers(state.guard.memory)
        grips, journal = jax.tree.map(np.array, (state.grips, state.guard.journal))
        state = state.bare()
        for step in range(first, until):
            place, radius = step % program.steps_per_epoch, self._radius(memory, step)
            if place == 0:  # the method's own step does so too, but it may not be the first
                state = state.without_totals()
            found = NO_FINDING
            if memory.has_given_up:
                action = Action.SKIPPED
            elif step >= memory.next_audit:
                state, found = self.strong_step(state, step, radius, np.True_)
                found, run = (
                    _as_numbers(found),
                    (step, program.total_steps, program.config.batch_size),
                )
                memory, action = decide(self.guard, memory, found, *run)
                memory = _as_numbers(_as_arrays(memory))
                if action in (Action.WENT_BACK, Action.GAVE_UP):
                    state = state._replace(**self.copy(sound))
                elif memory.sound_step == step + 1:
                    sound = self.copy(restored_parts(state))
            elif memory.is_in:
                state, action = self.strong_step(state, step, radius, np.False_)[0], Action.STRONG
            else:
                state, action = self.own_step(state, step, radius), Action.OWN
            grips[place], journal.one_answer[place] = found.grip, found.gives_one_answer
            journal.actions[place], journal.sound_steps[place] = action, memory.sound_step
        if memory.has_given_up:
            state = state._replace(step=devices.replicate(np.int32(until)))
        return state._replace(grips=grips, guard=GuardState(_as_arrays(memory), journal, sound))

    def _radius(self, memory: Memory, step: int) -> np.float32:
        total = self.program.total_steps
        warmed = (step + 1) / (self.warmup * total) if self.warmup else 1.0
        return np.float32(self.radius * min(radius_share(self.guard, memory, step, total), warmed))

    def statistics(self, journal: Journal, grips: np.ndarray, first: int) -> Row:
        """Of the batches that follow step `first`, given their entries."""
        actions, (own, strong, audits) = journal.actions, journal.counts()
        # An audit adds the method's attack, and the logits with it and without.
        each = 2 * (self.guard.attack.steps + 1 + bool(self.program.config.awp))
        passes = strong * each + audits * (self.attack_passes + 2)
        return {
            "guard_strong_batches": strong,
            "guard_cost": (own + passes / self.own_passes) / max(own + strong, 1),
            "guard_events": [
                _event(journal, grips, place, first + int(place) + 1)
                for place in np.flatnonzero(np.isin(actions, TOLD))
            ],
        }


def _event(journal: Journal, grips: np.ndarray, place: np.intp, step: int) -> Event:
    action = Action(journal.actions[place])
    event: Event = {"step": step, "action": action.name.lower()}
    if action in (Action.STEPPED_IN, Action.STEPPED_OUT):
        return event | {"grip": None if np.isnan(grips[place]) else float(grips[place])}
    why = "one_answer" if journal.one_answer[place] else "lost_robustness"
    return event | {"why": why, "to_step": int(journal.sound_steps[place])}
