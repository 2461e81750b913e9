"""What surrounds an event's data: its place in the log, its origin, and its link in the hash chain."""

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
# Has an event for each of the archive's files.
ARCHIVE_STREAM = "archive:files"


class Record(NamedTuple):
    """A row of the log."""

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


Sealed = NewRecord  # MOVED


# Not frozen, which would take three times as long to make.
@dataclass(slots=True)
class Event:
    """An event as readers see it. `cause` is the version, in the same stream, that led to it.

    `data` has today's shape and all of its fields; `schema_version` and `hash` are those of what was stored.
    An `emitted` event has the type and data that a step gave it.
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
    """Write the data and chain it to `previous`, which is empty for a stream's first event.

    The position is left out of the hash, so that a stream can move between databases.
    """
    kind = type(payload)
    name, schema = kind.__name__, kind.schema_version
    data = kind.__pydantic_serializer__.to_json(payload, exclude_defaults=True).decode()
    fields = stream, version, name, schema, at_us, actor, cause, data
    # This runs for every event, and `tuple.__new__` skips the Python-level constructor of a named tuple.
    return tuple.__new__(NewRecord, (*fields, chain_hash(previous, fields)))


seal = new_record  # MOVED


def chain_hash(previous: bytes, fields: Sequence[Any]) -> bytes:
    """An event's hash, from its predecessor's and from its columns `stream` to `data`."""
    stream, version, name, schema, at_us, actor, cause, data = fields
    text = (
        f"{stream}\0{version}\0{name}\0{schema}\0{at_us}\0{actor}\0{'' if cause is None else cause}\0{data}"
    )
    return sha256(previous + text.encode()).digest()


link = chain_hash  # MOVED


def to_event(record: Record, payload: Payload) -> Event:
    """The event takes the payload's values over. Dumping them would cost a view a quarter of its time."""
    position, stream, version, kind, schema, at_us, actor, cause, _, digest = record
    data, emitted = payload.__dict__, kind == "Emitted"
    for name in _fields_beyond_json(type(payload)):
        if data[name] is not None:
            data = payload.model_dump(mode="json")
            break
    if emitted:
        kind, data = data["type"], data["data"]
    return Event(
        position, stream, version, kind, schema, _moment(at_us), actor, cause, data, digest.hex(), emitted
    )


present = to_event  # MOVED


# The events of one commit have one time.
_moment = lru_cache(maxsize=64)(to_datetime)


@cache
def _fields_beyond_json(kind: type[Payload]) -> list[str]:
    def is_beyond(hint: Any) -> bool:
        is_model = isinstance(hint, type) and issubclass(hint, BaseModel)
        return is_model or get_origin(hint) is tuple or any(map(is_beyond, get_args(hint)))

    return [name for name, field in kind.model_fields.items() if is_beyond(field.annotation)]
