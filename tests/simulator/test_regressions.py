"""Faults in the worker's streams and spending that the simulator has found, on real databases."""

import asyncio
import time
from contextlib import suppress

import pytest

from orchestrator import step, workflow
from orchestrator.worker.paused_passes import LONG_RECORD
from tests.conformance.booking import drain_elsewhere
from tests.helpers import PATIENCE_S, agrees_with_its_log


@pytest.mark.parametrize("work", ["failed checkpoint", "spend"])
def test_a_side_task_returns_in_the_same_order_in_every_pass(make_app, work):
    passes = []

    @step
    def lookup(ctx) -> str:
        return "lookup"

    def fail():
        raise ValueError("The tool has failed.")

    @workflow
    async def both(ctx) -> list[str]:
        passes.append(order := [])
        has_looked_up = asyncio.Event()

        # Left to itself, the work would end last in the first pass, and first in the second.
        async def look_up():
            if len(passes) > 1:
                await asyncio.to_thread(time.sleep, 0.1)
            order.append(await lookup.acall(ctx))
            has_looked_up.set()

        async def do_work():
            if len(passes) == 1:
                await has_looked_up.wait()
            with suppress(ValueError):
                await (ctx.aspend("tokens", 1) if work == "spend" else ctx.acheckpoint("tool", fail))
            order.append(work)

        await asyncio.gather(look_up(), do_work())
        await ctx.await_for("go")
        return order

    run = make_app(both).start(both)
    drain_elsewhere(make_app, both)
    run.signal("go")
    drain_elsewhere(make_app, both)

    assert run.result(timeout=PATIENCE_S) == ["lookup", work]
    assert len(passes) == 2
    agrees_with_its_log(run)


def test_a_checkpoint_that_writes_less_when_it_runs_again_leaves_no_earlier_chunks(make_app):
    drafts = [["Yes", ", your refund"], ["Yes"]]

    @workflow
    def reply(ctx) -> None:
        def write():
            for word in drafts.pop(0):
                ctx.stream().write(word)
            ctx.wait_for("go")

        ctx.checkpoint("reply", write)

    run = make_app(reply).start(reply)
    drain_elsewhere(make_app, reply)
    run.signal("go")
    drain_elsewhere(make_app, reply)

    assert [chunk.value for chunk in run.stream(timeout=PATIENCE_S)] == ["Yes"]
    assert not drafts


def test_a_paused_pass_does_not_finish_a_checkpoint_that_another_pass_has_stored(make_app):
    refunds = []

    @workflow
    def support(ctx) -> None:
        # A pass with so long a record stays alive when its worker stops.
        for number in range(LONG_RECORD):
            ctx.checkpoint(f"turn {number}", lambda: None)
        ctx.checkpoint("refund", lambda: refunds.append(ctx.wait_for("approved")))
        ctx.wait_for("closed")

    app = make_app(support)
    run = app.start(support)
    app.drain()
    run.signal("approved", 40)
    drain_elsewhere(make_app, support)
    run.signal("closed")
    app.drain()

    assert run.status().status == "completed"
    assert refunds == [40]
