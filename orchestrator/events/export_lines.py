"""An event as one line of an archive or an export. It is ASCII, so that no editor can garble it."""

from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from pydantic_core import to_json
from typing_extensions import TypedDict

from orchestrator.events.envelope import Record
from orchestrator.events.snapshots import Hash
from orchestrator.limits import MAX_COUNT

_Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
# PostgreSQL's followers need positions to fit in 48 bits, and a time must fit in a date.
_Position = Annotated[int, Field(ge=1, lt=2**47)]
_Time = Annotated[int, Field(ge=0, lt=2**57)]


@with_config(ConfigDict(strict=True, extra="forbid"))
class _EventLine(TypedDict):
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


_read = TypeAdapter(_EventLine).validator.validate_json


def line_of(record: Record, check: int | None = None) -> bytes:
    """`data` stays text, since the hash covers its very bytes."""
    position, stream, version, kind, schema, at_us, actor, cause, data, digest = record
    fields = {
        "position": position,
        "stream": stream,
        "version": version,
        "type": kind,
        "schema_version": schema,
        "at_us": at_us,
        "actor": actor,
        "cause": cause,
        "data": data,
        "hash": digest.hex(),
    }
    if check is not None:
        fields["check"] = check
    return ascii_line(fields)


def ascii_line(value: Any) -> bytes:
    line = to_json(value)
    return (line if line.isascii() else to_json(value, ensure_ascii=True)) + b"\n"


def record_in(line: str | bytes) -> tuple[Record, int | None]:
    """With the line's check, if it has one. A `ValueError` says in a few words what is wrong."""
    try:
        fields = _read(line)
    except ValidationError as error:
        fault = error.errors()[0]
        where = f"{fault['loc'][0]}: " if fault["loc"] else ""
        raise ValueError(where + fault["msg"].partition(" at line ")[0]) from None
    check = fields.pop("check", None)
    fields["hash"] = bytes.fromhex(fields["hash"])
    return Record(**fields), check
