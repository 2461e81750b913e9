import asyncio
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, Field

from orchestrator import Conflict, InvalidInput, LeaseLost, LimitExceeded, Permanent, Refused, Retry
from tests.helpers import agrees_with_its_log, drained, eventually, one_step, saga_of, types

AT_ONCE = Retry(max_attempts=3, initial_delay=0)


class Stock(BaseModel):
    pallets: int = Field(ge=0)


def plus_one(count):
    return (count or 0) + 1


def test_a_write_carries_the_version_that_was_read(app):
    absent = app.facts.get("truck")
    first = app.facts.put("truck", {"for": "a"}, expected_version=absent.version, by="ana")
    with pytest.raises(Conflict, match="'truck' is at version 1, not 0") as lost:
        app.facts.put("truck", {"for": "b"}, expected_version=0)
    app.facts.put("truck", None, expected_version=1)

    assert (absent.value, absent.version, first.version, first.by) == (None, 0, 1, "ana")
    assert lost.value.current == first == app.facts.history("truck")[0]
    assert [(each.value, each.version) for each in app.facts.history("truck", after_version=1)] == [(None, 2)]


def test_facts_change_together_or_not_at_all(app):
    app.facts.put("price", 5, expected_version=0)
    with pytest.raises(Conflict, match="'price'") as lost:
        app.facts.put_many({"a": 1, "b": 2}, expect={"a": 0, "b": 0, "price": 0})
    assert {key: fact.value for key, fact in lost.value.current.items()} == {"a": None, "b": None, "price": 5}

    app.facts.put_many({"a": 1, "b": 2}, expect={"a": 0, "b": 0, "price": 1})
    assert [(each.key, each.version) for each in app.facts.list()] == [("a", 1), ("b", 1), ("price", 1)]


def test_an_update_reads_again_after_a_conflict_but_not_after_its_own_error(app):
    seen = []

    def overtaken_once(count):
        seen.append(count)
        if count is None:
            app.facts.put("count", 10, expected_version=0)
        return plus_one(count)

    assert (app.facts.update("count", overtaken_once).value, seen) == (11, [None, 10])
    app.facts.put("list", [], expected_version=0)
    with pytest.raises(InvalidInput, match="in place"):
        app.facts.update("list", lambda items: items.append(1))
    with pytest.raises(Conflict, match="'other'"):
        app.facts.update("count", lambda _: app.facts.put("other", 1, expected_version=7))


def test_a_type_binds_every_writer(make_app):
    app, stranger = make_app(facts={"stock/*": Stock}), make_app()
    app.facts.put("stock/a", {"pallets": 1}, expected_version=0)

    def oversell(stock):
        stock.pallets -= 2
        return stock

    with pytest.raises(InvalidInput, match=r"stock/a.*pallets"):
        app.facts.update("stock/a", oversell)
    with pytest.raises(Refused, match="has a type"):
        stranger.facts.put("stock/new", {"pallets": -1}, expected_version=0)
    assert (app.facts.get("stock/a").value, stranger.facts.get("stock/a").value) == (
        Stock(pallets=1),
        {"pallets": 1},
    )

    make_app(facts={"stock/*": Any}).facts.put("stock/a", "free", expected_version=1)
    assert stranger.facts.put("stock/a", "text", expected_version=2).version == 3


def test_keys_are_text_in_lists_and_counts(app):
    keys = ["a%", "a%/\U0010ffff", "a%/é", "a_", "ab", "b"]
    app.facts.put_many(dict.fromkeys(keys, 1), expect=dict.fromkeys(keys, 0))

    assert [each.key for each in app.facts.list("a%")] == sorted(keys[:3])
    assert [each.key for each in app.facts.list("a", after="a%", limit=1)] == ["a%/é"]
    assert (app.facts.count(), app.facts.count("a_")) == (6, 1)


def test_bad_writes_are_refused_by_name_and_change_nothing(app):
    for error, words, call in [
        (InvalidInput, "NUL", lambda: app.facts.put("a\0", 1, expected_version=0)),
        (InvalidInput, "fact 'a'", lambda: app.facts.put("a", float("nan"), expected_version=0)),
        (InvalidInput, "expected version", lambda: app.facts.put("a", 1, expected_version=None)),
        (InvalidInput, "'b' is to be written", lambda: app.facts.put_many({"a": 1, "b": 1}, expect={"a": 0})),
        (InvalidInput, "no type in facts=", lambda: app.facts.put("a", Decimal("1.10"), expected_version=0)),
        (InvalidInput, "plain function", lambda: app.facts.update("a", 5)),
        (LimitExceeded, "256", lambda: app.facts.get_many(map(str, range(257)))),
    ]:
        with pytest.raises(error, match=words):
            call()

    assert app.events() == []


def test_a_claim_completes_only_on_the_versions_that_it_read(app):
    run = app.enqueue("plan")
    claim = app.claim(worker="agent")
    app.facts.put("stock", 3, expected_version=0)
    with pytest.raises(Conflict) as lost:
        claim.complete("on no stock", expect={"stock": 0, "other": 0})
    claim.complete("on three", expect={"stock": lost.value.current["stock"].version})
    app.facts.put("stock", 2, expected_version=1)
    claim.complete("on three", expect={"stock": 1})

    assert (run.result(0), types(run).count("TaskCompleted")) == ("on three", 1)


def test_a_step_whose_facts_have_moved_on_plans_again(app):
    def plan(ctx):
        stock = ctx.facts.get("stock")
        ctx.expect({"stock": stock.version, "own": ctx.facts.get("own").version})
        if ctx.attempt == 1:
            app.facts.put("stock", 3, expected_version=0)
        else:
            ctx.facts.update("own", plus_one)
        return stock.value

    run = drained(app, one_step(plan, retry=AT_ONCE))

    assert (run.result(0), agrees_with_its_log(run).steps["step"].attempts) == (3, 2)


def test_a_step_updates_once_through_retries_and_waits(app):
    async def step(ctx):
        ctx.checkpoint("inner", lambda: ctx.facts.update("count", plus_one).value)
        second = await ctx.facts.aupdate("count", plus_one)
        ctx.facts.put("flag", "set", expected_version=0)
        await ctx.asleep("nap", 0)
        if ctx.attempt == 1:
            raise ConnectionError
        third = await asyncio.gather(*(ctx.facts.aupdate("count", plus_one) for _ in range(3)))
        return [second.value, sorted(each.value for each in third)]

    run = drained(app, one_step(step, retry=AT_ONCE))

    assert run.result(0) == [2, [3, 4, 5]]
    assert [(each.version, each.run_id) for each in app.facts.list()] == [(5, run.id), (1, run.id)]


def test_a_compensation_can_tell_whether_a_named_write_happened(app):
    def take(ctx):
        if ctx.input:
            ctx.facts.update("taken", plus_one, name="take")
        raise Permanent("halfway")

    def give_back(ctx, _):
        if "take" in ctx.checkpoints:
            ctx.facts.update("taken", lambda count: count - 1)

    saga = saga_of()
    saga.step(take).compensate(give_back)
    drained(app, saga, False), drained(app, saga, True)

    assert [each.value for each in app.facts.history("taken")] == [1, 0]


def test_a_lost_claim_writes_nothing(app, clock):
    refused = []

    def step(ctx):
        vote = ctx.decisions.vote("v", voters=["a"], timeout=60, default="no")
        clock.tick(2)
        for write in (
            lambda: ctx.facts.put("k", 1, expected_version=0),
            lambda: ctx.facts.update("k", plus_one),
            lambda: ctx.markers.claim("k", "a"),
            lambda: vote.cast("a", "yes"),
        ):
            try:
                write()
            except LeaseLost as error:
                refused.append(error)

    app.start(one_step(step, timeout=1, retry=Retry(max_attempts=1)))
    with app.worker():
        eventually(lambda: len(refused) == 4)

    assert (app.facts.list(), app.markers.list(), app.decisions.get("v").status().ballots) == ([], [], [])


def test_a_write_wakes_only_the_waits_that_it_meets(app):
    saga = one_step(lambda ctx: ctx.wait_for_fact(*ctx.input).value)
    waits = [["k", 0], ["k", 1], ["k:0000000000", 0]]
    first, second, other = (drained(app, saga, each) for each in waits)
    assert first.status().waiting_for == "a new version of fact 'k'"
    app.facts.put("k", "one", expected_version=0)
    app.facts.put("k", "two", expected_version=1)
    late = drained(app, saga, ["k", 0])

    assert [run.result(0) for run in (first, second, late)] == ["one", "two", "two"]
    assert agrees_with_its_log(other).status == "running"


def test_a_step_can_wait_until_a_fact_has_a_value_or_time_is_up(app, clock):
    def until_done(ctx):
        while (fact := ctx.facts.get("job")).value != "done":
            ctx.wait_for_fact("job", fact.version, timeout=10)

    run = drained(app, saga := one_step(until_done))
    for version, value in enumerate(["begun", "halfway", "done", "again"]):
        assert run.status().status == ("completed" if value == "again" else "running")
        app.facts.put("job", value, expected_version=version)
        app.drain()
    impatient = drained(app, saga)
    clock.tick(10)
    app.drain()

    assert impatient.status().error.type == "TimeoutError"


def test_more_waits_than_one_write_ends_are_all_met_even_past_their_timeout(app, clock, monkeypatch):
    monkeypatch.setattr("orchestrator.coordination.wake_ups._BATCH", 2)
    saga = one_step(
        lambda ctx: ctx.wait_for_fact("go", timeout=ctx.item).value, each=lambda ctx: [5, None] * 4
    )
    run = drained(app, saga)
    app.facts.put("go", "now", expected_version=0)
    assert types(run).count("WaitEnded") == 2
    clock.tick(60)
    app.drain()

    assert run.result(0) == ["now"] * 8


def test_a_caller_can_wait_for_a_fact(app):
    async def main():
        waiting = asyncio.ensure_future(app.facts.await_change("k", timeout=60))
        await app.facts.aput("k", 1, expected_version=0)
        return (await waiting).value

    assert asyncio.run(main()) == 1
    with pytest.raises(TimeoutError, match="not passed version 1"):
        app.facts.wait("k", 1, timeout=0.01)


def test_a_steps_own_writes_count_against_it_in_no_pass(app):
    def step(ctx):
        ctx.checkpoint("write", lambda: ctx.facts.update("k", plus_one).version)
        ctx.expect({"k": 0})
        ctx.sleep("nap", 0)

    assert drained(app, one_step(step)).status().status == "completed"


def test_two_agents_in_one_step_do_not_both_win(app):
    def step(ctx):
        for agent in "ab":
            ctx.facts.put("truck", "taken", expected_version=0, by=agent)

    assert drained(app, one_step(step, retry=AT_ONCE)).status().error.type == "Conflict"
