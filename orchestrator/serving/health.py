"""Finds out whether the database can be used, within a time that a load balancer will wait."""

import asyncio
from concurrent.futures import Future, ThreadPoolExecutor

from orchestrator.deadlines import Timeout
from orchestrator.errors import StoreError
from orchestrator.store.database import Database

_ANSWER_S = 3.0
_LONGEST_S = 4.0


class Health:
    """Is for one event loop. Those who ask while a check is under way share it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._thread = ThreadPoolExecutor(1, "orchestrator-health")
        self._checking: Future[None] | None = None

    async def check(self) -> None:
        """Raises an error that says what is wrong."""
        if self._checking is None or self._checking.done():
            self._checking = self._thread.submit(self._check)
        checking = self._checking
        await asyncio.wait([waiter := asyncio.wrap_future(checking)], timeout=_LONGEST_S)
        waiter.add_done_callback(lambda done: done.cancelled() or done.exception())
        if not checking.done():
            raise StoreError(f"The database {self._database.name} has not answered for {_LONGEST_S:.0f} s.")
        checking.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _check(self) -> None:
        with Timeout(_ANSWER_S).applied():
            self._database.check_health()
