"""Workers' heartbeats. They are not events: a lost one is written again within a third of a lease."""

from typing import NamedTuple

from sqlalchemy import bindparam, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Insert, Statement, columns_from, delete_unless_held
from orchestrator.store.tables import WORKERS

FORGOTTEN_AFTER_US = 3_600 * 1_000_000

_BEAT = Insert(WORKERS, replace=columns_from(WORKERS, "state"))
_FORGET = Statement(delete_unless_held(WORKERS, WORKERS.c.deadline_us < bindparam("before_us")))
_ALL = Statement(select(WORKERS).order_by(WORKERS.c.name))


class Heartbeat(NamedTuple):
    """`queues` (null for all), `tags` and `codes` are JSON."""

    name: str
    state: str
    host: str
    pid: int
    concurrency: int
    seen_us: int
    deadline_us: int
    queues: str
    tags: str
    codes: str


def beat(connection: Connection, heartbeat: Heartbeat) -> None:
    connection.insert(_BEAT, [heartbeat])
    connection.send(_FORGET, before_us=heartbeat.seen_us - FORGOTTEN_AFTER_US)


def read(connection: Connection) -> list[Heartbeat]:
    return list(map(Heartbeat._make, connection.rows(_ALL)))
