"""A start with the id of an existing run, and a bulk rerun that is asked for again."""

import asyncio

import pytest

from orchestrator import Conflict, Permanent, Retry
from orchestrator.app import start
from tests.helpers import one_step

HOUR = 3_600
TASK = {"queue": "q", "requires": ["a", "b"], "labels": {"tenant": "a"}, "retry": Retry(2), "key": 7}
saga = one_step(lambda ctx: 1)


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"pin": "us"}, "pin=None, not 'us'"),
        ({"assign": "ana"}, "assign=None, not 'ana'"),
        ({"queue": "other"}, "queue='q', not 'other'"),
        ({"requires": ["a"]}, "requires="),
        ({"labels": {"tenant": "b"}}, "labels="),
        ({"priority": 1}, "priority=0, not 1"),
        ({"delay": 5}, "delay="),
        ({"key": 8}, "key="),
        ({"retry": Retry(1)}, "max_attempts=2, not 1"),
        ({"on_failure": "escalate"}, "on_failure="),
    ],
)
def test_a_lone_task_with_another_option_is_a_conflict(app, other, said):
    run = app.enqueue("task", 1, id="x", **TASK)

    with pytest.raises(Conflict, match=f"Run 'x' exists with {said}") as raised:
        app.enqueue("task", 1, id="x", **TASK | other)

    assert raised.value.current == run.status()
    assert app.enqueue("task", 1, id="x", **TASK | {"requires": ["b", "a"], "labels": None}) == run


def test_a_batch_with_other_labels_starts_nothing_and_a_saga_is_no_lone_task(app):
    app.start(saga, id="b", labels={"tenant": "a"})

    with pytest.raises(Conflict, match="labels="):
        app.start_many(saga, [None, None], ids=["a", "b"], labels={"tenant": "b"})
    with pytest.raises(Conflict, match="not a standalone task"):
        app.enqueue("saga", id="b", labels={"tenant": "a"})

    assert [run.id for run in app.runs()] == ["b"]


def test_a_delay_may_be_the_same_again_or_what_is_left_of_it(app, clock):
    run = app.start(saga, id="x", delay=2 * HOUR)
    clock.tick(HOUR)

    assert {app.start(saga, id="x", delay=delay) for delay in (2 * HOUR, HOUR, HOUR - 5)} == {run}
    for delay in (None, 60, 3 * HOUR):
        with pytest.raises(Conflict, match="delay="):
            app.start(saga, id="x", delay=delay)
    clock.tick(HOUR)
    assert app.start(saga, id="x", delay=0) == run


def test_a_deploy_or_a_compaction_between_two_starts_is_no_conflict(make_app):
    named = {"sagas": {"task": {"steps": {"task": {"max_attempts": 9}}}}}
    old = make_app(policies={"initial_delay": 5} | named)
    options = {"id": "x", "labels": {"tenant": "a"}, "priority": 3}
    old.start(saga, **options)
    old.enqueue("task", id="y", **TASK)
    old.drain()
    assert old.compact(0, archive="cold").runs == 1

    new = make_app(policies={"initial_delay": 7})
    new.start(one_step(lambda ctx: 2, saga={"version": 2}, queue="q", pin="eu"), **options)
    new.enqueue("task", id="y", **TASK)

    assert sorted(run.id for run in new.runs()) == ["x", "y"]


def test_run_finds_a_run_that_was_started_with_options_that_it_lacks(app):
    runs = [app.start(saga, id=name, labels={"tenant": "a"}, priority=3, delay=HOUR) for name in "ab"]
    for run in runs:
        run.cancel()

    assert [app.run(saga, id="a"), asyncio.run(app.arun(saga, id="b"))] == runs


@pytest.fixture
def bank(make_app):
    """Three orders have been undone while the bank was down."""

    def charge(ctx):
        if ctx.input in app.down:
            raise Permanent("down")
        app.paid.append(ctx.input)

    app = make_app(orders := one_step(charge))
    app.down, app.paid = {*"abc"}, []
    app.start_many(orders, [*"abc"], ids=[*"abc"])
    app.drain()
    app.down.clear()
    return app


@pytest.mark.parametrize("choice", [["--status", "compensated"], ["--all"], [*"abc"]])
def test_a_bulk_rerun_that_is_repeated_starts_nothing(bank, cli, url, choice):
    bank.get("a").rerun()

    assert len(cli("rerun", *choice, "--db", url).out.split()) == 2
    assert cli("rerun", *choice, "--db", url).out == ""
    bank.drain()
    assert bank.compact(0, archive="cold").runs == 6
    last = cli("rerun", *choice, "--db", url)
    bank.drain()

    assert (last.code, last.out, "Passed over" in last.err, sorted(bank.paid)) == (0, "", True, [*"abc"])
    assert "0 would be rerun" in cli("rerun", *choice, "--dry-run", "--db", url).out


def test_a_rerun_that_was_undone_too_is_rerun_in_place_of_the_first(bank, cli, url):
    bank.down.add("b")
    for count in (3, 1, 0):
        assert len(cli("rerun", "--status", "compensated", "--db", url).out.split()) == count
        bank.drain()
        bank.down.clear()

    assert sorted(bank.paid) == [*"abc"]


def test_two_bulk_reruns_that_race_start_each_run_once(bank):
    batches = [start.prepare_reruns(bank._runtime, [*"abc"]) for _ in range(2)]

    first, second = (start.start_together([*batch.values()]) for batch in batches)
    bank.drain()

    assert (first, sorted(bank.paid)) == (second, [*"abc"])
