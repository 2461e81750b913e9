"""This module follows one request to a model: its retries, its usage, and whether its answer is whole."""

import sys
from collections.abc import Iterator
from contextvars import ContextVar

from pydantic_ai import BinaryContent, ModelMessage, ModelResponse, ModelSettings
from pydantic_ai.durable_exec import ModelRequestParams
from pydantic_ai.exceptions import ModelConnectionError, ModelInvalidResponseError
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_core import to_json

from orchestrator.integrations import recording
from orchestrator.worker.context.context import AttemptContext

_RUNNING_USAGE_OPTIONS = "openai_continuous_usage_stats", "openai_chat_streaming_repeats_usage_totals"


class SentRequest:
    """A `SentRequest` is the request that a recorded call is making."""

    def __init__(self, ctx: AttemptContext, request: ModelRequestParams | ModelRequestContext) -> None:
        self._ctx, self._request = ctx, request
        self._models: list[Model] = []

    def settings_for(self, model: Model) -> ModelSettings | None:
        """Notes the model, and returns the settings that leave the retries to the engine.

        A client's retries would multiply the engine's, and would hold a worker through a rate limit.
        """
        if self._models:
            # An event handler has started another agent, whose request this is not.
            return None
        self._models = list(_possible_models(model))
        chosen = self._request.model_settings, *(each.settings for each in self._models)
        if any(settings and "max_retries" in settings for settings in chosen):
            return None
        # The setting costs a copy of the client for each request.
        if all(getattr(getattr(each, "client", None), "max_retries", None) == 0 for each in self._models):
            return None
        return {"max_retries": 0}

    def spend(self, response: ModelResponse) -> None:
        """Spends an answer's usage, with an estimate for any part that the provider has not reported."""
        read, written = response.usage.input_tokens, response.usage.output_tokens
        if response.state != "suspended":
            read = read or self._estimated_input()
            written = written or recording.estimated_tokens(_text_of(response))
        elif not (read or written or response.parts):
            # This was a poll of a job that has not begun to answer.
            return
        recording.spend_usage(self._ctx, read, written)

    def spend_failure(self, error: BaseException) -> None:
        """Spends the usage of a request that has failed, if the model had begun to answer."""
        # The error of a stream that broke off carries what the provider had sent by then.
        begun = next((each for each in vars(error).values() if isinstance(each, ModelResponse)), None)
        if begun is not None:
            self.spend(begun)
        elif isinstance(error, ModelInvalidResponseError):
            self.spend(ModelResponse([]))

    def require_whole(self, streamed: ModelResponse) -> None:
        """Raises the error of a broken connection if a stream has ended before its answer did."""
        if streamed.state == "incomplete" or self._lacks_end_of_chat(streamed):
            message = "The model's stream ended before its answer was complete."
            raise ModelConnectionError(streamed.model_name or "", message, phase="read")

    def _lacks_end_of_chat(self, streamed: ModelResponse) -> bool:
        """Returns whether a Chat Completions stream had neither a finish reason nor its closing usage.

        Pydantic AI makes up a finish reason for such a stream, since some providers never send one.
        """
        if (
            "finish_reason" in (streamed.provider_details or {})
            or streamed.finish_reason in (None, "content_filter")
            or streamed.state != "complete"
            or (openai := sys.modules.get("pydantic_ai.models.openai")) is None
        ):
            return False
        for model in self._models:
            if isinstance(model, openai.OpenAIChatModel) and model.system == streamed.provider_name:
                options = {**model.profile, **(model.settings or {}), **(self._request.model_settings or {})}
                if options.get("openai_chat_streaming_requires_finish_reason") is False:
                    return False
                # Usage that comes with every piece does not show that the stream has reached its end.
                return not streamed.usage.output_tokens or any(map(options.get, _RUNNING_USAGE_OPTIONS))
        return False

    def _estimated_input(self) -> int:
        offered, messages = self._request.model_request_parameters, self._request.messages
        texts = [*map(_text_of, messages), *(part.content for part in offered.instruction_parts or ())]
        for tool in (*offered.function_tools, *offered.output_tools):
            texts.append(f"{tool.name} {tool.description or ''} {tool.parameters_json_schema}")
        return recording.estimated_tokens("".join(texts))


# The request of the recorded model call that the running code is inside.
sending: ContextVar[SentRequest | None] = ContextVar("sent_request", default=None)


def _possible_models(model: Model) -> Iterator[Model]:
    """Yields each model that may answer a request to `model`, without its wrappers."""
    if isinstance(model, WrapperModel):
        yield from _possible_models(model.wrapped)
    elif isinstance(model, FallbackModel):
        for each in model.models:
            yield from _possible_models(each)
    else:
        yield model


def _text_of(message: ModelMessage) -> str:
    """Returns a message's text, tool arguments and tool results. A file's bytes are left out."""
    texts = []
    for part in message.parts:
        content = getattr(part, "content", None) or getattr(part, "args", None) or ""
        for each in content if isinstance(content, list | tuple) else [content]:
            if isinstance(each, str):
                texts.append(each)
            elif not isinstance(each, BinaryContent):
                texts.append(to_json(each, bytes_mode="base64", serialize_unknown=True).decode())
    return "".join(texts)
