"""This module makes the snapshot that replaces an ended run's archived events, and restores a state from it.

The restored state is enough to show the run, and to handle a result from a worker that had lost its claim. It
is not enough to undo the whole run.
"""

from itertools import zip_longest

from orchestrator.events.plan import StepPlan
from orchestrator.events.snapshots import (
    CallSummary,
    ChildSummary,
    ClaimEnd,
    RunSnapshot,
    TaskSummary,
    UndoSummary,
)
from orchestrator.rules.checkpoints import checkpoints_in
from orchestrator.rules.escalations import MAX_KEPT_DECISIONS
from orchestrator.rules.handler_registry import evolves
from orchestrator.rules.state import (
    CallState,
    ChildState,
    PendingUndo,
    RecordedCall,
    RemainingTasks,
    RunState,
    StartedGroup,
    StepState,
    TaskState,
    UndoBatch,
)
from orchestrator.rules.tasks import purpose_of, set_rank
from orchestrator.rules.unneeded_work import still_takes_orders


def can_snapshot(state: RunState) -> bool:
    """Returns whether a run is finished enough for a snapshot to replace its events.

    The run must have ended, with no unfinished hook and no child run that waits for another child. Such a run
    can change only if a worker that had lost its claim still reports a result.
    """
    open_children = [child for child in state.children.values() if child.status is None]
    # Abandoning a run ends all its children, except detached children and the children of hooks.
    has_start_to_order = any(
        still_takes_orders(state, child) or follower.detached
        for child in open_children
        for follower in child.followers
    )
    has_undo_to_order = any(
        child.dropped and child.followers_to_undo and still_takes_orders(state, child)
        for child in open_children
    )
    return state.ended_us is not None and not (state.open or has_start_to_order or has_undo_to_order)


def take_snapshot(state: RunState, last_us: int, last_hash: str, archive: str) -> RunSnapshot:
    """Returns the snapshot that replaces an ended run's events when they move to the archive.

    `can_snapshot` must be true of the run. `last_us` and `last_hash` are the time and hash of the run's last
    event. `archive` names the archive file.
    """
    assert state.ended_us is not None
    default_ends, plans = _default_claim_ends(state), dict[str, StepPlan]()
    failed = next(
        (task.id for task in state.tasks.values() if state.error and task.error == state.error), None
    )
    return RunSnapshot(
        through=state.version,
        hash=last_hash,
        archive=archive,
        status=state.outcome,
        ended_us=state.ended_us,
        last_us=None if last_us == state.ended_us else last_us,
        error=state.error if failed is None else None,
        error_task=failed,
        error_step=state.error_step,
        undone=state.undo_outcome,
        stop_us=state.stop_us,
        aged_from_us=None if state.aged_from_us == state.created_us else state.aged_from_us,
        abandoned=state.abandoned,
        gated=state.gated,
        tasks=[_summarise_task(state, task, plans) for task in state.tasks.values()],
        unsettled=[name for name, step in state.steps.items() if step.unsettled > 0],
        listed={name: step.model for name, step in state.steps.items() if step.items is not None},
        fences=state.fences,
        claims={fence: end for fence, end in state.ended_claims.items() if end != default_ends[fence]},
        children=[_summarise_child(child) for child in state.children.values()],
        pivots=list(state.pivots),
        signals=list(state.signal_ids),
        payloads=list(state.signal_ids.values()),
        unconsumed=state.unconsumed,
        input=[state.input] if state.has_new_input else [],
        labels=state.labels if state.has_new_labels else None,
        published=state.published,
        spent=state.spent,
        reported_decisions=list(state.reported_decisions[-MAX_KEPT_DECISIONS:]),
    )


def _default_claim_ends(state: RunState) -> dict[int, ClaimEnd]:
    """Returns how each claim of a run is assumed to have ended, so that a snapshot lists only exceptions.

    A task's last claim is assumed to have completed it, and every other claim to have ended with a wait. A
    task may wait any number of times, so listing those claims would leave the snapshot's size unbounded.
    """
    ends: dict[int, ClaimEnd] = dict.fromkeys(range(1, state.fences + 1), "paused")
    for task in state.tasks.values():
        if task.fence:
            ends[task.fence] = "completed"
    return ends


def _summarise_task(state: RunState, task: TaskState, plans: dict[str, StepPlan]) -> TaskSummary:
    batch = task.started and task.started.batch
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
        late=task.late_results or {},
        undo=_summarise_undo(state, task, task.pending_undo) if task.pending_undo else None,
        told=sorted(batch.levels_begun) if batch else None,
        call=_summarise_call(task.call, plans) if task.call else None,
        pin=task.pin,
        committed=bool(task.pending_undo and task.pending_undo.is_final),
    )


def _summarise_call(call: CallState, plans: dict[str, StepPlan]) -> CallSummary:
    """Summarises a call. `plans` has each step's settings as of the previous call, and is updated."""
    node = call.own.node
    is_same, plans[node.plan.name] = plans.get(node.plan.name) == node.plan, node.plan
    return CallSummary(
        caller=call.task.id,
        name=call.name,
        function=None if node.name == node.plan.name else node.plan.name,
        plan=None if is_same else node.plan,
        level=call.level,
        arguments=call.arguments if call.own.pending_undo and "undo" in node.actions else {},
    )


def _summarise_undo(state: RunState, task: TaskState, pending: PendingUndo) -> UndoSummary:
    if "undo" not in task.node.actions:
        return UndoSummary()
    return UndoSummary(
        item=state.item_of(task),
        checkpoints=checkpoints_in(task.calls or {}),
        key=task.key,
        affinity=task.affinity,
        waived=pending.waived,
        writes=checkpoints_in(pending.writes),
    )


def _summarise_child(child: ChildState) -> ChildSummary:
    group = child.task.started
    return ChildSummary(
        id=child.id,
        name=child.name,
        task=child.task.id,
        saga=child.saga,
        saga_version=child.saga_version,
        level=child.level,
        status=child.status,
        detached=child.detached,
        committed=bool(group and group.batch and not (child.batch or child.detached)),
    )


def _is_plausible(state: RunState, event: RunSnapshot) -> bool:
    has_read_all_events = event.through == state.version
    return event.fences <= event.through and (can_snapshot(state) or not has_read_all_events)


@evolves(RunSnapshot, valid_if=_is_plausible)
def _on_snapshot(state: RunState, event: RunSnapshot, at_us: int) -> None:
    """Restores a run's state from a snapshot, whether or not the events that it summarises were read."""
    only_first_was_read = state.version == 2
    state.reset(keep=())
    if event.input:
        state.input, state.has_new_input = event.input[0], True
    if event.labels is not None:
        state.labels, state.has_new_labels = event.labels, True
    state.published, state.spent = event.published, event.spent
    state.reported_decisions = event.reported_decisions
    state.version = state.snapshot_version = event.through + 1
    state.compacted_version = state.version if only_first_was_read else 0
    state.ended_us, state.error, state.error_step = event.ended_us, event.error, event.error_step
    state.undo_outcome, state.stop_us, state.gated = event.undone, event.stop_us, event.gated
    state.abandoned, state.undo_incomplete = event.abandoned, event.status == "abandoned"
    state.forward_stopped = state.undoing and not state.abandoned
    state.aged_from_us = event.aged_from_us or state.created_us
    state.reported_outcome, state.pivots = event.status, dict.fromkeys(event.pivots)
    state.signal_ids = dict(zip_longest(event.signals, event.payloads, fillvalue=""))  # type: ignore[arg-type]
    state.unconsumed = event.unconsumed
    # A call that was kept when the run continued as new is older than its caller, which must come first.
    adopters = {each.call.caller for each in event.tasks if each.call and each.call.caller > each.task}
    for summary in sorted(event.tasks, key=lambda each: each.task not in adopters):
        _restore_task(state, summary)
    if event.input:
        state.tasks = RemainingTasks((each.task, state.tasks[each.task]) for each in event.tasks)
    if event.error_task is not None:
        state.error = state.tasks[event.error_task].error
    for name, step in state.steps.items():
        step.unsettled, step.is_undone = int(name in event.unsettled), state.forward_stopped
        if name in event.listed:
            step.model, step.items = event.listed[name], step.items or []
    state.fences, state.last_task = event.fences, max(state.tasks, default=0)
    state.ended_claims = _default_claim_ends(state) | event.claims
    for child in event.children:
        _restore_child(state, child)


def _restore_task(state: RunState, summary: TaskSummary) -> None:
    graph, role, undo = state.graph, summary.role, summary.undo
    of, call = None if summary.of is None else state.tasks[summary.of], summary.call
    if call is not None:
        function = call.function or summary.step
        node = graph.call_node(summary.step, call.plan or state.called[function][0])
        state.called[function] = node.plan, 0
    elif role == "deadline":
        node = graph.deadline
    else:
        node = of.node if of else (graph.hooks if role == "hook" else graph.nodes)[summary.step]
    task = state.tasks[summary.task] = TaskState(
        summary.task,
        node,
        (of.action if of else node.actions["do"]) if role == "wait" else node.actions[role],
        role,
        0 if role == "deadline" else state.priority + node.plan.priority,
        purpose=state.tasks[call.caller].purpose if call else purpose_of(role, of),
        index=summary.index,
        phase=summary.status,
        owner=summary.owner,
        result=summary.result,
        error=summary.error,
        attempts=summary.attempts,
        starts=summary.starts,
        fence=summary.fence,
        version=summary.version,
        disputed=summary.disputed,
        late_results=summary.late or None,
    )
    set_rank(task, 0)
    task.of, task.pin = of, summary.pin
    if undo is not None:
        writes = {
            name: RecordedCall("checkpoint", value, effect="write") for name, value in undo.writes.items()
        }
        task.pending_undo = PendingUndo(
            [], None, is_final=summary.committed, waived=undo.waived, writes=writes
        )
        task.key, task.affinity = undo.key, undo.affinity
        task.calls = {name: RecordedCall("checkpoint", value) for name, value in undo.checkpoints.items()}
    if summary.told is not None:
        task.started = StartedGroup(batch=UndoBatch(levels_begun=set(summary.told)))
    if call is not None:
        _restore_call(state, task, call)
    if role == "prepare":
        state.steps[node.name] = StepState([], preparation=task)
    elif role == "do":
        step = state.steps.get(node.name) or state.steps.setdefault(node.name, StepState([]))
        step.tasks.append(task)
        if task.index is not None:
            step.items = step.items or []
            step.items.append(undo.item if undo else None)


def _restore_call(state: RunState, task: TaskState, summary: CallSummary) -> None:
    caller = state.tasks[summary.caller]
    group = caller.started = caller.started or StartedGroup()
    task.call = CallState(
        name=summary.name,
        task=caller,
        level=summary.level,
        status="compensated" if task.pending_undo else "completed",
        batch=group.batch if task.pending_undo else None,
        own=task,
        arguments=summary.arguments,
        has_turn=group.batch is None,
    )
    group.members.append(task.call)
    state.calls += 1


def _restore_child(state: RunState, summary: ChildSummary) -> None:
    task = state.tasks[summary.task]
    child = state.children[summary.id] = ChildState(
        id=summary.id,
        name=summary.name,
        task=task,
        saga=summary.saga,
        saga_version=summary.saga_version,
        level=summary.level,
        unmet_dependencies=0,
        gated=False,
        after=[],
        status=summary.status,
        detached=summary.detached,
    )
    group = task.started = task.started or StartedGroup()
    group.members.append(child)
    child.batch = None if summary.detached or summary.committed else group.batch
