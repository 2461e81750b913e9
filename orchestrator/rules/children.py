"""This module holds the rules between a parent run and its child runs.

A parent starts its children and sends them orders, and each child reports its status back. These messages are
commands, which the engine delivers in the same transaction as the events that caused them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic_core import to_json

from orchestrator.errors import LimitExceeded
from orchestrator.events import types as events
from orchestrator.events.types import Amounts, ChildOrder, Failure, Lineage, Outcome, Payload, UndoOutcome
from orchestrator.limits import MAX_CHILD_DEPTH, MAX_CHILDREN, MAX_VALUE_BYTES
from orchestrator.rules import checkpoints, outcomes, undo, unneeded_work, waits
from orchestrator.rules.budgets import AddDescendantSpending
from orchestrator.rules.checkpoints import NO_TRACE, CallTrace
from orchestrator.rules.graph import Graph
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.questions import ReportQuestion, comes_from_hook
from orchestrator.rules.run import StartRun, start_undo
from orchestrator.rules.seeds_and_hashes import derive
from orchestrator.rules.state import ChildState, RecordedCall, RunState, StartedGroup, TaskState
from orchestrator.rules.tasks import is_from_holder, require_may_begin_work, task_event

# Starting a child


@dataclass(slots=True)
class SpawnChild(Command):
    """This command starts a child run from a step.

    The child starts once the child runs in `after` have completed. If the child is `detached`, its parent
    neither waits for it nor undoes it.
    """

    task: int
    fence: int
    name: str
    graph: Graph
    input: Any
    after: Sequence[str] = ()
    trace: CallTrace = NO_TRACE
    detached: bool = False
    budget: Amounts | None = None


@decides(SpawnChild)
def _spawn(state: RunState, command: SpawnChild, now_us: int) -> list[Payload]:
    task, name, lineage = state.tasks[command.task], command.name, state.lineage
    if not checkpoints.is_new_call(state, task, command, now_us):
        return []
    require_may_begin_work(state, task, command.fence, now_us)
    if lineage is not None and lineage.depth >= MAX_CHILD_DEPTH:
        raise LimitExceeded(
            f"Child {name!r} would be past the limit on depth, {MAX_CHILD_DEPTH} generations."
        )
    if len(state.children) >= MAX_CHILDREN:
        raise LimitExceeded(f"Run {state.id!r} has {MAX_CHILDREN:,} children, which is the limit.")
    # The id is readable and of bounded length. Its random part keeps it apart from ids that users choose.
    unique = derive(state.seed, f"child:{command.fence}:{name}")[:8].hex()
    return checkpoints.call_events(
        task,
        command,
        events.ChildSpawned,
        child=f"{(lineage.root if lineage else state.id)[:200]}/{name[:100]}-{unique}",
        saga=command.graph.plan.saga,
        saga_version=command.graph.plan.version,
        after=list(dict.fromkeys(command.after)),
        detached=command.detached,
    )


@evolves(events.ChildSpawned, valid_if=is_from_holder)
def _on_spawned(state: RunState, event: events.ChildSpawned, at_us: int) -> TaskState:
    task = state.tasks[event.task]
    group = task.started = task.started or StartedGroup()
    after = [state.children[each] for each in event.after]
    unmet = [earlier for earlier in after if earlier.status != "completed"]
    child = state.children[event.child] = ChildState(
        id=event.child,
        name=event.name,
        task=task,
        saga=event.saga,
        saga_version=event.saga_version,
        level=max([group.min_level, *(earlier.level + 1 for earlier in after)]),
        unmet_dependencies=len(unmet),
        gated=bool(unmet),
        after=after,
        detached=event.detached,
    )
    group.members.append(child)
    group.max_level = max(group.max_level, child.level)
    if task.purpose != "hook" and not child.detached:
        state.awaited_children[child] = None
    for earlier in unmet:
        earlier.followers.append(child)
        if earlier.status is not None:
            state.orders_to_send[child] = "undo"
    checkpoints.record_call_event(task, event, RecordedCall("child", child, event.fence))
    return task


def _is_own_child(state: RunState, event: Any) -> bool:
    """Returns whether the child run that an imported event names was started by the event's task."""
    return state.children[event.child].task is state.tasks[event.task]


# Orders from a parent to its child


def send_orders(state: RunState) -> list[Payload]:
    """Returns a `ChildTold` event for each order to a child run, such as to stop, that is not sent yet."""
    orders = state.orders_to_send.items()
    return [task_event(child.task, events.ChildTold, child=child.id, order=order) for child, order in orders]


@evolves(events.ChildTold, valid_if=_is_own_child)
def _on_told(state: RunState, event: events.ChildTold, at_us: int) -> TaskState:
    child = state.children[event.child]
    del state.orders_to_send[child]
    child.gated = False
    if event.order in ("stop", "undo") and undo.is_being_undone(child):
        child.status, state.awaited_children[child] = None, None
    elif child.dropped:
        _await_dropped(state, child)
    return child.task


def _await_dropped(state: RunState, child: ChildState) -> None:
    """Treats a child run whose result went unused as still open, until it reports the end of its undo."""
    child.status = None
    if child.task.purpose != "hook":
        state.awaited_children[child] = None


@dataclass(slots=True)
class ParentOrder(Command):
    """This command tells a child run to start, to stop going forward, to undo itself, or to be abandoned."""

    order: ChildOrder
    # The status that the child ends with if the order undoes it.
    outcome: UndoOutcome
    reason: str


@decides(ParentOrder)
def _follow_order(state: RunState, command: ParentOrder, now_us: int) -> list[Payload]:
    if command.order == "start":
        return [events.RunReleased()] if state.gated and not state.undoing else []
    if command.order == "abandon":
        return [events.RunAbandoned(reason=command.reason)] if state.ended_us is None else []
    if state.undoing:
        may_compensate = command.order == "undo" and state.gated and not state.abandoned
        return [events.RunReleased()] if may_compensate else []
    if state.pivots or state.abandoned:
        return []
    error = Failure(type="Cancelled", message=command.reason)
    started = events.UndoStarted(outcome=command.outcome, error=error, gated=command.order == "stop")
    return [*([] if state.ended_us is None else [events.RunReopened()]), *start_undo(state, started)]


# Updates from a child to its parent


@dataclass(slots=True)
class ChildUpdate(Command):
    """This command tells a parent run the status of a child run, which is None until the child ends."""

    child: str
    status: Outcome | None
    past_pivot: bool
    result: Any = None
    too_large: bool = False


@decides(ChildUpdate)
def _record_update(state: RunState, update: ChildUpdate, now_us: int) -> list[Payload]:
    """Records a child run's reported status, but only where it differs from what the parent knows."""
    # A run that has continued as new no longer knows its earlier children.
    if (child := state.children.get(update.child)) is None:
        return []
    task, changes = child.task, list[Payload]()
    is_left_alone = child.detached or undo.is_final(state, child)
    if task.purpose == "forward" and not is_left_alone and update.past_pivot != (child.id in state.pivots):
        changes.append(task_event(task, events.ChildPivoted, child=child.id, passed=update.past_pivot))
    # A child may report its completion just before it receives the order to undo itself.
    if (
        update.status == child.status
        or undo.is_final(state, child)
        or (update.status == "completed" and undo.awaits_undo(child))
    ):
        return changes
    if update.status is None:
        return [*changes, task_event(task, events.ChildReopened, child=child.id)]
    # An ended parent records a child's end only if a hook or another child depends on it. If the parent is
    # undone later, its order makes the child report again.
    has_followers = any(each.detached or not state.abandoned for each in child.followers)
    if state.ended_us is not None and task.purpose != "hook" and not has_followers:
        return changes
    ended = task_event(
        task,
        events.ChildEnded,
        child=child.id,
        status=update.status,
        result=update.result,
        too_large=update.too_large,
    )
    return [*changes, ended]


@evolves(events.ChildEnded, valid_if=_is_own_child)
def _on_ended(state: RunState, event: events.ChildEnded, at_us: int) -> TaskState:
    child = state.children[event.child]
    child.status, child.ended_version = event.status, state.version
    state.awaited_children.pop(child, None)
    if event.status == "completed":
        child.result, child.too_large = event.result, event.too_large
    outcomes.wake_waiters(state, child)
    if undo.is_being_undone(child):
        undo.child_status_changed(state, child)
    elif child.dropped:
        unneeded_work.child_undone(state, child)
    _start_or_cancel_followers(state, child)
    return child.task


def _start_or_cancel_followers(state: RunState, child: ChildState) -> None:
    """Starts the child runs that depend on an ended child if it completed, and otherwise cancels them."""
    # An undo sends its own orders to the children that it covers.
    is_undone = child.dropped or undo.is_being_undone(child)
    followers = [each for each in child.followers if each.detached or not is_undone]
    child.followers = [each for each in child.followers if is_undone and not each.detached]
    for follower in followers:
        follower.unmet_dependencies -= child.status == "completed"
        if follower.gated and (child.status != "completed" or not follower.unmet_dependencies):
            state.orders_to_send[follower] = "undo" if follower.unmet_dependencies else "start"


@evolves(events.ChildReopened, valid_if=_is_own_child)
def _on_reopened(state: RunState, event: events.ChildReopened, at_us: int) -> TaskState:
    child = state.children[event.child]
    child.status = None
    if undo.is_being_undone(child):
        state.awaited_children[child] = None
        undo.child_status_changed(state, child)
    elif child.dropped and state.ended_us is None:
        _await_dropped(state, child)
    return child.task


@evolves(events.ChildPivoted, valid_if=_is_own_child)
def _on_pivoted(state: RunState, event: events.ChildPivoted, at_us: int) -> TaskState:
    if event.passed:
        state.pivots[event.child] = None
    else:
        del state.pivots[event.child]
        undo.child_pivot_lifted(state, state.children[event.child])
    return state.tasks[event.task]


# The messages that the engine delivers


class Message(NamedTuple):
    """A message is a command that one run sends to its parent or a child. The receiver never refuses it."""

    run: str
    command: Command
    # The child's graph, if the command starts a child.
    graph: Graph | None = None


def messages_for_relatives(
    state: RunState, command: Command, appended: Sequence[Payload], was_past_pivot: bool
) -> list[Message]:
    """Returns the messages that a run must send to its parent and children after it has executed a command.

    `appended` has the events that the command led to. `was_past_pivot` says whether, before the command, the
    run had passed a pivot step, which cannot be undone.
    """
    messages, update_parent = [], type(command) is ParentOrder or was_past_pivot != bool(state.pivots)
    for version, event in enumerate(appended, state.version - len(appended) + 1):
        if type(event) is events.ChildSpawned and type(command) is SpawnChild:
            messages.append(Message(event.child, _start_command(state, command, event), command.graph))
        elif type(event) is events.ChildTold:
            messages.append(Message(event.child, _order_command(state, event)))
        elif type(event) in (events.RunEnded, events.RunReopened):
            update_parent = True
        elif state.lineage and type(event) is events.Spent and not event.refused:
            messages.append(Message(state.lineage.parent, AddDescendantSpending(state.id, event.amounts)))
        elif state.lineage and type(event) is events.DescendantSpent:
            messages.append(Message(state.lineage.parent, AddDescendantSpending(event.run, event.amounts)))
        elif state.lineage and type(event) is events.WaitStarted and _needs_hook_above(state, event):
            messages.append(Message(state.lineage.parent, ReportQuestion(state.id, state.id, version)))
        elif type(event) is events.RunAbandoned:
            messages += _forward_abandon(state, [each for each in state.children.values() if each.status])
    if type(command) is ParentOrder and command.order == "abandon" and not (appended or state.abandoned):
        messages += _forward_abandon(state, state.children.values())
    if (
        type(command) is ReportQuestion
        and state.lineage
        and not (appended or comes_from_hook(state, command))
    ):
        messages.append(Message(state.lineage.parent, replace(command, child=state.id)))
    if update_parent and state.lineage is not None:
        messages.append(Message(state.lineage.parent, _update_command(state)))
    return messages


def _needs_hook_above(state: RunState, event: events.WaitStarted) -> bool:
    """Returns whether this wait is a question that only the `on_question` of a run above can report."""
    if event.question is None or "on_question" in state.graph.hooks:
        return False
    return waits.caller_of(state.tasks[event.task]).purpose != "hook"


def _forward_abandon(state: RunState, children: Iterable[ChildState]) -> list[Message]:
    """Returns the orders that abandon these child runs, except detached children and those of hooks.

    A child that has already ended stays as it is, and only passes the order on to its own children.
    """
    order = ParentOrder("abandon", "cancelled", f"A run above run {state.id!r} was abandoned.")
    return [
        Message(child.id, order) for child in children if child.task.purpose != "hook" and not child.detached
    ]


def _start_command(state: RunState, command: SpawnChild, event: events.ChildSpawned) -> StartRun:
    root, depth = (state.lineage.root, state.lineage.depth) if state.lineage else (state.id, 0)
    after = [(state.children[each].name, each) for each in event.after]
    return StartRun(
        saga=event.saga,
        seed=derive(state.seed, f"seed:{event.child}")[:16].hex(),
        input=command.input,
        labels=state.labels,
        priority=state.tasks[event.task].priority,
        lineage=Lineage(
            parent=state.id, root=root, depth=depth + 1, after=after, has_budget=state.has_budget
        ),
        budget=command.budget,
        gated=state.children[event.child].unmet_dependencies > 0,
        trace=state.trace,
    )


def _order_command(state: RunState, event: events.ChildTold) -> ParentOrder:
    if event.order == "abandon":
        return ParentOrder(event.order, "cancelled", f"Its parent, run {state.id!r}, was abandoned.")
    if undo.is_being_undone(state.children[event.child]):
        child = state.children[event.child]
        what = "Step" if child.task.started and child.batch is child.task.started.batch else "A scope in step"
        reason = f"{what} {event.step!r} of its parent, run {state.id!r}, is being undone."
        return ParentOrder(event.order, state.undo_outcome or "compensated", reason)
    if state.children[event.child].dropped:
        reason = f"Step {event.step!r} of its parent, run {state.id!r}, has ended without its result."
        return ParentOrder(event.order, "cancelled", reason)
    return ParentOrder(event.order, "cancelled", "A run that it comes after did not complete.")


def _update_command(state: RunState) -> ChildUpdate:
    update = ChildUpdate(state.id, None if state.ended_us is None else state.outcome, bool(state.pivots))
    if update.status == "completed":
        last_step = state.steps[next(reversed(state.graph.nodes))]
        result = last_step.result()
        # Each task's result has been checked against the limit, but a list of items' results has not.
        update.too_large = last_step.items is not None and len(to_json(result)) > MAX_VALUE_BYTES
        update.result = None if update.too_large else result
    return update
