"""Goes through an export once, and checks what its streams say of each other."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from orchestrator.errors import OrchestratorError
from orchestrator.events import envelope, references
from orchestrator.events.envelope import Record
from orchestrator.events.facts import TriggerSet
from orchestrator.events.snapshots import ArchiveWritten
from orchestrator.forensics.moving.reading import BadExport, Content, Reader
from orchestrator.forensics.moving.vetting import streams
from orchestrator.forensics.moving.vetting.files import Files
from orchestrator.forensics.moving.vetting.streams import OUT_OF_PLACE, Decoded, require
from orchestrator.limits import MAX_POSITION
from orchestrator.projections import projector
from orchestrator.rules.graph import Graph

_PAGE = 1_024


class Vetting:
    """Once it has run, `first` is the lowest position, and `files` their count."""

    def __init__(self, reader: Reader) -> None:
        self.first, self.files = MAX_POSITION, 0
        self._reader = reader
        self._at: tuple[int, Record | None] = 1, None
        self._graphs: dict[str, Graph] = {}
        self._named = Files(self._graph)
        # A bit for each position that is taken.
        self._positions = defaultdict[int, int](int)
        # (root, parent, child), while only one of the two has told of it.
        self._ties: set[tuple[str, str, str]] = set()
        self._awards: set[str] = set()

    def run(self) -> None:
        """Refuses the export at the line where it stops making sense."""
        try:
            self._go_through()
        except (BadExport, MemoryError):
            raise
        except Exception as error:
            # The rules trust the log, so what makes no sense can trip them in any way.
            raise self._reader.refusal(_in_words(error, self._at[1]), self._at[0]) from error

    def _go_through(self) -> None:
        before = ""
        for stream, items in groupby(self._reader, lambda item: getattr(item, "stream", None)):
            if stream is None:
                self._take(items)  # type: ignore[arg-type]
            else:
                self._stream(stream, streams.decoded(stream, self._noted(items, before)))  # type: ignore[arg-type]
                before = stream
        self._at = self._reader.line, None
        for _, parent, child in self._ties:
            raise ValueError(
                f"run {parent!r} and its child {child!r} are not both in the export, or disagree"
            )
        for run in self._awards:
            raise ValueError(f"an auction has given out the task {run!r}, which the export lacks")
        self._named.finish()

    def _noted(self, records: Iterable[Record], before: str) -> Iterator[Record]:
        for record in records:
            self._at, self.first = (self._reader.line, record), min(self.first, record.position)
            require(record.stream > before, "its stream is out of order, or appears twice")
            page, bit = divmod(record.position, _PAGE)
            require(not self._positions[page] >> bit & 1, "another event has its position")
            self._positions[page] |= 1 << bit
            yield record
            self._named.artifacts.update(references.named_by(record))

    def _take(self, files: Iterable[Content]) -> None:
        for file in files:
            self._at, self.files = (self._reader.line, None), self.files + 1
            self._named.take(file)

    def _stream(self, stream: str, events: Decoded) -> None:
        if stream.startswith(envelope.RUN_PREFIX):
            self._run(events)
        elif stream.startswith(envelope.PLAN_PREFIX):
            graph = streams.plan(events)
            self._graphs[graph.digest] = graph
        elif stream.startswith(envelope.DECISION_PREFIX):
            award = streams.decision(events).award
            self._awards.update([award.run] if award else ())
        elif stream.startswith(envelope.MARKER_PREFIX):
            streams.marker(events)
        else:
            self._register(events)

    def _register(self, events: Decoded) -> None:
        for record, event in events:
            if isinstance(event, ArchiveWritten):
                self._named.listed(record, event)
        if isinstance(event, TriggerSet):
            self._graph(event.plan)
        projector.register_row(record.stream, record.version, event, record.at_us)

    def _run(self, events: Decoded) -> None:
        state = streams.run(events, self._graph, self._named.compacted).state
        root = state.lineage.root if state.lineage else state.id
        self._ties ^= {(root, state.id, child) for child in state.children}
        if state.lineage:
            self._ties ^= {(root, state.lineage.parent, state.id)}
        if len(state.tasks) == 1:
            self._awards.discard(state.id)

    def _graph(self, digest: str) -> Graph:
        require(digest in self._graphs, "the export lacks its plan")
        return self._graphs[digest]


def _in_words(error: Exception, record: Record | None) -> str:
    is_worded = isinstance(error, OrchestratorError) or type(error) is ValueError
    why = str(error) if is_worded and not isinstance(error.__cause__, LookupError) else OUT_OF_PLACE
    if why.startswith("Event "):
        return why
    what = f"Event {record.version} of {record.stream!r:.600} ({record.type:.80})" if record else "It"
    return f"{what} cannot be taken in: {why.rstrip('.')}."
