"""A process's `Database` in a simulation. Its commits are slow, fail, and lose their answers."""

import sqlite3
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial

from greenlet import GreenletExit

from orchestrator import StoreError
from orchestrator.errors import Unreachable
from orchestrator.store.assumptions import Stale
from orchestrator.store.database import Busy, Database
from tests.simulator.environment.threads import Lock
from tests.simulator.environment.transactions import Collision, Line, ServerLine

# On a server, a process that has heard nothing for this long looks for itself.
SAFETY_NET_S = 1.0


class SimulatedDatabase(Database):
    name = "simulated"
    driver_error = sqlite3.Error

    def __init__(self, world):
        self.has_many_writers = world.scenario["server"]
        self._world, self._disk, self._scheduler = world, world.disk, world.scheduler
        self._kind = partial(ServerLine if self.has_many_writers else Line, refresh_epoch=self.refresh_epoch)
        self._open_writes = 0
        # How often a notification of each topic has raised the epoch.
        self._heard = Counter()
        self._writing, self._lending = Lock(world.scheduler), Lock(world.scheduler)
        self._epoch = self._changes = 0
        self._heard_at = world.scheduler.now
        self._lent = None

    @property
    def epoch(self):
        return self._epoch

    def epoch_of(self, topics):
        unheard = sum(times for topic, times in self._heard.items() if topic not in topics)
        return self._epoch - unheard

    def has_spare_writer(self):
        return self.has_many_writers

    def write(self, work):
        world = self._world
        with nullcontext() if self.has_many_writers else self._writing:
            self.write_requested_at = self._scheduler.now
            world.faults.linger("before a commit")
            fault = world.faults.of_commit()
            if fault == "repeated transaction":
                self._transact(work, commit=False)
                self.generation += 1
            is_found = fault == "lost commit answer" and self.has_many_writers and world.chance(0.5)
            result = self._transact(work, commit=fault != "failed commit", loses_answers=is_found)
            world.faults.linger("after a commit")
            self._fail(None if is_found else fault)
            return result

    def read(self, work, *, following=False):
        self._refuse_the_dead()
        line = self._kind(self._world)
        was_atomic, self._scheduler.is_atomic = self._scheduler.is_atomic, True
        try:
            result = work(line)
        finally:
            self._scheduler.is_atomic = was_atomic
        # What was read may be out of date by the time that it is used.
        self._world.faults.linger("after a read")
        return result

    @contextmanager
    def user_transaction(self, idle_timeout_s=None, claim=None):
        with self._lending:
            yield from self._lend()

    def _lend(self):
        faults = self._world.faults
        faults.linger("before a commit")
        # It cannot wait for a lock once it has written, so it waits here.
        while any(not holder.process.is_dead for holder in self._disk.locks.values()):
            self._scheduler.park(0.01)
        fault, line = faults.of_commit(), self._kind(self._world)
        line.meets_rivals, self._lent, committed = False, line, False
        line.begin_writing()
        try:
            with self._disk.engine.begin() as connection:
                yield connection
            committed = fault != "failed commit"
        finally:
            line.end(commit=committed)
        if committed:
            self._publish(line, None)
        faults.linger("after a commit")
        self._fail(fault)

    def join(self, caller, work):
        return work(self._lent)

    def now_us(self):
        return self._scheduler.now_us()

    def refresh_epoch(self):
        if not self.has_many_writers:
            self._epoch += self._changes != self._disk.changes
            self._changes = self._disk.changes
        elif self._scheduler.now - self._heard_at > SAFETY_NET_S:
            self._epoch, self._heard_at = self._epoch + 1, self._scheduler.now
        return self._epoch

    def refresh_interval_s(self):
        return self._world.scenario["poll"]

    @contextmanager
    def listening(self, topics, wake):
        listener = self, set(topics), wake, self._scheduler.process
        self._disk.listeners.append(listener)
        try:
            yield
        finally:
            self._disk.listeners.remove(listener)

    def clone(self):
        return SimulatedDatabase(self._world)

    def default_folder(self, kind):
        return str(self._world.folder / kind)

    def recreate_tables(self, tables):
        """A simulation empties tables, and drops none."""

    def diagnose(self):
        return []

    def blockers(self, streams=None):
        return []

    def check_health(self):
        self._refuse_the_dead()

    def close(self):
        """It has no connection of its own."""

    def _transact(self, work, *, commit, loses_answers=False):
        self._refuse_the_dead()
        if not self.has_many_writers:
            self.refresh_epoch()
        line = self._kind(self._world)
        self._open_writes += 1
        try:
            result = work(line)
            if self._open_writes > 1 and line.on_commit_sent:
                self._world.reached["overlapping commits"] += 1
            line.commit()
        except BaseException as error:
            line.end(commit=False)
            if isinstance(error, Stale):
                self._world.reached["stale cache"] += 1
            if isinstance(error, Collision):
                self._world.reached["two starts of one stream"] += 1
                raise Busy("Another transaction has begun the same stream.") from error
            raise
        finally:
            self._open_writes -= 1
        line.end(commit=commit)
        if loses_answers:
            self._world.reached["commit found after its answer was lost"] += 1
            line.lose_answers()
        if commit:
            self._publish(line, self)
            self._changes += bool(line.appended or line.topics)
        return result

    def _publish(self, line, sender):
        self._disk.changes += bool(line.appended or line.topics)
        for database, topics, wake, process in self._disk.listeners:
            if database is not sender and topics & line.topics and not process.is_dead:
                for delay_s in self._world.faults.deliveries("wake-up"):
                    self._scheduler.call_later(delay_s, partial(database._hear, wake, topics & line.topics))

    def _hear(self, wake, topics):
        if self.has_many_writers:
            self._epoch += len(topics)
            self._heard.update(topics)
        self.refresh_epoch()
        wake()

    def _fail(self, fault):
        if fault in ("failed commit", "lost commit answer"):
            # The process connects again, and then trusts nothing that it had read.
            self._epoch += 1
            if fault == "failed commit":
                raise StoreError("The commit failed, and nothing was written.")
            raise Unreachable("The connection was lost during a commit, whose outcome is not known.")

    def _refuse_the_dead(self):
        if self._scheduler.process.is_dead:
            raise GreenletExit
