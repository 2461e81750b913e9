"""saga-orchestrator with its default settings, deciding and viewing."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import quantiles
from time import perf_counter

from benchmarks.contender import peak_megabytes, serve
from benchmarks.three_steps import rate, three_steps
from orchestrator import Context, Decision, Event, Orchestrator, Saga, View
from orchestrator.store import log

# In no order do two of these close the vote, so all three are needed.
BALLOTS = {"ana": "yes", "ben": "no", "cy": "maybe"}
WEIGHTS = {"ana": 1.1, "ben": 1, "cy": 1}

deciding = Saga("deciding")


@deciding.step
def begin(ctx: Context) -> str:
    return ctx.decisions.vote(ctx.run_id, voters=WEIGHTS, timeout=0.5, default="late").id


for name, choice in BALLOTS.items():
    deciding.step(
        lambda ctx, name=name, choice=choice: ctx.decisions.get(ctx.run_id).cast(name, choice),
        name=name,
        after=[begin],
    )


@deciding.step(after=[begin])
def outcome(ctx: Context) -> str:
    return ctx.decision(ctx.run_id).choice


tally, seen = View("tally"), Counter()


@tally.on("*")
def count(event: Event, session: object) -> None:
    seen[event.type] += bool(event.data)


@tally.reset
def clear(session: object) -> None:
    seen.clear()


url, serial = sys.argv[1], itertools.count()
app, viewer = Orchestrator(url, sagas=[three_steps, deciding]), Orchestrator(url, views=[tally])


def decided_by_threads(number: int) -> list[float]:
    with ThreadPoolExecutor(len(BALLOTS)) as voters:

        def decide() -> str:
            vote: Decision = app.decisions.vote(
                f"vote-{next(serial)}", voters=WEIGHTS, timeout=0.5, default="late"
            )
            list(voters.map(vote.cast, BALLOTS, BALLOTS.values()))
            return vote.status().choice

        return _p50_and_p99_ms(number, decide)


def decided_by_steps(number: int) -> list[float]:
    with app.worker():
        return _p50_and_p99_ms(number, lambda: app.start(deciding).result())


def written_by_workers(sagas: int) -> float:
    before = _last_position()
    with app.worker():
        sagas_a_second = rate(app, lambda: app.start_many(three_steps, range(sagas)))
    return sagas_a_second * (_last_position() - before) / sagas


def written_by_starts(sagas: int) -> float:
    before, began = _last_position(), perf_counter()
    app.start_many(three_steps, range(sagas))
    elapsed = perf_counter() - began
    return (_last_position() - before) / elapsed


def viewed(sagas: int) -> float:
    written_by_workers(sagas)
    before, began = seen.total(), perf_counter()
    _catch_up()
    return (seen.total() - before) / (perf_counter() - began)


def peak_megabytes_of_a_rebuild(_: int) -> list[float]:
    viewer.view(tally).rebuild()
    _catch_up()
    return [seen.total(), peak_megabytes(0)]


def _catch_up() -> None:
    status = viewer.view(tally).catch_up()
    if status.lag or not seen["RunStarted"] == seen["RunEnded"] == seen["TaskCompleted"] / 3 > 0:
        raise SystemExit("The view has not seen every event once.")


def _last_position() -> int:
    return app._runtime.database.read(log.last_position)


def _p50_and_p99_ms(number: int, decide: Callable[[], str]) -> list[float]:
    times = []
    for _ in range(number):
        began = perf_counter()
        if decide() != "yes":
            raise SystemExit("The outcome is wrong.")
        times.append((perf_counter() - began) * 1000)
    cuts = quantiles(times, n=100)
    return [cuts[49], cuts[98]]


serve(
    decided_by_threads,
    decided_by_steps,
    written_by_workers,
    written_by_starts,
    viewed,
    peak_megabytes_of_a_rebuild,
)
app.close()
viewer.close()
