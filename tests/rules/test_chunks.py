"""Output streams: which chunks a task adds, and which are retracted."""

import pytest

from orchestrator import LeaseLost
from orchestrator.limits import MAX_STREAMS
from orchestrator.rules.chunks import WriteChunks
from orchestrator.rules.claims import DeferTask
from orchestrator.rules.escalations import ResolveEscalation
from tests.rules.spec import Given, given_workflow, step


def write(run, claim, values, offset=0, name="output", **fields):
    """Each letter of `values` is one chunk."""
    return run.send(WriteChunks(*run.held(claim), name, [*values], offset, **fields))


def text(run):
    """What a reader of the whole history is left with."""
    chunks = []
    for version, (event, _) in enumerate(run.history, 1):
        if type(event).__name__ == "ChunksWritten":
            writer = event.task, event.within
            chunks += [(writer, (version, index), value) for index, value in enumerate(event.values)]
        elif type(event).__name__ == "ChunksRetracted":
            writer, since = (event.task, event.within), (event.since, event.offset)
            kept = [each for each in chunks if each[0] != writer or each[1] < since]
            assert len(chunks) - len(kept) == event.count
            chunks = kept
    return "".join(value for _, _, value in chunks)


def test_chunks_that_are_sent_again_are_written_once():
    run = Given(step("a"))
    write(run, "a", "xy")

    assert write(run, "a", "xy") == []
    assert write(run, "a", "yz", offset=1) == ["ChunksWritten a"]
    assert text(run) == "xyz"


def test_a_chunk_that_differs_replaces_the_earlier_ones_from_there_on():
    run = Given(step("a"))
    write(run, "a", "xyz")

    assert write(run, "a", "xq") == ["ChunksRetracted a", "ChunksWritten a"]
    assert text(run) == "xq"


def test_a_pass_that_ends_sooner_retracts_the_rest():
    run = Given(step("a"))
    write(run, "a", "xyz")

    assert write(run, "a", "", offset=1, is_last=True) == ["ChunksRetracted a"]
    assert text(run) == "x"


@pytest.mark.parametrize("end", ["fail", "expire", "defer"])
def test_an_attempt_that_ends_badly_keeps_only_the_chunks_before_its_last_stored_call(end):
    run = Given(step("a"))
    write(run, "a", "x")
    run.checkpoint("a", "first")
    write(run, "a", "y", offset=1)

    ended = run.send(DeferTask(*run.held("a"), 1)) if end == "defer" else getattr(run.after(30), end)("a")

    assert ended[1:] == ["ChunksRetracted a"]
    assert text(run) == "x"


def test_a_failed_attempt_leaves_the_chunks_of_other_steps():
    run = Given(step("a"), step("b"))
    write(run, "a", "x")
    write(run, "b", "1")
    write(run, "a", "y", offset=1)
    run.fail("a")

    assert text(run) == "1"


def test_a_step_that_fails_for_good_leaves_no_chunks():
    run = Given(step("a"))
    write(run, "a", "x", within="model")
    run.checkpoint("a", "model")
    run.fail("a", permanent=True)

    assert text(run) == ""


def test_a_workflow_that_loses_its_claim_loses_only_the_chunks_of_unstored_checkpoints():
    run = given_workflow()
    write(run, "main", "x", within="first")
    write(run, "main", "y", within="second")
    run.checkpoint("main", "first")
    write(run, "main", "z")
    run.after(30).expire("main")

    assert text(run) == "xz"


def test_a_stored_checkpoint_takes_no_more_chunks():
    run = given_workflow()
    run.checkpoint("main", "model")

    assert write(run, "main", "x", within="model") == []


def test_a_task_that_completes_keeps_its_own_chunks_and_not_those_of_an_unstored_checkpoint():
    run = Given(step("a"))
    write(run, "a", "x")
    write(run, "a", "y", within="abandoned")

    assert run.complete("a") == ["TaskCompleted a", "ChunksRetracted a", "RunEnded"]
    assert text(run) == "x"
    assert run.task("a").chunks is None


def test_a_cancel_retracts_the_chunks_of_a_checkpoint_that_is_waiting():
    run = given_workflow()
    write(run, "main", "x")
    write(run, "main", "y", within="tool")
    run.ask("main")
    run.cancel()

    assert text(run) == "x"


def test_a_result_that_a_person_gives_brings_back_no_chunks():
    run = Given(step("a", attempts=1, on_failure="escalate"))
    write(run, "a", "x")
    run.fail("a")
    run.send(ResolveEscalation(run.task("a").escalation, "complete", "ana", "done by hand"))

    assert text(run) == ""


def test_a_lost_claim_writes_nothing():
    run = Given(step("a"))

    with pytest.raises(LeaseLost):
        write(run, run.lose("a"), "x")


def test_one_stream_too_many_fails_the_step_without_a_retry():
    run = Given(step("a"))
    for number in range(MAX_STREAMS):
        write(run, "a", "x", name=f"stream {number}")

    assert write(run, "a", "x")[:2] == ["TaskFailed a", "UndoStarted"]
    assert run.state.error.type == "LimitExceeded"
