import pytest

from orchestrator import Conflict, LeaseLost, Refused
from orchestrator.events.plan import RetryPlan
from orchestrator.rules.failures import retry_delay
from orchestrator.rules.run import StartRun
from tests.rules.spec import Given, step


def test_a_start_enqueues_the_steps_that_follow_none():
    assert Given(step("a"), step("b"), step("c", "a")).started == [
        "RunStarted",
        "TaskEnqueued a",
        "TaskEnqueued b",
    ]


def test_a_join_waits_for_all_that_it_follows():
    run = Given(step("a"), step("b"), step("c", "a", "b"))

    assert run.complete("b") == ["TaskCompleted b"]
    assert run.complete("a") == ["TaskCompleted a", "TaskEnqueued c"]
    assert run.complete("c") == ["TaskCompleted c", "RunEnded"]
    assert run.state.status == "completed"


def test_the_same_start_again_changes_nothing():
    assert Given(step("a")).send(StartRun("saga", "other seed", {"n": 1}, {})) == []


@pytest.mark.parametrize(("saga", "input"), [("saga", {"n": 2}), ("saga", {"n": True}), ("other", {"n": 1})])
def test_another_start_of_the_same_id_conflicts(saga, input):
    with pytest.raises(Conflict):
        Given(step("a")).send(StartRun(saga, "seed", input, {}))


def test_a_task_is_held_by_one_claim_at_a_time():
    run = Given(step("a"))
    run.claim("a")

    with pytest.raises(Refused, match="running, not ready"):
        run.claim("a")


@pytest.mark.parametrize("write", ["complete", "fail", "release"])
def test_repeating_an_accepted_write_changes_nothing(write):
    run = Given(step("a"))
    claim = run.claim("a")

    assert getattr(run, write)(claim)
    assert getattr(run, write)(claim) == []


def test_a_result_is_recorded_once():
    run = Given(step("a"))
    claim = run.claim("a")
    run.complete(claim, 1)

    for write in (lambda: run.complete(claim, 2), lambda: run.fail(claim), lambda: run.release(claim)):
        with pytest.raises(LeaseLost, match="already completed"):
            write()
    assert run.task("a").result == 1


def test_a_failure_waits_out_its_delay():
    run = Given(step("a"))

    assert run.fail("a") == ["TaskFailed a"]
    assert run.after(0.999).wake("a") == []
    assert run.after(0.001).wake("a") == ["TaskDue a"]
    assert run.wake("a") == []


def test_a_released_claim_uses_no_attempt():
    run = Given(step("a", attempts=1))

    assert run.release("a") == ["TaskReleased a"]
    assert run.claim("a") == (1, 2)
    assert run.task("a").attempts == 1


@pytest.mark.parametrize(
    ("backoff", "delays"), [("exponential", [1, 2, 4, 8, 10, 10]), ("constant", [1, 1, 1, 1, 1, 1])]
)
def test_delays(backoff, delays):
    plan = RetryPlan(max_attempts=9, initial_delay=1, max_delay=10, backoff=backoff, jitter=False)

    assert [retry_delay(attempt, plan, "seed", 1) for attempt in (1, 2, 3, 4, 5, 100_000)] == delays


def test_jitter_spreads_over_the_upper_half_and_replays():
    plan = RetryPlan(max_attempts=9, initial_delay=8, max_delay=8, backoff="constant", jitter=True)
    delays = [retry_delay(1, plan, f"seed {index}", 1) for index in range(200)]

    assert 4 <= min(delays) < 4.2
    assert 7.8 < max(delays) <= 8
    assert delays[0] == retry_delay(1, plan, "seed 0", 1)


def test_a_command_with_an_old_version_is_refused():
    run = Given(step("a"))
    read = run.state.version
    run.claim("a")

    with pytest.raises(Conflict, match="at version 3, not 2"):
        run.cancel(expected_version=read)
    assert run.cancel(expected_version=3) == ["UndoStarted"]


def test_a_skipped_step_is_undone_first():
    run = Given(step("a", on_failure="skip"), step("b", "a"))

    assert run.fail("a", permanent=True) == ["TaskFailed a", "TaskEnqueued undo:a"]
    assert run.complete("undo:a") == ["TaskCompleted undo:a", "StepSkipped a", "TaskEnqueued b"]


def test_a_skipped_step_is_not_undone_a_second_time():
    run = Given(step("a", on_failure="skip"), step("b", "a", undo=False))
    run.fail("a", permanent=True)
    run.complete("undo:a")

    assert run.fail("b", permanent=True) == ["TaskFailed b", "UndoStarted", "RunEnded"]


@pytest.mark.parametrize(
    ("policy", "how"), [("escalate", {"permanent": True}), ("compensate", {"escalate": True})]
)
def test_an_escalated_step_holds_the_run_until_it_is_cancelled(policy, how):
    run = Given(step("a", on_failure=policy), step("b", "a"))

    assert run.fail("a", **how) == ["TaskFailed a", "TaskEscalated a"]
    assert run.state.status == "escalated"
    assert run.cancel() == ["UndoStarted", "TaskCancelled a", "TaskEnqueued undo:a"]
    assert run.state.status == "compensating"
