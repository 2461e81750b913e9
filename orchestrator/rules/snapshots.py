"""Sums up an ended run, and makes its state again from that: enough of it for any late result."""

from itertools import zip_longest

from orchestrator.events.snapshots import ChildSummary, ClaimEnd, RunSnapshot, TaskSummary, UndoSummary
from orchestrator.rules import dropped_children
from orchestrator.rules import priority as rules_priority
from orchestrator.rules.checkpoints import checkpoints_in
from orchestrator.rules.state import ChildGroup, ChildState, Memo, PendingUndo, RunState, StepState, TaskState


def is_at_rest(state: RunState) -> bool:
    """Nothing but a late result can move it: no hook is open, and no child waits for another."""
    # Abandoning a run ends all its children but the detached ones, and those of its hooks.
    is_waited_for = any(
        not state.abandoned or child.task.role == "hook" or follower.detached
        for child in state.children.values()
        if child.status is None
        for follower in child.followers
    )
    awaits_its_turn = any(
        child.dropped
        and child.undone_after
        and child.status is None
        and dropped_children.is_looked_after(state, child)
        for child in state.children.values()
    )
    return state.ended_us is not None and not (state.open or is_waited_for or awaits_its_turn)


def take(state: RunState, last_us: int, chain: str, archive: str) -> RunSnapshot:
    """Of a run at rest. `chain` is the hash of its last event, and `last_us` that event's time."""
    assert state.ended_us is not None
    usual = _usual_ends(state)
    failed = next(
        (task.id for task in state.tasks.values() if state.error and task.error == state.error), None
    )
    return RunSnapshot(
        through=state.version,
        hash=chain,
        archive=archive,
        status=state.outcome,
        ended_us=state.ended_us,
        last_us=None if last_us == state.ended_us else last_us,
        error=state.error if failed is None else None,
        error_task=failed,
        error_step=state.error_step,
        undone=state.undone,
        stop_us=state.stop_us,
        aged_from_us=None if state.aged_from_us == state.created_us else state.aged_from_us,
        abandoned=state.abandoned,
        gated=state.gated,
        tasks=[_summary(state, task) for task in state.tasks.values()],
        unsettled=[name for name, step in state.steps.items() if step.unsettled > 0],
        listed={name: step.model for name, step in state.steps.items() if step.items is not None},
        fences=state.fences,
        claims={fence: end for fence, end in state.ended_claims.items() if end != usual[fence]},
        children=[
            ChildSummary(
                id=child.id,
                name=child.name,
                task=child.task.id,
                saga=child.saga,
                saga_version=child.saga_version,
                level=child.level,
                status=child.status,
                detached=child.detached,
            )
            for child in state.children.values()
        ],
        pivots=list(state.pivots),
        signals=list(state.signal_ids),
        payloads=list(state.signal_ids.values()),
        unconsumed=state.unconsumed,
    )


def on_snapshot(state: RunState, event: RunSnapshot, at_us: int) -> None:
    """The state is then the same whether or not the events that it sums up were read."""
    only_first_was_read, blank = state.version == 2, RunState(state.id, state.graph)
    for name in _FORGOTTEN:
        setattr(state, name, getattr(blank, name))
    state.version = event.through + 1
    state.summed_at, state.cleared_at = state.version, state.version * only_first_was_read
    state.ended_us, state.error, state.error_step = event.ended_us, event.error, event.error_step
    state.undone, state.stop_us, state.gated = event.undone, event.stop_us, event.gated
    state.abandoned, state.left_undone = event.abandoned, event.status == "abandoned"
    state.unwinding = state.undoing and not state.abandoned
    state.aged_from_us = event.aged_from_us or state.created_us
    state.told_end, state.pivots = event.status, dict.fromkeys(event.pivots)
    state.signal_ids = dict(zip_longest(event.signals, event.payloads, fillvalue=""))  # type: ignore[arg-type]
    state.unconsumed = event.unconsumed
    for summary in event.tasks:
        _restore(state, summary)
    if event.error_task is not None:
        state.error = state.tasks[event.error_task].error
    for name, step in state.steps.items():
        step.unsettled, step.clear = int(name in event.unsettled), state.unwinding
        if name in event.listed:
            step.model, step.items = event.listed[name], step.items or []
    state.fences, state.last_task = event.fences, max(state.tasks, default=0)
    state.ended_claims = _usual_ends(state) | event.claims
    for each in event.children:
        task = state.tasks[each.task]
        child = ChildState(each.id, each.name, task, each.saga, each.saga_version, each.level, 0, False, [])
        child.status, state.children[each.id], task.brood = each.status, child, task.brood or ChildGroup()
        child.detached = each.detached
        task.brood.children.append(child)


# The first event gives the other fields, or the snapshot does.
_FORGOTTEN = (
    *("deadline_us", "tasks", "steps", "open", "open_forward", "open_hooks", "arrived", "escalations"),
    *("escalated", "signals", "listeners", "buffered", "children", "awaited", "hooks"),
    *("startable", "fillable", "orders", "wakeable", "undoable", "replannable", "disputable", "held_back"),
    *("untold", "has_owned"),
)


def _usual_ends(state: RunState) -> dict[int, ClaimEnd]:
    """A task may wait any number of times, so those claims must take no room."""
    ends: dict[int, ClaimEnd] = dict.fromkeys(range(1, state.fences + 1), "paused")
    for task in state.tasks.values():
        if task.fence:
            ends[task.fence] = "completed"
    return ends


def _summary(state: RunState, task: TaskState) -> TaskSummary:
    return TaskSummary(
        task=task.id,
        step=task.node.name,
        role=task.role,
        index=task.index,
        of=task.of.id if task.of else None,
        status=task.phase,  # type: ignore[arg-type]
        owner=task.owner,
        result=task.result,
        error=task.error,
        attempts=task.attempts,
        starts=task.starts,
        fence=task.fence,
        version=task.version,
        disputed=task.disputed,
        late=task.late or {},
        undo=_undo_summary(state, task, task.debt) if task.debt else None,
        told=sorted(task.brood.told) if task.brood and task.brood.left is not None else None,
    )


def _undo_summary(state: RunState, task: TaskState, debt: PendingUndo) -> UndoSummary:
    if "undo" not in task.node.actions:
        return UndoSummary()
    return UndoSummary(
        item=state.item_of(task),
        checkpoints=checkpoints_in(task.memos or {}),
        key=task.key,
        affinity=task.affinity,
        waived=debt.waived,
        writes=checkpoints_in(debt.writes),
    )


def _restore(state: RunState, summary: TaskSummary) -> None:
    graph, role, undo = state.graph, summary.role, summary.undo
    node = (
        graph.deadline
        if role == "deadline"
        else (graph.hooks if role == "hook" else graph.nodes)[summary.step]
    )
    priority = 0 if role == "deadline" else state.priority + node.plan.priority
    task = state.tasks[summary.task] = TaskState(
        summary.task, node, node.actions[role], role, priority, summary.index
    )
    rules_priority.line_up(task, 0)
    task.phase, task.owner, task.result, task.error = (
        summary.status,
        summary.owner,
        summary.result,
        summary.error,
    )
    task.attempts, task.starts, task.fence = summary.attempts, summary.starts, summary.fence
    task.version, task.disputed, task.late = summary.version, summary.disputed, summary.late or None
    task.of = None if summary.of is None else state.tasks[summary.of]
    if undo is not None:
        task.debt, task.key, task.affinity = (
            PendingUndo([], None, waived=undo.waived),
            undo.key,
            undo.affinity,
        )
        task.memos = {name: Memo("checkpoint", value) for name, value in undo.checkpoints.items()}
        task.debt.writes = {
            name: Memo("checkpoint", value, effect="write") for name, value in undo.writes.items()
        }
    if summary.told is not None:
        task.brood = ChildGroup(left={}, told=set(summary.told))
    if role == "prepare":
        state.steps[node.name] = StepState([], preparation=task)
    elif role == "do":
        step = state.steps.get(node.name) or state.steps.setdefault(node.name, StepState([]))
        step.tasks.append(task)
        if task.index is not None:
            step.items = step.items or []
            step.items.append(undo.item if undo else None)
