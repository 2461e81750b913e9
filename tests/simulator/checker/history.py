"""Sorts the events by run, task and claim, and sets what user code saw beside them. It judges nothing."""

from collections import defaultdict

from tests.simulator.checker.events import NEVER, events_of, first, last, stored_rows

FORWARD = ("do", "prepare", "fallback")
UNDONE = ("compensated", "cancelled")
_CLAIM_ENDS = ("TaskCompleted", "TaskFailed", "TaskReleased", "TaskDeferred", "WaitStarted", "LeaseExpired")
_CALLS = ("Checkpointed", "ChildSpawned", "WaitStarted")


class Claim:
    """`late` is its LateResult and `ending` its LateEnding. `stored` has its calls' events."""

    def __init__(self, task, start):
        self.task, self.start, self.end, self.late = task, start, NEVER, NEVER
        self.ending, self.stored, self.executions = NEVER, [], []
        self.execution = None


class Task:
    """`closed` is its last word, `result` the event that gave it one, and `passed` lets the run go on."""

    def __init__(self, run, enqueued):
        self.run, self.enqueued, self.id = run, enqueued, enqueued.task
        self.step, self.role, self.index = enqueued.step, enqueued.role, enqueued.index
        self.of, self.caller = run.tasks.get(enqueued.of), None
        if enqueued.what == "StepCalled":
            self.of, self.caller, self.operation = None, self.of, enqueued.arguments["operation"]
            self.spec = run.called[enqueued.function or self.step]
        elif self.role == "hook":
            self.spec = run.spec["hooks"][self.step]
        else:
            self.spec = self.of.spec if self.of else run.steps[self.step]
        # Whether it works for a hook, or else for the run's way forward, through any number of calls.
        above = None if self.role == "hook" else self.caller or self.of
        self.is_of_hook = self.role == "hook" or bool(above and above.is_of_hook)
        self.is_forward = self.role in FORWARD and (above is None or above.is_forward)
        # The steps that it has called, its waits that are tasks, and each execution of its code.
        self.calls, self.waits, self.passes = [], [], []
        # What `called_work` has found out about it.
        self.known = {}
        # Whose policies it follows.
        self.action = self.spec["undo"] if self.role == "undo" else self.spec
        self.events, self.claims, self.undos, self.children = [], [], [], []
        # The children that its code has not detached, and the calls that got further than any before.
        self.owned, self.progress = [], []
        self.closed = self.result = self.passed = self.given_up = NEVER

    def all(self, *kinds):
        return [event for event in self.events if event.what in kinds]

    @property
    def is_workflow(self):
        """Whether it runs the function of a workflow or of an entity's handler."""
        return self.role == "do" and not self.caller and self.run.spec.get("kind", "graph") != "graph"

    def executions(self):
        return [each for claim in self.claims for each in claim.executions]

    def stored_calls(self):
        """The events that store its `ctx` calls, in order."""
        own = self.all(*_CALLS, "LabelsSet", "ValuePublished", "WorkCommitted")
        begun = [each.enqueued for each in self.calls] + [
            first(each.all("WaitStarted")) for each in self.waits
        ]
        return sorted(own + begun, key=lambda event: event.pos)

    def has_heard_of(self, child, begun, ended):
        """Whether the child's end was known as this wait ended. News comes in order, within a commit too."""
        news = [each for each in self.all("ChildEnded", "ChildReopened") if each.child == child.id]
        return any(
            each.what == "ChildEnded"
            for each in (last(news, begun.pos), first(news, after=begun.pos))
            if each.pos < ended.pos
        )

    def note(self, event):
        self.events.append(event)
        what, answer = event.what, event.action if event.what == "EscalationResolved" else None
        if what in _CALLS and (claim := self.run.claims.get(event.fence)):
            claim.stored.append(event)
        if what == "LateEnding":
            claim = self.run.claims[event.fence]
            claim.ending = claim.ending or event
        elif what == "TaskClaimed":
            self.claims.append(self.run.claims.setdefault(event.fence, Claim(self, event)))
        elif what == "TaskCancelled" and self.claims:
            self.claims[-1].end = self.claims[-1].end or event
        elif (what in _CLAIM_ENDS or what == "LateResult") and (claim := self.run.claims.get(event.fence)):
            if what == "LateResult":
                claim.late = claim.late or event
            elif self.role != "wait":
                claim.end = claim.end or event
        then = event.then if what == "TaskFailed" else answer
        if what == "TaskCompleted" or then == "complete":
            self.result = self.result or event
            if self.role == "fallback":
                self.of.passed = self.of.passed or event
        if what in ("TaskCompleted", "StepSkipped") or then == "complete":
            self.passed = self.passed or event
        if what in ("TaskCompleted", "TaskCancelled") or then not in (None, "retry", "escalate", "abandon"):
            self.closed = self.closed or event
        if self.role == "wait" and what in ("WaitEnded", "TaskDue"):
            self.closed = self.closed or event
        if then in ("skip", "fallback", "raise") and self.role in FORWARD:
            self.given_up = self.given_up or event


class Run:
    def __init__(self, start, spec, called):
        self.called, self.known = called, {}
        # The key of the entity whose handler it runs, if any.
        self.entity = (start.source or {}).get("entity") and start.source["key"]
        self.id, self.start, self.spec = start.stream.removeprefix("run:"), start, spec
        self.steps = {step["name"]: step for step in spec["steps"]}
        self.events, self.tasks, self.claims = [], {}, {}
        self.of_kind, self.of_step = defaultdict(list), defaultdict(list)
        # Its RunEnded and RunReopened events.
        self.turns = []
        # The task that spawned it, and that event.
        self.parent, self.spawned = None, NEVER
        self.undo = self.abandoned = NEVER

    def note(self, event):
        self.events.append(event)
        self.of_kind[event.what].append(event)
        if event.what in ("TaskEnqueued", "StepCalled"):
            task = self.tasks[event.task] = Task(self, event)
            self.of_step[task.step, task.role].append(task)
            if task.role == "undo":
                task.of.undos.append(task)
            elif task.caller is not None:
                task.caller.calls.append(task)
            elif task.role == "wait" and task.of is not None:
                task.of.waits.append(task)
        elif event.what == "UndoStarted":
            self.undo = self.undo or event
        elif event.what == "RunAbandoned":
            self.abandoned = self.abandoned or event
        elif event.what in ("RunEnded", "RunReopened"):
            self.turns.append(event)
        elif event.task in self.tasks:
            self.tasks[event.task].note(event)

    def with_role(self, *roles):
        return [task for task in self.tasks.values() if task.role in roles]

    def status_before(self, pos):
        """None while it is open."""
        turn = last(self.turns, pos)
        return turn.status if turn.what == "RunEnded" else None

    def version_at(self, pos):
        return last(self.events, pos + 1).seq if self.start.pos <= pos else 0

    def step_passed(self, name):
        """The event after which the run may go on past this step, and the step's value."""
        step, tasks, count = self.steps[name], self.of_step[name, "do"], 1
        for preparation in self.of_step[name, "prepare"]:
            answer = preparation.result.result
            if not preparation.result or answer is False:
                skipped = first(preparation.events, "StepSkipped")
                stand_in = preparation.passed if not preparation.result else NEVER
                return skipped or stand_in, None if skipped else stand_in.result
            if step["each"] and not (count := len(answer) if isinstance(answer, list) else answer):
                return preparation.result, []
        if len(tasks) < count:
            return NEVER, None
        values = [task.passed.result for task in tasks]
        return max((task.passed for task in tasks), key=lambda event: event.pos), values if step[
            "each"
        ] else values[0]

    def items_of(self, name):
        [preparation] = self.of_step[name, "prepare"]
        if isinstance(preparation.result.result, list):
            return preparation.result.result
        return [item for event in preparation.all("ItemsListed") for item in event.items]

    def followers(self, name):
        """Directly or through others. A step is declared after those that it follows."""
        found = [name]
        for step in self.spec["steps"]:
            if any(earlier in found for earlier in step["after"]):
                found.append(step["name"])
        return found[1:]

    def family(self):
        """It and its descendants."""
        return [
            self,
            *(each for task in self.tasks.values() for child in task.children for each in child.family()),
        ]


def _link_calls(task):
    """Gives each call's event the `call` that the code had noted, and counts progress from those notes."""
    furthest = 0, 0
    for claim in task.claims:
        for event in claim.stored:
            call = event.call = next(
                each for each in reversed(claim.execution.calls) if each.began < event.pos
            )
            is_wait = event.what == "WaitStarted"
            # A step waits anew for an auction whose award has passed on, and such waits are numbered.
            turn = int(event.name.rpartition(" ")[2]) if is_wait and event.kind == "decision" else 0
            if (place := (call.passed + (call.counts_as if is_wait else 1), turn)) > furthest:
                furthest = place
                task.progress.append(event)


class History:
    def __init__(self, evidence):
        self.evidence, self.scenario = evidence, evidence.scenario
        self.rows = stored_rows(evidence)
        self.streams, self.by_id = defaultdict(list), {}
        # From the tape, so that a hole in what is stored is one fault, and does not upset every rule.
        for event in events_of(evidence.tape, evidence.commits):
            self.streams[event.stream].append(event)
        for stream, events in list(self.streams.items()):
            if stream.startswith("run:"):
                run = Run(events[0], self._spec_of(events[0]), self.scenario["called"])
                self.by_id[run.id] = run
                for event in events:
                    run.note(event)
        self.runs = list(self.by_id.values())
        self.tasks = [task for run in self.runs for task in run.tasks.values()]
        self.claims = [claim for task in self.tasks for claim in task.claims]
        if self.scenario["called"]:
            self._link_functions()
        else:
            self._link()

    def calls(self, *kinds):
        return [call for call in self.evidence.calls if call.kind in kinds]

    def named(self, kind):
        return {
            name.removeprefix(kind): events for name, events in self.streams.items() if name.startswith(kind)
        }

    def claim_of(self, execution):
        run = self.by_id.get(execution.run)
        return run and run.claims.get(execution.fence)

    def requested(self, task, kind):
        """The events of the starts, or of the signals, that a task's code has asked for."""
        key = next(claim.execution.key for claim in task.claims if claim.execution)
        if kind == "start":
            return [run.start for run in self.runs if run.start.input == key]
        return [each for run in self.runs for each in run.of_kind["SignalReceived"] if each.payload == key]

    def markers_claimed(self, claim):
        """While the claim was held."""
        events = self.stakes.get(claim.task, ())
        return [
            each
            for each in events
            if each.what == "MarkerClaimed" and claim.start.pos < each.pos < claim.end.pos
        ]

    def _link_functions(self):
        for task in self.tasks:
            for event in task.all("ChildSpawned"):
                child = self.by_id[event.child]
                child.parent, child.spawned = task, event
                task.children.append(child)
                task.owned += [] if event.detached else [child]
        for execution in self.evidence.executions:
            if claim := self.claim_of(execution):
                claim.task.passes.append(execution)
                claim.executions.append(execution)
                claim.execution = execution
        self.stakes = {}

    def _link(self):
        for task in self.tasks:
            for event in task.all("ChildSpawned"):
                if child := self.by_id.get(event.child):
                    child.parent, child.spawned = task, event
                    task.children.append(child)
                    if not any(event.name in (*act.get("detached", ""),) for act in task.action["acts"]):
                        task.owned.append(child)
        for execution in self.evidence.executions:
            if claim := self.claim_of(execution):
                claim.executions.append(execution)
                claim.execution = execution
        for task in self.tasks:
            _link_calls(task)
        # By task, the events of its claim on the marker. The agent's name is the task's key.
        self.stakes = defaultdict(list)
        if events := self.streams.get("marker:spot"):
            owners = {claim.execution.key: claim.task for claim in self.claims if claim.execution}
            for event in events:
                self.stakes[owners[event.agent]].append(event)

    def _spec_of(self, start):
        version = self.streams[f"plan:{start.plan}"][0].plan["version"]
        return next(
            saga
            for saga in self.scenario["sagas"]
            if saga["name"] == start.saga and saga["version"] in (None, version)
        )
