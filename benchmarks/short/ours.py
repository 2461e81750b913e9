"""saga-orchestrator with its default settings: one process that starts sagas and has one worker."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy import text

from benchmarks.contender import Stopwatch, Undone, check_durable, p50_ms, serve
from benchmarks.three_steps import rate, three_steps, wait_for_all
from orchestrator import Context, Orchestrator, Permanent, Run, Saga

CALLERS, ASYNC_CALLERS = 32, 64
lone, doomed, undone = Saga("lone", input=int), Saga("doomed", input=int), Undone()


def first(ctx: Context[int]) -> int:
    return ctx.input + 1


def second(ctx: Context[int]) -> int:
    return ctx.result("first") + 1


def decline(ctx: Context[int]) -> int:
    raise Permanent("declined")


lone.step(first)
for number, function in enumerate((first, second, decline), 1):
    doomed.step(function).compensate(lambda ctx, result, step=number: undone.note(ctx.input, step))


def one_by_one(count: int) -> float:
    with app.worker():
        return rate(app, lambda: [app.start(three_steps, index) for index in range(count)])


def concurrently(count: int) -> float:
    def call(caller: int) -> list[Run]:
        return [app.start(three_steps, index) for index in range(caller, count, CALLERS)]

    def start() -> list[Run]:
        shares = list(callers.map(call, range(CALLERS)))
        return [shares[index % CALLERS][index // CALLERS] for index in range(count)]

    with app.worker(), ThreadPoolExecutor(CALLERS) as callers:
        return rate(app, start)


def from_async_callers(count: int) -> float:
    async def call(caller: int) -> list[Run]:
        return [await app.astart(three_steps, index) for index in range(caller, count, ASYNC_CALLERS)]

    async def start() -> list[Run]:
        shares = await asyncio.gather(*map(call, range(ASYNC_CALLERS)))
        return [shares[index % ASYNC_CALLERS][index // ASYNC_CALLERS] for index in range(count)]

    with app.worker():
        return rate(app, lambda: asyncio.run(start()))


def in_bulk(count: int) -> float:
    with app.worker():
        return rate(app, lambda: app.start_many(three_steps, range(count)))


def lone_tasks(count: int) -> float:
    with app.worker():
        return rate(app, lambda: app.start_many(lone, range(count)), "lone", steps=1)


def failing(count: int) -> float:
    with app.worker(), Stopwatch() as watch:
        wait_for_all(app, runs := app.start_many(doomed, range(count)), "doomed")
    undone.check(count)
    if {run.status().status for run in runs} != {"compensated"}:
        raise SystemExit("Not every run reads as compensated.")
    return watch.rate(count)


def latency(count: int) -> float:
    with app.worker():
        return p50_ms(count, lambda index: app.start(three_steps, index).result())


def ask(sql: str) -> object:
    from orchestrator.store.statement_builders import Statement

    return app._runtime.database.write(lambda writer: writer.rows(Statement(text(sql)))[0][0])


url, *beside = sys.argv[1:]
app = Orchestrator(url, sagas=[three_steps, lone, doomed])
# The last release runs this module too, and its private names differ.
if beside != ["released"]:
    from benchmarks.short import surroundings

    if beside:
        app = getattr(surroundings, beside[0])(app, url, *map(int, beside[1:]))
    check_durable(url, ask)
serve(one_by_one, concurrently, from_async_callers, in_bulk, lone_tasks, failing, latency)
app.close()
