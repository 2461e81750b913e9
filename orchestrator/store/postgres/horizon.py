"""How far a follower may read, given that transactions commit out of the order of their positions.

Before a transaction draws its first position, a trigger gives it a mark: a shared advisory lock whose key
is a tag for the table and the last position drawn by anyone. All that it draws lies beyond its mark. So we
read the sequence, then the marks, then the events: up to the lowest of those numbers, every position's fate
is known. The sequence must keep `CACHE 1`.
"""

from psycopg.errors import InsufficientPrivilege
from sqlalchemy import text

from orchestrator.store.connection import Connection
from orchestrator.store.postgres.sql import quote, sequence
from orchestrator.store.statements import Statement
from orchestrator.store.tables import EVENTS

# To a role without rights on the sequence, PostgreSQL 18 gives NULL, as for one that is unused.
_LAST_DRAWN = Statement(
    text(
        "SELECT coalesce(pg_sequence_last_value(CAST(:sequence AS regclass)), 0), "
        "has_sequence_privilege(CAST(:sequence AS regclass), 'SELECT, USAGE')"
    )
)
_MARKS = Statement(
    text(
        "SELECT (CAST(classid AS bigint) % 65536 << 32) + CAST(objid AS bigint), pid FROM pg_locks "
        "WHERE locktype = 'advisory' AND objsubid = 1 AND mode = 'ShareLock' "
        "AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) "
        "AND CAST(classid AS bigint) / 65536 = 16384 + CAST(CAST(:log AS regclass) AS bigint) % 16384"
    )
)


def horizon(connection: Connection, schema: str) -> int:
    last = connection.send(_LAST_DRAWN, sequence=sequence(schema))
    open_marks = [mark for mark, _ in marks(connection, schema)]
    [(drawn, may_read)] = last
    if not may_read:
        raise InsufficientPrivilege(f"permission denied for sequence {EVENTS.name}_position_seq")
    return min([*open_marks, int(drawn)])


def marks(connection: Connection, schema: str) -> list[tuple[int, int | None]]:
    """Of each open transaction that has appended: its mark, and its server process."""
    return connection.rows(_MARKS, log=f"{quote(schema)}.{EVENTS.name}")
