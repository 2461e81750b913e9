"""This module defines an event's row in the log: its data, with its stream, position, actor and hash."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from hashlib import sha256
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel

from orchestrator.durations import to_datetime
from orchestrator.events.types import Payload

RUN_PREFIX = "run:"
PLAN_PREFIX = "plan:"
BREAKER_PREFIX = "breaker:"
SCHEDULE_PREFIX = "schedule:"
QUEUE_PREFIX = "queue:"
WORKER_PREFIX = "worker:"
FACT_PREFIX = "fact:"
TYPE_PREFIX = "type:"
MARKER_PREFIX = "marker:"
TRIGGER_PREFIX = "trigger:"
DECISION_PREFIX = "decision:"
TOKEN_PREFIX = "token:"
ENTITY_PREFIX = "entity:"
DEBOUNCE_PREFIX = "debounce:"
# This stream has one event for each archive file.
ARCHIVE_STREAM = "archive:files"
# An event's JSON ends with this field if a user's value in it may have metadata (see
# `saga/codec_metadata.py`), or is in a file. Format 1 had no such metadata. The field makes its release
# refuse the event as one from a newer release, where it would otherwise misread the value.
METADATA_MARK = ',"$metadata":true}'


class Record(NamedTuple):
    """A `Record` is one row of the event log, with the event's data as JSON text."""

    position: int
    stream: str
    version: int
    type: str
    schema_version: int
    at_us: int
    actor: str
    cause: int | None
    data: str
    hash: bytes


class NewRecord(NamedTuple):
    """A `NewRecord` is a row that is ready to be appended to the log: a `Record` with no position yet."""

    stream: str
    version: int
    type: str
    schema_version: int
    at_us: int
    actor: str
    cause: int | None
    data: str
    hash: bytes


# A frozen dataclass would take three times as long to create.
@dataclass(slots=True)
class Event:
    """An `Event` is one recorded change, as the Python API returns it.

    `cause` is the version of the event in the same stream that led to this one. `data` has all the fields of
    the type's current schema, while `schema_version` and `hash` describe what was stored. If `emitted` is
    true, a step emitted the event, and `type` and `data` are what the step gave.
    """

    position: int
    stream: str
    version: int
    type: str
    schema_version: int
    at: datetime
    actor: str
    cause: int | None
    data: dict[str, Any]
    hash: str
    emitted: bool = False


def new_record(
    payload: Payload, stream: str, version: int, at_us: int, actor: str, cause: int | None, previous: bytes
) -> NewRecord:
    """Serialises an event, and returns its row with a hash that links it to the stream's previous event.

    `previous` is that event's hash, or empty for the first event of a stream. The hash leaves out the
    position, so that a stream can move between databases.
    """
    data = payload.__pydantic_serializer__.to_json(payload, exclude_defaults=True).decode()
    if '"__unset__"' in data or "[_" in data or '"$artifact"' in data:
        data = data[:-1] + METADATA_MARK
    fields = stream, version, type(payload).__name__, payload.schema_version, at_us, actor, cause, data
    # This runs for every event, and `tuple.__new__` skips the Python-level constructor of a named tuple.
    return tuple.__new__(NewRecord, fields + (chain_hash(previous, fields),))  # noqa: RUF005


def chain_hash(previous: bytes, fields: Sequence[Any]) -> bytes:
    """Returns an event's hash, given the previous event's hash and the event's own columns.

    `fields` has every column of the event's row except its position and its hash.
    """
    stream, version, name, schema, at_us, actor, cause, data = fields
    text = (
        f"{stream}\0{version}\0{name}\0{schema}\0{at_us}\0{actor}\0{'' if cause is None else cause}\0{data}"
    )
    return sha256(previous + text.encode()).digest()


def to_event(record: Record, payload: Payload) -> Event:
    """Returns the public `Event` for a row and its decoded data.

    The event shares the decoded values where it can. Copying them would cost a quarter of the time that a
    user's view (tables kept up to date from the log) takes to process events.
    """
    data, kind = payload.__dict__, record.type
    emitted = kind == "Emitted"
    for name in _non_json_fields(type(payload)):
        if data[name] is not None:
            data = payload.model_dump(mode="json")
            break
    if emitted:
        kind, data = data["type"], data["data"]
    return Event(
        record.position,
        record.stream,
        record.version,
        kind,
        record.schema_version,
        _cached_datetime(record.at_us),
        record.actor,
        record.cause,
        data,
        record.hash.hex(),
        emitted,
    )


# The events of one commit share their time, so most conversions are repeats.
_cached_datetime = lru_cache(maxsize=64)(to_datetime)


@cache
def _non_json_fields(kind: type[Payload]) -> list[str]:
    """Returns the fields of an event type that can hold models or tuples, which are not plain JSON data."""

    def is_non_json(hint: Any) -> bool:
        is_model = isinstance(hint, type) and issubclass(hint, BaseModel)
        return is_model or get_origin(hint) is tuple or any(map(is_non_json, get_args(hint)))

    return [name for name, field in kind.model_fields.items() if is_non_json(field.annotation)]
