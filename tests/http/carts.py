"""An entity and workflows for the tests of the servers and the console."""

from pydantic import BaseModel

from orchestrator import Entity, Permanent, step, workflow

ODD_KEYS = "eu/ana", "a:b", " two words ", "<b>é</b>", "line\nbreak\x1b[31m", "..", "calls", "x/events", "50%"


class Cart(BaseModel):
    items: list[str] = []


@step
def reserve(ctx, item: str) -> str:
    if item == "bad":
        raise Permanent("sold out")
    return f"held {item}"


@reserve.compensate
def release(ctx, result, item):
    pass


def carts(name="cart", queue="default"):
    """`add` fails for "bad", and `hold` keeps its turn until the signal "go"."""
    cart = Entity(name, state=Cart)

    @cart.handler(queue=queue)
    def add(ctx, state: Cart, item: str) -> int:
        state.items.append(item)
        reserve(ctx, item)
        return len(state.items)

    @cart.handler(queue=queue)
    def hold(ctx, state: Cart) -> None:
        ctx.wait_for("go")

    return cart


@workflow
def quote(ctx, cents: int = 0):
    ctx.publish("stage", "asked")
    ctx.wait_for("go")
    ctx.publish("result", {"cents": cents})
    ctx.wait_for("stop")
