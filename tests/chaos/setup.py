"""One set-up's disk, servers and processes."""

import itertools
import os
import signal
import threading
import time
from contextlib import closing, suppress
from typing import NamedTuple

from orchestrator import Orchestrator, StoreError
from orchestrator.clock import steady
from tests.chaos import orders
from tests.chaos.cluster import Cluster
from tests.chaos.disk import Disk
from tests.chaos.express import account
from tests.chaos.fork_server import Nursery
from tests.chaos.receipts import Receipts
from tests.chaos.rig import Rig
from tests.servers.brokers import Redis

SETUPS = ("sqlite", "postgres", "dramatiq")
WORKERS, SLOTS, CLIENTS, LEASE_S = 4, 8, 2, 1
APP = "tests.chaos.shipping"
PATIENCE_S = 120
_DATABASE_FAILED = 4


class Stuck(Exception):
    """What the trial was waiting for did not come."""


class Member(NamedTuple):
    role: str
    command: tuple
    pid: int


class Stage(Rig):
    def __init__(self, setup, folder, seed, count):
        super().__init__()
        self.setup, self.folder, self.seed, self.count = setup, folder, seed, count
        self.members = {}
        # Of all that have been members.
        self.names = []
        self.released = 0
        # The processes that ended when nobody had killed them, in words.
        self.crashes = []
        self._serial = itertools.count(1)
        self._thaws = {}
        self._have_worked = set()

    def _open(self):
        # A failover needs room for two servers.
        self.disk = self.enter_context(Disk(self.folder / "disk", 256 * 2**20 + self.count * 75_000))
        self.cluster = None if self.setup == "sqlite" else self.enter_context(Cluster(self.disk.path))
        self.redis = self.enter_context(Redis()) if self.setup == "dramatiq" else None
        url = self.cluster.url if self.cluster else f"sqlite:///{self.disk.path}/log.db"
        environment = {
            "ORCHESTRATOR_DB": url,
            "ORCHESTRATOR_LEASE": f"{LEASE_S}s",
            "LOGISTICS_DIR": "services",
            "CHAOS_BROKER": self.redis.url() if self.redis else "",
        }
        self.nursery = self.enter_context(closing(Nursery(self.folder, environment)))
        self.callback(self.wait_for_thaws)
        self.app = self.enter_context(Orchestrator(url, entities=[account]))
        self.app.runs()
        orders.open_accounts(self.folder / "services", self.count)
        self.release(0)
        self.start("follower", ("tests.chaos.follower",))
        for place in range(CLIENTS):
            self.start(f"client{place}", ("tests.chaos.client", self.seed, place, CLIENTS))
        for _ in range(WORKERS):
            self.start("worker", ())

    @property
    def postgres(self):
        return self.cluster and self.cluster.primary

    def release(self, more):
        """Lets the clients start that many more orders."""
        self.released = min(self.released + more, self.count)
        (draft := self.folder / "released.new").write_text(str(self.released))
        draft.replace(self.folder / "released")

    def all_placed(self):
        """Whether the start of every released order has been acknowledged."""
        for place in range(min(CLIENTS, self.released)):
            word, _, number = Receipts(self.folder, f"client{place}").last().partition(" ")
            if word in ("", "starting") or int(number) + CLIENTS < self.released:
                return False
        return True

    def name_of(self, role):
        return next(name for name, member in self.members.items() if member.role == role)

    def holders(self):
        """The workers that hold claims, by the log."""
        names = {each.name for each in self.app.workers() if each.running}
        self._have_worked |= names
        return names

    def awake(self):
        self._thaws = {name: thaw for name, thaw in self._thaws.items() if thaw.is_alive()}
        return self.members.keys() - self._thaws.keys()

    def open_runs(self, limit):
        return len(self.app.runs(status=["running", "compensating"], limit=limit))

    def is_at_rest(self):
        return self.all_placed() and not self.open_runs(1)

    def kill(self, name):
        member = self.members.pop(name)
        code = self.nursery.kill(member.pid)
        # A worker may refuse to begin on a failing database, but one that has begun must outlast it.
        refused = member.role == "worker" and code == _DATABASE_FAILED and name not in self._have_worked
        if code != -signal.SIGKILL and not refused:
            self.crashes.append(f"{name} ended with code {code}: {self.nursery.output(name)[-500:]}")
        return member

    def kill_all(self):
        self.wait_for_thaws()
        for name in list(self.members):
            self.kill(name)

    def replace(self, name):
        self.start(*self.kill(name)[:2])

    def freeze(self, name, seconds):
        group = self.members[name].pid
        os.killpg(group, signal.SIGSTOP)
        # By a thread, since our own next read may have to wait for the frozen process.
        self._thaws[name] = threading.Timer(seconds, os.killpg, (group, signal.SIGCONT))
        self._thaws[name].start()

    def wait_for_thaws(self):
        for thaw in self._thaws.values():
            thaw.join()

    def within(self, seconds, condition):
        """The condition's first true value, or None. Meanwhile it replaces the processes that end."""
        deadline = steady() + seconds
        while True:
            for name in self.awake():
                if self.nursery.has_ended(self.members[name].pid):
                    self.replace(name)
            with suppress(StoreError):
                if value := condition():
                    return value
            if steady() > deadline:
                return None
            time.sleep(0.02)

    def wait_until(self, what, condition):
        if not self.within(PATIENCE_S, condition):
            raise Stuck(f"waited {PATIENCE_S} s until {what}")

    def command(self, *arguments):
        """Runs `orchestrator` to its end. Gives its exit code and output."""
        name = f"{arguments[0]}-{next(self._serial)}"
        pid = self.nursery.start(name, "orchestrator", *arguments)
        self.wait_until(f"`{arguments[0]}` ended", lambda: self.nursery.has_ended(pid))
        return self.nursery.kill(pid), self.nursery.output(name)

    def start(self, role, command):
        name = f"{role}-{next(self._serial)}"
        if role == "worker" and self.redis:
            command = "dramatiq", f"{APP}:broker", "--processes", 1, "--threads", SLOTS
        elif role == "worker":
            command = "orchestrator", "worker", APP, "--concurrency", SLOTS, "--name", name
        self.members[name] = Member(role, command, self.nursery.start(name, *command))
        self.names.append(name)
