import pytest

from orchestrator import LeaseLost
from orchestrator.rules.claims import DeferTask, MoveTimeout
from tests.rules.spec import LEASE_S, Given, step


def test_a_lease_expires_when_it_is_due_and_not_before():
    run = Given(step("a"))
    claim = run.claim("a")

    assert run.after(LEASE_S - 0.001).expire(claim) == []
    assert run.after(0.001).expire(claim) == ["LeaseExpired a"]
    assert run.task("a").phase == "ready"


def test_a_renewed_lease_does_not_expire():
    run = Given(step("a"))
    claim = run.claim("a")

    assert run.after(LEASE_S).expire(claim, renewed_us=run.now_us + 1) == []


def test_a_sweeper_that_was_overtaken_by_a_result_writes_nothing():
    run = Given(step("a"), step("b", "a"))
    claim = run.claim("a")
    run.after(LEASE_S).complete(claim)

    assert run.expire(claim) == []


def test_a_sweeper_that_was_overtaken_by_another_claim_writes_nothing():
    run = Given(step("a"))
    first = run.lose("a")
    run.claim("a")

    assert run.after(LEASE_S).expire(first) == []


def test_one_attempt_means_at_most_once():
    run = Given(step("a", attempts=1))
    claim = run.claim("a")

    assert run.after(LEASE_S).expire(claim) == [
        "LeaseExpired a",
        "TaskFailed a",
        "UndoStarted",
        "TaskEnqueued undo:a",
    ]
    assert run.state.error.type == "LeaseExpired"


def test_a_timeout_revokes_a_claim_that_is_still_renewed():
    run = Given(step("a", timeout=5))
    claim = run.claim("a")

    assert run.after(5).expire(claim, renewed_us=run.now_us * 2) == ["TaskFailed a"]
    assert run.task("a").error.type == "TimeoutError"


def test_a_result_after_the_timeout_is_late_whoever_looks_first():
    run = Given(step("a", timeout=5))
    claim = run.claim("a")

    assert run.after(5).complete(claim, 1) == ["TaskFailed a", "LateResult a"]


def test_a_lost_claim_cannot_fail_or_release_its_successor():
    run = Given(step("a"))
    lost = run.lose("a")
    run.claim("a")

    with pytest.raises(LeaseLost):
        run.release(lost)
    run.fail(lost)
    assert run.task("a").phase == "running"


def test_a_late_result_is_kept_once_and_not_taken():
    run = Given(step("a"))
    lost = run.lose("a")

    assert run.complete(lost, "late") == ["LateResult a"]
    assert run.complete(lost, "late") == []
    assert run.task("a").result is None


@pytest.mark.parametrize(("late", "flags"), [("same", []), ("other", ["ResultDisputed a"])])
def test_a_differing_late_result_is_flagged_whenever_it_comes(late, flags):
    before, after = Given(step("a")), Given(step("a"))
    before.complete(before.lose("a"), late)
    lost = after.lose("a")
    after.complete("a", "same")

    assert before.complete("a", "same") == ["TaskCompleted a", *flags, "RunEnded"]
    assert after.complete(lost, late) == ["LateResult a", *flags]
    assert after.state.status == "completed"


def test_a_timeout_that_is_stopped_and_moved_counts_from_the_move():
    run = Given(step("a", timeout=5))
    claim = run.claim("a")

    assert run.after(4).send(MoveTimeout(*claim, None)) == ["TimeoutMoved a"]
    assert run.after(100).expire(claim, renewed_us=run.now_us * 2) == []
    run.send(MoveTimeout(*claim, 2))
    assert run.after(1.9).expire(claim, renewed_us=run.now_us * 2) == []
    assert run.after(0.1).expire(claim, renewed_us=run.now_us * 2) == ["TaskFailed a"]
    assert run.send(MoveTimeout(*claim, None)) == []


def test_a_lease_expires_while_the_timeout_is_stopped():
    run = Given(step("a", timeout=5))
    claim = run.claim("a")
    run.send(MoveTimeout(*claim, None))

    assert run.after(LEASE_S).expire(claim) == ["LeaseExpired a"]


def test_an_interrupted_claim_uses_no_attempt_but_may_have_had_an_effect():
    run = Given(step("a", pivot=True))
    claim = run.claim("a")

    assert run.send(DeferTask(*claim, 0, interrupted=True)) == ["TaskDeferred a"]
    assert run.state.pivots
    assert run.fail(claim) == ["LateEnding a"]
    run.claim("a")
    assert run.task("a").attempts == 1
