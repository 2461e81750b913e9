"""What applications ask of entities, of debounced starts and of the values that workflows have set."""

from contextlib import suppress

from orchestrator import Debounce, NotFound, RunFailed
from tests.simulator.actors.function_bodies import DELAY_S
from tests.simulator.workflow_scenario import HANDLERS, KEYS

PERIOD_S, MAX_WAIT_S = 0.25, 0.6


class EntityClients:
    def __init__(self, world, fleet, clients):
        self._world, self._fleet, self._clients = world, fleet, clients
        self._pick = world.random.choice

    def use(self):
        """A message that is doubled has the same id twice."""
        world, pick = self._world, self._pick
        key, handler, run = pick(KEYS), f"h{pick(range(HANDLERS))}", f"e{next(self._clients.marks)}"
        how = pick(("send", "send", "call", "delayed"))

        def use():
            till, delay = self._clients.app.entity("till", key), DELAY_S if how == "delayed" else None
            with world.call("call entity", key=key, run=run, delay=delay) as call:
                if how == "call":
                    with suppress(RunFailed, TimeoutError):
                        call.answer = till.call(handler, run, id=run, timeout=0.5)
                else:
                    till.send(handler, run, id=run, delay=delay)
            self._read_state(key)

        self._clients.send("start", use)

    def start_debounced(self):
        def start():
            debounce, mark = Debounce("key", PERIOD_S, MAX_WAIT_S), next(self._clients.marks)
            with self._world.call("debounce", mark=mark, period=PERIOD_S, max_wait=MAX_WAIT_S) as call:
                call.answer = self._clients.app.start("burst", mark, debounce=debounce).id

        self._clients.send("start", start)

    def read_all(self):
        world, app = self._world, self._clients.app
        for key in KEYS if world.has("entity") else ():
            self._read_state(key)
        for run in self._clients.streams("run:") if world.has("labels") or world.has("publish") else ():
            with world.call("read values", run=run, published=None) as call:
                call.labels = dict(app.get(run).status().labels)
                call.found = run in [each.id for each in app.runs(labels=call.labels)]
                with suppress(NotFound, TimeoutError):
                    call.published = app.get(run).published("stage", timeout=0)

    def _read_state(self, key):
        with self._world.call("read state", key=key) as call:
            call.answer = self._clients.app.entity("till", key).state().get("calls", [])
