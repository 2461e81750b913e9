"""How generated code writes chunks, spends and asks, in graphs and workflows, and its own notes on that.

The notes go to `execution.chunks`, `spendings` and `answers`. For sync code, no `await` here ever suspends.
"""

import asyncio
from math import inf
from types import SimpleNamespace

from orchestrator import BudgetExceeded, LeaseLost
from orchestrator.integrations.recording import spend_usage


def finish(coroutine):
    """Runs a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("A sync function has awaited something.")


class AgentWork:
    """`within` names the checkpoint whose function does the work, and `maker` is what that will return."""

    def __init__(self, world, ctx, execution, *, is_async=False, within="", maker=None):
        self._world, self._ctx, self._execution, self._is_async = world, ctx, execution, is_async
        self._within, self._maker = within, maker
        # A workflow's own function must do the same in every pass.
        self._is_free = bool(within) or not hasattr(execution, "input")

    async def stream(self, work):
        """As a model's answer may, the chunks can differ from those of another pass, or only end sooner."""
        world, ctx = self._world, self._ctx
        varies, writer = work["varies"] if self._is_free else None, ctx.stream(work["stream"])
        count = world.random.randint(0, work["count"]) if varies == "length" else work["count"]
        for number in range(count):
            value = {"key": self._execution.key, "within": self._within, "at": f"{work['name']} {number}"}
            if varies == "text" and number:
                value["by"] = ctx.fence
            note = self._note(work, value=value, stream=work["stream"], maker=self._maker)
            self._execution.chunks.append(note)
            writer.write(value)
            await self.pause(work["pause"])

    async def spend(self, work):
        """`outcome` stays None if the call ends in any other way than these two."""
        for number in range(work["times"]):
            note = self._note(work, number=number, amount=work["amount"], upfront=work["upfront"])
            note.is_usage, note.is_refused, note.outcome, note.last_fence = False, False, None, None
            self._execution.spendings.append(note)
            is_over = True
            try:
                await self._call("spend", "tokens", work["amount"], upfront=work["upfront"])
                note.outcome = "paid"
            except BudgetExceeded:
                note.outcome = "exceeded"
                raise
            except LeaseLost:
                note.is_refused = True
                raise
            except asyncio.CancelledError:
                # Its thread may go on.
                is_over = False
                raise
            finally:
                note.ended, note.last_fence = self._world.disk.position if is_over else inf, self._ctx.fence
        return "paid"

    async def usage(self, work):
        """As an agent framework's integration reports a model's tokens, without waiting for a commit."""
        note = self._note(work, number=0, amount=work["amount"], upfront=False, is_usage=True, outcome=None)
        note.last_fence = note.fence
        self._execution.spendings.append(note)
        spend_usage(self._ctx, work["amount"], 0)

    async def ask(self, work):
        subject = {"key": self._execution.key, "at": work["name"]}
        options = {"type": str, "approvers": work["approvers"], "timeout": work["timeout"]}
        answer = await self._call("ask", f"May {work['name']} go on?", subject=subject, **options)
        self._execution.answers.append(self._note(work, subject=subject, value=answer.value, by=answer.by))
        return answer.value

    async def pause(self, seconds):
        faults = self._world.faults
        seconds = seconds if faults.are_on else min(seconds, 0.01)
        if seconds and not self._is_async:
            faults.linger("in a step", seconds)
        elif seconds and self._is_free:
            await asyncio.sleep(faults.strike_or_delay("in a step", seconds))

    def _note(self, work, **known):
        began, fence = self._world.disk.position, self._ctx.fence
        return SimpleNamespace(work=work, within=self._within, fence=fence, began=began, ended=inf, **known)

    async def _call(self, method, *arguments, **options):
        if self._is_async:
            return await getattr(self._ctx, f"a{method}")(*arguments, **options)
        return getattr(self._ctx, method)(*arguments, **options)
