"""Faults in workflows that the simulator has found."""

import asyncio
import threading
import time

from orchestrator import Retry, StepFailed, step, workflow
from tests.conformance.booking import Booking, drain_elsewhere
from tests.helpers import agrees_with_its_log, eventually


def test_a_publish_and_a_call_in_two_tasks_return_in_the_same_order_in_every_pass(make_app):
    shop, passes = Booking(), []

    @workflow
    async def both(ctx) -> list[str]:
        passes.append(order := [])
        has_booked = asyncio.Event()

        async def book():
            if len(passes) > 1:
                await asyncio.to_thread(time.sleep, 0.1)
            order.append(await shop.abook(ctx, "room"))
            has_booked.set()

        async def publish():
            # Left to itself, the publish would end last in the first pass, and first in the second.
            if len(passes) == 1:
                await has_booked.wait()
            await ctx.apublish("stage", 1)
            order.append("publish")

        await asyncio.gather(book(), publish())
        await shop.abook(ctx, " ".join(order))
        await ctx.await_for("go")
        return order

    run = make_app(both).start(both)
    drain_elsewhere(make_app, both)
    run.signal("go")
    drain_elsewhere(make_app, both)

    assert run.result(0) == ["room", "publish"]
    assert len(passes) > 1


def test_a_charge_that_ends_after_its_run_has_continued_is_refunded(make_app, tmp_path):
    has_continued, refunds = threading.Event(), []

    @step(timeout=0.05, retry=Retry(max_attempts=1))
    def charge(ctx) -> str:
        assert has_continued.wait(30)
        return "receipt"

    charge.compensate(lambda ctx, receipt: refunds.append(receipt))

    @workflow
    def bill(ctx, month: int) -> None:
        if month == 2:
            has_continued.set()
            return ctx.wait_for("stop")
        try:
            charge(ctx)
        except StepFailed:
            ctx.continue_as_new(2)

    app = make_app(bill, archive=tmp_path / "archive")
    run = app.start(bill, 1)
    with app.worker():
        eventually(lambda: refunds == [None, "receipt"])
        run.signal("stop")
        run.result(30)

    assert agrees_with_its_log(run).input == 2
    app.compact(0)
    assert app.verify().ok
