"""A parent's side of its children: it spawns them, hears how they stand, and tells them when to act."""

from orchestrator.errors import LimitExceeded
from orchestrator.events import types as events
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_CHILD_DEPTH, MAX_CHILDREN
from orchestrator.rules import commands, dropping, passes, undo, waits
from orchestrator.rules.basics import about, may_write, require_leave
from orchestrator.rules.keys import derive
from orchestrator.rules.state import Brood, Child, Memo, RunState, Task


def spawn(state: RunState, command: commands.Spawn, now_us: int) -> list[Payload]:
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
    return passes.call(
        task,
        command,
        events.ChildSpawned,
        child=child,
        saga=plan.saga,
        saga_version=plan.version,
        after=list(dict.fromkeys(command.after)),
        detached=command.detached,
    )


def hear(state: RunState, news: commands.Hear, now_us: int) -> list[Payload]:
    """Only what differs from what the parent knows."""
    child, heard = state.children[news.child], list[Payload]()
    task = child.task
    if task.role == "do" and not child.detached and news.past_pivot != (child.id in state.pivots):
        heard.append(about(task, events.ChildPivoted, child=child.id, passed=news.past_pivot))
    # A completion can cross in the post with the order to undo it.
    if news.status == child.status or (news.status == "completed" and undo.awaits_undo(child)):
        return heard
    if news.status is None:
        return [*heard, about(task, events.ChildReopened, child=child.id)]
    # An ended run's stream stays closed, unless a hook or another child waits on this one. An undo asks anew.
    is_needed = any(each.detached or not state.abandoned for each in child.followers)
    if state.ended_us is not None and task.role != "hook" and not is_needed:
        return heard
    ended = about(
        task,
        events.ChildEnded,
        child=child.id,
        status=news.status,
        result=news.result,
        too_large=news.too_large,
    )
    return [*heard, ended]


def on_spawned(state: RunState, event: events.ChildSpawned, at_us: int) -> Task:
    task = state.tasks[event.task]
    brood = task.brood = task.brood or Brood()
    after = [state.children[each] for each in event.after]
    unmet = [earlier for earlier in after if earlier.status != "completed"]
    level = max([brood.floor, *(earlier.level + 1 for earlier in after)])
    child = Child(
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
    passes.remember_call(task, event, Memo("child", child, event.fence))
    return task


def on_told(state: RunState, event: events.ChildTold, at_us: int) -> Task:
    child = state.children[event.child]
    del state.orders[child]
    child.gated = False
    if event.order in ("stop", "undo") and undo.is_recalled(child):
        child.status, state.awaited[child] = None, None
    elif child.dropped:
        _await_undo(state, child)
    return child.task


def on_ended(state: RunState, event: events.ChildEnded, at_us: int) -> Task:
    child = state.children[event.child]
    child.status, child.ended_version = event.status, state.version
    state.awaited.pop(child, None)
    if event.status == "completed":
        child.result, child.too_large = event.result, event.too_large
    waits.child_ended(state, child)
    if undo.is_recalled(child):
        undo.child_moved(state, child)
    elif child.dropped:
        dropping.child_undone(state, child)
    _pass_on(state, child)
    return child.task


def on_reopened(state: RunState, event: events.ChildReopened, at_us: int) -> Task:
    child = state.children[event.child]
    child.status = None
    if undo.is_recalled(child):
        state.awaited[child] = None
        undo.child_moved(state, child)
    elif child.dropped and state.ended_us is None:
        _await_undo(state, child)
    return child.task


def on_pivoted(state: RunState, event: events.ChildPivoted, at_us: int) -> Task:
    if event.passed:
        state.pivots[event.child] = None
    else:
        del state.pivots[event.child]
        undo.pivot_lifted(state, state.children[event.child])
    return state.tasks[event.task]


def _await_undo(state: RunState, child: Child) -> None:
    child.status = None
    if child.task.role != "hook":
        state.awaited[child] = None


def _pass_on(state: RunState, child: Child) -> None:
    """Those that come after a child start if it completed, and are cancelled if it did not."""
    # An undo has orders of its own for the children that it covers.
    is_undone = child.dropped or undo.is_recalled(child)
    followers = [each for each in child.followers if each.detached or not is_undone]
    child.followers = [each for each in child.followers if is_undone and not each.detached]
    for follower in followers:
        follower.unmet -= child.status == "completed"
        if follower.gated and (child.status != "completed" or not follower.unmet):
            state.orders[follower] = "undo" if follower.unmet else "start"
