"""This module records the calls of a `Model`, streams their text, and spends their usage."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager, nullcontext
from inspect import signature
from typing import Any, cast

from agents import (
    Agent,
    Handoff,
    ItemHelpers,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    OpenAIChatCompletionsModel,
)

from orchestrator.integrations import recording
from orchestrator.integrations.openai_agents import (
    early_endings,
    model_errors,
    stored_responses,
    tools,
    usage,
)
from orchestrator.integrations.openai_agents.agent_runs import AgentRun, current_run
from orchestrator.integrations.openai_agents.wrappers import Wrapper, wrap_function
from orchestrator.rules.seeds_and_hashes import digest

_REQUEST = signature(Model.get_response)
_LAST_EVENTS = "response.completed", "response.incomplete", "response.failed"
_BETWEEN_TEXTS = "\n\n"


def wrap_model(model: Any) -> Any:
    """Returns a `Model` wrapped. A model's name is returned as it is, since its provider is wrapped."""
    return RecordedModel(model) if type(model) is not RecordedModel and isinstance(model, Model) else model


class RecordedProvider(Wrapper):
    """A `RecordedProvider` wraps the models that a `ModelProvider` finds by name."""

    def get_model(self, model_name: str | None) -> Model:
        return cast(Model, wrap_model(cast(ModelProvider, self.__wrapped__).get_model(model_name)))


class RecordedModel(Wrapper):
    """A `RecordedModel` is a `Model` whose calls are checkpoints while `Runner` is recording."""

    async def get_response(self, *args: Any, **kwargs: Any) -> Any:
        if (run := current_run()) is None:
            return await self.__wrapped__.get_response(*args, **kwargs)
        return await _ModelCall(run, self.__wrapped__, args, kwargs).response()

    def stream_response(self, *args: Any, **kwargs: Any) -> Any:
        if (run := current_run()) is None:
            return self.__wrapped__.stream_response(*args, **kwargs)
        return _ModelCall(run, self.__wrapped__, args, kwargs).events()


class _ModelCall:
    """A `_ModelCall` is one request to a model, which is made only if no earlier pass has its answer."""

    def __init__(self, run: AgentRun, model: Model, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._run, self._model, self._args, self._kwargs = run, model, args, kwargs
        self._request = _REQUEST.bind_partial(model, *args, **kwargs).arguments
        self._label = f"model {run.agent.name}" if run.agent else "model"
        self._usage: Any = None
        # The items or the deltas that have come, or None until the model begins to answer.
        self._received: list[Any] | None = None
        # The response or the last event, if this pass has made the request.
        self._answer: Any = None
        # Only here are all the tools and handoffs known, with those that come from servers and callbacks.
        for tool in self._request["tools"]:
            tools.wrap_offered(tool)
        for handoff in self._request["handoffs"]:
            wrap_handoff(handoff)

    async def response(self) -> ModelResponse:
        run = self._run
        stored = await run.record(self._label, run.position, self._get_response)
        response: ModelResponse = self._answer or stored_responses.restore_response(stored)
        if run.held_text is not None:
            run.held_text += self._chunks_of(response.output)
        self._on_answer(stored, response.output)
        return response

    async def _get_response(self) -> Any:
        await recording.arequire_budget(self._run.ctx)
        with self._spending():
            response = await self._model.get_response(*self._args, **self._kwargs)
            self._usage, self._received = response.usage, list(response.output)
        self._require_usable(response.output)
        if self._run.held_text is None:
            for text in self._chunks_of(response.output):
                self._write(text)
        self._answer = response
        return stored_responses.store_response(response)

    async def events(self) -> AsyncIterator[Any]:
        """Yields the events as they come, and the last one, which the SDK acts on, once they are stored."""
        live = asyncio.Queue[Any]()
        # The SDK's code between two events must not run inside the checkpoint, so that has its own task.
        task = asyncio.create_task(self._record_events(live))
        try:
            while (event := await live.get()) is not None:
                yield event
        finally:
            task.cancel()
            await asyncio.wait([task])
        if isinstance(stored := task.result(), BaseException):
            raise stored
        events = [self._answer] if self._answer else list(stored_responses.restore_events(stored))
        self._on_answer(stored, _output_in(stored))
        for event in events:
            yield event

    async def _record_events(self, live: "asyncio.Queue[Any]") -> Any:
        """Returns the stored events, or the error. `None` in the queue says that there are no more."""
        run = self._run
        try:
            return await run.record(self._label, [run.position], lambda: self._get_events(live.put_nowait))
        except BaseException as error:
            return error
        finally:
            live.put_nowait(None)

    async def _get_events(self, send: Callable[[Any], None]) -> Any:
        await recording.arequire_budget(self._run.ctx)
        stored, last, deltas = list[Any](), None, list[Any]()
        # The index of the message whose text is being written.
        message = None
        settings = usage.asking_for_usage(self._request["model_settings"])
        with self._spending():
            stream = self._start_stream(settings)
            async with aclosing(stream) if hasattr(stream, "aclose") else nullcontext():
                async for event in stream:
                    self._received = deltas
                    stored_responses.add_event(stored, event)
                    if event.type in _LAST_EVENTS:
                        last, self._usage = event, event.response.usage
                        continue
                    if "audio" not in event.type:
                        deltas.append(getattr(event, "delta", None))
                    if event.type == "response.output_text.delta" and event.delta:
                        index = getattr(event, "output_index", None) or 0
                        is_later = self._run.has_text if message is None else index != message
                        self._write(_BETWEEN_TEXTS + event.delta if is_later else event.delta)
                        message = index
                    send(event)
            if last is not None and last.response.output:
                self._received = list(last.response.output)
        if last is None or last.type != "response.completed":
            ending = last.type if last else "no response"
            raise ModelBehaviorError(f"The model's stream ended with {ending}, and not with a whole answer.")
        if isinstance(self._model, OpenAIChatCompletionsModel) and settings.include_usage:
            ctx = self._run.ctx
            call = ctx.run_id, recording.name_of_call(ctx)
            early_endings.require_whole(self._model.model, call, has_usage=self._usage is not None)
        self._require_usable(_output_in(stored))
        self._answer = last
        return stored

    def _start_stream(self, settings: ModelSettings) -> Any:
        given = self._request["model_settings"]
        args: Any = [settings if each is given else each for each in self._args]
        kwargs: Any = {name: settings if each is given else each for name, each in self._kwargs.items()}
        return self._model.stream_response(*args, **kwargs)

    @contextmanager
    def _spending(self) -> Iterator[None]:
        """Spends a request and its tokens if the model has begun to answer, even if the call then fails."""
        try:
            with model_errors.classified():
                yield
        except ModelBehaviorError:
            # The SDK itself has refused an answer.
            self._received = self._received or []
            raise
        finally:
            if self._received is not None:
                recording.spend_usage(
                    self._run.ctx, *usage.tokens(self._usage, self._request, self._received)
                )

    def _require_usable(self, output: Sequence[Any]) -> None:
        request = self._request
        model_errors.require_usable(
            self._run, output, request["tools"], request["output_schema"], request["handoffs"]
        )

    def _chunks_of(self, output: Sequence[Any]) -> list[str]:
        texts = enumerate(_texts_in(output))
        return [_BETWEEN_TEXTS + text if index or self._run.has_text else text for index, text in texts]

    def _write(self, text: str) -> None:
        if text and self._run.stream is not None:
            self._run.ctx.stream(self._run.stream).write(text)

    def _on_answer(self, stored: Any, output: Sequence[Any]) -> None:
        run = self._run
        run.position = digest(run.position, stored)
        run.has_text = run.has_text or bool(_texts_in(output))
        for item in output:
            if call_id := getattr(item, "call_id", None) or getattr(item, "id", None):
                run.tool_calls[call_id] = item


def wrap_handoff(handoff: Handoff[Any, Any]) -> None:
    wrap_function(handoff, "on_invoke_handoff", _hand_off)


async def _hand_off(_: Handoff, run: AgentRun, invoke: Any, *args: Any) -> Agent[Any]:
    agent: Agent[Any] = await invoke(*args)
    run.switch_to(agent)
    return agent


def _texts_in(output: Sequence[Any]) -> list[str]:
    return [text for item in output if (text := ItemHelpers.extract_text(item))]


def _output_in(stored: list[Any]) -> list[Any]:
    """Returns the items of a streamed answer. Some providers leave them out of the last event."""
    events = list(stored_responses.restore_events([each for each in stored if "deltas" not in each]))
    whole = next(each.response.output for each in events if each.type == "response.completed")
    return whole or [each.item for each in events if each.type == "response.output_item.done"]
