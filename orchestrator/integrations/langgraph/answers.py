"""This module tells whether a model's answer is whole, and how many tokens it has used."""

from collections.abc import Sequence
from json import JSONDecodeError
from typing import Any

from langchain_core.messages import BaseMessage
from pydantic import ValidationError

from orchestrator.integrations.recording import estimated_tokens

# Their protocols mark the end of an answer, but LangChain checks that only without a `base_url`.
_PROVIDERS_THAT_MARK_ENDS = "openai", "azure"
_END_MARKS = "finish_reason", "normalized_finish_reason", "finish_state"


def marks_ends(serialized: dict[str, Any], metadata: dict[str, Any]) -> bool:
    """Returns whether the model that LangChain describes so must end each stream with a mark."""
    is_waived = serialized.get("kwargs", {}).get("require_finish_signal") is False
    # Of a model that it cannot serialize, LangChain gives only the repr.
    is_waived = is_waived or "require_finish_signal=False" in serialized.get("repr", "")
    return metadata.get("ls_provider") in _PROVIDERS_THAT_MARK_ENDS and not is_waived


def has_end(message: BaseMessage) -> bool:
    """Returns whether a streamed message has a finish reason, or the usage that follows its last token."""
    return any(map(message.response_metadata.get, _END_MARKS)) or _reported_usage(message) is not None


def is_about_answer(error: Exception) -> bool:
    """Returns whether a model's client has raised an error because it cannot use an answer that it got."""
    has_answer = any(getattr(error, name, None) is not None for name in ("raw_message", "completion"))
    return has_answer or isinstance(error, ValidationError | JSONDecodeError)


def usage_of(prompt: Sequence[BaseMessage], answer: Sequence[BaseMessage]) -> tuple[int, int]:
    """Returns the input and output tokens that the provider has reported, or else an estimate."""
    return (_reported_usage(answer[0]) if answer else None) or (_estimate(prompt), _estimate(answer))


def _reported_usage(message: BaseMessage) -> tuple[int, int] | None:
    usage = getattr(message, "usage_metadata", None) or {}
    tokens = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
    return tokens if any(tokens) else None


def _estimate(messages: Sequence[BaseMessage]) -> int:
    return sum(estimated_tokens(f"{each.text}{getattr(each, 'tool_calls', '') or ''}") for each in messages)
