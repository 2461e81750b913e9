import threading
from pathlib import Path

import pytest

from orchestrator import InvalidInput, Orchestrator
from tests.helpers import eventually


def test_building_an_application_does_no_io_and_any_path_will_do(tmp_path, monkeypatch):
    folder = tmp_path / "50% #1?"
    folder.mkdir()
    monkeypatch.setenv("ORCHESTRATOR_DB", str(folder / "é.db"))
    with Orchestrator() as app:
        assert not list(folder.iterdir())
        app.enqueue("task")

    assert [path.name for path in folder.iterdir()] == ["é.db"]


@pytest.mark.parametrize("value", ["", " "])
def test_an_empty_variable_is_refused_and_not_taken_for_the_default_file(monkeypatch, cli, tmp_path, value):
    monkeypatch.setenv("ORCHESTRATOR_DB", value)

    with pytest.raises(InvalidInput, match="ORCHESTRATOR_DB is set, but empty"):
        Orchestrator()
    cli("migrate").refused(2, "ORCHESTRATOR_DB is set, but empty")

    assert (list(tmp_path.iterdir()), cli("migrate", "--db", "named.db").code) == ([], 0)


def test_a_closed_database_stays_closed_after_a_wait():
    for number in range(8):
        with Orchestrator(f"{number}.db") as app, pytest.raises(TimeoutError):
            app.enqueue("never claimed").wait(timeout=0.01)
        eventually(lambda: "orchestrator-watcher" not in [each.name for each in threading.enumerate()])

        assert not Path(f"{number}.db-wal").exists()
