"""This module lists what a run's functions have done, in order: their calls of steps, waits and commits.

The list is a tree, because a called step may call steps itself. Work that overlapped forms a group, which the
console draws side by side. A run may have tens of thousands of calls, so the console gets one page of them.
The list is built from the events, because the state of a compacted run no longer has all that it shows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, NamedTuple

from orchestrator.app.server_operations import RunAtVersion
from orchestrator.durations import micros, to_datetime
from orchestrator.events import types as events
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import Record
from orchestrator.history.task_names import name_of
from orchestrator.limits import storable
from orchestrator.rules.state import RunState, TaskState
from orchestrator.saga import codec_metadata
from orchestrator.text import json_text

PAGE = 100
# A page that is opened at one entry has this many entries before it.
_CONTEXT = 10
_PREVIEW_CHARS = 100
_QUESTION_CHARS = 200
_MAX_SOURCES = 8
_LISTED_EVENTS = {
    *("StepCalled", "ChildSpawned", "ChildEnded", "WaitStarted", "WaitEnded"),
    *("WorkCommitted", "ValuePublished"),
}
_FAILED_WAITS = "timed_out", "failed"


class CallQuery(NamedTuple):
    """A `CallQuery` picks a page of a run's calls.

    `find` keeps the calls whose name, status or arguments contain that text. `offset` is the place of the
    page's first entry. Without it, the page has the call `chosen`, or else the call behind a problem, or else
    the latest calls.
    """

    offset: int | None = None
    find: str = ""
    chosen: str | None = None


class CallPage(NamedTuple):
    """A `CallPage` has the JSON for one page of the list, and the arguments of every call by its name."""

    data: dict[str, Any]
    arguments: dict[str, dict[str, Any]]


@dataclass(slots=True, eq=False)
class _Group:
    """A `_Group` holds entries of one caller that had all begun before the first of them ended."""

    entries: "list[_Entry]" = field(default_factory=list)
    first_end: float = inf

    def note_end(self, version: int) -> None:
        self.first_end = min(self.first_end, version)


@dataclass(slots=True, eq=False)
class _Entry:
    """An `_Entry` is one thing that a function has done, or else a task whose function has done such things.

    `groups` has what the entry's own function has done.
    """

    kind: Literal["call", "child", "wait", "commit", "publish", "task"]
    record: Record
    event: Any
    task: TaskState
    parent: "_Entry | None" = None
    group: _Group = field(default_factory=_Group)
    groups: list[_Group] = field(default_factory=list)
    # The group that the next call of this entry's function joins, if nothing in that group has ended.
    open_group: _Group | None = None
    end: tuple[Record, events.WaitEnded] | None = None


class _Tree:
    """A `_Tree` sorts a run's events into entries, each under the entry of the function that caused it."""

    def __init__(self, run: RunAtVersion, after: int) -> None:
        self._state = run.state
        # By the caller's id and the name under which the caller has recorded the call.
        self.calls: dict[tuple[int, str], events.StepCalled] = {}
        self._last_attempt_ends = {each.task.id: each.end_version for each in run.attempts}
        self._top: list[_Entry] = []
        self._by_task: dict[int, _Entry] = {}
        self._children: dict[str, _Entry] = {}
        self._open_waits: dict[int, _Entry] = {}
        for record in run.records[after : run.state.version]:
            if record.type in _LISTED_EVENTS:
                self._add_event(record, decode(record))

    def entries(self) -> Iterator[_Entry]:
        """Yields the entries in order, each followed by what its own function has done."""
        pending = self._top[::-1]
        while pending:
            yield (entry := pending.pop())
            pending += reversed([each for group in entry.groups for each in group.entries])

    def _add_event(self, record: Record, event: Any) -> None:
        task = self._state.tasks[event.task]
        if isinstance(event, events.StepCalled):
            assert task.call is not None
            self._by_task[task.id] = self._add(_Entry("call", record, event, task), task.call.task)
            self.calls[task.call.task.id, event.name] = event
            if task.call.status is not None:
                ended = task.call.ended_version or self._last_attempt_ends.get(task.id, task.version)
                self._by_task[task.id].group.note_end(ended)
        elif isinstance(event, events.ChildSpawned):
            self._children[event.child] = self._add(_Entry("child", record, event, task), task)
        elif isinstance(event, events.ChildEnded):
            if entry := self._children.get(event.child):
                entry.group.note_end(record.version)
        elif isinstance(event, events.WaitEnded):
            if entry := self._open_waits.pop(task.id, None):
                entry.end = record, event
                entry.group.note_end(record.version)
        elif not isinstance(event, events.WaitStarted):
            kind: Any = "commit" if isinstance(event, events.WorkCommitted) else "publish"
            self._add(_Entry(kind, record, event, task), task)
        # A wait for all of some calls says no more than the calls themselves do.
        elif event.kind not in ("outcomes", "gather"):
            self._open_waits[task.id] = self._add(_Entry("wait", record, event, task), _waiter(task))

    def _add(self, entry: _Entry, caller: TaskState) -> _Entry:
        parent = entry.parent = self._entry_of(caller, entry.record)
        may_overlap = entry.kind in ("call", "child") or entry.task.role == "wait"
        if may_overlap and parent.open_group and entry.record.version < parent.open_group.first_end:
            entry.group = parent.open_group
        else:
            parent.groups.append(entry.group)
        if entry.kind != "publish":
            parent.open_group = entry.group if may_overlap else None
        entry.group.entries.append(entry)
        return entry

    def _entry_of(self, task: TaskState, record: Record) -> _Entry:
        """Returns the entry of a task, and makes one for a task that is no call, such as a compensation."""
        if task.id not in self._by_task:
            entry = self._by_task[task.id] = _Entry("task", record, None, task)
            if task.step_call is None:
                self._top.append(entry)
            else:
                entry.parent = self._by_task[task.step_call.own.id]
                entry.parent.groups.append(entry.group)
                entry.group.entries.append(entry)
        return self._by_task[task.id]


def call_list(run: RunAtVersion, after: int, query: CallQuery) -> CallPage | None:
    """Returns one page of a run's calls, or None for a graph whose steps have called no step.

    `after` is the version at which the run last continued as new, or 0.
    """
    state = run.state
    if not (state.graph.plan.workflow or state.calls):
        return None
    tree = _Tree(run, after)
    entries = [each for each in tree.entries() if not _is_workflow(state, each)]
    if wanted := query.find.casefold():
        entries = [each for each in entries if each.kind == "call" and wanted in _searchable(run, each)]
    offset = _first_offset(state, entries, query.chosen) if query.offset is None else query.offset
    offset = max(min(offset, len(entries) - (PAGE if query.offset is None else 1)), 0)
    page = entries[offset : offset + PAGE]
    data = {
        "total": len(entries),
        "offset": offset,
        "page_size": PAGE,
        "entries": [_place(state, each) | _content(run, tree, each) for each in page],
    }
    return CallPage(data, {each.step: each.arguments for each in tree.calls.values()})


def _is_workflow(state: RunState, entry: _Entry) -> bool:
    """Returns whether an entry is that of a workflow's own function, which the list's heading stands for."""
    return state.graph.plan.workflow and entry.parent is None and entry.task.role == "do"


def _waiter(task: TaskState) -> TaskState:
    return task.of if task.role == "wait" and task.of is not None else task


def _searchable(run: RunAtVersion, entry: _Entry) -> str:
    name = entry.task.node.name
    return f"{name} {run.status.steps[name].status} {_preview(entry.event.arguments)}".casefold()


def _first_offset(state: RunState, entries: list[_Entry], chosen: str | None) -> int:
    places = {each.task.node.name: place for place, each in enumerate(entries) if each.kind == "call"}
    escalated = [task.node.name for task, _ in state.escalations.values()]
    undoing = [task.node.name for task in state.open.values() if task.role == "undo"]
    for name in (chosen, *escalated, *undoing, state.error_step):
        if name in places:
            return places[name] - _CONTEXT
    return len(entries)


def _place(state: RunState, entry: _Entry) -> dict[str, Any]:
    """Returns where an entry is in the tree. A group has the `id` of its first entry."""
    parent = None if entry.parent is None or _is_workflow(state, entry.parent) else entry.parent
    return {
        "kind": entry.kind,
        "id": _id_of(entry),
        "parent": parent and _id_of(parent),
        "caller": parent and name_of(state.graph.plan, parent.task),
        "group": _id_of((entry.group.entries or [entry])[0]),
        "version": entry.record.version,
        "at": to_datetime(entry.record.at_us),
    }


def _id_of(entry: _Entry) -> str:
    return f"task {entry.task.id}" if entry.kind == "task" else str(entry.record.version)


def _content(run: RunAtVersion, tree: _Tree, entry: _Entry) -> dict[str, Any]:
    state, event = run.state, entry.event
    if entry.kind == "call":
        result = run.status.steps[event.step].result
        return {
            "name": event.step,
            "arguments": ", ".join(f"{name}={_preview(value)}" for name, value in event.arguments.items()),
            "result": None if result is None else _preview(result),
        }
    if entry.kind == "child":
        child = state.children[event.child]
        status = child.status or ("detached" if child.detached else "running")
        return {"name": child.id, "saga": child.saga, "status": status}
    if entry.kind == "publish":
        return {"name": event.key, "value": _preview(event.value)}
    if entry.kind == "task":
        return {"name": name_of(state.graph.plan, entry.task)}
    return _wait(tree, entry) if entry.kind == "wait" else {}


def _wait(tree: _Tree, entry: _Entry) -> dict[str, Any]:
    """Returns what a wait is for, and how it has ended. `winner` is the source that has decided it."""
    began, caller = entry.event, _waiter(entry.task).id

    def call_name(name: str) -> str:
        return tree.calls[caller, name].step

    sources = [
        *(("signal", name) for name in ([began.signal] if began.signal is not None else began.signals)),
        *(("call", call_name(name)) for name in began.calls),
        *(("run", child) for child in began.children),
        *([("run" if began.kind == "entity" else began.kind, began.topic)] if began.topic else []),
    ]
    wait = {
        "wait": began.kind,
        "name": began.name,
        "question": began.question and storable(began.question.text, _QUESTION_CHARS),
        "sources": sources[:_MAX_SOURCES],
        "more_sources": max(len(sources) - _MAX_SOURCES, 0),
        "seconds": began.seconds,
        "until": None if began.seconds is None else to_datetime(entry.record.at_us + micros(began.seconds)),
    }
    if entry.end is None:
        is_open = entry.task.wait is not None and entry.task.wait.name == began.name
        return wait | {"status": "waiting" if is_open else "cancelled"}
    record, ended = entry.end
    return wait | {
        "status": ended.outcome.replace("_", " ") if ended.outcome in _FAILED_WAITS else "completed",
        "winner": ended.signal or ended.child or (ended.call and call_name(ended.call)),
        "answer": ended.answer and {"by": ended.answer.by, "value": _preview(ended.answer.value)},
        "took": (record.at_us - entry.record.at_us) / 1e6,
    }


def _preview(value: Any) -> str:
    return json_text(codec_metadata.remove(value), _PREVIEW_CHARS, indent=None)
