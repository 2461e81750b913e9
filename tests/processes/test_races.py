"""Agents in several processes that want the same thing at the same moment."""

import signal
from collections import Counter

import pytest

from tests.helpers import PATIENCE_S, eventually, write
from tests.processes.together import together

pytestmark = pytest.mark.parametrize("backend", ["sqlite", "postgres"])


def test_fifty_agents_and_one_truck_give_one_winner(spawn, app):
    app.facts.get("the tables exist")
    found = together(
        spawn,
        5,
        """
        def agent(name):
            try:
                holder = app.facts.put("truck", name, expected_version=0).value
            except Conflict as lost:
                holder = lost.current.value
            return name, holder, app.markers.claim("truck", name, ttl=600).winner
        with ThreadPoolExecutor(10) as agents:
            return list(agents.map(agent, [f"agent {number}.{each}" for each in range(10)]))
        """,
    )
    names, holders, winners = zip(*(each for process in found for each in process), strict=True)
    [truck], marker = app.facts.history("truck"), app.markers.get("truck")

    assert (len(set(names)), set(holders), set(winners)) == (50, {truck.value}, {marker.winner})
    assert [claim.sequence for claim in marker.claims] == list(range(1, 51))


def test_no_update_is_lost_and_a_transfer_is_whole(spawn, app):
    app.facts.put_many({"a": 100, "b": 0}, expect={"a": 0, "b": 0})
    sums = together(
        spawn,
        4,
        """
        sums, keys = set(), ["a", "b"] if number % 2 else ["b", "a"]
        for _ in range(25):
            app.facts.update("count", lambda count: (count or 0) + 1)
            app.facts.update_many(keys, lambda was: {"a": was["a"] - 1, "b": was["b"] + 1})
            sums.add(sum(fact.value for fact in app.facts.get_many(["a", "b"]).values()))
        return list(sums)
        """,
    )

    assert [fact.value for fact in app.facts.history("count")] == list(range(1, 101))
    assert (sums, app.facts.get("b").value) == ([[100]] * 4, 100)


def test_a_ballot_at_the_deadline_gives_one_outcome_for_every_reader(spawn, app):
    app.facts.get("the tables exist")
    voter, *readers = together(
        spawn,
        3,
        """
        found = []
        for trial in range(20):
            barrier.wait()
            vote = app.decisions.vote(str(trial), voters=["ana"], timeout=0.04, default="late")
            time.sleep(trial * 0.003 if number == 0 else 0.03)
            if number:
                found.append(vote.wait().choice)
                continue
            try:
                found.append(vote.cast("ana", "yes") or "yes")
            except Refused:
                found.append("late")
        return found
        """,
    )
    closes = Counter(event.stream for event in app.events() if event.type == "DecisionMade")

    assert (readers, "late" in voter) == ([voter, voter], True)
    assert list(closes.values()) == [1] * 20


def test_no_wait_misses_a_write_that_races_it(spawn, app):
    app.facts.get("the tables exist")
    together(
        spawn,
        3,
        """
        saga = Saga("waits")
        saga.step(lambda ctx: ctx.wait_for_fact(f"{ctx.input}/{ctx.item}").value, each=lambda ctx: range(8))
        app = Orchestrator(sagas=[saga])
        with app.worker(concurrency=4):
            for trial in range(5):
                run = app.start(saga, f"{number}/{trial}")
                for item in range(8):
                    app.facts.put(f"{number}/{trial}/{item}", item, expected_version=0)
                assert run.result(60) == list(range(8))
            barrier.wait()
        """,
    )

    assert len(app.runs(status="completed")) == 15


def test_a_view_counts_each_event_once_though_its_worker_is_killed_in_a_batch(spawn, app, sql, engine):
    script = write(
        "counting.py",
        """
        import os, signal, sys
        from sqlalchemy import text
        from orchestrator import Orchestrator, View

        view = View("seen")

        @view.on("FactWritten")
        def note(event, session):
            session.execute(text(f"INSERT INTO {sys.argv[2]} VALUES (:n)"), {"n": event.data["value"]})
            if event.data["value"] == int(sys.argv[1]):
                os.kill(os.getpid(), signal.SIGKILL)

        Orchestrator(views=[view]).work(until_idle=sys.argv[1] == "-1", lease=0.5)
        """,
    )
    sql("CREATE TABLE seen (n INTEGER)")
    table = "seen" if engine.dialect.name == "sqlite" else f"{sql('SELECT current_schema()')[0][0]}.seen"
    app.facts.put_many({f"a{n}": n for n in range(50)}, expect={f"a{n}": 0 for n in range(50)})
    doomed = spawn(script, 75, table)
    eventually(lambda: sql("SELECT count(*) FROM seen") == [(50,)])
    app.facts.put_many({f"b{n}": n for n in range(50, 100)}, expect={f"b{n}": 0 for n in range(50, 100)})

    assert doomed.wait(PATIENCE_S) == -signal.SIGKILL
    assert spawn(script, -1, table).wait(PATIENCE_S) == 0
    assert (sql("SELECT n FROM seen ORDER BY n"), app.view("seen").status().lag) == (
        [(n,) for n in range(100)],
        0,
    )
