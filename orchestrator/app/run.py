"""This module defines `Run`, the handle on one run, and how it sends commands and waits for the run's end."""

import builtins
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, Generic, overload

from typing_extensions import TypeVar

from orchestrator import current_attempt
from orchestrator.app import start
from orchestrator.app.argument_checks import event_filter, name_or_none, point
from orchestrator.app.runtime import Runtime
from orchestrator.app.streams import ChunkIterator, StreamReader, create_link
from orchestrator.async_wrappers import Waiting, await_on, awaitable, block_on, polling
from orchestrator.durations import Duration, timeout_or_none
from orchestrator.engine.external_transaction import ExternalTransaction
from orchestrator.engine.run_stream import Stream
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX, Event
from orchestrator.history import replay
from orchestrator.history.brief import brief
from orchestrator.history.explain import Explanation, RunAnalysis
from orchestrator.history.replay import Change, Frame
from orchestrator.limits import MAX_COUNT, check_expected_version, check_int, check_name, check_text
from orchestrator.queries import runs
from orchestrator.queries.chunks import Chunk
from orchestrator.queries.run_search import no_such_run
from orchestrator.queries.run_status import RunStatus, step_with_result
from orchestrator.queries.runs import BriefStatus
from orchestrator.queries.saga_plans import Plans
from orchestrator.read_timeouts import Timeout
from orchestrator.rules import lanes, state_machine
from orchestrator.rules.run import CancelRun
from orchestrator.rules.signals import SignalRun
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.saga import codec_metadata
from orchestrator.saga.codec import ANY_JSON, Codec, codec_of, encode_untyped
from orchestrator.saga.compiler import Program
from orchestrator.saga.function_types import Out
from orchestrator.saga.mermaid import flowchart
from orchestrator.saga.step import Step, name_of
from orchestrator.store import log, orm_session
from orchestrator.store.connection import Connection
from orchestrator.store.orm_session import AnySession

T = TypeVar("T")

# The events that `despite_progress` does not ignore: each records an operator's action on a run, or
# changes which actions are possible.
SIGNIFICANT_EVENTS = sorted(
    {"EscalationResolved"}
    | state_machine.WHOLE_RUN_EVENTS
    - {"RunStarted", "RunReleased", "RunQueued", "RunReopened", "RunContinued", "SignalKept"}
    - {"DescendantSpent", "DescendantAsked", "DecisionEscalationReported"}
)


class Run(Generic[Out]):
    """A `Run` is a handle on one run, with which you wait for the run, act on it and read its history.

    The handle holds only the run's `id`, so every method reads the database again. The methods that read the
    history do not need the saga's code. To a type checker, `Run[Receipt]` is a run whose result is a
    `Receipt`.
    """

    __slots__ = ("_runtime", "_stream", "id")

    def __init__(self, runtime: Runtime, id: str) -> None:
        self.id = id
        self._runtime = runtime
        self._stream = RUN_PREFIX + id

    def __repr__(self) -> str:
        return f"Run({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    # Status and result

    def status(self) -> RunStatus:
        """Returns the run's current status."""
        return _read_status(self._runtime, self._stream)

    def wait(self, timeout: Duration | None = None) -> RunStatus:
        """Blocks until the run ends, and returns its final status. Raises `TimeoutError` after `timeout`.

        This method executes no steps, so a worker must be running. A run that is waiting for an operator has
        not ended.
        """
        return block_on(_wait_until(self._runtime, self._stream, _has_ended, timeout))

    async def await_end(self, timeout: Duration | None = None) -> RunStatus:
        """Waits until the run ends, and returns its final status. This is the async form of `wait`."""
        return await await_on(_wait_until(self._runtime, self._stream, _has_ended, timeout))

    @overload
    def result(self, timeout: Duration | None = None, *, of: Step[T]) -> T: ...
    @overload
    def result(self, timeout: Duration | None = None, *, of: None = None) -> Out: ...
    @overload
    def result(self, timeout: Duration | None = None, *, of: str | None) -> Any: ...
    def result(self, timeout: Duration | None = None, *, of: Step[Any] | str | None = None) -> Any:
        """Blocks until the run completes, and returns its result, or else the result of the step `of`.

        A run's result is what its workflow returned, or the result of the last step of its graph. For a step
        that was called more than once, `of` means the first call, and "charge#2" the second. The result is
        decoded as the function's return type if this application has the saga, and is plain JSON otherwise.
        Raises `RunFailed` if the run cannot complete, and `TimeoutError` after `timeout`.
        """
        return block_on(_wait_for_result(self._runtime, self._stream, timeout, of))

    @overload
    async def aresult(self, timeout: Duration | None = None, *, of: Step[T]) -> T: ...
    @overload
    async def aresult(self, timeout: Duration | None = None, *, of: None = None) -> Out: ...
    @overload
    async def aresult(self, timeout: Duration | None = None, *, of: str | None) -> Any: ...
    async def aresult(self, timeout: Duration | None = None, *, of: Step[Any] | str | None = None) -> Any:
        """Waits until the run completes, and returns its result. This is the async form of `result`."""
        return await await_on(_wait_for_result(self._runtime, self._stream, timeout, of))

    @overload
    def published(self, name: str, timeout: Duration | None = None, *, type: builtins.type[T]) -> T: ...
    @overload
    def published(self, name: str, timeout: Duration | None = None, *, type: Any = None) -> Any: ...
    def published(self, name: str, timeout: Duration | None = None, *, type: Any = None) -> Any:
        """Returns the latest value that the run has published under this name, waiting for one if need be.

        The value is decoded as `type`, and is plain JSON without it. Raises `TimeoutError` after `timeout`,
        and `NotFound` if the run has ended without publishing it.
        """
        return block_on(_wait_for_published(self._runtime, self._stream, name, timeout, type))

    @overload
    async def apublished(
        self, name: str, timeout: Duration | None = None, *, type: builtins.type[T]
    ) -> T: ...
    @overload
    async def apublished(self, name: str, timeout: Duration | None = None, *, type: Any = None) -> Any: ...
    async def apublished(self, name: str, timeout: Duration | None = None, *, type: Any = None) -> Any:
        """Returns or waits for a published value. This is the async form of `published`."""
        return await await_on(_wait_for_published(self._runtime, self._stream, name, timeout, type))

    def stream(
        self,
        name: str = "output",
        after: str | None = None,
        *,
        timeout: Duration | None = None,
        type: Any = None,
    ) -> Iterator[Chunk]:
        """Yields the chunks of one of the run's output streams as they are written, until the run ends.

        It begins with the first chunk, or after the chunk whose `cursor` is `after`. Each value is decoded as
        `type`, and is plain JSON without it. Raises `TimeoutError` if nothing comes for `timeout`.
        """
        return ChunkIterator(StreamReader(self._runtime, self.id, name, after), timeout, type).blocking()

    def astream(
        self,
        name: str = "output",
        after: str | None = None,
        *,
        timeout: Duration | None = None,
        type: Any = None,
    ) -> AsyncIterator[Chunk]:
        """Yields the chunks of an output stream to `async for`. This is the async form of `stream`."""
        return ChunkIterator(StreamReader(self._runtime, self.id, name, after), timeout, type).awaiting()

    def stream_link(self, name: str = "output", *, expires: Duration = 300) -> str:
        """Returns a path on the HTTP server at which a browser can read this stream, and nothing else.

        The link needs no token, and works for `expires`, which is at most a day.
        """
        return create_link(self._runtime, self.id, name, expires)

    astream_link = awaitable(stream_link)

    def _brief_status(self) -> BriefStatus:
        return _read_brief_status(self._runtime, self._stream)

    astatus = awaitable(status)

    # An operator's actions

    def allowed_actions(self) -> list[str]:
        """Returns the sorted names of the actions that the run would accept now, and that would change it.

        The names are `cancel`, `signal` and `resolve`, which stands for resolving one of the run's
        escalations. `rerun` is always possible, and is not listed.
        """
        return self._runtime.read(partial(_read_allowed_actions, stream=self._stream))

    def cancel(
        self, reason: str = "", *, expected_version: int | None = None, despite_progress: bool = False
    ) -> None:
        """Stops the run and begins to undo it. If the run is already being undone, nothing changes.

        With `expected_version`, raises `Conflict` if the run is at another version. With `despite_progress`
        too, an older version is accepted if the only events since then are the progress of the run's tasks,
        as opposed to a signal or an operator's action, for example.
        """
        command = CancelRun(check_text(reason, "reason"), check_expected_version(expected_version))
        _send(self._runtime, self._stream, command, despite_progress=despite_progress)

    def signal(
        self,
        name: str,
        payload: Any = None,
        *,
        id: str | None = None,
        by: str | None = None,
        session: "AnySession | None" = None,
        expected_version: int | None = None,
        despite_progress: bool = False,
    ) -> None:
        """Sends the run a signal, which is kept until a step consumes it with `ctx.wait_for`.

        Repeating a signal with the same `name` and `id` changes nothing. With `session`, the signal is part
        of your own database transaction. With `expected_version`, raises `Conflict` if the run is at another
        version, unless you pass `despite_progress` and the only events since are the progress of its tasks.
        """
        name = check_name(name, "A signal's name")
        stored = encode_untyped(payload, f"The payload of signal {name!r}", self._runtime.max_value_bytes)
        command = SignalRun(
            name, stored, name_or_none(id, "A signal's id"), check_expected_version(expected_version)
        )
        _send_signal(self._runtime, self.id, command, name_or_none(by, "by"), session, despite_progress)

    def rerun(self, *, id: str | None = None) -> "Run[Out]":
        """Starts a new run with this run's input and labels, and returns the new run.

        The new run uses the saga's highest version if this application has the saga's code. Otherwise it uses
        the steps and settings that were recorded when this run started.
        """
        return Run(self._runtime, *start.prepare_rerun(self._runtime, self.id, id).start())

    aallowed_actions = awaitable(allowed_actions)
    acancel = awaitable(cancel, on_loop=True)
    asignal = awaitable(signal, on_loop=True)
    arerun = awaitable(rerun)

    # History

    def events(
        self,
        *,
        after: int = 0,
        type: str | Iterable[str] | None = None,
        worker: str | None = None,
        step: Step[Any] | str | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
    ) -> list[Event]:
        """Returns the run's matching events after the version `after`, including archived events."""
        log_reader, after = self._runtime.log_reader, check_int(after, "after", 0, MAX_COUNT)
        matching = event_filter(log_reader.database, type, worker, step, since, until, None)
        return list(matching.events(log_reader.since(self._stream, after)))

    def replay(self, at: int | datetime | None = None) -> RunStatus:
        """Returns the status that the run had at a version or a time, computed only from the run's events."""
        return replay.status_at(self._runtime.log_reader, self._stream, point(at))

    def frames(self, after: int | datetime | None = None, until: int | datetime | None = None) -> list[Frame]:
        """Returns each of the run's events between two versions or times, with what the event changed.

        Of consecutive events that write chunks, only the first is included.
        """
        return list(self._frames(after, until))

    def _frames(self, after: int | datetime | None, until: int | datetime | None) -> Iterator[Frame]:
        first = None if after is None or after == 0 else point(after)
        return replay.frames(self._runtime.log_reader, self._stream, first, point(until))

    def diff(self, before: int | datetime, after: int | datetime | None = None) -> list[Change]:
        """Returns how the run's status differs between two versions or times. `after` defaults to now."""
        return replay.difference(self._runtime.log_reader, self._stream, point(before), point(after))

    def explain(self, at: int | datetime | None = None) -> Explanation:
        """Explains why the run has its status, what it waits for, and where its time went.

        `at` is a version or a time, and defaults to now.
        """
        return RunAnalysis(self._runtime.log_reader, self._stream, point(at)).explanation()

    def brief(self, max_chars: int = 2000) -> str:
        """Returns a summary of the run for a language model, of at most `max_chars` characters.

        Failures and unfinished work come first.
        """
        max_chars = check_int(max_chars, "max_chars", 1, MAX_COUNT)
        return self._runtime.read(partial(brief, stream=self._stream, max_chars=max_chars))

    def mermaid(self) -> str:
        """Returns the run's steps as a Mermaid flowchart that shows each step's status."""
        return self._runtime.read(partial(_draw_flowchart, stream=self._stream))

    aevents = awaitable(events)
    areplay = awaitable(replay)
    aframes = awaitable(frames)
    adiff = awaitable(diff)
    aexplain = awaitable(explain)
    abrief = awaitable(brief)
    amermaid = awaitable(mermaid)


def version_despite_progress(transaction: Transaction, stream: Stream, expected: int | None) -> int | None:
    """Relaxes a command's optimistic version check, so that routine progress of a run is not a conflict.

    Returns None, which skips the check, if the only events since the version `expected` are the progress of
    tasks. Returns `expected` if anything else has happened, such as a cancel or a signal.
    """
    if expected is None or expected > stream.state.version:
        return expected
    transaction.flush()
    return expected if log.has_any(transaction.connection, stream.id, expected, SIGNIFICANT_EVENTS) else None


def _send(
    runtime: Runtime,
    stream_id: str,
    command: CancelRun | SignalRun,
    *,
    by: str | None = None,
    session: object = None,
    despite_progress: bool,
) -> None:
    """Commits an operator's command to a run, inside the caller's transaction if there is a `session`."""
    actor = by or runtime.actor

    def job(transaction: Transaction) -> set[str]:
        stream, expected = transaction.get(stream_id), command.expected_version
        if despite_progress:
            expected = version_despite_progress(transaction, stream, expected)
        transaction.execute(stream, replace(command, expected_version=expected), actor)
        return transaction.ready_lanes

    if session is None:
        runtime.engine.commit(job)
    else:
        ready_lanes = ExternalTransaction(runtime.engine, session, None, actor).commit_when_unlocked(job)
        orm_session.after_commit(session, runtime.wake_workers, ready_lanes)


def _send_signal(
    runtime: Runtime, run_id: str, command: SignalRun, by: str | None, session: object, despite_progress: bool
) -> None:
    """Sends a signal to a run.

    A signal that a step sends without an id is given one, so that it is not delivered twice if the step's
    function runs again.
    """
    send = partial(
        _send, runtime, RUN_PREFIX + run_id, by=by, session=session, despite_progress=despite_progress
    )
    stem = f"signal {lanes.shorten(command.name)} to {lanes.shorten(run_id)}"
    call = current_attempt.CallArguments([command.id, command.payload])
    with current_attempt.nested_request(
        stem, call.current, lambda _: call, in_session=session is not None
    ) as request:
        if request is not None and request.is_done:
            return
        if request is None or command.id is not None or command.expected_version is not None:
            send(replace(command, id=command.id or (request and request.token)))
        else:
            with request.ignore_own_conflict():
                send(replace(command, id=request.token))


def _read_status(runtime: Runtime, stream: str) -> RunStatus:
    return runtime.read(lambda connection, plans: runs.status(connection, plans, stream))


def _read_brief_status(runtime: Runtime, stream: str) -> BriefStatus:
    found = runtime.read(lambda connection, _: runs.brief_statuses(connection, [stream]))
    if not found:
        raise no_such_run(stream)
    return found[stream]


def _read_allowed_actions(connection: Connection, plans: Plans, stream: str) -> list[str]:
    return state_machine.allowed_actions(replay.current_state(connection, plans, stream))


def _draw_flowchart(connection: Connection, plans: Plans, stream: str) -> str:
    steps, state = (
        runs.status(connection, plans, stream).steps,
        replay.current_state(connection, plans, stream),
    )
    calls = [task.call for task in state.tasks.values() if task.call]
    return flowchart(state.graph, {name: step.status for name, step in steps.items()}, calls)


def _wait_until(
    runtime: Runtime, stream: str, is_reached: Callable[[str, str], bool], timeout: Duration | None
) -> Waiting[RunStatus]:
    """Waits until `is_reached` holds for the run's status and outcome, and returns the run's full status."""
    limit, notifier = Timeout(timeout_or_none(timeout)), runtime.notifier
    while True:
        with notifier.watch(stream) as notification:
            timed_out = limit.left_s() == 0
            if timed_out or not notifier.is_known_in_progress(stream):
                status = limit.read(partial(_status_if_reached, runtime, stream, is_reached, timed_out))
                if status is not None:
                    return status
            notifier.start_listening()
            yield notification, limit.left_s()
            if notification.done() and (final := notification.result()) is not None:
                return final


def _status_if_reached(
    runtime: Runtime, stream: str, is_reached: Callable[[str, str], bool], timed_out: bool
) -> RunStatus | None:
    # The cheap read comes first, because usually the wait is not over.
    current, outcome = _read_brief_status(runtime, stream)
    if not (is_reached(current, outcome) or timed_out):
        return None
    status = _read_status(runtime, stream)
    # The run can change between the two reads.
    if is_reached(status.status, outcome):
        return status
    if timed_out:
        why = f" It is waiting for {status.waiting_for}." if status.waiting_for else ""
        raise TimeoutError(f"Run {status.id!r} is still {status.status}.{why}")
    return None


def _wait_for_result(
    runtime: Runtime, stream: str, timeout: Duration | None, of: Step[Any] | str | None
) -> Waiting[Any]:
    status = yield from _wait_until(runtime, stream, _outcome_is_known, timeout)
    name, step = step_with_result(status, None if of is None else name_of(of))
    program = runtime.registry.program(status.saga, status.saga_version)
    codec = (
        of._compile().result if isinstance(of, Step) else _result_codec(program, name) if program else None
    )
    result = runtime.config.storage.artifacts.load(step._stored())
    if codec is None or step.status == "skipped" or (result is None and step.error):
        return codec_metadata.remove(result)
    decode = codec.decode if step.items is None else codec.decode_each
    return decode(result, f"The stored result of step {name!r}")


def _result_codec(program: Program, name: str) -> Codec | None:
    """Returns the codec for the result of a graph's step, or of a call such as "charge#2"."""
    if name in program.results or program.called is None:
        return program.results.get(name)
    step = program.called.find(name) or program.called.find(name.rpartition("#")[0])
    return step._result_codec() if step else None


def _wait_for_published(
    runtime: Runtime, stream: str, name: str, timeout: Duration | None, value_type: Any
) -> Waiting[Any]:
    name, run_id = check_name(name, "A published value's name"), stream.removeprefix(RUN_PREFIX)
    what = f"The published value {name!r}"
    codec = ANY_JSON if value_type is None else codec_of(value_type, what)

    def read() -> list[Any] | None:
        # The status is read first, so a value that was published just before the end is not missed.
        status = _read_brief_status(runtime, stream).status
        found = runtime.read(lambda connection, _: runs.published(connection, stream, name))
        if not found and status not in OPEN_STATUSES:
            raise NotFound(f"Run {run_id!r} has ended as {status}, and has not published {name!r}.")
        return found or None

    [stored] = yield from polling(
        read, timeout_or_none(timeout), lambda: f"Run {run_id!r} has not published {name!r} yet."
    )
    return codec.decode_foreign(stored, what)


def _has_ended(status: str, outcome: str) -> bool:
    return status not in OPEN_STATUSES


def _outcome_is_known(status: str, outcome: str) -> bool:
    # A run whose undo has escalated may wait a long time for an operator, but can never produce a result.
    return status not in OPEN_STATUSES or (status == "escalated" and outcome != "completed")
