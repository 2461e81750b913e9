"""Rules 29 and 30: what a run keeps when it continues as new, its signals, and debounced starts."""

from collections import defaultdict
from itertools import pairwise

from tests.simulator.checker.events import NEVER, first, last, micros

# A generated workflow adds this to its input each time that it continues.
_TURN = 100


def a_run_keeps_its_input_and_signals(history, expect):
    for run in history.runs:
        for number, event in enumerate(run.of_kind["RunContinued"], 1):
            is_next = event.input == (run.start.input or 0) + number * _TURN
            expect(is_next, "a run continues once each time, with the input that it gave", event)
            earlier = [each for each in run.tasks.values() if each.enqueued.pos < event.pos]
            expect(
                all(each.closed.pos < event.pos for each in earlier),
                "a run continues only once its calls have ended",
                event,
            )
        given = [run.start, *run.of_kind["InputReplaced"], *run.of_kind["RunContinued"]]
        for task in run.tasks.values():
            for execution in task.passes:
                if hasattr(execution, "input"):
                    claimed = run.claims[execution.fence].start
                    expect(
                        execution.input == last(given, claimed.pos).input,
                        "a function gets its run's latest input",
                        claimed,
                    )
        if run.of_kind["SignalReceived"]:
            _check_signals(run, expect)


def _check_signals(run, expect):
    """Follows the unconsumed signals through the log, each as the position of its event and its payload."""
    buffered, waiting, taken, given = defaultdict(list), {}, {}, defaultdict(list)
    for event, following in pairwise([*run.events, NEVER]):
        if event.what == "SignalReceived":
            buffered[event.name].append((event.pos, event.payload))
        elif event.what == "WaitStarted" and event.kind in ("signal", "select"):
            waiting[event.task] = [event.signal] if event.signal else event.signals
        elif event.what in ("WaitEnded", "TaskCancelled") and event.task in waiting:
            names, task = waiting.pop(event.task), run.tasks[event.task]
            if event.what == "WaitEnded" and event.outcome == "signalled":
                name, owner = event.signal or names[0], task.of if task.role == "wait" else task
                expect(buffered[name], "a wait consumes only a signal that is there", event)
                taken[owner.id, event.name] = name, (signal := buffered[name].pop(0))
                given[owner].append({"signal": name, "payload": signal[1]})
        elif event.what == "CallsCancelled":
            for name, signal in filter(None, (taken.pop((event.task, each), None) for each in event.names)):
                buffered[name] = sorted([*buffered[name], signal], key=lambda each: each[0])
        elif event.what == "RunEnded" and event is run.turns[0]:
            left = {name: len(each) for name, each in buffered.items() if each}
            expect(
                event.unconsumed == left,
                "each signal is consumed once, or is still there at the end",
                event,
                left,
            )
        elif event.what == "RunSnapshot":
            buffered.clear()
        if waiting and following.commit is not event.commit:
            is_missed = any(buffered[name] for names in waiting.values() for name in names)
            expect(not is_missed, "no wait misses a signal, even one from before the run continued", event)
    for task in run.tasks.values():
        for call in task.calls:
            for answer in call.enqueued.arguments["seen"].values():
                if isinstance(answer, dict) and "signal" in answer:
                    expect(answer in given[task], "a wait gives the oldest signal", call.enqueued, answer)


def a_burst_gives_one_run(history, expect):
    starts = history.calls("debounce")
    bursts = sorted((run for run in history.runs if run.start.saga == "burst"), key=lambda run: run.start.pos)
    for call in starts:
        if call.outcome == "ok":
            run = history.by_id[call.answer]
            marks = [each.input for each in (run.start, *run.of_kind["InputReplaced"])]
            expect(
                marks.count(call.mark) == 1, "a debounced start gives its input to one run", run.start, call
            )
    for run, following in pairwise([*bursts, None]):
        latest, began = last([run.start, *run.of_kind["InputReplaced"]]), first(run.of_kind["TaskClaimed"])
        due = min(latest.at + micros(starts[0].period), run.start.at + micros(starts[0].max_wait))
        is_in_time = latest.pos < began.pos and first(run.of_kind["TaskDue"]).at >= due - 1
        expect(
            is_in_time, "a burst's run begins only once the starts have paused, or after `max_wait`", latest
        )
        if following is not None:
            start = following.start
            is_over = start.at >= due - 1 or min(run.undo.pos, first(run.of_kind["TaskDue"]).pos) < start.pos
            expect(is_over, "a start joins the burst that is still waiting", start)
