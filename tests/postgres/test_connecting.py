import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from orchestrator import InvalidInput, Orchestrator, StoreError
from orchestrator.store import log_gaps
from orchestrator.store.statement_builders import Statement
from tests.helpers import eventually, saga_of, write
from tests.servers.base import free_port
from tests.servers.postgres import PASSWORD, USER

saga = saga_of(lambda ctx: 1)
APP = """
    from orchestrator import Orchestrator, Saga
    saga = Saga("saga")
    saga.step(lambda ctx: 1, name="one")
    app = Orchestrator(sagas=[saga], schema="jobs")
"""


@pytest.fixture
def empty(postgres):
    return postgres.url(postgres.new_database())


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+psycopg2", "postgresql+asyncpg"])
def test_every_usual_scheme_works(url, scheme):
    with Orchestrator(url.replace("postgresql", scheme, 1)) as app:
        assert app.run(saga).result() == 1


@pytest.mark.parametrize("schema", [None, "Jobs", 'a "b"; %s %(c)s :d $1 é.'])
def test_all_that_we_make_is_prefixed_and_in_the_one_schema(empty, postgres, schema):
    engine = create_engine(empty)
    with Orchestrator(empty, schema=schema) as app, Session(engine) as session:
        run = app.start(saga, session=session)
        session.commit()
        app.drain()
        assert (run.result(0), len(app.events())) == (1, 6)
        made = session.execute(
            text(
                "SELECT nspname, left(name, 13) FROM pg_namespace n JOIN (SELECT relname, relnamespace FROM "
                "pg_class UNION SELECT proname, pronamespace FROM pg_proc) o (name, space) ON space = n.oid "
                "WHERE nspname NOT IN ('pg_catalog', 'pg_toast', 'information_schema')"
            )
        )
        assert set(made) == {(schema or "public", "orchestrator_")}
    engine.dispose()


def test_an_engine_lends_its_settings_and_keeps_its_pool(empty, postgres):
    settings = {"options": "-c search_path=theirs -c synchronous_commit=off", "client_encoding": "latin1"}
    engine = create_engine(
        empty, connect_args=settings, pool_size=1, max_overflow=0, isolation_level="SERIALIZABLE"
    )
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE SCHEMA theirs")
    with Orchestrator(engine) as app, engine.begin() as connection:
        assert app.run(saga, "😀").status().input == "😀"
        assert connection.exec_driver_sql("SELECT count(*) FROM theirs.orchestrator_runs").scalar() == 1
        durability = Statement(text("SHOW synchronous_commit"))
        assert app._runtime.database.write(lambda writer: writer.rows(durability)) == [("on",)]
    with Orchestrator(
        create_async_engine(empty.replace("postgresql", "postgresql+asyncpg")), schema="theirs"
    ) as app:
        assert len(app.runs()) == 1
    engine.dispose()


def test_the_documented_grants_are_enough_for_a_worker(empty, postgres):
    with Orchestrator(empty, schema="jobs") as owner:
        owner.runs()
    role = f"worker_{free_port()}"
    postgres.sql(
        f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON SCHEMA jobs TO {role}; "
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA jobs TO {role}; "
        f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA jobs TO {role}",
        database=empty.rpartition("/")[2],
    )
    with Orchestrator(empty.replace(USER, role), schema="jobs") as app, app.worker():
        assert (app.start(saga).result(60), len(app.events())) == (1, 7)
    with pytest.raises(StoreError, match=r"permission denied.*Grant"):
        Orchestrator(empty.replace(USER, role), schema="other").runs()


def test_commands_find_a_schema_by_the_app_or_the_url(cli, empty):
    cli("runs", "--db", empty).refused(2, "no orchestrator tables")
    assert cli("run", write("shop.py", APP), "saga", "--db", empty).code == 0

    cli("runs", "--db", empty).refused(2, "?schema=jobs")
    assert len(cli("runs", "--db", f"{empty}?schema=jobs", "--json").json()) == 1


def test_a_wrong_url_gets_one_line_without_the_password(cli, postgres):
    good, latin = postgres.url(), postgres.new_database("ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    for url, code, advice in (
        (good.replace(PASSWORD, f"{PASSWORD}-not"), 4, "Check the user and password"),
        (f"{good.replace(f':{PASSWORD}', '')}?password={PASSWORD}-not", 4, "Check the user and password"),
        (good.replace(str(postgres.port), str(free_port())), 4, "host and port"),
        (good.replace("127.0.0.1", "127.0.0..1"), 4, "Check the host"),
        (postgres.url("absent"), 4, "createdb"),
        (postgres.url(latin), 4, "UTF8"),
        (f"{good}?sslmod=require", 4, "options"),
        (good.replace(PASSWORD, f"x@{PASSWORD}"), 2, "%40"),
        (good.replace(str(postgres.port), "port"), 2, "cannot be read"),
        (good.replace("://", ":/"), 2, "cannot be read"),
        (good.replace("postgresql://", ""), 2, "cannot be read"),
        (f"host=127.0.0.1 port={postgres.port} password={PASSWORD}", 2, "cannot be read"),
        (f"{good}?host=a:1&host=b&port=x", 2, "options"),
        (f"{good}?schema={'x' * 64}", 2, "63 bytes"),
    ):
        with pytest.raises((StoreError, InvalidInput), match=advice) as raised:
            Orchestrator(url).runs()
        assert PASSWORD not in "".join(traceback.format_exception(raised.value))
        if "Check" in advice or "%40" in advice:
            result = cli("migrate", "--db", url)
            result.refused(code, advice)
            assert PASSWORD not in result.err
    assert not list(Path().iterdir())

    for misplaced in (("migrate", good), ("worker", good), ("status", "--bd", good)):
        assert PASSWORD not in "".join(cli(*misplaced)[1:])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_output_and_no_childs_arguments_show_the_password(cli, spawn, url, app):
    flags = "--db", url, "--processes", 2
    parent = spawn("-m", "orchestrator", "worker", write("shop.py", APP), *flags, stderr=subprocess.PIPE)
    children = eventually(lambda: len(found := app.workers()) == 2 and found)
    shown = [Path(f"/proc/{child.pid}/cmdline").read_text() for child in children]
    shown += [cli(command, "--json").out for command in ("migrate", "doctor")]
    parent.terminate()
    shown.append(parent.stderr.read().decode())

    assert all(f"{USER}:***@" in output for output in shown[2:])
    assert PASSWORD not in "".join(shown)


@pytest.mark.parametrize(
    ("module", "options", "extra"),
    [
        ("psycopg", "'postgres://u:p@127.0.0.1/x'", "postgres"),
        ("redis", "broker='redis://127.0.0.1'", "redis"),
        ("pika", "broker='amqp://127.0.0.1'", "rabbitmq"),
    ],
)
def test_a_missing_extra_is_named(cli, module, options, extra):
    source = f"import sys, orchestrator\nsys.modules['{module}'] = None\norchestrator.Orchestrator({options})"

    # With any option it gets a process of its own, which has not imported the package yet.
    cli("worker", write("shop.py", source), cwd=".").refused(2, f"pip install 'saga-orchestrator[{extra}]'")


def test_the_owner_can_use_the_tables_that_an_administrators_migration_adds(postgres, monkeypatch):
    database = postgres.new_database()
    postgres.sql(
        f"CREATE ROLE {database} LOGIN PASSWORD 'x'; GRANT CREATE ON SCHEMA public TO {database}",
        database=database,
    )
    own = f"postgresql://{database}:x@{postgres.url(database).partition('@')[2]}"
    with monkeypatch.context() as patch, Orchestrator(own) as old:
        revisions = ScriptDirectory.iterate_revisions
        patch.setattr(ScriptDirectory, "iterate_revisions", lambda own, *_: revisions(own, "0001", None))
        old.breakers()
    postgres.sql("UPDATE orchestrator_alembic_version SET version_num = '0001'", database=database)
    with Orchestrator(postgres.url(database)) as administrator, Orchestrator(own) as app:
        administrator.runs()
        app.enqueue("task", labels={"a": "1", "b": "2"})

        assert app._runtime.database.read(lambda connection: log_gaps.since(connection, 0)) == []
        assert len(app.runs(labels={"a": "1", "b": "2"})) == 1
