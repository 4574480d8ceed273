"""What the guard did in a run: gathered from the rows, and put into words."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

# `step` and `action`; then `grip` for stepping in and out, or else `why` and `to_step`.
Event = dict[str, Any]

REASONS = {
    "lost_robustness": "robustness was lost",
    "one_answer": "the network gave one answer to every image",
}
CURES = {
    "lost_robustness": "Try a smaller radius, or a method that takes more steps",
    "one_answer": "Try a smaller radius, or a lower learning rate",
}


class GuardSummary(TypedDict):
    interventions: int
    returns: int
    gave_up: bool
    strong_batches: int
    cost: float | None  # in passes through the network, over the unguarded method's
    events: list[Event]


def is_event(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("step"), int)):
        return False
    if value.get("action") in ("stepped_in", "stepped_out"):
        return isinstance(value.get("grip", ""), float | None)
    has_reason = str(value.get("why")) in REASONS and isinstance(value.get("to_step"), int)
    return value.get("action") in ("went_back", "gave_up") and has_reason


class GuardLog:
    """Takes rows one at a time."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._strong_batches = self._epochs = 0
        self._costs = 0.0

    def add(self, row: Mapping[str, Any]) -> None:
        if row.get("guard_cost") is not None:
            self.events += row.get("guard_events", [])
            self._strong_batches += row.get("guard_strong_batches") or 0
            self._costs += row["guard_cost"]
            self._epochs += 1

    @property
    def gave_up(self) -> bool:
        return any(event["action"] == "gave_up" for event in self.events[-1:])

    def summary(self) -> GuardSummary:
        actions = [event["action"] for event in self.events]
        return {
            "interventions": actions.count("stepped_in"),
            "returns": actions.count("went_back"),
            "gave_up": self.gave_up,
            "strong_batches": self._strong_batches,
            "cost": self._costs / self._epochs if self._epochs else None,
            "events": list(self.events),
        }


def with_lengths(events: Sequence[Event], last_step: int) -> Iterator[tuple[Event, int | None]]:
    """The events but for stepping out. Stepping in comes with the strong batches that followed."""
    for event, following in itertools.pairwise([*events, {"step": last_step}]):
        if event["action"] == "stepped_in":
            yield event, following["step"] - event["step"]
        elif event["action"] != "stepped_out":
            yield event, None


def describe_event(event: Event) -> str:
    """To follow "The guard". Stepping out needs no words."""
    grip, action = event.get("grip"), event["action"]
    if action == "stepped_in":
        return f"stepped in, as the attack's grip had fallen to {grip:.2f}"
    back = f"went back to the weights of step {event['to_step']}, as {REASONS[event['why']]}"
    return back if action == "went_back" else f"ran out of tries, and {back}"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


def describe_guard(summary: GuardSummary) -> str:
    if summary["cost"] is None:
        return "The guard has no epoch to report yet."
    count, returns = summary["interventions"], summary["returns"]
    did = f"stepped in {_times(count)}" if count else "never had to step in"
    did += f" and went back {_times(returns)}" if returns else ""
    text = f"The guard {did}, at {summary['cost']:.2f} times the method's passes."
    if not summary["gave_up"]:
        return text
    last = summary["events"][-1]
    return f"{text} At step {last['step']} it {describe_event(last)}. {CURES[last['why']]}."
