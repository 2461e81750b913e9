"""The part of an application that looks into its past, and looks after its record."""

import threading
from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import islice
from typing import Any

from orchestrator.app import arguments
from orchestrator.app.runtime import Runtime
from orchestrator.durations import Duration
from orchestrator.errors import InvalidInput, shown
from orchestrator.events.envelope import Event
from orchestrator.forensics import moments
from orchestrator.forensics.auditing import digests, rebuilding
from orchestrator.forensics.auditing.rebuilding import Rebuild
from orchestrator.forensics.auditing.verifying import Verification, Verifier
from orchestrator.forensics.compacting.compactor import Compaction
from orchestrator.forensics.compacting.retention import DEFAULT_AGE_S
from orchestrator.forensics.moments import Moment
from orchestrator.forensics.moving import ends
from orchestrator.forensics.moving.ends import File
from orchestrator.forensics.moving.exporting import Export, Exporter
from orchestrator.forensics.moving.importing import Import, take_in
from orchestrator.forensics.searching import Search
from orchestrator.limits import MAX_PAGE, MAX_POSITION, check_int
from orchestrator.saga import notes
from orchestrator.saga.step import Step
from orchestrator.store import scans
from orchestrator.store.storage import Place
from orchestrator.twins import awaitable


class Keeping:
    _runtime: Runtime

    def events(
        self,
        *,
        after: int = 0,
        limit: int = 1000,
        type: str | Iterable[str] | None = None,
        worker: str | None = None,
        step: Step[Any] | str | None = None,
        since: datetime | Duration | None = None,
        until: datetime | Duration | None = None,
        labels: Mapping[str, str] | None = None,
        archived: bool = False,
    ) -> list[Event]:
        """The log from the position after `after`, as far as no open transaction can still add to it.

        `since` and `until` are times, or ages. With `archived`, it has what compaction has taken out too.
        """
        after, limit = check_int(after, "after", 0, MAX_POSITION), check_int(limit, "limit", 0, MAX_PAGE)
        sources = self._runtime.sources
        wanted = arguments.event_filter(sources.database, type, worker, step, since, until, labels)
        return list(islice(Search(sources, wanted, after, min(limit, scans.PAGE), archived=archived), limit))

    def replay(self, at: datetime, *, limit: int = 100) -> Moment:
        """The whole system then: what was queued, and who held what. `limit` is for each list of tasks."""
        if not isinstance(at, datetime):
            raise InvalidInput(f"at must be a datetime with a time zone, not {shown(at)}.")
        return moments.at(
            self._runtime.sources, arguments.moment_us(at, "The time"), check_int(limit, "limit", 0, MAX_PAGE)
        )

    def verify(self, digest: str | None = None, *, files: bool = True) -> Verification:
        """Check every chain, projection and file, and that the log has all that an earlier `digest` saw."""
        kept = None if digest is None else digests.parse(digest)
        with self._runtime.sources.apart() as sources:
            return Verifier(sources, kept, with_files=files).run()

    def rebuild(self) -> Rebuild:
        """Make the projections again from the log. Workers may go on meanwhile."""
        with self._runtime.sources.apart() as sources:
            return rebuilding.rebuild(sources)

    def compact(
        self,
        older_than: Duration = DEFAULT_AGE_S,
        *,
        failures_older_than: Duration | None = None,
        archive: Place | None = None,
    ) -> Compaction:
        """Move the events of runs that ended this long ago to the archive, and leave a snapshot of each.

        A failure is any run that did not complete. `archive` is a folder, and is remembered for next time.
        """
        return self._runtime.compact(older_than, failures_older_than, threading.Event(), archive)

    def export(self, file: File, *, run: str | None = None, files: bool = True) -> Export:
        """Write the log as it is now, or a run and its relatives. `files`: with archive and artifacts."""
        run = arguments.name_or_none(run, "The run's id")
        with self._runtime.sources.apart() as sources, ends.writing(file) as out:
            return Exporter(sources, out, run, with_files=files, replaces=ends.is_taken(file)).run()

    def import_(self, file: File) -> Import:
        """Take in an export, whole or not at all. Other writers wait meanwhile."""
        with ends.reading(file) as reader, self._runtime.sources.apart() as sources:
            return take_in(sources, reader)

    def artifact(self, stored: Any) -> Any:
        """A result from a status or an event, with the content of any artifact in place of its reference."""
        return notes.remove(self._runtime.host.storage.artifacts.load(stored))

    aevents = awaitable(events)
    areplay = awaitable(replay)
    averify = awaitable(verify)
    arebuild = awaitable(rebuild)
    acompact = awaitable(compact)
    aexport = awaitable(export)
    aimport_ = awaitable(import_)
    aartifact = awaitable(artifact)
