"""Counts a database's work, which no machine's speed changes."""

from functools import partial

from sqlalchemy import text

from orchestrator.app import start
from orchestrator.saga.compiler import standalone_task
from orchestrator.scheduling import claim
from orchestrator.scheduling.claim import Claimant
from orchestrator.store import heartbeats
from orchestrator.store.sqlite.connection import SqliteConnection
from orchestrator.store.statement_builders import Statement

# Index entries are counted whether or not their rows are dead.
READ = Statement(
    text(
        "SELECT CAST(sum(pg_stat_get_xact_tuples_returned(oid)) AS integer) FROM pg_class "
        "WHERE relnamespace = CAST(:schema AS regnamespace)"
    )
)


def work_of(connection, action):
    """SQLite's instructions, or the rows and index entries that PostgreSQL reads."""
    if isinstance(connection, SqliteConnection):
        steps = []
        connection.raw.set_progress_handler(lambda: steps.append(1), 1)
        action()
        connection.raw.set_progress_handler(None, 1)
        return len(steps)
    [(before,)] = connection.rows(READ, schema=connection.schema)
    action()
    return connection.rows(READ, schema=connection.schema)[0][0] - before


def work_of_app(app, action):
    """The same, over all the transactions of this application meanwhile."""
    database, costs = app._runtime.database, []

    def counted(work, connection):
        results = []
        costs.append(work_of(connection, lambda: results.append(work(connection))))
        return results[0]

    def counting(begin):
        return lambda work, **options: begin(partial(counted, work), **options)

    database.write, database.read = counting(database.write), counting(database.read)
    try:
        action()
    finally:
        del database.write, database.read
    return sum(costs)


def keep_index_entries_apart(sql):
    """Lets PostgreSQL's scans mark the index entry of a replaced row as dead, and so skip it next time.

    A full index page may merge the entries of a row's old and new version. Scans then read both until the
    next vacuum, and which pages fill first depends on how a worker's commits were grouped.
    """
    for (index,) in sql("SELECT indexname FROM pg_indexes WHERE schemaname = current_schema()"):
        sql(f"ALTER INDEX {index} SET (deduplicate_items = off)")


def start_in_turns(app, runs):
    """In one commit. Each run is a saga, its input and its labels. Gives their ids."""
    runtime = app._runtime
    return start.start_together(
        [
            start.prepare(runtime, runtime.registry.find(saga), start.batch_requests([input], None), labels)
            for saga, input, labels in runs
        ]
    )


def enqueue_keyed(app, keys):
    """A lone task for each of these keys, in one commit."""
    program = standalone_task("task", "default", None, "compensate", (), None)
    prepared = start.prepare(app._runtime, program, start.batch_requests(keys, None))
    for run, key in zip(prepared.new, keys, strict=True):
        run.command.key = key
    prepared.start()


def claim_many(app, count):
    """In one commit, with the lease of a minute."""
    claimant = Claimant("holder", 60, lambda lane: True)
    grants = app._runtime.engine.commit(lambda transaction: claim.claim(transaction, claimant, count))
    assert len(grants) == count
    return grants


def renew_all(app, grants):
    """For an hour, as the holders of long steps do."""

    def renew(transaction):
        now_us = transaction.now_us
        renewals = [(grant.stream, grant.fence, now_us + 3_600_000_000, None) for grant in grants]
        heartbeats.renew_leases(transaction.connection, renewals, now_us)

    app._runtime.engine.commit(renew)
