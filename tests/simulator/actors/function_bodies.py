"""Runs the body of a generated workflow, handler or step, and notes what it does and is given.

One interpreter serves sync and async functions. For a sync function, none of its `await`s ever suspends.

`seen` has the answers that a flow has had so far, by operation. It is an argument of each call and the
function's result, so the log shows on which answers the function has acted.
"""

import asyncio
from contextlib import contextmanager
from functools import partial
from math import inf
from types import SimpleNamespace
from zlib import crc32

from orchestrator import BudgetExceeded, Refused, RunFailed, StepFailed
from tests.simulator.actors.agent_work import AgentWork, finish
from tests.simulator.actors.context_calls import DECISION_TIMEOUT_S, VOTERS

DELAY_S = 0.3


class Declined(Exception):
    """A function's own error."""


class Garbled(Exception):
    """The error of a checkpoint's function, which another try may not meet."""


FORESEEN = (StepFailed, RunFailed, TimeoutError, Refused, BudgetExceeded, Declined, Garbled)


class Pass:
    """`execution.operations` gets a note for each operation begun, with the log's position on either side."""

    def __init__(self, world, code, ctx, execution, *, is_async):
        self._world, self._code, self._ctx, self._execution = world, code, ctx, execution
        self._is_async = is_async
        self._work = partial(AgentWork, world, ctx, execution, is_async=is_async)

    async def run(self, body, seen, scopes=()):
        for operation in body:
            try:
                with self._noting(operation, scopes) as note:
                    answer = await getattr(self, f"_{operation['op']}")(operation, seen, note)
            except FORESEEN as error:
                if operation["op"] == "raise" or not operation["caught"]:
                    raise
                answer = type(error).__name__
            if answer is not None:
                seen[operation["name"]] = answer

    @contextmanager
    def _noting(self, operation, scopes, *, is_started=False):
        world, execution = self._world, self._execution
        note = SimpleNamespace(operation=operation, scopes=scopes, began=world.disk.position, ended=inf)
        note.error, note.is_started = None, is_started
        execution.operations.append(note)
        execution.waits += 1
        try:
            yield note
            note.ended, note.last_fence = world.disk.position, self._ctx.fence
        except FORESEEN as error:
            note.error, note.ended = type(error).__name__, world.disk.position
            note.was_cancelled, note.last_fence = self._ctx.cancelled, self._ctx.fence
            raise
        finally:
            execution.waits -= 1

    async def _use(self, method, *arguments, of=None, **options):
        """Calls a method of `ctx`, or its async form."""
        owner = self._ctx if of is None else of
        if self._is_async:
            return await getattr(owner, f"a{method}")(*arguments, **options)
        return getattr(owner, method)(*arguments, **options)

    async def _call(self, operation, seen, note):
        step, arguments = self._code.steps[operation["step"]], (self._ctx, operation["name"], dict(seen))
        result = await step.acall(*arguments) if self._is_async else step(*arguments)
        return "skipped" if result is None else result

    async def _differ(self, operation, seen, note):
        """Code that takes one of two ways by chance, which a function must not do."""
        way = int(self._world.faults.are_on and self._world.chance(0.5))
        self._execution.ways.add((operation["name"], way))
        seen[f"way of {operation['name']}"] = way
        return await self._call(operation, seen, note)

    async def _start(self, operation, seen, note):
        how, timeout, handles = operation["how"], operation["timeout"], []
        for member in operation["members"]:
            with self._noting(member, note.scopes, is_started=True):
                if member["op"] == "children":
                    handles.append(await self._spawn(member))
                else:
                    step = self._code.steps[member["step"]]
                    handles.append(step.start(self._ctx, member["name"], dict(seen)))
        if how == "gather":
            return [_brief(each) for each in await self._use("gather", handles, timeout)]
        if how == "first":
            return [_brief(await self._use("first", handles, timeout))]
        if how == "select":
            chosen = await self._use("select", *operation["signals"], *handles, timeout=timeout)
            if isinstance(chosen.source, str):
                return {"signal": chosen.source, "payload": chosen.value}
            winner = operation["members"][handles.index(chosen.source)]["name"]
            return {"winner": winner, "value": "failed" if chosen.failed else _brief(chosen.value)}
        return None

    async def _scope(self, operation, seen, note):
        async with self._ctx.scope() if self._is_async else _AsAsync(self._ctx.scope()):
            await self.run(operation["body"], seen, (*note.scopes, operation["name"]))

    async def _branches(self, operation, seen, note):
        """The answer is the order in which the branches end, apart from those that are cancelled."""
        order, views = [], [dict(seen) for _ in operation["bodies"]]

        async def branch(name, number):
            try:
                await self.run(operation["bodies"][number], views[number], note.scopes)
            except FORESEEN:
                order.append(number)
                raise
            order.append(number)

        branches = [branch(operation["name"], number) for number in range(len(views))]
        if operation["how"] == "gather":
            errors = await asyncio.gather(*branches, return_exceptions=True)
        elif operation["how"] == "group":
            errors = await _in_a_group(branches)
        else:
            errors = await _raced(branches)
        for error in filter(None, errors):
            raise error
        for view in views:
            seen |= view
        return order

    async def _raise(self, operation, seen, note):
        """By its answers, so that every pass does the same."""
        if crc32(repr((operation["name"], self._ctx.run_id, seen)).encode()) % 100 < 100 * operation["share"]:
            raise Declined(operation["name"])

    async def _commit(self, operation, seen, note):
        if self._execution.may_commit:
            await self._use("commit")

    async def _sleep(self, operation, seen, note):
        await self._use("sleep", operation["seconds"])

    async def _signal(self, operation, seen, note):
        payload = await self._use("wait_for", operation["signal"], operation["timeout"])
        return {"signal": operation["signal"], "payload": payload}

    async def _read(self, operation, seen, note):
        """A read counts only once something is stored after it, and the next answer may come before that."""
        value = str(getattr(self._ctx, operation["of"])())
        await self._use("sleep", 0)
        return value

    async def _checkpoint(self, operation, seen, note):
        world, name = self._world, operation["name"]

        async def make():
            value = f"made by {self._ctx.fence}"
            work = self._work(within=name, maker=value)
            for each in operation["inside"]:
                await getattr(work, each["kind"])(each)
            await work.pause(operation["takes"])
            if operation["flaky"] and world.faults.are_on and world.chance(0.5):
                raise Garbled(name)
            return value

        return await self._use("checkpoint", name, make if self._is_async else lambda: finish(make()))

    async def _stream(self, operation, seen, note):
        await self._work().stream(operation)

    async def _spend(self, operation, seen, note):
        return await self._work().spend(operation)

    async def _ask(self, operation, seen, note):
        return await self._work().ask(operation)

    async def _consensus(self, operation, seen, note):
        """Unless its members agree in time, it escalates."""
        name = f"{self._ctx.idempotency_key} consensus {operation['name']}"
        options = {
            "members": VOTERS,
            "proposal": "yes",
            "authorities": ["boss"],
            "timeout": DECISION_TIMEOUT_S,
        }
        await self._use("consensus", name, of=self._ctx.decisions, **options)
        return (await self._use("decision", name, operation["timeout"])).choice

    async def _labels(self, operation, seen, note):
        await self._use("set_labels", stage=operation["name"], answers=len(seen))

    async def _publish(self, operation, seen, note):
        await self._use("publish", "stage", {"at": operation["name"], "seen": dict(seen)})

    async def _children(self, operation, seen, note):
        child = await self._spawn(operation)
        return _brief((await self._use("gather", [child]))[0]) if operation["how"] == "call" else None

    async def _spawn(self, operation):
        options = {"detach": operation["how"] == "detach", "budget": self._world.budget_of(operation["saga"])}
        return await self._use("spawn", operation["name"], operation["saga"], 0, **options)

    async def _entity(self, operation, seen, note):
        """The input says which task asks, and with which operation."""
        till, how = self._ctx.entity(self._code.till, operation["key"]), operation["how"]
        arguments = operation["handler"], f"{self._ctx.idempotency_key} {operation['name']}"
        if how == "state":
            state = await self._use("state", of=till)
            await self._use("sleep", 0)
            return state.get("calls", [])
        if how == "call":
            return _brief(await self._use("call", *arguments, of=till, timeout=operation["timeout"]))
        return (await self._use("send", *arguments, of=till, delay=DELAY_S if how == "delayed" else None)).id


def _brief(result):
    """A workflow's result holds all its answers, which would make its caller's grow without end."""
    return "skipped" if result is None else result["by"] if isinstance(result, dict) else result


class _AsAsync:
    def __init__(self, manager):
        self._manager = manager

    async def __aenter__(self):
        self._manager.__enter__()

    async def __aexit__(self, *error):
        return self._manager.__exit__(*error)


async def _in_a_group(branches):
    try:
        async with asyncio.TaskGroup() as group:
            for each in branches:
                group.create_task(each)
    except ExceptionGroup as errors:
        return errors.exceptions
    return []


async def _raced(branches):
    """The first to end cancels the others."""
    tasks = [asyncio.create_task(each) for each in branches]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    return [each for each in ends if not isinstance(each, asyncio.CancelledError)]
