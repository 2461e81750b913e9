"""What a release does with what an earlier or a later one has written to the same database."""

import json

import pytest

from orchestrator import StoreError
from orchestrator.events import decoding
from orchestrator.events.types import TaskCompleted
from orchestrator.store import schema
from tests.helpers import PATIENCE_S, chain, plant, recording, saga_of


def test_old_events_are_upcast_on_reading(make_app, sql, monkeypatch):
    saga = saga_of(lambda ctx: 1, name="saga", queue="first")
    saga.step(lambda ctx: ctx.result("<lambda>"), name="second", queue="second")
    run = make_app().start(saga)
    make_app(saga).work(until_idle=True, queues=["first"])

    monkeypatch.setattr(TaskCompleted, "schema_version", 3)
    for version in (1, 2):
        step = lambda data, version=version: data | {"result": [version, data["result"]]}  # noqa: E731
        monkeypatch.setitem(decoding.UPCASTS, ("TaskCompleted", version), step)
    make_app(saga).drain()

    completions = [event for event in run.events() if event.type == "TaskCompleted"]
    assert [(event.schema_version, event.data["result"]) for event in completions] == [
        (1, [2, [1, 1]]),
        (3, [2, [1, 1]]),
    ]


@pytest.mark.parametrize(
    ("kind", "version", "data", "message"),
    [
        ("FromTheFuture", 1, "{}", "newer release"),
        ("RunReopened", 2, "{}", "newer release"),
        ("TaskDue", 1, "{", "damaged"),
    ],
)
def test_a_stream_that_cannot_be_read_holds_up_no_other(make_app, sql, kind, version, data, message):
    saga = saga_of(lambda ctx: "fine")
    bad, good = make_app().start_many(saga, [1, 2], ids=["bad", "good"])
    plant(sql, "run:bad", 3, kind, data, version)
    make_app(saga).work(until_idle=True, concurrency=1)

    assert good.result(0) == "fine"
    for use in (bad.events, bad.replay, bad.cancel):
        with pytest.raises(StoreError, match=f"Event 3 of 'run:bad'.*{message}"):
            use()


def test_a_run_with_a_field_or_a_policy_from_a_later_release_is_shown_and_left_alone(make_app, sql):
    saga = saga_of(lambda ctx: "fine", name="saga")
    app = make_app()
    field, policy, plain = app.start_many(saga, [1, 2, 3])
    plant(sql, f"run:{field.id}", 3, "TaskDue", '{"task":1,"step":"<lambda>","compensation":false,"new":1}')
    plan, started, enqueued = app.events(limit=3)
    plan.data["plan"]["steps"][0]["new"] = True
    plant(sql, "plan:later", 1, "PlanRecorded", json.dumps(plan.data))
    plant(sql, "run:later", 1, "RunStarted", json.dumps(started.data | {"plan": "later"}))
    plant(sql, "run:later", 2, "TaskEnqueued", json.dumps(enqueued.data))
    sql("UPDATE orchestrator_runs SET plan = 'later' WHERE stream = :old", old=f"run:{policy.id}")
    for table in ("runs", "tasks"):
        sql(
            f"UPDATE orchestrator_{table} SET stream = 'run:later' WHERE stream = :old",
            old=f"run:{policy.id}",
        )
    older = make_app(saga)
    older.work(until_idle=True)

    assert {run.id: run.status for run in older.runs()} == {
        field.id: "running",
        "later": "running",
        plain.id: "completed",
    }
    assert len(older.get(field.id).events()) == 3
    for run_id in (field.id, "later"):
        with pytest.raises(StoreError, match="newer release"):
            older.get(run_id).cancel()


def test_the_next_releases_migration_runs_under_working_and_new_processes(make_app, sql):
    calls = []
    saga = recording(calls, chain("ab"))
    running = make_app(saga)
    with running.worker():
        running.start(saga).wait(PATIENCE_S)
        for table in ("events", "runs", "tasks", "workers"):
            sql(f"ALTER TABLE orchestrator_{table} ADD COLUMN later integer DEFAULT 7")
        sql("UPDATE orchestrator_alembic_version SET version_num = 'next'")
        sql("INSERT INTO orchestrator_format VALUES ('next', :ours)", ours=schema.REVISIONS[-1])

        assert make_app().start(saga).result(PATIENCE_S) == "b"
    of_runs = [event for event in make_app().events() if event.stream.startswith("run:")]
    assert (len(calls), len(of_runs)) == (4, 16)
    assert sql("SELECT version_num FROM orchestrator_alembic_version") == [("next",)]

    sql("UPDATE orchestrator_format SET oldest = 'next'")
    with pytest.raises(StoreError, match=f"newer release.*'next'.*up to '{schema.REVISIONS[-1]}'"):
        make_app().runs()
