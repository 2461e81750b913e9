"""Checks one archive file: its chains, that the log agrees with it, and that each snapshot sums it up."""

from collections import defaultdict
from collections.abc import Iterable

from orchestrator.engine.runs import replayed
from orchestrator.engine.streams import fold
from orchestrator.events.envelope import Record
from orchestrator.events.upcasting import Unreadable
from orchestrator.forensics.auditing.comparing import Fault, fault_of
from orchestrator.forensics.auditing.deriving import rows_of_run
from orchestrator.forensics.chains import Broken, check, checked
from orchestrator.forensics.sources import Sources
from orchestrator.projections.plans import Graphs


def examine(sources: Sources, name: str) -> tuple[int, list[Fault]]:
    """Gives how many runs it has. It raises `Missing`."""
    archived, faults = _by_stream(sources.storage.archive.read(name)), []
    rows, _ = sources.database.read(lambda connection: connection.tails(dict.fromkeys(archived, 0), lock=()))
    live = _by_stream(sorted(map(Record._make, rows)))
    for stream, records in archived.items():
        try:
            _examine(sources.graphs, records, live[stream])
        except Unreadable as error:
            faults.append(fault_of(error, stream))
    return len(archived), faults


def _examine(graphs: Graphs, archived: list[Record], live: list[Record]) -> None:
    stream, last = replayed(graphs, checked(archived)), archived[-1]
    if not live or live[-1].version < last.version:
        raise Broken(last, last.version, "is in the archive, but the log has lost its run or its snapshot")
    for record in live:
        if 0 < record.version <= len(archived) and record != archived[record.version - 1]:
            raise Broken(record, record.version, "is not as the archive has it")
        if record.version == last.version + 1 and record.type == "RunSnapshot":
            check(last, record)
            before = rows_of_run(stream.id, 0, 0, stream.state)
            if rows_of_run(stream.id, 0, 0, fold(graphs, stream, record).state) != before:
                raise Broken(record, record.version, "is a snapshot that differs from a replay of its run")


def _by_stream(records: Iterable[Record]) -> dict[str, list[Record]]:
    found = defaultdict(list)
    for record in records:
        found[record.stream].append(record)
    return found
