"""A user's program for mypy and pyright. Each must report the lines marked `# wrong`, and no other."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, assert_type

import dramatiq
from pydantic import BaseModel

from orchestrator import (
    Call,
    CalledStep,
    Child,
    Context,
    Entity,
    EntityHandle,
    ErrorInfo,
    Orchestrator,
    Retry,
    Run,
    Saga,
    Step,
    StepFailed,
    Workflow,
    step,
    workflow,
)


class Order(BaseModel):
    cents: int
    lines: list[str] = []


class Receipt(BaseModel):
    id: str


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


@dramatiq.actor
def mail(address: str) -> int:
    return len(address)


# Graphs

graph = Saga("graph", input=Order)
counting = Saga[int, str]("counting", input=int)
untyped = Saga("untyped")
optional = Saga("optional", input=Order | None)
annotated: Saga[int] = Saga("annotated", input=Annotated[int, "cents"])


def by_hand(ctx: Context[Order], error: ErrorInfo) -> Receipt:
    return Receipt(id=error.type)


async def region(ctx: Context) -> str:
    return "north"


@graph.step(key=lambda ctx: ctx.input.cents, affinity=region, on_failure=by_hand)
def pay(ctx: Context[Order]) -> Receipt:
    return Receipt(id=str(ctx.input.cent))  # wrong


@graph.step
async def weigh(ctx: Context) -> int:
    return 1


@graph.step(when=lambda ctx: ctx.input.cents > 0, after=[pay, "weigh"])
def maybe(ctx: Context[Order, str]) -> Receipt:
    return Receipt(id=ctx.deps)


@graph.step(on_failure="skip")
async def skipped(ctx: Context[Order | None]) -> Receipt:
    return Receipt(id="")


@graph.step(each=lambda ctx: ctx.input.lines)
async def lines(ctx: Context[Order]) -> int:
    return 1


@graph.step(each=lambda ctx: ctx.input.lines, on_failure="skip")
def some_lines(ctx: Context[Order]) -> int:
    return 1


@graph.step(each=lambda ctx: ctx.input.lines, when=lambda ctx: ctx.result(weigh))
def maybe_lines(ctx: Context[Order]) -> int:
    return 1


@graph.step(each=lambda ctx: ctx.input.lnes)  # wrong
def misspelt_field(ctx: Context[Order]) -> None: ...


@graph.step(key=lambda ctx: ctx.input.lines)  # wrong
def list_as_key(ctx: Context[Order]) -> None: ...


@graph.step  # wrong
def other_input(ctx: Context[Receipt]) -> None: ...


@graph.step(retry=Retry())  # wrong
async def other_input_too(ctx: Context[Receipt]) -> None: ...


@graph.step(retyr=3)  # wrong
def misspelt_option(ctx: Context[Order]) -> None: ...


@pay.compensate
def unpay(ctx: Context[Order], receipt: Receipt | None) -> None: ...


@maybe.compensate(unfinished=False)
async def unmaybe(ctx: Context[Order], receipt: Receipt) -> None: ...


@lines.compensate
def unline(ctx: Context[Order], result: int | None) -> None: ...


@some_lines.compensate(unfinished=False)
def unsome(ctx: Context[Order], result: int) -> None: ...


@pay.compensate  # wrong
def other_result(ctx: Context[Order], result: int | None) -> None: ...


@lines.compensate(queue="undo")  # wrong
def other_item(ctx: Context[Order], result: str | None) -> None: ...


def plain(ctx: Context[Order]) -> str:
    return ""


async def graphs(
    app: Orchestrator, ctx: Context[Order], policy: Literal["skip", "escalate"], options: dict[str, Any]
) -> None:
    assert_type(graph, Saga[Order, Any])
    assert_type(untyped, Saga[Any, Any])
    assert_type(ctx.result(pay), Receipt)
    assert_type(ctx.result(weigh), int)
    assert_type(ctx.result(maybe), Receipt | None)
    assert_type(ctx.result(skipped), Receipt | None)
    assert_type(ctx.result(lines), list[int])
    assert_type(ctx.result(some_lines), list[int | None])
    assert_type(ctx.result(maybe_lines), list[int] | None)
    assert_type(graph.step(plain), Step[str])
    assert_type(graph.step(region), Step[str])
    assert_type(graph.step(plain, when=lambda ctx: ctx.input.cents), Step[str | None])
    assert_type(graph.step(plain, each=lambda ctx: ctx.input.lines), Step[list[str]])
    assert_type(graph.step(lambda ctx: ctx.input.cents, name="cents"), Step[int])
    assert_type(untyped.step(pay), Step[Receipt])
    assert_type(untyped.step(mail), Step[int])
    assert_type(ctx.result(graph.step(on_failure=policy)(plain)), str | None)
    graph.step(plain, **options)
    weigh.compensate(mail).send("ada")
    weigh.compensate(lambda ctx, weight: print(ctx.forward_key, weight))
    graph.remote("inspect", when=lambda ctx: ctx.input.cents, each=lambda ctx: ctx.input.lines)
    unpay(ctx, receipt=None)
    await unmaybe(ctx, Receipt(id=""))
    assert_type(app.run(counting, 1).result(), str)
    assert_type(app.run(graph, Order(cents=1)).result(of=pay), Receipt)
    app.start(optional, None)
    app.start(untyped, object())
    print(ctx.result(maybe).id)  # wrong
    graph.remote("inspect", when=lambda ctx: ctx.input.cent)  # wrong
    app.start(graph, "not an order")  # wrong
    ctx.call("count", counting, "not an int")  # wrong
    print(app.get("id").status().status == "complete")  # wrong


# Workflows


@step(retry=Retry(max_attempts=5), key=lambda ctx, order: order.cents)
def charge(ctx: Context, order: Order) -> Receipt:
    return Receipt(id=ctx.idempotency_key)


@step
async def reserve(ctx: Context[Any, str], line: str, count: int = 1) -> int:
    return count


@step(on_failure="skip")
def notify(ctx: Context, *, to: str) -> bool:
    return True


@step(name="optional", on_failure="skip")
async def ping(ctx: Context) -> int:
    return 1


@step(on_failure=by_hand)
def with_fallback(ctx: Context, order: Order) -> Receipt:
    return Receipt(id="")


@step(key=lambda ctx: [1])  # wrong
def list_as_its_key(ctx: Context) -> None: ...


@step(when=lambda ctx: True)  # wrong
def option_of_a_graph(ctx: Context) -> None: ...


@step  # wrong
def without_ctx(order: Order) -> None: ...


@charge.compensate
def refund(ctx: Context, receipt: Receipt | None, order: Order) -> None: ...


@charge.compensate(unfinished=False)
async def only_the_result(ctx: Context, receipt: Receipt) -> None: ...


@reserve.compensate
def with_other_names(ctx: Context, held: int | None, item: str, n: int) -> None: ...


@reserve.compensate(retry=Retry())
def with_other_names_too(ctx: Context, held: int | None, item: str, n: int) -> None: ...


@notify.compensate(unfinished=False)
def with_a_keyword(ctx: Context, sent: bool, *, to: str) -> None: ...


@charge.compensate  # wrong
def swapped(ctx: Context, order: Order, receipt: Receipt | None) -> None: ...


@charge.compensate(queue="undo")  # wrong
def other_argument(ctx: Context, receipt: Receipt | None, order: int) -> None: ...


@reserve.compensate  # wrong
def too_few(ctx: Context, held: int | None, line: str) -> None: ...


@workflow
def checkout(ctx: Context, order: Order) -> Receipt:
    try:
        return charge(ctx, order)
    except StepFailed as failure:
        assert_type(failure.error, ErrorInfo)
        raise


@workflow(version=2, steps=[charge, reserve])
async def count(ctx: Context, upto: int) -> int:
    return await reserve(ctx, "line", count=upto)


@workflow
def with_default(ctx: Context, upto: int = 3) -> int:
    return upto


@workflow
async def tick(ctx: Context) -> None: ...


@workflow(queue="orders")
def from_ctx(ctx: Context[Order]) -> int:
    return ctx.input.cents


@workflow  # wrong
def two_inputs(ctx: Context, order: Order, note: str) -> None: ...


async def calls(ctx: Context, order: Order) -> None:
    known: CalledStep[[Order], Receipt] = charge
    assert_type(known(ctx, order), Receipt)
    assert_type(charge(ctx, order=order), Receipt)
    assert_type(await charge.acall(ctx, order), Receipt)
    assert_type(await reserve(ctx, "line"), int)
    assert_type(await reserve.acall(ctx, "line", 2), int)
    assert_type(notify(ctx, to="ada"), bool | None)
    assert_type(with_fallback(ctx, order), Receipt)
    assert_type(await ping(ctx), int | None)
    assert_type(step(mail)(ctx, "ada"), int)
    assert_type(graph.step(ping), Step[int | None])
    charge(ctx, "not an order")  # wrong
    charge(ctx)  # wrong
    charge(order)  # wrong
    charge.start(ctx, order, 1)  # wrong
    await charge.acall(ctx, ordr=order)  # wrong
    await charge(ctx, order)  # wrong
    print(reserve(ctx, "line") + 1)  # wrong
    checkout(ctx, order)  # wrong


async def handles(ctx: Context, order: Order) -> None:
    call = assert_type(charge.start(ctx, order), Call[Receipt])
    held = assert_type(reserve.start(ctx, "line"), Call[int])
    child = assert_type(ctx.spawn(checkout, order), Child[Receipt])
    assert_type(ctx.spawn(checkout, input=order, detach=True), Child[Receipt])
    assert_type(await ctx.aspawn("named", count, 1, after=[child]), Child[int])
    assert_type(ctx.spawn("named", "by name", 1), Child[Any])
    assert_type(ctx.call(checkout, order), Receipt)
    assert_type(ctx.call("named", "by name", 1), Any)
    assert_type(await ctx.acall("named", count, 1), int)
    assert_type(ctx.gather([call, call]), list[Receipt])
    assert_type(ctx.gather([child]), list[Receipt])
    print(ctx.gather([call, child])[0].id)
    assert_type(await ctx.agather(reserve.start(ctx, line) for line in order.lines), list[int])
    assert_type(ctx.gather([call, held]), list[Any])
    assert_type(ctx.first([call, call]), Receipt)
    assert_type(await ctx.afirst([held, child]), Any)
    window = [call]
    ended = ctx.select(*window, timeout=5)
    window.remove(ended.source)
    assert_type(ended.value, Receipt)
    assert_type((await ctx.aselect(child)).source, Child[Receipt])
    assert_type(ctx.select("yes", "no", types={"yes": Order}).source, str)
    assert_type(ctx.select("stop", call).value, Any)
    ctx.sleep(5)
    await ctx.asleep("named", 5)
    with ctx.scope():
        ctx.commit()
    ctx.spawn(checkout, 1)  # wrong
    await ctx.aspawn("named", checkout, 1)  # wrong
    await ctx.acall(count, "one")  # wrong
    ctx.gather([charge(ctx, order)])  # wrong
    ctx.select(charge)  # wrong


async def starts(app: Orchestrator, order: Order, missing: Order | None) -> None:
    assert_type(checkout, Workflow[Order, Receipt])
    assert_type(app.run(checkout, order).result(), Receipt)
    assert_type(app.start(checkout, {"cents": 1}), Run[Receipt])
    assert_type(app.start(checkout, order).rerun(), Run[Receipt])
    assert_type(await app.start(checkout, order).arerun(), Run[Receipt])
    assert_type(await (await app.astart(checkout, order)).aresult(), Receipt)
    assert_type(await app.arun(count, 1), Run[int])
    assert_type(app.run(with_default).result(), int)
    assert_type(app.start(tick), Run[None])
    assert_type(app.start(from_ctx, order), Run[int])
    assert_type(app.start_many(checkout, [order]), list[Run[Receipt]])
    assert_type(await app.astart_many(count, range(3)), list[Run[int]])
    assert_type(app.start("by name", 1), Run[Any])
    assert_type(await app.astart("by name", 1), Run[Any])
    assert_type(app.start(checkout, order).result(of=charge), Receipt)
    app.schedule("nightly", checkout, order, cron="0 0 * * *")
    app.start(checkout, Receipt(id=""))  # wrong
    app.start(checkout, missing)  # wrong
    app.start(from_ctx, 1)  # wrong
    app.start(charge, order)  # wrong
    app.run(checkout, "order")  # wrong
    app.start_many(checkout, [1])  # wrong
    app.schedule("nightly", checkout, 1, cron="0 0 * * *")  # wrong
    await app.astart(checkout, 1)  # wrong
    await app.arun(checkout, 1)  # wrong
    await app.astart_many(checkout, [1])  # wrong
    await app.aschedule("nightly", checkout, 1, cron="0 0 * * *")  # wrong
    print(app.run(checkout, order).result().cents)  # wrong


def annotations_without_arguments(app: Orchestrator, ctx: Context, order: Order) -> tuple[Saga, Run, Child]:
    Orchestrator(sagas=[graph, checkout, count, tick], entities=[cart, tally])
    return checkout, app.start(checkout, order), ctx.spawn(checkout, order)


# Entities

cart = Entity("cart", state=Cart)
tally = Entity("tally", state=dict[str, int])


@cart.handler
def add(ctx: Context, state: Cart, item: str) -> int:
    return len(state.items)


@cart.handler(name="empty")
async def clear(ctx: Context, state: Cart) -> list[str]:
    return state.items


@cart.handler  # wrong
def other_state(ctx: Context, state: Order) -> None: ...


@tally.handler(queue="tallies")  # wrong
def without_state(ctx: Context, item: str) -> None: ...


async def entities(app: Orchestrator, ctx: Context) -> None:
    anas = assert_type(app.entity(cart, "ana"), EntityHandle[Cart])
    assert_type(anas.call(add, "tea"), int)
    assert_type(await anas.acall(clear), list[str])
    assert_type(anas.call("add", 1), Any)
    assert_type(anas.send(add, "tea"), Run[int])
    assert_type(await anas.asend(add, "tea"), Run[int])
    assert_type(await anas.astate(), Cart)
    assert_type(app.entity(tally, 7).state(), dict[str, int])
    assert_type(app.entity("by name", 7).state(), Any)
    inside = ctx.entity(cart, "ana")
    assert_type(inside.call(add, "tea"), int)
    assert_type(await inside.asend(add, "tea"), Run[int])
    assert_type(await inside.astate(), Cart)
    anas.call(add, 1)  # wrong
    await anas.asend(add, 1)  # wrong
    inside.send(add, 1)  # wrong
    await inside.acall(add, 1)  # wrong
