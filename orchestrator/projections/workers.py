"""Who is alive, what each holds, and which steps nobody alive can run."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from sqlalchemy import func, select

from orchestrator.durations import to_datetime
from orchestrator.rules.graph import Code, read_lane
from orchestrator.store import heartbeats
from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement, in_phase
from orchestrator.store.tables import TASKS

_HELD = Statement(in_phase(select(TASKS.c.owner, func.count()).group_by(TASKS.c.owner), "running"))


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    """`state` is idle, busy, draining, stopped or dead. `queues` is None for a worker that serves all."""

    name: str
    state: str
    running: int
    concurrency: int
    queues: list[str] | None
    tags: list[str]
    host: str
    pid: int
    seen_at: datetime


def workers(connection: Connection) -> list[WorkerStatus]:
    held, now = {owner: count for owner, count in connection.rows(_HELD)}, connection.now_us()  # noqa: C416
    return [
        WorkerStatus(
            name=beat.name,
            state=_state(beat, held.get(beat.name, 0), now),
            running=held.get(beat.name, 0),
            concurrency=beat.concurrency,
            queues=json.loads(beat.queues),
            tags=json.loads(beat.tags),
            host=beat.host,
            pid=beat.pid,
            seen_at=to_datetime(beat.seen_us),
        )
        for beat in heartbeats.read(connection)
    ]


def _state(beat: heartbeats.Heartbeat, running: int, now: int) -> str:
    if beat.state != "stopped" and beat.deadline_us <= now:
        return "dead"
    if beat.state == "working":
        return "busy" if running else "idle"
    return beat.state


class Coverage:
    """What the live workers can claim. It reads their heartbeats once, and only if asked."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def lacking(self, lanes: Iterable[str | None]) -> str | None:
        """In words, the worker that the first uncovered lane waits for."""
        for queue, code, _ in map(read_lane, filter(None, lanes)):
            if code is not None and not any(
                code in codes and (queues is None or queue in queues) for queues, codes in self._live
            ):
                return f"a worker on queue {queue!r} with code for {code}"
        return None

    @cached_property
    def _live(self) -> list[tuple[list[str] | None, set[Code]]]:
        now = self._connection.now_us()
        return [
            (json.loads(beat.queues), set(map(Code._make, json.loads(beat.codes))))
            for beat in heartbeats.read(self._connection)
            if beat.state == "working" and beat.deadline_us > now
        ]
