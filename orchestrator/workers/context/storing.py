"""What an attempt stores under a name: checkpoints and transactions, and the events that it emits."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from sqlalchemy import CursorResult
from sqlmodel import Session

from orchestrator.errors import InvalidInput, LeaseLost, LimitExceeded
from orchestrator.events.catalog import EVENT_TYPES
from orchestrator.events.types import Effect, Emission
from orchestrator.limits import MAX_EMITTED, check_name
from orchestrator.rules.commands import Checkpoint
from orchestrator.rules.passes import checkpoints_in
from orchestrator.rules.state import Memo
from orchestrator.saga import callables, notes
from orchestrator.saga.codec import Codec, codec_of, published
from orchestrator.saga.function import Function
from orchestrator.twins import awaitable
from orchestrator.workers.context import flows
from orchestrator.workers.context.calling import Calling
from orchestrator.workers.context.outcomes import checking, hopeless, misuse
from orchestrator.workers.context.record import Call, CutShort
from orchestrator.workers.context.values import decode


class Storing(Calling):
    # The checkpoints that were made after the claim was lost.
    _refused: dict[str, Any] | None = None

    @property
    def checkpoints(self) -> Mapping[str, Any]:
        task, record = self._grant.task, self._record
        found = checkpoints_in(task.of.memos.copy()) if task.of and task.of.memos else {}
        if task.role != "undo":
            # It may now leave out a call whose value it has seen here.
            record.excuse(own := checkpoints_in(record.memos.copy()))
            found |= own
        elif task.of and task.of.refused and task.undoes in task.of.refused:
            found |= task.of.refused[task.undoes]
        return {name: notes.remove(value) for name, value in found.items()}

    def emit(self, type: str, data: Any = None) -> None:
        with checking():
            if check_name(type, "An event's type") in EVENT_TYPES:
                raise InvalidInput(f"{type} is an event of the engine's own. Give yours another type.")
            what = f"The data of event {type!r}"
            stored = published({} if data is None else data, what, self._runner.host.max_value_bytes)
            if not isinstance(stored, dict):
                raise InvalidInput(f"{what} must be a dict or a model, not {data.__class__.__name__}.")
            self._keep([Emission(type=type, data=stored)])

    def checkpoint(self, name: str, fn: Callable[[], Any], type: Any = None) -> Any:
        with self._calling(name, "checkpoint") as call:
            codec = self._codec(name, fn, (), type)
            if call.memo is not None:
                return self._recall(name, call.memo, codec)
            self._check_order(call)
            self._require_leave()
            value = fn()
            if inspect.isawaitable(value):
                getattr(value, "close", int)()
                raise misuse(f"Checkpoint {name!r} has an async function. Use `await ctx.acheckpoint(...)`.")
            return self._store(call, self._command(call, value, codec), codec)

    async def acheckpoint(self, name: str, fn: Callable[[], Any], type: Any = None) -> Any:
        try:
            return await self._see_through(partial(self._acheckpoint, name, fn, type))
        except CutShort as error:
            if not self._record.is_main():
                # Whoever cancelled it then is about to do so again.
                await asyncio.sleep(error.after_s + 1)
            raise

    def transaction(self, name: str, fn: Callable[[Session], Any], type: Any = None) -> Any:
        self._require_effects("transaction")
        if callables.is_async(fn):
            raise misuse(
                f"Transaction {name!r} must have a plain function. `atransaction` runs it in a thread."
            )
        with self._calling(name, "checkpoint") as call:
            codec = self._codec(name, fn, ("session",), type)
            if call.memo is not None:
                return self._recall(name, call.memo, codec)
            self._check_order(call)
            self._require_leave()
            call.in_transaction = True

            def work(session: Session) -> Checkpoint:
                self._take_back_emitted(call)
                value = fn(session)
                # So that a new row has its generated key.
                session.flush()
                only_wrote = isinstance(value, CursorResult) and not value.returns_rows
                return self._command(call, None if only_wrote else value, codec, "write")

            try:
                with self._noting_loss():
                    stored = self._runner.host.engine.shared.commit(self._grant, self.worker, call.name, work)
            except BaseException:
                self._take_back_emitted(call)
                raise
            self._record.stored(call, Memo("checkpoint", stored, attempt=self._grant.attempt))
            return self._decode(name, stored, codec)

    atransaction = awaitable(transaction)

    async def aemit(self, type: str, data: Any = None) -> None:
        self.emit(type, data)

    async def aprogress(self, done: float, total: float | None = None) -> None:
        self.progress(done, total)

    async def _acheckpoint(self, name: str, fn: Callable[[], Any], type: Any) -> Any:
        with self._calling(name, "checkpoint") as call:
            codec = self._codec(name, fn, (), type)
            if call.memo is not None:
                return self._recall(name, call.memo, codec)
            for pause_s in self._catching_up(call):
                await asyncio.sleep(pause_s)
            self._record.check_order(call)
            await asyncio.to_thread(self._require_leave)
            value = fn()
            value = await value if inspect.isawaitable(value) else value
            store = partial(asyncio.to_thread, self._store, call, self._command(call, value, codec), codec)
            return await flows.see_through(store, self._in_flight, lambda: True)

    def _codec(self, name: str, fn: Callable[..., Any], parameters: tuple[str, ...], given: Any) -> Codec:
        what = f"Checkpoint {name!r}"
        with checking():
            if given is not None:
                return codec_of(given, what)
            return Function(fn, parameters, what).codec()

    def _command(self, call: Call, value: Any, codec: Codec, effect: Effect = "value") -> Checkpoint:
        what, limit = f"The value of checkpoint {call.name!r}", self._runner.host.max_value_bytes
        with checking():
            stored = codec.store(value, what, limit)
        return Checkpoint(
            self._grant.task.id, self.fence, call.name, stored, call.emitted, call.trace(), effect
        )

    def _store(self, call: Call, command: Checkpoint, codec: Codec) -> Any:
        try:
            return self._decode(call.name, self._write(call, command).value, codec)
        except LeaseLost:
            # Its effect has happened, and a compensation needs to know.
            vars(self).setdefault("_refused", {})[call.name] = command.value
            raise

    def _recall(self, name: str, memo: Memo, codec: Codec) -> Any:
        self._keep(list(memo.emitted))
        return self._decode(name, memo.value, codec)

    def _decode(self, name: str, stored: Any, codec: Codec) -> Any:
        self._record.named()
        return decode(codec.decode, stored, f"The stored value of checkpoint {name!r}")

    def _take_back_emitted(self, call: Call) -> None:
        """What a transaction emitted before it was rolled back has not happened."""
        if undone := set(map(id, call.emitted)):
            for emitted in (self._emitted, *(each.emitted for each in self._record.scope.outwards())):
                emitted[:] = [each for each in emitted if id(each) not in undone]

    def _keep(self, emitted: list[Emission]) -> None:
        """Also with each checkpoint under way, since a later pass does not call its function again."""
        if len(self._emitted) + len(emitted) > MAX_EMITTED:
            raise hopeless(LimitExceeded(f"A task may emit at most {MAX_EMITTED:,} events."))
        self._emitted += emitted
        for call in self._record.scope.outwards():
            call.emitted += emitted
