import pytest
from freezegun import freeze_time

from orchestrator import StoreError
from orchestrator.app import internal_api
from orchestrator.app.doctor import examine
from orchestrator.store.sqlite.health import check_version
from tests.helpers import eventually, saga_of

on_both = pytest.mark.parametrize("backend", ["sqlite", "postgres"])
on_postgres = pytest.mark.parametrize("backend", ["postgres"])


def found(app, check):
    return [(each.status, each.detail) for each in examine(app) if each.check == check]


@on_both
def test_work_without_a_worker_is_a_fault_until_one_comes(cli, make_app, backend):
    saga = saga_of(lambda ctx: None, queue="mail")
    app = make_app()
    app.start(saga)
    app.enqueue("task", queue="agents")
    with make_app(saga_of(lambda ctx: None, name="other")).worker():
        sick = cli("doctor")
    app.drain()
    app.claim("agents", worker="agent")
    well = cli("doctor", "--json")

    assert (sick.code, well.code, well.json()["ok"]) == (1, 0, True)
    assert "Queue 'mail' has work but no worker" in sick.out
    assert "Queue 'agents' has work for external agents" in sick.out
    own = ["sqlite"] if backend == "sqlite" else ["server", "followers"]
    checks = {each["check"]: each["status"] for each in well.json()["checks"]}
    assert list(checks) == ["connection", "schema", "locks", *own, "clock", "queues"]
    assert {status for check, status in checks.items() if check != "sqlite"} == {"ok"}


@on_both
def test_it_reports_on_the_schema_and_never_changes_it(cli, make_app, sql, monkeypatch):
    assert cli("doctor").code == 2
    make_app().runs()
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="orchestrator migrate"):
        patch.setattr("orchestrator.store.schema.REVISIONS", ("0001", "0002", "next"))
        examine(internal_api.limit_access(make_app(), "inspect"))

    sql("UPDATE orchestrator_alembic_version SET version_num = 'next'")
    cli("doctor").refused(4, "newer release")
    sql("INSERT INTO orchestrator_format VALUES ('next', '0001')")
    assert found(make_app(), "schema")[0][0] == "warning"


@pytest.mark.parametrize(
    ("backend", "status", "words"),
    [("sqlite", "fault", "gone back"), ("postgres", "warning", "behind the database")],
)
def test_a_wrong_clock_is_found(app, status, words):
    app.enqueue("task")
    with freeze_time("2020-01-01"):
        [finding] = found(app, "clock")

    assert (finding[0], words in finding[1]) == (status, True)


@on_postgres
def test_a_transaction_that_holds_back_followers_is_named(app, engine, monkeypatch):
    monkeypatch.setattr("orchestrator.store.postgres.health._LONG_S", 0)
    with engine.connect() as connection:
        app.enqueue("task", session=connection)
        assert found(app, "followers")[0][0] == "ok"
        app.enqueue("task")
        pid = connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()

        assert f"Server process {pid} " in found(app, "followers")[0][1]


@on_postgres
def test_a_server_without_fsync_is_a_fault(app, postgres):
    postgres.sql("ALTER SYSTEM SET fsync = off")
    try:
        postgres.sql("SELECT pg_reload_conf()")
        eventually(lambda: found(app, "server")[0][0] == "fault")
    finally:
        postgres.sql("ALTER SYSTEM RESET fsync")
        postgres.sql("SELECT pg_reload_conf()")


def test_the_sqlite_library_is_judged_by_its_version():
    versions = {
        "fault": [(3, 37, 2)],
        "warning": [(3, 38, 0), (3, 44, 5), (3, 45, 1), (3, 50, 6), (3, 51, 2)],
        "ok": [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)],
    }

    for status, listed in versions.items():
        assert {check_version(version).status for version in listed} == {status}
