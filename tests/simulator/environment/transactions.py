"""One simulated transaction: on SQLite's terms, or on those of a server with many writers."""

import sqlite3
from functools import partial
from types import SimpleNamespace

from orchestrator.store.sqlite.connection import WriteConnection
from orchestrator.store.statement_builders import PROVISIONAL_ORIGIN


class Collision(sqlite3.IntegrityError):
    """Another transaction has begun the same stream first."""


class Line(WriteConnection):
    """Others run, and commit, between an optimistic transaction's decisions and its taking the lock."""

    def __init__(self, world, refresh_epoch):
        self._world, self._refresh_epoch = world, refresh_epoch
        super().__init__(world.disk.raw, self._begin)
        # Only the simulator ends transactions.
        self.raw = SimpleNamespace(execute=lambda commit: None)
        self.clock_offset_us = self._last_offset_us = 0
        self.topics = set()
        self.appended = set()
        # The log's position and the steady clock at its start, and its least reading of the log's clock.
        self.began, self.began_at = world.disk.position, world.scheduler.now
        self.earliest_us = world.scheduler.now_us()
        self.process = world.scheduler.process
        self._was_atomic = world.scheduler.is_atomic
        self._has_written = False

    def rows(self, statement, **parameters):
        if statement.clause.is_dml:
            self.begin_writing()
        return super().rows(statement, **parameters)

    def insert(self, statement, rows):
        if rows:
            self.begin_writing()
            super().insert(statement, rows)

    def append(self, events):
        self.appended.update(event[0] for event in events)
        return super().append(events)

    def now_us(self):
        now_us = super().now_us()
        self.earliest_us = min(self.earliest_us, now_us)
        return now_us

    def notify(self, topic):
        self.topics.add(topic)

    def lose_answers(self):
        """The commit is found in the log afterwards, but what it has read is lost."""
        for _, _, result in self._reads_after_commit:
            result.clear()
            result.done = False

    def begin_writing(self):
        """All share one connection, so from here to the end no other fiber may run."""
        self.check_assumptions()
        if not self._has_written:
            self._has_written = self._world.scheduler.is_atomic = True
            self._execute("SAVEPOINT simulated")

    def end(self, *, commit):
        if self._has_written:
            if not commit:
                self._execute("ROLLBACK TO simulated")
            self._execute("RELEASE simulated")
            self._world.scheduler.is_atomic = self._was_atomic
        if commit and self.appended:
            self._world.disk.note_commit(self)

    def _begin(self, _connection, _statement):
        if self.is_optimistic:
            self._round_trip()
        return self._refresh_epoch()

    def _round_trip(self):
        if not self._world.scheduler.is_atomic:
            self._world.faults.round_trip()


class ServerLine(Line):
    """Others run, and commit, between its statements until its first write. It holds its locks meanwhile.

    Its inserts wait for its first round trip, which for an optimistic transaction is the commit.
    """

    def __init__(self, world, refresh_epoch):
        # No epoch can show that nobody else has written.
        super().__init__(world, lambda: None)
        # Whether a lock may be found held. Not in a caller's transaction, which could not wait for it.
        self.meets_rivals = not self._was_atomic
        self.has_waited = False
        self._unsent = []
        self._positions = {}

    def lock_and_read(self, heads, *, lock):
        self.check_assumptions()
        self._round_trip()
        locked = self._lock(lock)
        rows = super().lock_and_read(heads, lock=lock)[0]
        self._round_trip()
        return rows, locked

    def try_lock(self, name):
        self.check_assumptions()
        self._round_trip()
        return self._take(f"name {name}")

    def rows(self, statement, **parameters):
        self.wait()
        return super().rows(statement, **parameters)

    def append(self, events):
        self._send(partial(self._append, events))
        return lambda: self._positions

    def insert(self, statement, rows):
        self._send(partial(self._insert, statement, rows))

    def holds(self, assumptions):
        return self._lock(assumptions.locks) == assumptions.locks and super().holds(assumptions)

    def check_assumptions(self):
        unsent, self._unsent, self.has_waited = self._unsent, [], True
        super().check_assumptions()
        for write in unsent:
            write()

    def wait(self):
        if self._unsent:
            self.check_assumptions()
        self.has_waited = True

    def commit(self):
        if self.on_commit_sent is not None:
            self.on_commit_sent()
        self.wait()
        super().commit()

    def lose_answers(self):
        super().lose_answers()
        self._positions = {}

    def end(self, *, commit):
        super().end(commit=commit)
        locks = self._world.disk.locks
        for name in [name for name, holder in locks.items() if holder is self]:
            del locks[name]

    def _send(self, write):
        if self.is_optimistic and not self.has_waited:
            self._unsent.append(write)
        else:
            write()

    def _append(self, events):
        self.check_assumptions()
        self._round_trip()
        if any(event[1] == 1 and event[0] in self._world.disk.versions for event in events):
            raise Collision
        self._positions = self._positions | super().append(events)()

    def _insert(self, statement, rows):
        names = [column.name for column in statement.columns]
        if "origin" in names:
            rows = [dict(zip(names, row, strict=True)) for row in rows]
            for row in rows:
                if row["origin"] >= PROVISIONAL_ORIGIN:
                    row["origin"] = self._positions[row["stream"]]
            rows = [tuple(row.values()) for row in rows]
        super().insert(statement, rows)

    def _lock(self, streams):
        known = self._world.disk.versions
        return {
            name for name in sorted(streams) if (name in known or name in self.appended) and self._take(name)
        }

    def _take(self, name):
        world = self._world
        holder = world.disk.locks.get(name)
        if holder is None or holder.process.is_dead:
            if self.meets_rivals and world.faults.is_held_by_stranger(name):
                return False
            holder = world.disk.locks[name] = self
        if holder is not self:
            world.reached["lock held by a rival"] += 1
        return holder is self
