"""This module registers commands with Typer, so that each has a heading in `--help` and an example."""

import inspect
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, TypeVar

from typer import Typer
from typer.core import TyperCommand, TyperGroup, TyperOption

F = TypeVar("F", bound=Callable[..., Any])


class Panel(StrEnum):
    """A `Panel` is one of the headings under which `orchestrator --help` lists the commands."""

    START = "Start runs"
    CONTROL = "Watch runs and step in"
    HISTORY = "Find out what happened"
    WORK = "Manage workers, queues and schedules"
    COORDINATION = "Share data and reach decisions"
    SERVE = "Serve HTTP and MCP"
    DATABASE = "Maintain the database"


class CommandSet:
    """A `CommandSet` collects the commands of one module, or the subcommands of one command."""

    def __init__(self, panel: Panel | None) -> None:
        self.typer = Typer()
        self.names: list[str] = []
        self._panel = panel

    def add(self, *examples: str, name: str | None = None, takes_negatives: bool = False) -> Callable[[F], F]:
        """Returns a decorator that makes a function a command, with the function's docstring as its help.

        `name` defaults to the function's name. With `takes_negatives`, an argument may be a negative number.
        Typer then passes unknown flags on as arguments, so the command must call `flags.reject_unknown`.
        """

        def register(function: F) -> F:
            self.names.append(name or function.__name__)
            # Typer would keep the docstring's line breaks, which do not suit the terminal's width.
            paragraphs = (inspect.getdoc(function) or "").split("\n\n")
            return self.typer.command(
                self.names[-1],
                cls=_Command,
                help="\n\n".join(each.replace("\n", " ") for each in paragraphs),
                epilog=_examples_section(examples),
                rich_help_panel=self._panel,
                context_settings={"ignore_unknown_options": takes_negatives},
            )(function)

        return register

    def add_group(self, name: str, help: str, example: str) -> "CommandSet":
        """Adds a command that has subcommands, such as `fact`, and returns the set to add them to."""
        subcommands = CommandSet(None)
        self.names.append(name)
        self.typer.add_typer(
            subcommands.typer,
            name=name,
            cls=CommandGroup,
            help=help,
            epilog=_examples_section([example]),
            rich_help_panel=self._panel,
        )
        return subcommands


class CommandGroup(TyperGroup):
    """This class is a Typer group whose help shows no value type beside a flag that takes no value."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_bool_labels(super().get_params(ctx))


class _Command(TyperCommand):
    """This class is a Typer command whose help shows no value type beside a flag that takes no value."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_bool_labels(super().get_params(ctx))


def _without_bool_labels(parameters: list[Any]) -> list[Any]:
    """Blanks the `<bool>` that Typer prints after each on/off flag, including its own `--help`."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    return parameters


def _examples_section(examples: Sequence[str]) -> str:
    """Formats shell commands for the end of a help page. A line break becomes a shell continuation."""
    lines = ["  " + each.replace("\n", " \\\n      ") for each in examples]
    # Typer dedents this as a docstring. After an empty first line, the heading sets the margin.
    return "\n".join(["", "Examples:" if len(lines) > 1 else "Example:", *lines])
