"""This module decides which chunks a task adds to its run's output streams, and which it retracts.

A function that runs again writes its chunks again. Each is compared with the one that an earlier pass wrote
in its place. An equal chunk is dropped, and a different one replaces the earlier chunks from there on.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from orchestrator.events import types as events
from orchestrator.events.types import Failure, Payload
from orchestrator.limits import MAX_STREAM_BYTES, MAX_STREAM_CHUNKS, MAX_STREAMS
from orchestrator.rules import failures
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.seeds_and_hashes import same_value
from orchestrator.rules.state import RunState, TaskState, WrittenChunks
from orchestrator.rules.tasks import is_from_holder, require_claim, task_event
from orchestrator.rules.unsettled_output import unsettled_chunks


@dataclass(slots=True)
class WriteChunks(Command):
    """This command writes chunks to the output stream `name`. Sending it again changes nothing."""

    task: int
    fence: int
    name: str
    values: list[Any]
    # How many chunks this pass has written before these, or None to put them after all that are stored.
    offset: int | None = None
    # The name of the checkpoint whose function has written them. Each checkpoint has its own count.
    within: str = ""
    # Any stored chunks after these are retracted.
    is_last: bool = False


@decides(WriteChunks)
def _write(state: RunState, command: WriteChunks, now_us: int) -> list[Payload]:
    task, name, within = state.tasks[command.task], command.name, command.within
    require_claim(state, task, command.fence, now_us)
    if command.values and within and within in (task.calls or ()):
        return []
    values, decided = command.values, []
    written = task.chunks.get(within, {}).get(name) if task.chunks else None
    if written is not None and command.offset is not None and command.offset < len(written.values):
        same = _common_length(written.values[command.offset : command.offset + len(values)], values)
        values, kept = values[same:], command.offset + same
        if kept < len(written.values) and (values or command.is_last):
            decided.append(_retraction(task, within, name, kept))
    if not values:
        return decided
    count, size = state.streams.get(name, (0, 0))
    problem = limit_passed(state.id, name, count + len(values), size + size_of(values))
    if not count and len(state.streams) >= MAX_STREAMS:
        problem = f"Run {state.id!r} has {MAX_STREAMS} streams, which is the limit, and {name!r} is another."
    if problem is not None:
        error = Failure(type="LimitExceeded", message=problem)
        return failures.fail_attempt(state, task, error, "other", revoked=True)
    new = task_event(task, events.ChunksWritten, fence=command.fence, name=name, within=within, values=values)
    return [*decided, new]


def size_of(values: Sequence[Any]) -> int:
    """Returns the bytes that these chunks take as JSON."""
    return len(to_json(values)) - len(values) - 1


def limit_passed(run_id: str, name: str, count: int, size: int) -> str | None:
    """Returns the error's message if a stream of this many chunks and bytes is too long, and else None."""
    if count <= MAX_STREAM_CHUNKS and size <= MAX_STREAM_BYTES:
        return None
    return (
        f"Stream {name!r} of run {run_id!r} is past its limit of {MAX_STREAM_CHUNKS:,} chunks or "
        f"{MAX_STREAM_BYTES:,} bytes. Use another stream, a child run or ctx.continue_as_new."
    )


def _common_length(stored: Sequence[Any], values: Sequence[Any]) -> int:
    pairs = enumerate(zip(stored, values, strict=False))
    return next((index for index, pair in pairs if not same_value(*pair)), len(stored))


@evolves(
    events.ChunksWritten, valid_if=lambda state, event: is_from_holder(state, event) and bool(event.values)
)
def _on_written(state: RunState, event: events.ChunksWritten, at_us: int) -> None:
    """Returns no task, since nothing in the task's row changes."""
    task = state.tasks[event.task]
    task.chunks = task.chunks or {}
    streams = task.chunks.setdefault(event.within, {})
    written = streams.get(event.name) or streams.setdefault(event.name, WrittenChunks())
    written.events.append((len(written.values), state.version))
    written.values += event.values
    if not event.within and state.is_workflow(task):
        written.settled = len(written.values)
    count, size = state.streams.get(event.name, (0, 0))
    state.streams[event.name] = count + len(event.values), size + size_of(event.values)


def retract_unsettled(state: RunState) -> list[Payload]:
    """Returns the events that retract the chunks of the attempts that have just failed."""
    return [_retraction(task, *each) for task in state.tasks_to_retract for each in unsettled_chunks(task)]


def _retraction(task: TaskState, within: str, name: str, kept: int) -> Payload:
    """Returns the event that retracts what a task has written to a stream after its first `kept` chunks."""
    written = (task.chunks or {})[within][name]
    first, version = written.events[bisect_right(written.events, kept, key=lambda each: each[0]) - 1]
    place = {"count": len(written.values) - kept, "since": version, "offset": kept - first}
    return task_event(task, events.ChunksRetracted, name=name, within=within, **place)


def _can_retract(state: RunState, event: events.ChunksRetracted) -> bool:
    task = state.tasks[event.task]
    kept = len((task.chunks or {})[event.within][event.name].values) - event.count
    return event.count > 0 and kept >= 0 and event == _retraction(task, event.within, event.name, kept)


@evolves(events.ChunksRetracted, valid_if=_can_retract)
def _on_retracted(state: RunState, event: events.ChunksRetracted, at_us: int) -> None:
    task = state.tasks[event.task]
    written = (task.chunks or {})[event.within][event.name]
    del written.values[-event.count :]
    written.settled = min(written.settled, kept := len(written.values))
    written.events = [each for each in written.events if each[0] < kept]
    if not any(unsettled_chunks(task)):
        state.tasks_to_retract.pop(task, None)
        if task.phase == "completed":
            task.chunks = None
