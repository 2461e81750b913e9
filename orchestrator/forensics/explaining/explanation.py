"""Reads a run's history once, for its causes, its standstill and its timeline."""

from dataclasses import dataclass
from functools import partial

from orchestrator.events.envelope import RUN_PREFIX, Record
from orchestrator.forensics.explaining import standstill
from orchestrator.forensics.explaining.causes import Chain
from orchestrator.forensics.explaining.incidents import Cause
from orchestrator.forensics.explaining.timeline import Span, Timeline
from orchestrator.forensics.replaying import Point, unfolding, until
from orchestrator.forensics.sources import Sources
from orchestrator.rules.state import RunState, Status
from orchestrator.wording import safe


@dataclass(frozen=True, slots=True)
class Explanation:
    """Why a run stands as it does, and where its time went.

    `causes` go from the outcome back to the start. `waiting` says what each open task needs.

    `timeline` has up to 200 of the run's `spans`: failures first, then the critical path, then the longest.
    `seconds` sums the `critical_path` by kind.
    """

    run_id: str
    status: Status
    causes: list[Cause]
    waiting: list[str]
    timeline: list[Span]
    spans: int
    critical_path: list[Span]
    seconds: dict[str, float]

    def __str__(self) -> str:
        """The words alone."""
        first, *rest = (cause.text for cause in self.causes)
        return "\n".join(map(safe, [first, *self.waiting, *rest]))


class Reading:
    """One pass through a run's events up to a point. `now_us` is that point's time."""

    def __init__(self, sources: Sources, stream: str, point: Point) -> None:
        self.history, self.timeline = sources.history(stream), Timeline()
        told = until(self.history, point)
        self._sources, self._is_past = sources, len(told) < len(self.history)
        if self._is_past:
            self.now_us = point.at_us or told[-1].at_us
        else:
            self.now_us = sources.database.read(lambda connection: connection.now_us())
        then = Point(at_us=self.now_us if self._is_past else None)
        self.state, self._causes = _read(sources, told, then, self.timeline)

    def explanation(self) -> Explanation:
        """What holds a task up is known only of now, since it rests on live workers too."""
        state, sources = self.state, self._sources
        shown, path, count = self.timeline.spans(state, self.now_us)
        seconds: dict[str, float] = {}
        for span in path:
            seconds[span.kind] = round(seconds.get(span.kind, 0) + span.seconds, 6)
        waiting = [] if self._is_past else _waiting(sources, state)
        return Explanation(state.id, state.status, self._causes, waiting, shown, count, path, seconds)


def _waiting(sources: Sources, state: RunState) -> list[str]:
    """A family of runs has its root's lock."""
    streams = sorted(
        {RUN_PREFIX + state.id, RUN_PREFIX + (state.lineage.root if state.lineage else state.id)}
    )
    blockers = sources.database.blockers(streams) if state.ended_us is None or state.open else []
    reasons = partial(standstill.reasons, state, sources.plans, is_locked=bool(blockers))
    return [*(each.detail for each in blockers), *sources.database.read(reasons)]


def _read(
    sources: Sources, told: list[Record], then: Point, timeline: Timeline | None = None
) -> tuple[RunState, list[Cause]]:
    """`then` is the point up to which its children are read."""
    chain = Chain()
    for record, event, state in unfolding(sources.graphs, told):
        chain.note(record, event, state)
        if timeline is not None:
            timeline.note(record, event, state)

    def of_child(child: str) -> list[Cause]:
        history = sources.history(RUN_PREFIX + child)
        # The clock may have been set back since the child began.
        point = then if then.at_us is None else Point(at_us=max(then.at_us, history[0].at_us))
        # A child's last cause is its start, which its parent's chain goes on to explain.
        return _read(sources, until(history, point), point)[1][:-1]

    return state, chain.causes(sources.database, state, of_child)
