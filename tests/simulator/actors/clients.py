"""What applications ask of the engine while the faults last. Each call has a mark to find its event by."""

from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import count

from orchestrator import Refused, Run
from tests.simulator.actors.context_calls import VOTERS
from tests.simulator.actors.sagas import retry_of


class Clients:
    def __init__(self, world, fleet):
        self._world, self._fleet = world, fleet
        self._pick = world.random.choice
        self.marks = count(1)

    @property
    def app(self):
        return self._world.scheduler.process.app

    def send(self, what, message):
        """Each copy that arrives is handled by some process, which may be a worker's."""
        world = self._world
        for delay_s in world.faults.deliveries(what):
            world.scheduler.spawn(self._pick(self._fleet.living("control", "worker")), message, delay_s)

    def streams(self, kind):
        return [name.removeprefix(kind) for name in self._world.disk.versions if name.startswith(kind)]

    def version_for(self, stream):
        """None, or the one that a careful client would have just read, or an older one."""
        version = self._world.disk.versions.get(stream, 0)
        return self._pick((None, None, version, version, max(version - 1, 1)))

    def start(self, number):
        world, pick = self._world, self._pick
        key = pick([key for key in self._fleet.sagas if key[0] == "main"])
        options = {"delay": pick((None, None, None, 0.2)), "priority": pick((0, 0, 1))}
        budget = world.budget_of("main")

        def start():
            if saga := world.scheduler.process.sagas.get(key):
                with world.call("start", run=f"r{number}"), self._session() as session:
                    self.app.start(saga, number, id=f"r{number}", session=session, budget=budget, **options)

        def run_here():
            with world.call("start", run=f"r{number}"):
                self.app.run(self._fleet.sagas[key], number, id=f"r{number}", budget=budget)
            self._fleet.note_exit(world.scheduler.process)

        if world.has("guest") and world.chance(0.6):
            world.reached["guest"] += 1
            world.scheduler.spawn(self._fleet.guest(), run_here)
        elif number:
            self.send("start", start)
        else:
            # Lost, the first would leave most simulations with nothing to do.
            world.scheduler.spawn(self._fleet.control, start)

    def standalone_task(self):
        [step] = next(saga for saga in self._world.scenario["sagas"] if saga["name"] == "chore")["steps"]
        run, route = (
            f"chore{next(self.marks)}",
            self._pick(({}, {"assign": "agent0"}, {"pin": "agent1"}, {"key": "a"})),
        )

        def enqueue():
            with self._world.call("start", run=run, pin=route.get("pin")):
                self.app.enqueue(
                    "chore", id=run, retry=retry_of(step), on_failure=step["on_failure"], **route
                )

        self.send("start", enqueue)

    def cancel(self):
        def cancel():
            mark = f"cancel {next(self.marks)}"
            with self._world.call("cancel", run=run, mark=mark, expected=expected):
                self._handle(run).cancel(mark, expected_version=expected)

        if run := self.some_run():
            expected = self.version_for(f"run:{run}")
            self.send("cancel", cancel)

    def signal(self):
        if run := self.some_run():
            number, expected = next(self.marks), self.version_for(f"run:{run}")
            payload = self._pick((number, number, f"not a number {number}"))
            name, signal_id = (
                self._pick(("go", "go", "halt")),
                self._pick((None, "first", "first", f"signal {number}")),
            )
            self.send("signal", partial(self.give_signal, run, name, payload, signal_id, expected))

    def give_signal(self, run, name, payload, signal_id=None, expected=None):
        mark = f"sender {next(self.marks)}"
        known = {"run": run, "name": name, "id": signal_id, "mark": mark, "expected": expected}
        with self._world.call("signal", payload=payload, **known), self._session() as session:
            self._handle(run).signal(
                name, payload, id=signal_id, by=mark, session=session, expected_version=expected
            )

    def write_fact(self, key):
        versions = self._world.disk.versions
        self.send("fact", partial(self.put_fact, key, versions.get(f"fact:{key}", 0)))

    def put_fact(self, key, expected):
        mark = f"writer {next(self.marks)}"
        with self._world.call("put", key=key, mark=mark, expected=expected):
            self.app.facts.put(key, {"count": expected + 1}, expected_version=expected, by=mark)

    def take_part(self):
        """In a decision."""
        if names := self.streams("decision:"):
            self.send("ballot", partial(self._take_part, self._pick(names)))

    def _take_part(self, name):
        world, pick = self._world, self._pick
        with world.call("take part", decision=name):
            decision = self.app.decisions.get(name)
            if world.chance(0.15):
                if "auction" in name:
                    # Only a bidder can be given the award. One that has bid already is refused here.
                    with suppress(Refused):
                        decision.bid("agent0", 2)
                decision.override("boss", "agent0" if "auction" in name else "yes", reason="it must be")
            for voter in VOTERS[: pick((0, 2, 3))]:
                if "auction" in name:
                    decision.bid(voter, pick((1, 2)))
                else:
                    decision.cast(voter, pick((True, True, False) if "consensus" in name else ("yes", "no")))
        with world.call("read decision", decision=name) as call:
            call.answer = self.app.decisions.get(name).status().state

    def some_run(self):
        runs = self.streams("run:")
        still_open = self._world.disk.query(
            "SELECT stream FROM orchestrator_runs WHERE ended_us IS NULL ORDER BY 1"
        )
        if still_open and self._world.chance(0.85):
            return self._pick(still_open)[0].removeprefix("run:")
        return self._pick(runs) if runs else None

    def _handle(self, run):
        return Run(self.app._runtime, run)

    def _session(self):
        """Only on SQLite's terms: a server would need a second thread, to record the plan."""
        world = self._world
        if world.has("session") and not world.scenario["server"] and world.chance(0.5):
            return self._own_transaction()
        return nullcontext()

    @contextmanager
    def _own_transaction(self):
        self._world.reached["session"] += 1
        with self.app._runtime.database.user_transaction() as connection:
            yield connection
