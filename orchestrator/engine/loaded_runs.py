"""This module loads and locks the runs that one transaction works on.

`LoadedRuns` takes each run out of the process's cache. It then either assumes that the run is current, which
the commit checks, or locks it and applies any newer events. A changed run goes back only after the commit, so
a rollback leaves nothing uncommitted in the cache.
"""

from collections.abc import Collection, Iterable
from contextlib import nullcontext

from orchestrator import garbage_collection
from orchestrator.engine.cache import ProcessCache
from orchestrator.engine.run_stream import Stream, apply_record
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import Record
from orchestrator.queries.run_search import no_such_run
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy
from orchestrator.store.statement_builders import PROVISIONAL_ORIGIN

# A stream above this size is always locked first. A wrong assumption would mean replaying it.
_MAX_ASSUMED_BYTES = 256 * 1024
_MANY_EVENTS = 5_000


class UnreadableRelative(Unreadable):
    """A command has spread to a related run, such as a parent or child, that this release cannot read.

    The command is half applied, so its transaction must be rolled back.
    """


class LoadedRuns:
    """`LoadedRuns` holds the runs that one transaction has read, and knows which of them it has locked.

    A root run and all its descendants share one lock, so a transaction that may change one of them may change
    them all. A run that the transaction assumes to be current counts as locked, because checking that
    assumption takes the lock.
    """

    def __init__(self, connection: Connection, cache: ProcessCache, epoch: int) -> None:
        self.connection = connection
        self.cache = cache
        self.epoch = epoch
        self.streams: dict[str, Stream] = {}
        # The streams that were read without getting their lock. They must not be changed.
        self.unlocked: set[str] = set()
        # The hash of the latest event of each cached stream, as it was when this transaction took the stream.
        self._heads_when_taken: dict[str, bytes] = {}
        # The streams of the process's other transaction, whose commit is on its way. None if there is none.
        self.in_flight: Collection[str] | None = None
        # The streams of which an overlapping transaction has had a copy too, which may be newer.
        self.shared: set[str] = set()
        self._generation = cache.generation
        self._locked_roots: set[str] = set()
        self._read_errors: dict[str, Unreadable] = {}
        self._now_us: int | None = None

    @property
    def now_us(self) -> int:
        """The database's time in microseconds, as last read.

        It is read again after `refresh_clock`, and on PostgreSQL also after each lock and each read of a run.
        """
        if self._now_us is None:
            self._now_us = self.connection.now_us()
        return self._now_us

    def refresh_clock(self) -> None:
        """Makes the next use of `now_us` read the database's clock again."""
        self._now_us = None

    def try_lock(self, name: str) -> bool:
        """Takes the lock called `name` until the transaction ends, or returns False if it is taken.

        The clock is refreshed, so that `now_us` is later than anything that the lock's last holder wrote.
        """
        self.refresh_clock()
        return self.connection.try_lock(name)

    def load(self, stream_ids: Iterable[str], lock: bool, *, are_current: bool | None = None) -> None:
        """Brings these runs and their root runs up to date in memory.

        With `lock`, it also locks the runs that no other transaction has locked. This takes at most one round
        trip, or two for a child run that is new to this process. It takes none if the transaction is
        optimistic, and all the runs are cached and probably current. A caller that knows better whether they
        are passes `are_current`.
        """
        if children := self._fetch([*stream_ids], lock, are_current):
            self._fetch([name for child in children for name in (child.root, child.id)], lock, False)
            for child in children:
                if root := self.streams.get(child.root):
                    child.root_origin = root.origin
                else:
                    self._mark_unreadable(child.id, Unreadable(f"The root of {child.id!r} cannot be read."))

    def load_unless_new(self, stream_ids: list[str]) -> None:
        """Loads, without locking, those of these runs that exist. Most callers are about to start them.

        An optimistic transaction assumes that none of them exists, unless it knows better.
        """
        cache = self.cache
        # A second insert of a run that is being committed would leave an error in PostgreSQL's log.
        if self.in_flight and any(each in self.in_flight for each in stream_ids):
            raise Busy("A run with this id is held by another transaction.")
        if self.connection.is_optimistic and not any(
            each in self.streams or each in cache.streams or each in cache.unreadable for each in stream_ids
        ):
            self.connection.assume(-1).heads.update(dict.fromkeys(stream_ids, b""))
        else:
            self.load(stream_ids, lock=False)

    def get(self, stream_id: str, lock: bool) -> Stream:
        """Loads a run and returns it, locked if `lock` is true.

        Raises `NotFound` or `Unreadable`, or `Busy` if another transaction has the lock.
        """
        self.load((stream_id,), lock)
        stream = self.peek_or_raise(stream_id)
        if stream is None:
            raise no_such_run(stream_id)
        if lock and stream_id in self.unlocked:
            raise Busy(f"Run {stream.state.id!r} is held by another transaction.")
        return stream

    def peek_or_raise(self, stream_id: str) -> Stream | None:
        """Returns a loaded run, or None if it does not exist. Raises `Unreadable` if it could not be read."""
        if stream_id in self._read_errors:
            raise self._read_errors[stream_id]
        return self.streams.get(stream_id)

    def relative(self, stream_id: str, of: Stream) -> Stream | None:
        """Returns a run that shares its root run with `of`, or None unless it is loaded and locked.

        Raises `UnreadableRelative` if the run could not be read.
        """
        if stream_id in self._read_errors:
            self.cache.unreadable_trees[of.id] = message = (
                f"Run {of.state.id!r} has a relative that cannot be read. {self._read_errors[stream_id]}"
            )
            raise UnreadableRelative(message)
        return None if stream_id in self.unlocked else self.streams.get(stream_id)

    def return_to_cache(self) -> None:
        """Caches the runs that may still get commands. Call it only once the transaction has committed."""
        cached, streams = self.cache.streams, []
        if self.cache.generation != self._generation:
            return
        for stream in self.streams.values():
            state = stream.state
            # A new run's position is unknown if the answer to its commit was lost.
            if (
                state.ended_us is None or state.open or state.children
            ) and stream.origin < PROVISIONAL_ORIGIN:
                stream.epoch = -1 if stream.id in self.shared else self.epoch
                streams.append(stream)
            else:
                cached.take(stream.id)
        if streams:
            cached.put(streams)

    def return_unchanged_to_cache(self) -> None:
        """Puts back the cached runs that this transaction has not changed, after its assumptions have failed.

        One of them may be the stale one, so they will all be read again before they are used.
        """
        heads = self._heads_when_taken
        unchanged = [each for each in self.streams.values() if heads.get(each.id) == each.hash]
        for stream in unchanged:
            stream.put_in_doubt()
        if self.cache.generation == self._generation:
            self.cache.streams.put(unchanged)

    def _fetch(self, pending: list[str], lock: bool, are_current: bool | None) -> list[Stream]:
        """Reads and applies the new events of the runs in `pending`, and of their root runs where known.

        Only a cached child run knows its root in advance. Returns the other child runs, whose roots the
        caller must fetch next.
        """
        streams, take, connection = self.streams, self.cache.streams.take, self.connection
        known_versions: dict[str, int] = {}
        may_assume = lock and connection.is_optimistic and (are_current or not connection.has_begun)
        may_assume = may_assume and are_current is not False
        for stream_id in pending:
            if stream_id not in streams:
                if (stream := take(stream_id)) is None:
                    known_versions[stream_id], may_assume = 0, False
                    continue
                streams[stream_id], known_versions[stream_id] = stream, stream.state.version
                self._heads_when_taken[stream_id] = stream.hash
                if stream.size_bytes > _MAX_ASSUMED_BYTES:
                    may_assume = connection.is_optimistic = False
                may_assume = may_assume and self._may_assume(stream, bool(are_current))
                if stream.root_origin:
                    pending.append(stream.root)
            elif lock and stream_id in self.unlocked:
                known_versions[stream_id], may_assume = streams[stream_id].state.version, False
        if not known_versions:
            return []
        if may_assume:
            self._assume_current([streams[stream_id] for stream_id in known_versions])
            return []
        return self._read(known_versions, lock)

    def _may_assume(self, stream: Stream, is_likely_current: bool) -> bool:
        """Returns whether a cached run is likely enough to be current for a transaction to assume that it is.

        That is so if a single worker is running all its open tasks. It is also so if no other process seems
        to have written since the run was cached, unless several workers are running its tasks.
        """
        if stream.is_contended or (stream.root != stream.id and not stream.root_origin):
            return False
        owner, are_all_running = None, True
        for task in stream.state.open.values():
            if task.phase != "running":
                are_all_running = False
            elif owner is None:
                owner = task.owner
            elif task.owner != owner:
                return False
        return (are_all_running and owner is not None) or is_likely_current or stream.epoch == self.epoch

    def _assume_current(self, streams: list[Stream]) -> None:
        assumptions = self.connection.assume(min([stream.epoch for stream in streams]))
        roots = {stream.root for stream in streams}
        assumptions.heads.update({stream.id: stream.hash for stream in streams})
        assumptions.locks |= roots - self._locked_roots
        self._locked_roots |= roots

    def _read(self, known_versions: dict[str, int], lock: bool) -> list[Stream]:
        """Reads and applies the events after the known versions. Returns the child runs of unknown roots."""
        streams = self.streams
        roots = {self._root_of(stream_id) for stream_id in known_versions} if lock else ()
        # The read of a stream in doubt begins one event earlier, to see whether that event is still stored.
        in_doubt = {each for each, version in known_versions.items() if version and streams[each].is_in_doubt}
        rows, locked = self.connection.lock_and_read(
            known_versions | {each: known_versions[each] - 1 for each in in_doubt}, lock=roots
        )
        records = list(map(Record._make, rows))
        if in_doubt and (lost := self._drop_if_lost(in_doubt, records)):
            return self._read(known_versions | dict.fromkeys(lost, 0), lock)
        with garbage_collection.paused() if len(records) > _MANY_EVENTS else nullcontext():
            self._apply_new(records, known_versions)
        self._locked_roots.update(locked)
        self.refresh_clock()
        children = []
        for stream_id, version in known_versions.items():
            is_locked = self._root_of(stream_id) in self._locked_roots
            if is_locked:
                self.unlocked.discard(stream_id)
            else:
                self.unlocked.add(stream_id)
            if (stream := streams.get(stream_id)) is None:
                continue
            if stream.root != stream_id and not stream.root_origin:
                children.append(stream)
            if version:
                stream.is_contended = stream.state.version > version or (lock and not is_locked)
            if stream.size_bytes > _MAX_ASSUMED_BYTES:
                self.connection.is_optimistic = False
        return children

    def _apply_new(self, records: list[Record], known_versions: dict[str, int]) -> None:
        graph_of = self.cache.plans.lookup_with_connection(self.connection)
        for record in records:
            if record.version <= known_versions[record.stream]:
                continue
            if record.stream in self.cache.unreadable_trees:
                self._mark_unreadable(record.stream, Unreadable(self.cache.unreadable_trees[record.stream]))
            elif record.stream not in self._read_errors:
                try:
                    if (stream := self.streams.get(record.stream)) is None and record.version > 1:
                        # The read has begun where the run last continued as new.
                        first = log.of_stream(self.connection, record.stream, limit=1)[0]
                        stream = apply_record(graph_of, None, first)
                    self.streams[record.stream] = apply_record(graph_of, stream, record)
                except Unreadable as error:
                    self._mark_unreadable(record.stream, error)

    def _drop_if_lost(self, stream_ids: set[str], records: list[Record]) -> list[str]:
        """Forgets those of the streams whose latest event is not among `records`, and returns their ids."""
        stored = {record.hash for record in records}
        lost = [each for each in stream_ids if self.streams[each].hash not in stored]
        for stream_id in stream_ids:
            self.streams[stream_id].is_in_doubt = False
        for stream_id in lost:
            del self.streams[stream_id], self._heads_when_taken[stream_id]
        return lost

    def _root_of(self, stream_id: str) -> str:
        stream = self.streams.get(stream_id)
        return stream_id if stream is None else stream.root

    def _mark_unreadable(self, stream_id: str, error: Unreadable) -> None:
        self.streams.pop(stream_id, None)
        self._read_errors[stream_id] = error
        self.cache.unreadable.add(stream_id)
        self.cache.log_once(f"{error} Its tasks are left alone.")
