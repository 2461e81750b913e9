"""Every command and flag. The work is imported only when a command runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

cli = typer.Typer(
    help="Run sagas, undo them when they fail, and replay what happened.",
    epilog=(
        "Exit codes: 0 done, 1 the run did not complete or a check failed, 2 bad input, 3 conflict, "
        "4 the database failed."
    ),
    add_completion=False,
    pretty_exceptions_enable=False,
)

App = Annotated[str, Argument(metavar="APP", help="A Python file, a module, or module:attribute.")]
SagaName = Annotated[str, Argument(metavar="SAGA", help="The saga's name.")]
RunId = Annotated[str, Argument(metavar="RUN", help="The run's id.")]
AnyRunId = Annotated[str | None, Argument(metavar="[RUN]", help="The run's id.")]
Db = Annotated[
    str | None,
    Option(
        metavar="URL", help="A URL or a SQLite file. Default: the app's, ORCHESTRATOR_DB, orchestrator.db."
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Input = Annotated[str | None, Option(metavar="JSON|@FILE", help="The run's input.")]
Id = Annotated[
    str | None,
    Option(
        "--id",
        metavar="ID",
        help="Makes the command safe to repeat. With --each: a prefix, or 'order-{field}'.",
    ),
]
Each = Annotated[str | None, Option(metavar="FILE", help="One run for each row of CSV, JSON or JSON Lines.")]
Labels = Annotated[list[str] | None, Option("--label", metavar="NAME=VALUE", help="May be repeated.")]
Dates = Annotated[Literal["dmy", "mdy"] | None, Option(help="How to read a CSV date such as 01/02/2026.")]
Decimal = Annotated[Literal["point", "comma"] | None, Option(help="The decimal mark in CSV numbers.")]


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
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Start a run, work on it here, and show its steps."""
    from orchestrator.cli import launching

    return launching.run(launching.Launch(app, saga, input, id, each, labels, dates, decimal, db), as_json)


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
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Start a run for workers to take, and print its id."""
    from orchestrator.cli import launching

    launching.start(launching.Launch(app, saga, input, id, each, labels, dates, decimal, db), as_json)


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
    until_idle: Annotated[bool, Option("--until-idle", help="End when nothing is left to run.")] = False,
    child: Annotated[bool, Option("--as-child", hidden=True)] = False,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Claim and run steps. SIGTERM or Ctrl-C lets the running ones finish."""
    from orchestrator.cli import working

    flags = working.Flags(app, db, queues, concurrency, lease, name, until_idle)
    return working.child(flags) if child else working.work(flags, processes, as_json)


@cli.command()
def status(run: AnyRunId = None, db: Db = None, as_json: Json = False) -> None:
    """Show one run, or a summary of all."""
    from orchestrator.cli import inspecting

    inspecting.status(db, run, as_json)


@cli.command()
def runs(
    status: Annotated[list[str] | None, Option(help="Such as escalated. May be repeated.")] = None,
    saga: Annotated[str | None, Option(help="Only runs of this saga.")] = None,
    labels: Labels = None,
    since: Annotated[
        str | None, Option(metavar="AGE|TIME", help="Such as 2h, or a time with its zone.")
    ] = None,
    after: Annotated[str | None, Option(metavar="RUN", help="The last id of the page before.")] = None,
    limit: Annotated[int, Option(metavar="N")] = 100,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    from orchestrator.cli import inspecting

    inspecting.runs(db, status, saga, labels, since, after, limit, as_json)


@cli.command()
def queues(db: Db = None, as_json: Json = False) -> None:
    """Show how many tasks are ready, running and delayed."""
    from orchestrator.cli import inspecting

    inspecting.queues(db, as_json)


@cli.command()
def workers(db: Db = None, as_json: Json = False) -> None:
    """Show who is alive, and how much each holds."""
    from orchestrator.cli import inspecting

    inspecting.workers(db, as_json)


@cli.command()
def events(
    run: AnyRunId = None,
    after: Annotated[int, Option(metavar="POSITION", help="Begin after this position.")] = 0,
    follow: Annotated[bool, Option("--follow", help="Wait for more, until Ctrl-C.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Print the log, or one run's part of it."""
    from orchestrator.cli import inspecting

    inspecting.events(db, run, after, follow, as_json)


@cli.command()
def replay(
    run: RunId,
    at: Annotated[str | None, Option(metavar="VERSION|TIME", help="Default: the latest event.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show a run as it was, from its events alone."""
    from orchestrator.cli import inspecting

    inspecting.replay(db, run, at, as_json)


@cli.command()
def cancel(
    run: RunId,
    reason: Annotated[str, Option(help="Kept in the log.")] = "",
    expected_version: Annotated[
        int | None, Option(metavar="N", help="Refuse if the run has moved on.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Stop a run. Workers then undo it."""
    from orchestrator.cli import operating

    operating.cancel(db, run, reason, expected_version, as_json)


@cli.command()
def migrate(db: Db = None, as_json: Json = False) -> None:
    """Create the tables, or bring them up to this release."""
    from orchestrator.cli import operating

    operating.migrate(db, as_json)


@cli.command()
def doctor(
    app: Annotated[
        str | None, Argument(metavar="[APP]", help="Check its database, and its broker too.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Check the connection, the schema, the clock, and that waiting work has workers."""
    from orchestrator.cli import checking

    return checking.doctor(app, db, as_json)
