"""This module records the chat model calls of a durable graph, streams their text and spends their usage.

LangChain asks its global cache before each request, and gives it the answer afterwards. So a checkpoint
begins at the first of those moments, and stays open until the second, in a greenlet or an asyncio task. A
callback handler supplies what the cache is not told: which run a call belongs to, its tokens and its error.
"""

import asyncio
import json
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from itertools import count
from typing import Any
from uuid import UUID

from greenlet import getcurrent, greenlet
from langchain_core.caches import BaseCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import IncompleteStreamError
from langchain_core.globals import get_llm_cache, set_llm_cache
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, Generation, LLMResult
from langchain_core.runnables import RunnableConfig
from langgraph.constants import TAG_NOSTREAM
from langgraph.errors import GraphInterrupt

from orchestrator.integrations.langgraph import answers, failures
from orchestrator.integrations.langgraph.node_calls import (
    Invocation,
    ModelAnswer,
    NodeTask,
    aonce,
    current_entry,
    once,
)
from orchestrator.integrations.langgraph.options import DEFAULT_STREAM
from orchestrator.integrations.langgraph.texts import SEPARATOR
from orchestrator.integrations.langgraph.values import decode, encode
from orchestrator.integrations.recording import (
    arecord,
    arequire_budget,
    name_of_call,
    record,
    require_budget,
    running_context,
    spend_usage,
)
from orchestrator.rules.seeds_and_hashes import digest

Answer = Sequence[Generation]

# The parts of a message that the model reads. The others, such as the usage, may differ in a replay.
_PROMPT_FIELDS = "type", "content", "name", "tool_calls", "tool_call_id"
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

_begun: "ContextVar[tuple[ModelCall, ...]]" = ContextVar("langgraph_model_calls", default=())
_recording: "ContextVar[ModelCall | None]" = ContextVar("langgraph_model_call", default=None)
_installing = threading.Lock()


class ModelCall:
    """A `ModelCall` is one request to a chat model, from its start to its answer or its error.

    A call that never asks the cache, as `model.stream` does not, is recorded only as a part of its node.
    """

    def __init__(
        self,
        invocation: Invocation,
        model: str,
        prompt: list[BaseMessage],
        stream: str | None,
        *,
        marks_end: bool,
    ) -> None:
        self.ctx, self._label, self._prompt, self._stream = invocation.ctx, f"model {model}", prompt, stream
        self._entry, self._texts, self._marks_end = current_entry(), invocation.current_texts(), marks_end
        self._is_repeat = self._entry is not None and self._entry.is_repeat
        # The text of each chunk that the model has streamed so far.
        self._pieces: list[str] = []
        # The call has yet to ask the cache, and may still do so.
        self.is_new = True
        self._is_recorded = self._has_streamed = False
        self._answer_name = ""
        # The context variables inside the checkpoint, to which the chunks must belong.
        self._inside: Context | None = None
        self._greenlet: greenlet | None = None
        self._task: asyncio.Task[Any] | None = None
        self._outcome: asyncio.Future[tuple[Answer, bool]] | None = None

    def look_up(self, prompt: str, settings: str) -> Answer | None:
        """Returns the recorded answer, or else begins the checkpoint and returns None."""
        identity, caller = self._identify(prompt, settings), getcurrent()

        def request() -> Any:
            require_budget(self.ctx)
            with self._requesting():
                answer, is_paid = caller.switch(None)
                self._require_end(answer)
            return self._stored(answer, is_paid)

        recorder = partial(record, self.ctx, self._label, identity)
        self._greenlet = greenlet(partial(once, identity, request, recorder))
        self._greenlet.gr_context = copy_context()
        stored = self._greenlet.switch()
        return None if stored is None else self._answered(stored)

    async def alook_up(self, prompt: str, settings: str) -> Answer | None:
        """The async counterpart of `look_up`."""
        identity, loop = self._identify(prompt, settings), asyncio.get_running_loop()
        has_begun, outcome = loop.create_future(), loop.create_future()

        async def request() -> Any:
            await arequire_budget(self.ctx)
            with self._requesting():
                self._outcome = outcome
                has_begun.set_result(None)
                answer, is_paid = await outcome
                self._require_end(answer)
            return self._stored(answer, is_paid)

        recorder = partial(arecord, self.ctx, self._label, identity)
        self._task = task = asyncio.create_task(aonce(identity, request, recorder))
        # The model's caller gets the same error from the model.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        if self._entry is not None:
            self._entry.model_calls.add(task)
        try:
            await asyncio.wait([task, has_begun], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            task.cancel()
            raise
        return self._answered(task.result()) if task.done() else None

    def finish(self, answer: Answer, *, is_paid: bool) -> None:
        """Stores the answer, and so ends the checkpoint."""
        assert self._greenlet is not None
        self._answered(self._greenlet.switch((answer, is_paid)))

    async def afinish(self, answer: Answer, *, is_paid: bool) -> None:
        assert self._outcome is not None and self._task is not None
        if not self._outcome.done():
            self._outcome.set_result((answer, is_paid))
        self._answered(await asyncio.shield(self._task))

    def on_token(self, text: str) -> None:
        self.is_new = False
        self._pieces.append(text)
        if self._inside is None:
            self._write(text)
        else:
            self._inside.run(self._write, text)

    def on_end(self, answer: Answer) -> None:
        self.is_new = False
        if not self._is_recorded:
            self._report(answer, is_paid=True)
            self._require_end(answer)

    def on_error(self, error: BaseException) -> None:
        self.is_new = False
        if self._greenlet:
            failures.mark_as_models(error)
            # The error goes on to the model's caller by itself.
            with suppress(BaseException):
                self._greenlet.throw(error)
        elif self._outcome is not None and not self._outcome.done():
            failures.mark_as_models(error)
            if isinstance(error, Exception):
                self._outcome.set_exception(error)
            else:
                self._outcome.cancel()
        elif not self._is_recorded and isinstance(error, Exception):
            failures.mark_as_models(error)
            self._spend_failure(error)

    def _identify(self, prompt: str, settings: str) -> str:
        """Returns the call's identity, which changes each time that its node has found the answer useless."""
        self.is_new, self._is_recorded = False, True
        messages = [each.get("kwargs", each) for each in json.loads(prompt)]
        asked = digest(
            [[message.get(name) or None for name in _PROMPT_FIELDS] for message in messages],
            _MEMORY_ADDRESS.sub("", settings),
        )
        if self._entry is None:
            return asked
        for number in count():
            self._answer_name = f"useless answer {digest(self._entry.task.key, asked, number)[:16]}"
            if (mark := self.ctx._record.stored_calls.get(self._answer_name)) is None:
                break
            self.ctx._record.make_optional([self._answer_name, mark.value])
        return self._answer_name

    @contextmanager
    def _requesting(self) -> Iterator[None]:
        self._inside = copy_context()
        try:
            yield
        except Exception as error:
            self._spend_failure(error)
            self._texts.remove(name_of_call(self.ctx))
            raise

    def _stored(self, answer: Answer, is_paid: bool) -> Any:
        self._report(answer, is_paid=is_paid)
        messages = encode(_messages_in(answer), f"The answer of {self._label}")
        return {"messages": messages, "call": name_of_call(self.ctx)}

    def _answered(self, stored: Any) -> Answer:
        if self._entry is not None:
            self._entry.latest_answer = ModelAnswer(self._answer_name, stored["call"], self._stream)
        messages = decode(stored["messages"])
        if self._stream is not None and messages and messages[0].text:
            self._texts.add(stored["call"], self._stream)
        return [ChatGeneration(message=message) for message in messages]

    def _require_end(self, answer: Answer) -> None:
        """Raises if the answer's stream has ended early, though without an error."""
        messages = _messages_in(answer)
        if self._marks_end and self._pieces and messages and not answers.has_end(messages[0]):
            raise IncompleteStreamError(
                f"The answer of {self._label} broke off, since its stream ended without a finish reason. If "
                "the provider never sends one, give the model require_finish_signal=False.",
                raw_message=messages[0],
            )

    def _report(self, answer: Answer, *, is_paid: bool) -> None:
        messages = _messages_in(answer)
        if messages and not self._has_streamed:
            self._write(messages[0].text)
        if is_paid:
            self._spend(messages)

    def _spend_failure(self, error: Exception) -> None:
        """Spends a request that has failed, if the model had begun to answer."""
        if self._pieces or answers.is_about_answer(error):
            self._spend([getattr(error, "raw_message", None) or AIMessage("".join(self._pieces))])

    def _spend(self, answer: list[BaseMessage]) -> None:
        # An edge that calls `model.stream` is inside no checkpoint that could store the usage.
        if name_of_call(self.ctx) and not self._is_repeat:
            spend_usage(self.ctx, *answers.usage_of(self._prompt, answer))

    def _write(self, text: str) -> None:
        if text and self._stream is not None and not self._is_repeat:
            if not self._has_streamed and self._texts.add(name_of_call(self.ctx), self._stream):
                text = SEPARATOR + text
            self._has_streamed = True
            self.ctx.stream(self._stream).write(str(text))


class ModelWatcher(BaseCallbackHandler):
    """A `ModelWatcher` is the callback handler that follows the model calls of one invocation of a graph.

    It also notes the nodes whose interrupts come from a graph that they have called.
    """

    run_inline = raise_error = True

    def __init__(self, invocation: Invocation, stream: str | None) -> None:
        self._invocation, self._stream = invocation, stream
        # For each running tool and all that it has called, the streams that get none of their text.
        self._closed_streams: dict[UUID | None, set[str | None]] = {}
        self._calls: dict[UUID, ModelCall] = {}
        # The running parts of the graphs that nodes have called, each with the calling node's task.
        self._inside_nodes: dict[UUID, NodeTask] = {}
        with _installing:
            if not isinstance(cache := get_llm_cache(), _RecordingCache):
                set_llm_cache(_RecordingCache(cache))

    def on_tool_start(
        self, *args: Any, run_id: UUID, parent_run_id: UUID | None = None, **kwargs: Any
    ) -> None:
        closed = self._closed_streams.get(parent_run_id, {DEFAULT_STREAM})
        self._closed_streams[run_id] = closed | {self._current_stream()}

    def on_retriever_start(
        self, *args: Any, run_id: UUID, parent_run_id: UUID | None = None, **kwargs: Any
    ) -> None:
        self._inherit(run_id, parent_run_id)

    def on_chain_start(
        self,
        *args: Any,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._inherit(run_id, parent_run_id)
        entry, namespace = current_entry(), (metadata or {}).get("langgraph_checkpoint_ns")
        if entry is not None and namespace not in (None, entry.namespace):
            self._inside_nodes[run_id] = entry.task

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **kwargs: Any) -> None:
        self._inside_nodes.pop(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if (task := self._inside_nodes.pop(run_id, None)) and isinstance(error, GraphInterrupt):
            task.has_stopped_in_subgraph = True

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        parent_run_id: UUID | None = None,
        tags: list[str] | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if running_context() is not self._invocation.ctx:
            return
        serialized, metadata, stream = serialized or {}, metadata or {}, self._current_stream()
        if TAG_NOSTREAM in (tags or ()) or stream in self._closed_streams.get(parent_run_id, ()):
            stream = None
        model = str(metadata.get("ls_model_name") or serialized.get("name"))
        marks_end = answers.marks_ends(serialized, metadata)
        self._calls[run_id] = call = ModelCall(
            self._invocation, model, messages[0], stream, marks_end=marks_end
        )
        _begun.set((*(each for each in _begun.get() if each.is_new), call))

    def on_llm_new_token(self, token: Any, *, run_id: UUID, chunk: Any = None, **kwargs: Any) -> None:
        if (call := self._calls.get(run_id)) is not None:
            call.on_token(chunk.text if chunk is not None else token if isinstance(token, str) else "")

    def on_stream_event(self, event: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if (call := self._calls.get(run_id)) is not None:
            call.on_token("")

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        if (call := self._calls.pop(run_id, None)) is not None:
            call.on_end(response.generations[0] if response.generations else ())

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if (call := self._calls.pop(run_id, None)) is not None:
            call.on_error(error)

    def _current_stream(self) -> str | None:
        return self._stream if (entry := current_entry()) is None else entry.stream

    def _inherit(self, run_id: UUID, parent_run_id: UUID | None) -> None:
        if closed := self._closed_streams.get(parent_run_id):
            self._closed_streams[run_id] = closed


class _RecordingCache(BaseCache):
    """This cache answers a durable graph from its run's record, and passes all else to the earlier cache."""

    def __init__(self, replaced: BaseCache | None) -> None:
        self._replaced = replaced

    def lookup(self, prompt: str, llm_string: str) -> Answer | None:
        if (call := _take_call()) and (answer := call.look_up(prompt, llm_string)) is not None:
            return answer
        cached = self._replaced.lookup(prompt, llm_string) if self._replaced is not None else None
        if call and cached is not None:
            call.finish(cached, is_paid=False)
        return cached

    def update(self, prompt: str, llm_string: str, return_val: Answer) -> None:
        if call := _recording.get():
            _recording.set(None)
            call.finish(return_val, is_paid=True)
        if self._replaced is not None:
            self._replaced.update(prompt, llm_string, return_val)

    def clear(self, **kwargs: Any) -> None:
        if self._replaced is not None:
            self._replaced.clear(**kwargs)

    async def alookup(self, prompt: str, llm_string: str) -> Answer | None:
        if (call := _take_call()) and (answer := await call.alook_up(prompt, llm_string)) is not None:
            return answer
        cached = await self._replaced.alookup(prompt, llm_string) if self._replaced is not None else None
        if call and cached is not None:
            await call.afinish(cached, is_paid=False)
        return cached

    async def aupdate(self, prompt: str, llm_string: str, return_val: Answer) -> None:
        if call := _recording.get():
            _recording.set(None)
            await call.afinish(return_val, is_paid=True)
        if self._replaced is not None:
            await self._replaced.aupdate(prompt, llm_string, return_val)

    async def aclear(self, **kwargs: Any) -> None:
        if self._replaced is not None:
            await self._replaced.aclear(**kwargs)


def is_watched(config: RunnableConfig) -> bool:
    """Returns whether a config comes from a durable graph."""
    callbacks = config.get("callbacks") or []
    handlers = callbacks if isinstance(callbacks, list) else callbacks.handlers
    return any(isinstance(each, ModelWatcher) for each in handlers)


def _take_call() -> ModelCall | None:
    """Returns the call that is asking the cache, and notes it for the update that may follow."""
    ctx = running_context()
    _recording.set(call := next((each for each in _begun.get() if each.is_new and each.ctx is ctx), None))
    return call


def _messages_in(answer: Answer) -> list[BaseMessage]:
    return [each.message for each in answer if isinstance(each, ChatGeneration)]
