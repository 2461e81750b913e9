"""Output streams: a reader ends with the chunks of the attempts that succeeded, once each and in order.

What a stream must hold comes from the notes of the code that wrote it, and not from the events of chunks.
"""

from collections import defaultdict

from tests.simulator.checker.events import first


def readers_get_what_has_succeeded(history, expect):
    whole = {}
    for call in history.calls("read stream"):
        if call.after is None:
            expect(call.outcome == "ok", "a stream can be read", None, call)
            whole[call.run, call.name] = call.answer
    for (run_id, name), chunks in whole.items():
        run, by_key = history.by_id[run_id], defaultdict(list)
        for chunk in chunks:
            by_key[chunk["key"]].append(chunk)
        for task in run.tasks.values():
            if any(each.chunks for each in task.executions()):
                _check_task(task, name, by_key.pop(task.executions()[0].key, []), expect)
        expect(not by_key, "a stream has only what its run's code has written", run.start, by_key)
    for call in history.calls("read stream", "follow stream"):
        _check_reader(history.by_id[call.run], call, whole[call.run, call.name], expect)


def _check_reader(run, call, chunks, expect):
    for dropped, held in call.drops:
        expect(dropped <= held, "a reader is told to drop only chunks that it has", run.start, call)
    if call.has_ended and call.kind == "read stream":
        expect(call.answer == chunks, "a reader may resume from any cursor", run.start, (call, chunks))
    elif call.has_ended:
        # Hooks and late compensations may write after the run has ended.
        keys = {each.key for task in run.tasks.values() if task.is_forward for each in task.executions()}
        got, wanted = ([each for each in side if each["key"] in keys] for side in (call.answer, chunks))
        expect(
            got == wanted, "a reader who follows a run ends with its whole stream", run.start, (call, chunks)
        )


def _check_task(task, name, chunks, expect):
    notes = {
        id(execution): [each for each in execution.chunks if each.stream == name]
        for execution in task.executions()
    }
    if _has_failed(task) and not task.is_workflow:
        expect(not chunks, "a step that has failed leaves no chunks", task.closed, chunks)
        return
    written = [each for own in notes.values() for each in own]
    stored = {event.name: event.value for event in task.all("Checkpointed") if hasattr(event, "value")}
    for within in dict.fromkeys(each.within for each in written if each.within):
        got = [each for each in chunks if each["within"] == within]
        wanted = [each.value for each in written if (each.within, each.maker) == (within, stored.get(within))]
        if within in stored:
            expect(got == wanted, "a stored checkpoint has its own chunks", task.enqueued, (got, wanted))
        elif task.closed:
            expect(not got, "a checkpoint that was not stored leaves no chunks", task.enqueued, got)
    got = [each for each in chunks if not each["within"]]
    passes = {key: [each for each in own if not each.within] for key, own in notes.items()}
    if task.result.what == "TaskCompleted":
        wanted = [each.value for each in passes[id(_completing_pass(task))]]
        expect(
            got == wanted, "a task has the chunks of the pass that completed it", task.result, (got, wanted)
        )
        _check_order(task, chunks, written, expect)
    elif got:
        _check_unfinished(task, got, passes.values(), expect)


def _has_failed(task):
    end = task.closed
    return end.what == "TaskFailed" or (
        end.what == "EscalationResolved" and (end.action == "compensate" or _is_skipped_step(task))
    )


def _is_skipped_step(task):
    return task.closed.action == "skip" and task.role not in ("undo", "hook")


def _completing_pass(task):
    """A function that is handed a step's result may return before it has its next claim."""
    returned = [each for each in task.executions() if each.outcome == "returned"]
    by_fence = {getattr(each, "last_fence", each.fence): each for each in returned}
    return by_fence[max(fence for fence in by_fence if fence <= task.result.fence)]


def _check_order(task, chunks, written, expect):
    """Chunks inside and outside checkpoints keep their order too, if one pass has written them all."""
    writers = [each for each in task.executions() if each.chunks]
    if len(writers) == 1:
        wanted = [each.value for each in written if each.value in chunks]
        expect(chunks == wanted, "a task's chunks are in the order of its writes", task.result, chunks)


def _check_unfinished(task, got, passes, expect):
    """The task was cancelled, is a workflow that has failed, or has been left to a person."""
    sources = [own[: len(got)] for own in passes if [each.value for each in own[: len(got)]] == got]
    expect(sources, "an unfinished task has the first chunks of one pass", task.enqueued, got)
    if sources and not task.is_workflow:
        is_settled = any(first(task.stored_calls(), after=each[-1].began) for each in sources)
        expect(is_settled, "a failed attempt leaves only the chunks before a stored call", task.enqueued, got)
