"""What the command line needs of an application, beyond the public methods."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.projections import runs
from orchestrator.projections.status import RunStatus
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.store.database import Database
from orchestrator.store.location import Location, sqlite_path
from orchestrator.store.schema import REVISIONS


def point_at(app: Orchestrator, url: Location | None, *, create: bool = True) -> Orchestrator:
    """In place, because the application's own steps may use it too."""
    app.close()
    app._runtime.use(Database(sqlite_path(url), create=create))
    return app


def existing(url: Location | None) -> Orchestrator:
    """An application without sagas that refuses to create its database."""
    return point_at(Orchestrator(url), url, create=False)


def path_of(app: Orchestrator) -> Path:
    return app._runtime.database.path


def migrate(app: Orchestrator) -> str:
    """Opening a database brings it up to date. Returns the schema's revision."""
    app._runtime.engine.turn()
    return REVISIONS[-1]


def counts(app: Orchestrator) -> Counter[str]:
    return Counter(app._runtime.read(lambda connection, _: runs.counts(connection)))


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
