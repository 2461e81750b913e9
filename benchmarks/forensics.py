"""Reading a long history against writing it, at two sizes, and what compaction costs and saves."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from benchmarks import races
from benchmarks.contender import Contender
from benchmarks.races import compared, report

EVENTS_A_SAGA = 11
LIVE_SAGAS = 3_000
READERS = {"verified": "verify", "rebuilt": "rebuild from nothing", "exported": "export"}


class History:
    """A database of about so many events."""

    def __init__(self, url: str, folder: Path, events: int) -> None:
        self.events = events
        self._arguments = url, folder / str(events)
        self._arguments[1].mkdir()
        with self.opened() as writer:
            writer.measure("worked", -(-events // EVENTS_A_SAGA))

    def opened(self) -> closing[Contender]:
        return closing(Contender("ours_forensics", *self._arguments))


def measure(database: str, empty: Callable[[], str], folder: Path, rounds: int, events: int) -> list[bool]:
    races.heading(f"Forensics on {database}", "compared with")
    small, large = (History(empty(), folder, count) for count in (events, 10 * events))
    met = _queries(small, large, rounds) + _sizes(small, large)
    for name in READERS:
        met += _reading(name, (small, large), empty, min(rounds, 3))
    return [*met, *_beside_compaction(large, rounds), _after_compaction(small)]


def _queries(small: History, large: History, rounds: int) -> list[bool]:
    with large.opened() as many, small.opened() as few:
        return [
            compared(
                f"`{name}`, ms at {large.events:,} events; at {small.events:,}",
                [(many.measure(f"{name}_ms", 30), few.measure(f"{name}_ms", 30)) for _ in range(rounds)],
                "at most 1.25",
                lambda ratio: ratio <= 1.25,
                digits=2,
            )
            for name in ("status", "runs")
        ]


def _sizes(*histories: History) -> list[bool]:
    met = []
    for history in histories:
        with history.opened() as ours:
            size, _ = ours.measure("bytes_a_saga", 0)
        met.append(
            report(
                f"Bytes a saga at {history.events:,} events",
                f"{size:,.0f}",
                "",
                "",
                "at most 3,000",
                met=size <= 3_000,
            )
        )
    return met


def _reading(
    name: str, histories: tuple[History, History], empty: Callable[[], str], rounds: int
) -> list[bool]:
    rates: dict[History, list[tuple[float, float]]] = {history: [] for history in histories}
    peak = 0.0
    for _ in range(rounds):
        for history in histories:
            with history.opened() as reader:
                rate, peak = reader.measure(name, 0), max(peak, reader.measure("peak_megabytes", 0))
            rates[history].append((rate, _at_its_best(empty)))
    title, (small, large) = READERS[name], rates.values()
    return [
        *(
            compared(
                f"{title}, events a second of {history.events:,}; written",
                pairs,
                "at least 2",
                lambda ratio: ratio >= 2,
            )
            for history, pairs in rates.items()
        ),
        compared(
            f"{title}, of the larger; of the smaller",
            [(many[0], few[0]) for many, few in zip(large, small, strict=True)],
            "at least 0.8",
            lambda ratio: ratio >= 0.8,
        ),
        report(f"{title}, peak MB", f"{peak:.0f}", "", "", "under 200", met=peak < 200),
    ]


def _at_its_best(empty: Callable[[], str]) -> float:
    """Events a second, warm and on an empty database: of a worker, or of starts alone."""
    with closing(Contender("ours_coordination", empty())) as writer:
        writer.measure("written_by_workers", 300)
        return max(
            writer.measure("written_by_workers", LIVE_SAGAS), writer.measure("written_by_starts", 10_000)
        )


def _beside_compaction(history: History, rounds: int) -> list[bool]:
    met = []
    with history.opened() as live, history.opened() as other:
        live.measure("worked", 300)
        for where, compactor in (("another process", other), ("its own process", live)):
            pairs, taken = [], 0
            for number in range(rounds):
                rates = {}
                for compacts in (True, False)[:: 1 if number % 2 else -1]:
                    if compacts:
                        compactor.measure("begin_compacting", 0)
                    rates[compacts] = live.measure("worked", LIVE_SAGAS)
                    taken += compactor.measure("end_compacting", 0) if compacts else 0
                pairs.append((rates[True], rates[False]))
            title = f"Sagas a second while {where} compacts ({taken:,} runs); alone"
            met.append(
                compared(title, pairs, "over 0.8", lambda ratio, taken=taken: ratio > 0.8 and taken > 0)
            )
    return met


def _after_compaction(history: History) -> bool:
    with history.opened() as ours:
        before, _ = ours.measure("bytes_a_saga", 0)
        rate = ours.measure("compacted", 0)
        after, archived = ours.measure("bytes_a_saga", 0)
    title = f"Bytes a saga compacted ({rate:,.0f} a second; {archived:,.0f} more in the archive); before"
    return compared(title, [(after, before)], "under 1", lambda ratio: ratio < 1)
