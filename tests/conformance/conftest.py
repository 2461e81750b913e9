import pytest


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def backend(request):
    return request.param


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
