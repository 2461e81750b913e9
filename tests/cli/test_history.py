import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.helpers import PATIENCE_S, drained
from tests.maintenance import sample_database

HOSTILE = "[bold]\x1b[2J\u202e"


@pytest.fixture
def app(make_app):
    app = make_app(*sample_database.SAGAS, **sample_database.SETTINGS)
    sample_database.populate(app)
    return app


def lines(result):
    assert result.code == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def test_looking_into_a_run_and_a_moment(app, cli):
    told = cli("explain", "declined").out
    assert told.startswith("Run 'declined' ended as compensated")
    assert "Critical path (*): reserve -> prepare pack -> pack[1] -> charge -> undo reserve" in told
    assert "signal 'approved'" in cli("explain", "signal", "--json").json()["waiting"][0]
    assert cli("explain", "declined", "--mermaid").out.startswith("flowchart TD\n")
    assert cli("brief", "stuck", "--max-chars", 300).out == app.get("stuck").brief(300) + "\n"

    assert "reserve status: ready -> running" in cli("replay", "old", "--step", "--from", 2, "--at", 3).out
    assert [
        each["event"]["version"] for each in lines(cli("replay", "old", "--step", "--at", 2, "--json"))
    ] == [1, 2]
    assert cli("replay", "old", "--from", 3, "--at", 4).out.split()[4:8] == [
        "reserve",
        "status",
        "running",
        "completed",
    ]

    claimed = app.get("old").events(type="TaskClaimed")[0]
    then = cli("status", "--at", claimed.at.isoformat(), "--json").json()
    assert [(task["run_id"], task["worker"]) for task in then["held"]] == [("old", claimed.actor)]
    assert "... and 2 more" in cli("status", "--at", claimed.at.isoformat(), "--limit", 1).out
    for command in (["status", "--at"], ["replay", "old", "--from"], ["events", "--until"]):
        cli(*command, "2026-03-01 09:30").refused(2, "no time zone, so it is ambiguous")


def test_events_by_filter_with_and_without_the_archive(app, cli):
    live = cli("events", "--type", "TaskFailed", "--step", "charge", "--json")
    assert ([each["stream"] for each in lines(live)], "--archived" in live.err) == (["run:stuck"], True)
    archived = cli(
        "events", "--type", "TaskFailed", "--label", "kind=declined", "--archived", "--since", "1h", "--json"
    )
    assert lines(archived) == lines(cli("events", "declined", "--type", "TaskFailed", "--json")) != []
    assert "Did you mean 'TaskFailed'" in cli("events", "--type", "TaskFail").err


def test_users_text_stays_text(make_app, cli):
    app = make_app(sample_database.order)
    drained(app, sample_database.order, "stuck", id=HOSTILE)
    app.escalations()[0].resolve("abandon", by=HOSTILE, reason=HOSTILE)

    for command in (["explain"], ["brief"], ["replay", "--step"]):
        shown = cli(*command, HOSTILE).out
        assert ("[bold]" in shown, "\x1b" in shown, "\u202e" in shown) == (True, False, False)


def test_verify_rebuild_and_their_exit_codes(app, cli):
    digest = cli("verify").out.splitlines()[-1]
    assert cli("verify", "--digest", digest, "--json").json()["ok"]
    cli("verify", "--digest", "nonsense").refused(2, "not a digest")
    with closing(sqlite3.connect("orchestrator.db", isolation_level=None)) as database:
        database.execute("DELETE FROM orchestrator_tasks")
        assert cli("verify").code == 1
        assert "Made the rows of 14 streams again" in cli("rebuild").out
        database.execute("DROP TRIGGER orchestrator_events_guard_update")
        database.execute(
            "UPDATE orchestrator_events SET actor = 'x' WHERE stream = 'run:done' AND version > 2"
        )

    for command in (["verify"], ["rebuild"], ["export", "evidence.jsonl"]):
        done = cli(*command)
        assert (done.code, "Event 3 of 'run:done'" in done.out + done.err) == (1, True)
    for command in (["verify"], ["rebuild"], ["compact"], ["export", "x.jsonl"], ["explain", "x"]):
        cli(*command, "--db", "none.db").refused(2, "nothing was created")


def test_compact_export_and_import(app, cli):
    assert "ended that long ago" in cli("compact").out
    assert cli("compact", "--older-than", "0s", "--archive", "cold", "--json").json()["runs"] == 2
    piped = cli("export", "-").out
    Path("cut.jsonl").write_text(piped[:5_000])

    cli("import", "cut.jsonl", "--db", "new.db").refused(2, "cut.jsonl line ", "cut off")
    cli("export", "orchestrator.db").refused(2, "is not an export")
    assert not Path("new.db").exists()
    assert cli("import", "-", "--db", "new.db", input=piped).code == 0
    shutil.rmtree("cold")
    cli("explain", "done").refused(4, "of run 'done' is missing", "cold")
    assert cli("explain", "done", "--db", "new.db").code == 0
    name = cli("status", "large", "--json").json()["steps"]["reserve"]["result"]["$artifact"]
    assert cli("artifact", name, "--db", "new.db").json() == sample_database.LARGE


@pytest.mark.skipif(os.name != "posix", reason="it needs signals and a pseudo-terminal")
def test_compacting_on_a_schedule_and_stepping_on_a_terminal(app, spawn):
    command = "-m", "orchestrator"
    compactor = spawn(
        *command, "compact", "--older-than", 0, "--every", "20ms", "--json", stdout=subprocess.PIPE
    )
    assert [json.loads(compactor.stdout.readline())["runs"] for _ in range(2)] == [2, 0]
    compactor.send_signal(signal.SIGTERM)
    assert compactor.wait(PATIENCE_S) == 0

    ours, theirs = os.openpty()
    os.write(ours, b"\nq\n")
    subprocess.run(
        [sys.executable, *command, "replay", "old", "--step"], stdin=theirs, stdout=theirs, check=True
    )
    shown = os.read(ours, 10_000).decode()
    assert (shown.count("q: quit"), "TaskEnqueued" in shown, "TaskClaimed" in shown) == (2, True, False)
    os.close(ours)
    os.close(theirs)
