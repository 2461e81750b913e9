"""The simulated processes. Each has a real `Orchestrator`, and so caches of its own."""

from contextlib import suppress
from functools import partial
from math import inf
from unittest.mock import patch

from sqlalchemy import text

from orchestrator import Orchestrator, Queue, StoreError, Trigger, View
from orchestrator.worker import crash_isolation
from orchestrator.worker.settings import settings_from
from orchestrator.worker.worker import Worker
from tests.simulator.actors import sagas
from tests.simulator.actors.agents import Agent
from tests.simulator.actors.workflows import Code
from tests.simulator.environment.database import SimulatedDatabase

_NOTE = text("INSERT INTO viewed VALUES (:position)")


def _view():
    view = View("results")

    @view.on("TaskCompleted")
    def note(event, session):
        session.execute(_NOTE, {"position": event.position})

    return view


class Fleet:
    def __init__(self, world):
        scenario = world.scenario
        self._world, self._scheduler = world, world.scheduler
        if scenario["called"]:
            code = Code(world)
            self.sagas, self._entities = code.sagas, [code.till] if world.has("entity") else []
        else:
            described = [each for each in scenario["sagas"] if each["version"] is not None]
            self.sagas = {(each["name"], each["version"]): sagas.build(world, each) for each in described}
            self._entities = []
        triggers = [Trigger(self.sagas["echo", 1], on="alarm", max_depth=2)] if world.has("trigger") else []
        queues = [Queue(name, **settings) for name, settings in scenario["queues"].items()]
        self._views = [_view()] if world.has("view") else []
        # The one process that no crash or pause strikes.
        self.control = self._process("control", "control", queues=queues, triggers=triggers)
        world.on_crash = self._replace

    def launch(self):
        """Once the control process has recorded the queues' settings."""
        world = self._world
        for described in world.scenario["workers"]:
            self._start_worker(described)
        if any(map(world.has, ("remote", "lone task", "decision"))):
            for name in ("agent0", "agent1"):
                self._start_agent(name)

    def living(self, *kinds):
        return [each for each in self._world.processes if each.ended is None and each.kind in kinds]

    def guest(self):
        """A process for `app.run`, which works on one run alone."""
        return self._process("guest", "guest")

    def note_exit(self, process):
        """Its threads live on, so a step that hangs can still give a late result."""
        process.ended = self._scheduler.now
        self._world.faults.disturb(process, inf, "exit")

    def _process(self, name, kind, lacks=(), **declared):
        process = self._world.new_process(name, kind)
        process.sagas = {key: saga for key, saga in self.sagas.items() if list(key) not in lacks}
        folder = self._world.folder
        declared |= {"sagas": process.sagas.values(), "entities": self._entities, "views": self._views}
        process.app = Orchestrator(folder / "unused.db", archive=folder, **declared)
        process.app._runtime.use(SimulatedDatabase(self._world))
        process.successor = None
        return process

    def _start_worker(self, described):
        def work():
            # A worker whose first commit fails, or that cannot finish its stop, ends with that error.
            with suppress(StoreError):
                process.worker.run()
            self.note_exit(process)
            self._replace(process)

        process = self._process(described["name"], "worker", described["lacks"])
        options = {name: value for name, value in described.items() if name != "lacks"}
        with (
            patch.object(crash_isolation, "PROCESS", crash_isolation.IsolationGate()),
            patch.object(self._world.loops, "owner", process),
        ):
            process.worker = Worker(process.app._runtime.config, settings_from(**options))
        process.successor = partial(self._start_worker, described)
        self._scheduler.spawn(process, work)

    def _start_agent(self, name):
        process = self._process(name, "agent")
        process.successor = partial(self._start_agent, name)
        self._scheduler.spawn(process, Agent(self._world, process).work)

    def _replace(self, process):
        """As a supervisor would, under the same name."""
        successor, process.successor = process.successor, None
        if successor is not None:
            self._scheduler.spawn(self.control, successor, self._world.random.choice((0.01, 0.3, 1)))
