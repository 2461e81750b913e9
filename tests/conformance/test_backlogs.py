"""Backlogs and stealing."""

import threading
from collections import Counter, defaultdict

from orchestrator import Queue
from tests.helpers import PATIENCE_S, agrees_with_its_log, data_of, eventually, one_step, served, taken, types


def assign(app, worker, count, **options):
    return [app.enqueue("task", f"{worker}{number}", assign=worker, **options) for number in range(count)]


def test_an_owner_takes_the_front_and_a_thief_the_back_of_the_longest_backlog(app):
    assign(app, "a", 3)
    runs = assign(app, "b", 6)
    app.enqueue("task", "shared")

    assert (taken(app, "a"), taken(app, "b")) == ("a0", "b0")
    assert served(app, 3, "thief") == ["shared", "b5", "b4"]
    assert types(runs[5])[2:5] == ["TaskStolen", "TaskClaimed", "TaskCompleted"]
    assert data_of(app, "TaskStolen", "victim", "worker") == [("b", "thief")] * 2
    assert agrees_with_its_log(runs[5]).steps["task"].owner == "thief"
    assert [(each.name, each.backlog, each.steals) for each in app.workers()] == [
        ("a", 2, 0),
        ("b", 3, 0),
        ("thief", 0, 2),
    ]


def test_nobody_steals_from_a_live_worker_with_a_free_slot(app):
    assert taken(app, "a") is None
    assign(app, "a", 3)

    assert taken(app, "thief") is None
    claim = app.claim(worker="a")
    assert served(app, 1, "thief") == ["a2"]
    claim.complete()
    assert taken(app, "thief") is None


def test_a_task_is_stolen_only_once_it_has_waited_however_fresh_the_back_is(make_app, clock, monkeypatch):
    monkeypatch.setattr("orchestrator.scheduling.claim._SEARCH_DEPTH", 2)
    app = make_app(queues=[Queue("default", steal_after=5)])
    assign(app, "a", 2)
    assert (taken(app, "a"), taken(app, "thief")) == ("a0", None)
    clock.tick(4)
    assign(app, "a", 4)
    assert taken(app, "thief") is None
    clock.tick(1)

    assert served(app, worker="thief") == ["a1"]


def test_a_dead_thiefs_task_returns(app, clock):
    runs = assign(app, "a", 2)
    assert (taken(app, "a", lease=60), taken(app, "thief", lease=5)) == ("a0", "a1")
    clock.tick(5)

    assert served(app, worker="other") == ["a1"]
    assert runs[1].status().steps["task"].attempts == 2


def test_without_stealing_only_a_dead_or_absent_workers_backlog_is_freed(make_app, clock):
    app = make_app(queues=[Queue("default", steal=False)])
    assign(app, "a", 3)
    [misspelt] = assign(app, "nobody", 1)
    assert (taken(app, "a", lease=10), taken(app, "b")) == ("a0", None)
    assert "worker 'nobody', who is not known" in misspelt.status().waiting_for
    clock.tick(10)
    assert served(app, worker="b") == ["a0", "a1", "a2"]
    clock.tick(20)

    assert served(app, worker="b") == ["nobody0"]


def test_a_task_does_not_wait_for_an_owner_that_cannot_run_it(app):
    taken(app, "plain")
    assign(app, "plain", 1, requires=["gpu"])

    assert (taken(app, "plain"), taken(app, "gpu", tags=["gpu"])) == (None, "plain0")


def test_round_robin_deals_to_the_live_workers_that_can_run_a_task(make_app):
    app = make_app(queues=[Queue("default", policy="round_robin", steal=False)])
    app.enqueue("task", "early")
    assert served(app, worker="a") == ["early"]
    taken(app, "b"), taken(app, "c", tags=["gpu"]), taken(app, "elsewhere", queue="other")
    producer = make_app()
    for number in range(9):
        producer.enqueue("task", number)
    producer.enqueue("task", "train", requires=["gpu"])

    assert [each.backlog for each in app.workers()] == [3, 3, 4, 0]
    assert sorted(served(app, worker=name) for name in "abc") == [[0, 3, 6], [1, 4, 7], [2, 5, 8]]


def test_idle_workers_steal_a_stuck_workers_backlog_in_batches(make_app):
    go = threading.Event()
    saga = one_step(lambda ctx: go.wait(PATIENCE_S) if ctx.worker == "stuck" else None)
    app, other = make_app(saga, queues=[Queue("default", policy="round_robin")]), make_app(saga)
    with app.worker(name="stuck", concurrency=1):
        eventually(app.workers)
        runs = app.start_many(saga, range(21))
        eventually(lambda: app.workers()[0].running)
        with other.worker(name="thief", concurrency=4):
            assert {run.wait(PATIENCE_S).steps["step"].owner for run in runs[1:]} == {"thief"}
        go.set()

    steals = [event for event in app.events() if event.type == "TaskStolen"]
    assert [event.stream for event in steals[:4]] == [f"run:{run.id}" for run in runs[:-5:-1]]
    assert (len(steals), len({event.at for event in steals[:4]})) == (20, 1)


def test_equal_affinities_go_to_one_worker_item_by_item(make_app):
    seen = defaultdict(set)
    saga = one_step(
        lambda ctx: seen[ctx.item % 12].add(ctx.worker),
        each=lambda ctx: range(36),
        affinity=lambda ctx: f"repo-{ctx.item % 12}",
    )
    app, other = make_app(saga, queues=[Queue("default", steal=False)]), make_app(saga)
    with app.worker(name="a"), other.worker(name="b"):
        eventually(lambda: len(app.workers()) == 2)
        for run in app.start_many(saga, range(2)):
            run.wait(PATIENCE_S)

    assert Counter(map(len, seen.values())) == {1: 12}
    assert set.union(*seen.values()) == {"a", "b"}


def test_run_takes_its_own_tasks_from_a_full_workers_backlog(make_app):
    go = threading.Event()
    saga = one_step(lambda ctx: go.wait(PATIENCE_S) if ctx.input else ctx.worker)
    app = make_app(saga, queues=[Queue("default", policy="round_robin", steal_after=0.05)])
    with app.worker(name="stuck", concurrency=1):
        eventually(app.workers)
        app.start(saga, True)
        run = make_app().run(saga)
        go.set()

    assert (run.result(0) != "stuck", "TaskStolen" in types(run)) == (True, True)


def test_an_agent_that_has_moved_to_another_queue_keeps_no_backlog_in_its_old_one(app, clock):
    taken(app, "a", lease=10)
    assign(app, "a", 1)
    found = []
    for _ in range(2):
        clock.tick(6)
        taken(app, "a", "other", lease=10)
        found.append(taken(app, "thief"))

    assert found == [None, "a0"]


def test_a_thief_finds_a_free_key_between_full_ones(make_app, monkeypatch):
    monkeypatch.setattr("orchestrator.scheduling.claim._SEARCH_DEPTH", 2)
    app = make_app(queues=[Queue("default", per_key=1)])
    for key in "aaabaa":
        app.enqueue("task", key, key=key, assign="owner")

    assert (taken(app, "owner"), taken(app, "thief")) == ("a", "b")
