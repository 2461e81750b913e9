import pytest

from tests.conformance.conftest import _replayed_migration  # noqa: F401


@pytest.fixture(params=["sqlite", "postgres"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def _named_folders(backend, tmp_path, monkeypatch, _own_folder):
    """PostgreSQL has no default ones."""
    if backend != "sqlite":
        monkeypatch.setenv("ORCHESTRATOR_ARCHIVE", str(tmp_path / "archive"))
        monkeypatch.setenv("ORCHESTRATOR_ARTIFACTS", str(tmp_path / "artifacts"))


@pytest.fixture
def tamper(sql, backend):
    """Runs statements as someone who has taken the log's guards away."""

    def run(*statements, **parameters):
        if backend == "sqlite":
            for action in ("update", "delete", "insert"):
                sql(f"DROP TRIGGER IF EXISTS orchestrator_events_guard_{action}")
        else:
            sql("ALTER TABLE orchestrator_events DISABLE TRIGGER USER")
        for statement in statements:
            sql(statement, **parameters)

    return run


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("orchestrator.store.log_scans.PAGE", 7)
    monkeypatch.setattr("orchestrator.maintenance.compact._BATCH_EVENTS", 20)
    monkeypatch.setattr("orchestrator.maintenance.compact._MAX_REMOVED", 6)
