import gzip
from pathlib import Path

import pytest

from orchestrator import InvalidInput, StoreError
from orchestrator.events.envelope import chain_hash
from tests.helpers import drained
from tests.maintenance import sample_database
from tests.maintenance.sample_database import order

EVENTS = "orchestrator_events"
DONE = "stream = 'run:done'"


@pytest.fixture
def app(make_app, small_batches):
    app = make_app(*sample_database.SAGAS, **sample_database.SETTINGS, archive="cold", artifacts="large")
    sample_database.populate(app)
    return app


def rewrite(sql, tamper, stream, version, old, new):
    """Edits an event, and makes the hashes of all from there on fit."""
    previous = b""
    columns = "stream, version, type, schema_version, at_us, actor, cause, data"
    for fields in sql(f"SELECT {columns} FROM {EVENTS} WHERE stream = :s ORDER BY version", s=stream):
        fields = *fields[:5], fields[5].replace(old, new) if fields[1] == version else fields[5], *fields[6:]
        if fields[2] != "RunSnapshot":
            previous = chain_hash(previous, fields)
            change = f"UPDATE {EVENTS} SET actor = :actor, hash = :hash WHERE stream = :s AND version = :v"
            tamper(change, actor=fields[5], hash=previous, s=stream, v=fields[1])


def test_an_edited_removed_or_reordered_event_is_found_and_the_first_is_named(app, sql, tamper):
    def moved(column, first, second):
        was = [
            sql(f"SELECT {column} FROM {EVENTS} WHERE {DONE} AND version = {each}")[0][0]
            for each in (first, second)
        ]
        swaps = (was[0], 999_999), (was[1], was[0]), (999_999, was[1])
        return [
            f"UPDATE {EVENTS} SET {column} = {new} WHERE {DONE} AND {column} = {old}" for old, new in swaps
        ]

    def edited(change, version):
        return [f"UPDATE {EVENTS} SET {change} WHERE {DONE} AND version = {version}"]

    sound = app.verify()
    assert (sound.ok, sound.files, sound.events) == (
        True,
        len(list(Path().glob("*/*/*.json*"))),
        len(app.events(archived=True)),
    )
    assert sound.folders == [str(Path(name).absolute()) for name in ("cold", "large")]
    # Each is earlier in the log than the one before it, and so becomes the first.
    for version, statements, words in [
        (15, edited("at_us = at_us + 1", 15), "does not match its hash"),
        (14, edited("actor = 'mallory'", 14), "does not match its hash"),
        (13, edited("type = 'TaskFailed'", 13), "does not match its hash"),
        (11, moved("position", 10, 11), "before the event that it follows"),
        (8, moved("version", 8, 9), "put in another's place"),
        (6, [f"DELETE FROM {EVENTS} WHERE {DONE} AND version = 6"], "is missing"),
        (4, edited("data = replace(data, 'reserved', 'refunded')", 4), "does not match its hash"),
        (1, [f"DELETE FROM {EVENTS} WHERE {DONE} AND version = 1"], "is missing"),
    ]:
        tamper(*statements)
        found = app.verify()
        [fault] = found.faults
        assert (found.ok, found.digest, fault.stream, fault.version) == (False, None, "run:done", version)
        assert words in fault.detail
        with pytest.raises(StoreError, match=f"Event {version} of 'run:done'"):
            app.get("done").explain()
    tamper(f"UPDATE {EVENTS} SET cause = 0 WHERE stream = 'run:old' AND version = 1")
    assert app.verify().faults[0].stream == "run:old"


def test_a_changed_projection_a_removed_stream_and_a_removed_end_are_found(app, sql, tamper):
    sql("UPDATE orchestrator_tasks SET result = '\"forged\"' WHERE stream = 'run:old' AND task = 1")
    sql("DELETE FROM orchestrator_labels WHERE stream = 'run:stuck'")
    sql("UPDATE orchestrator_stakes SET agent = 'mallory'")
    sql("INSERT INTO orchestrator_tallies VALUES (5000, 0, 0, 1, 0)")
    tamper(f"DELETE FROM {EVENTS} WHERE stream = 'run:lone' OR ({DONE} AND type = 'RunEnded')")

    details = {fault.stream: fault.detail for fault in app.verify().faults}

    assert list(details) == ["run:lone", "marker:dock", "run:done", "run:old", "run:stuck", None]
    assert "it was removed" in details["run:lone"]
    assert "have been removed" in details["run:done"]
    assert """has result '"forged"', where the events give '"reserved old"'""" in details["run:old"]
    assert "count of cancelled runs is off by 1" in details[None]


def test_a_digest_holds_while_the_log_grows_and_is_compacted(app):
    digests = [app.verify().digest]
    sample_database.finish(app)
    digests.append(app.verify().digest)
    assert app.compact(0).runs > 5
    drained(app, order, "later")

    assert [app.verify(digest).faults for digest in digests] == [[], []]
    assert app.verify().digest not in digests
    with pytest.raises(InvalidInput, match="cut short"):
        app.verify(digests[0][:-1])


def test_only_a_digest_shows_a_rewritten_chain_or_a_stream_removed_with_its_rows(app, sql, tamper):
    kept = app.verify().digest

    rewrite(sql, tamper, "run:done", 1, "", "not ")
    assert app.verify().ok
    assert "A chain has been rewritten" in app.verify(kept).faults[0].detail

    tamper(f"DELETE FROM {EVENTS} WHERE {DONE}")
    assert app.rebuild().removed == 1
    assert app.verify().ok
    assert "Some have been removed" in app.verify(kept).faults[0].detail


def test_the_archive_vouches_for_compacted_runs_and_is_checked_itself(app, sql, tamper):
    rewrite(sql, tamper, "run:old", 1, "", "not ")
    tamper(f"DELETE FROM {EVENTS} WHERE stream = 'run:declined'")
    app.rebuild()
    assert {fault.stream: fault.detail.partition("' ")[2] for fault in app.verify().faults} == {
        "run:old": "is not as the archive has it.",
        "run:declined": "is in the archive, but the log has lost its run or its snapshot.",
    }

    for file in Path("cold").glob("*/*"):
        file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes()).replace(b"reserved", b"refunded")))
    next(Path("large").glob("*/*")).unlink()
    faults = app.verify().faults
    assert {fault.kind for fault in faults} == {"archive", "artifact"}
    assert all("has been changed" in fault.detail for fault in faults if fault.kind == "archive")


def test_a_lost_list_of_archive_files_is_found(app, tamper):
    tamper(f"DELETE FROM {EVENTS} WHERE stream = 'archive:files'")

    assert {fault.stream for fault in app.verify().faults} == {"archive:files"}


@pytest.mark.parametrize("backend", ["sqlite"])
def test_columns_that_hold_no_text_are_faults_like_any_other(app, sql, tamper):
    tamper(
        f"UPDATE {EVENTS} SET data = CAST(x'7bff7d' AS TEXT) WHERE {DONE} AND version = 3",
        f"UPDATE {EVENTS} SET data = x'7b7d' WHERE stream = 'run:open' AND version = 2",
        f"UPDATE {EVENTS} SET stream = x'00' WHERE stream = 'marker:dock'",
    )
    sql("UPDATE orchestrator_runs SET input = CAST(x'ff' AS TEXT) WHERE stream = 'run:old'")

    assert [(fault.stream, fault.version) for fault in app.verify().faults[:2]] == [
        ("run:done", 3),
        ("run:open", 2),
    ]
    assert (app.rebuild().fault_count, app.get("old").status().input) == (3, "old")
