import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy.exc import DBAPIError

from orchestrator import (
    Conflict,
    DefinitionError,
    InvalidInput,
    LeaseLost,
    Orchestrator,
    Refused,
    Retention,
    Retry,
    Saga,
    StoreError,
    View,
)
from orchestrator.maintenance import compact
from orchestrator.store.archive import Archive
from tests.helpers import PATIENCE_S, chain, drained, eventually, one_step, recording, types
from tests.maintenance import sample_database
from tests.maintenance.sample_database import family, order, statuses


def live(app, run):
    return [event.type for event in app.events(limit=10_000) if event.stream == f"run:{run.id}"]


def test_a_compacted_run_keeps_two_events_and_reads_as_it_did(make_app, small_batches):
    app = make_app(*sample_database.SAGAS)
    runs = [drained(app, order, name, id=name, labels={"a": "b"}) for name in ("fine", "declined")]
    before, log = statuses(app), app.events()
    past = [(run.events(), run.replay(5), run.explain(), run.frames()) for run in runs]

    done = app.compact(0, archive="cold")

    reader = make_app()
    assert (done.runs, done.events, done.spared) == (2, sum(len(each[0]) - 1 for each in past), {})
    assert len(list(Path("cold").glob("*/*.jsonl.gz"))) == done.files > 0
    assert statuses(reader) == before
    for run, (events, fifth, told, frames) in zip(map(reader.get, ("fine", "declined")), past, strict=True):
        assert live(reader, run) == ["RunStarted", "RunSnapshot"]
        assert (run.events()[:-1], run.replay(5), run.explain(), run.frames()[:-1]) == (
            events,
            fifth,
            told,
            frames,
        )
        assert run.events(after=3)[:-1] == events[3:]
        assert run.replay() == run.status()
    assert reader.events(archived=True)[: len(log)] == log
    assert reader.events(archived=True, after=9, limit=5) == log[9:14]
    assert reader.verify().faults == []
    assert app.compact(0).runs == 0


def test_a_compacted_run_answers_commands_without_its_archive(make_app):
    app = make_app(order)
    run = app.start(order, "fine", id="one")
    run.signal("paid", id="webhook 7")
    app.drain()
    seen = run.status().version
    app.compact(0, archive="cold")
    shutil.rmtree("cold")

    run.signal("paid", id="webhook 7")
    assert [event.type for event in run.events(after=seen)] == ["RunSnapshot"]
    assert app.run(order, "fine", id="one").result(0) == 13
    assert live(app, run) == ["RunStarted", "RunSnapshot"]
    with pytest.raises(Conflict):
        app.start(order, "other", id="one")
    for command in (run.cancel, lambda: run.signal("late")):
        with pytest.raises(Refused, match="has ended as completed"):
            command()
    assert run.rerun().status().input == "fine"
    assert app.rebuild().repaired == 0
    for read in (run.replay, run.explain, run.events):
        with pytest.raises(StoreError, match=r"Archive file \S+\.jsonl\.gz of run 'one' is missing.*cold"):
            read()
    assert [fault.kind for fault in app.verify().faults] == ["archive"]
    assert app.verify(files=False).ok


def test_a_moved_archive_is_found_by_its_name(make_app):
    run = drained(make_app(order), order, "fine")
    make_app().compact(0, archive="cold")
    Path("cold").rename("colder")

    assert make_app(archive="colder").get(run.id).replay(2).status == "running"


def test_a_late_result_is_undone_from_the_snapshot_alone_and_the_run_compacted_again(make_app, clock):
    saga = Saga("saga")
    saga.remote("book", each=lambda ctx: ["north"], retry=Retry(1), compensate=True)
    app = make_app(saga)
    run = drained(app, saga)
    frozen = app.claim(worker="frozen", lease=5)
    clock.tick(10)
    app.claim(worker="agent").complete()
    assert app.compact(0, archive="cold").runs == 1
    Path("cold").rename("away")

    with pytest.raises(LeaseLost):
        frozen.complete("ticket 7")
    undo = make_app().claim(worker="agent")
    assert (undo.compensation, undo.result, undo.item) == (True, "ticket 7", "north")
    assert undo.forward_key == frozen.idempotency_key
    undo.complete()

    assert app.compact(0).spared == {"its earlier archive file is missing": 1}
    Path("away").rename("cold")
    assert app.compact(0).runs == 1
    assert (run.status().status, live(app, run)) == ("compensated", ["RunStarted", "RunSnapshot"])
    assert [types(run).count(kind) for kind in ("RunEnded", "RunSnapshot")] == [2, 2]
    assert [each for each in app.events(archived=True) if each.stream == f"run:{run.id}"] == run.events()
    assert app.verify().faults == []


def test_failures_can_be_kept_longer(make_app, clock):
    app = make_app(order)
    runs = [drained(app, order, name) for name in ("fine", "declined")]

    def compacted_after(seconds):
        clock.tick(seconds)
        app.compact(100, failures_older_than=1_000)
        return [len(live(app, run)) == 2 for run in runs]

    assert [compacted_after(each) for each in (99, 1, 899, 1)] == [[0, 0], [1, 0], [1, 0], [1, 1]]


def test_open_runs_their_children_and_open_hooks_are_spared(make_app):
    parent, hooked = Saga("parent"), one_step(lambda ctx: 1, name="hooked")
    parent.step(lambda ctx: ctx.call("child", family), name="call")
    parent.step(lambda ctx: ctx.wait_for("go"), name="wait")
    hooked.on_end(lambda ctx, status: ctx.wait_for("go"))
    app = make_app(parent, hooked, family, order)
    runs = [drained(app, saga) for saga in (parent, hooked)]
    log = app.events()

    spared = app.compact(0).spared
    assert spared == {
        "its parent is open, or not compacted": 3,
        "it has a hook or a child that is under way": 1,
    }
    assert app.events() == log
    for run in runs:
        run.signal("go")
    app.drain()
    assert app.compact(0).runs == 5


def test_a_view_holds_back_what_it_has_not_read_and_reads_the_archive_when_rebuilt(
    make_app, small_batches, monkeypatch
):
    monkeypatch.setattr("orchestrator.store.archive.MAX_EVENTS", 9)
    view, seen = View("all"), []
    view.on("*")(lambda event, session: seen.append(event))
    view.reset(lambda session: seen.clear())
    app = make_app(order, views=[view])
    make_app(order).start_many(order, range(6))
    make_app(order).drain()

    assert app.compact(0).spared == {"view 'all' has not read it": 6}
    app.view(view).catch_up()
    assert make_app().compact(0, archive="cold").files > 1
    app.view(view).catch_up()
    everything = seen.copy()

    Path("cold").rename("away")
    app.view(view).rebuild()
    assert "is missing" in app.view(view).catch_up().error
    Path("away").rename("cold")
    assert app.view(view).catch_up().lag == 0
    assert seen == everything


def test_a_compaction_that_cannot_write_its_archive_changes_nothing(make_app, sql):
    app = make_app(order)
    drained(app, order, "fine")
    Path("file").touch()
    log, rows = app.events(), sample_database.rows(sql)

    with pytest.raises(StoreError, match=r"file/cold cannot be written"):
        app.compact(0, archive="file/cold")
    with pytest.raises(InvalidInput, match="holds a password"):
        app.compact(0, archive="ftp://ana:secret@127.0.0.1/cold")
    with pytest.raises(InvalidInput, match="would be lost"):
        app.compact(0, archive="memory://cold")
    assert (app.events(), sample_database.rows(sql)) == (log, rows)
    assert app.compact(0).runs == 1


def test_a_run_that_moves_during_its_compaction_is_left_whole(make_app, clock, monkeypatch):
    app = make_app()
    run = app.enqueue("task")
    frozen = app.claim(worker="frozen", lease=1)
    clock.tick(2)
    app.claim(worker="agent").complete("first")
    swap = compact.store_snapshots

    def late_swap(sources, runs):
        with pytest.raises(LeaseLost):
            frozen.complete("second")
        return swap(sources, runs)

    monkeypatch.setattr(compact, "store_snapshots", late_swap)
    assert app.compact(0, archive="cold").spared == {"another transaction had it": 1}
    assert live(app, run) == types(run)
    assert (run.status().steps["task"].disputed, list(Path("cold").glob("*/*"))) == (True, [])


def test_the_database_lets_only_covered_events_go(make_app, sql):
    app = make_app(order)
    drained(app, order, "fine", id="old")
    app.compact(0)
    drained(app, order, "fine", id="new")

    for which in ("stream = 'run:old'", "type = 'RunSnapshot'", "stream = 'run:new' AND version = 3"):
        with pytest.raises(DBAPIError, match="never change"):
            sql(f"DELETE FROM orchestrator_events WHERE {which}")
    assert app.verify().faults == []


def test_a_snapshot_grows_with_the_tasks_and_not_with_their_history(make_app):
    def chat(ctx):
        for turn in range(ctx.input):
            ctx.checkpoint(f"turn {turn}", lambda: "words " * 20)
            ctx.sleep(f"pause {turn}", 0)

    app = make_app(one_step(chat))
    for turns in (1, 30):
        drained(app, "saga", turns)
    app.compact(0)

    short, long = (len(str(event.data)) for event in app.events(type="RunSnapshot"))
    assert long < short + 30


def test_two_compactors_beside_a_worker_take_each_run_once(make_app, monkeypatch):
    monkeypatch.setattr("orchestrator.maintenance.compact._BATCH_EVENTS", 60)
    monkeypatch.setattr("orchestrator.maintenance.compact._PAUSE_FACTOR", 0)
    saga = recording([], chain("ab"))
    app, over = make_app(saga), threading.Event()

    def keep_compacting(compactor):
        count = 0
        while not over.is_set():
            count += compactor.compact(0).runs
        return count + compactor.compact(0).runs

    app.runs()
    with ThreadPoolExecutor() as pool, app.worker():
        counts = [pool.submit(keep_compacting, each) for each in (app, make_app())]
        try:
            assert {run.result(60) for run in app.start_many(saga, range(80))} == {"b"}
        finally:
            over.set()

    assert sum(count.result() for count in counts) == len(app.events(type="RunSnapshot")) == 80
    assert app.verify().faults == []


def test_live_runs_are_claimed_while_two_compactors_are_in_mid_batch(make_app, monkeypatch):
    monkeypatch.setattr("orchestrator.maintenance.compact._BATCH_EVENTS", 50)
    monkeypatch.setattr("orchestrator.maintenance.compact._PAUSE_FACTOR", 0)
    app, write, arrived, go_on = make_app(), Archive.write, threading.Semaphore(0), threading.Event()
    app.start_many(one_step(lambda ctx: 1), range(100))
    app.work(until_idle=True)
    live = [app.enqueue("task", number) for number in range(10)]

    def slowly(archive, records):
        arrived.release()
        assert go_on.wait(PATIENCE_S)
        return write(archive, records)

    monkeypatch.setattr(Archive, "write", slowly)
    with ThreadPoolExecutor() as pool:
        compactions = [pool.submit(make_app().compact, 0) for _ in range(2)]
        try:
            assert arrived.acquire(timeout=PATIENCE_S) and arrived.acquire(timeout=PATIENCE_S)
            claims = [app.claim(worker="agent", lease=3_600) for _ in live]
        finally:
            go_on.set()
    for claim in claims:
        claim.complete(claim.input)

    assert sum(each.result().runs for each in compactions) == len(app.events(type="RunSnapshot")) == 100
    assert max(event.data["events"] for event in app.events(type="ArchiveWritten")) <= 50
    assert ([run.result(0) for run in live], app.verify().faults) == (list(range(10)), [])


def test_workers_compact_on_a_schedule(make_app, monkeypatch):
    monkeypatch.delenv("ORCHESTRATOR_ARCHIVE", raising=False)
    retention = Retention(0, failures_older_than=3_600, every=0.05)
    app = make_app(order, retention=retention, archive="cold")
    with pytest.raises(DefinitionError, match="needs archive="):
        Orchestrator("postgresql://127.0.0.1/unused", retention=retention)

    with app.worker():
        failed, fine = (app.start(order, name) for name in ("declined", "fine"))
        failed.wait(60)
        eventually(lambda: live(app, fine) == ["RunStarted", "RunSnapshot"])

    assert "RunSnapshot" not in types(failed)
