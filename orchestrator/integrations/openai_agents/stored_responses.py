"""This module converts a model's response, or the events of a streamed one, to plain JSON and back."""

from collections.abc import Iterator
from typing import Any, get_args

from agents import ModelResponse, Usage
from openai import BaseModel
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_USAGE = TypeAdapter(Usage)
_EVENT_CLASSES = {
    get_args(each.model_fields["type"].annotation)[0]: each
    for each in get_args(get_args(ResponseStreamEvent)[0])
}
# The other fields of a response repeat the request, in which a hosted tool may have credentials.
_RESPONSE_FIELDS = "id", "object", "created_at", "model", "status", "output", "usage", "incomplete_details"
# These fields differ between the deltas of one text, and a replay does without them.
_PER_DELTA = "delta", "sequence_number", "obfuscation"


def store_response(response: ModelResponse) -> dict[str, Any]:
    return {
        "output": [_dump(item) for item in response.output],
        "usage": _USAGE.dump_python(response.usage, mode="json", warnings=False),
        "response_id": response.response_id,
        "request_id": response.request_id,
        "raw_usage": response.raw_usage,
        "checkpoint_reason": response.checkpoint_reason,
        "end_turn": response.end_turn,
    }


def restore_response(stored: dict[str, Any]) -> ModelResponse:
    # OpenAI's client does not validate a response either, since providers leave out fields.
    output = Response.model_construct(output=stored["output"]).output
    return ModelResponse(**{**stored, "output": output, "usage": _USAGE.validate_python(stored["usage"])})


def add_event(stored: list[dict[str, Any]], event: BaseModel) -> None:
    """Appends an event to the stored ones. Consecutive deltas of one text share an entry."""
    data = _dump(event)
    if response := data.get("response"):
        data["response"] = {name: response[name] for name in _RESPONSE_FIELDS if name in response}
    shared = {name: value for name, value in data.items() if name not in _PER_DELTA}
    if "delta" not in data:
        stored.append({"event": shared})
    elif stored and stored[-1]["event"] == shared:
        stored[-1]["deltas"].append(data["delta"])
    else:
        stored.append({"event": shared, "deltas": [data["delta"]]})


def restore_events(stored: list[dict[str, Any]]) -> Iterator[Any]:
    events = (
        entry["event"] | own
        for entry in stored
        for own in ([{"delta": delta} for delta in entry["deltas"]] if "deltas" in entry else [{}])
    )
    for number, data in enumerate(events):
        yield _EVENT_CLASSES.get(data["type"], BaseModel).model_construct(**data, sequence_number=number)


def _dump(model: Any) -> dict[str, Any]:
    dumped: dict[str, Any] = model.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)
    return dumped
