"""This module defines lanes, which group the ready tasks that the same workers can claim at the same times.

A worker skips a whole lane when it cannot run that lane's tasks. Each task's row stores its lane as JSON text
that begins with the queue's name.
"""

import json
from collections.abc import Collection
from functools import lru_cache
from hashlib import sha256
from typing import Literal, NamedTuple

from orchestrator.events.types import Role

# The function of a step with `each=` is the part "item" and not "do". So a step that has gained or lost its
# `each=` since a run started does not count as the code that the run needs. A step that a function calls has
# parts of its own, since it may have the same name as a step of the saga's graph.
StepPart = Role | Literal["item", "call", "call undo", "call fallback"]
CALL_PARTS: dict[Role, StepPart] = {"do": "call", "undo": "call undo", "fallback": "call fallback"}

_PART_NAMES = {
    "do": "step",
    "item": "the items of step",
    "undo": "the compensation of step",
    "prepare": "the when=, each=, key= or affinity= of step",
    "fallback": "the fallback of step",
    "hook": "hook",
    "call": "step",
    "call undo": "the compensation of step",
    "call fallback": "the fallback of step",
}
_MAX_UNHASHED_BYTES = 64


class CodeRef(NamedTuple):
    """A code reference names the function that a worker must have in order to claim a task."""

    saga: str
    version: int
    step: str
    part: StepPart

    @property
    def is_called(self) -> bool:
        """Whether the function belongs to a step that other functions call, and not to a step of a graph."""
        return self.part in CALL_PARTS.values()

    def __str__(self) -> str:
        return f"{_PART_NAMES[self.part]} {self.step!r} of saga {self.saga!r}, version {self.version}"


class Lane(NamedTuple):
    """A lane describes which workers can claim a group of tasks, and what can hold those tasks back.

    Each task's row stores its lane as JSON text, so the names and the order of these fields must not change.
    """

    queue: str
    # This is None if an external agent does the work.
    code: CodeRef | None = None
    # The name of a circuit breaker that makes the tasks wait while it is open.
    held_by: str | None = None
    # The tags that a worker must have, and the name that it must have.
    requires: tuple[str, ...] = ()
    pin: str | None = None
    # The tasks have keys.
    keyed: bool = False
    # The shortened name of the worker whose backlog holds the tasks.
    backlog: str | None = None

    @property
    def has_effects(self) -> bool:
        """Returns whether these tasks may call a service, unlike fallbacks and tasks that prepare a step.

        A queue's limits apply only to tasks that may call a service.
        """
        return self.code is None or self.code.part not in ("prepare", "fallback", "call fallback")

    def accepts_worker(self, worker: str, queues: Collection[str] | None, tags: Collection[str]) -> bool:
        """Returns whether a worker's name, queues and tags allow it to claim this group of tasks.

        If `queues` is None, the worker serves all queues.
        """
        serves = queues is None or self.queue in queues
        return serves and self.pin in (None, worker) and all(tag in tags for tag in self.requires)


@lru_cache(maxsize=16_384)
def write_lane(lane: Lane) -> str:
    """Returns the JSON text that stores a lane (a group of tasks that the same workers can claim)."""
    options = {name: value for name, value in zip(Lane._fields[2:], lane[2:], strict=True) if value}
    parts = [lane.queue, *(lane.code or ()), *([options] if options else ())]
    return json.dumps(parts, ensure_ascii=False, separators=(",", ":"))


@lru_cache(maxsize=16_384)
def read_lane(lane: str) -> Lane:
    """Parses the stored JSON text of a lane (a group of tasks that the same workers can claim)."""
    queue, *code = json.loads(lane)
    options = code.pop() if len(code) % len(CodeRef._fields) else {}
    options["requires"] = tuple(options.get("requires", ()))
    return Lane(queue, CodeRef(*code) if code else None, **options)


def lane_range(queue: str) -> tuple[str, str]:
    """Returns the bounds for a range scan over all of a queue's lanes, which are stored as text.

    A lane is a group of tasks that the same workers can claim.
    """
    start = write_lane(Lane(queue)).removesuffix("]")
    return start, start + "^"


def shorten(name: str) -> str:
    """Returns a name unchanged if it is short and printable, and otherwise a hash of it.

    This keeps a task's fairness key or a worker's name within the size limit of a database index entry, which
    the entry's other columns may nearly reach.
    """
    data = name.encode()
    is_short = len(data) <= _MAX_UNHASHED_BYTES and name.isprintable()
    return name if is_short else sha256(data).hexdigest() + "#"
