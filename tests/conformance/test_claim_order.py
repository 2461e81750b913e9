"""Who goes first: age, keys and compensations."""

from collections import Counter

from orchestrator import Queue, Saga
from tests.helpers import chain, drained, one_step, plant, recording, served, taken


def test_a_task_gains_a_point_of_priority_a_minute_but_not_while_it_is_delayed(app, clock):
    app.enqueue("task", "old")
    app.enqueue("task", "delayed", delay=600)
    clock.tick(14.9)
    app.enqueue("task", "just above", priority=1)
    clock.tick(0.2)
    app.enqueue("task", "just above, a tick later", priority=1)
    assert served(app, 2) == ["just above", "just above, a tick later"]
    clock.tick(600)
    for priority in (1, 9, 11):
        app.enqueue("task", priority, priority=priority)

    assert served(app) == [11, "old", 9, 1, "delayed"]


def test_compensations_go_ahead_of_older_and_more_urgent_work(app):
    calls = []
    undone = drained(app, waiting := recording(calls, chain("a"), name="waiting"))
    saga = recording(calls, chain("b"))
    saga.remote("never")
    run = drained(app, saga)
    app.start(waiting, priority=1_000_000)
    run.cancel()
    app.drain()

    assert (undone.status().status, calls[2:]) == ("completed", [("undo", "b"), ("do", "a")])


def test_an_old_flood_takes_turns_with_other_keys_even_in_new_processes(app, make_app, clock):
    for _ in range(12):
        app.enqueue("task", "flood", key="flood")
    clock.tick(3_600)
    for key in ("b", "b", None, "a", "a"):
        app.enqueue("task", key, key=key)

    assert served(app, 4) == ["flood", "b", None, "a"]
    assert [taken(make_app()) for _ in range(5)] == ["flood", "b", "a", "flood", "flood"]


def test_priority_holds_between_keys_and_keys_of_one_task_keep_their_order(app, clock):
    keys = [f"{number * 7 % 40:02}" for number in range(40)]
    for key in keys:
        app.enqueue("task", key, key=key)
    for _ in range(2):
        app.enqueue("task", "urgent", key="urgent", priority=1)

    assert served(app) == ["urgent", "urgent", *keys]


def test_every_key_is_reached_behind_any_number_that_are_full(make_app):
    app = make_app(queues=[Queue("default", per_key=1)])
    keys = [f"{number:02}" for number in range(40)]
    for key in sorted(keys * 2):
        app.enqueue("task", key, key=key)

    assert Counter(taken(app) for _ in range(41)) == Counter([*keys, None])


def test_a_flood_of_runs_does_not_hide_the_key_of_a_later_one(app):
    order = []
    saga = one_step(lambda ctx: order.append(ctx.input), key=lambda ctx: ctx.input)
    app.start_many(saga, ["flood"] * 30 + ["small"] * 2)
    app.drain()

    assert order[:5] == ["flood", "small", "flood", "small", "flood"]


def test_a_key_that_is_not_text_fails_its_step_by_name(app):
    saga = Saga("saga")
    saga.step(lambda ctx: 1, name="charge", key=lambda ctx: ["tenant"])
    status = drained(app, saga).status()

    assert (status.status, status.error.message) == (
        "compensated",
        "The result of key= of step 'charge' must be text, a whole number or a UUID, not list.",
    )


def test_finding_keys_does_not_overtake_a_higher_priority(app):
    order = []
    app.start_many(one_step(lambda ctx: None, name="keyed", key=lambda ctx: order.append("key")), range(3))
    app.start(one_step(lambda ctx: order.append("urgent")), priority=1)
    app.drain()

    assert order == ["urgent", "key", "key", "key"]


def test_a_claim_that_cannot_be_read_holds_up_no_key(app, sql):
    app.enqueue("task", "keyed", key="k")
    plant(sql, "run:newer", 1, "TaskClaimed", schema_version=99)

    assert (taken(app), app.queues()[0].running) == ("keyed", 1)
