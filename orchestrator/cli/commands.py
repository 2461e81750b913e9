"""Most commands. The work is imported only when a command runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.cli import coordinating, deciding, forensics, interventions, scheduling, servers
from orchestrator.cli.parameters import (
    After,
    AnyRunId,
    App,
    Archive,
    Dates,
    Db,
    Decimal,
    Each,
    Id,
    Input,
    Json,
    Labels,
    Limit,
    OfSaga,
    OfStatus,
    Policies,
    SagaName,
    Since,
)

cli = typer.Typer(
    help="Run sagas, undo them when they fail, and replay what happened.",
    epilog=(
        "Exit codes: 0 done, 1 the run did not complete or a check failed, 2 bad input, "
        "3 conflict or a full queue, 4 the database failed."
    ),
    add_completion=False,
    pretty_exceptions_enable=False,
)
cli.add_typer(interventions.cli)
cli.add_typer(forensics.cli)
cli.add_typer(scheduling.cli)
cli.add_typer(coordinating.cli)
cli.add_typer(deciding.cli)
cli.add_typer(servers.cli)


@cli.command()
def init(
    folder: Annotated[Path, Argument(metavar="[DIR]")] = Path(), db: Db = None, as_json: Json = False
) -> None:
    """Write a starter saga and its test."""
    from orchestrator.cli import scaffold

    scaffold.init(folder, db, as_json)


@cli.command()
def run(
    app: App,
    saga: SagaName,
    input: Input = None,
    id: Id = None,
    each: Each = None,
    labels: Labels = None,
    dates: Dates = None,
    decimal: Decimal = None,
    policies: Policies = None,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Start a run, work on it here, and show its steps."""
    from orchestrator.cli import launching

    return launching.run(
        launching.Launch(app, saga, input, id, each, labels, dates, decimal, policies, db), as_json
    )


@cli.command()
def start(
    app: App,
    saga: SagaName,
    input: Input = None,
    id: Id = None,
    each: Each = None,
    labels: Labels = None,
    dates: Dates = None,
    decimal: Decimal = None,
    policies: Policies = None,
    delay: Annotated[str | None, Option(metavar="D", help="Begin only after this long, such as 2h.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Start a run for workers to take, and print its id."""
    from orchestrator.cli import launching

    launching.start(
        launching.Launch(app, saga, input, id, each, labels, dates, decimal, policies, db, delay), as_json
    )


@cli.command()
def worker(
    app: App,
    queues: Annotated[
        list[str] | None, Option("--queue", metavar="Q", help="Repeatable. Default: all.")
    ] = None,
    concurrency: Annotated[
        int | None, Option(metavar="N", help="Steps at once in a process. Default: 32.")
    ] = None,
    processes: Annotated[int | None, Option(metavar="N", help="Keep this many child workers alive.")] = None,
    lease: Annotated[
        str | None, Option(metavar="D", help="Such as 500ms or 30s. Default: ORCHESTRATOR_LEASE, 15s.")
    ] = None,
    name: Annotated[str | None, Option(metavar="N", help="Default: host and process id.")] = None,
    tags: Annotated[
        list[str] | None, Option("--tag", metavar="T", help="Repeatable. Default: ORCHESTRATOR_TAGS.")
    ] = None,
    until_idle: Annotated[bool, Option("--until-idle", help="End when nothing is left to run.")] = False,
    policies: Policies = None,
    child: Annotated[bool, Option("--as-child", hidden=True)] = False,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Claim and run steps. SIGTERM or Ctrl-C lets the running ones finish."""
    from orchestrator.cli import working

    flags = working.Flags(app, db, queues, concurrency, lease, name, tags, until_idle, policies)
    return working.child(flags) if child else working.work(flags, processes, as_json)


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
    from orchestrator.cli import inspecting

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
    from orchestrator.cli import flags, inspecting

    inspecting.runs(
        db, flags.Selection(status, saga, labels, since, waiting_for, parent, until), after, limit, as_json
    )


@cli.command()
def schedules(db: Db = None, as_json: Json = False) -> None:
    """Show the recurring starts, and when each is next due."""
    from orchestrator.cli import inspecting

    inspecting.schedules(db, as_json)


@cli.command()
def breakers(db: Db = None, as_json: Json = False) -> None:
    """Show which circuit breakers are open."""
    from orchestrator.cli import inspecting

    inspecting.breakers(db, as_json)


@cli.command()
def migrate(db: Db = None, as_json: Json = False) -> None:
    """Create the tables, or bring them up to this release."""
    from orchestrator.cli import operating

    operating.migrate(db, as_json)


@cli.command()
def doctor(
    app: Annotated[
        str | None,
        Argument(metavar="[APP]", help="Check its database, its broker, and its code against the open runs."),
    ] = None,
    policies: Policies = None,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Check a deployment. With APP, also name the open runs that its code could not finish."""
    from orchestrator.cli import checking

    return checking.doctor(app, db, policies, as_json)
