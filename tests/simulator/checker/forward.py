"""Rules 1, 5 and 6: what may start, who may take it, and on which version a command rests."""

from tests.simulator.checker.events import NEVER, first, micros

_PREPARED = ("when", "each", "key", "affinity")
_MARKED = {"cancel": ("UndoStarted", "reason"), "signal": ("SignalReceived", "actor")}


def the_graph_gates_steps(history, expect):
    for run in history.runs:
        passed = {name: run.step_passed(name) for name in run.steps}
        for name, step in run.steps.items():
            _check_beginning(run, step, [passed[earlier][0] for earlier in step["after"]], expect)
            for task in run.of_step[name, "do"]:
                _check_arguments(task, passed, expect)
        for end in run.of_kind["RunEnded"]:
            if end.status == "completed":
                expect(
                    all(event.pos < end.pos for event, _ in passed.values()),
                    "a completed run has passed every step",
                    end,
                )


def _check_beginning(run, step, gates, expect):
    preparations, tasks = run.of_step[step["name"], "prepare"], run.of_step[step["name"], "do"]
    is_prepared = any(step[part] for part in _PREPARED)
    firsts = preparations if is_prepared else tasks
    gate = max(
        [first(run.of_kind["RunReleased"]) if run.start.gated else run.start, *gates], key=lambda e: e.pos
    )
    for task in firsts:
        expect(gate.pos < task.enqueued.pos, "a step waits for all that it follows", task.enqueued)
        expect(len(firsts) == 1, "a step begins once", task.enqueued)
        if task.claims and gate is run.start and run.start.delay:
            claim = task.claims[0].start
            due = first(task.events, "TaskDue")
            expect(
                due.pos < claim.pos and due.at >= run.start.at + micros(run.start.delay),
                "a start's delay holds",
                claim,
            )
    if gate and not (run.undo.is_with(gate) or run.abandoned.is_with(gate)):
        expect(
            firsts and firsts[0].enqueued.is_with(gate),
            "a step becomes a task in the commit that frees it",
            gate,
        )
    if is_prepared:
        _check_preparation(run, step, preparations[0].result if preparations else NEVER, tasks, expect)


def _check_preparation(run, step, answer, tasks, expect):
    for task in tasks:
        expect(answer.pos < task.enqueued.pos, "a preparation's answer is logged first", task.enqueued)
    if answer and not run.undo.is_with(answer):
        wanted = (
            []
            if answer.result is False
            else [*range(len(run.items_of(step["name"])))]
            if step["each"]
            else [None]
        )
        expect([task.index for task in tasks] == wanted, "a preparation's answer decides the tasks", answer)
    if answer.what == "TaskCompleted" and step["each"] and answer.result is not False:
        given = run.claims[answer.fence].execution.items
        expect(run.items_of(step["name"]) == given, "the items in the log are those that `each` gave", answer)


def _check_arguments(task, passed, expect):
    for claim in task.claims:
        if hasattr(execution := claim.execution, "inputs"):
            recorded = {name: passed[name][1] for name in task.spec["after"]}
            expect(
                execution.inputs == recorded,
                "a step is given the recorded results",
                claim.start,
                execution.inputs,
            )
            if task.index is not None:
                expect(
                    execution.item == task.run.items_of(task.step)[task.index],
                    "a task is given its item",
                    claim.start,
                )


def workers_claim_what_they_can_run(history, expect):
    workers = {worker["name"]: worker for worker in history.scenario["workers"]}
    pins = {call.run: call.pin for call in history.calls("start") if getattr(call, "pin", None)}
    for claim in history.claims:
        task, event, saga = claim.task, claim.start, claim.task.run.spec
        is_remote = task.role in ("do", "undo") and task.spec["remote"]
        expect(
            event.worker.startswith("agent") == is_remote, "agents claim remote steps, and only those", event
        )
        if worker := workers.get(event.worker):
            tags = task.action["tags"] if task.role in ("do", "undo", "hook") else ()
            expect(
                [saga["name"], saga["version"]] not in worker["lacks"],
                "a worker has the code of its claim",
                event,
            )
            expect(all(tag in worker["tags"] for tag in tags), "a worker has the tags of its claim", event)
            expect(
                task.action["queue"] in (worker["queues"] or ["default", "side"]),
                "a worker keeps to its queues",
                event,
            )
        if task.run.id in pins:
            expect(event.worker == pins[task.run.id], "a pinned task is its worker's alone", event)
        if (execution := claim.execution) is not None and not is_remote:
            expect(execution.version == saga["version"], "a run keeps its version of the code", event)
            if execution.outcome == "mismatch" and claim.end.what == "TaskFailed" and not claim.end.revoked:
                escalates = claim.end.then == "escalate" or (
                    task.role == "do" and task.run.undo.pos < claim.end.pos
                )
                expect(escalates, "stored data that does not fit escalates", claim.end)


def stale_versions_are_refused(history, expect):
    for call in history.calls("cancel", "signal", "resolve"):
        run = history.by_id[call.run]
        what, field = _MARKED.get(call.kind, ("EscalationResolved", "reason"))
        made = [event for event in run.of_kind[what] if getattr(event, field) == call.mark]
        _check_versioned(call, [_opening_event(run, event) for event in made], run.start, expect)
        if call.expected is None or call.ended is None:
            continue
        before, after = run.version_at(call.began), run.version_at(call.ended)
        if call.outcome == "Conflict" and not _reuses_id(run, call):
            is_current = call.current is not None and before <= call.current != call.expected
            expect(is_current, "a refusal holds the current state", run.start, call)
        elif call.outcome == "ok" and not made and call.kind == "cancel":
            expect(
                before <= call.expected <= after,
                "a stale command that changes nothing is refused too",
                run.start,
                call,
            )
    for call in history.calls("put"):
        events = history.streams.get(f"fact:{call.key}", [])
        _check_versioned(call, [event for event in events if event.actor == call.mark], None, expect)
    for claim in history.claims:
        if claim.end.what == "TaskCompleted":
            for key, version in getattr(claim.execution, "expected", {}).items():
                written = [
                    each for each in history.streams.get(f"fact:{key}", []) if each.pos < claim.end.pos
                ]
                expect(
                    len(written) == version,
                    "a result is refused once a fact that it rests on has moved",
                    claim.end,
                )


def _opening_event(run, event):
    """A person's result comes just after the children that its task drops."""
    before = run.events[event.seq - 2]
    return before if before.what == "ChildrenDropped" else event


def _reuses_id(run, call):
    """With another payload, which is a conflict at any version."""
    return (
        call.kind == "signal"
        and call.id
        and any(
            (each.name, each.id) == (call.name, call.id)
            and each.payload != call.payload
            and each.pos <= call.ended
            for each in run.of_kind["SignalReceived"]
        )
    )


def _check_versioned(call, made, where, expect):
    expect(len(made) <= 1, "the engine never repeats a command", where, call)
    if call.outcome in ("Conflict", "Refused", "InvalidInput", "StoreError"):
        expect(not made, "a refused command leaves nothing", where, call)
    if made and call.expected is not None:
        expect(
            made[0].seq == call.expected + 1,
            "a command lands only on the version that it carries",
            made[0],
            call,
        )
