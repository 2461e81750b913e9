"""Each server starts when a test first needs it. Where it is not installed, that test is skipped."""

import itertools
import os
from contextlib import contextmanager

import pytest

from tests.servers.base import Missing
from tests.servers.brokers import RabbitMQ, Redis
from tests.servers.postgres import PgBouncer, Postgres

_schemas = itertools.count(1)


def missing(reason):
    if os.environ.get("ORCHESTRATOR_TEST_ALL"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@contextmanager
def running(kind, *arguments):
    if os.name != "posix":
        missing("the servers are started only on Linux and macOS")
    try:
        with kind(*arguments) as server:
            yield server
    except Missing as error:
        missing(str(error))


@pytest.fixture(scope="session")
def postgres():
    with running(Postgres) as server:
        yield server
    assert "deadlock detected" not in server.last_words


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with running(PgBouncer, postgres) as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with running(Redis) as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq():
    with running(RabbitMQ) as server:
        yield server


@pytest.fixture(scope="session")
def stopped_clock_database(postgres):
    """Its `clock_timestamp()` gives what the table `clock` holds, since freezegun cannot reach a server."""
    name = postgres.new_database()
    postgres.sql(
        "CREATE TABLE clock AS SELECT now() AS at; "
        "CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz LANGUAGE sql AS 'TABLE public.clock'; "
        f"ALTER DATABASE {name} SET search_path = public, pg_catalog",
        database=name,
    )
    return name


@pytest.fixture
def empty_schema(request, backend):
    """The URL of a schema that does not exist yet, which is far quicker to get than a database."""
    frozen = "clock" in request.fixturenames
    database = request.getfixturevalue("stopped_clock_database") if frozen else "postgres"
    return f"{request.getfixturevalue(backend).url(database)}?schema=test_{next(_schemas)}"


@pytest.fixture
def no_other_transactions(request, backend):
    """Ends the server's other transactions and pauses autovacuum, for a test that counts the rows read.

    While any older snapshot is open, PostgreSQL reads the index entries of replaced rows again and again.
    """
    if backend == "sqlite":
        yield
        return
    server = request.getfixturevalue("postgres")
    server.sql("ALTER SYSTEM SET autovacuum = off")
    server.sql("SELECT pg_reload_conf()")
    end_others = (
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE pid <> pg_backend_pid() "
        "AND (backend_type = 'autovacuum worker' OR backend_xid IS NOT NULL OR backend_xmin IS NOT NULL)"
    )
    while server.sql(end_others) or server.sql("SHOW autovacuum") != [("off",)]:
        pass
    yield
    server.sql("ALTER SYSTEM RESET autovacuum")
    server.sql("SELECT pg_reload_conf()")


@pytest.fixture
def no_polling(postgres, monkeypatch):
    """So that only a signal can wake anyone in this process."""
    for name in ("SAFETY_POLL_S", "UNSUBSCRIBED_POLL_S"):
        monkeypatch.setattr(f"orchestrator.store.postgres.listener.{name}", 3_600)
