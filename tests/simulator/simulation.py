"""One seed's story: a storm of faults and commands, then calm until all is at rest, then the evidence."""

import json
import shutil
from functools import partial
from operator import itemgetter
from types import SimpleNamespace

from tests.simulator.actors.approvers import Approvers
from tests.simulator.actors.clients import Clients
from tests.simulator.actors.entity_clients import EntityClients
from tests.simulator.actors.operators import Operators
from tests.simulator.actors.processes import Fleet
from tests.simulator.actors.readers import Readers
from tests.simulator.scenario import Generator
from tests.simulator.workflow_scenario import WorkflowGenerator
from tests.simulator.world import World

_ROUND_S = 0.15
# Longer than any lease, delay and clock jump together. With no run's event for this long, none will come.
_STUCK_S = 30
_LONGEST_CALM_S = 300
_UNDER_WAY = """
    SELECT 1 FROM orchestrator_tasks
    WHERE phase IN ('ready', 'running', 'delayed') OR (phase = 'waiting' AND due_us)
    UNION SELECT 1 FROM orchestrator_decisions WHERE due_us UNION SELECT 1 FROM orchestrator_reminders
"""
_VIEW_IS_PAST = "SELECT 1 FROM orchestrator_views WHERE position >= ?"
_WAITING = (
    "SELECT stream, task FROM orchestrator_tasks WHERE phase = 'waiting' AND due_us IS NULL ORDER BY 1, 2"
)
_WAIT = """
    SELECT version, data FROM orchestrator_events WHERE stream = ? AND type = 'WaitStarted'
    AND json_extract(data, '$.task') = ? ORDER BY version DESC LIMIT 1
"""


def has_workflows(seed):
    return seed % 3 == 2


def generate(seed):
    return (WorkflowGenerator if has_workflows(seed) else Generator)(seed).scenario()


def simulate(seed, isolation, folder):
    """Gives the evidence, as plain data. `folder` is for the archive, and is removed again."""
    world = World(generate(seed), folder)
    isolation.begin(seed, world.scheduler, world.complain)
    world.loops = isolation.loops
    try:
        story = _Story(world)
        world.scheduler.run(world.scheduler.spawn(story.fleet.control, story.tell))
        return _evidence(world)
    finally:
        world.loops.stop_serving()
        world.scheduler.unwind()
        world.loops.close_coroutines()
        world.disk.wipe()
        if folder.exists():
            shutil.rmtree(folder)


class _Story:
    def __init__(self, world):
        self.world, self.fleet = world, Fleet(world)
        self.clients = Clients(world, self.fleet)
        self.operators = Operators(world, self.fleet, self.clients)
        self.entities = EntityClients(world, self.fleet, self.clients)
        self.readers, self.approvers = Readers(world, self.clients), Approvers(world, self.clients)
        self._errands = []

    def tell(self):
        world, app = self.world, self.fleet.control.app
        world.faults.are_on = False
        app._runtime.record_declarations()
        world.faults.are_on = True
        self.fleet.launch()
        self._storm()
        world.faults.are_on = False
        self._settle()
        self._take_stock()

    def _storm(self):
        """Time in which nothing is under way is cut short, since heartbeats are all that it would hold."""
        world, passed_s = self.world, 0
        for at_s, errand in [*sorted(self._plan(), key=itemgetter(0)), (world.scenario["storm"], None)]:
            while passed_s < at_s:
                pause_s = min(at_s - passed_s, 2 * _ROUND_S)
                is_idle = passed_s > _ROUND_S and not (self._is_working() or world.has("schedule"))
                world.scheduler.park(min(pause_s, 0.01) if is_idle else pause_s)
                passed_s += pause_s
            if errand is not None:
                self._errands.append(world.scheduler.spawn(self.fleet.control, errand))

    def _plan(self):
        """Gives each errand with its time."""
        world, clients, operators = self.world, self.clients, self.operators
        storm_s, pick = world.scenario["storm"], world.random.choice
        for number in range(world.scenario["runs"]):
            yield storm_s * 0.4 * world.random.random() * bool(number), partial(clients.start, number)
        if world.has("schedule"):
            yield 0, operators.schedule
        # By feature: what is done, and at most how often.
        errands = {
            "cancel": (clients.cancel, 2),
            "signal": (clients.signal, 6),
            "fact": (partial(clients.write_fact, "count"), 3),
            "trigger": (partial(clients.write_fact, "alarm"), 1),
            "decision": (clients.take_part, 6),
            "consensus": (clients.take_part, 3),
            "stream": (self.readers.follow, 6),
            "ask": (self.approvers.answer_some, 8),
            "entity": (self.entities.use, 6),
            "debounce": (self.entities.start_debounced, 5),
            "lone task": (clients.standalone_task, 2),
            "resolve": (partial(clients.send, "answer", operators.answer_all), 5),
            "compact": (partial(clients.send, "command", operators.compact), 3),
            "rebuild": (partial(clients.send, "command", operators.rebuild), 1),
            "verify": (operators.verify, 1),
            "inspect": (operators.inspect, 2),
            "follow": (operators.follow, 3),
            "pause queue": (operators.pause_queue, 1),
            "stop worker": (operators.stop_worker, 2),
        }
        for feature, (errand, most) in errands.items():
            for _ in range(world.random.randint((most + 1) // 2, most) if world.has(feature) else 0):
                # More often early, when more runs are open.
                yield storm_s * world.random.random() ** pick((1, 2)), errand

    def _settle(self):
        """The world sends what runs wait for, and in most seeds answers every escalation."""
        world, scheduler, operators = self.world, self.world.scheduler, self.operators
        while not all(errand.dead for errand in self._errands):
            scheduler.park(_ROUND_S)
        if "schedule:tick" in world.disk.versions:
            self.clients.app.unschedule("tick")
        for queue in self.clients.streams("queue:") if world.has("pause queue") else ():
            operators.resume_queue(queue)
        began = moved_at = scheduler.now
        seen = 0
        while scheduler.now - moved_at < _STUCK_S and scheduler.now - began < _LONGEST_CALM_S:
            has_moved = any(row[1].startswith("run:") for row in world.disk.tape[seen:])
            seen, moved_at = len(world.disk.tape), scheduler.now if has_moved else moved_at
            if not (self._supply() or has_moved or self._is_busy()):
                return
            if world.scenario["answers_all"]:
                operators.answer_all()
            if world.has("compact") and has_moved and world.chance(0.15):
                operators.compact()
            scheduler.park(_ROUND_S)

    def _is_busy(self):
        world = self.world
        return (
            self._is_working()
            or (world.scenario["answers_all"] and self.operators.has_escalations())
            or (world.has("view") and not world.disk.query(_VIEW_IS_PAST, world.disk.position))
            or world.scheduler.now < world.faults.quiet_from
            # Its report may be on its way.
            or any(getattr(each, "ended_at", 0) > world.scheduler.now - _ROUND_S for each in world.executions)
            or any(each.ended is None and not each.process.is_dead for each in world.calls)
        )

    def _is_working(self):
        executions = self.world.executions
        is_running = any(not (each.outcome or each.waits or each.process.is_dead) for each in executions)
        return is_running or self.world.disk.query(_UNDER_WAY)

    def _supply(self):
        """A fact is written only if it must be, since that would hide a wake-up that was missed."""
        disk, clients, supplied = self.world.disk, self.clients, False
        for stream, task in disk.query(_WAITING):
            for asked, data in disk.query(_WAIT, stream, task):
                wait = json.loads(data)
                version = disk.versions.get(f"fact:{wait.get('topic')}", 0)
                if wait["kind"] == "signal":
                    clients.give_signal(stream.removeprefix("run:"), wait["signal"], next(clients.marks))
                elif wait.get("signals"):
                    clients.give_signal(stream.removeprefix("run:"), wait["signals"][0], next(clients.marks))
                elif wait["kind"] == "fact" and version <= wait.get("after_version", 0):
                    clients.put_fact(wait["topic"], version)
                elif wait["kind"] == "question":
                    self.approvers.answer(f"{stream.removeprefix('run:')}@q{asked}", "ana")
                supplied |= wait["kind"] in ("signal", "fact", "question") or "signals" in wait
        return supplied

    def _take_stock(self):
        world, operators = self.world, self.operators
        if world.has("inspect"):
            operators.inspect()
        if world.has("follow"):
            operators.follow()
        if world.has("verify"):
            operators.verify()
        if world.scenario["called"]:
            self.entities.read_all()
        self.readers.read_all()
        if (
            "archive:files" in world.disk.versions or world.has("continue")
        ) and "run:r0" in world.disk.versions:
            # Starting an id again must give the same run, whatever has become of its events.
            with world.call("start", run="r0"):
                self.clients.app.start("main", 0, id="r0")


def _evidence(world):
    disk = world.disk
    return SimpleNamespace(
        scenario=world.scenario,
        rows=disk.query("SELECT * FROM orchestrator_events ORDER BY position"),
        archive=[path.read_bytes() for path in sorted(world.folder.glob("*/*.jsonl.gz"))],
        tape=disk.tape,
        commits=disk.commits,
        statuses=dict(disk.query("SELECT stream, status FROM orchestrator_runs")),
        ledger=disk.query("SELECT * FROM ledger"),
        viewed=[position for (position,) in disk.query("SELECT position FROM viewed ORDER BY rowid")],
        executions=[
            SimpleNamespace(**vars(each) | {"process": each.process.number}) for each in world.executions
        ],
        calls=[SimpleNamespace(**vars(each) | {"process": each.process.number}) for each in world.calls],
        processes=[
            SimpleNamespace(
                name=each.name,
                kind=each.kind,
                began=each.began,
                ended=each.ended,
                crashed=each.is_dead,
                has_given_up_results=each.has_given_up_results,
            )
            for each in world.processes
        ],
        disturbances=list(world.faults.disturbances),
        followed=list(world.followed),
        mishaps=list(world.scheduler.mishaps),
        ended_at=world.scheduler.now,
        reached=world.reached.copy(),
    )
