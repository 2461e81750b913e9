import gzip
import io
import json
import shutil
from pathlib import Path

import pytest

from orchestrator import Conflict, InvalidInput, NotFound, Orchestrator, StoreError
from orchestrator.app import internal_api
from tests.helpers import drained
from tests.maintenance import sample_database
from tests.maintenance.sample_database import order, statuses


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """From SQLite, whose files are then gone: the export, the log, the statuses and a digest."""
    folder, out = tmp_path_factory.mktemp("source"), io.BytesIO()
    with Orchestrator(
        folder / "source.db", sagas=sample_database.SAGAS, **sample_database.SETTINGS
    ) as source:
        sample_database.populate(source)
        source.export(out)
        found = out.getvalue(), source.events(archived=True), source.runs(), source.verify().digest
    shutil.rmtree(folder)
    return found


def test_a_live_system_moves_there_and_back_with_its_keys_and_hashes(make_app, exported, small_batches):
    content, log, runs, digest = exported
    there = make_app(*sample_database.SAGAS, artifacts="large")
    Path("out.jsonl").write_bytes(content)

    assert there.import_("out.jsonl").files > 1
    assert (there.events(archived=True), there.runs(), there.verify().digest) == (log, runs, digest)
    assert there.import_("out.jsonl").events == 0
    there.export("back.jsonl.gz")

    with Orchestrator("back.db", sagas=sample_database.SAGAS) as back:
        back.import_("back.jsonl.gz")
        assert (back.events(archived=True), back.runs(), internal_api.count_runs(back)) == (
            log,
            runs,
            internal_api.count_runs(there),
        )
        sample_database.keys.clear()
        for app in (there, back):
            sample_database.finish(app)
            assert app.verify(digest).ok
            assert app.facts.put("stock/ink", 2, expected_version=1).version == 2
            assert len(app.runs(saga="restock")) == 2
    assert len(sample_database.keys) == 2
    assert sample_database.keys[0] == sample_database.keys[1]


def test_one_run_goes_with_its_family_and_its_archived_events_into_a_database_in_use(make_app, exported):
    with Orchestrator("source.db") as source:
        source.import_(io.BytesIO(exported[0]))
        child = source.runs(parent="family")[0].id
        for name in (child, "large", "open"):
            source.export(f"{name[:4]}.jsonl", run=name)
        hashes = [event.hash for event in source.get(child).events()]
        with pytest.raises(NotFound):
            source.export("none.jsonl", run="nobody")
    app = make_app(*sample_database.SAGAS)
    drained(app, order, "ours", id="ours")

    for name in ("fami", "larg", "open"):
        app.import_(f"{name}.jsonl")
    app.drain()

    assert app.events()[-1].position < len(app.events()) + 10
    assert [event.hash for event in app.get(child).events()] == hashes
    assert (internal_api.count_runs(app), app.get("large").result(of="reserve")) == (
        {"completed": 6},
        sample_database.LARGE,
    )
    assert (app.compact(0).runs, app.verify().faults) == (6, [])
    assert not Path("none.jsonl").exists()


def test_an_export_that_does_not_fit_the_database_changes_nothing(make_app, exported):
    app = make_app(order)
    drained(app, order, "another", id="open")
    log = app.events()
    with Orchestrator("source.db") as source:
        source.import_(io.BytesIO(exported[0]))
        source.export("one.jsonl", run="open")

    with pytest.raises(Conflict, match=r"line 3: The database has 'run:open' already, with another history"):
        app.import_("one.jsonl")
    with pytest.raises(Conflict, match="Use an empty database"):
        app.import_(io.BytesIO(exported[0]))
    assert app.events() == log
    assert drained(app, order, "more").result(0) == 13


def changed(lines, number, old, new):
    assert old in lines[number - 1]
    return [*lines[: number - 1], lines[number - 1].replace(old, new, 1), *lines[number:]]


def test_a_cut_off_edited_or_newer_export_is_refused_at_its_line(app, exported):
    lines = exported[0].decode().splitlines(keepends=True)
    last, edit = len(lines), next(number for number, line in enumerate(lines, 1) if "reserved done" in line)
    lone = next(number for number, line in enumerate(lines, 1) if '"run:lone"' in line)
    run = app.enqueue("ours")
    log = app.events()

    for damaged, number, words in [
        (lines[:30], 30, "without its trailer"),
        ([*lines[:30], lines[30][:50]], 31, "cut off"),
        (lines[:-1], last - 1, "without its trailer"),
        (changed(lines, edit, "reserved done", "refunded done"), edit, "does not match its hash"),
        (changed(lines, edit, '"position":', '"position":9'), edit, "edited"),
        (
            changed(lines, edit, '"version":4', '"version":"4"'),
            edit,
            "version: Input should be a valid integer",
        ),
        ([*lines[: edit - 1], *lines[edit:]], edit, "is missing"),
        ([*lines[: edit - 1], lines[edit], lines[edit - 1], *lines[edit + 1 :]], edit, "is missing"),
        ([line for line in lines if '"run:lone"' not in line], lone, "a line before it removed"),
        (changed(lines, last - 1, '"base64":"', '"base64":"AAAA'), last - 1, "does not match its hash"),
        (changed(lines, last, '"events":', '"events":1'), last, "edited"),
        (changed(lines, 1, '"format":1', '"format":2'), 1, "format 2, from a newer release"),
        (changed(lines, 1, '"run":null', '"run":"x"'), 1, "edited"),
        (lines + lines, last + 1, "more after the trailer"),
        (lines[1:], 1, "not the header"),
        ([], 1, "not the header"),
    ]:
        Path("bad.jsonl").write_text("".join(damaged), encoding="ascii")
        with pytest.raises(InvalidInput, match=f"bad.jsonl line {number}: .*{words}.*Nothing was imported"):
            app.import_("bad.jsonl")
    with pytest.raises(InvalidInput, match="cut off or damaged"):
        app.import_(io.BytesIO(gzip.compress(exported[0])[:-200]))
    assert (app.events(), list(statuses(app)), list(Path().glob("*-a*"))) == (log, [run.id], [])


@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252", "reformatted"])
def test_an_export_that_was_saved_again_imports(app, exported, encoding):
    text = exported[0].decode("ascii")
    if encoding == "reformatted":
        lines = (
            json.dumps(json.loads(line), sort_keys=True, ensure_ascii=False) for line in text.splitlines()
        )
        text, encoding = "\n\n".join(lines), "utf-8"
    Path("saved.jsonl").write_text(text + "\n", encoding=encoding, newline="\r\n")

    app.import_("saved.jsonl")

    assert app.verify().digest == exported[3]


def test_an_export_replaces_only_an_export_and_only_once_it_is_whole(make_app, tamper):
    app = make_app(order, archive="cold")
    drained(app, order, "fine")
    app.compact(0)
    app.export("backup.jsonl")
    Path("notes.txt").write_text("mine")
    backup = Path("backup.jsonl").read_bytes()
    shutil.rmtree("cold")

    with pytest.raises(InvalidInput, match="is not an export"):
        app.export("notes.txt")
    with pytest.raises(StoreError, match=r"is missing.*--no-files"):
        app.export("backup.jsonl")
    assert (Path("notes.txt").read_text(), Path("backup.jsonl").read_bytes()) == ("mine", backup)
    assert not list(Path().glob(".*"))

    tamper("UPDATE orchestrator_events SET actor = 'mallory' WHERE type = 'RunStarted'")
    with pytest.raises(StoreError, match="The log is damaged"):
        app.export("backup.jsonl", files=False)
    assert Path("backup.jsonl").read_bytes() == backup
    assert "Event 1 of 'run:" in app.export("evidence.jsonl", files=False).damage


def test_another_history_is_refused_after_its_compaction_too(make_app):
    app = make_app()
    app.enqueue("task", id="one")
    app.export("begun.jsonl", run="one")
    with Orchestrator("other.db") as other:
        other.import_("begun.jsonl")
        for each, result in ((app, "ours"), (other, "theirs")):
            each.claim(worker="agent").complete(result)
        other.export("theirs.jsonl", run="one")
    app.compact(0)

    assert app.import_("begun.jsonl").events == 0
    with pytest.raises(Conflict, match="another history"):
        app.import_("theirs.jsonl")


def test_a_worker_that_had_not_stopped_is_found_dead_at_the_target(app):
    with Orchestrator("source.db") as source:
        source.claim(worker="left behind", lease=3_600)
        source.export("all.jsonl")
    app.import_("all.jsonl")
    app.drain()

    assert [event.type for event in app.events(worker="left behind")] == ["WorkerJoined", "WorkerDied"]
