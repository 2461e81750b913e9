"""What passes between the runs of a family. All of it is delivered in the transaction that causes it.

MERGED: A parent's side of its children: it spawns them, hears how they stand, and tells them when to act.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pydantic_core import to_json

from orchestrator.errors import LimitExceeded
from orchestrator.events import types
from orchestrator.events.types import Failure, Lineage, Payload
from orchestrator.limits import MAX_CHILD_DEPTH, MAX_CHILDREN, MAX_VALUE_BYTES
from orchestrator.rules import checkpoints, commands, dropped_children, undo, waits
from orchestrator.rules.commands import ChildUpdate, Command, ParentOrder, SpawnChild, StartRun
from orchestrator.rules.common import may_write, require_leave, task_event, turn_back
from orchestrator.rules.derived_keys import derive
from orchestrator.rules.graph import Graph
from orchestrator.rules.state import ChildGroup, ChildState, Memo, RunState, TaskState
from orchestrator.rules.undo import is_recalled


def spawn(state: RunState, command: commands.SpawnChild, now_us: int) -> list[Payload]:
    task, name, lineage = state.tasks[command.task], command.name, state.lineage
    if not may_write(state, task, name, command.fence, now_us):
        return []
    require_leave(state, task, command.fence, now_us)
    if lineage is not None and lineage.depth >= MAX_CHILD_DEPTH:
        raise LimitExceeded(
            f"Child {name!r} would be past the limit on depth, {MAX_CHILD_DEPTH} generations."
        )
    if len(state.children) >= MAX_CHILDREN:
        raise LimitExceeded(f"Run {state.id!r} has {MAX_CHILDREN:,} children, which is the limit.")
    # Readable, of bounded length, and by its random part unlike any id that a user has chosen.
    unique = derive(state.seed, f"child:{command.fence}:{name}")[:8].hex()
    child = f"{(lineage.root if lineage else state.id)[:200]}/{name[:100]}-{unique}"
    plan = command.graph.plan
    return checkpoints.call(
        task,
        command,
        types.ChildSpawned,
        child=child,
        saga=plan.saga,
        saga_version=plan.version,
        after=list(dict.fromkeys(command.after)),
        detached=command.detached,
    )


def hear(state: RunState, news: commands.ChildUpdate, now_us: int) -> list[Payload]:
    """Only what differs from what the parent knows."""
    child, heard = state.children[news.child], list[Payload]()
    task = child.task
    if task.role == "do" and not child.detached and news.past_pivot != (child.id in state.pivots):
        heard.append(task_event(task, types.ChildPivoted, child=child.id, passed=news.past_pivot))
    # A completion can cross in the post with the order to undo it.
    if news.status == child.status or (news.status == "completed" and undo.awaits_undo(child)):
        return heard
    if news.status is None:
        return [*heard, task_event(task, types.ChildReopened, child=child.id)]
    # An ended run's stream stays closed, unless a hook or another child waits on this one. An undo asks anew.
    is_needed = any(each.detached or not state.abandoned for each in child.followers)
    if state.ended_us is not None and task.role != "hook" and not is_needed:
        return heard
    ended = task_event(
        task,
        types.ChildEnded,
        child=child.id,
        status=news.status,
        result=news.result,
        too_large=news.too_large,
    )
    return [*heard, ended]


def on_spawned(state: RunState, event: types.ChildSpawned, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    brood = task.brood = task.brood or ChildGroup()
    after = [state.children[each] for each in event.after]
    unmet = [earlier for earlier in after if earlier.status != "completed"]
    level = max([brood.floor, *(earlier.level + 1 for earlier in after)])
    child = ChildState(
        event.child, event.name, task, event.saga, event.saga_version, level, len(unmet), bool(unmet), after
    )
    state.children[child.id], child.detached = child, event.detached
    brood.children.append(child)
    brood.top = max(brood.top, level)
    if task.role != "hook" and not child.detached:
        state.awaited[child] = None
    for earlier in unmet:
        earlier.followers.append(child)
        if earlier.status is not None:
            state.orders[child] = "undo"
    checkpoints.remember_call(task, event, Memo("child", child, event.fence))
    return task


def on_told(state: RunState, event: types.ChildTold, at_us: int) -> TaskState:
    child = state.children[event.child]
    del state.orders[child]
    child.gated = False
    if event.order in ("stop", "undo") and undo.is_recalled(child):
        child.status, state.awaited[child] = None, None
    elif child.dropped:
        _await_undo(state, child)
    return child.task


def on_ended(state: RunState, event: types.ChildEnded, at_us: int) -> TaskState:
    child = state.children[event.child]
    child.status, child.ended_version = event.status, state.version
    state.awaited.pop(child, None)
    if event.status == "completed":
        child.result, child.too_large = event.result, event.too_large
    waits.child_ended(state, child)
    if undo.is_recalled(child):
        undo.child_moved(state, child)
    elif child.dropped:
        dropped_children.child_undone(state, child)
    _pass_on(state, child)
    return child.task


def on_reopened(state: RunState, event: types.ChildReopened, at_us: int) -> TaskState:
    child = state.children[event.child]
    child.status = None
    if undo.is_recalled(child):
        state.awaited[child] = None
        undo.child_moved(state, child)
    elif child.dropped and state.ended_us is None:
        _await_undo(state, child)
    return child.task


def on_pivoted(state: RunState, event: types.ChildPivoted, at_us: int) -> TaskState:
    if event.passed:
        state.pivots[event.child] = None
    else:
        del state.pivots[event.child]
        undo.pivot_lifted(state, state.children[event.child])
    return state.tasks[event.task]


def _await_undo(state: RunState, child: ChildState) -> None:
    child.status = None
    if child.task.role != "hook":
        state.awaited[child] = None


def _pass_on(state: RunState, child: ChildState) -> None:
    """Those that come after a child start if it completed, and are cancelled if it did not."""
    # An undo has orders of its own for the children that it covers.
    is_undone = child.dropped or undo.is_recalled(child)
    followers = [each for each in child.followers if each.detached or not is_undone]
    child.followers = [each for each in child.followers if is_undone and not each.detached]
    for follower in followers:
        follower.unmet -= child.status == "completed"
        if follower.gated and (child.status != "completed" or not follower.unmet):
            state.orders[follower] = "undo" if follower.unmet else "start"


class Message(NamedTuple):
    """A command for a relative, which never refuses it. One that starts a child comes with its `graph`."""

    run: str
    command: Command
    graph: Graph | None = None


def letters(
    state: RunState, command: Command, happened: Sequence[Payload], was_past_pivot: bool
) -> list[Message]:
    """What relatives must learn of a command, and of the events that it led to."""
    found, tell_parent = [], type(command) is ParentOrder or was_past_pivot != bool(state.pivots)
    for event in happened:
        if type(event) is types.ChildSpawned and type(command) is SpawnChild:
            found.append(Message(event.child, _start(state, command, event), command.graph))
        elif type(event) is types.ChildTold:
            found.append(Message(event.child, _order(state, event)))
        elif type(event) in (types.RunEnded, types.RunReopened):
            tell_parent = True
        elif type(event) is types.RunAbandoned:
            found += _abandon_below(state, [each for each in state.children.values() if each.status])
    if type(command) is ParentOrder and command.order == "abandon" and not (happened or state.abandoned):
        found += _abandon_below(state, state.children.values())
    if tell_parent and state.lineage is not None:
        found.append(Message(state.lineage.parent, _news(state)))
    return found


def obey(state: RunState, command: ParentOrder, now_us: int) -> list[Payload]:
    if command.order == "start":
        return [types.RunReleased()] if state.gated and not state.undoing else []
    if command.order == "abandon":
        return [types.RunAbandoned(reason=command.reason)] if state.ended_us is None else []
    if state.undoing:
        return (
            [types.RunReleased()] if command.order == "undo" and state.gated and not state.abandoned else []
        )
    if state.pivots or state.abandoned:
        return []
    error = Failure(type="Cancelled", message=command.reason)
    start = types.UndoStarted(outcome=command.outcome, error=error, gated=command.order == "stop")
    return [*([] if state.ended_us is None else [types.RunReopened()]), *turn_back(state, start)]


def _abandon_below(state: RunState, children: Iterable[ChildState]) -> list[Message]:
    """A run that has ended stays as it is, and passes the order on to what still runs below it."""
    order = ParentOrder("abandon", "cancelled", f"A run above run {state.id!r} was abandoned.")
    return [
        Message(child.id, order) for child in children if child.task.role != "hook" and not child.detached
    ]


def _start(state: RunState, command: SpawnChild, event: types.ChildSpawned) -> StartRun:
    above = state.lineage
    return StartRun(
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


def _order(state: RunState, event: types.ChildTold) -> ParentOrder:
    if event.order == "abandon":
        return ParentOrder(event.order, "cancelled", f"Its parent, run {state.id!r}, was abandoned.")
    if is_recalled(state.children[event.child]):
        reason = f"Step {event.step!r} of its parent, run {state.id!r}, is being undone."
        return ParentOrder(event.order, state.undone or "compensated", reason)
    if state.children[event.child].dropped:
        reason = f"Step {event.step!r} of its parent, run {state.id!r}, has ended without its result."
        return ParentOrder(event.order, "cancelled", reason)
    return ParentOrder(event.order, "cancelled", "A run that it comes after did not complete.")


def _news(state: RunState) -> ChildUpdate:
    news = ChildUpdate(state.id, None if state.ended_us is None else state.outcome, bool(state.pivots))
    if news.status == "completed":
        last = state.steps[next(reversed(state.graph.nodes))]
        result = last.result()
        # Only a list of items has no limit of its own.
        news.too_large = last.items is not None and len(to_json(result)) > MAX_VALUE_BYTES
        news.result = None if news.too_large else result
    return news
