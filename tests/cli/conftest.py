import pytest

from tests.helpers import write

SHOP = """
    from pydantic import BaseModel
    from orchestrator import Orchestrator, Permanent, Saga

    class Order(BaseModel):
        item: str
        count: int

    print("importing")
    shop = Saga("shop", input=Order)

    @shop.step
    def reserve(ctx):
        print("reserving")
        return ctx.input.item

    @reserve.compensate
    def release(ctx, result):
        if result == "stuck":
            raise Permanent("cannot release")

    @shop.step
    def charge(ctx):
        if ctx.input.count > 5:
            raise Permanent(f"too many of {ctx.input.item}")
        return ctx.input.count
"""


@pytest.fixture
def shop():
    return write("shop.py", SHOP)
