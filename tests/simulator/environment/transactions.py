"""One simulated transaction: on SQLite's terms, or on those of a server with many writers."""

import sqlite3

from orchestrator.store.sqlite.connection import SqliteConnection


class Collision(sqlite3.IntegrityError):
    """Another transaction has begun the same stream first."""


class Line(SqliteConnection):
    def __init__(self, world):
        super().__init__(world.disk.raw.execute)
        self.topics = set()
        self.appended = set()
        # The log's position and the steady clock at its start, and its least reading of the log's clock.
        self.began, self.began_at = world.disk.position, world.scheduler.now
        self.earliest_us = world.scheduler.now_us()
        self.process = world.scheduler.process
        self._world = world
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

    def append(self, events, *, return_positions):
        self.appended.update(event[0] for event in events)
        return super().append(events, return_positions=return_positions)

    def now_us(self):
        now_us = self._world.scheduler.now_us()
        self.earliest_us = min(self.earliest_us, now_us)
        return now_us

    def notify(self, topic):
        self.topics.add(topic)

    def begin_writing(self):
        """All share one connection, so from here to the end no other fiber may run."""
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


class ServerLine(Line):
    """Others run, and commit, between its statements until its first write. It holds its locks meanwhile."""

    is_only_writer = False

    def __init__(self, world):
        super().__init__(world)
        # Whether a lock may be found held. Not in a caller's transaction, which could not wait for it.
        self.meets_rivals = not self._was_atomic

    def lock_and_read(self, heads, *, lock):
        self._round_trip()
        known = self._world.disk.versions
        locked = {
            name for name in sorted(lock) if (name in known or name in self.appended) and self._take(name)
        }
        rows = super().lock_and_read(heads, lock=lock)[0]
        self._round_trip()
        return rows, locked

    def try_lock(self, name):
        self._round_trip()
        return self._take(f"name {name}")

    def append(self, events, *, return_positions):
        self._round_trip()
        if any(event[1] == 1 and event[0] in self._world.disk.versions for event in events):
            raise Collision
        return super().append(events, return_positions=return_positions)

    def end(self, *, commit):
        super().end(commit=commit)
        locks = self._world.disk.locks
        for name in [name for name, holder in locks.items() if holder is self]:
            del locks[name]

    def _round_trip(self):
        if not self._world.scheduler.is_atomic:
            self._world.faults.round_trip()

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
