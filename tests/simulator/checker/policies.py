"""What is promised beside the numbered rules: queues' limits, breakers, triggers, schedules and hooks."""

from itertools import pairwise

from tests.simulator.checker.events import first, last
from tests.simulator.checker.queries import is_overdue


def policies_hold(history, expect):
    for name in ("default", "side"):
        _check_queue(history, name, expect)
    _check_breaker(history, expect)
    _check_starts(history, expect)
    for run in history.runs:
        _check_hooks(run, expect)
    for name, events in history.named("decision:").items():
        run = history.by_id[events[0].run]
        if "on_escalation" in run.spec["hooks"]:
            _check_decision_hook(history, run, name, events, expect)


def _check_queue(history, name, expect):
    settings, changes = history.scenario["queues"].get(name, {}), history.streams.get(f"queue:{name}", [])
    claims = sorted(
        (each for each in history.claims if each.start.queue == name), key=lambda each: each.start.pos
    )
    for paused in (each for each in changes if each.what == "QueuePaused"):
        resumed = first(changes, "QueueResumed", paused.pos)
        # On a server, a claim that was under way may still commit.
        taken = [
            each.start
            for each in claims
            if paused.pos <= each.start.commit.began and each.start.pos < resumed.pos
        ]
        expect(not taken, "nothing is claimed from a paused queue", first(taken) or paused)
    # Preparations and fallbacks call no service, so limits leave them alone.
    claims = [each for each in claims if each.task.role not in ("prepare", "fallback")]
    for number, claim in enumerate(claims if settings else ()):
        start = claim.start
        running = [each.start for each in claims[:number] if each.end.pos > start.pos]
        if "concurrency" in settings:
            expect(
                len(running) < settings["concurrency"], "a queue's concurrency holds over all workers", start
            )
        if "per_key" in settings and start.key is not None:
            expect(
                sum(each.key == start.key for each in running) < settings["per_key"],
                "a key's limit holds",
                start,
            )
    if "rate" in settings and not any(kind == "clock" for *_, kind in history.evidence.disturbances):
        for earlier, later in pairwise(claims):
            expect(
                later.start.at - earlier.start.at >= 1e6 / settings["rate"],
                "a queue's rate holds",
                later.start,
            )


def _check_breaker(history, expect):
    changes = history.streams.get("breaker:service", [])
    for task in history.tasks:
        if task.role != "do" or not task.spec["breaker"]:
            continue
        for event in task.all("TaskClaimed", "TaskFailed"):
            # All that its transaction may have read.
            states = {last(changes, event.commit.began + 1).what}
            states |= {each.what for each in changes if event.commit.began < each.pos < event.pos}
            if event.what == "TaskFailed" and event.fault == "breaker":
                expect(
                    states & {"BreakerOpened", "BreakerHalfOpened"},
                    "only an open breaker fails a step",
                    event,
                )
            elif event.what == "TaskClaimed" and states <= {"BreakerOpened", "BreakerHalfOpened"}:
                probe = last(changes, event.pos)
                is_probe = probe.what == "BreakerHalfOpened" and (probe.run, probe.fence) == (
                    task.run.id,
                    event.fence,
                )
                expect(is_probe, "an open breaker lets only its probe through", event)


def _check_starts(history, expect):
    for written in history.streams.get("fact:alarm", []):
        runs = [run for run in history.runs if (run.start.source or {}).get("version") == written.seq]
        expect(
            [run.start.commit for run in runs] == [written.commit],
            "a trigger starts one run, with its write",
            written,
        )
    fired = [event for event in history.streams.get("schedule:tick", []) if event.what == "ScheduleFired"]
    for number, event in enumerate(fired):
        is_new = all(each.run != event.run for each in fired[:number])
        expect(is_new and event.run in history.by_id, "a schedule fires once for a time", event)


def _check_decision_hook(history, run, name, events, expect):
    """An escalation that a person has resolved at once needs no call."""
    reports = [each for each in run.of_kind["DecisionEscalationReported"] if each.decision == name]
    hooks = run.of_step["on_escalation", "hook"]
    for event in (each for each in events if each.what == "DecisionEscalated"):
        own, closed = (
            [each for each in reports if each.escalation == event.seq],
            first(events, after=event.pos),
        )
        is_excused = closed and not is_overdue(history, event, 0, closed)
        expect(len(own) == 1 or (not own and is_excused), "an escalated decision is reported once", event)
    told = [
        hook
        for hook in hooks
        if any(f"Decision {name!r} has escalated." in each.told for each in hook.executions())
    ]
    unknown = [hook for hook in hooks if not hook.executions()]
    if reports or told:
        is_once = len(told) <= len(reports) <= len(told) + len(unknown)
        expect(is_once, "on_escalation is called once for an escalated decision", events[0], len(told))


def _check_hooks(run, expect):
    if "on_end" in run.spec["hooks"]:
        ends = run.of_kind["RunEnded"]
        news = [end for number, end in enumerate(ends) if not number or end.status != ends[number - 1].status]
        hooks = run.of_step["on_end", "hook"]
        expect(len(hooks) == len(news), "on_end is called once for each outcome", run.start)
        for end, hook in zip(news, hooks, strict=False):
            for claim in hook.claims:
                expect(
                    getattr(claim.execution, "status", end.status) == end.status,
                    "a hook is told the outcome",
                    claim.start,
                )
    if "on_escalation" in run.spec["hooks"]:
        for event in run.of_kind["TaskEscalated"]:
            hooks = run.of_step["on_escalation", "hook"]
            if not (event.task and run.tasks[event.task].is_of_hook) and not any(
                not hook.closed for hook in hooks
            ):
                expect(
                    any(hook.enqueued.pos > event.pos for hook in hooks),
                    "on_escalation follows an escalation",
                    event,
                )
