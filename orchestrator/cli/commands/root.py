"""The `orchestrator` command, made of the groups beside it."""

import typer
from typer.main import get_command_name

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

# In the order that `--help` lists them.
_GROUPS = (
    running,
    inspecting,
    deploying,
    interventions,
    forensics,
    scheduling,
    coordinating,
    deciding,
    servers,
)


def cli_for(command: str | None = None) -> typer.Typer:
    """With only that command's group, if one has it, since Typer prepares all that it is given."""
    cli = typer.Typer(
        help="Run sagas, undo them when they fail, and replay what happened.",
        epilog=(
            "Exit codes: 0 done, 1 the run did not complete or a check failed, 2 bad input, "
            "3 conflict or a full queue, 4 the database failed."
        ),
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    groups = [module.cli for module in _GROUPS]
    for group in [each for each in groups if command in _names(each)] or groups:
        cli.add_typer(group)
    return cli


def _names(group: typer.Typer) -> list[str]:
    commands = [
        each.name or get_command_name(each.callback.__name__)
        for each in group.registered_commands
        if each.callback
    ]
    return commands + [each.name for each in group.registered_groups if each.name]
