"""Verify, rebuild, compaction, export and import, on runs that call steps and on entities."""

import io
import threading

import pytest

from orchestrator import InvalidInput, Orchestrator, Retry, step, workflow
from orchestrator.events import hash_chain
from orchestrator.maintenance import export
from orchestrator.store.database import Busy
from tests.helpers import drained, eventually
from tests.maintenance import sample_database, sample_workflows
from tests.maintenance.sample_database import statuses
from tests.maintenance.sample_workflows import LARGE, SAGAS, Cart, add, cart, shopper


@pytest.fixture
def app(make_app):
    return make_app(*SAGAS, entities=[cart])


def elsewhere(name="other.db"):
    return Orchestrator(name, sagas=SAGAS, entities=[cart], artifacts="moved", archive="moved-archive")


def exported(app, **options):
    app.export(out := io.BytesIO(), **options)
    return io.BytesIO(out.getvalue())


def test_compaction_a_rebuild_and_a_move_change_nothing_that_runs_show_or_need(app, sql, small_batches):
    sample_workflows.populate(app)
    before, story = statuses(app), str(app.get("ended").explain())

    result = app.compact(0)

    def is_compacted(run):
        return app.get(run.id).events()[-1].type == "RunSnapshot"

    assert list(result.spared) == ["its parent is open, or not compacted"]
    assert {run.id for run in app.runs() if not run.parent and is_compacted(run)} == {
        *("add pen", "add declined", "add never", "ended")
    }
    # The open subscription has continued as new since its first child, and may still undo its last.
    assert {run.input: is_compacted(run) for run in app.runs(parent="renewing") if run.input != 1} == {
        0: True,
        2: False,
    }
    assert (statuses(app), str(app.get("ended").explain())) == (before, story)
    assert app.verify().faults == []
    rows = sample_database.rows(sql)
    for table in ("runs", "tasks", "labels", "registers", "published"):
        sql(f"DELETE FROM orchestrator_{table}")
    assert app.rebuild().faults == []
    assert sample_database.rows(sql) == rows
    with elsewhere() as other:
        other.import_(exported(app))
        assert (statuses(other), other.verify().digest) == (before, app.verify().digest)
        sample_workflows.finish(other)
    sample_workflows.finish(app)


def test_a_continued_run_is_whole_when_its_compaction_stops_halfway(
    app, make_app, small_batches, monkeypatch
):
    run = drained(app, sample_workflows.subscription, 0)
    run.signal("end")
    app.drain()
    monkeypatch.setattr("orchestrator.maintenance.compact._remove_events", lambda *_: False)

    assert app.compact(0).runs

    assert app.verify().faults == []
    assert make_app(*SAGAS).get(run.id).result(0) == 2


@pytest.mark.parametrize("backend", ["sqlite"])
def test_one_run_goes_with_what_it_needs_of_entities(app):
    sample_workflows.populate(app)
    app.compact(0)

    def ids_in(run):
        with elsewhere(f"{run}.db") as other:
            other.import_(exported(app, run=run))
            assert other.verify().faults == []
            return {each.id if each.saga != "cart.add" else each.input for each in other.runs()}

    assert ids_in("add pen") == {"pen"}
    assert ids_in("add held") == {"held", "queued"}
    assert ids_in("shopper") == {"shopper", "held", "queued"}
    assert len(ids_in("renewing")) == len(ids_in("ended")) == 4
    with elsewhere("shopper.db") as other:
        for name in ("add held", "shopper"):
            other.get(name).signal("go")
        other.drain()
        assert other.get("shopper").result(0) == [1, 3]


@pytest.mark.parametrize("key", ["a b 1", "long " * 20])
@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_run_goes_with_the_entity_whose_state_it_has_read(app, key):
    reader = workflow(lambda ctx: [ctx.entity(cart, key).state().items, ctx.wait_for("go")], name="reader")
    app.entity(cart, key).send(add, "pen")
    app.drain()
    drained(app, reader, id="reader")

    with Orchestrator("other.db", sagas=[reader], entities=[cart]) as other:
        other.import_(exported(app, run="reader"))
        other.get("reader").signal("go")
        other.drain()
        assert other.get("reader").result(0) == [["pen"], None]


@pytest.mark.parametrize(
    ("left_out", "words"),
    [
        ("entity:cart:ana", "and its entity are not both in the export"),
        ("run:add held", "lacks the run 'add held'"),
    ],
)
@pytest.mark.parametrize("backend", ["sqlite"])
def test_an_entity_and_its_open_calls_are_imported_only_together(app, monkeypatch, left_out, words):
    app.entity(cart, "ana").send(add, "held", id="add held")
    drained(app, shopper, "ana", id="shopper")
    related = export.related_streams
    monkeypatch.setattr(export, "related_streams", lambda *arguments: related(*arguments) - {left_out})

    with elsewhere() as other, pytest.raises(InvalidInput, match=words):
        other.import_(exported(app, run="shopper"))


@pytest.mark.parametrize("backend", ["sqlite"])
def test_an_entity_that_miscounts_its_queue_is_not_imported(app, tamper, monkeypatch):
    for item in ("held", "pen"):
        app.entity(cart, "ana").send(add, item)
    tamper(
        "UPDATE orchestrator_events SET data = replace(data, :one, :more)",
        one='"waiting":1',
        more='"waiting":2',
    )
    monkeypatch.setattr(hash_chain, "check", lambda *_: None)

    with elsewhere() as other, pytest.raises(InvalidInput, match="does not describe the entity"):
        other.import_(exported(app))


def test_a_call_is_not_compacted_before_its_entity_has_its_state(app, make_app, monkeypatch):
    def locked(*_):
        raise Busy("Another transaction holds the entity.")

    run = app.entity(cart, "ana").send(add, "pen")
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.coordination.entities.writes.advance", locked)
        patch.setattr("orchestrator.store.outbox.any_pending", lambda *_: False)
        app.drain()

    assert run.status().status == "completed"
    assert app.compact(0).spared == {"its entity has yet to store its outcome": 1}
    make_app(entities=[cart]).drain()
    assert (app.compact(0).runs, app.entity(cart, "ana").state()) == (1, Cart(items=["pen"]))


def test_a_calls_late_result_is_undone_with_its_arguments_from_the_snapshot(make_app):
    undone, has_begun, may_return = [], threading.Event(), threading.Event()

    @step(retry=Retry(1))
    def book(ctx, seat: str) -> str:
        has_begun.set()
        may_return.wait()
        return "booked"

    book.compensate(lambda ctx, result, seat: undone.append((result, seat == LARGE)))
    trip = workflow(lambda ctx: book(ctx, LARGE), name="trip", grace=0)
    app, other = make_app(trip), make_app(trip)
    run = other.start(trip)

    with app.worker():
        try:
            eventually(has_begun.is_set)
            run.cancel()
            eventually(lambda: other.drain() or other.compact(0).runs)
            assert undone == [(None, True)]
        finally:
            may_return.set()
        eventually(lambda: len(undone) == 2 and run.status().ended_at)

    assert (undone[1], run.status().status) == (("booked", True), "cancelled")
    assert other.verify().faults == []
