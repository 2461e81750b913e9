from functools import cache, partial

import pytest
from sqlalchemy import event, make_url

from orchestrator.store import schema
from tests.conformance.schema_pool import Spares

_MIGRATED = {}


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _replayed_migration(request, monkeypatch):
    """Alembic would take a third of a short test's time, so it runs once, and its statements are replayed."""
    migrate = schema.upgrade

    def upgrade(connection):
        if (dialect := connection.dialect.name) in _MIGRATED:
            for statement in _MIGRATED[dialect]:
                connection.exec_driver_sql(statement)
            return
        seen = []
        event.listen(connection, "before_cursor_execute", lambda *call: seen.append(call[2].strip()))
        migrate(connection)
        _MIGRATED[dialect] = [each for each in seen if not each.startswith(("SELECT", "PRAGMA"))]

    if request.path.stem not in ("test_releases", "test_format"):
        monkeypatch.setattr(schema, "upgrade", upgrade)


@pytest.fixture(scope="session")
def spares_of(postgres):
    return cache(partial(Spares, postgres))


@pytest.fixture
def empty_schema(empty_schema, request, spares_of):
    """With an engine of its own, a test may change the tables or need them absent, so it gets no spare."""
    url = make_url(empty_schema)
    spares = spares_of(url.database)
    is_plain = "engine" not in request.fixturenames and request.path.stem != "test_releases"
    if is_plain:
        spares.fill(url.query["schema"])
    yield empty_schema
    if is_plain:
        spares.take_back(url.query["schema"])


# These use all that a connection is asked for. The other files pin down rules, which no pooler can change.
_THROUGH_THE_POOLER = {
    "test_async",
    "test_breakers",
    "test_checkpoints",
    "test_claims",
    "test_facts",
    "test_log",
    "test_runs",
    "test_sessions",
    "test_views",
    "test_workers",
}


def pytest_collection_modifyitems(items):
    def adds_nothing(item):
        pooled = hasattr(item, "callspec") and item.callspec.params.get("backend") == "pgbouncer"
        return pooled and item.path.stem not in _THROUGH_THE_POOLER

    items[:] = [item for item in items if not adds_nothing(item)]
