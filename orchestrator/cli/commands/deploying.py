"""The commands that prepare and check a deployment."""

from typing import Annotated

import typer
from typer import Argument

from orchestrator.cli.commands.parameters import (
    Db,
    Json,
    Policies,
)

cli = typer.Typer()


@cli.command()
def migrate(db: Db = None, as_json: Json = False) -> None:
    """Create the tables, or bring them up to this release."""
    from orchestrator.cli.actions import operating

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
    from orchestrator.cli.actions import checking

    return checking.doctor(app, db, policies, as_json)
