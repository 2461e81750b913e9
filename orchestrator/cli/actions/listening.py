"""The `events` command."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from orchestrator import parsing
from orchestrator.app import operations
from orchestrator.app.arguments import event_filter
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.cli import terminal
from orchestrator.cli.display import run_views
from orchestrator.cli.inputs import flags
from orchestrator.errors import InvalidInput, Unreachable, nearest
from orchestrator.events.catalog import EVENT_TYPES
from orchestrator.events.envelope import RUN_PREFIX, Event
from orchestrator.history.search import EventFilter, EventSearch, RunFollower
from orchestrator.limits import MAX_POSITION, check_int
from orchestrator.store import archive as store_archive

_FOLLOW_S = 0.1
_PAGE = 1_000


class Wanted(NamedTuple):
    types: list[str] | None
    worker: str | None
    step: str | None
    since: str | None
    until: str | None
    labels: list[str] | None

    def checked(self, app: Orchestrator) -> EventFilter:
        since = parsing.age_or_time(self.since, "--since")
        until = parsing.age_or_time(self.until, "--until")
        labels = flags.labels(self.labels)
        return event_filter(
            app._runtime.database, self.types or None, self.worker, self.step, since, until, labels
        )


class _OfRun:
    """Like a `EventSearch`, iterating again goes on from where it was."""

    def __init__(self, app: Orchestrator, run: str, wanted: EventFilter, after: int) -> None:
        self._follower = RunFollower(app._runtime.sources, RUN_PREFIX + app.get(run).id, 0)
        self._wanted, self._after = wanted, after

    def __iter__(self) -> Iterator[Event]:
        return self._wanted.events(
            record for record in self._follower.page() if record.position > self._after
        )


def events(
    db: str | None,
    archive: str | None,
    run: str | None,
    flagged: Wanted,
    after: int,
    *,
    archived: bool,
    follow: bool,
    as_json: bool,
) -> None:
    check_int(after, "--after", 0, MAX_POSITION)
    if run is not None and flagged.labels:
        raise InvalidInput("--label picks runs, so it does not go with a RUN.")
    console, found = terminal.console(), False
    with operations.existing(db, archive) as app:
        wanted, sources = flagged.checked(app), app._runtime.sources
        source: Iterable[Event] = (
            EventSearch(sources, wanted, after, _PAGE, archived=archived)
            if run is None
            else _OfRun(app, run, wanted, after)
        )
        if (
            run is None
            and not archived
            and (mark := sources.database.read(store_archive.watermark)[0]) > after
        ):
            terminal.complain(
                f"Some events up to position {mark} are archived. --archived adds them.", "note"
            )
        for event in _followed(source) if follow else source:
            found = True
            if as_json:
                terminal.print_json(event, one_line=True)
            else:
                console.print(run_views.event(event), soft_wrap=True)
    for name in () if found else flagged.types or ():
        if name not in EVENT_TYPES:
            terminal.complain(f"{name!r} is none of the engine's types.{nearest(name, EVENT_TYPES)}", "note")


def _followed(source: Iterable[Event]) -> Iterator[Event]:
    while True:
        with suppress(Unreachable):
            yield from source
        time.sleep(_FOLLOW_S)
