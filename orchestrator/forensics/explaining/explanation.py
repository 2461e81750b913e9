"""Reads a run's history once, for its causes, its standstill and its timeline."""

from dataclasses import dataclass
from functools import partial

from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.forensics.explaining import standstill
from orchestrator.forensics.explaining.causes import Chain
from orchestrator.forensics.explaining.incidents import Cause
from orchestrator.forensics.explaining.timeline import Span, Timeline
from orchestrator.forensics.replaying import unfolding
from orchestrator.forensics.sources import Sources
from orchestrator.rules.state import RunState, Status
from orchestrator.wording import safe


@dataclass(frozen=True, slots=True)
class Explanation:
    """`causes` go from the outcome back to the start. `waiting` says what each open task needs.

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


def explain(sources: Sources, stream: str) -> Explanation:
    timeline = Timeline()
    state, causes = _read(sources, stream, timeline)
    now_us = sources.database.read(lambda connection: connection.now_us())
    shown, path, count = timeline.spans(state, now_us)
    seconds: dict[str, float] = {}
    for span in path:
        seconds[span.kind] = round(seconds.get(span.kind, 0) + span.seconds, 6)
    waiting = sources.database.read(partial(standstill.reasons, state, sources.plans))
    return Explanation(state.id, state.status, causes, waiting, shown, count, path, seconds)


def _read(sources: Sources, stream: str, timeline: Timeline | None = None) -> tuple[RunState, list[Cause]]:
    chain = Chain()
    for record, event, state in unfolding(sources.graphs, sources.history(stream)):
        chain.note(record, event, state)
        if timeline is not None:
            timeline.note(record, event, state)
    # A child's last cause is its start, which its parent's chain goes on to explain.
    return state, chain.causes(
        sources.database, state, lambda child: _read(sources, RUN_PREFIX + child)[1][:-1]
    )
