"""A server has no folder of its own, so nothing is written to one that nobody named."""

from pathlib import Path

import pytest

from orchestrator import InvalidInput, Orchestrator
from tests.helpers import one_step

saga = one_step(lambda ctx: "x" * ctx.input)


def test_compact_is_refused_until_an_archive_is_named_which_is_then_remembered(app, make_app, cli):
    run = app.run(saga, 1)
    events = app.events()

    with pytest.raises(InvalidInput, match="name a folder for the archive"):
        app.compact(0)
    cli("compact", "--older-than", 0, "--every", "1h").refused(2, "ORCHESTRATOR_ARCHIVE")

    assert (app.events(), list(Path().iterdir())) == (events, [])
    assert app.compact(0, archive="orchestrator-archive").runs == 1
    app.run(saga, 1)
    assert (make_app().compact(0).runs, run.replay(at=2).status) == (1, "running")


def test_an_import_with_files_is_refused_without_their_folders(app, make_app):
    with Orchestrator("source.db") as source:
        source.run(saga, 300_000, id="long")
        source.export("all.jsonl")

    with pytest.raises(InvalidInput, match="name a folder for the artifacts"):
        app.import_("all.jsonl")

    assert app.events() == []
    make_app(artifacts="large").import_("all.jsonl")
    assert len(app.get("long").result()) == 300_000


def test_the_default_folders_of_format_1_are_read_and_not_written(make_app, sql, monkeypatch):
    old = make_app(archive="orchestrator-archive", artifacts="orchestrator-artifacts")
    old.run(saga, 5_000_000, id="old")
    old.compact(0)
    # What is left is what format 1 noted when no folder was named.
    sql("DELETE FROM orchestrator_places WHERE kind LIKE 'confirmed %'")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    app = make_app()

    assert (len(app.get("old").result()), app.verify().faults) == (5_000_000, [])
    assert type(app.run(saga, 5_000_001).status().steps["step"].result) is str
    with pytest.raises(InvalidInput, match="name a folder"):
        app.compact(0)
