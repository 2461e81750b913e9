"""What `doctor` and a health check ask of a PostgreSQL server."""

from sqlalchemy import bindparam, select, text

from orchestrator.errors import StoreError
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.database import BLOCKING_S, Finding
from orchestrator.store.postgres import backends, horizon
from orchestrator.store.postgres.listener import DEAF_POLL_S
from orchestrator.store.postgres.server_check import ServerInfo
from orchestrator.store.statements import Statement
from orchestrator.store.tables import EVENTS

_LONG_S = 10

_SETTINGS = Statement(text("SELECT current_setting('server_version'), current_setting('fsync')"))
_HELD_BACK = Statement(
    select(EVENTS.c.at_us).where(EVENTS.c.position > bindparam("mark")).order_by(EVENTS.c.position).limit(1)
)
_WRITABLE = Statement(
    text(
        "SELECT current_setting('default_transaction_read_only'), "
        f"EXISTS (SELECT {backends.holders(backends.OURS)} "
        f"AND a.wait_event = 'SyncRep' AND pg_catalog.clock_timestamp() - a.state_change > '{BLOCKING_S}s')"
    )
)


def check(connection: Connection, name: str) -> None:
    log.last_position(connection)
    if why := _why_unwritable(connection):
        raise StoreError(f"The database {name} cannot be written. {why}")


def examine(connection: Connection, facts: ServerInfo) -> list[Finding]:
    [(version, fsync)] = connection.rows(_SETTINGS)
    route = (
        f"through a pooler, so workers poll every {DEAF_POLL_S * 1000:g} ms" if facts.pooled else "directly"
    )
    server = Finding("server", "ok", f"PostgreSQL {version.split()[0]}, reached {route}.")
    if fsync != "on":
        server = Finding("server", "fault", "fsync is off, so a power cut can lose commits. Turn it on.")
    if why := _why_unwritable(connection):
        server = Finding("server", "fault", f"Nothing can be stored. {why}")
    return [server, _followers(connection, facts.schema)]


def _why_unwritable(connection: Connection) -> str | None:
    with backends.as_login_role(connection):
        [(read_only, awaits_standby)] = connection.rows(_WRITABLE)
    if awaits_standby:
        return "Commits wait for a synchronous standby. Check those in synchronous_standby_names."
    return "Its default_transaction_read_only is on." if read_only == "on" else None


def _followers(connection: Connection, schema: str) -> Finding:
    """By the age of the first event that is held back, since another role's transactions show none."""
    for mark, pid in sorted(horizon.marks(connection, schema), key=lambda each: each[0])[:1]:
        for (at_us,) in connection.rows(_HELD_BACK, mark=mark):
            if (late_s := (connection.now_us() - at_us) / 1e6) >= _LONG_S:
                detail = (
                    f"Server process {pid} has appended in a transaction that is still open. Readers of the "
                    f"log stay at position {mark:,} until it ends, and are {late_s:,.0f} s behind."
                )
                return Finding("followers", "warning", detail)
    return Finding("followers", "ok", "No long transaction holds back readers of the log.")
