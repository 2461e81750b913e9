"""What must cost the same at ten times the size: timed, and counted in the database's own work."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from statistics import median

import psycopg

from benchmarks import races
from benchmarks.three_steps import three_steps
from orchestrator import Orchestrator, Queue, Saga
from tests.costs import claim_many, enqueue_keyed, renew_all, start_in_turns, work_of_app

# Each case is an action, by its title.
Cases = dict[str, Callable[[], object]]

TARGET = 1.25
CALLS = 30
KEYS, BACKLOG, RUNS = 100, 2, 1_000

waiter = Saga("waiter")
waiter.step(lambda ctx: ctx.wait_for("go"), name="wait")
other = Saga("other")
other.step(lambda ctx: None, name="pass")


def measure(database: str, empty: Callable[[], str], rounds: int) -> list[bool]:
    races.heading(f"Growth on {database}: ms at ten times the size (ratio of counted work)", "at the size")
    scenes = [full_keys, lists, *([open_transaction] if database == "PostgreSQL" else [])]
    met = []
    for scene in scenes:
        with ExitStack() as stack:
            sizes = [stack.enter_context(scene(empty(), scale)) for scale in (10, 1)]
            for title in sizes[0][1]:
                actions = [cases[title] for _, cases in sizes]
                # The first round only warms them up.
                times = [(_ms(actions[0]), _ms(actions[1])) for _ in range(rounds + 1)][1:]
                large, small = (
                    median(work_of_app(app, cases[title]) for _ in range(5)) for app, cases in sizes
                )
                title += f" ({large / small:.2f})"
                met.append(
                    races.compared(title, times, f"at most {TARGET}", lambda ratio: ratio <= TARGET, 2)
                )
    return met


def _ms(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    for _ in range(CALLS):
        action()
    return (time.perf_counter() - began) * 1_000 / CALLS


def _serve(app: Orchestrator, key: str | None) -> None:
    app.enqueue("task", "ours", key=key)
    claim = app.claim(worker="agent")
    if claim is None or claim.input != "ours":
        raise SystemExit("A claim did not get the one task that had room.")
    claim.complete()


@contextmanager
def full_keys(url: str, scale: int) -> Iterator[tuple[Orchestrator, Cases]]:
    """Both the keys and the backlog of each grow."""
    with Orchestrator(url, queues=[Queue("default", per_key=1)]) as app:
        keys = [f"{number:05}" for number in range(KEYS * scale)]
        enqueue_keyed(app, keys)
        renew_all(app, claim_many(app, len(keys)))
        for _ in range(BACKLOG * scale):
            enqueue_keyed(app, keys)
        yield (
            app,
            {
                "A claim beside full keys, of a task with room": partial(_serve, app, "00050 free"),
                "the same, when none has room": partial(app.claim, worker="agent"),
            },
        )


@contextmanager
def lists(url: str, scale: int) -> Iterator[tuple[Orchestrator, Cases]]:
    """Runs of two kinds alternate, so each label is on half of them, and half of them wait."""
    with Orchestrator(url, sagas=[waiter, other]) as app:
        web, rare = {"shop": "web", "tier": "basic"}, {"shop": "web", "tier": "gold"}
        app.start_many(waiter, range(5), labels=rare)
        kinds = [(waiter, None, web), (other, None, {"shop": "app", "tier": "gold"})]
        ids = start_in_turns(app, kinds * (RUNS * scale // 2))
        app.work(until_idle=True)
        page, day = partial(app.runs, limit=20), timedelta(days=1)
        yield (
            app,
            {
                "A page of `runs` by `waiting_for`": partial(page, waiting_for="go"),
                "the same, from the middle of the list": partial(
                    page, waiting_for="go", after=ids[len(ids) // 2]
                ),
                "the same, with a status, a saga and a time": partial(
                    page, waiting_for="go", status="running", saga="waiter", since=day
                ),
                "by two common labels that 5 runs share": partial(page, labels=rare),
                "the same, with a status and a time": partial(page, labels=rare, status="running", since=day),
                "by two common labels that half share": partial(page, labels=web),
                "by a common label and a saga that never has it": partial(
                    page, labels={"tier": "basic"}, saga="other"
                ),
            },
        )


@contextmanager
def open_transaction(url: str, scale: int) -> Iterator[tuple[Orchestrator, Cases]]:
    """The size is the number of runs that have come and gone since it began."""
    with Orchestrator(url, sagas=[three_steps]) as app, psycopg.connect(url) as holder:
        app.runs()
        holder.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        holder.execute("SELECT 1")
        app.start_many(three_steps, range(RUNS * scale))
        app.work(until_idle=True)

        def in_bulk() -> None:
            app.start_many(three_steps, range(5))
            app.work(until_idle=True)

        yield (
            app,
            {
                "Beside an open transaction, `app.run`": partial(app.run, three_steps, 0),
                "five sagas, and a worker until it is idle": in_bulk,
                "a lone task and its agent": partial(_serve, app, None),
                "the same, with a key": partial(_serve, app, "key"),
            },
        )
