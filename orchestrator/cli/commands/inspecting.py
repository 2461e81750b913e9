"""The commands that show how runs, schedules and breakers stand."""

from typing import Annotated

import typer
from typer import Option

from orchestrator.cli.commands.parameters import (
    After,
    AnyRunId,
    Archive,
    Db,
    Json,
    Labels,
    Limit,
    OfSaga,
    OfStatus,
    Since,
)

cli = typer.Typer()


@cli.command()
def status(
    run: AnyRunId = None,
    at: Annotated[
        str | None, Option(metavar="TIME", help="As it was then: what was queued, and who held what.")
    ] = None,
    limit: Annotated[int, Option(metavar="N", help="With --at: how many tasks to list.")] = 100,
    archive: Archive = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show one run, or a summary of all."""
    from orchestrator.cli.actions import inspecting

    if at is None:
        inspecting.status(db, run, as_json)
    else:
        inspecting.status_at(db, archive, run, at, limit, as_json)


@cli.command()
def runs(
    status: OfStatus = None,
    saga: OfSaga = None,
    labels: Labels = None,
    waiting_for: Annotated[str | None, Option(metavar="SIGNAL", help="Only runs that wait for it.")] = None,
    parent: Annotated[str | None, Option(metavar="RUN", help="Only its children.")] = None,
    since: Since = None,
    until: Since = None,
    after: After = None,
    limit: Limit = 100,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    from orchestrator.cli.actions import inspecting
    from orchestrator.cli.inputs import flags

    inspecting.runs(
        db, flags.Selection(status, saga, labels, since, waiting_for, parent, until), after, limit, as_json
    )


@cli.command()
def schedules(db: Db = None, as_json: Json = False) -> None:
    """Show the recurring starts, and when each is next due."""
    from orchestrator.cli.actions import inspecting

    inspecting.schedules(db, as_json)


@cli.command()
def breakers(db: Db = None, as_json: Json = False) -> None:
    """Show which circuit breakers are open."""
    from orchestrator.cli.actions import inspecting

    inspecting.breakers(db, as_json)
