"""This module lets a sync workflow or step wait for a coroutine, which runs on the worker's event loop."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from orchestrator.worker.context.context import AttemptContext

T = TypeVar("T")


def run_on_worker_loop(ctx: AttemptContext, work: Awaitable[T]) -> T:
    """Returns the result of `work`, which stands for the calling function until it ends.

    A new loop would not do. The SDK shares one HTTP client, whose connections are bound to their first loop.
    """
    state = ctx._state
    is_main, main_flow = ctx._record.is_main_flow(), state.main_flow

    async def outcome() -> tuple[Any, BaseException | None]:
        if is_main:
            state.main_flow = asyncio.current_task()
        try:
            return await work, None
        except BaseException as error:
            return None, error
        finally:
            await ctx._activity.wait_for_cancelled()
            while state.in_flight and is_main:
                await asyncio.wait(state.in_flight)
            state.main_flow = main_flow

    value, error = state.services.loop.submit(outcome()).result()
    if error is not None:
        raise error
    result: T = value
    return result
