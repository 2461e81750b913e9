"""A user's program, which `mypy --strict` checks. Each `type: ignore` is a mistake that it must catch."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime, timedelta
from typing import Any, assert_type

from pydantic import BaseModel
from sqlmodel import Session

from orchestrator import (
    Breaker,
    Child,
    Claim,
    Context,
    Decision,
    DecisionStatus,
    ErrorInfo,
    Escalation,
    Event,
    Fact,
    Orchestrator,
    Queue,
    QueueStatus,
    Retry,
    Run,
    RunFailed,
    RunStatus,
    Saga,
    Step,
    StepStatus,
    View,
    WorkerStatus,
)
from orchestrator.testing import Proof, aadvance, advance, aprove, prove


class Order(BaseModel):
    sku: str
    pallets: int


class Truck(BaseModel):
    id: str


shipment = Saga("shipment", input=Order, timeout=timedelta(hours=1))
totals = View("totals")


@shipment.step(retry=Retry(max_attempts=5), breaker=Breaker("fleet"), on_failure="escalate")
def reserve(ctx: Context[Order, str]) -> Truck:
    assert_type(ctx.deps, str)
    return assert_type(ctx.checkpoint("truck", lambda: Truck(id=ctx.input.sku), Truck), Truck)


@reserve.compensate
def release(ctx: Context[Order], truck: Truck | None) -> None:
    assert_type(ctx.forward_key, str)


@shipment.step
async def weigh(ctx: Context[Order]) -> int:
    async def scales() -> int:
        return ctx.input.pallets

    assert_type(ctx.result(reserve), Truck)
    return assert_type(await ctx.acheckpoint("weight", scales), int)


@weigh.compensate(unfinished=False, retry=Retry(max_attempts=2))
async def forget(ctx: Context, weight: int) -> int:
    return weight


@shipment.step(after=[reserve, "weigh"], each=lambda ctx: range(ctx.input.pallets))
async def label(ctx: Context[Order]) -> str:
    return str(ctx.item)


@shipment.on_end
def tell(ctx: Context[Order], status: RunStatus) -> None:
    assert_type(status.ended_at, datetime | None)


@totals.on("RunEnded")
def count(event: Event, session: Session) -> int:
    return event.position


@asynccontextmanager
async def lifespan() -> AsyncIterator[str]:
    yield "client"


@contextmanager
def timed(ctx: Context[Order]) -> Iterator[None]:
    yield


def application(url: str) -> Orchestrator:
    queues = [Queue("default", concurrency=4)]
    return Orchestrator(url, sagas=[shipment], queues=queues, lifespan=lifespan, middleware=[timed])


def ship(app: Orchestrator) -> Truck:
    run = assert_type(app.run(shipment, Order(sku="A1", pallets=2)), Run)
    assert_type(run.wait().steps["weigh"], StepStatus)
    assert_type(run.status().error, ErrorInfo | None)
    return assert_type(run.result(of=reserve), Truck)


async def ship_awaiting(app: Orchestrator) -> list[str]:
    run = assert_type(await app.astart(shipment, Order(sku="B2", pallets=2)), Run)
    async with app.worker(concurrency=2):
        assert_type(await run.await_end(), RunStatus)
    assert_type(await run.aevents(), list[Event])
    assert_type(await app.aruns(status="completed"), list[RunStatus])
    return assert_type(await run.aresult(of=label), list[str])


async def decorators_keep_types(ctx: Context[Order], event: Event, session: Session) -> None:
    assert_type(reserve, Step[Truck])
    assert_type(weigh, Step[int])
    assert_type(label, Step[list[str]])
    assert_type(await forget(ctx, 1), int)
    assert_type(count(event, session), int)


async def waits_keep_types(ctx: Context[Order]) -> None:
    assert_type(ctx.wait_for("arrived", type=Truck), Truck)
    assert_type(await ctx.await_for("arrived", timeout=5, type=Truck), Truck)
    assert_type(await ctx.atransaction("rows", lambda session: session.in_transaction()), bool)
    assert_type(await ctx.aspawn("leg", shipment), Child)
    assert_type(await ctx.await_for_fact("stock"), Fact[Any])
    assert_type(await ctx.adecision("route"), DecisionStatus)


async def twins_keep_types(app: Orchestrator, run: Run, failure: RunFailed) -> None:
    assert_type(await app.astart_many(shipment, []), list[Run])
    assert_type(await app.aenqueue("count", queue="agents"), Run)
    assert_type(await app.aclaim("agents", worker="ada"), Claim | None)
    assert_type(await app.aescalations(step=reserve), list[Escalation])
    assert_type(await app.aqueues(), list[QueueStatus])
    assert_type(await app.aworkers(), list[WorkerStatus])
    assert_type((await app.facts.aput("stock", 1, expected_version=0)).version, int)
    assert_type(await app.decisions.avote("route", voters={"ada": 2}, timeout=5, default="north"), Decision)
    assert_type(await run.areplay(at=3), RunStatus)
    assert_type(await run.arerun(), Run)
    assert_type(failure.status, RunStatus)


async def testing_keeps_types(app: Orchestrator) -> None:
    advance(app, timedelta(days=1))
    await aadvance(app, 30)
    assert_type(prove(shipment, check=lambda status: assert_type(status, RunStatus)), Proof)
    assert_type(await aprove(shipment, check=print, app=app), Proof)


async def mistakes_are_caught(app: Orchestrator, run: Run, claim: Claim, escalation: Escalation) -> None:
    shipment.step(retries=3)  # type: ignore[call-overload]
    shipment.step(on_failure="ignore")  # type: ignore[call-overload]
    reserve.compensate(unfinished="no")  # type: ignore[call-overload]
    release(run, None)  # type: ignore[arg-type]
    app.work(concurrency="many")  # type: ignore[arg-type]
    app.astart(shipment)  # type: ignore[unused-coroutine]
    await app.astart(shipment, label={})  # type: ignore[call-arg]
    await claim.afail(permanent=True)  # type: ignore[call-arg]
    await escalation.aresolve("undo", by="ada", reason="")  # type: ignore[arg-type]
    assert run.status().status == "done"  # type: ignore[comparison-overlap]
