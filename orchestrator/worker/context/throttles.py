"""This module implements `ctx.throttle`, which delays a step to keep to a rate that all workers share."""

import asyncio
import time
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial

from orchestrator.clock import steady
from orchestrator.durations import seconds, spacing
from orchestrator.errors import InvalidInput, LeaseLost, OrchestratorError, short_repr
from orchestrator.limits import check_name
from orchestrator.scheduling import limits
from orchestrator.scheduling.limits import RateReservation
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import validating

_CANCEL_CHECK_S = 0.05


class StepThrottles:
    """A `StepThrottles` reserves a time under a shared rate limit, and sleeps until that time.

    Unlike a wait, a throttle keeps the attempt's claim and its worker's slot.
    """

    def __init__(self, calls: StepCalls) -> None:
        self._calls, self._state = calls, calls.state

    def throttle(self, name: str, rate: str | float, cost: float) -> None:
        with closing(self._pauses(name, self._reserve(name, rate, cost))) as pauses:
            for pause_s in pauses:
                time.sleep(pause_s)

    async def athrottle(self, name: str, rate: str | float, cost: float) -> None:
        with closing(self._pauses(name, await asyncio.to_thread(self._reserve, name, rate, cost))) as pauses:
            for pause_s in pauses:
                await asyncio.sleep(pause_s)

    def _reserve(self, name: str, rate: str | float, cost: float) -> RateReservation:
        self._calls.require_no_transaction(name)
        with validating():
            name = check_name(name, "A throttle's name")
            gap_s = spacing(rate, f"In throttle {name!r}, rate")
            if isinstance(cost, bool) or not isinstance(cost, int | float) or not cost > 0:
                raise InvalidInput(
                    f"The cost in throttle {name!r} must be a number above 0, not {short_repr(cost)}."
                )
            span_s = seconds(gap_s * cost, f"The time that this cost takes in throttle {name!r}")
        reservation = self._calls.commit(
            partial(
                limits.reserve_throttle,
                name=name,
                span_s=span_s,
                timeout_us=self._state.claim.task.timeout_us,
            )
        )
        if reservation is None:
            raise TimeoutError(f"The turn in throttle {name!r} would come after this attempt's timeout.")
        return reservation

    def _pauses(self, name: str, reservation: RateReservation) -> Generator[float, None, None]:
        """Yields short pauses until the step's reserved turn under a rate limit has come.

        It gives the turn back if the sleep ends early.
        """
        until, step = steady() + reservation.wait_s, self._state.claim.task.node.name
        try:
            while (left_s := until - steady()) > 0:
                if self._state.cancelled:
                    raise LeaseLost(f"Step {step!r} was told to stop while it waited for throttle {name!r}.")
                yield min(left_s, _CANCEL_CHECK_S)
        except BaseException:
            # The commit goes to another thread, since this one may be the event loop's.
            self._state.services.config.threads.submit(partial(self._release, reservation))
            raise

    def _release(self, reservation: RateReservation) -> None:
        with suppress(OrchestratorError):
            self._state.services.config.engine.commit(
                lambda transaction: limits.release_throttle(transaction, reservation)
            )
