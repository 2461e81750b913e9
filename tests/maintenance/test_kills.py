"""Compaction, rebuild and import are killed just before and just after each of their commits."""

from itertools import count

import pytest

from orchestrator import Orchestrator
from tests.helpers import PATIENCE_S, write
from tests.maintenance import sample_database
from tests.maintenance.sample_database import PROJECTIONS, statuses

DOOMED = """
    import os, signal, sys
    from orchestrator import Orchestrator
    from orchestrator.maintenance import compact
    from orchestrator.store import connection, log_scans

    url, moment, call, *arguments = sys.argv[1:]
    log_scans.PAGE, compact._BATCH_EVENTS, compact._MAX_REMOVED = 40, 30, 16
    app, passed = Orchestrator(url), 0

    def point():
        global passed
        if (passed := passed + 1) == int(moment):
            os.kill(os.getpid(), signal.SIGKILL)

    def doomed(write):
        def within(self, work):
            result = write(self, lambda own: (work(own), own.wait(), point())[0])
            point()
            return result

        return within

    kind, place = type(app._runtime.database), connection.Connection.insert_at_positions
    kind.write = doomed(kind.write)
    if "write_separately" in vars(kind):
        kind.write_separately = doomed(kind.write_separately)
    connection.Connection.insert_at_positions = lambda self, records: (place(self, records), point())
    getattr(app, call)(*(int(each) if each.isdecimal() else each for each in arguments))
"""
BEFORE_THE_COMMIT, AFTER_IT = 1, 2


@pytest.fixture
def survives(url, launcher, spawn):
    script = write("doomed.py", DOOMED)

    def run(moment, *call):
        arguments = [url, str(moment), *call]
        code, *_, said = (
            launcher.run(arguments, script) if launcher else (spawn(script, *arguments).wait(PATIENCE_S), "")
        )
        assert code in (0, -9), said
        return code == 0

    return run


def test_compaction(make_app, survives):
    app = make_app(*sample_database.SAGAS, **sample_database.SETTINGS)
    sample_database.populate(app)
    sample_database.finish(app)
    before, history, digest = statuses(app), app.events(archived=True), app.verify().digest

    commits = 0
    while True:
        log = app.events()
        if survives(BEFORE_THE_COMMIT, "compact", "0"):
            break
        assert app.events() == log
        commits += 1
        assert not survives(AFTER_IT, "compact", "0")
        assert (statuses(app), app.events(archived=True)[: len(history)]) == (before, history)
        assert app.verify(digest).faults == []

    assert commits > 3
    assert len([event for event in app.events() if event.stream.startswith("run:")]) == 2 * len(before)


def test_rebuild(make_app, survives, sql):
    app = make_app(*sample_database.SAGAS, **sample_database.SETTINGS)
    sample_database.populate(app)
    right = sample_database.rows(sql)
    sql("UPDATE orchestrator_runs SET saga = 'old'")
    sql("UPDATE orchestrator_tasks SET owner = 'old'")
    sql("DELETE FROM orchestrator_tallies")

    commits = 0
    while True:
        old = sample_database.rows(sql)
        if survives(BEFORE_THE_COMMIT, "rebuild"):
            break
        assert sample_database.rows(sql) == old
        commits += 1
        assert not survives(AFTER_IT, "rebuild")
        now = sample_database.rows(sql)
        assert all(
            now[table] <= old[table] | right[table] and len(now[table]) == len(right[table])
            for table in PROJECTIONS
        )
        assert all(
            (run.saga == "old") == (next(iter(run.steps.values())).owner == "old") for run in app.runs()
        )

    assert (commits > 2, sample_database.rows(sql)) == (True, right)
    sample_database.finish(app)


def test_import(make_app, survives):
    with Orchestrator("source.db", sagas=sample_database.SAGAS, **sample_database.SETTINGS) as source:
        sample_database.populate(source)
        source.export("all.jsonl")
        runs, digest = source.runs(), source.verify().digest
    app, outcomes = make_app(*sample_database.SAGAS), []
    # Its folders are noted first, each in a commit of its own.
    for moment in (BEFORE_THE_COMMIT, AFTER_IT) * 2:
        assert not survives(moment, "import_", "all.jsonl")

    for moment in count(1):
        assert app.runs() == app.events() == []
        assert not survives(moment, "import_", "all.jsonl")
        outcomes.append(app.runs())
        if outcomes[-1]:
            break

    assert (len(outcomes) > 4, outcomes[-1], app.verify().digest) == (True, runs, digest)
    assert survives(0, "import_", "all.jsonl")
    sample_database.finish(app)
