"""The part of a run's handle that reads its history. It needs none of the saga's code."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any

from orchestrator.app.arguments import event_filter, point
from orchestrator.app.runtime import Runtime
from orchestrator.durations import Duration
from orchestrator.events.envelope import Event
from orchestrator.forensics import replaying
from orchestrator.forensics.brief import brief
from orchestrator.forensics.explaining.explanation import Explanation, Reading
from orchestrator.forensics.replaying import Change, Frame
from orchestrator.limits import MAX_COUNT, check_int
from orchestrator.projections import runs
from orchestrator.projections.plans import Plans
from orchestrator.projections.status import RunStatus
from orchestrator.saga.mermaid import flowchart
from orchestrator.saga.step import Step
from orchestrator.store.connection import Connection
from orchestrator.twins import awaitable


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
        return replaying.status(self._runtime.sources, self._stream, point(at))

    def frames(self, after: int | datetime | None = None, until: int | datetime | None = None) -> list[Frame]:
        """A replay step by step: each event between two versions or times, with what it changed."""
        return list(self._frames(after, until))

    def diff(self, before: int | datetime, after: int | datetime | None = None) -> list[Change]:
        """What differs between two versions or times. The second is by default now."""
        return replaying.difference(self._runtime.sources, self._stream, point(before), point(after))

    def explain(self, at: int | datetime | None = None) -> Explanation:
        """Why it stands as it does, what it waits for, and where its time went: now, or `at` a point."""
        return Reading(self._runtime.sources, self._stream, point(at)).explanation()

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
        return replaying.frames(self._runtime.sources, self._stream, first, point(until))
