"""What `doctor` asks of a PostgreSQL server."""

from sqlalchemy import text

from orchestrator.store.connection import Connection
from orchestrator.store.database import Finding
from orchestrator.store.postgres import horizon
from orchestrator.store.postgres.listener import DEAF_POLL_S
from orchestrator.store.postgres.server import Facts
from orchestrator.store.statements import Statement

_LONG_S = 10

_SETTINGS = Statement(text("SELECT current_setting('server_version'), current_setting('fsync')"))
_AGES = Statement(
    text("SELECT pid, CAST(extract(epoch FROM clock_timestamp() - xact_start) AS int) FROM pg_stat_activity")
)


def examine(connection: Connection, facts: Facts) -> list[Finding]:
    [(version, fsync)] = connection.rows(_SETTINGS)
    route = (
        f"through a pooler, so workers poll every {DEAF_POLL_S * 1000:g} ms" if facts.pooled else "directly"
    )
    server = Finding("server", "ok", f"PostgreSQL {version.split()[0]}, reached {route}.")
    if fsync != "on":
        server = Finding("server", "fault", "fsync is off, so a power cut can lose commits. Turn it on.")
    return [server, _followers(connection, facts.schema)]


def _followers(connection: Connection, schema: str) -> Finding:
    ages = {pid: age_s or 0 for pid, age_s in connection.rows(_AGES)}
    for mark, pid in sorted(horizon.marks(connection, schema), key=lambda each: each[0]):
        if ages.get(pid, 0) >= _LONG_S:
            return Finding(
                "followers",
                "warning",
                f"Server process {pid} has appended in a transaction that has been open for {ages[pid]:,} s. "
                f"Readers of the log stay at position {mark:,} until it ends.",
            )
    return Finding("followers", "ok", "No long transaction holds back readers of the log.")
