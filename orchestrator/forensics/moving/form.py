"""The form of an export: a header, events by stream and version, the files that they name, and a trailer.

Each line has a `check` that covers it and all lines before it, so that any slip shows at its own line.
"""

import zlib
from base64 import b64encode
from typing import Literal

from pydantic import BaseModel, ConfigDict

from orchestrator.events.envelope import Record
from orchestrator.events.lines import ascii_line
from orchestrator.events.snapshots import Hash
from orchestrator.store.places import Kind

FORMAT = 1
MARK = "saga_orchestrator"


class Frame(BaseModel):
    """A line that is not an event."""

    model_config = ConfigDict(strict=True, extra="forbid")


class Header(Frame):
    """`run` is null for the whole log. `views` had checkpoints, which are not exported."""

    saga_orchestrator: Literal["export"] = "export"
    format: int = FORMAT
    created_at: str
    run: str | None
    views: list[str]
    check: int = 0


class File(Frame):
    file: Kind
    name: Hash
    base64: str
    check: int = 0

    @classmethod
    def of(cls, kind: Kind, name: str, content: bytes) -> "File":
        return cls(file=kind, name=name, base64=b64encode(content).decode())


class Trailer(Frame):
    end: Literal[True] = True
    events: int
    files: int
    check: int = 0


def check_of_event(record: Record, before: int) -> int:
    """The hash covers all else."""
    return zlib.crc32(b"%d %b" % (record.position, record.hash), before)


def check_of_frame(frame: Frame, before: int) -> int:
    """A file's name covers its content."""
    return zlib.crc32(ascii_line(frame.model_dump(exclude={"check", "base64"})), before)
