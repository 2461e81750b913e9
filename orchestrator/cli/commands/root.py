"""The `orchestrator` command, made of the groups beside it in the order that `--help` lists them."""

import typer

from orchestrator.cli.commands import (
    coordinating,
    deciding,
    deploying,
    forensics,
    inspecting,
    interventions,
    running,
    scheduling,
    servers,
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
cli.add_typer(running.cli)
cli.add_typer(inspecting.cli)
cli.add_typer(deploying.cli)
cli.add_typer(interventions.cli)
cli.add_typer(forensics.cli)
cli.add_typer(scheduling.cli)
cli.add_typer(coordinating.cli)
cli.add_typer(deciding.cli)
cli.add_typer(servers.cli)
