"""A client of one database, and of its server."""

import json
from collections import Counter
from contextlib import closing, suppress
from http.client import HTTPConnection

from sqlalchemy import NullPool, create_engine, make_url, text

from orchestrator import Orchestrator, Refused
from tests.chaos.soak.errands import errand
from tests.servers.base import HOST

TOKEN = "only-for-the-soak-on-loopback"
# A process caches 16 MiB of runs. With inputs this large, even a server has filled that in the warm-up.
_NOTES = "note " * 12_000
# Each of these must have happened, or the soak says nothing about it.
_EVENTS = {
    "runs": "RunEnded",
    "failed attempts": "TaskFailed",
    "late results": "LateResult",
    "undos": "UndoStarted",
    "waits": "WaitEnded",
    "children": "ChildEnded",
    "fact writes": "FactWritten",
    "compacted runs": "RunSnapshot",
}


class Load:
    def __init__(self, url, port):
        self.app = Orchestrator(url, sagas=[errand])
        self.app.runs()
        self._port = port
        self._started = self._position = self._requests = 0
        self._types = Counter()
        address = make_url(url.replace("postgresql:", "postgresql+psycopg:"))
        self._engine = create_engine(address, poolclass=NullPool)
        with self._engine.begin() as connection:
            connection.execute(text("CREATE TABLE counters (name TEXT PRIMARY KEY, total INTEGER)"))
            connection.execute(text("INSERT INTO counters VALUES ('bookings', 0), ('seen', 0)"))

    def start_errand(self):
        """Every other one goes through the server."""
        number, self._started = self._started, self._started + 1
        given = {"number": number, "notes": _NOTES}
        if number % 2:
            run_id = json.loads(self.request("/api/v1/runs", {"saga": "errand", "input": given}))["id"]
            self.request(f"/api/v1/runs/{run_id}")
        else:
            run_id = self.app.start(errand, given).id
        # One that is undone may have ended already.
        with suppress(Refused):
            self.app.get(run_id).signal("go", number)

    def look_around(self):
        self.request("/metrics")
        self.request(f"/api/v1/events?after={self._position}&limit=20")
        self.follow()

    def follow(self):
        while events := self.app.events(after=self._position, archived=True):
            self._types.update(event.type for event in events)
            self._position = events[-1].position

    def request(self, path, body=None):
        """On a new connection each time, which is what could leak a handle."""
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        with closing(HTTPConnection(HOST, self._port, timeout=60)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            answer = connection.getresponse()
            said = answer.read()
        if answer.status >= 300:
            raise RuntimeError(f"{path} answered {answer.status}: {said}")
        self._requests += 1
        return said

    def is_done(self):
        return not self.app.runs(status=["running", "compensating", "escalated"], limit=1)

    def figures(self):
        self.follow()
        with self._engine.connect() as connection:
            counters = dict(connection.execute(text("SELECT name, total FROM counters")).all())
        return {
            **{name: self._types[kind] for name, kind in _EVENTS.items()},
            "transactions": counters["bookings"],
            "events viewed": counters["seen"],
            "HTTP requests": self._requests,
        }
