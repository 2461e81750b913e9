"""The commands that start runs and work on them."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.cli.commands.parameters import (
    App,
    Dates,
    Db,
    Decimal,
    Each,
    Id,
    Input,
    Json,
    Labels,
    Policies,
    SagaName,
)

cli = typer.Typer()


@cli.command()
def init(
    folder: Annotated[Path, Argument(metavar="[DIR]")] = Path(), db: Db = None, as_json: Json = False
) -> None:
    """Write a starter saga and its test."""
    from orchestrator.cli.actions import scaffold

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
    from orchestrator.cli.actions import launching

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
    from orchestrator.cli.actions import launching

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
    from orchestrator.cli.actions import working

    flags = working.Flags(app, db, queues, concurrency, lease, name, tags, until_idle, policies)
    return working.child(flags) if child else working.work(flags, processes, as_json)
