import pytest

from orchestrator import Refused
from tests.rules.spec import GRACE_S, Given, step


def test_the_failed_step_is_undone_first_and_the_unclaimed_never():
    run = Given(step("a"), step("b", "a"), step("c", "b"))
    run.complete("a", "A")

    assert run.fail("b", permanent=True) == ["TaskFailed b", "UndoStarted", "TaskEnqueued undo:b"]
    assert run.complete("undo:b") == ["TaskCompleted undo:b", "TaskEnqueued undo:a"]
    assert run.complete("undo:a") == ["TaskCompleted undo:a", "RunEnded"]
    assert (run.task("undo:b").subject, run.task("undo:a").subject) == (None, "A")
    assert run.state.status == "compensated"


def test_branches_are_undone_side_by_side_and_their_root_last():
    run = Given(step("root"), step("x", "root"), step("y", "root"), step("end", "x", "y", undo=False))
    for name in ("root", "x", "y"):
        run.complete(name)

    assert sorted(run.fail("end", permanent=True)[2:]) == ["TaskEnqueued undo:x", "TaskEnqueued undo:y"]
    assert run.complete("undo:x") == ["TaskCompleted undo:x"]
    assert run.complete("undo:y") == ["TaskCompleted undo:y", "TaskEnqueued undo:root"]


def test_order_holds_through_a_step_without_an_undo():
    run = Given(step("a"), step("b", "a", undo=False), step("c", "b"))
    run.complete("a")
    run.complete("b")

    assert run.fail("c", permanent=True)[2:] == ["TaskEnqueued undo:c"]
    assert run.complete("undo:c")[1:] == ["TaskEnqueued undo:a"]


def test_unfinished_false_undoes_only_a_step_that_gave_a_result():
    run = Given(step("a", undo_unfinished=False), step("b", "a", undo_unfinished=False))
    run.complete("a")

    assert run.fail("b", permanent=True)[2:] == ["TaskEnqueued undo:a"]


def test_a_cancel_ends_pending_retries_and_undoes_only_what_started():
    run = Given(step("tried"), step("released"), step("untouched"))
    run.fail("tried")
    run.release("released")

    assert run.cancel() == [
        "UndoStarted",
        "TaskCancelled tried",
        "TaskCancelled released",
        "TaskCancelled untouched",
        "TaskEnqueued undo:tried",
    ]


def test_a_step_that_finishes_in_its_grace_is_undone_with_its_result_and_starts_nothing():
    run = Given(step("a"), step("b", "a"))
    claim = run.claim("a")

    assert run.cancel() == ["UndoStarted"]
    assert run.after(GRACE_S - 1).expire(claim) == []
    assert run.complete(claim, "A") == ["TaskCompleted a", "TaskEnqueued undo:a"]
    assert run.task("undo:a").subject == "A"


def test_a_step_that_fails_in_its_grace_is_not_retried():
    run = Given(step("a"))
    run.claim("a")
    run.cancel()

    assert run.fail("a") == ["TaskFailed a", "TaskEnqueued undo:a"]


def test_a_hung_step_is_undone_and_undone_again_when_its_effect_lands():
    run = Given(step("a"))
    claim = run.claim("a")
    run.cancel()

    assert run.after(GRACE_S).expire(claim) == ["TaskCancelled a", "TaskEnqueued undo:a"]
    assert run.complete("undo:a")[-1] == "RunEnded"
    assert run.complete(claim, "late") == ["LateResult a", "RunReopened", "TaskEnqueued undo:a"]
    assert (run.state.status, run.task("undo:a").subject) == ("compensating", "late")
    assert run.complete("undo:a")[-1] == "RunEnded"
    assert run.state.status == "cancelled"


def test_late_results_from_before_the_undo_each_get_a_compensation_in_turn():
    run = Given(step("first"), step("a", "first"), step("b", "a", undo=False))
    run.complete("first")
    for result in ("late 1", "late 2"):
        run.complete(run.lose("a"), result)
    run.complete("a", "recorded")
    run.fail("b", permanent=True)

    subjects = []
    for following in ("a", "a", "first"):
        subjects.append(run.task("undo:a").subject)
        assert run.complete("undo:a") == ["TaskCompleted undo:a", f"TaskEnqueued undo:{following}"]
    assert subjects == ["recorded", "late 1", "late 2"]


def test_a_late_result_in_mid_undo_holds_back_the_earlier_steps():
    run = Given(step("a"), step("b", "a"), step("c", "b", attempts=1))
    run.complete("a")
    run.complete("b")
    lost = run.lose("c")
    run.complete("undo:c")

    assert run.complete(lost, "late") == ["LateResult c", "TaskEnqueued undo:c"]
    assert run.complete("undo:b") == ["TaskCompleted undo:b"]
    assert run.complete("undo:c") == ["TaskCompleted undo:c", "TaskEnqueued undo:a"]


def test_a_late_result_of_a_skipped_step_is_undone_though_the_run_completed():
    run = Given(step("a", attempts=1, on_failure="skip"))
    lost = run.lose("a")
    run.complete("undo:a")

    assert run.complete(lost, "late") == ["LateResult a", "RunReopened", "TaskEnqueued undo:a"]
    assert run.complete("undo:a")[-1] == "RunEnded"
    assert run.state.status == "completed"


def test_nothing_interrupts_a_compensation():
    run = Given(step("a"), step("b", "a"))
    run.complete("a")
    run.cancel()
    claim = run.claim("undo:a")

    assert run.cancel() == []
    assert run.after(GRACE_S * 2).expire(claim) == []


def test_a_failed_undo_escalates_and_holds_only_the_steps_before_it():
    run = Given(step("a"), step("b", "a"), step("side"), step("c", "b", "side", undo=False))
    for name in ("a", "b", "side"):
        run.complete(name)
    run.fail("c", permanent=True)
    run.fail("undo:b")
    run.after(1).wake("undo:b")

    assert run.fail("undo:b") == ["TaskFailed undo:b", "TaskEscalated undo:b"]
    assert run.complete("undo:side") == ["TaskCompleted undo:side"]
    assert run.state.status == "escalated"


def test_an_ended_run_cannot_be_cancelled_but_a_cancel_can_be_repeated():
    completed, cancelled = Given(step("a")), Given(step("a"))
    completed.complete("a")
    cancelled.cancel()

    assert cancelled.cancel() == []
    with pytest.raises(Refused, match="ended as completed"):
        completed.cancel()
