"""This module checks PostgreSQL's health, as for `orchestrator doctor`, and finds what blocks runs."""

from collections import defaultdict
from typing import NamedTuple

from sqlalchemy import Boolean, ColumnElement, Integer, bindparam, case, func, literal_column, select, text

from orchestrator.errors import StoreError
from orchestrator.store import log
from orchestrator.store.connection import Connection
from orchestrator.store.database import BLOCKING_S, Blocker, Finding
from orchestrator.store.postgres import backend_processes, transaction_sql
from orchestrator.store.postgres.connect import PostgresInfo
from orchestrator.store.postgres.connection import open_appends
from orchestrator.store.postgres.listener import UNSUBSCRIBED_POLL_S
from orchestrator.store.statement_builders import Query, Statement, among, in_phase
from orchestrator.store.tables import EVENTS, RUNS, TASKS

# `doctor` warns when an open transaction has kept the log's readers this far behind.
_LONG_S = 10
# A writing transaction of this age is reported even if it has locked no run, since it may still have locked
# a queue, or a worker's heartbeat.
_OLD_WRITER_S = 10

_SETTINGS = Statement(text("SELECT current_setting('server_version'), current_setting('fsync')"))
_HELD_BACK = Statement(
    select(EVENTS.c.at_us).where(EVENTS.c.position > bindparam("after")).order_by(EVENTS.c.position).limit(1)
)
_WRITABLE = Statement(
    text(
        "SELECT current_setting('default_transaction_read_only'), "
        f"EXISTS (SELECT {backend_processes.lock_holders_sql(backend_processes.TRANSACTION_LOCKS)} "
        f"AND a.wait_event = 'SyncRep' AND pg_catalog.clock_timestamp() - a.state_change > '{BLOCKING_S}s')"
    )
)


class _BackendRow(NamedTuple):
    """This row describes a PostgreSQL backend process and its locks on the orchestrator's tables."""

    pid: int
    user: str | None
    application: str | None
    address: str | None
    # PostgreSQL hides the next three for another role's backend. `seconds` is the transaction's age.
    state: str | None
    wait_event: str | None
    seconds: float | None
    xid: str | None
    xid_age: int | None
    writes: bool
    locks_table: bool
    # The key of the claim whose `ctx.transaction` this is, and the backend whose lock this backend waits for.
    claim: int | None
    blocked_by: int | None

    def is_older_than(self, seconds: float) -> bool:
        return self.seconds is None or self.seconds >= seconds

    def blocker(self, what: str, streams: list[str], *, stops_all: bool = False) -> Blocker:
        whose = [f"user {self.user!r}"]
        whose += [f"application {self.application!r}"] if self.application else []
        whose += [f"from {self.address}"] if self.address else []
        age = "" if self.seconds is None else f" for {self.seconds:,.0f} s"
        advice = (
            "Its commit waits for a synchronous standby."
            if self.wait_event == "SyncRep"
            else f"`SELECT pg_terminate_backend({self.pid})` ends it, unless the process is frozen."
        )
        detail = (
            f"Server process {self.pid} ({', '.join(whose)}) has had a transaction open{age}, and {what}."
        )
        return Blocker(f"{detail} {advice}", f"{self.pid}/{self.xid}", self.seconds, streams, stops_all)


_PROCESSES = Query(
    _BackendRow,
    text(
        f"""
        WITH held AS MATERIALIZED (
            SELECT l.pid,
                bool_or(l.granted AND c.oid IS NOT NULL AND l.mode <> 'AccessShareLock') AS writes,
                bool_or(l.granted AND c.oid IS NOT NULL
                    AND l.mode IN ('ShareLock', 'ExclusiveLock', 'AccessExclusiveLock')) AS locks_table,
                bool_or(NOT l.granted) AS waits,
                max(CAST(l.objid AS bigint)) FILTER (
                    WHERE l.locktype = 'advisory' AND l.objsubid = 2
                        AND l.classid = {backend_processes.CLAIM_LOCKS}
                ) AS claim
            FROM pg_locks l LEFT JOIN pg_class c ON c.oid = l.relation
                AND c.relnamespace = CAST(:schema AS regnamespace) AND starts_with(c.relname, 'orchestrator_')
            GROUP BY l.pid
        )
        SELECT a.pid, CAST(a.usename AS text), a.application_name, host(a.client_addr), a.state, a.wait_event,
            CAST(extract(epoch FROM pg_catalog.clock_timestamp() - a.xact_start) AS float8),
            CAST(a.backend_xid AS text), age(a.backend_xid), writes, locks_table, claim,
            CASE WHEN waits THEN (pg_blocking_pids(a.pid))[1] END
        FROM pg_stat_activity a JOIN held ON held.pid = a.pid
        WHERE a.datname = current_database() AND a.pid <> pg_backend_pid()
        """
    ),
    once=True,
)

# A row's `xmax` is the transaction that last locked it, in 32 bits. `pg_xact_status` takes 64.
_xmax = literal_column("xmax", Integer)
_NEXT_XID = "CAST(CAST(pg_snapshot_xmax(pg_current_snapshot()) AS text) AS bigint)"
_XMAX_OFFSET = f"((CAST(CAST(xmax AS text) AS bigint) - {_NEXT_XID} + 2147483648) & 4294967295) - 2147483648"
_is_open = literal_column(
    f"pg_xact_status(CAST(CAST({_NEXT_XID} + {_XMAX_OFFSET} AS text) AS xid8)) = 'in progress'", Boolean
)


def _locked_streams(which: ColumnElement[bool]) -> Statement:
    """Returns a query for the streams that match the condition `which`, and that a transaction has locked.

    Each row has the stream, and the `age()` of the locking transaction's id.
    """
    is_recent = func.age(_xmax).between(literal_column("1"), bindparam("oldest"))
    query = select(EVENTS.c.stream, func.age(_xmax)).where(which, EVENTS.c.version == literal_column("1"))
    return Statement(query.where(case((is_recent, _is_open))), once=True)


_LOCKED_OF_ALL = _locked_streams(EVENTS.c.stream.in_(select(RUNS.c.stream).where(RUNS.c.ended_us.is_(None))))
_LOCKED_AMONG = _locked_streams(among(EVENTS.c.stream, "streams"))
_claims = in_phase(select(TASKS.c.stream, TASKS.c.fence), "running")
_ALL_CLAIMS = Statement(_claims, once=True)
_CLAIMS_AMONG = Statement(_claims.where(among(TASKS.c.stream, "streams")), once=True)


def check(connection: Connection, name: str) -> None:
    """Raises `StoreError` unless the database can be read and written."""
    log.last_position(connection)
    if why := _why_unwritable(connection):
        raise StoreError(f"The database {name} cannot be written. {why}")


def diagnose(connection: Connection, info: PostgresInfo) -> list[Finding]:
    """Checks PostgreSQL's settings, and whether an open transaction holds back the log's readers."""
    [(version, fsync)] = connection.rows(_SETTINGS)
    route = (
        f"through a pooler, so workers poll every {UNSUBSCRIBED_POLL_S * 1000:g} ms"
        if info.is_behind_pooler
        else "directly"
    )
    server = Finding("server", "ok", f"PostgreSQL {version.split()[0]}, reached {route}.")
    if fsync != "on":
        server = Finding("server", "fault", "fsync is off, so a power cut can lose commits. Turn it on.")
    if why := _why_unwritable(connection):
        server = Finding("server", "fault", f"Nothing can be stored. {why}")
    return [server, _check_readers(connection, info.schema)]


def _why_unwritable(connection: Connection) -> str | None:
    with backend_processes.as_login_role(connection):
        [(read_only, awaits_standby)] = connection.rows(_WRITABLE)
    if awaits_standby:
        return "Commits wait for a synchronous standby. Check those in synchronous_standby_names."
    return "Its default_transaction_read_only is on." if read_only == "on" else None


def _check_readers(connection: Connection, schema: str) -> Finding:
    """Reports an open transaction that has long kept the event log's readers from advancing.

    The delay is measured as the age of the first event that readers cannot reach yet, since PostgreSQL hides
    the age of another role's transaction.
    """
    for position, pid in sorted(open_appends(connection, schema), key=lambda each: each.after_position)[:1]:
        for (at_us,) in connection.rows(_HELD_BACK, after=position):
            if (late_s := (connection.now_us() - at_us) / 1e6) >= _LONG_S:
                detail = (
                    f"Server process {pid} has appended in a transaction that is still open. Readers of the "
                    f"log stay at position {position:,} until it ends, and are {late_s:,.0f} s behind."
                )
                return Finding("followers", "warning", detail)
    return Finding("followers", "ok", "No long transaction holds back readers of the log.")


def find_blockers(connection: Connection, schema: str, streams: list[str] | None) -> list[Blocker]:
    """Returns the open transactions that block the runs of `streams`, or any run if that is None."""
    with backend_processes.as_login_role(connection):
        processes = {
            each.pid: each for each in connection.fetch(_PROCESSES, schema=transaction_sql.quote(schema))
        }
    if not any(each.is_older_than(BLOCKING_S) for each in processes.values() if each.writes or each.claim):
        return []
    for each in processes.values():
        if each.locks_table and each.is_older_than(BLOCKING_S):
            # Any further query might wait for that lock.
            return [each.blocker("has locked one of the log's tables", [], stops_all=True)]
    held = _run_lock_holders(connection, [each for each in processes.values() if each.writes], streams)
    found = [each.blocker(f"holds the lock of {_describe_runs(held[each])}", held[each]) for each in held]
    found += _blockers_of_steps(connection, schema, processes, streams)
    for each in processes.values() if streams is None else ():
        if each.writes and each not in held and each.is_older_than(_OLD_WRITER_S):
            found.append(each.blocker("has written to the log's tables or locked rows there", []))
    return found


def _run_lock_holders(
    connection: Connection, writers: list[_BackendRow], streams: list[str] | None
) -> dict[_BackendRow, list[str]]:
    """Returns the PostgreSQL backends whose long transactions have locked runs, with those runs' streams.

    A row lock that was taken under a savepoint has a subtransaction's id, which PostgreSQL maps to no
    backend. That id is higher than its parent's, so the lock is attributed to the open transaction with the
    nearest lower id.
    """
    by_age = sorted((each.xid_age, each) for each in writers if each.xid_age is not None)
    held = defaultdict[_BackendRow, list[str]](list)
    if by_age:
        statement = _LOCKED_OF_ALL if streams is None else _LOCKED_AMONG
        oldest_age, _ = by_age[-1]
        for stream, age in connection.rows(statement, streams=streams, oldest=oldest_age):
            holder = next(each for own_age, each in by_age if own_age >= age)
            if holder.is_older_than(BLOCKING_S):
                held[holder].append(stream)
    return held


def _blockers_of_steps(
    connection: Connection, schema: str, processes: dict[int, _BackendRow], streams: list[str] | None
) -> list[Blocker]:
    """Returns the transactions whose locks block a step's own transaction (`ctx.transaction`).

    Where transactions wait for each other in a chain, only the one at the head of the chain is returned.
    """
    waiting = [each for each in processes.values() if each.claim and each.blocked_by]
    if not waiting:
        return []
    claims = connection.rows(_ALL_CLAIMS if streams is None else _CLAIMS_AMONG, streams=streams)
    keys = backend_processes.keys_of_claims(schema, claims)
    stream_of = {key: stream for key, (stream, _) in zip(keys, claims, strict=True)}
    blocked = defaultdict[_BackendRow, set[str]](set)
    for each in waiting:
        first, seen = each, {each.pid}
        while first.blocked_by in processes and first.blocked_by not in seen:
            seen.add(first.blocked_by)
            first = processes[first.blocked_by]
        if each.claim in stream_of and first is not each and first.is_older_than(BLOCKING_S):
            blocked[first].add(stream_of[each.claim])
    return [
        each.blocker(
            f"holds a lock that `ctx.transaction` waits for in {_describe_runs([*found])}", sorted(found)
        )
        for each, found in blocked.items()
    ]


def _describe_runs(streams: list[str]) -> str:
    first = f"run {min(streams).partition(':')[2]!r}"
    return first if len(streams) == 1 else f"{first} and {len(streams) - 1:,} more"
