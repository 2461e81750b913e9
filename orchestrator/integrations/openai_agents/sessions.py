"""This module records the reads and writes of a `Session`, so that a replay sees the history as it was."""

from inspect import signature
from typing import Any
from weakref import WeakKeyDictionary

from agents import SQLiteSession
from pydantic_core import to_jsonable_python

from orchestrator.integrations.openai_agents.agent_runs import AgentRun
from orchestrator.worker.context.context import AttemptContext

# The items that each pass has read from a session or added to it. A read stores only what goes beyond these.
_KNOWN: WeakKeyDictionary[AttemptContext, dict[tuple[str, str], list[Any]]] = WeakKeyDictionary()


class RecordedSession:
    """A `RecordedSession` stands for a `Session` in one call of `Runner`."""

    def __init__(self, run: AgentRun, session: Any) -> None:
        self._run, self._session = run, session
        self.session_settings = getattr(session, "session_settings", None)
        self._known = _KNOWN.setdefault(run.ctx, {})
        # A replay skips the inside of a checkpoint, so what is learnt in there counts only in there.
        self._key = run.ctx._record.current.name, getattr(session, "__dict__", {}).get("session_id", "")
        if hasattr(session, "run_compaction"):
            self.run_compaction = self._run_compaction

    @property
    def session_id(self) -> Any:
        return self._session.session_id

    async def get_items(self, limit: int | None = None, *, wrapper: Any = None) -> list[Any]:
        known = self._known.get(self._key, [])

        async def read() -> Any:
            items = await self._call("get_items", wrapper, **({} if limit is None else {"limit": limit}))
            same = (index for index, pair in enumerate(zip(known, items, strict=False)) if pair[0] != pair[1])
            kept = next(same, min(len(known), len(items)))
            return {"kept": kept, "new": items[kept:]}

        stored = await self._run.record("session read", self._run.position, read)
        items = known[: stored["kept"]] + stored["new"]
        if limit is None:
            self._known[self._key] = items
        return list(to_jsonable_python(items))

    async def add_items(self, items: list[Any], *, wrapper: Any = None) -> None:
        known, new, is_replayed = self._known.get(self._key, []), to_jsonable_python(items), True

        async def add() -> None:
            nonlocal is_replayed
            is_replayed = False
            # An earlier attempt may have died after its write.
            if self._run.ctx.attempt == 1 or not new or await self._call("get_items", wrapper) != known + new:
                await self._call("add_items", wrapper, items)

        await self._run.record("session write", self._run.position, add)
        self._known[self._key] = known + new
        if is_replayed and self._is_in_memory() and await self._call("get_items", wrapper) == known:
            # The session was made by this pass or this process, and lacks what the earlier ones wrote.
            await self._call("add_items", wrapper, items)

    async def pop_item(self, *, wrapper: Any = None) -> Any:
        return await self._record("pop_item", wrapper)

    async def clear_session(self, *, wrapper: Any = None) -> None:
        await self._record("clear_session", wrapper)

    async def _run_compaction(self, args: Any = None, *, wrapper: Any = None) -> None:
        await self._record("run_compaction", wrapper, args)

    async def _record(self, method: str, wrapper: Any, *args: Any) -> Any:
        run = self._run
        return await run.record(f"session {method}", run.position, lambda: self._call(method, wrapper, *args))

    async def _call(self, name: str, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        method = getattr(self._session, name)
        if wrapper is not None and "wrapper" in signature(method).parameters:
            kwargs["wrapper"] = wrapper
        return to_jsonable_python(await method(*args, **kwargs))

    def _is_in_memory(self) -> bool:
        return isinstance(self._session, SQLiteSession) and str(self._session.db_path) == ":memory:"
