"""This module implements `ctx.spend`, and spends the usage that a checkpoint's function has reported."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from orchestrator.engine.transaction import Transaction
from orchestrator.events.types import Amounts, Overrun
from orchestrator.limits import check_amounts
from orchestrator.rules.budgets import Spend
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.rules.state import RecordedSpending
from orchestrator.scheduling import spending
from orchestrator.worker.context.call_record import Call
from orchestrator.worker.context.calls import StepCalls
from orchestrator.worker.context.control_flow_exceptions import validating


class StepSpending:
    """A `StepSpending` counts what one pass of a function spends, apart from what `earlier` ones did."""

    def __init__(self, calls: StepCalls, earlier: Mapping[str, RecordedSpending]) -> None:
        self._calls, self._state, self._earlier = calls, calls.state, earlier
        # How often the pass has spent the same amounts at the same place.
        self._repeats: Counter[str] = Counter()
        self._lock = threading.Lock()

    def spend(self, name: str, amount: object, *, upfront: bool) -> None:
        calls = self._calls
        with validating():
            amounts = check_amounts({name if isinstance(name, str) else None: amount}, "The amount")
        call = calls.record.current
        # Inside a checkpoint, the work is paid for even if the function has begun to wait meanwhile.
        if call.outer is None or upfront:
            calls.require_pass_active("spend")
        calls.require_no_transaction("spend")
        command = self._command(call, amounts, upfront=bool(upfront))
        calls.note_name(f"spend {command.key}")
        if (earlier := self._earlier.get(command.key)) is not None:
            overrun = earlier.overrun
        else:
            with validating():
                overrun = calls.commit(partial(self.write, command=command))
        if overrun is not None:
            raise spending.exceeded(overrun)

    def require_left(self, names: Sequence[str]) -> None:
        """Raises `BudgetExceeded` if a budget has nothing left under one of these names."""
        claim = self._state.claim
        check = partial(spending.used_up, stream_id=claim.stream, task=claim.task.id, names=names)
        if (overrun := self._calls.commit(check)) is not None:
            raise spending.exceeded(overrun)

    def usage_of(self, call: Call) -> Spend:
        """Takes the usage that a checkpoint's function has reported, as the command that spends it."""
        usage, call.usage = call.usage or {}, None
        return self._command(call, usage)

    def send_usage(self, call: Call) -> None:
        """Has the worker spend the usage of a checkpoint that has failed, before the task's next commit."""
        self._calls.suspension.send_now([self.usage_of(call)])

    def write(self, transaction: Transaction, command: Spend) -> Overrun | None:
        """Spends inside a transaction, and returns the budget that this exceeds, if any."""
        # A function that was waiting without a claim has got a new one since it made the command.
        claim = self._state.claim
        command.fence = claim.fence
        return spending.spend(transaction, claim.stream, command, self._state.services.worker_name)

    def _command(self, call: Call, amounts: Amounts, *, upfront: bool = False) -> Spend:
        # A replay skips the tries of a checkpoint that have failed, so each try numbers its own spending.
        tries = [self._calls.record.errors.next_key(each.name) for each in call.outwards() if each.outer]
        stem, claim = digest(tries, amounts, upfront)[:12], self._state.claim
        with self._lock:
            self._repeats[stem] += 1
            key = f"{stem} {self._repeats[stem]}"
        is_replayed = self._state.is_workflow and call.outer is None
        return Spend(claim.task.id, claim.fence, key, amounts, call.name, upfront, is_replayed=is_replayed)
