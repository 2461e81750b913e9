"""This module asks a provider for a streamed answer's usage, and estimates the usage that is not reported."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agents import ModelSettings
from pydantic_core import to_jsonable_python

from orchestrator.integrations import recording

# These fields hold a file or an opaque value, whose length says nothing about its tokens.
_NOT_TEXT = "image_url", "file_data", "input_audio", "encrypted_content", "result"
_NOT_WRITTEN = "id", "call_id", "type", "role", "status", "provider_data"


def asking_for_usage(settings: ModelSettings) -> ModelSettings:
    """Returns settings with which a stream ends with its usage, unless the program has chosen otherwise."""
    extras: list[Any] = [settings.extra_args, settings.extra_body]
    if settings.include_usage is not None or any("stream_options" in (each or ()) for each in extras):
        return settings
    return replace(settings, include_usage=True)


def tokens(reported: Any, request: Mapping[str, Any], answer: Sequence[Any]) -> tuple[int, int]:
    """Returns a request's input and output tokens. `answer` has the items or the deltas that have come."""
    read, written = (getattr(reported, name, 0) or 0 for name in ("input_tokens", "output_tokens"))
    if read or written:
        return read, written
    fields = "name", "description", "params_json_schema", "tool_name", "tool_description", "input_json_schema"
    offered = [
        getattr(each, name, "") for each in (*request["tools"], *request["handoffs"]) for name in fields
    ]
    prompt = [request["system_instructions"], request["input"], *map(str, offered)]
    return _estimate(prompt), _estimate(answer)


def _estimate(value: Any) -> int:
    return recording.estimated_tokens("".join(_texts(to_jsonable_python(value, fallback=lambda _: None))))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [each for name, each in value.items() if name not in (*_NOT_TEXT, *_NOT_WRITTEN)]
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
