from orchestrator import Orchestrator


def test_building_an_application_does_no_io_and_any_path_will_do(tmp_path, monkeypatch):
    folder = tmp_path / "50% #1?"
    folder.mkdir()
    monkeypatch.setenv("ORCHESTRATOR_DB", str(folder / "é.db"))
    with Orchestrator() as app:
        assert not list(folder.iterdir())
        app.enqueue("task")

    assert [path.name for path in folder.iterdir()] == ["é.db"]
