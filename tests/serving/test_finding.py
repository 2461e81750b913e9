"""Filters on runs: what they find, and how much they read for it."""

import itertools
import random
from datetime import timedelta

import pytest
from sqlalchemy import select

from orchestrator import Permanent
from orchestrator.app.arguments import run_filter
from orchestrator.projections import finding
from orchestrator.store.tables import RUNS
from tests.helpers import one_step
from tests.postgres.test_cost import READ
from tests.serving.conftest import both

pytestmark = both


def work(ctx):
    if ctx.input:
        raise Permanent("no")


COMMON, RARE = one_step(work, name="common"), one_step(work, name="rare")


@pytest.mark.parametrize("few", [2, 1_000])
def test_any_filter_finds_what_a_scan_would_page_by_page(app, clock, monkeypatch, few):
    monkeypatch.setattr(finding, "_FEW", few)
    draw = random.Random(8)
    for number in range(40):
        labels = {"a": draw.choice("xy"), "b": draw.choice("xxxy")}
        app.start(draw.choice([COMMON, COMMON, RARE]), draw.random() < 0.3, labels=labels)
        clock.tick(draw.choice([0, 1]))
        if number == 30:
            app.drain()
    everything = app.runs()
    middle = everything[20].created_at
    choices = {
        "status": [["completed"], ["running", "compensated"]],
        "saga": ["rare"],
        "labels": [{"a": "x"}, {"a": "y", "b": "x"}],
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
        found, wanted = [], dict(zip(choices, values, strict=True))
        while page := app.runs(**wanted, after=found[-1] if found else None, limit=7):
            found += [run.id for run in page]
        assert found == expected, wanted


@pytest.mark.parametrize("analysed", [False, True])
def test_a_page_reads_as_little_among_many_runs(app, sql, backend, monkeypatch, analysed):
    monkeypatch.setattr(finding, "_FEW", 20)
    database = app._runtime.database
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

    def cost(given):
        plain = dict.fromkeys(("status", "saga", "labels", "waiting_for", "parent", "after"))
        wanted = run_filter(database, **plain | {"span": (None, None), "limit": 5} | given)

        def count(connection):
            steps = []
            if backend == "sqlite":
                connection.raw.set_progress_handler(lambda: steps.append(1), 1)
                finding.page(connection, select(RUNS.c.stream), wanted)
                connection.raw.set_progress_handler(None, 1)
                return len(steps)
            [(before,)] = connection.rows(READ, schema=connection.schema)
            finding.page(connection, select(RUNS.c.stream), wanted)
            return connection.rows(READ, schema=connection.schema)[0][0] - before

        return database.read(count)

    costs = []
    for count in (30, 1_500):
        app.start_many(COMMON, [False] * count, labels={"tier": "basic", "shop": "web"})
        if analysed:
            sql("ANALYZE orchestrator_runs"), sql("ANALYZE orchestrator_labels")
        costs.append(list(map(cost, filters)))

    assert [given for given, few, many in zip(filters, *costs, strict=True) if many > 1.5 * few + 10] == []
