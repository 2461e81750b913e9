"""Signals, escalations, reruns, policies and `doctor APP`, as a person at a terminal uses them."""

import pytest

from orchestrator import Orchestrator
from tests.helpers import declined, drained, one_step, write

REVIEW = """
    from orchestrator import Retry, Saga

    review = Saga("review")

    @review.step(on_failure="escalate", retry=Retry(max_attempts=5, initial_delay=0))
    def score(ctx) -> int:
        raise ConnectionError("\\x1b[31m[bold]down")

    @review.step
    def approve(ctx):
        return [ctx.result(score), ctx.wait_for("approve")]
"""


@pytest.fixture
def escalated():
    """Three runs, r0 to r2, and an application on their database."""
    with Orchestrator() as app:
        for number in range(3):
            app.start(one_step(declined, on_failure="escalate", name=f"saga{number}"), id=f"r{number}")
        app.drain()
        yield app


def test_one_run_from_its_escalation_to_its_end(cli):
    write("review.py", REVIEW)
    policies = write(
        "p.yaml",
        "circuit_breaker:\nfailure_threshold: 2\nsagas: {review: {steps: {score: {max_attempts: 2}}}}",
    )
    assert cli("run", "review.py", "review", "--id", "a@b", "--policies", policies).code == 1

    [listed] = cli("escalations", "--json").json()
    assert (listed["run_id"], len(listed["report"]["tried"])) == ("a@b", 2)
    assert "review.score  open" in cli("breakers").out
    shown = cli("escalations", "a@b").out
    assert (f"resolve {listed['id']} retry|" in shown, r"\x1b[31m[bold]down" in shown) == (True, True)
    answer = ["resolve", listed["id"], "complete", "--by", "ana", "--reason", "scored", "--app", "review.py"]
    cli(*answer, "--result", '"high"').refused(2, "step 'score'")
    cli(*answer, "--result", "9", "--expected-version", "1").refused(3, "not 1")
    assert cli(*answer, "--result", "9", "--json").json()["status"] == "running"
    assert cli("signal", "a@b", "approve", "--payload", '{"ok": true}').code == 0

    assert cli("run", "review.py", "review", "--id", "a@b", "--json").json()["steps"]["approve"][
        "result"
    ] == [9, {"ok": True}]
    cli("signal", "a@b", "approve").refused(3, "has ended")


def test_bulk_actions_can_be_rehearsed(cli, escalated):
    def statuses():
        return [run.status for run in reversed(escalated.runs())]

    cli("resolve", "abandon", "--reason", "old").refused(2, "--all")
    assert "3 would be resolved" in cli("resolve", "abandon", "--all", "--reason", "old", "--dry-run").out
    assert statuses() == ["escalated"] * 3
    assert cli("resolve", "compensate", "--saga", "saga1", "--reason", "old").code == 0
    assert len(cli("resolve", "r0", "r2", "abandon", "--reason", "old", "--json").json()["resolved"]) == 2
    assert statuses() == ["abandoned", "compensated", "abandoned"]

    assert "2 would be rerun" in cli("rerun", "--status", "abandoned", "--dry-run").out
    assert len(cli("rerun", "--status", "abandoned").out.split()) == 2
    assert [(run.saga, run.status) for run in escalated.runs()[:2]] == [
        ("saga2", "running"),
        ("saga0", "running"),
    ]
    assert len(statuses()) == 5


def test_a_rerun_of_a_run_that_has_moved_on_starts_nothing(cli, escalated):
    version = escalated.get("r0").status().version

    cli("rerun", "r0", "--expected-version", version - 1).refused(3, f"is at version {version}")
    cli("rerun", "r0", "r1", "--expected-version", version).refused(2, "one RUN")
    assert len(escalated.runs()) == 3
    assert cli("rerun", "r0", "--id", "again", "--expected-version", version).out == "again\n"


def test_doctor_names_the_runs_that_new_code_could_not_finish(cli, escalated):
    escalated.schedule("nightly", "saga0", cron="@daily")

    checked = cli("doctor", write("review.py", REVIEW), "--json")

    faults = [each for each in checked.json()["checks"] if each["status"] == "fault"]
    assert (checked.code, sorted(run for each in faults for run in each["runs"])) == (1, ["r0", "r1", "r2"])
    assert "schedule 'nightly'" in faults[-1]["detail"]
    assert cli("unschedule", "nightly").out == "No schedules.\n"


def test_a_bad_policy_file_stops_a_worker_before_it_touches_the_database(cli, tmp_path):
    policies = write("p.toml", "[sagas.review.steps.scor]\ntimeout = 1")

    cli("worker", write("review.py", REVIEW), "--policies", policies).refused(2, "p.toml line 1", "'score'")

    assert not (tmp_path / "orchestrator.db").exists()


@pytest.mark.parametrize("command", [["cancel", "r"], ["signal", "r", "go"]])
def test_despite_progress_accepts_a_version_that_only_tasks_have_outdated(cli, app, command):
    seen = app.enqueue("task", id="r").status().version
    app.claim(worker="agent")

    cli(*command, "--expected-version", seen).refused(3, f"not {seen}")
    cli(*command, "--despite-progress").refused(2, "needs --expected-version")
    assert cli(*command, "--expected-version", seen, "--despite-progress").code == 0


def test_despite_progress_resolves_although_the_run_has_moved_on(cli, escalated):
    command = ["resolve", "r0", "abandon", "--reason", "old", "--expected-version", 2]

    cli(*command).refused(3, "not 2")
    assert cli(*command, "--despite-progress", "--json").json()["status"] == "abandoned"


def test_a_step_whose_type_is_unknown_is_completed_only_with_a_result(cli):
    saga = one_step(declined, on_failure="escalate")
    undone = one_step(lambda ctx: 1, name="undone")
    undone.step(lambda ctx: 2, name="second").compensate(lambda ctx, result: declined(ctx))
    undone.step(declined)
    with Orchestrator() as app:
        run, compensation = drained(app, saga, id="r"), drained(app, undone, id="c")
        complete = "complete", "--reason", "by hand"

        cli("resolve", "r", *complete).refused(2, "needs a result", "--result")
        assert run.status().status == "escalated"
        assert cli("resolve", "r", *complete, "--result", "null").code == 0
        assert cli("resolve", "c", *complete).code == 0

        assert (run.status().status, compensation.status().status) == ("completed", "compensated")
