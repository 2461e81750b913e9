"""Random sagas under random queue policies, with three workers. The log is checked against each limit."""

import os
import time
from collections import Counter
from contextlib import ExitStack
from random import Random

import pytest

from orchestrator import Breaker, Permanent, Queue, Retry, RetryAfter, Saga
from tests.helpers import PATIENCE_S, agrees_with_its_log, one_step

CHILD = one_step(lambda ctx: None, name="child", queue="b", key=lambda ctx: 0)
ENDS = "TaskCompleted", "TaskFailed", "TaskDeferred", "WaitStarted", "TaskCancelled", "LeaseExpired"


def luck(ctx):
    return Random(f"{ctx.input} {ctx.step} {ctx.item} {ctx.fence}")


def act(ctx):
    random = luck(ctx)
    time.sleep(random.random() * 0.004)
    match random.randrange(20):
        case 0:
            raise Permanent("no")
        case 1 | 2:
            raise RuntimeError("not now")
        case 3 | 4:
            raise RetryAfter(0.02, scope=random.choice(["task", "key", "queue"]))
    # Each pass must make the same calls.
    match Random(f"{ctx.input} {ctx.step} {ctx.item}").randrange(15):
        case 0:
            ctx.sleep("nap", 0.02)
        case 1:
            ctx.call("child", CHILD)


def random_saga(random, name):
    saga = Saga(name)
    for step in "xyz":
        extras = {
            "key": lambda ctx: luck(ctx).randrange(3),
            "affinity": lambda ctx: luck(ctx).randrange(3),
            "each": lambda ctx: range(3),
            "after": [],
            "breaker": Breaker(name + step, 1, 0.03, random.choice(["fail", "wait"])),
        }
        saga.step(
            act,
            name=step,
            queue=random.choice("abc"),
            retry=Retry(initial_delay=0.01),
            on_failure=random.choice(["compensate", "skip", lambda ctx, error: None]),
            **{option: value for option, value in extras.items() if random.random() < 0.4},
        ).compensate(lambda ctx, result: None)
    return saga


def random_queue(random, name):
    return Queue(
        name,
        concurrency=random.choice([None, 1, 3]),
        per_key=random.choice([None, 1, 2]),
        rate=random.choice([None, None, "300/s"]),
        policy=random.choice(["pull", "round_robin"]),
        steal=random.random() < 0.6,
        steal_after=random.choice([0, 0.03]),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("ORCHESTRATOR_TEST_SEEDS", 2))))
def test_every_run_ends_and_no_limit_is_passed(make_app, seed):
    random = Random(seed)
    queues, sagas = (
        {name: random_queue(random, name) for name in "abc"},
        [random_saga(random, name) for name in "pqr"],
    )
    apps = [make_app(CHILD, *sagas, queues=queues.values()) for _ in range(3)]
    with ExitStack() as stack:
        for app in apps:
            stack.enter_context(app.worker(concurrency=random.choice([1, 2, 4])))
        runs = [
            random.choice(apps).start(random.choice(sagas), number, priority=number % 3)
            for number in range(15)
        ]
        for run in runs:
            run.wait(PATIENCE_S)

    held = {}
    for event in app.events(limit=100_000):
        task = event.stream, event.data.get("task")
        if event.type in ENDS:
            held.pop(task, None)
        elif event.type == "TaskClaimed" and event.data["role"] in ("do", "undo"):
            queue, key = held[task] = queues[event.data["queue"]], event.data["key"]
            assert (
                not queue.concurrency
                or Counter(each for each, _ in held.values())[queue] <= queue.concurrency
            )
            assert not (queue.per_key and key) or Counter(held.values())[queue, key] <= queue.per_key
    assert all(agrees_with_its_log(run).ended_at for run in runs)
