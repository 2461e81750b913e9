import hashlib
import json
import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import NullPool, create_engine
from sqlmodel import SQLModel

from orchestrator import Orchestrator, Retry, StoreError
from orchestrator.engine.streams import fold
from orchestrator.events import upcasting
from orchestrator.events.schemas import schemas
from orchestrator.events.types import TaskCompleted
from orchestrator.projections.plans import Plans
from orchestrator.projections.projector import project
from orchestrator.store import log, schema
from orchestrator.store.tables import VERSION_TABLE, Base
from tests.helpers import ROOT, chain, recording, saga_of

COLUMNS = "stream, version, type, schema_version, at_us, actor, cause, data, hash"


def test_the_hash_chain_is_as_documented(make_app, sql):
    saga = recording([], chain("ab"), fail="b")
    make_app().start(saga, {"é": 1}, id="one")
    make_app(saga).drain()
    previous = {}
    rows = sql(f"SELECT {COLUMNS} FROM orchestrator_events ORDER BY position")

    assert len(rows) == 16
    for *fields, stored in rows:
        text = "\0".join("" if field is None else str(field) for field in fields)
        assert hashlib.sha256(previous.get(fields[0], b"") + text.encode()).digest() == stored
        previous[fields[0]] = stored


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE orchestrator_events SET actor = 'x'",
        "DELETE FROM orchestrator_events",
        "REPLACE INTO orchestrator_events VALUES (99, 'run:one', 1, 'X', 1, 0, 'x', NULL, '{}', x'')",
        "REPLACE INTO orchestrator_events VALUES (2, 'other', 1, 'X', 1, 0, 'x', NULL, '{}', x'')",
    ],
)
def test_the_database_refuses_to_change_an_event(app, sql, statement):
    app.enqueue("task", id="one")
    before = app.events()

    with pytest.raises(sqlite3.IntegrityError, match="never change"):
        sql(statement)
    assert app.events() == before


def test_projections_are_a_function_of_the_log(app, sql, clock):
    flaky = saga_of(lambda ctx: 1 / 0, name="flaky", retry=Retry(5, initial_delay=100))
    app.start_many(recording([], chain("abc"), fail="c"), range(3), labels={"a": "b"})
    app.start(flaky)
    app.start(flaky).cancel("no")
    app.enqueue("late")
    late = app.claim(worker="agent")
    clock.tick(30)
    app.claim(worker="agent").complete("first")
    with pytest.raises(Exception, match="lost"):
        late.complete("second")
    stopping = app.enqueue("stopping")
    app.claim(worker="agent")
    stopping.cancel()
    app.drain()
    tables = [f"orchestrator_{name}" for name in ("runs", "tasks", "labels")]
    before = [sql(f"SELECT * FROM {table}") for table in tables]
    for table in tables:
        sql(f"DELETE FROM {table}")

    def rebuild(connection):
        streams, plans = {}, Plans()
        for record in log.from_position(connection, 0, 1_000):
            if record.stream.startswith("run:"):
                stream = streams[record.stream] = fold(connection, plans, streams.get(record.stream), record)
                stream.is_new = stream.run_changed = True
                stream.changed_tasks = stream.state.tasks
        project(connection, streams.values())

    app._runtime.database.write(rebuild)
    assert all(before)
    assert [sql(f"SELECT * FROM {table}") for table in tables] == before


def test_old_events_are_upcast_on_reading(make_app, sql, monkeypatch):
    saga = saga_of(lambda ctx: 1, name="saga", queue="first")
    saga.step(lambda ctx: ctx.result("<lambda>"), name="second", queue="second")
    run = make_app().start(saga)
    make_app(saga).work(until_idle=True, queues=["first"])

    monkeypatch.setattr(TaskCompleted, "schema_version", 3)
    for version in (1, 2):
        step = lambda data, version=version: data | {"result": [version, data["result"]]}  # noqa: E731
        monkeypatch.setitem(upcasting.UPCASTS, ("TaskCompleted", version), step)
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
    sql(
        f"INSERT INTO orchestrator_events ({COLUMNS}) VALUES ('run:bad', 3, ?, ?, 0, 'x', NULL, ?, x'')",
        kind,
        version,
        data,
    )
    make_app(saga).work(until_idle=True, concurrency=1)

    assert good.result(0) == "fine"
    for use in (bad.events, bad.replay, bad.cancel):
        with pytest.raises(StoreError, match=f"Event 3 of 'run:bad'.*{message}"):
            use()


def test_the_migrations_make_the_tables_that_the_models_describe(app, url):
    app.runs()
    with create_engine(url, poolclass=NullPool).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})

        assert compare_metadata(context, Base.metadata) == []
    revisions = ScriptDirectory(str(schema.migrations_folder())).walk_revisions()
    assert tuple(script.revision for script in revisions)[::-1] == schema.REVISIONS


def test_the_tables_live_beside_a_users_own(app, sql):
    sql("CREATE TABLE alembic_version (version_num TEXT)")
    sql("INSERT INTO alembic_version VALUES ('theirs')")
    app.enqueue("task")
    names = {name for (name,) in sql("SELECT name FROM sqlite_master")} - {"alembic_version"}

    assert all(name.startswith(("orchestrator_", "sqlite_")) for name in names)
    assert sql("SELECT * FROM alembic_version") == [("theirs",)]
    assert not SQLModel.metadata.tables


def test_the_published_schemas_are_current():
    """To write them again: python -m orchestrator.events.schemas events"""
    published = {name: json.loads((ROOT / "events" / name).read_text(encoding="utf-8")) for name in schemas()}

    assert published == {name: json.loads(text) for name, text in schemas().items()}


def test_building_an_application_does_no_io_and_any_path_will_do(tmp_path, monkeypatch):
    folder = tmp_path / "50% #1?"
    folder.mkdir()
    monkeypatch.setenv("ORCHESTRATOR_DB", str(folder / "é.db"))
    with Orchestrator() as app:
        assert not list(folder.iterdir())
        app.enqueue("task")

    assert [path.name for path in folder.iterdir()] == ["é.db"]
