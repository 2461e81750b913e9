"""Notices that a caller has gone."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from starlette.types import Receive

T = TypeVar("T")

_DEAF_S = 0.05


async def while_connected(receive: Receive, work: Awaitable[T]) -> T | None:
    """`work` is cancelled if the caller hangs up."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    tasks: list[asyncio.Future[Any]] = [working]
    try:
        # Most work is done before it is worth listening.
        await asyncio.wait(tasks, timeout=_DEAF_S)
        if not working.done():
            tasks.append(asyncio.ensure_future(hang_up()))
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        for task in tasks:
            task.cancel()
