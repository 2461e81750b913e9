"""Called steps: their undo, scopes, commits, and continuing as new."""

import pytest

from orchestrator import LeaseLost
from orchestrator.limits import MAX_KEPT_CALL_AGE_S
from orchestrator.rules.calls import CancelCalls
from orchestrator.rules.claims import ClaimTask
from orchestrator.rules.escalations import ResolveEscalation
from orchestrator.rules.signals import SignalRun
from orchestrator.rules.waits import BeginWait
from tests.rules.spec import LEASE_S, Given, given_workflow, step

A, B, C = step("a"), step("b"), step("c")


def resolve(run, name, action):
    return run.send(ResolveEscalation(run.task(name).escalation, action, "ana", "why not"))


def test_calls_are_undone_in_reverse_order_and_those_that_overlapped_side_by_side():
    run = given_workflow()
    run.call("main", A)
    run.complete("a")
    run.call("main", B)
    run.call("main", C)
    run.complete("b")
    run.complete("c")

    assert run.fail("main", permanent=True)[2:] == ["TaskEnqueued undo:b", "TaskEnqueued undo:c"]
    assert run.complete("undo:b") == ["TaskCompleted undo:b"]
    assert run.complete("undo:c") == ["TaskCompleted undo:c", "TaskEnqueued undo:a"]


def test_a_failed_call_is_undone_before_its_caller_is_woken():
    run = given_workflow()
    run.call("main", A)
    run.wait("main", "outcomes", "a")

    assert run.fail("a", permanent=True) == ["TaskFailed a", "TaskEnqueued undo:a"]
    assert run.complete("undo:a") == ["TaskCompleted undo:a", "WaitEnded main"]


def test_an_undo_leaves_out_what_was_committed():
    run = given_workflow()
    run.call("main", A)
    run.complete("a")
    run.commit("main")
    run.call("main", B)
    run.complete("b")

    assert run.fail("main", permanent=True)[2:] == ["TaskEnqueued undo:b"]
    assert run.complete("undo:b") == ["TaskCompleted undo:b", "RunEnded"]


def test_what_a_call_has_committed_stays_although_the_call_then_loses_a_race():
    run = given_workflow()
    run.call("main", A)
    run.call("main", B)
    run.wait("main", "first", "a", "b")
    run.call("a", C)
    run.complete("c")
    run.commit("a")
    run.complete("b")
    run.complete("main")

    assert run.complete("a") == ["TaskCompleted a", "TaskEnqueued undo:a"]
    assert run.complete("undo:a") == ["TaskCompleted undo:a", "RunEnded"]


def test_a_retry_makes_again_the_calls_that_a_scope_has_undone_and_not_those_it_had_committed():
    run = Given(step("main", delay=0))
    run.call("main", A)
    run.complete("a")
    run.commit("main")
    run.call("main", B)
    run.complete("b")
    run.wait("main", "undo", "a", "b")
    run.complete("undo:b")
    run.fail("main", forgets=["undo"])

    assert run.call("main", A) == []
    assert run.call("main", B) == ["StepCalled b#2"]


def test_a_retry_forgets_a_scope_whose_calls_were_all_committed():
    run = Given(step("main", delay=0))
    run.call("main", A)
    run.complete("a")
    run.commit("main")
    run.wait("main", "undo", "a")
    run.fail("main", forgets=["undo"])

    assert list(run.task("main").calls) == ["a", "commit 1"]


def test_a_retry_commits_again_after_a_call_that_it_makes_again():
    run = Given(step("main", delay=0))
    run.call("main", step("a", undo=False))
    run.fail("a", permanent=True)
    run.commit("main")
    run.wait("main", "undo", "a")
    run.fail("main", forgets=["undo"])
    run.call("main", A)

    assert run.commit("main") == ["WorkCommitted main"]


def test_a_wait_for_a_call_that_a_cancel_has_refused_only_ends_the_task():
    run = given_workflow()
    run.claim("main")
    run.cancel()

    assert run.wait("main", "gather", "a") == ["TaskDeferred main", "TaskCancelled main", "RunEnded"]


def test_a_scope_that_ends_during_a_cancel_leaves_its_calls_to_the_undo_of_the_run():
    run = given_workflow()
    run.call("main", A)
    run.complete("a")
    run.call("main", B)
    run.complete("b")
    run.cancel()

    assert run.wait("main", "undo", "a")[-1] == "TaskEnqueued undo:b"
    assert run.complete("undo:b") == ["TaskCompleted undo:b", "TaskEnqueued undo:a"]


def test_a_skipped_compensation_of_a_hooks_call_leaves_the_runs_status_as_it_is():
    run = Given(step("main"), on_end=A.do)
    run.complete("main")
    run.call("on_end", A)
    run.fail("a", permanent=True)
    run.fail("undo:a", permanent=True)
    resolve(run, "undo:a", "skip")

    assert run.state.status == "completed"


def test_a_run_continues_once_its_losers_are_undone_and_keeps_its_signals():
    run = given_workflow()
    run.send(SignalRun("go", 1))
    run.call("main", A)
    run.call("main", B)
    run.wait("main", "first", "a", "b")
    run.complete("a")
    run.complete("b")

    assert run.complete("main", 2, continues=True)[-1] == "TaskEnqueued undo:b"
    assert run.complete("undo:b")[1:] == ["RunContinued", "SignalKept", "TaskEnqueued main"]
    assert (run.state.input, len(run.state.tasks)) == (2, 1)


def given_a_call_that_timed_out_and_was_undone():
    run = given_workflow()
    run.call("main", step("a", attempts=1, timeout=1))
    run.wait("main", "outcomes", "a")
    lost = run.claim("a")
    run.after(1).expire(lost)
    run.complete("undo:a")
    return run, lost


def test_a_result_that_comes_after_the_run_has_continued_is_compensated():
    run, lost = given_a_call_that_timed_out_and_was_undone()
    run.complete("main", continues=True)
    run.complete("main", continues=True)

    assert run.call("main", A) == ["StepCalled a#2"]
    assert run.complete(lost, "charged") == ["LateResult a", "TaskEnqueued undo:a"]
    assert run.task("undo:a").subject == "charged"


def test_a_function_that_lost_its_claim_before_the_run_continued_is_told_so():
    run = given_workflow()
    lost = run.lose("main")
    run.complete("main", continues=True)

    with pytest.raises(LeaseLost, match="continued as new"):
        run.commit(lost)


def test_a_run_forgets_a_lost_call_once_that_has_reported_or_is_old():
    reported, lost = given_a_call_that_timed_out_and_was_undone()
    reported.complete(lost)
    reported.complete("undo:a")
    old, _ = given_a_call_that_timed_out_and_was_undone()
    old.after(MAX_KEPT_CALL_AGE_S)

    for run in (reported, old):
        run.complete("main", continues=True)
        assert [task.node.name for task in run.state.tasks.values()] == ["main"]


def test_a_retry_makes_again_the_calls_of_every_scope_that_its_error_has_left():
    run = Given(step("main", delay=0))
    for plan in (step("a", undo=False), step("b", undo=False)):
        run.call("main", plan)
        run.complete(plan.name)
    run.send(BeginWait(*run.held("main"), "inner", "undo", calls=["b"]))
    run.send(BeginWait(*run.held("main"), "outer", "undo", calls=["a", "b"]))
    run.fail("main", forgets=["inner", "outer"])

    assert run.call("main", A) == ["StepCalled a#2"]


def test_a_retry_forgets_the_order_of_outcomes_from_an_undone_call_on_and_the_waits_cancelled_since():
    run = Given(step("main", delay=0))
    for plan in (step("a", undo=False), step("b", undo=False)):
        run.call("main", plan)
        run.complete(plan.name)
    run.send(BeginWait(*run.held("main"), "pause", "sleep", 60, is_concurrent=True))
    order = {"order 1": "a", "order 2": "b", "cancel of pause": 0, "order 3": "cancel of pause"}
    run.send(CancelCalls(*(main := run.claims["main"]), ["pause"], order))
    run.wait(main, "undo", "b")
    run.send(ClaimTask(main[0], "worker", LEASE_S))
    run.fail((main[0], run.state.fences), forgets=["undo"])

    function = run.state.tasks[main[0]]
    assert (list(function.answers), list(function.calls)) == (["order 1"], ["a"])


def test_an_abandoned_run_ends_its_concurrent_waits_before_it_ends():
    run = given_workflow()
    run.call("main", step("a", on_failure="escalate"))
    run.send(BeginWait(*run.held("main"), "pause", "sleep", 60, is_concurrent=True))
    run.fail("a", permanent=True)

    assert resolve(run, "a", "abandon")[-1] == "RunEnded"
    assert not run.state.open
