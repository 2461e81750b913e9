"""An attempt's waits for its turn under a shared rate. They keep its claim and its slot."""

import asyncio
import time
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial

from orchestrator.clock import steady
from orchestrator.durations import seconds, spacing
from orchestrator.engine import throttling
from orchestrator.engine.throttling import Turn
from orchestrator.errors import InvalidInput, LeaseLost, OrchestratorError, shown
from orchestrator.limits import check_name
from orchestrator.workers.context.outcomes import checking
from orchestrator.workers.context.storing import Storing

_NOTICE_CANCEL_S = 0.05


class Throttling(Storing):
    def throttle(self, name: str, rate: str | float, cost: float = 1) -> None:
        with closing(self._pauses(name, self._book(name, rate, cost))) as pauses:
            for pause_s in pauses:
                time.sleep(pause_s)

    async def athrottle(self, name: str, rate: str | float, cost: float = 1) -> None:
        with closing(self._pauses(name, await asyncio.to_thread(self._book, name, rate, cost))) as pauses:
            for pause_s in pauses:
                await asyncio.sleep(pause_s)

    def _book(self, name: str, rate: str | float, cost: float) -> Turn:
        self._refuse_in_transaction(name)
        with checking():
            name = check_name(name, "A throttle's name")
            gap_s = spacing(rate, f"In throttle {name!r}, rate")
            if isinstance(cost, bool) or not isinstance(cost, int | float) or not cost > 0:
                raise InvalidInput(
                    f"The cost in throttle {name!r} must be a number above 0, not {shown(cost)}."
                )
            span_s = seconds(gap_s * cost, f"The time that this cost takes in throttle {name!r}")
        turn = self._commit(
            partial(throttling.book, name=name, span_s=span_s, timeout_us=self._grant.task.timeout_us)
        )
        if turn is None:
            raise TimeoutError(f"The turn in throttle {name!r} would come after this attempt's timeout.")
        return turn

    def _pauses(self, name: str, turn: Turn) -> Generator[float, None, None]:
        until = steady() + turn.wait_s
        try:
            while (left_s := until - steady()) > 0:
                if self.cancelled:
                    raise LeaseLost(
                        f"Step {self.step!r} was told to stop while it waited for throttle {name!r}."
                    )
                yield min(left_s, _NOTICE_CANCEL_S)
        except BaseException:
            # In another thread, since this may be the event loop's.
            self._runner.host.threads.submit(partial(self._give_back, turn))
            raise

    def _give_back(self, turn: Turn) -> None:
        with suppress(OrchestratorError):
            self._runner.host.engine.commit(partial(throttling.give_back, turn=turn))
