import hashlib

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.exc import DBAPIError

from orchestrator import Retry
from orchestrator.store import schema
from orchestrator.store.tables import VERSION_TABLE, Base
from tests.helpers import chain, recording, saga_of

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


def test_the_database_refuses_to_change_an_event(app, sql, backend):
    app.enqueue("task", id="one")
    before = app.events()
    replace = "REPLACE INTO orchestrator_events VALUES ({}, 1, 'X', 1, 0, 'x', NULL, '{{}}', x'')"
    own = [replace.format("99, 'run:one'"), replace.format("2, 'other'")]
    if backend != "sqlite":
        own = ["TRUNCATE orchestrator_events"]

    for statement in ("UPDATE orchestrator_events SET actor = 'x'", "DELETE FROM orchestrator_events", *own):
        with pytest.raises(DBAPIError, match="never change"):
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
    before = [set(sql(f"SELECT * FROM {table}")) for table in tables]
    for table in tables:
        sql(f"DELETE FROM {table}")

    app.rebuild()
    assert all(before)
    assert [set(sql(f"SELECT * FROM {table}")) for table in tables] == before


def test_the_migrations_make_the_tables_that_the_models_describe(app, engine):
    app.runs()
    with engine.begin() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})

        assert compare_metadata(context, Base.metadata) == []
    revisions = ScriptDirectory(str(schema.migrations_folder())).walk_revisions()
    assert tuple(script.revision for script in revisions)[::-1] == schema.REVISIONS
