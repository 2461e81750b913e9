"""Filters on runs: what they find, and how much they read for it."""

import itertools
import random
from datetime import timedelta

import pytest
from sqlalchemy import select

from orchestrator import Permanent
from orchestrator.app.argument_checks import run_filter
from orchestrator.queries import run_search
from orchestrator.store.tables import RUNS
from tests.costs import keep_index_entries_apart, start_in_turns, work_of
from tests.helpers import one_step
from tests.http.conftest import both

pytestmark = [both, pytest.mark.usefixtures("no_other_transactions")]


def work(ctx):
    if ctx.input:
        raise Permanent("no")


COMMON, RARE = one_step(work, name="common"), one_step(work, name="rare")
WAITER = one_step(lambda ctx: ctx.wait_for(ctx.input), name="waiter")
HOOKED = one_step(lambda ctx: None, name="hooked")
HOOKED.on_end(lambda ctx, *_: ctx.wait_for("go"))


def spawn_late(ctx):
    ctx.wait_for("spawn")
    ctx.gather([ctx.spawn("a", WAITER, "go"), ctx.spawn("b", WAITER, "other"), ctx.spawn("c", HOOKED)])


PARENT = one_step(spawn_late, name="parent")


def cost(app, given):
    database = app._runtime.database
    plain = dict.fromkeys(("status", "saga", "labels", "waiting_for", "parent", "after"))
    wanted = run_filter(database, **plain | {"span": (None, None), "limit": 5} | given)

    def count(connection):
        return work_of(connection, lambda: run_search.page(connection, select(RUNS.c.stream), wanted))

    # On PostgreSQL, the first search marks the index entries of replaced rows as dead.
    return [database.read(count) for _ in "12"][-1]


def paged(app, limit, **wanted):
    found = []
    while page := app.runs(**wanted, after=found[-1] if found else None, limit=limit):
        found += [run.id for run in page]
    return found


@pytest.mark.parametrize("longest", [2, 1_000])
def test_any_filter_finds_what_a_scan_would_page_by_page(app, clock, monkeypatch, longest):
    monkeypatch.setattr(run_search, "_LONGEST_ROUND", longest)
    draw = random.Random(8)
    for number in range(40):
        labels = {"a": draw.choice("xy"), "b": draw.choice("xxxy")}
        labels |= dict.fromkeys("cdefghij"[: draw.choice([0, 0, 6, 7])], "z")
        app.start(draw.choice([COMMON, COMMON, RARE]), draw.random() < 0.3, labels=labels)
        clock.tick(draw.choice([0, 1]))
        if number == 30:
            app.drain()
    everything = app.runs()
    middle = everything[20].created_at
    choices = {
        "status": [["completed"], ["running", "compensated"]],
        "saga": ["rare"],
        "labels": [{"a": "x"}, {"a": "y", "b": "x"}, dict.fromkeys("cdefghi", "z") | {"a": "x", "b": "x"}],
        "since": [middle - timedelta(seconds=4)],
        "until": [middle],
    }
    for values in itertools.product(*([None, *each] for each in choices.values())):
        status, saga, labels, since, until = values
        expected = [
            run.id
            for run in everything
            if run.status in (status or [run.status]) and run.saga == (saga or run.saga)
            if run.labels.items() >= (labels or {}).items()
            if (since or run.created_at) <= run.created_at <= (until or run.created_at)
        ]
        wanted = dict(zip(choices, values, strict=True))
        assert paged(app, 7, **wanted) == expected, wanted
    assert app.verify().faults == []


def test_children_that_wait_are_listed_at_their_own_place_and_not_at_their_parents(make_app):
    app = make_app(PARENT, WAITER, HOOKED)
    for parent in app.start_many(PARENT, range(3)):
        app.start_many(WAITER, ["go", "other", "go"])
        parent.signal("spawn")
        app.drain()
    expected = [run.id for run in app.runs() if run.waiting_for == "go"]

    assert len(expected) == 12
    for limit in (1, 2, 5, 100):
        assert paged(app, limit, waiting_for="go") == expected
        assert sorted(paged(app, limit, waiting_for="go", since=3_600)) == sorted(expected)


def test_labels_that_are_long_and_differ_only_at_their_ends_are_told_apart(app):
    long = "\U0001f600" * 400
    runs = [app.start(COMMON, labels={"a": long + end, "é=": long, "Z": ""}) for end in "xy"]

    assert paged(app, 5, labels={"é=": long, "a": long + "y", "Z": ""}) == [runs[1].id]
    assert app.verify().faults == []


@pytest.mark.parametrize("dropped", [["labels"], ["label_pairs"], ["labels", "label_pairs"]])
def test_rebuild_restores_the_pairs_of_labels_and_their_trigger(app, sql, dropped):
    labels = {"a": "x", "b": "y"}
    early = app.start(COMMON, labels=labels)
    for table in dropped:
        sql(f"DROP TABLE orchestrator_{table}")
    app.rebuild()
    late = app.start(COMMON, labels=labels)

    assert (paged(app, 5, labels=labels), app.verify().faults) == ([late.id, early.id], [])


@pytest.mark.parametrize("analysed", [False, True])
def test_a_page_reads_as_little_among_many_runs(app, sql, analysed):
    old = app.start_many(RARE, [False, True] * 4, labels={"tier": "gold", "shop": "web"})
    app.start_many(COMMON, [True] * 4, labels={"tier": "basic", "shop": "web"})
    app.drain()
    early = old[-1].status().created_at
    filters = [
        {"status": ["compensated", "completed"]},
        {"status": "running", "saga": "rare"},
        {"status": "compensated", "saga": "common"},
        {"status": "compensated", "labels": {"tier": "basic"}},
        {"status": "running", "labels": {"tier": "gold"}},
        {"labels": {"shop": "web", "tier": "gold"}},
        {"labels": {"shop": "web"}, "saga": "common", "status": "running"},
        {"saga": "common", "span": (None, early)},
        {"saga": "rare", "span": (early, None)},
        {"span": (early, None), "after": old[-1].id},
    ]

    costs = []
    for count in (30, 1_500):
        app.start_many(COMMON, [False] * count, labels={"tier": "basic", "shop": "web"})
        if analysed:
            sql("ANALYZE orchestrator_runs"), sql("ANALYZE orchestrator_labels")
        costs.append([cost(app, given) for given in filters])

    assert [given for given, few, many in zip(filters, *costs, strict=True) if many > 1.5 * few + 10] == []


@pytest.mark.parametrize("analysed", [False, True])
def test_a_page_by_a_signal_or_by_common_labels_reads_as_little_among_many_runs(
    make_app, sql, backend, analysed
):
    app = make_app(WAITER, COMMON)
    rare = app.start_many(WAITER, ["rare"] * 3, labels={"shop": "web", "tier": "gold", "land": "fr"})
    if backend != "sqlite":
        keep_index_entries_apart(sql)
    early = rare[-1].status().created_at
    both = {"shop": "web", "tier": "gold"}
    never = {"shop": "app", "tier": "basic"}
    common = {"shop": "web", "tier": "basic"}
    filters = [
        *({"waiting_for": name} for name in ("go", "rare", "none")),
        *({"labels": labels} for labels in (both, never, common, both | {"land": "fr"})),
        {"labels": {"tier": "basic"}, "saga": "common"},
    ]
    filters += [
        given | more
        for given in filters
        for more in (
            {"status": "running"},
            {"saga": "waiter"},
            {"span": (early, None)},
            {"span": (None, early)},
        )
        if not ("saga" in given and "saga" in more)
    ]
    costs = []
    for count in (40, 400):
        # In one commit, and in turns, so that no index can pass over many at once.
        mixed = [(WAITER, "go", common), (COMMON, False, {"shop": "app", "tier": "gold"})] * count
        runs = start_in_turns(app, mixed)
        app.work(until_idle=True)
        if analysed and not costs:
            # A bare ANALYZE would lock the tables of all other tests' schemas too, and run out of locks.
            for table in RUNS.metadata.tables.values():
                sql(f"ANALYZE {table.name}")
        later = [{"after": runs[30]}, {}]
        costs.append(
            {str(given) + str(bool(page)): cost(app, given | page) for given in filters for page in later}
        )

    assert {
        given: (few, costs[1][given]) for given, few in costs[0].items() if costs[1][given] > 1.5 * few + 10
    } == {}


def test_no_status_picks_no_run_with_a_time_too(app):
    app.enqueue("task")

    assert app.runs(status=[], since=3_600) == app.runs(status=[]) == []
