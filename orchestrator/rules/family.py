"""What passes between the runs of a family. All of it is delivered in the transaction that causes it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic_core import to_json

from orchestrator.events import types as events
from orchestrator.events.types import Failure, Lineage, Payload
from orchestrator.limits import MAX_VALUE_BYTES
from orchestrator.rules.basics import turn_back
from orchestrator.rules.commands import Command, Hear, Obey, Spawn, Start
from orchestrator.rules.graph import Graph
from orchestrator.rules.keys import derive
from orchestrator.rules.state import Child, RunState
from orchestrator.rules.undo import is_recalled


class Letter(NamedTuple):
    """A command for a relative, which never refuses it. One that starts a child comes with its `graph`."""

    run: str
    command: Command
    graph: Graph | None = None


def letters(
    state: RunState, command: Command, happened: Sequence[Payload], was_past_pivot: bool
) -> list[Letter]:
    """What relatives must learn of a command, and of the events that it led to."""
    found, tell_parent = [], type(command) is Obey or was_past_pivot != bool(state.pivots)
    for event in happened:
        if type(event) is events.ChildSpawned and type(command) is Spawn:
            found.append(Letter(event.child, _start(state, command, event), command.graph))
        elif type(event) is events.ChildTold:
            found.append(Letter(event.child, _order(state, event)))
        elif type(event) in (events.RunEnded, events.RunReopened):
            tell_parent = True
        elif type(event) is events.RunAbandoned:
            found += _abandon_below(state, [each for each in state.children.values() if each.status])
    if type(command) is Obey and command.order == "abandon" and not (happened or state.abandoned):
        found += _abandon_below(state, state.children.values())
    if tell_parent and state.lineage is not None:
        found.append(Letter(state.lineage.parent, _news(state)))
    return found


def obey(state: RunState, command: Obey, now_us: int) -> list[Payload]:
    if command.order == "start":
        return [events.RunReleased()] if state.gated and not state.undoing else []
    if command.order == "abandon":
        return [events.RunAbandoned(reason=command.reason)] if state.ended_us is None else []
    if state.undoing:
        return (
            [events.RunReleased()] if command.order == "undo" and state.gated and not state.abandoned else []
        )
    if state.pivots or state.abandoned:
        return []
    error = Failure(type="Cancelled", message=command.reason)
    start = events.UndoStarted(outcome=command.outcome, error=error, gated=command.order == "stop")
    return [*([] if state.ended_us is None else [events.RunReopened()]), *turn_back(state, start)]


def _abandon_below(state: RunState, children: Iterable[Child]) -> list[Letter]:
    """A run that has ended stays as it is, and passes the order on to what still runs below it."""
    order = Obey("abandon", "cancelled", f"A run above run {state.id!r} was abandoned.")
    return [Letter(child.id, order) for child in children if child.task.role != "hook" and not child.detached]


def _start(state: RunState, command: Spawn, event: events.ChildSpawned) -> Start:
    above = state.lineage
    return Start(
        saga=event.saga,
        seed=derive(state.seed, f"seed:{event.child}")[:16].hex(),
        input=command.input,
        labels=state.labels,
        priority=state.tasks[event.task].priority,
        lineage=Lineage(
            parent=state.id, root=above.root if above else state.id, depth=above.depth + 1 if above else 1
        ),
        gated=state.children[event.child].unmet > 0,
        trace=state.trace,
    )


def _order(state: RunState, event: events.ChildTold) -> Obey:
    if event.order == "abandon":
        return Obey(event.order, "cancelled", f"Its parent, run {state.id!r}, was abandoned.")
    if is_recalled(state.children[event.child]):
        reason = f"Step {event.step!r} of its parent, run {state.id!r}, is being undone."
        return Obey(event.order, state.undone or "compensated", reason)
    if state.children[event.child].dropped:
        reason = f"Step {event.step!r} of its parent, run {state.id!r}, has ended without its result."
        return Obey(event.order, "cancelled", reason)
    return Obey(event.order, "cancelled", "A run that it comes after did not complete.")


def _news(state: RunState) -> Hear:
    news = Hear(state.id, None if state.ended_us is None else state.outcome, bool(state.pivots))
    if news.status == "completed":
        last = state.steps[next(reversed(state.graph.nodes))]
        result = last.result()
        # Only a list of items has no limit of its own.
        news.too_large = last.items is not None and len(to_json(result)) > MAX_VALUE_BYTES
        news.result = None if news.too_large else result
    return news
