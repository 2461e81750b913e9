"""Tasks that the same workers can claim at the same times share a *lane*, and are passed over together.

A lane is stored as JSON text that begins with its queue.
"""

import json
from collections.abc import Collection
from functools import lru_cache
from hashlib import sha256
from typing import Literal, NamedTuple

from orchestrator.events.types import Role

# A step that has gained or lost its `each` since a run started is not the code that the run needs.
Part = Role | Literal["item"]

_PARTS = {
    "do": "step",
    "item": "the items of step",
    "undo": "the compensation of step",
    "prepare": "the when=, each=, key= or affinity= of step",
    "fallback": "the fallback of step",
    "hook": "hook",
}
_MAX_BRIEF_BYTES = 64


class Code(NamedTuple):
    """Names the function that a worker must have to take a task."""

    saga: str
    version: int
    step: str
    part: Part

    def __str__(self) -> str:
        return f"{_PARTS[self.part]} {self.step!r} of saga {self.saga!r}, version {self.version}"


class Lane(NamedTuple):
    """`code` is None where an outside agent does the work. `held_by` is a breaker that holds it while open.

    `backlog` is the `brief` name of the worker in whose backlog its tasks are.
    """

    queue: str
    code: Code | None = None
    held_by: str | None = None
    requires: tuple[str, ...] = ()
    pin: str | None = None
    keyed: bool = False
    backlog: str | None = None

    @property
    def has_effects(self) -> bool:
        """Without any, its tasks call no service, so limits leave them alone."""
        return self.code is None or self.code.part not in ("prepare", "fallback")

    def suits(self, worker: str, queues: Collection[str] | None, tags: Collection[str]) -> bool:
        """`queues` is None for a worker that serves all."""
        serves = queues is None or self.queue in queues
        return serves and self.pin in (None, worker) and all(tag in tags for tag in self.requires)


@lru_cache(maxsize=16_384)
def write_lane(lane: Lane) -> str:
    rest = {name: value for name, value in zip(Lane._fields[2:], lane[2:], strict=True) if value}
    parts = [lane.queue, *(lane.code or ()), *([rest] if rest else ())]
    return json.dumps(parts, ensure_ascii=False, separators=(",", ":"))


@lru_cache(maxsize=16_384)
def read_lane(lane: str) -> Lane:
    queue, *code = json.loads(lane)
    rest = code.pop() if len(code) % len(Code._fields) else {}
    return Lane(queue, Code(*code) if code else None, **rest | {"requires": tuple(rest.get("requires", ()))})


def lanes_of(queue: str) -> tuple[str, str]:
    """All of a queue's lanes sort between these two."""
    start = write_lane(Lane(queue)).removesuffix("]")
    return start, start + "^"


def brief(name: str) -> str:
    """Stands for a key or a worker's name in an index entry, which the lane may nearly fill."""
    data = name.encode()
    plain = len(data) <= _MAX_BRIEF_BYTES and name.isprintable()
    return name if plain else sha256(data).hexdigest() + "#"
