"""Finds the open transactions that hold runs up, and says whose they are."""

from collections import defaultdict
from typing import NamedTuple

from sqlalchemy import (
    Boolean,
    ColumnElement,
    Integer,
    bindparam,
    case,
    func,
    literal_column,
    select,
    text,
)

from orchestrator.store.connection import Connection
from orchestrator.store.database import BLOCKING_S, Blocker
from orchestrator.store.postgres import backends, sql
from orchestrator.store.statements import Statement, among, in_phase
from orchestrator.store.tables import EVENTS, RUNS, TASKS

# A transaction that holds no run may still hold a queue's turn, or a worker's heartbeat.
_LONG_S = 10

_PROCESSES = Statement(
    text(
        f"""
        WITH held AS MATERIALIZED (
            SELECT l.pid,
                bool_or(l.granted AND c.oid IS NOT NULL AND l.mode <> 'AccessShareLock') AS writes,
                bool_or(l.granted AND c.oid IS NOT NULL
                    AND l.mode IN ('ShareLock', 'ExclusiveLock', 'AccessExclusiveLock')) AS locks_table,
                bool_or(NOT l.granted) AS waits,
                max(CAST(l.objid AS bigint)) FILTER (
                    WHERE l.locktype = 'advisory' AND l.objsubid = 2 AND l.classid = {backends.OF_CLAIM}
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
_NOW = "CAST(CAST(pg_snapshot_xmax(pg_current_snapshot()) AS text) AS bigint)"
_AHEAD = f"((CAST(CAST(xmax AS text) AS bigint) - {_NOW} + 2147483648) & 4294967295) - 2147483648"
_is_open = literal_column(
    f"pg_xact_status(CAST(CAST({_NOW} + {_AHEAD} AS text) AS xid8)) = 'in progress'", Boolean
)


def _locked(which: ColumnElement[bool]) -> Statement:
    is_recent = func.age(_xmax).between(literal_column("1"), bindparam("oldest"))
    query = select(EVENTS.c.stream, func.age(_xmax)).where(which, EVENTS.c.version == literal_column("1"))
    return Statement(query.where(case((is_recent, _is_open))), once=True)


_LOCKED_OF_ALL = _locked(EVENTS.c.stream.in_(select(RUNS.c.stream).where(RUNS.c.ended_us.is_(None))))
_LOCKED_AMONG = _locked(among(EVENTS.c.stream, "streams"))
_claims = in_phase(select(TASKS.c.stream, TASKS.c.fence), "running")
_ALL_CLAIMS = Statement(_claims, once=True)
_CLAIMS_AMONG = Statement(_claims.where(among(TASKS.c.stream, "streams")), once=True)


class _Process(NamedTuple):
    """Of another role's process, the server shows neither `state` nor `seconds`."""

    pid: int
    user: str | None
    application: str | None
    address: str | None
    state: str | None
    wait_event: str | None
    seconds: float | None
    xid: str | None
    xid_age: int | None
    writes: bool
    locks_table: bool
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


def find(connection: Connection, schema: str, streams: list[str] | None) -> list[Blocker]:
    """Looks at these runs, or with None at the whole database."""
    with backends.as_login_role(connection):
        rows = connection.rows(_PROCESSES, schema=sql.quote(schema))
    processes = {row[0]: _Process._make(row) for row in rows}
    if not any(each.is_older_than(BLOCKING_S) for each in processes.values() if each.writes or each.claim):
        return []
    for each in processes.values():
        if each.locks_table and each.is_older_than(BLOCKING_S):
            # Any further query might wait for it.
            return [each.blocker("has locked one of the log's tables", [], stops_all=True)]
    held = _holders(connection, [each for each in processes.values() if each.writes], streams)
    found = [each.blocker(f"holds the lock of {_runs(held[each])}", held[each]) for each in held]
    found += _of_steps(connection, schema, processes, streams)
    for each in processes.values() if streams is None else ():
        if each.writes and each not in held and each.is_older_than(_LONG_S):
            found.append(each.blocker("has written to the log's tables or locked rows there", []))
    return found


def _holders(
    connection: Connection, writers: list[_Process], streams: list[str] | None
) -> dict[_Process, list[str]]:
    """A lock that was taken under a savepoint has an id of its own, which the server maps to no process.

    It comes after its transaction's, so it is put down to the transaction that last got an id before it.
    """
    by_age = sorted((each.xid_age, each) for each in writers if each.xid_age is not None)
    held = defaultdict[_Process, list[str]](list)
    if by_age:
        statement = _LOCKED_OF_ALL if streams is None else _LOCKED_AMONG
        for stream, age in connection.rows(statement, streams=streams, oldest=by_age[-1][0]):
            holder = next(each for own_age, each in by_age if own_age >= age)
            if holder.is_older_than(BLOCKING_S):
                held[holder].append(stream)
    return held


def _of_steps(
    connection: Connection, schema: str, processes: dict[int, _Process], streams: list[str] | None
) -> list[Blocker]:
    """Gives those whose locks a step's own transaction waits for."""
    waiting = [each for each in processes.values() if each.claim and each.blocked_by]
    if not waiting:
        return []
    claims = connection.rows(_ALL_CLAIMS if streams is None else _CLAIMS_AMONG, streams=streams)
    keys = backends.keys_of_claims(schema, claims)
    stream_of = {key: stream for key, (stream, _) in zip(keys, claims, strict=True)}
    blocked = defaultdict[_Process, set[str]](set)
    for each in waiting:
        first, seen = each, {each.pid}
        while first.blocked_by in processes and first.blocked_by not in seen:
            seen.add(first.blocked_by)
            first = processes[first.blocked_by]
        if each.claim in stream_of and first is not each and first.is_older_than(BLOCKING_S):
            blocked[first].add(stream_of[each.claim])
    return [
        each.blocker(f"holds a lock that `ctx.transaction` waits for in {_runs([*found])}", sorted(found))
        for each, found in blocked.items()
    ]


def _runs(streams: list[str]) -> str:
    first = f"run {min(streams).partition(':')[2]!r}"
    return first if len(streams) == 1 else f"{first} and {len(streams) - 1:,} more"
