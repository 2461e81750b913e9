from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from orchestrator import StoreError
from orchestrator.app import internal_api
from orchestrator.maintenance import rebuild
from orchestrator.store.tables import VERSION_TABLE, Base
from tests.helpers import PATIENCE_S, chain, drained, recording
from tests.maintenance import sample_database
from tests.maintenance.sample_database import PROJECTIONS, approval


@pytest.mark.parametrize("loss", ["DELETE FROM", "DROP TABLE"])
def test_lost_projections_come_back_as_the_same_rows(make_app, sql, engine, small_batches, loss):
    app = make_app(*sample_database.SAGAS, **sample_database.SETTINGS)
    sample_database.populate(app)
    before, counts, log = sample_database.rows(sql), internal_api.count_runs(app), app.events()
    for table in (*PROJECTIONS, "orchestrator_tallies"):
        sql(f"{loss} {table}")
    if loss == "DROP TABLE":
        with pytest.raises(StoreError, match="orchestrator rebuild"):
            app.runs()

    assert make_app().rebuild().faults == []

    assert all(before.values())
    assert (sample_database.rows(sql), internal_api.count_runs(app), app.events()) == (
        before,
        counts,
        log,
    )
    assert counts == {"completed": 7, "compensated": 1, "running": 5, "escalated": 1}
    with engine.begin() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, Base.metadata) == []
    assert app.rebuild().repaired == 0
    sample_database.finish(app)


def test_a_damaged_stream_keeps_its_rows_and_holds_up_no_other(app, sql, tamper):
    for name in ("bad", "good"):
        app.enqueue("task", name, id=name)
    tamper("UPDATE orchestrator_events SET data = replace(data, 'bad', 'forged') WHERE stream = 'run:bad'")
    sql("UPDATE orchestrator_runs SET saga = 'wrong'")

    done = app.rebuild()

    assert (done.repaired, [(each.stream, each.version) for each in done.faults]) == (1, [("run:bad", 1)])
    assert done.changes == ["'run:good': orchestrator_runs has saga 'wrong', where the events give 'task'."]
    assert [(each.input, each.saga) for each in app.runs()] == [("good", "task"), ("bad", "wrong")]


def test_a_wait_whose_news_came_while_its_rows_were_gone_is_woken(make_app, sql):
    app = make_app(approval)
    run = drained(app, approval, "fact")
    sql("DELETE FROM orchestrator_tasks")
    make_app().facts.put("price", 12, expected_version=0)

    with app.worker():
        app.rebuild()
        assert run.result(PATIENCE_S) == 12


def test_a_run_that_moves_between_its_replay_and_its_repair_gets_its_latest_rows(app, sql, monkeypatch):
    run, compare = app.enqueue("task"), rebuild.compare_batch
    claim = app.claim(worker="agent")
    sql("UPDATE orchestrator_runs SET saga = 'wrong'")

    def overtaken(*arguments, **keywords):
        batch = compare(*arguments, **keywords)
        claim.complete(7)
        return batch

    monkeypatch.setattr(rebuild, "compare_batch", overtaken)
    app.rebuild()

    assert (run.status().saga, run.result(0), app.verify().faults) == ("task", 7, [])


def test_rebuilds_and_checks_run_beside_a_worker(make_app, sql):
    calls = []
    saga = recording(calls, chain("abc"))
    app = make_app(saga)
    runs = app.start_many(saga, range(100))
    sql("DELETE FROM orchestrator_tasks WHERE origin % 4 = 0")
    sql("UPDATE orchestrator_runs SET input = 'null'")

    with app.worker(concurrency=2), ThreadPoolExecutor() as pool:
        assert [each.faults for each in pool.map(lambda _: make_app().rebuild(), range(2))] == [[], []]
        assert app.verify().faults == []
        assert {run.result(PATIENCE_S) for run in runs} == {"c"}

    assert (len(calls), internal_api.count_runs(app)) == (300, {"completed": 100})
    assert app.verify().faults == []
