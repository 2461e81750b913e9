import pytest


@pytest.fixture(params=["sqlite", "postgres", "pgbouncer"])
def backend(request):
    return request.param


# These pin down rules. They ask nothing of a connection that the other files do not ask through the pooler.
_RULES_ALONE = {
    "test_auctions",
    "test_backlogs",
    "test_decisions",
    "test_markers",
    "test_triggers",
    "test_deploys",
    "test_line",
    "test_liveness",
    "test_routing",
    "test_queue_limits",
    "test_each",
    "test_escalations",
    "test_real_graphs",
    "test_schedules",
    "test_swarms",
    "test_waits",
}


def pytest_collection_modifyitems(items):
    def adds_nothing(item):
        pooled = hasattr(item, "callspec") and item.callspec.params.get("backend") == "pgbouncer"
        return pooled and item.path.stem in _RULES_ALONE

    items[:] = [item for item in items if not adds_nothing(item)]
