"""What the command line and the servers need of an application, beyond the public methods."""

from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import Run
from orchestrator.coordination.facts import queries as fact_queries
from orchestrator.errors import Conflict
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import version_or_none
from orchestrator.queries import queues, run_counts, runs
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.run_status import RunStatus
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.saga.fact import Fact
from orchestrator.store import schema
from orchestrator.store.database import Access
from orchestrator.store.location import database_at


def point_at(app: Orchestrator, url: str) -> Orchestrator:
    """In place, because the application's own steps may use it too."""
    app.close()
    app._runtime.use(database_at(url, app._schema))
    return app


def existing(url: str | None, archive: str | None = None, artifacts: str | None = None) -> Orchestrator:
    """An application without sagas that refuses to create its database."""
    return restrict(Orchestrator(url, archive=archive, artifacts=artifacts), "upgrade")


def restrict(app: Orchestrator, access: Access) -> Orchestrator:
    app._runtime.database.access = access
    return app


def on_behalf_of(app: Orchestrator, name: str) -> Orchestrator:
    acting = copy(app)
    acting._runtime = app._runtime.on_behalf_of(name)
    return acting


def name_of(app: Orchestrator) -> str:
    return app._runtime.database.name


def migrate(app: Orchestrator) -> str | None:
    """Opening a database brings it up to date. Returns the schema's revision."""
    database = app._runtime.database
    return database.write(lambda connection: schema.revision_of(connection, database.name))


def check_version(run: Run, expected: int | None) -> None:
    """Before a rerun, which writes nothing to this run's stream, so that no rule would check it."""
    if version_or_none(expected) is not None and (status := run.status()).version != expected:
        raise Conflict(
            f"Run {run.id!r} is at version {status.version}, not {expected}. Read it again first.", status
        )


def counts(app: Orchestrator) -> Counter[str]:
    return app._runtime.database.read(run_counts.counts)


def queue(app: Orchestrator, name: str) -> QueueStatus:
    return app._runtime.read(lambda connection, _: queues.one(connection, name))


def as_stored(app: Orchestrator, written: Iterable[Fact]) -> list[Fact]:
    """With their values as plain JSON, whatever their types."""
    versions = {each.key: each.version for each in written}
    return list(
        app._runtime.read(lambda connection, _: fact_queries.at_versions(connection, versions)).values()
    )


def statuses(app: Orchestrator, ids: Sequence[str]) -> list[RunStatus]:
    streams = [RUN_PREFIX + run_id for run_id in ids]
    found = app._runtime.read(lambda connection, plans: runs.of_streams(connection, plans, streams))
    by_id = {status.id: status for status in found}
    return [by_id[run_id] for run_id in ids]


def ended(app: Orchestrator, ids: Sequence[str]) -> dict[str, str]:
    """Those of these runs that have ended, each with its status."""
    streams = [RUN_PREFIX + run_id for run_id in ids]
    found = app._runtime.read(lambda connection, _: runs.standings(connection, streams))
    return {
        stream.removeprefix(RUN_PREFIX): status
        for stream, (status, _) in found.items()
        if status not in OPEN_STATUSES
    }
