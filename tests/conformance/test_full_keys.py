"""Claims beside many keys that are full or held: what they cost, and that they find all that has room."""

import random
from collections import Counter
from statistics import median

import pytest

from orchestrator import Queue, RetryAfter
from orchestrator.queries import timers
from tests.costs import claim_many, enqueue_keyed, renew_all, work_of_app
from tests.helpers import data_of, one_step, served, taken


def fill(app, numbers, backlog):
    keys = [f"{number:04}" for number in numbers]
    enqueue_keyed(app, keys)
    renew_all(app, claim_many(app, len(keys)))
    enqueue_keyed(app, keys * backlog)


def costs_of_claims(app):
    """Of one that finds nothing, and of one that finds a key in the midst of the others."""

    def of_one(key):
        if key:
            app.enqueue("task", key, key=key)
        found = []
        cost = work_of_app(app, lambda: found.extend(served(app, 1)))
        assert found == ([key] if key else [])
        return cost

    return [median(of_one(key) for _ in range(7)) for key in (None, "0020 free")]


@pytest.mark.usefixtures("no_other_transactions")
@pytest.mark.parametrize("concurrency", [None, 10_000])
def test_a_claim_costs_the_same_beside_ten_times_the_full_keys_and_their_backlogs(
    make_app, concurrency, clock
):
    app, costs = make_app(queues=[Queue("default", per_key=1, concurrency=concurrency)]), []
    for numbers, backlog in ((range(40), 1), (range(40, 400), 3)):
        fill(app, numbers, backlog)
        # They have outlived their first lease, as long steps do.
        clock.tick(61)
        costs.append(costs_of_claims(app))

    assert all(many <= few * 1.2 + 10 for few, many in zip(*costs, strict=True)), costs


@pytest.mark.usefixtures("no_other_transactions")
def test_a_claim_costs_the_same_beside_ten_times_the_held_keys(app):
    def refuse(ctx):
        raise RetryAfter(3_600, scope="key")

    saga, costs = one_step(refuse, key=lambda ctx: f"{ctx.input:04}"), []
    for numbers in (range(40), range(40, 400)):
        app.start_many(saga, numbers)
        app.drain()
        enqueue_keyed(app, [f"{number:04}" for number in numbers])
        costs.append(costs_of_claims(app))

    assert all(many <= few * 1.2 + 10 for few, many in zip(*costs, strict=True)), costs


def test_keys_take_turns_and_priority_holds_beside_full_keys(make_app):
    app = make_app(queues=[Queue("default", per_key=1)])
    fill(app, range(50), 1)
    assert [taken(app) for _ in range(3)] == [None] * 3
    other = make_app()
    enqueue_keyed(other, ["0010 flood"] * 4 + ["0030 b", "0030 b", "0040 c"])
    other.enqueue("task", "urgent", key="0045 urgent", priority=1)

    assert served(app) == [
        "urgent",
        "0010 flood",
        "0030 b",
        "0040 c",
        "0010 flood",
        "0030 b",
        *["0010 flood"] * 2,
    ]


def test_a_higher_limit_opens_the_keys_that_were_full(make_app):
    app = make_app(queues=[Queue("default", per_key=1)])
    fill(app, range(40), 2)
    assert [taken(app) for _ in range(3)] == [None] * 3
    make_app(queues=[Queue("default", per_key=2)]).enqueue("other", queue="other")

    assert Counter(taken(app) for _ in range(41)) == Counter(
        [*(f"{number:04}" for number in range(40)), None]
    )


def test_among_many_renewed_claims_each_lease_ends_on_time(make_app, clock):
    app = make_app(queues=[Queue("default", per_key=1)])
    fill(app, range(40), 0)
    app.enqueue("task", "renewed", key="a"), app.enqueue("task", "silent", key="b")
    renewed, _ = app.claim(worker="one", lease=40), app.claim(worker="two", lease=70.6)
    clock.tick(30.3)
    renewed.heartbeat()
    clock.tick(39.7)
    expired = []
    for _ in range(3):
        app.claim("other", worker="agent")
        expired.append(len(data_of(app, "LeaseExpired", "task")))
        clock.tick(0.35)

    assert expired == [0, 1, 2]


def test_a_key_is_found_again_when_its_hold_ends(app, make_app, clock, monkeypatch):
    monkeypatch.setattr("orchestrator.engine.running_task_cache.MANY_TASKS", 0)
    monkeypatch.setattr("orchestrator.scheduling.fairness.KEYS_AT_ONCE", 2)

    def refuse(ctx):
        raise RetryAfter(ctx.input[1], scope="key")

    other, saga = make_app(), one_step(refuse, key=lambda ctx: ctx.input[0])
    for key, seconds in (("a", 100), ("b", 100), ("c", 10.5), ("d", 100)):
        other.start(saga, [key, seconds])
        other.drain()
        app.enqueue("task", key, key=key)
        assert taken(app) is None
    clock.tick(11)

    assert served(app) == ["c"]


@pytest.mark.parametrize("seed", range(2))
def test_two_processes_claim_exactly_when_some_key_has_room(make_app, monkeypatch, seed):
    monkeypatch.setattr("orchestrator.engine.running_task_cache.MANY_TASKS", 0)
    monkeypatch.setattr("orchestrator.scheduling.fairness.KEYS_AT_ONCE", 2)
    apps = [make_app(queues=[Queue("default", per_key=2)]) for _ in "12"]
    draw, waiting, held, empty = random.Random(seed), Counter(), [], 0
    for _ in range(250):
        app, action = draw.choice(apps), draw.random()
        if action < 0.25:
            enqueue_keyed(app, keys := draw.choices(["a", "a ", "aa", "b", "c", "d", "é", "z" * 99], k=2))
            waiting.update(keys)
        elif action < 0.85:
            has_room = {key for key in +waiting if sum(each.input == key for each in held) < 2}
            claim = app.claim(worker="agent", lease=3_600)
            assert claim.input in has_room if claim else not has_room
            empty += not claim
            if claim:
                held.append(claim)
                waiting[claim.input] -= 1
        elif held:
            claim = held.pop(draw.randrange(len(held)))
            if draw.random() < 0.3:
                claim.release()
                waiting[claim.input] += 1
            else:
                claim.complete()

    assert empty > 20


def test_a_sweep_that_passes_over_the_renewed_claims_asks_for_another_within_a_second(app, clock):
    enqueue_keyed(app, [str(number) for number in range(40)])
    renew_all(app, claim_many(app, 40))

    def sweep(checked):
        return app._runtime.database.read(lambda own: timers.due(own, own.now_us(), set(), None, checked))

    first = sweep(None)
    second = sweep(first.checked)

    assert first.next_us > first.checked.at_us + 1_000_000 == second.next_us
