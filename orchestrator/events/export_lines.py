"""This module converts an event to and from one line of an export or an archive file.

The lines are ASCII, so that no editor can garble them.
"""

from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from orchestrator.events.envelope import Record
from orchestrator.events.snapshots import Hash
from orchestrator.limits import MAX_COUNT

_Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
# Following the log on PostgreSQL needs positions that fit in 48 bits, and a time must fit in a `datetime`.
_Position = Annotated[int, Field(ge=1, lt=2**47)]
_Time = Annotated[int, Field(ge=0, lt=2**57)]


@with_config(ConfigDict(strict=True, extra="forbid"))
class _EventLine(TypedDict):
    """An `_EventLine` is the JSON object that holds one event in an export or an archive file.

    `check` is a CRC-32 checksum, which only the lines of an export have.
    """

    position: _Position
    stream: str
    version: _Count
    type: str
    schema_version: _Count
    at_us: _Time
    actor: str
    cause: _Count | None
    data: str
    hash: Hash
    check: NotRequired[int]


_validate_line = TypeAdapter(_EventLine).validator.validate_json


def line_of(record: Record, check: int | None = None) -> bytes:
    """Returns an event as one JSON line of an export or an archive file.

    The event's `data` stays a string, because the event's hash covers that exact text.
    """
    fields = record._asdict()
    fields["hash"] = record.hash.hex()
    if check is not None:
        fields["check"] = check
    return ascii_line(fields)


def ascii_line(value: Any) -> bytes:
    """Returns a value as one line of JSON, with every character outside ASCII escaped."""
    line = to_json(value)
    return (line if line.isascii() else to_json(value, ensure_ascii=True)) + b"\n"


def record_in(line: str | bytes) -> tuple[Record, int | None]:
    """Parses an event's line in an export or an archive file, and returns the event and any checksum.

    Raises a `ValueError` that says in a few words what is wrong with the line.
    """
    try:
        fields = _validate_line(line)
    except ValidationError as error:
        fault = error.errors()[0]
        where = f"{fault['loc'][0]}: " if fault["loc"] else ""
        raise ValueError(where + fault["msg"].partition(" at line ")[0]) from None
    check = fields.pop("check", None)
    fields["hash"] = bytes.fromhex(fields["hash"])
    return Record(**fields), check
