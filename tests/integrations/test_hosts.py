"""A PostgreSQL URL may list several hosts, as libpq's do."""

from types import SimpleNamespace

import pytest
from sqlalchemy import create_engine, text

from orchestrator import InvalidInput, Orchestrator, StoreError
from orchestrator.store.database_url import database_at, is_named_by_environment
from tests.helpers import one_step
from tests.servers.base import HOST, free_port
from tests.servers.fixtures import running
from tests.servers.postgres import PASSWORD, USER, Postgres

PORT = text("SELECT inet_server_port()")
saga = one_step(lambda ctx: ctx.transaction("where", lambda session: session.scalar(PORT)))


@pytest.fixture(scope="module")
def standby():
    with running(Postgres) as server:
        server.stop()
        (server.folder / "data" / "standby.signal").touch()
        server.start()
        yield server


def listing(*ports, schema="listed"):
    hosts = ",".join(f"{HOST}:{port}" for port in ports)
    return f"postgresql://{USER}:{PASSWORD}@{hosts}/postgres?schema={schema}"


def test_the_primary_is_found_wherever_it_is_listed(postgres, standby):
    primary, other, down = postgres.port, standby.port, free_port()
    for ports in ((primary, other), (other, primary), (down, primary), (other, down, primary)):
        with Orchestrator(listing(*ports)) as app:
            assert app.run(saga).result() == primary
    with pytest.raises(StoreError) as raised:
        Orchestrator(listing(other, down)).runs()

    assert f"{USER}:***@{HOST}:{other},{HOST}:{down}/postgres" in str(raised.value)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_an_engine_with_several_hosts_finds_the_primary_too(engine_on, postgres, standby, driver):
    hosts = f"host={HOST}:{standby.port}&host={HOST}:{postgres.port}"
    engine = engine_on(driver, f"postgresql://{USER}:{PASSWORD}@/postgres?{hosts}")
    with Orchestrator(engine, schema="listed") as app:
        assert app.run(saga).result() == postgres.port


def test_the_urls_own_choice_of_server_wins(postgres, standby):
    with pytest.raises(StoreError, match="standby"):
        Orchestrator(listing(standby.port, postgres.port) + "&target_session_attrs=any").runs()


def test_commands_take_it_from_the_environment(cli, postgres, standby, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_DB", listing(standby.port, postgres.port, schema="commanded"))
    result = cli("migrate", "--json")

    assert (result.code, "***" in result.out, PASSWORD in result.out) == (0, True, False)


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("postgres://u:a,b%40c@one:1,two:2/db?sslpassword=x", "postgresql://u:***@one:1,two:2/db"),
        ("postgresql://u:a/b?c@one,two/db?schema=s", "postgresql://u:***@one,two/db?schema=s"),
        ("postgresql://[::1]:1,[fd00::2],three:3/db", "postgresql://[::1]:1,[fd00::2],three:3/db"),
        ("postgresql://one:1,two:2", "postgresql://one:1,two:2"),
        ("postgresql://u:a,b@one:1/db", "postgresql://u:***@one:1/db"),
        ("postgresql:///db?host=one,two&port=7", "postgresql://one:7,two:7/db"),
        ("postgresql://%2Frun:1,two/db", "postgresql:///db?host=%2Frun%2Ctwo&port=1%2C"),
    ],
)
def test_its_name_lists_the_hosts_and_hides_the_password(url, name):
    assert database_at(url).name == database_at(name).name == name


@pytest.mark.parametrize("hosts", ["one:x,two", "one,,two", "one:1,", "::1,two", "x@one:1,two:2"])
def test_a_list_that_cannot_be_read_is_refused(hosts):
    with pytest.raises(InvalidInput) as raised:
        database_at(f"postgresql://u:{PASSWORD}@{hosts}/db")

    assert PASSWORD not in str(raised.value)


def test_order_and_spelling_do_not_make_it_another_database(monkeypatch):
    database = database_at("postgresql://u@one:5432,two:2/db")
    for url, is_same in (("postgres://two:2,one/db", True), ("postgres://one,two/db", False)):
        monkeypatch.setenv("ORCHESTRATOR_DB", url)
        assert is_named_by_environment(database, None) is is_same

    for url, is_same in (
        ("postgresql:///db?host=two:2&host=one:5432", True),
        ("postgresql://two:2/db", False),
    ):
        assert (
            database._factory.dialer.has_same_address(SimpleNamespace(engine=create_engine(url))) is is_same
        )
