"""A handle on one run.

MERGED: The part of a run's handle that reads its history. It needs none of the saga's code.
"""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, TypeVar, overload

from orchestrator.aio import Waiting, await_on, awaitable, block_on
from orchestrator.app import run_commands, start
from orchestrator.app.arguments import event_filter, point
from orchestrator.app.runtime import Runtime
from orchestrator.deadlines import Timeout
from orchestrator.durations import Duration, timeout_or_none
from orchestrator.events.envelope import RUN_PREFIX, Event
from orchestrator.history import replay
from orchestrator.history.brief import brief
from orchestrator.history.explain import Explanation, RunHistory
from orchestrator.history.replay import Change, Frame
from orchestrator.limits import MAX_COUNT, check_int
from orchestrator.queries import runs
from orchestrator.queries.plans import Plans
from orchestrator.queries.run_search import no_such_run
from orchestrator.queries.run_status import RunStatus, step_with_result
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.saga import codec_metadata
from orchestrator.saga.saga import flowchart
from orchestrator.saga.step import Step, name_of
from orchestrator.store.caller_session import AnySession
from orchestrator.store.connection import Connection


class Past:
    __slots__ = ("_runtime", "_stream")

    _runtime: Runtime
    _stream: str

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
        """The run's stream from the version after `after`, archived events too."""
        sources, after = self._runtime.sources, check_int(after, "after", 0, MAX_COUNT)
        wanted = event_filter(sources.database, type, worker, step, since, until, None)
        return list(wanted.events(sources.since(self._stream, after)))

    def replay(self, at: int | datetime | None = None) -> RunStatus:
        """The status after that version or at that time, folded from its events alone."""
        return replay.status(self._runtime.sources, self._stream, point(at))

    def frames(self, after: int | datetime | None = None, until: int | datetime | None = None) -> list[Frame]:
        """A replay step by step: each event between two versions or times, with what it changed."""
        return list(self._frames(after, until))

    def diff(self, before: int | datetime, after: int | datetime | None = None) -> list[Change]:
        """What differs between two versions or times. The second is by default now."""
        return replay.difference(self._runtime.sources, self._stream, point(before), point(after))

    def explain(self, at: int | datetime | None = None) -> Explanation:
        """Why it stands as it does, what it waits for, and where its time went: now, or `at` a point."""
        return RunHistory(self._runtime.sources, self._stream, point(at)).explanation()

    def brief(self, max_chars: int = 2000) -> str:
        """Text of at most this length for a model's context, with failures and open work first."""
        max_chars = check_int(max_chars, "max_chars", 1, MAX_COUNT)
        return self._runtime.read(partial(brief, stream=self._stream, max_chars=max_chars))

    def mermaid(self) -> str:
        """Its graph as a Mermaid flowchart, with each step's status."""

        def draw(connection: Connection, plans: Plans) -> str:
            steps = runs.one(connection, plans, self._stream).steps
            plan, _ = runs.plans_and_children(connection, [self._stream])[self._stream]
            return flowchart(
                plans.graph(connection, plan), {name: step.status for name, step in steps.items()}
            )

        return self._runtime.read(draw)

    aevents = awaitable(events)
    areplay = awaitable(replay)
    aframes = awaitable(frames)
    adiff = awaitable(diff)
    aexplain = awaitable(explain)
    abrief = awaitable(brief)
    amermaid = awaitable(mermaid)

    def _frames(self, after: int | datetime | None, until: int | datetime | None) -> Iterator[Frame]:
        first = None if after is None or after == 0 else point(after)
        return replay.frames(self._runtime.sources, self._stream, first, point(until))


T = TypeVar("T")


class Run(Past):
    """A handle on one run. It holds only the id: every method reads the database anew."""

    __slots__ = ("id",)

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

    def status(self) -> RunStatus:
        """How it stands now."""
        return self._runtime.read(lambda connection, plans: runs.one(connection, plans, self._stream))

    def wait(self, timeout: Duration | None = None) -> RunStatus:
        """The final status, or `TimeoutError`. This does no work, and an escalated run has not ended."""
        return block_on(self._status_when(_has_ended, timeout))

    async def await_end(self, timeout: Duration | None = None) -> RunStatus:
        """The awaitable twin of `wait`."""
        return await await_on(self._status_when(_has_ended, timeout))

    @overload
    def result(self, timeout: Duration | None = None, *, of: Step[T]) -> T: ...
    @overload
    def result(self, timeout: Duration | None = None, *, of: str | None = None) -> Any: ...
    def result(self, timeout: Duration | None = None, *, of: Step[Any] | str | None = None) -> Any:
        """Wait for the run to complete, and give a step's result: by default the last declared.

        It is decoded by the step's annotation if this application has the saga, and is plain JSON otherwise.
        Raises `RunFailed` if the run does not complete, or `TimeoutError`.
        """
        return block_on(self._result(timeout, of))

    @overload
    async def aresult(self, timeout: Duration | None = None, *, of: Step[T]) -> T: ...
    @overload
    async def aresult(self, timeout: Duration | None = None, *, of: str | None = None) -> Any: ...
    async def aresult(self, timeout: Duration | None = None, *, of: Step[Any] | str | None = None) -> Any:
        """The awaitable twin of `result`."""
        return await await_on(self._result(timeout, of))

    def cancel(
        self, reason: str = "", *, expected_version: int | None = None, despite_progress: bool = False
    ) -> None:
        """Stop the run and undo it. One that is already being undone goes on as it was."""
        run_commands.cancel(self._runtime, self.id, reason, expected_version, lenient=despite_progress)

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
        """Send a signal, which is kept until a `wait_for` consumes it.

        The same name and `id` again changes nothing. With `session`, it is part of the caller's transaction.
        """
        run_commands.signal(
            self._runtime,
            self.id,
            name,
            payload,
            id,
            expected_version,
            by=by,
            session=session,
            lenient=despite_progress,
        )

    def rerun(self, *, id: str | None = None) -> "Run":
        """A new run of the same input and labels: of the saga's highest version, else of this plan."""
        return Run(self._runtime, start.again(self._runtime, self.id, id).start()[0])

    astatus = awaitable(status)
    acancel = awaitable(cancel)
    asignal = awaitable(signal)
    arerun = awaitable(rerun)

    def _standing(self) -> tuple[str, str]:
        found = self._runtime.read(lambda connection, _: runs.standings(connection, [self._stream]))
        if not found:
            raise no_such_run(self._stream)
        return found[self._stream]

    def _status_when(
        self, settled: Callable[[str, str], bool], timeout: Duration | None
    ) -> Waiting[RunStatus]:
        limit, watcher = Timeout(timeout_or_none(timeout)), self._runtime.watcher
        while True:
            with watcher.watch(self._stream) as hint:
                is_late = limit.left_s() == 0
                if is_late or not watcher.knows_is_moving(self._stream):
                    status = limit.read(partial(self._look, settled, out_of_time=is_late))
                    if status is not None:
                        return status
                watcher.poll_others()
                yield hint, limit.left_s()
                if hint.done() and (final := hint.result()) is not None:
                    return final

    def _look(self, settled: Callable[[str, str], bool], *, out_of_time: bool) -> RunStatus | None:
        """The status, if the run has settled. The cheap read comes first, since mostly it has not."""
        current, outcome = self._standing()
        if not (settled(current, outcome) or out_of_time):
            return None
        status = self.status()
        # Checked again, since the run can move between the two reads.
        if settled(status.status, outcome):
            return status
        if out_of_time:
            why = f" It is waiting for {status.waiting_for}." if status.waiting_for else ""
            raise TimeoutError(f"Run {self.id!r} is still {status.status}.{why}")
        return None

    def _result(self, timeout: Duration | None, of: Step[Any] | str | None) -> Waiting[Any]:
        status = yield from self._status_when(_outcome_is_known, timeout)
        name, step = step_with_result(status, None if of is None else name_of(of))
        program = self._runtime.registry.program(status.saga, status.saga_version)
        codec = (
            of._compile().result if isinstance(of, Step) else program.results.get(name) if program else None
        )
        result = self._runtime.host.storage.artifacts.load(step._stored())
        if codec is None or step.status == "skipped" or (result is None and step.error):
            return codec_metadata.remove(result)
        decode = codec.decode if step.items is None else codec.decode_each
        return decode(result, f"The stored result of step {name!r}")


def _has_ended(status: str, outcome: str) -> bool:
    return status not in OPEN_STATUSES


def _outcome_is_known(status: str, outcome: str) -> bool:
    """An undo that has escalated may wait long for a person, but can never give a result."""
    return status not in OPEN_STATUSES or (status == "escalated" and outcome != "completed")
